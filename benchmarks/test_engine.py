"""The engine against Gymnasium's two classes and the limit, and at scale."""

import dataclasses
import os
import time
from functools import partial

import numpy as np
import psutil
import pytest

import shmvec
from benchmarks.envs import (
    ImageAndVector,
    ManyInfos,
    Synthetic,
    cartpole,
)
from benchmarks.workloads import WORKLOADS
from shmvec._bench import subjects
from shmvec._bench.measure import timed
from shmvec._bench.subjects import GYM_ASYNC, GYM_SYNC, LIMIT, SHMVEC, Workload

AHEAD = {GYM_ASYNC: 1, GYM_SYNC: 1}
# A share of the limit depends much on the host, so most are only reported.
BARS = {
    "cartpole-8": {GYM_ASYNC: 7},
    "cartpole-64": {GYM_ASYNC: 12, GYM_SYNC: 1.4},
    "cheetah-16": AHEAD,
    "pong-8": AHEAD,
    "pixels-16": AHEAD,
    "stragglers-32": {LIMIT: 0.80},
    "image-and-vector-16": AHEAD,
    "20-info-keys-64": AHEAD,
}
ALL = WORKLOADS | {
    "image-and-vector-16": Workload(ImageAndVector, 16),
    "20-info-keys-64": Workload(ManyInfos, 64),
}


@pytest.mark.parametrize("name", BARS)
def test_workload(name, race):
    ratio = race(subjects.standard_subjects(ALL[name]))
    measured = {other: ratio(SHMVEC, other) for other in (GYM_ASYNC, GYM_SYNC, LIMIT)}
    assert {other: bar for other, bar in BARS[name].items() if measured[other] < bar} == {}


def test_one_draw_in_a_constructor(race):
    def drawing():
        np.random.random()
        return cartpole()

    kinds = {"drawing": drawing, "plain": cartpole}
    ratio = race({x: partial(subjects.shmvec_subject, Workload(kinds[x], 64)) for x in kinds})
    assert ratio("drawing", "plain") >= 0.9


def test_an_idle_pool(benchmark, record):
    def cpu_seconds():
        return sum(each.cpu_times().user + each.cpu_times().system for each in family)

    with shmvec.make_vec("CartPole-v1", 64) as envs:
        envs.reset()
        envs.step(np.zeros(64, int))
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        before = cpu_seconds()
        benchmark.pedantic(time.sleep, (5,), rounds=1)
        assert record("share of a core", (cpu_seconds() - before) / 5) < 0.01


def test_confined_to_one_core(race):
    workload = WORKLOADS["cartpole-64"]
    entrants = {
        "default": partial(subjects.shmvec_subject, workload),
        "4 workers": partial(subjects.shmvec_subject, dataclasses.replace(workload, num_workers=4)),
        GYM_SYNC: partial(subjects.gym_sync, workload),
    }
    core = min(os.sched_getaffinity(0))
    ratio = race({name: partial(subjects.on_core, core, each) for name, each in entrants.items()})
    assert min(ratio("default", GYM_SYNC), ratio("4 workers", GYM_SYNC)) > 0.7


def beside_a_hog(subject):
    """Run a subject while another process of its group computes without pause."""
    hog = os.fork()
    while hog == 0:
        pass
    try:
        yield from subject()
    finally:
        os.kill(hog, 9)


@pytest.mark.parametrize("name", ["cartpole-8", "cartpole-64"])
def test_beside_a_busy_process(name, race):
    entrants = subjects.standard_subjects(WORKLOADS[name])
    ratio = race(
        {each: partial(beside_a_hog, entrants[each]) for each in (SHMVEC, GYM_SYNC, GYM_ASYNC)}
    )
    ratio(SHMVEC, GYM_SYNC)
    assert ratio(SHMVEC, GYM_ASYNC) > 3


@pytest.mark.parametrize("name", ["cartpole-8", "cartpole-64"])
def test_two_pools_at_once(name, race):
    one = partial(subjects.shmvec_subject, WORKLOADS[name])
    ratio = race({"two, summed": partial(subjects.at_once, [one, one]), "one": one})
    assert ratio("two, summed", "one") > 0.7


def test_640_envs_cost_no_more_each(race):
    kinds = {"shmvec": subjects.shmvec_subject, "limit": subjects.limit}
    ratio = race(
        {
            f"{name} {size}": partial(kind, Workload(cartpole, size))
            for name, kind in kinds.items()
            for size in (64, 640)
        }
    )
    assert ratio("shmvec 64", "shmvec 640") / ratio("limit 64", "limit 640") < 1.2


def ready_rows(size):
    """Time recv(8) alone, from a pool in which every env is ready."""

    def run(seconds):
        spent = rows = 0
        while spent < seconds / 4:
            envs.send(np.zeros(size, int))
            envs.get_attr("steps")
            started = time.perf_counter()
            rows += sum(len(envs.recv(8).env_ids) for _ in range(8))
            spent += time.perf_counter() - started
            envs.recv()
        return rows / spent

    with shmvec.AsyncVectorEnv([Synthetic] * size) as envs:
        envs.reset()
        yield run


def few_in_flight(size):
    """Send to 8 envs and receive them, while the rest of the pool is idle."""
    with shmvec.AsyncVectorEnv([Synthetic] * size, num_workers=size // 16) as envs:
        envs.reset()
        yield timed(lambda: envs.send(np.zeros(8, int), np.arange(8)) or len(envs.recv(8).env_ids))


@pytest.mark.parametrize("subject", [ready_rows, few_in_flight])
def test_recv_costs_by_k(subject, race):
    ratio = race({str(size): partial(subject, size) for size in (64, 640)}, 11, 0.05)
    assert ratio("64", "640") < 1.5
