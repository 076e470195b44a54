"""What is listed as self-contained gives the same in one process as in a process for each env.

tests/adapters/test_listed.py proves the entries that need a framework.
"""

import contextlib
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers as plain

import shmvec
from shmvec import wrappers as ours
from shmvec._base.envs.self_contained import LISTED
from shmvec.adapters import envpool
from shmvec.adapters.pettingzoo import ParallelVectorEnv
from tests.adapters import test_listed as with_frameworks
from tests.support import listed
from tests.support.listed import Declared, Pair, Proof, copies, registered_in


def each_env_of(package):
    return [Proof(name, copies(name)) for name in registered_in(package)]


def wrapped(title, name, *wrappers, **options):
    return Proof(title, copies(name, *wrappers, **options))


def shards(title, make_shard):
    return Proof(title, [make_shard] * 3, shmvec.ShardedVectorEnv)


def sync_shard():
    return gymnasium.make_vec("CartPole-v1", 2, "sync", max_episode_steps=listed.EPISODE_STEPS)


def batched_shard():
    steps = listed.EPISODE_STEPS
    return gymnasium.make_vec("CartPole-v1", 2, "vector_entry_point", max_episode_steps=steps)


def wrapped_shard():
    envs = ours.NormalizeObservation(ours.RecordEpisodeStatistics(sync_shard()))
    return ours.RecordTransitions(ours.NormalizeReward(envs))


def atari_games():
    options = {"obs_type": "ram", "full_action_space": True, "max_episode_steps": 40}
    games = ["Breakout", "Pong", "Breakout"]  # with sticky actions
    return [partial(listed.make, f"ale_py:ALE/{game}-v5", **options) for game in games]


def to_dict(env):
    return plain.TimeAwareObservation(env, flatten=False)


def in_a_box(env):
    return plain.TransformObservation(env, np.tanh, env.observation_space)


PROOFS = {
    "gymnasium.envs.classic_control": [
        *each_env_of("gymnasium.envs.classic_control"),
        shards("CartPoleVectorEnv", batched_shard),
        Proof("drawn", copies("CartPole-v1", render_mode="rgb_array"), renders=True, is_slow=True),
    ],
    "gymnasium.envs.toy_text": each_env_of("gymnasium.envs.toy_text"),
    "gymnasium.envs.mujoco": [
        Proof(name, copies(name, count=2), is_slow=True)
        for name in ("HalfCheetah-v5", "Ant-v5", "Humanoid-v5", "Reacher-v5", "Hopper-v4")
    ],
    "gymnasium.vector.sync_vector_env": [shards("SyncVectorEnv", sync_shard)],
    "gymnasium.wrappers.common": [
        wrapped("common", "CartPole-v1", plain.RecordEpisodeStatistics, plain.Autoreset)
    ],
    "gymnasium.wrappers.stateful_action": [
        wrapped(
            "stateful_action",
            "Pendulum-v1",
            partial(plain.StickyAction, repeat_action_probability=0.5),
            lambda env: plain.RepeatAction(env, 2),
        )
    ],
    "gymnasium.wrappers.stateful_observation": [
        wrapped(
            "stateful_observation",
            "Pendulum-v1",
            partial(plain.MaxAndSkipObservation, skip=2),
            plain.TimeAwareObservation,
            plain.NormalizeObservation,
            partial(plain.DelayObservation, delay=1),
            partial(plain.FrameStackObservation, stack_size=2),
        )
    ],
    "gymnasium.wrappers.stateful_reward": [
        wrapped("stateful_reward", "Pendulum-v1", plain.NormalizeReward)
    ],
    "gymnasium.wrappers.transform_action": [
        wrapped(
            "transform_action",
            "Pendulum-v1",
            plain.ClipAction,
            lambda env: plain.TransformAction(env, np.tanh, env.unwrapped.action_space),
            partial(plain.RescaleAction, min_action=np.float32(0), max_action=np.float32(1)),
            lambda env: plain.DiscretizeAction(env, 5),
        )
    ],
    "gymnasium.wrappers.transform_observation": [
        wrapped(
            "transform_observation",
            "Pendulum-v1",
            in_a_box,
            partial(plain.RescaleObservation, min_obs=np.float32(0), max_obs=np.float32(1)),
            to_dict,
            partial(plain.FilterObservation, filter_keys=["obs"]),
            plain.FlattenObservation,
            partial(plain.DtypeObservation, dtype=np.float64),
            partial(plain.ReshapeObservation, shape=(3, 1)),
        ),
        wrapped("discretized", "Pendulum-v1", lambda env: plain.DiscretizeObservation(env, 9)),
    ],
    "gymnasium.wrappers.transform_reward": [
        wrapped(
            "transform_reward",
            "Pendulum-v1",
            partial(plain.TransformReward, func=np.cbrt),
            partial(plain.ClipReward, min_reward=-1.5),
        )
    ],
    "ale_py.env": [Proof("Atari", atari_games(), restores=False, steps=90, is_slow=True)],
    "shmvec._vector.in_shard": [shards("Shard", batched_shard)],
    "shmvec.adapters._pettingzoo.game": [Proof("Game", [Pair] * 3, ParallelVectorEnv)],
    "shmvec.wrappers": [
        wrapped("Replayable", "CartPole-v1", ours.Replayable),
        shards("vector-wrappers", wrapped_shard),
    ],
}
# The pool puts the first two around each shard or game. The others cannot share: one needs a pool
# beneath it, which is not listed, and one holds the user's model.
UNBUILT = {"Shard", "Game", "FiniteEpisodes", "ModelRollout"}


@pytest.mark.filterwarnings("ignore:.*out of date")
@pytest.mark.parametrize(("entry", "proof"), listed.each_of(PROOFS))
@pytest.mark.slow
def test_a_proof(entry, proof):
    listed.prove(proof)


def test_each_entry_has_a_proof():
    proved = [x for each in (PROOFS, with_frameworks.PROOFS) for x in each if each[x]]
    assert {*proved, *with_frameworks.THROUGH_ADAPTERS} == set(LISTED)


@pytest.mark.parametrize("entry", listed.wrapper_entries(PROOFS))
def test_each_wrapper_has_a_proof(entry):
    assert listed.unproved_classes(entry, PROOFS[entry]) <= UNBUILT | with_frameworks.NEED_OPENCV


def test_a_proof_fails_for_an_env_that_is_not_self_contained():
    class Leaky(Declared):
        self_contained = True
        steps = 0

        def step(self, action):
            Leaky.steps += 1
            obs, _, *rest = super().step(action)
            return obs, float(Leaky.steps), *rest

    with pytest.raises(AssertionError, match=r"result\[1\].* is not"):
        listed.prove(Proof("leaky", [Leaky] * 3, steps=99))


def pool_of(name):
    return shmvec.AsyncVectorEnv([partial(gymnasium.make, name)] * 5)


def shards_of(factory):
    return shmvec.ShardedVectorEnv([lambda: gymnasium.vector.SyncVectorEnv([factory] * 2)] * 5)


def slow(make_pool, name):
    return pytest.param(make_pool, id=name, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "make_pool",
    [
        pytest.param(partial(pool_of, "CartPole-v1"), id="cartpole"),
        slow(partial(pool_of, "HalfCheetah-v5"), "cheetah"),
        slow(partial(pool_of, "ale_py:ALE/Pong-v5"), "pong"),
        pytest.param(partial(shmvec.make_vec, "CartPole-v1", 5), id="make_vec"),
        pytest.param(partial(envpool.make_gymnasium, "CartPole-v1", num_envs=5), id="envpool"),
        slow(partial(envpool.make_gymnasium, "Hopper-v5", num_envs=5), "envpool-mujoco"),
        pytest.param(partial(shards_of, lambda: gymnasium.make("CartPole-v1")), id="shards"),
        pytest.param(partial(shards_of, Declared), id="shards-of-declared-envs"),
        pytest.param(partial(ParallelVectorEnv, [Pair] * 5), id="declared-games"),
    ],
)
def test_a_process_for_each_core_by_default(make_pool):
    with listed.on_cores(2) as cores, contextlib.closing(make_pool()) as envs:
        assert listed.processes_of(envs) == cores
