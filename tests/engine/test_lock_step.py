"""Lock-steps that end at the barrier, and every way from there to the general path."""

import contextlib
import multiprocessing
import os
import time

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import shmvec
from tests.support.compare import assert_same
from tests.support.envs import Counter, Frames, counters

LATE, NOTED = 1, 2  # bits of an action


class Moody(Counter):
    """May outlast the caller's patience, and may have an info that must be pickled."""

    def step(self, action):
        if int(action) & LATE:
            time.sleep(0.012)
        *result, info = super().step(action)
        return *result, ({"text": f"step {self.steps}"} if int(action) & NOTED else info)


class MoodyFrames(Moody, Frames):
    pass


def by_halves(envs, actions, timeout):
    envs.step_async(actions)
    with contextlib.suppress(multiprocessing.TimeoutError):
        return envs.step_wait(timeout)
    return envs.step_wait()


@pytest.mark.parametrize(
    ("cls", "mode", "options"),
    [
        (Moody, "NextStep", {}),
        (Moody, "SameStep", {"on_error": "restart", "step_timeout": 30}),
        (MoodyFrames, "NextStep", {}),
    ],
)
def test_any_mix_of_quick_late_and_noted_steps(cls, mode, options):
    rng, factories = np.random.default_rng(0), counters(5, cls, length=7)
    reference, kept = SyncVectorEnv(factories, autoreset_mode=mode), []
    with shmvec.AsyncVectorEnv(
        factories, context="fork", autoreset_mode=mode, num_workers=3, **options
    ) as envs:
        assert_same(envs.reset(seed=0), reference.reset(seed=0))
        for step in range(150):
            actions = 4 * rng.integers(25, size=5) + LATE * (rng.random(5) < 0.03)
            actions = actions + NOTED * (rng.random(5) < 0.1)
            actions = actions.astype([np.int64, np.int8, np.float32][step // 10 % 3])
            way = rng.integers(10)
            if way < 2:
                result = by_halves(envs, actions, [None, 0][way])
            else:
                result = envs.step(actions.tolist() if way == 2 else actions)
            kept = [*kept[-2:], (result, reference.step(actions))]
            for ours, theirs in kept:
                assert_same(ours, theirs, f"step {step}")
            if way == 3:
                assert envs.get_attr("steps") == reference.get_attr("steps")


class Echo(Counter):
    def step(self, action):
        return *super().step(0)[:4], {"got": repr(action)}


def test_actions_unlike_the_last_ones_keep_their_type_or_are_refused():
    with shmvec.AsyncVectorEnv(counters(2, Echo, length=99), context="fork") as envs:
        envs.reset()
        for odd in (
            np.array([1.5, 2.5]),
            np.array([1, 2], ">i8"),
            np.array([1, 2], np.uint64),
            np.array([1, 2], "m8[s]"),
            np.array([[1], [2]]),
            np.arange(4)[::-2],
        ):
            envs.step(np.zeros(2, int))
            assert envs.step(odd)[4]["got"].tolist() == [repr(each) for each in odd]
        envs.step(np.zeros(2, int))
        with pytest.raises(ValueError, match="3 actions for 2 envs"):
            envs.step(np.zeros(3, int))
        assert envs.get_attr("steps") == (13, 13)


INFOS = [
    {"a": 1, "b": 0.1},
    {"b": 2, "a": 0.2},
    {"a": 0.3, "b": 3},
    {"a": -(1 << 63), "b": 0.4},
    {"a": 4, "c": 0.5},
    {"a": 5},
    {"a": True, "b": np.float32(0.6), "c": np.uint64((1 << 64) - 1), "d": np.bool_(True)},
    {"a": np.int8(-6), "b": np.float16(0.7)},
    {"a": 7, "b": np.array([0.8])},
    {},
]


class Informer(Counter):
    action_space = spaces.Discrete(len(INFOS) + 1)

    def step(self, action):
        return *super().step(action)[:4], [*INFOS, {"a": 1 << 63, "b": 0.9}][action]


def test_any_info_may_follow_any_other():
    factories = counters(2, Informer, length=9999)
    reference = SyncVectorEnv(factories)
    with shmvec.AsyncVectorEnv(factories, context="fork", num_workers=1) as envs:
        envs.reset(), reference.reset()
        for first, second in np.ndindex(len(INFOS), len(INFOS)):
            for action in (first, first, second):
                actions = np.full(2, action)
                ours, theirs = envs.step(actions)[4], reference.step(actions)[4]
                assert_same(ours, theirs)
                assert list(ours) == list(theirs)
        envs.step(np.zeros(2, int))
        assert envs.step(np.full(2, len(INFOS)))[4]["a"].tolist() == [1 << 63] * 2


class Wordy(Counter):
    def step(self, action):
        return *super().step(action)[:4], {"text": str(self.steps % 10) * 100_000}


def test_large_replies_reuse_their_room():
    with shmvec.AsyncVectorEnv(counters(8, Wordy, length=999), num_workers=1) as envs:
        envs.reset()
        for step in range(1, 60):
            assert set(envs.step(np.zeros(8, int))[4]["text"]) == {str(step % 10) * 100_000}
        spill = envs._pool._line.transport._wiring.spills[0][1]
        assert os.fstat(spill).st_size < 2 * 8 * 100_000
