"""Signal handlers, second threads, and what they may and may not do to a call."""

import contextlib
import copy
import os
import pickle
import signal
import sys
import threading

import numpy as np
import pytest
from gymnasium import error

import shmvec
from tests.support import scripts
from tests.support.envs import GATE, Counter, Faulty, Gate, counters


class Signals(Faulty):
    """Signals the caller from inside a step, and then waits at the gate."""

    caller = os.getpid()

    def step(self, action):
        if action == GATE and self.name == 0:
            os.kill(self.caller, signal.SIGUSR1)
        return super().step(action if self.name == 0 else 0)


@contextlib.contextmanager
def handling(handler):
    before = signal.signal(signal.SIGUSR1, lambda *_: handler())
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR1, before)


WAITS = {
    "step": lambda envs: envs.step(np.full(2, GATE))[1],
    "halves": lambda envs: (envs.step_async(np.full(2, GATE)), envs.step_wait())[1][1],
    "first-k": lambda envs: (envs.send(np.full(2, GATE)), envs.recv(2))[1].rewards,
}


@pytest.fixture
def gate(tmp_path):
    return Gate(tmp_path)


@pytest.fixture
def envs(gate):
    with shmvec.AsyncVectorEnv(counters(2, Signals, gate=gate.path), num_workers=2) as pool:
        pool.reset()
        pool.step(np.zeros(2, int))  # so that the next step takes the quickest way
        yield pool


def from_a_thread(gate, action):
    """Run `action` while the main thread's call is under way, and return its outcome."""
    outcome = []

    def run():
        with gate.hold():
            inside.wait()
            try:
                outcome.append(action())
            except Exception as caught:
                outcome.append(caught)

    inside, thread = threading.Event(), threading.Thread(target=run)
    thread.start()
    return thread, inside, outcome


@pytest.mark.parametrize("wait", WAITS)
@pytest.mark.parametrize("kind", [SystemExit, TimeoutError, ValueError])
def test_a_handlers_exception_comes_out(envs, gate, wait, kind):
    def handler():
        raise kind("preempted")

    with handling(handler), pytest.raises(kind, match="preempted"):
        WAITS[wait](envs)
    gate.open()
    with contextlib.suppress(error.NoAsyncCallError):
        envs.step_wait()
    assert envs.reset()[0][:, 2].tolist() == [0, 0]


def test_a_handlers_exception_is_not_restarted_away_in_this_process():
    def handler():
        raise TimeoutError("preempted")

    with shmvec.AsyncVectorEnv([Signals], num_workers=0, on_error="restart") as envs:
        envs.reset()
        with handling(handler), pytest.raises(TimeoutError):
            envs.step([GATE])


def test_a_handlers_exception_comes_out_in_an_idle_worker():
    def install(_):
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(9))

    with shmvec.AsyncVectorEnv([Counter]) as envs:
        envs.call("run", install)
        pid = envs.call("pid")[0]
        with pytest.raises(shmvec.WorkerDiedError, match="code 9"):
            for _ in range(1000):  # with pauses, so that it is asleep and not spinning
                threading.Event().wait(0.02)
                os.kill(pid, signal.SIGUSR1)
                envs.call("pid")


@pytest.mark.parametrize("wait", ["step", "first-k"])
def test_a_call_from_a_second_thread_is_refused_and_disturbs_nothing(envs, gate, wait):
    refusals = []

    def intrude():
        while not any(frame.f_code.co_name == "select" for frame in sys._current_frames().values()):
            os.sched_yield()  # until the main thread sleeps inside its call
        for call in (envs.reset, envs.recv, envs.stats, lambda: envs.step(np.zeros(2, int))):
            with pytest.raises(shmvec.ShmvecError, match="one call at a time") as caught:
                call()
            refusals.append(caught)

    with handling(lambda: inside.set()):
        thread, inside, _ = from_a_thread(gate, intrude)
        assert sorted(WAITS[wait](envs)) == [0, GATE]
        thread.join()
    assert len(refusals) == 4 and envs.step(np.ones(2, int))[0][:, 2].tolist() == [3, 3]


def test_a_call_from_a_handler_is_refused_and_disturbs_nothing(envs, gate):
    def handler():
        with pytest.raises(shmvec.ShmvecError, match="signal handler"):
            envs.get_attr("name")
        gate.open()

    with handling(handler):
        assert WAITS["step"](envs).tolist() == [GATE, 0]


@pytest.mark.filterwarnings("ignore:When the pool closed", "ignore:closed while")
@pytest.mark.parametrize("wait", WAITS)
@pytest.mark.parametrize("who", ["handler", "thread"])
def test_close_ends_a_waiting_call(envs, wait, who):
    closer = threading.Thread(target=envs.close, args=(0,))
    with (
        handling(closer.start if who == "thread" else closer.run),
        pytest.raises(error.ClosedEnvironmentError),
    ):
        WAITS[wait](envs)
    if who == "thread":
        closer.join()


@pytest.mark.slow
def test_close_from_a_thread_at_any_moment():
    code = """
    import gymnasium, numpy, shmvec, threading
    for attempt in range(40):
        envs = shmvec.make_vec("CartPole-v1", 4)
        envs.reset()
        closer = threading.Timer(attempt / 5000, envs.close)
        closer.start()
        try:
            while True:
                envs.step(numpy.zeros(4, int))
        except gymnasium.error.ClosedEnvironmentError:
            closer.join()
    print("done")
    """
    assert scripts.output_of(code) == "done"


@pytest.mark.parametrize("copier", [copy.deepcopy, pickle.dumps])
def test_a_pool_says_why_it_cannot_be_copied(envs, copier):
    with pytest.raises(TypeError, match="worker processes"):
        copier(envs)
