"""This code against the earlier releases, which are taken from git's history."""

import dataclasses
import importlib
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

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


def released(folder, workload):
    """Each subject has a process of its own, in which the release takes our place."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "shmvec"]:
        del sys.modules[name]
    sys.path.insert(0, folder)
    release = importlib.import_module("shmvec")
    assert release.__file__.startswith(folder)
    envs = release.AsyncVectorEnv(workload.factories)
    return subjects.lock_step(envs) if workload.k is None else subjects.first_k(envs, workload.k)


def twin(workload):
    os.environ["SHMVEC_PURE"] = "1"
    return subjects.shmvec_subject(workload)


def against(race, version, workload, subject=subjects.shmvec_subject, **options):
    old = partial(released, checkout(version), workload)
    return race({"now": partial(subject, workload), version: old}, **options)("now", version)


def by_halves(name):
    return dataclasses.replace(WORKLOADS[name], k=WORKLOADS[name].num_envs // 2)


@pytest.mark.parametrize("name", ["cartpole-64", "cheetah-16", "pong-8"])
def test_listed_envs_keep_their_speed(name, race):
    assert against(race, "0.3.0", WORKLOADS[name], rounds=41) >= 0.97


@pytest.mark.parametrize("way", ["lock-step", "first-k"])
@pytest.mark.parametrize("name", ["cartpole-8", "cartpole-64", "cheetah-16"])
def test_the_door_costs_nothing(name, way, race):
    workload = WORKLOADS[name] if way == "lock-step" else by_halves(name)
    assert against(race, "0.3.0", workload, rounds=41) >= 0.97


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
