"""Start-up to the first reset, and memory."""

import json
import statistics
import subprocess
import sys

import pytest

from benchmarks.test_releases import checkout

PROGRAM = """
import sys; sys.path[:0] = {path}
import gymnasium, json, psutil, threading, time, {module}
import {env}
if __name__ == "__main__":
    if {thread}:
        threading.Thread(target=time.sleep, args=(999,), daemon=True).start()
    started = time.perf_counter()
    envs = {module}.AsyncVectorEnv([{env}.make] * {count}, {options})
    envs.reset()
    seconds = time.perf_counter() - started
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    print(json.dumps([seconds, sum(each.memory_full_info().pss for each in family) / 1e6]))
    envs.close()
"""
LIGHT = "import gymnasium\ndef make(): return gymnasium.make('CartPole-v1')"
HEAVY = f"import pandas, scipy.interpolate, matplotlib.pyplot\n{LIGHT}"  # as highway-env imports
OWN = "from benchmarks.workloads import own\nmake = own('cartpole-64').factory"
FORKED = "Gymnasium, forked"


@pytest.fixture
def start(benchmark, record, tmp_path):
    (tmp_path / "light.py").write_text(LIGHT)
    (tmp_path / "heavy.py").write_text(HEAVY)
    (tmp_path / "unknown.py").write_text(OWN)

    def once(env, count, module, options, thread=False, path=()):
        (tmp_path / "start.py").write_text(PROGRAM.format(**locals()))
        return json.loads(subprocess.check_output([sys.executable, "start.py"]))

    def seconds_and_megabytes(env, count, subjects, times=3):
        def rounds():
            orders = [list(subjects)[:: (-1) ** at] for at in range(times)]
            return [{k: once(env, count, *subjects[k]) for k in order} for order in orders]

        runs = benchmark.pedantic(rounds, rounds=1)
        return [
            {k: record(f"{k}, {unit}", statistics.median(x[k][at] for x in runs)) for k in subjects}
            for at, unit in enumerate(("s", "MB"))
        ]

    return seconds_and_megabytes


def test_64_cartpoles(start):
    subjects = {
        "shmvec": ("shmvec", ""),
        "shmvec, 64 workers": ("shmvec", "num_workers=64"),
        "shmvec, 64 clean workers": ("shmvec", "num_workers=64", True),
        FORKED: ("gymnasium.vector", "context='fork'"),
        "Gymnasium, spawned": ("gymnasium.vector", "context='spawn'"),
    }
    seconds, megabytes = start("light", 64, subjects)
    assert megabytes["shmvec"] < megabytes[FORKED] / 2
    assert seconds["Gymnasium, spawned"] > 8 * seconds["shmvec"]
    assert seconds["Gymnasium, spawned"] > 3 * seconds["shmvec, 64 workers"]
    assert megabytes["shmvec, 64 workers"] < 1.5 * megabytes[FORKED]


@pytest.mark.parametrize(("env", "options"), [("unknown", ""), ("light", "num_workers=64")])
def test_a_process_for_each_env(env, options, start, record):
    subjects = {"shmvec": ("shmvec", options), FORKED: ("gymnasium.vector", "context='fork'")}
    seconds, megabytes = start(env, 64, subjects, times=7)
    time = record("time, times Gymnasium's", seconds["shmvec"] / seconds[FORKED])
    memory = record("memory, times Gymnasium's", megabytes["shmvec"] / megabytes[FORKED])
    assert memory <= 1.2
    assert time <= 1.25


def test_heavy_imports(start):
    subjects = {
        "shmvec, forked": ("shmvec", "num_workers=8"),
        "shmvec, clean": ("shmvec", "num_workers=8", True),
        FORKED: ("gymnasium.vector", "context='fork'"),
    }
    _, megabytes = start("heavy", 8, subjects)
    assert max(megabytes.values()) < 1.5 * megabytes[FORKED]


@pytest.mark.parametrize(("env", "count"), [("light", 64), ("heavy", 8)])
def test_against_the_last_release(env, count, start):
    paths, ways = {"now": [], "0.2.0": [checkout("0.2.0")]}, {"forked": False, "clean": True}
    subjects = {f"{x}, {y}": ("shmvec", "", ways[y], paths[x]) for y in ways for x in paths}
    for figures in start(env, count, subjects):
        assert max(figures[f"now, {way}"] / figures[f"0.2.0, {way}"] for way in ways) < 1.1
