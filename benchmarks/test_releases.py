"""This code against the earlier releases, which are taken from git's history."""

import dataclasses
import importlib
import os
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest

import shmvec
from benchmarks.envs import Synthetic
from benchmarks.workloads import WORKLOADS
from shmvec._bench import subjects

COMMITS = {"0.1.0": "9e8d0cf", "0.2.0": "1af0d1a", "0.3.0": "6a100a6"}


def checkout(version):
    folder = Path(version).resolve()
    folder.mkdir()
    unwanted = "--exclude=benchmarks", "--exclude=tests"  # ours must not be hidden
    command = ["git", "-C", Path(__file__).parents[1], "archive", COMMITS[version]]
    subprocess.run(
        ["tar", "-x", "-C", folder, *unwanted], input=subprocess.check_output(command), check=True
    )
    if (folder / "shmvec/_core/compiled.c").exists():
        build = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
        subprocess.run(build, cwd=folder, check=True)
        assert list(folder.glob("shmvec/_core/*.so"))
    return str(folder)


def imported(folder):
    """Each subject has a process of its own, in which the release takes our place."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "shmvec"]:
        del sys.modules[name]
    sys.path.insert(0, folder)
    release = importlib.import_module("shmvec")
    assert release.__file__.startswith(folder)
    return release


def released(folder, workload):
    envs = imported(folder).AsyncVectorEnv(workload.factories)
    return subjects.lock_step(envs) if workload.k is None else subjects.first_k(envs, workload.k)


def twin(workload):
    os.environ["SHMVEC_PURE"] = "1"
    return subjects.shmvec_subject(workload)


def against(race, version, workload, subject=subjects.shmvec_subject, **options):
    old = partial(released, checkout(version), workload)
    return race({"now": partial(subject, workload), version: old}, **options)("now", version)


def by_halves(name):
    return dataclasses.replace(WORKLOADS[name], k=WORKLOADS[name].num_envs // 2)


@pytest.mark.parametrize(
    ("name", "way", "bar"),
    [
        *[("cartpole-8", "lock-step", 0.97), ("cartpole-8", "first-k", 1.1)],
        *[("cartpole-64", "lock-step", 0.97), ("cartpole-64", "first-k", 0.97)],
        *[("cheetah-16", "lock-step", 1.05), ("cheetah-16", "first-k", 1.05)],
        ("pong-8", "lock-step", 0.97),
    ],
)
def test_the_step(name, way, bar, race):
    workload = WORKLOADS[name] if way == "lock-step" else by_halves(name)
    assert against(race, "0.3.0", workload, rounds=41, turn=0.1) >= bar


def serial_steps(folder, workers, pauses):
    """Lock-steps for each second of the caller's own time, on cold caches.

    If it `pauses` the workers, none of that time is theirs, but neither has it to wake them.
    """

    def seconds():
        for each in family:
            each.suspend()
        started = time.thread_time()
        envs.step_async(actions)
        spent = time.thread_time() - started
        for each in family:
            each.resume()
        time.sleep(0.0003 * workers + 0.002)  # for the workers to finish
        started = time.thread_time()
        envs.step_wait()
        return spent + time.thread_time() - started

    library, actions = imported(folder) if folder else shmvec, np.zeros(4 * workers, int)
    with library.AsyncVectorEnv([Synthetic] * len(actions), num_workers=workers) as envs:
        envs.reset()
        family = psutil.Process().children(recursive=True) if pauses else []
        yield lambda _: 1 / statistics.median(seconds() for _ in range(7))


@pytest.mark.parametrize("pauses", [True, False], ids=["paused workers", "sleeping workers"])
def test_the_callers_serial_time(pauses, race, record):
    entrants = {f"{x} workers": partial(serial_steps, None, x, pauses) for x in (2, 16, 64)}
    old = partial(serial_steps, checkout("0.3.0"), 64, pauses)
    ratio = race(entrants | {"0.3.0": old}, rounds=15)
    for name in entrants:
        record(f"us with {name}", 1e6 / ratio.result.rate(name))
    assert ratio("16 workers", "64 workers") < 1.5 * 4  # no worse than linear
    assert ratio("0.3.0", "64 workers") <= 0.6


@pytest.mark.parametrize(
    ("name", "bar"), [("cartpole-8", 2.0), ("cartpole-64", 1.35), ("cheetah-16", 1.3)]
)
def test_first_k(name, bar, race):
    assert against(race, "0.2.0", by_halves(name)) >= bar


@pytest.mark.parametrize(
    ("name", "bar"),
    [("cartpole-8", 0.95), ("cartpole-64", 0.95), ("cheetah-16", 1.03), ("pixels-16", 0.95)],
)
def test_lock_step(name, bar, race):
    assert against(race, "0.1.0", WORKLOADS[name]) >= bar


@pytest.mark.parametrize(
    "workload", [WORKLOADS["cartpole-64"], by_halves("cartpole-64")], ids=["lock-step", "first-k"]
)
def test_the_twin(workload, race):
    assert against(race, "0.2.0", workload, twin) >= 0.8
