"""First-k stepping."""

import collections

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

import shmvec
from tests.support.compare import row_of
from tests.support.envs import GATE, Counter, Faulty, Gate, counters


@pytest.mark.parametrize("blocked_in", ["step", "reset"])
def test_a_slow_env_holds_up_neither_other_workers_nor_finished_neighbours(tmp_path, blocked_in):
    gate = Gate(tmp_path)
    with shmvec.AsyncVectorEnv(counters(4, Faulty, gate=gate.path), num_workers=2) as envs:
        envs.reset()
        if blocked_in == "step":
            envs.send([1, GATE, 1, 1])
        else:
            envs.send_reset(options={"who": 1, "do": GATE})
        assert sorted(envs.recv(3).env_ids) == [0, 2, 3]
        for _ in range(10):
            envs.send([1, 1], [3, 2])
            assert envs.recv(2).env_ids.tolist() == [3, 2]
        empty = envs.recv(1, timeout=0.01)
        assert (empty.obs.shape, empty.env_ids.shape, empty.infos) == ((0, 4), (0,), {})
        gate.open()
        assert envs.recv().env_ids.tolist() == [1]


def test_rows_come_oldest_first():
    with shmvec.AsyncVectorEnv(counters(4, Faulty), num_workers=4, context="fork") as envs:
        envs.reset()
        for order in ([2, 0, 3, 1], [3, 2, 1, 0]):
            for env_id in order:
                envs.send([1], [env_id])
                envs.get_attr("name")  # queued behind the step, so that is finished too
            assert envs.recv(3).env_ids.tolist() + envs.recv(1).env_ids.tolist() == order


@pytest.mark.parametrize("workers", [0, 1, 3])
def test_no_env_starves(workers):
    with shmvec.AsyncVectorEnv(counters(9), num_workers=workers, context="fork") as envs:
        envs.send_reset()
        turns = collections.Counter()
        for _ in range(90):
            envs.get_attr("name")  # now every env is ready, and only fairness decides
            batch = envs.recv(2)
            turns.update(batch.env_ids.tolist())
            envs.send([1, 1], batch.env_ids)
        # An even share is 20. Two envs sent together may swap places, so it is not exact.
        assert min(turns[env_id] for env_id in range(9)) >= 15


SIZE = 5
SOME_IDS = st.lists(st.integers(0, SIZE - 1), unique=True)


class Model:
    """One env and its autoreset rule, in plain Python."""

    def __init__(self, name, mode):
        self.env, self.mode, self.done = Counter(name, 2 + name % 2), mode, False

    def reset(self, seed=None):
        self.done = False
        obs, info = self.env.reset(seed=seed)
        return obs.tolist(), 0.0, False, True, info

    def step(self, action):
        if self.done and self.mode == "NextStep":
            return self.reset()
        obs, reward, self.done, _, info = self.env.step(action)
        if self.done and self.mode == "SameStep":
            final = {"final_obs": obs.tolist(), "final_info": info}
            obs, *_, info = self.reset()
            return obs, reward, True, False, info | final
        return obs.tolist(), reward, self.done, False, info


class PoolAgainstModel(RuleBasedStateMachine):
    envs = None

    @initialize(
        workers=st.integers(0, SIZE),
        mode=st.sampled_from(["NextStep", "SameStep", "Disabled"]),
        shared=st.booleans(),
    )
    def start(self, workers, mode, shared):
        factories = [lambda name=name: Counter(name, 2 + name % 2) for name in range(SIZE)]
        self.envs = shmvec.AsyncVectorEnv(
            factories, shared, context="fork", autoreset_mode=mode, num_workers=workers
        )
        self.models = [Model(name, mode) for name in range(SIZE)]
        self.reset(0)

    def idle(self, ids):
        """Which envs are idle depends on timing, so no draw may depend on it."""
        return [env_id for env_id in ids if env_id not in self.expected]

    @rule(seed=st.integers(0, 9))
    def reset(self, seed):
        self.expected = {}
        rows = [model.reset(seed + index)[0] for index, model in enumerate(self.models)]
        assert self.envs.reset(seed=seed)[0].tolist() == rows

    @rule(
        ids=SOME_IDS, action=st.integers(0, 99), form=st.sampled_from([list, np.int8, np.float64])
    )
    def send(self, ids, action, form):
        ids = self.idle(ids)
        self.envs.send(form([action + env_id for env_id in ids]), ids)
        self.expected |= {env_id: self.models[env_id].step(action + env_id) for env_id in ids}

    @rule(ids=SOME_IDS)
    def send_reset(self, ids):
        ids = self.idle(ids)
        self.envs.send_reset(ids, seed=100)
        self.expected |= {env_id: self.models[env_id].reset(100 + env_id) for env_id in ids}

    @rule(k=st.integers(0, SIZE), timeout=st.sampled_from([None, 0]))
    def recv(self, k, timeout):
        k = min(k, len(self.expected))
        batch = self.envs.recv(k, timeout)
        assert len(batch.env_ids) == k or (timeout == 0 and len(batch.env_ids) < k)
        for row, env_id in enumerate(batch.env_ids):
            info = row_of(batch.infos, row)
            if "final_obs" in info:
                info["final_obs"] = info["final_obs"].tolist()
            got = (
                batch.obs[row].tolist(),
                batch.rewards[row],
                batch.terminated[row],
                batch.first[row],
                info,
            )
            assert got == self.expected.pop(env_id)

    @rule(action=st.integers(0, 99))
    def step(self, action):
        self.recv(SIZE, None)
        obs, rewards, terminated, *_ = self.envs.step(np.full(SIZE, action))
        expected = [model.step(action)[:3] for model in self.models]
        assert list(zip(obs.tolist(), rewards, terminated, strict=True)) == expected

    @rule()
    def call(self):
        assert self.envs.get_attr("seeds") == tuple(model.env.seeds for model in self.models)

    def teardown(self):
        if self.envs is not None:
            self.envs.close()


TestPoolAgainstModel = pytest.mark.slow(PoolAgainstModel.TestCase)
TestPoolAgainstModel.settings = settings(max_examples=60, stateful_step_count=50)
