"""Envs that wait, and long evaluations."""

import json
import subprocess
import sys
from functools import partial

from benchmarks.envs import Simulated, Sleeper
from benchmarks.workloads import WORKLOADS
from shmvec._bench import subjects
from shmvec._bench.subjects import GYM_ASYNC, SHMVEC, Workload


def against_gymnasium(workload):
    kinds = {SHMVEC: subjects.shmvec_subject, GYM_ASYNC: subjects.gym_async}
    return {name: partial(kind, workload) for name, kind in kinds.items()}


def test_envs_with_a_simulator_each(race):
    assert race(against_gymnasium(Workload(Simulated, 16)))(SHMVEC, GYM_ASYNC) >= 1.0


def test_256_threads(race):
    assert race(against_gymnasium(WORKLOADS["waiting-256"]))(SHMVEC, GYM_ASYNC) >= 2.5


def test_1000_threads_in_first_k(race, record):
    workload = Workload(partial(Sleeper, 0.2), 1000, k=64, threaded=True)
    rate = race({SHMVEC: partial(subjects.shmvec_subject, workload)}, 3, 5.0).result.rate(SHMVEC)
    assert record("share of the ideal rate", rate / 5000) >= 0.85


def output_of(program, *arguments):
    return json.loads(subprocess.check_output([sys.executable, "-c", program, *arguments]))


MEMORY = """
import gymnasium, psutil, shmvec, sys
from benchmarks.envs import Sleeper
if sys.argv[1] == "shmvec":
    envs = shmvec.AsyncVectorEnv([Sleeper] * 256, threaded=True)
else:
    envs = gymnasium.vector.AsyncVectorEnv([Sleeper] * 256)
envs.reset()
for _ in range(20):
    envs.step(envs.action_space.sample())
family = [psutil.Process(), *psutil.Process().children(recursive=True)]
print(sum(each.memory_full_info().pss for each in family) / 1e6)
envs.close()
"""


def test_the_memory_of_256_threads(benchmark, record):
    record("Gymnasium, MB", output_of(MEMORY, "gymnasium"))
    assert record("shmvec, MB", benchmark.pedantic(output_of, (MEMORY, "shmvec"), rounds=1)) < 150


EVALUATION = """
import numpy as np, psutil, shmvec, sys, time
count = int(sys.argv[1])
with shmvec.make_vec("CartPole-v1", 64) as envs:
    before, started = psutil.Process().memory_info().rss, time.perf_counter()
    shmvec.evaluate(envs, lambda obs: np.zeros(len(obs), int), count, log=f"{count}.jsonl")
    seconds = time.perf_counter() - started
peak = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
print([1e6 * seconds / count, (peak - before) / count])
"""


def test_a_logged_evaluation_is_linear(benchmark, record):
    def both():
        return [output_of(EVALUATION, str(count)) for count in (10**4, 10**5)]

    small, large = benchmark.pedantic(both, rounds=1)
    for at, unit in enumerate(("us", "bytes")):
        few = record(f"{unit} for each of 10^4 episodes", small[at])
        assert record(f"{unit} for each of 10^5 episodes", large[at]) < 1.5 * few
