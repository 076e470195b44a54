"""Envs that fill several rows: shards and games."""

import contextlib
from functools import partial

import pytest

from benchmarks import peers
from shmvec._bench import subjects
from tests.adapters import require


@pytest.mark.parametrize("size", [256, 1024, 4096, 16384, 65536, 262144])
def test_shards(size, race):
    ratio = race(peers.numpy_cartpoles(size))(peers.SHARDED, peers.UNSHARDED)
    assert size != 16384 or ratio >= 1.4  # the other sizes show where sharding starts to pay


def spread():
    return require("mpe2.simple_spread_v4").parallel_env()


def our_games():
    from shmvec.adapters.pettingzoo import ParallelVectorEnv

    return subjects.lock_step(ParallelVectorEnv([spread] * 16))


def supersuits_games(cores):
    supersuit = require("supersuit")
    one = supersuit.pettingzoo_env_to_vec_env_v1(spread())
    envs = supersuit.concat_vec_envs_v1(one, 16, num_cpus=cores, base_class="gymnasium")
    with contextlib.closing(envs):
        envs.reset(seed=0)
        yield subjects.holding(envs.step, subjects.random_actions(envs.action_space, 48), 48)


def test_games(race):
    theirs = {
        "in-process": partial(supersuits_games, 0),
        "multiprocess": partial(supersuits_games, 2),
    }
    ratio = race({"shmvec": our_games} | theirs)
    measured = ratio("shmvec", "in-process"), ratio("shmvec", "multiprocess")
    assert measured[0] >= 1.5 and measured[1] > 1
