"""A worker that cannot start on its core is moved, and never left or run with a pin."""

import itertools
import os
import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import posix_ipc
import psutil
import pytest

import shmvec
from shmvec._transport.shm import home_core
from shmvec._transport.shm.home_core import Shelter
from tests.envs import Counter, counters
from tests.interrupts import interrupted


@pytest.fixture
def two_cores():
    usable = os.sched_getaffinity(0)
    if len(usable) < 2:
        pytest.skip("needs two cores")
    os.sched_setaffinity(0, sorted(usable)[:2])
    yield os.sched_getaffinity(0)
    os.sched_setaffinity(0, usable)


@pytest.fixture
def hog(two_cores):
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        yield process.pid
        process.kill()


@pytest.fixture
def requests():
    semaphore = posix_ipc.Semaphore(None, posix_ipc.O_CREX, initial_value=1)
    semaphore.unlink()
    yield semaphore
    semaphore.close()


class CoreCounter(Counter):
    def step(self, action):
        return *super().step(action)[:4], {"cores": len(os.sched_getaffinity(0))}


def assert_steps_once_and_unpinned(envs, step):
    obs, *_, infos = envs.step(np.ones(2, int))
    assert (obs[:, 2].tolist(), infos["cores"].tolist()) == ([step] * 2, [2, 2])


def test_no_env_runs_pinned_beside_a_busy_process(two_cores, hog):
    os.sched_setaffinity(hog, {max(two_cores)})
    with shmvec.AsyncVectorEnv(counters(2, CoreCounter, length=9999), num_workers=2) as envs:
        envs.reset()
        for step in range(1, 1000):
            assert_steps_once_and_unpinned(envs, step)


def test_a_stalled_worker_is_moved_and_steps_once(two_cores):
    with shmvec.AsyncVectorEnv(counters(2, CoreCounter, length=9999), num_workers=2) as envs:
        envs.reset()
        worker = psutil.Process(envs.call("pid")[1])
        away_until = envs._pool._backend._lane_words.away_until
        for step in itertools.count(1):  # a caller that has stopped spinning moves nobody
            worker.suspend()
            resume = threading.Timer(0.02, worker.resume)
            resume.start()
            assert_steps_once_and_unpinned(envs, step)
            resume.join()
            if away_until[0]:
                break
        assert_steps_once_and_unpinned(envs, step + 1)


def test_no_interrupt_loses_the_request_or_leaves_the_pin(two_cores, hog, requests):
    shelter = Shelter([hog, hog], [0.0])
    for after in itertools.count():
        cut_short = interrupted(lambda: shelter.take_in(1, requests), after)
        assert (requests.value, os.sched_getaffinity(hog)) == (1, two_cores)
        if not cut_short:
            break
    assert after > 100
    os.sched_setaffinity(hog, {min(two_cores)})
    shelter.take_in(1, requests)
    assert os.sched_getaffinity(hog) == {min(two_cores)}, "a user's own pin must stay"


def test_the_request_is_out_of_reach_while_the_pin_lasts(two_cores, hog, requests, monkeypatch):
    def move(*arguments):
        libc.sched_setaffinity(*arguments)
        seen.append((len(os.sched_getaffinity(hog)), requests.value))

    libc, seen = home_core._LIBC, []
    monkeypatch.setattr(home_core, "_LIBC", SimpleNamespace(sched_setaffinity=move))
    shelter = Shelter([hog, hog], [0.0])
    shelter.take_in(1, requests)
    requests.acquire(0)  # as the worker does, after which it must be left alone
    shelter.take_in(1, requests)
    assert (seen, requests.value) == ([(1, 0), (2, 0)], 0)
