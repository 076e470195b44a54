"""Games of turns, with legal random moves. Only real moves count."""

import contextlib

import numpy as np

from shmvec._bench.measure import timed
from tests.adapters import require

GAMES = 16


def connect_four():
    return require("pettingzoo.classic.connect_four.connect_four").env()


def legal(masks, dice):
    return (dice.random(masks.shape) * masks).argmax(1)


def ours():
    from shmvec.adapters.pettingzoo import TurnVectorEnv

    options = {"autoreset_mode": "SameStep", "self_contained": True}
    with TurnVectorEnv([connect_four] * GAMES, **options) as envs:
        obs, dice = envs.reset(seed=0)[0], np.random.default_rng(0)

        def step():
            nonlocal obs
            obs = envs.step(legal(obs["action_mask"], dice))[0]
            return GAMES

        yield timed(step)


def tianshous():
    """As its collector does it, with a separate reset for the games that have ended."""
    module = require("tianshou.env")
    envs = module.SubprocVectorEnv([lambda: module.PettingZooEnv(connect_four())] * GAMES)
    with contextlib.closing(envs):
        obs, dice = envs.reset()[0], np.random.default_rng(0)

        def step():
            nonlocal obs
            obs, _, ends, cuts, _ = envs.step(legal(np.array([x["mask"] for x in obs]), dice))
            if len(ended := np.flatnonzero(ends | cuts)):
                obs[ended] = envs.reset(ended)[0]
            return GAMES

        yield timed(step)


def test_connect_four(race):
    assert race({"shmvec": ours, "Tianshou": tianshous})("shmvec", "Tianshou") >= 1.5
