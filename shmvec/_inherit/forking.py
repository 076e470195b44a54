"""Rule 1: fork only a process that has one thread.

A child has only the thread that forked it, and waits for ever on any other. This observes the
threads instead of knowing their libraries, once idle pools have had their chance to end.
"""

from __future__ import annotations

import contextlib
import ctypes
import multiprocessing
import os
import signal
import sys
import threading
from pathlib import Path

# No child ever waits for these: by the module of a Python thread's class, or a native one's name.
_HARMLESS_CLASSES = ("tqdm._monitor",)
_HARMLESS_NAMES = ("SDL", "jemalloc_bg_thd")
_DEVICES = ("/dev/nvidia", "/dev/kfd", "/dev/dri/", "/dev/accel", "/dev/dxg")
_EXITING = 0x4  # among a task's flags


def reason_to_start_clean() -> str | None:
    method = multiprocessing.get_start_method(allow_none=True)
    return hazard() if method in (None, "fork") else f"the start method is set to {method!r}"


def hazard() -> str | None:
    """Return why a fork of this process would be unsafe."""
    if sys.platform != "linux":
        return f"forking is unsafe on {sys.platform}"
    harmless = [x for x in threading.enumerate() if type(x).__module__ in _HARMLESS_CLASSES]
    if sys._current_frames().keys() - {threading.get_ident(), *(x.ident for x in harmless)}:
        return "another Python thread is running"
    for target in _open_files():
        if target.startswith(_DEVICES):
            return f"a GPU is in use ({target})"
    if "mpi4py.MPI" in sys.modules:
        return "MPI is in use"
    known = {threading.get_native_id(), *(each.native_id for each in harmless)}
    for end_pools in (_run_fork_handlers, end_idle_pools):
        if _other_threads(known):
            end_pools()
    if others := _other_threads(known):
        return f"a library's threads are running ({', '.join(sorted(set(others)))})"
    return None


def end_idle_pools() -> None:
    """End the pools that have no fork handler to do it. Each starts again when it is needed."""
    import threadpoolctl

    for library in threadpoolctl.ThreadpoolController().select(user_api="openmp").lib_controllers:
        with contextlib.suppress(AttributeError):  # before OpenMP 5
            library.dynlib.omp_pause_resource_all(1)
    with contextlib.suppress(KeyError, AttributeError):
        opencv = sys.modules["cv2"]
        count = opencv.getNumThreads()
        opencv.setNumThreads(1)
        opencv.setNumThreads(count)


def _run_fork_handlers() -> None:
    """A library such as OpenBLAS ends its pool at any fork. Python's own hooks do not see this."""
    pid = ctypes.PyDLL(None).fork()
    if pid == 0:
        os._exit(0)
    if pid > 0:
        with contextlib.suppress(ProcessLookupError, ChildProcessError):
            os.kill(pid, signal.SIGKILL)  # it may be stuck already
            os.waitpid(pid, 0)


def _open_files() -> list[str]:
    targets = []
    with contextlib.suppress(OSError):
        for name in os.listdir("/proc/self/fd"):
            with contextlib.suppress(OSError):
                targets.append(os.readlink(f"/proc/self/fd/{name}"))
    return targets


def _other_threads(known: set[int | None]) -> list[str]:
    names = []
    for task in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):  # it has just ended
            head, _, rest = (task / "stat").read_text(errors="replace").rpartition(")")
            name, flags = head.partition("(")[2], int(rest.split()[6])
            if not (
                int(task.name) in known or flags & _EXITING or name.startswith(_HARMLESS_NAMES)
            ):
                names.append(name)
    return names
