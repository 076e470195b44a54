"""The caller's OpenMP threads sleep while envs step, and are otherwise left as they were."""

import os
import sys
import textwrap

import pytest

from tests.support import scripts

pytestmark = [
    pytest.mark.alone,
    pytest.mark.skipif(
        sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="nothing spins"
    ),
]

START = """
import ctypes, itertools, logging, os, shutil, signal, threading, time
import shmvec
from shmvec._engine.pool import parking
from tests.support.envs import Counter
from tests.support.interrupts import interrupted

os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
libc, gomp, ACTIONS = ctypes.CDLL(None), ctypes.CDLL("libgomp.so.1"), [0, 0]
# On a busy machine parking does not pay, and the threads may be named instead.
parking._STAKE_SECONDS = float("inf")
logging.disable()

class Busy(Counter):
    def step(self, action):
        until = time.thread_time() + 0.001
        while time.thread_time() < until:
            pass
        if action:
            os.kill(self.name, signal.SIGUSR1)
            time.sleep(0.001)
        return super().step(0)

def pool(**options):
    envs = shmvec.AsyncVectorEnv([lambda pid=os.getpid(): Busy(pid)] * 2, **options)
    envs.reset()
    return envs

def another_copy(name):
    path = next(x.split()[-1] for x in open("/proc/self/maps") if "/libgomp.so" in x)
    return ctypes.CDLL(shutil.copy(path, os.path.abspath(f"libgomp-{name}.so.1")))

def compute(library=gomp):
    library.GOMP_parallel(libc.getpid, None, 0, 0)

def threads():
    time.sleep(0.02)  # for those that are ending
    return set(os.listdir("/proc/self/task"))

def until_parked(envs, library=gomp):
    levels = []
    signal.signal(signal.SIGUSR1, lambda *_: levels.append(library.omp_get_level()))
    while 1 not in levels:
        compute(library), envs.step([1, 0])
"""


@pytest.fixture(autouse=True)
def default_threads(monkeypatch):
    for name in ("OMP_NUM_THREADS", "OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
        monkeypatch.delenv(name, raising=False)


def output_of(script):
    return scripts.output_of(START + textwrap.dedent(script)).split()


def test_a_team_is_parked_while_envs_step_and_stays_the_same():
    script = """
    with pool() as envs:
        used, unused, cores = another_copy("a"), another_copy("b"), os.sched_getaffinity(0)
        compute(used)
        before = threads()
        until_parked(envs, used)
        print(threads() == before)
        with pool() as second:
            print(*second.call("run", lambda _: "libgomp-a" in open("/proc/self/maps").read()))
    print(threads() <= before, os.sched_getaffinity(0) == cores)
    """
    assert output_of(script) == ["True"] * 5


def test_a_team_that_was_ended_is_not_started_again():
    script = """
    with pool() as envs:
        until_parked(envs)
        gomp.omp_pause_resource_all(1)
        before = threads()
        envs.step(ACTIONS)
        print(threads() == before)
    """
    assert output_of(script) == ["True"]


@pytest.mark.slow
def test_no_interrupt_leaves_the_caller_in_a_region():
    script = """
    with pool() as envs:
        until_parked(envs)
        before, left = threads(), set()
        for after in itertools.count():
            if not interrupted(lambda: envs.step(ACTIONS), after, as_a_signal=True):
                break
            left.add(gomp.omp_get_level())
            envs.reset(), until_parked(envs)
        print(left, threads() == before)
    """
    assert output_of(script) == ["{0}", "True"]


def test_a_fork_does_not_wait_for_its_parents_team():
    script = """
    compute()
    if not (pid := os.fork()):
        signal.alarm(20)
        fresh = another_copy("a")
        pool().close()
        with pool() as envs:
            until = time.monotonic() + 0.3
            while time.monotonic() < until:
                compute(fresh), envs.step(ACTIONS)
        os._exit(0)
    print(os.waitpid(pid, 0)[1])
    """
    assert output_of(script) == ["0"]
