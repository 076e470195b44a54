"""Find what a test has left behind."""

import contextlib
import gc
import os
import time
from pathlib import Path

import psutil

# Helpers that the standard library keeps for the life of a process, for frameworks' own classes.
STDLIB_HELPERS = ("multiprocessing.resource_tracker", "multiprocessing.forkserver")


def live_descendants():
    found = set()
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            is_helper = process.ppid() == os.getpid() and any(
                name in " ".join(process.cmdline()) for name in STDLIB_HELPERS
            )
            if process.status() != psutil.STATUS_ZOMBIE and not is_helper:
                found.add(process)
    return found


def descriptors():
    found = set()
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            found.add((name, os.readlink(f"/proc/self/fd/{name}")))
    return found


def names():
    return set(os.listdir("/dev/shm"))


def lasting_names(before):
    """A test run beside this one has names too, while its pools start. A leaked name stays."""
    new, deadline = {name for name in names() - before if "shmvec" in name}, time.monotonic() + 30
    while new and time.monotonic() < deadline:
        time.sleep(0.01)
        new &= names()
    return new


def segments():
    mapped = Path("/proc/self/maps").read_text().splitlines()
    return {line for line in mapped if "memfd:shmvec" in line or "/dev/shm/" in line}


def snapshot():
    own = {"processes": live_descendants(), "descriptors": descriptors(), "segments": segments()}
    return own | {"names": names()}


def assert_none_since(before):
    strays = live_descendants() - before["processes"]
    described = [f"{process.pid} {process.name()}" for process in strays]
    for process in strays:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    assert not described, f"processes were left running: {described}"
    gc.collect()  # a batch that the test kept holds its mapping until then
    assert not lasting_names(before["names"])
    for kind, now in {"descriptors": descriptors(), "segments": segments()}.items():
        assert not now - before[kind], f"{kind} leaked: {now - before[kind]}"


def assert_no_actors():
    import ray

    alive = [each for each in ray._private.state.actors().values() if each["State"] != "DEAD"]
    assert not alive, f"actors were left: {alive}"


def wait_until_gone(pids, seconds):
    """Return the pids that still run after `seconds`."""
    processes = []
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            processes.append(psutil.Process(pid))
    return [process.pid for process in psutil.wait_procs(processes, seconds)[1]]
