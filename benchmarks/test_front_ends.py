"""What `evaluate` and the SB3 adapter cost, against the Gymnasium class in lock-step."""

import dataclasses
import time
from functools import partial

import pytest

import shmvec
from benchmarks import peers
from benchmarks.workloads import WORKLOADS
from shmvec._bench import subjects
from tests.adapters import require


def policy(obs):
    return (obs[:, 2] > 0).astype(int)  # its episodes last from 25 to 70 steps


def evaluating():
    def run(_):
        started = time.perf_counter()
        results = shmvec.evaluate(envs, policy, 512)
        return sum(1 + each.length for each in results) / (time.perf_counter() - started)

    with shmvec.make_vec("CartPole-v1", 64) as envs:
        yield run


def with_policy():
    def step(_):
        nonlocal obs
        obs = envs.step(policy(obs))[0]

    with shmvec.make_vec("CartPole-v1", 64) as envs:
        obs = envs.reset(seed=0)[0]
        yield subjects.holding(step, iter(int, 1), 64)


def test_evaluate(race):
    """A reset counts as a step on both sides, as it does in a bare pool."""
    ratio = race({"evaluate": evaluating, "lock-step": with_policy}, turn=0.4)
    assert ratio("evaluate", "lock-step") >= 0.65


def monitored(factory):
    from stable_baselines3.common.monitor import Monitor

    return Monitor(factory())


@pytest.mark.parametrize("name", ["cartpole-64", "cheetah-16"])
def test_sb3_adapter_with_monitors(name, race):
    """As `make_vec_env` builds them. The class gets the same envs."""
    require("stable_baselines3")
    workload = WORKLOADS[name]
    workload = dataclasses.replace(workload, factory=partial(monitored, workload.factory))
    own = partial(subjects.shmvec_subject, workload)
    ratio = race({"adapter": partial(peers.sb3, workload, "shmvec"), "class": own}, 15)
    assert ratio("adapter", "class") >= 0.8
