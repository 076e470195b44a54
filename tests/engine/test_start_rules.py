"""When a fork is safe, and what is said when a rule of docs/workers.md cannot be kept."""

import ctypes
import logging
import os
import threading
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import shmvec
from tests.support import scripts
from tests.support.envs import Counter

NATIVE_THREAD = """
import ctypes
libc = ctypes.CDLL(None)
libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.pause, None)
"""


def test_any_native_thread_rules_a_fork_out():
    code = f"""{NATIVE_THREAD}
import logging, sys, shmvec
logging.basicConfig(stream=sys.stdout, level=logging.INFO)
shmvec.make_vec("CartPole-v1", 2).close()"""
    assert "clean interpreter, because a library's threads" in scripts.output_of(code)


def test_every_import_survives_what_windows_lacks():
    code = """
    import ctypes, mmap, os, select, selectors, signal, socket, sys
    import asyncio, gymnasium
    sys.modules.update(dict.fromkeys(["posix_ipc", "resource", "fcntl", "termios", "pwd"]))
    for module, names in {
        os: "fork register_at_fork sched_yield sched_getaffinity killpg sysconf uname getuid",
        signal: "SIGKILL SIGALRM SIGPROF SIGVTALRM SIGUSR1 SIGUSR2 SIGCHLD pthread_sigmask",
        mmap: "MAP_SHARED MAP_PRIVATE PROT_READ PROT_WRITE",
        select: "poll epoll", selectors: "PollSelector", socket: "AF_UNIX", ctypes: "CDLL PyDLL",
    }.items():
        for name in names.split():
            delattr(module, name)
    import shmvec, shmvec.adapters.envpool, shmvec._bench.cli
    sys.platform = "win32"
    try:
        shmvec.make_vec("CartPole-v1")
    except shmvec.ShmvecError as error:
        print(error)"""
    assert "Windows" in scripts.output_of(code)


def test_an_idle_pool_of_threads_does_not(caplog):
    caplog.set_level(logging.INFO, "shmvec")
    np.ones((500, 500)) @ np.ones((500, 500))
    shmvec.AsyncVectorEnv([Counter]).close()
    assert "Forking" in caplog.text


@pytest.mark.parametrize("context", [None, "fork", "forkserver"])
def test_threads_that_an_envs_import_starts_are_alive_in_its_worker(context):
    Path("threaded.py").write_text(f"from tests.support.envs import Counter\n{NATIVE_THREAD}")
    code = f"""
    import gymnasium, os, shmvec
    gymnasium.register("Threaded-v0", "threaded:Counter")
    with shmvec.make_vec("Threaded-v0", 2, 2, dict(context={context!r})) as envs:
        print(*envs.call("run", lambda _: len(os.listdir("/proc/self/task"))))"""
    assert scripts.output_of(code) == "2 2"


@pytest.mark.slow
def test_a_fallback_fork_that_hangs_is_given_up():
    code = """
    import shmvec, threading, warnings
    warnings.simplefilter("ignore")
    lock = threading.Lock()
    lock.acquire()
    threading.Thread(target=lock.acquire, daemon=True).start()
    try:
        shmvec.AsyncVectorEnv([lambda: lock.acquire()])
    except shmvec.ShmvecError as error:
        print(error)"""
    assert 'context="fork"' in scripts.output_of(code)


@pytest.mark.parametrize(
    "options", [{"num_workers": 1}, {"num_workers": 1, "threaded": True}], ids=str
)
def test_a_capture_that_cannot_be_copied_is_named(options):
    numbers = (at for at in range(9))
    with pytest.warns(RuntimeWarning, match="generator.*num_workers=2"):
        shmvec.AsyncVectorEnv([lambda: Counter(numbers)] * 2, **options).close()


def test_a_copy_does_not_depend_on_how_its_class_pickles():
    pytest.importorskip("mujoco")

    class Forgetful:
        def __getstate__(self):
            return {}

    held = Forgetful()
    held.level, task = 3, gymnasium.make("InvertedPendulum-v5")
    task.unwrapped.model.opt.gravity[2] = -1
    with shmvec.AsyncVectorEnv([lambda: Counter((held, task))] * 2, num_workers=1) as envs:
        assert envs.call("run", lambda env: env.name[0].level) == (3, 3)
        assert envs.call("run", lambda env: env.name[1].unwrapped.model.opt.gravity[2]) == (-1, -1)


def test_an_env_alone_in_a_fork_gets_no_copy():
    held = threading.local()
    with shmvec.AsyncVectorEnv([lambda: Counter(held)] * 2, num_workers=2) as envs:
        assert envs.call("run", lambda env: id(env.name)) == (id(held),) * 2


@pytest.mark.parametrize("context", ["fork", "forkserver"])
def test_the_working_folder_may_be_gone(context, tmp_path, monkeypatch):
    (folder := tmp_path / "gone").mkdir()
    monkeypatch.chdir(folder)
    folder.rmdir()
    with shmvec.AsyncVectorEnv([Counter] * 2, num_workers=1, context=context) as envs:
        assert envs.reset()[0].shape == (2, 4)


@pytest.mark.skipif("OMP_NUM_THREADS" in os.environ, reason="the user has chosen")
def test_an_envs_thread_has_one_openmp_thread():
    ctypes.CDLL("libgomp.so.1")
    with shmvec.AsyncVectorEnv([Counter] * 2, threaded=True) as envs:
        limits = envs.call("run", lambda _: ctypes.CDLL("libgomp.so.1").omp_get_max_threads())
    assert limits == (1, 1)


@pytest.mark.parametrize("pure", "01")
def test_each_env_has_its_own_normal_draws_with_any_bit_generator(pure):
    code = """
    import numpy as np, shmvec
    from tests.support.envs import Counter
    def draws(workers):
        np.random.set_bit_generator(np.random.PCG64(1))
        np.random.randn()
        with shmvec.AsyncVectorEnv([Counter] * 3, num_workers=workers) as envs:
            return [x for _ in range(3) for x in envs.call("run", lambda _: np.random.randn())]
    print(draws(1) == draws(3), len(set(draws(1))))"""
    assert scripts.output_of(code, SHMVEC_PURE=pure) == "True 9"
