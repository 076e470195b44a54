"""Workers wake each other for a lock-step, and none depends on that."""

import multiprocessing
import os
import signal
import time

import numpy as np
import psutil
import pytest

import shmvec
from tests.support.envs import counters

SIZE = 22  # three levels


def until(condition):
    while not condition():
        time.sleep(0.005)


@pytest.fixture
def asleep():
    with shmvec.AsyncVectorEnv(counters(SIZE), num_workers=SIZE, on_error="restart") as envs:
        envs.reset()
        workers = [psutil.Process(int(pid)) for pid in envs.stats().pids]
        until(lambda: all(each.status() == psutil.STATUS_SLEEPING for each in workers))
        yield envs, workers


def test_all_step_while_the_caller_does_other_things(asleep):
    envs, _ = asleep
    envs.step_async(np.zeros(SIZE, int))
    until(lambda: envs.stats().steps.all())
    envs.step_wait()
    assert envs.stats().steps.tolist() == [1] * SIZE


def test_a_stopped_worker_holds_up_no_other(asleep):
    envs, workers = asleep
    workers[0].suspend()
    envs.step_async(np.zeros(SIZE, int))
    while not envs.stats().steps[1:].all():
        with pytest.raises(multiprocessing.TimeoutError):
            envs.step_wait(0.02)
    workers[0].resume()
    envs.step_wait()
    assert envs.stats().steps.tolist() == [1] * SIZE


def test_a_dead_worker_holds_up_no_other(asleep):
    envs, workers = asleep
    os.kill(workers[0].pid, signal.SIGKILL)
    truncated = envs.step(np.zeros(SIZE, int))[3]
    assert np.flatnonzero(truncated).tolist() == [0]
    assert envs.stats().steps[1:].tolist() == [1] * (SIZE - 1)
