"""Lock-step results equal SyncVectorEnv's, bit for bit."""

import contextlib
import copy
import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st

import shmvec
from tests.support.compare import assert_same, assert_same_run
from tests.support.envs import Sampler

MODES = ["NextStep", "SameStep", "Disabled"]
TAXI = max(name for name in gymnasium.registry if name.startswith("Taxi"))


def check(factories, mode, steps, **options):
    with (
        shmvec.AsyncVectorEnv(factories, autoreset_mode=mode, **options) as ours,
        contextlib.closing(SyncVectorEnv(factories, autoreset_mode=mode)) as theirs,
    ):
        return assert_same_run(ours, theirs, steps)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "workers", [0, 3, *(pytest.param(x, marks=pytest.mark.slow) for x in (1, 5))]
)
@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1", TAXI])
def test_light_envs(env_id, workers, mode):
    factory = functools.partial(gymnasium.make, env_id, max_episode_steps=17)
    assert check([factory] * 5, mode, 60, num_workers=workers, context="fork") >= 5


@pytest.mark.parametrize(("mode", "workers"), [("NextStep", 2), ("SameStep", 3), ("Disabled", 0)])
@pytest.mark.parametrize("env_id", ["Hopper-v5", "HalfCheetah-v5", "ale_py:ALE/Pong-v5"])
@pytest.mark.slow
def test_mujoco_and_atari(env_id, workers, mode):
    factory = functools.partial(gymnasium.make, env_id, max_episode_steps=25)
    assert check([factory] * 3, mode, 60, num_workers=workers) >= 3


@pytest.mark.parametrize(
    "options",
    [
        {"context": "spawn"},
        {"context": "forkserver", "shared_memory": False},
        {"num_workers": 4, "max_concurrency": 2},
        {"on_error": "restart", "step_timeout": 30},
        {"copy": False},
    ],
    ids=str,
)
def test_options_change_no_value(options):
    factory = functools.partial(gymnasium.make, TAXI, max_episode_steps=9)
    assert check([factory] * 5, "SameStep", 40, **options) >= 5


DTYPES = ["float16", "float32", "float64", "uint8", "int8", "int32", "int64", "uint16", "bool"]
shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)
fixed = st.one_of(
    st.builds(lambda shape, dtype: spaces.Box(0, 1, shape, dtype), shapes, st.sampled_from(DTYPES)),
    st.builds(spaces.Discrete, st.integers(1, 9), start=st.integers(-3, 3)),
    st.builds(spaces.MultiDiscrete, st.lists(st.integers(1, 5), min_size=1, max_size=3)),
    st.builds(spaces.MultiBinary, st.integers(1, 4)),
)
loose = st.one_of(
    st.builds(spaces.Text, st.integers(1, 6)),
    st.builds(spaces.Sequence, fixed),
    st.builds(lambda: spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3))),
    st.builds(spaces.OneOf, st.lists(fixed, min_size=1, max_size=3)),
)


def nested(leaves):
    return st.recursive(
        leaves,
        lambda inner: st.one_of(
            st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple),
            st.dictionaries(st.sampled_from("abcd"), inner, min_size=1).map(spaces.Dict),
        ),
        max_leaves=5,
    )


@pytest.mark.slow
@settings(max_examples=80)
@given(
    nested(fixed | loose),
    nested(fixed | st.builds(spaces.Text, st.integers(1, 6))),
    st.sampled_from(MODES),
    st.integers(0, 3),
    st.booleans(),
)
def test_any_space(observation_space, action_space, mode, workers, shared):
    def factory():
        return Sampler(copy.deepcopy(observation_space), copy.deepcopy(action_space))

    check([factory] * 3, mode, 8, num_workers=workers, context="fork", shared_memory=shared)


class Words(spaces.Space):
    def sample(self, mask=None):
        return {"word" * int(self.np_random.integers(1, 4))}

    def contains(self, value):
        return isinstance(value, set)

    def __eq__(self, other):
        return isinstance(other, Words)


def test_custom_space_beside_a_fixed_one():
    def factory():
        return Sampler(spaces.Dict(words=Words(), image=spaces.Box(0, 255, (99, 99, 3), np.uint8)))

    with shmvec.AsyncVectorEnv([factory] * 3) as envs:
        assert_same_run(envs, SyncVectorEnv([factory] * 3), 10)
        assert not envs.reset()[0]["image"].flags.owndata  # lent from the ring, not unpickled


@pytest.mark.parametrize(
    "wrap",
    [
        gymnasium.wrappers.vector.NormalizeObservation,
        gymnasium.wrappers.vector.NormalizeReward,
        gymnasium.wrappers.vector.ClipAction,
        gymnasium.wrappers.vector.FlattenObservation,
        gymnasium.wrappers.vector.DictInfoToList,
    ],
)
def test_gymnasium_wrappers_on_top(wrap):
    factories = [functools.partial(gymnasium.make, "Pendulum-v1", max_episode_steps=9)] * 3
    with shmvec.AsyncVectorEnv(factories, context="fork") as envs:
        assert assert_same_run(wrap(envs), wrap(SyncVectorEnv(factories)), 25) >= 3


def test_make_vec_matches_gymnasium():
    options = {"wrappers": [gymnasium.wrappers.TimeAwareObservation], "g": 3.0}
    theirs = gymnasium.make_vec("Pendulum-v1", 3, "sync", **options)
    with shmvec.make_vec("Pendulum-v1", 3, **options) as ours:
        assert_same_run(ours, theirs, 10)
        with shmvec.make_vec(ours.spec, num_workers=0) as again:
            assert_same(again.reset(seed=1), theirs.reset(seed=1))
            assert again.get_attr("g") == (3.0,) * 3


def test_render_matches_gymnasium():
    theirs = gymnasium.make_vec("CartPole-v1", 2, "sync", render_mode="rgb_array")
    with shmvec.make_vec("CartPole-v1", 2, render_mode="rgb_array") as ours:
        assert_same(ours.reset(seed=3), theirs.reset(seed=3))
        assert_same(ours.render(), theirs.render())
        assert (ours.render_mode, ours.metadata) == (theirs.render_mode, theirs.metadata)
    theirs.close()
