"""How often `evaluate` calls a policy that returns chunks, against the fewest calls possible."""

import math
import time

import gymnasium
import numpy as np
import pytest

import shmvec

ENVS, CHUNK, EPISODES = 8, 8, 100


class Uneven(gymnasium.Env):
    """Episodes of 10 to 160 steps. A step takes about a millisecond, and a reset five."""

    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (7,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.integers(10, 160)
        time.sleep(0.005 * self.np_random.exponential())
        return np.zeros(7, np.float32), {}

    def step(self, action):
        self.left -= 1
        time.sleep(0.001 * self.np_random.lognormal(-0.5, 1))
        return action, 1.0, not self.left, False, {}


@pytest.mark.parametrize("seconds", [0, 0.02], ids=["quick", "slow"])
def test_calls_of_a_policy_with_chunks(seconds, benchmark, record):
    def policy(obs):
        calls.append(len(obs))
        time.sleep(seconds)
        return np.zeros((len(obs), CHUNK, 7), np.float32)

    calls = []
    with shmvec.AsyncVectorEnv([Uneven] * ENVS) as envs:
        arguments = envs, policy, EPISODES
        results = benchmark.pedantic(shmvec.evaluate, arguments, {"chunk": CHUNK}, rounds=1)
    chunks = sum(math.ceil(result.length / CHUNK) for result in results)
    assert sum(calls) == chunks
    assert record("calls / fewest possible", len(calls) / math.ceil(chunks / ENVS)) <= 1.3
