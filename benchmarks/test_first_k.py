"""First-k, and restart mode, against plain lock-step."""

import dataclasses
import time
from functools import partial

import pytest

import shmvec
from benchmarks.workloads import WORKLOADS
from shmvec._bench import subjects

NAP_SECONDS = 0.00005  # for each row


def by_halves(workload):
    return dataclasses.replace(workload, k=workload.num_envs // 2)


@pytest.mark.parametrize(
    ("name", "bar"),
    [
        *[("cartpole-8", 0.8), ("cartpole-64", 1.0), ("cheetah-16", 0.97)],
        *[("pong-8", 1.05), ("pixels-16", 0.7)],
    ],
)
def test_first_k(name, bar, race):
    workloads = {"lock-step": WORKLOADS[name], "first-k": by_halves(WORKLOADS[name])}
    ratio = race({key: partial(subjects.shmvec_subject, each) for key, each in workloads.items()})
    assert ratio("first-k", "lock-step") >= bar


class Napping(shmvec.AsyncVectorEnv):
    """Sleeps before it acts, as a caller does while its policy runs on an accelerator."""

    def step(self, actions):
        time.sleep(NAP_SECONDS * len(actions))
        return super().step(actions)

    def send(self, actions, env_ids=None):
        if env_ids is not None:
            time.sleep(NAP_SECONDS * len(actions))
        super().send(actions, env_ids)


def with_a_napping_policy(workload):
    envs = Napping(workload.factories)
    return subjects.lock_step(envs) if workload.k is None else subjects.first_k(envs, workload.k)


def test_first_k_overlaps_the_policy(race):
    cheetahs = WORKLOADS["cheetah-16"]
    workloads = {"lock-step": cheetahs, "first-k": by_halves(cheetahs)}
    ratio = race({key: partial(with_a_napping_policy, each) for key, each in workloads.items()})
    assert ratio("first-k", "lock-step") >= 1.4


@pytest.mark.parametrize(
    ("name", "bar"), [("cartpole-64", 0.93), ("cheetah-16", 0.93), ("pixels-16", 0.5)]
)
def test_what_restarts_and_timeouts_cost(name, bar, race):
    plain = partial(subjects.shmvec_subject, WORKLOADS[name])
    ratio = race({"plain": plain, "guarded": partial(plain, on_error="restart", step_timeout=60)})
    assert ratio("guarded", "plain") >= bar
