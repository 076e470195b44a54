"""Snapshots of other libraries' envs, and through SB3."""

from functools import partial

import gymnasium
import numpy as np
import pytest

import shmvec
from shmvec.wrappers import Replayable
from tests.compare import assert_same
from tests.core.test_snapshots import assert_resumes, run
from tests.frameworks import require


def test_minigrid_needs_nothing():
    require("minigrid")

    def make():
        from minigrid.wrappers import ImgObsWrapper

        return ImgObsWrapper(gymnasium.make("MiniGrid-Dynamic-Obstacles-6x6-v0"))

    assert_resumes(partial(shmvec.AsyncVectorEnv, [make] * 2))


def test_lunar_lander_needs_replayable():
    require("Box2D")
    make = partial(shmvec.make_vec, "LunarLander-v3", 2, enable_wind=True)
    with make() as envs, pytest.raises(shmvec.ShmvecError, match="Replayable"):
        envs.reset()
        envs.snapshot()
    assert_resumes(partial(make, wrappers=[Replayable]), before=[30, 50, 1, 20], after=90)
    with make(wrappers=[Replayable]) as envs:  # a restore's seed is replayed too
        envs.reset()
        run(envs, 5)
        envs.restore(envs.snapshot([0]), seed=3)
        run(envs, 5)
        state, expected = envs.snapshot(), run(envs, 20)
        envs.restore(state)
        assert_same(run(envs, 20), expected)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_real_game(mode):
    require("mpe2")
    from mpe2 import simple_spread_v4

    from shmvec.adapters.pettingzoo import ParallelVectorEnv

    game = partial(simple_spread_v4.parallel_env, max_cycles=6)
    assert_resumes(partial(ParallelVectorEnv, [game] * 2, mode))


@pytest.mark.parametrize("adapter", ["SubprocVecEnv", "as_vec_env"])
def test_sb3(adapter):
    require("stable_baselines3")
    from stable_baselines3.common.vec_env import VecNormalize

    from shmvec.adapters import sb3

    def make():
        if adapter == "as_vec_env":
            return sb3.as_vec_env(shmvec.make_vec("CartPole-v1", 3, autoreset_mode="SameStep"))
        return sb3.SubprocVecEnv([partial(gymnasium.make, "CartPole-v1")] * 3)

    def steps(envs):
        return [envs.step(np.ones(3, int)) for _ in range(15)]

    envs, other = make(), make()
    envs.reset()
    obs = steps(envs)[-1][0]
    assert_same(other.restore(envs.snapshot()), obs)
    assert_same(steps(other), steps(envs))
    with pytest.raises(shmvec.ShmvecError, match="VecNormalize"):
        VecNormalize(envs).snapshot()
    envs.close(), other.close()
