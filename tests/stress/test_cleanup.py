"""Nothing is left behind."""

import contextlib
import gc
import multiprocessing
import os
import signal
import subprocess
import threading
import time

import numpy as np
import psutil
import pytest

import shmvec
from tests.support import leaks, scripts
from tests.support.envs import HANG, STUBBORN, Counter, Faulty, Frames, Scripted, counters


def closed(folder):
    return {path.name[-1]: path.read_text() for path in folder.glob("closed-*")}


@pytest.mark.alone
def test_close_is_bounded_and_closes_every_healthy_env(tmp_path):
    factories = counters(6, Faulty, closed_folder=tmp_path)
    envs = shmvec.AsyncVectorEnv(factories, num_workers=3, context="fork")
    envs.reset()
    envs.step_async([0, 0, HANG, 0, 0, STUBBORN])
    started = time.monotonic()
    with pytest.warns() as caught:
        envs.close()
    said = " ".join(str(each.message) for each in caught)
    assert "env 2 was interrupted and envs 4, 5 did not finish" in said and "pending" in said
    assert time.monotonic() - started < 5
    # Env 4 shares its process with one that no signal but SIGKILL can reach.
    assert closed(tmp_path) == dict.fromkeys("0123", "x")


def test_an_env_that_hangs_or_raises_in_close_spares_its_neighbours(tmp_path):
    class BadClose(Counter):
        def close(self):
            if self.name == 0:
                raise RuntimeError("will not close")
            if self.name == 1:
                time.sleep(1000)
            super().close()

    factories = counters(3, BadClose, closed_folder=tmp_path)
    with pytest.warns(RuntimeWarning, match="env 1 did not finish closing"):
        shmvec.AsyncVectorEnv(factories, num_workers=1, context="fork").close(timeout=0.2)
    assert closed(tmp_path) == {"2": "x"}


def test_close_with_megabytes_of_unread_infos(tmp_path, platform):
    class Chatty(Counter):
        def step(self, action):
            return *super().step(action)[:4], {"log": bytes(8_000_000)}

    envs = shmvec.AsyncVectorEnv(counters(4, Chatty, closed_folder=tmp_path), context="fork")
    envs.reset()
    envs.send([0] * 4)
    envs.close()
    assert closed(tmp_path) == dict.fromkeys("0123", "x")


def test_a_dropped_pool_closes_itself(tmp_path):
    envs = shmvec.AsyncVectorEnv(counters(2, closed_folder=tmp_path), context="fork")
    envs.reset()
    envs.step([0, 0])
    del envs
    assert closed(tmp_path) == dict.fromkeys("01", "x")


@pytest.mark.parametrize("ending", ["pass", "sys.exit(3)", "1 / 0"])
def test_a_pool_left_open_is_closed_without_noise(ending, tmp_path):
    code = "import shmvec, sys; from tests.support.envs import counters; "
    code += (
        f"envs = shmvec.AsyncVectorEnv(counters(2, closed_folder='.')); envs.send_reset(); {ending}"
    )
    result = scripts.python("-X", "dev", "-c", code)
    assert result.stderr.count("Traceback") == (ending == "1 / 0")
    assert ending == "1 / 0" or result.stderr == ""
    assert closed(tmp_path) == dict.fromkeys("01", "x")


def test_a_forked_child_leaves_its_parents_pool_alone():
    code = """
    import os, shmvec, sys
    envs = shmvec.make_vec("CartPole-v1", 2)
    envs.reset()
    if os.fork() == 0:
        try:
            envs.step([0, 0])
        except shmvec.ShmvecError as error:
            print("forked" in str(error))
        envs.close()
        sys.exit()
    os.wait()
    print(envs.step([0, 0])[1])
    """
    assert scripts.output_of(code) == "True\n[1. 1.]"


DOOMED = """
import ctypes, os, shmvec, subprocess, sys, time
from tests.support.envs import *
moment = sys.argv[1]
def announce_and(what):
    subprocess.Popen(["sleep", "1000"])
    print("now", flush=True)
    misbehave(what)
if moment == "launch":
    print("now", flush=True)
factory = (lambda: announce_and(HANG)) if moment == "factory" else Counter
envs = shmvec.AsyncVectorEnv([factory] * 4, num_workers=4)
if moment == "step":
    envs.call("run", lambda env: announce_and(STUBBORN))
if moment == "idle, with a child forked from C" and ctypes.CDLL(None).fork() == 0:
    os.read(0, 1)
    os._exit(0)
print("now", flush=True)
time.sleep(1000)
"""


@pytest.mark.parametrize(
    "moment", ["launch", "factory", "idle, with a child forked from C", "step"]
)
@pytest.mark.alone
def test_nothing_outlives_a_killed_caller(moment, platform):
    names = leaks.names()
    with scripts.start(DOOMED, moment) as script:
        assert script.stdout.readline().startswith("now")
        while not psutil.Process(script.pid).children():
            os.sched_yield()
        script.kill()
        deadline = time.monotonic() + 2

        def ours():
            pids = []
            for each in leaks.live_descendants():
                with contextlib.suppress(ProcessLookupError):  # it has ended meanwhile
                    if os.getpgid(each.pid) != script.pid:
                        pids.append(each.pid)
            return pids

        assert not leaks.wait_until_gone(ours(), 2)
        assert not leaks.wait_until_gone(ours(), max(deadline - time.monotonic(), 0))
        assert leaks.names() == names
        script.communicate("x")


def test_a_nudge_ends_no_worker_while_it_makes_its_semaphore():
    code = """
    import os, pathlib, posix_ipc, shmvec, signal
    from tests.support.envs import Counter
    def make(name, flags=0, real=posix_ipc.Semaphore, caller=os.getpid()):
        if flags and os.getpid() != caller:
            os.kill(os.getpid(), signal.SIGUSR2)  # as when the caller has just been killed
            pathlib.Path("whole").touch()
        return real(name, flags)
    posix_ipc.Semaphore = make
    try:
        shmvec.AsyncVectorEnv([Counter], context="fork")
    except shmvec.WorkerDiedError as error:
        print("SIGUSR2" in str(error), os.path.exists("whole"))
    """
    assert scripts.output_of(code, SHMVEC_PORTABLE="1") == "True True"


@pytest.mark.alone
def test_no_name_lasts_while_a_pool_runs(platform):
    names = leaks.names()
    with shmvec.AsyncVectorEnv(counters(4, Frames)) as envs:
        assert envs.reset()[0].shape[0] == 4
        assert leaks.names() == names


@pytest.mark.parametrize("context", ["forkserver", "fork"])
def test_a_pool_outlives_the_thread_that_made_it(context):
    made = []
    thread = threading.Thread(
        target=lambda: made.append(shmvec.AsyncVectorEnv(counters(2), context=context))
    )
    thread.start()
    thread.join()
    with made[0] as envs:
        assert leaks.wait_until_gone(envs.call("pid")[:1], 0.3)
        assert envs.reset()[0].shape == (2, 4)


def start_children(env):
    child = multiprocessing.get_context("fork").Process(target=int)
    child.start()
    child.join()
    env.forgotten = subprocess.Popen(["sleep", "1000"])
    return child.exitcode, env.forgotten.pid


def use_a_pool(context, results):
    with shmvec.AsyncVectorEnv(counters(2), context=context) as envs:
        results.send(envs.call("run", start_children))


@pytest.mark.parametrize("context", ["forkserver", "fork"])
@pytest.mark.slow
def test_a_daemon_may_have_a_pool_whose_envs_have_children(context):
    ours, theirs = multiprocessing.Pipe()
    daemon = multiprocessing.get_context("fork").Process(
        target=use_a_pool, args=(context, theirs), daemon=True
    )
    with ours, theirs:
        daemon.start()
        daemon.join()
        exit_codes, pids = zip(*ours.recv(), strict=True)
    daemon.close()
    assert exit_codes == (0, 0)
    assert not leaks.wait_until_gone(pids, 2)


def test_several_pools_coexist_and_close_in_any_order():
    pools = [
        shmvec.AsyncVectorEnv(counters(3), context=each) for each in ("forkserver", "fork", None)
    ]
    while pools:
        for envs in pools:
            envs.reset()
            envs.step_async([id(envs) % 1000] * 3)
        for envs in pools:
            assert envs.step_wait()[1].tolist() == [id(envs) % 1000] * 3
        pools.pop(0).close()


@pytest.mark.slow
def test_200_cycles_leave_everything_flat():
    def usage():
        gc.collect()
        process = psutil.Process()
        zombies = [each for each in process.children() if each.status() == psutil.STATUS_ZOMBIE]
        return len(leaks.descriptors()), len(leaks.segments()), len(zombies)

    kept = []
    for cycle in range(200):
        with shmvec.AsyncVectorEnv(
            [Scripted] * 2, context="fork" if cycle % 50 else "forkserver"
        ) as envs:
            envs.reset()
        kept.append(envs)
        if cycle == 10:
            early, memory = usage(), psutil.Process().memory_info().rss
    assert usage() == early
    assert psutil.Process().memory_info().rss - memory < 190 * 30_000  # the objects themselves


def test_no_signal_handler_is_installed():
    def handlers():
        return [signal.getsignal(each) for each in signal.valid_signals()], signal.pthread_sigmask(
            0, ()
        )

    before = handlers()
    with shmvec.AsyncVectorEnv(counters(2)) as envs:
        envs.reset()
        envs.step(np.zeros(2, int))
        assert handlers() == before
