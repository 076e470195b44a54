"""Statistics scale nothing in which they have seen no variation."""

import copy
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import shmvec
from shmvec.wrappers import NormalizeObservation, NormalizeReward, Statistics
from tests.support.compare import assert_same
from tests.support.rollouts import WAYS, fields

STEPS = 8
SPEED, POSITION, LATE = range(3)


class Waking(gymnasium.Env):
    """Starts almost at rest. One sensor, and the reward, wake after `quiet` steps."""

    self_contained = True
    observation_space = spaces.Dict(body=spaces.Box(-np.inf, np.inf, (3,), np.float64))
    action_space = spaces.Discrete(2)

    def __init__(self, pay=1.0, quiet=2 * STEPS):
        self.pay, self.quiet = pay, quiet

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.noise = 0, self.np_random.normal(0, 1e-3)
        return self.observe(), {}

    def observe(self):
        late = max(self.t - self.quiet, 0) / 4
        return {"body": np.array([self.noise + self.t / 2, 1000 + 1e5 * self.t, 0.1 + late])}

    def step(self, action):
        self.t += 1
        return self.observe(), self.pay * (self.t > self.quiet), False, False, {}


def shows_what_it_saw(obs):
    return shmvec.Decision(np.zeros(len(obs["body"]), int), {"seen": obs["body"]})


def assert_is_not_scaled(body):
    """`body` has the steps of the first rollout along its first axis."""
    assert np.allclose(body[..., SPEED].T, np.arange(STEPS + 1) / 2, atol=0.01)
    assert (np.diff(body[..., POSITION], axis=0) > 0).all() and abs(body).max() < 9


@pytest.mark.parametrize("pays", [[20.0], [20.0, 500.0, -3.0]], ids=len)
def test_rollouts(pays):
    found = []
    with shmvec.AsyncVectorEnv([partial(Waking, x) for x in pays], num_workers=1) as pool:
        for way in WAYS.values():
            envs = NormalizeReward(NormalizeObservation(pool))
            way = {"batch_size": 1} if "batch_size" in way else way
            envs.reset(seed=5)  # more resets are still only resets
            collector = shmvec.Collector(envs, shows_what_it_saw, seed=0, **way)
            found.append([fields(collector.collect(STEPS)) for _ in range(4)])
    assert_same(found[1], found[0])
    assert_same(found[2], found[0])
    first, second, third, fourth = (each["obs"]["body"] for each in found[0])
    assert_is_not_scaled(first)
    speeds = np.r_[0, np.arange(STEPS + 1)] / 2
    assert np.allclose(second[0, :, SPEED], (4 - speeds.mean()) / speeds.std(), atol=0.01)
    assert not second[..., LATE].any()
    assert np.allclose(third[..., LATE].T, np.arange(STEPS + 1) / 4)
    assert (fourth[0, :, LATE] > 2.5).all()
    assert (found[0][2]["rewards"] == pays).all() and (abs(found[0][3]["rewards"]) < 1).all()
    for each in found[0]:
        assert (each["extras"]["seen"] == each["obs"]["body"][:-1]).all()


@pytest.mark.parametrize("clip", [10.0, 1.0, None])
def test_frozen_and_empty(clip):
    observed = NormalizeObservation(SyncVectorEnv([partial(Waking, 500.0, 0)]), clip=clip)
    envs = NormalizeReward(observed, clip=clip)
    observed.frozen = envs.frozen = True
    envs.reset(seed=0)
    steps = [envs.step([0]) for _ in range(3)]
    assert [each[1].item() for each in steps] == [500] * 3
    assert all(each[0] in envs.observation_space for each in steps)
    low, middle, high = (each[0]["body"][0, POSITION] for each in steps)
    assert low < middle < high < (clip or np.inf)
    assert steps[0][0]["body"][0, LATE] == np.float32(0.35)


def test_having_seen_only_resets_is_saved_loaded_and_merged():
    def made():
        return NormalizeObservation(SyncVectorEnv([Waking] * 2))

    young, old, loaded = made(), made(), made()
    young.reset(seed=0)
    old.reset(seed=0)
    plain = Waking()
    raw = [plain.reset(seed=0)[0], *(plain.step(0)[0] for _ in range(STEPS))]
    raw = {"body": np.array([each["body"] for each in raw])}
    for _ in range(STEPS):
        old.step([0, 0])
    young.save("young.npz")
    old.save("old.npz")
    loaded.load("old.npz")
    assert_same(loaded.normalize(raw), old.normalize(raw))
    assert abs(old.normalize(raw)["body"][:, SPEED].std() - 1) < 0.01
    loaded.load("young.npz")
    loaded.statistics.merge(copy.deepcopy(young.statistics), made().statistics)
    for each in (young, loaded, Statistics.load("young.npz")):
        assert_is_not_scaled(each.normalize(raw)["body"])
    young.statistics.merge(old.statistics)
    assert young.normalize(raw)["body"][:, SPEED].max() < 2


def test_each_objective_waits_for_variation_of_its_own():
    class Two(Waking):
        def step(self, action):
            obs, reward, *rest = super().step(action)
            return obs, np.array([100.0, reward]), *rest

    with NormalizeReward(shmvec.AsyncVectorEnv([partial(Two, 500.0, 4)], num_workers=0)) as envs:
        collector = shmvec.Collector(envs, shows_what_it_saw)
        collector.collect(4)
        early, late = collector.collect(1).rewards[0, 0]
    assert late == 500
    assert early == pytest.approx(100 / np.std(100 * np.cumsum(0.99 ** np.arange(4))))


@pytest.mark.parametrize(("level", "is_scaled"), [(1.0, False), (500.0, False), (0.0, True)])
def test_a_values_own_rounding_is_no_variation(level, is_scaled):
    class Jitters(Waking):
        def observe(self):
            return {"body": np.full(3, level + 1e-7 * (level or 1) * (-1) ** self.t)}

    with NormalizeObservation(SyncVectorEnv([Jitters])) as envs:
        envs.reset()
        for _ in range(9):
            envs.step([0])
        found = envs.normalize({"body": np.full(3, level + 0.25)})["body"]
    np.testing.assert_allclose(found, 10 if is_scaled else 0.25, rtol=1e-5)
