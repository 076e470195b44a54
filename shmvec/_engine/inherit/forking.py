"""Rule 1: fork only a process that has one thread.

A child has only the thread that forked it, and waits for ever on any other. This observes the
threads instead of knowing their libraries, once idle pools have had their chance to end.
"""

from __future__ import annotations

import contextlib
import ctypes
import multiprocessing
import os
import re
import signal
import sys
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from shmvec._base.machine import is_a_fork
from shmvec._base.thread_limits import loaded_libraries

if TYPE_CHECKING:
    from threadpoolctl import LibController

UNSAFE_HERE = "forking is safe only on Linux"
# No child ever waits for these: by the module of a Python thread's class, or a native one's name.
_HARMLESS_CLASSES = ("tqdm._monitor",)
_HARMLESS_NAMES = ("SDL", "jemalloc_bg_thd")
_NOTEBOOKS = "ZMQbg"  # the threads of its sockets, which are no env's
_DEVICES = ("/dev/nvidia", "/dev/kfd", "/dev/dri/", "/dev/accel", "/dev/dxg")
_USING_JAX = frozenset({"jax", "flax", "mjx", "optax"})
_DRAWING = frozenset({"OpenGL", "glfw", "moderngl", "mujoco", "pyglet"})
_USING_GPUS = _DRAWING | {"cuda", "numba", "torch"}
_GL_DRIVERS = re.compile(rb"libOSMesa|libgallium|_dri\.so|lib(EGL|GLX)_nvidia")
_EXITING = 0x4  # among a task's flags


def reason_to_start_clean() -> str | None:
    method = multiprocessing.get_start_method(allow_none=True)
    return hazard() if method in (None, "fork") else f"the start method is set to {method!r}"


def hazard() -> str | None:
    """Return why a fork of this process would be unsafe."""
    if sys.platform != "linux":
        return UNSAFE_HERE
    harmless = [x for x in threading.enumerate() if type(x).__module__ in _HARMLESS_CLASSES]
    running = {*sys._current_frames()}  # noqa: SLF001 - `threading` knows only its own
    if running - {threading.get_ident(), *(x.ident for x in harmless)}:
        return "another Python thread is running"
    return runtime_in_use(_HARMLESS_NAMES)


def runtime_in_use(but: tuple[str, ...] = (*_HARMLESS_NAMES, _NOTEBOOKS)) -> str | None:
    """Return what is at work besides Python's threads, and so may be what an env waits for."""
    for target in _open_files():
        if target.startswith(_DEVICES):
            return f"a GPU is in use ({target})"
    if "mpi4py.MPI" in sys.modules:
        return "MPI is in use"
    known = {threading.get_native_id(), *(each.native_id for each in threading.enumerate())}
    for end_pools in (_run_fork_handlers, lambda: end_idle_pools(loaded_libraries())):
        if _other_threads(known, but):
            end_pools()
    if others := _other_threads(known, but):
        return f"a library's threads are running ({', '.join(sorted(set(others)))})"
    return None


def lost_in_fork(modules: Iterable[str]) -> str | None:
    """Return what envs that use these modules would wait for in vain in a fork."""
    names = {part for module in modules for part in module.split(".")}
    if names & _USING_JAX and getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None):
        return "JAX"
    if "polars" in names and "polars" in sys.modules:
        return "polars"
    if names & _USING_GPUS and any(each.startswith(_DEVICES) for each in _open_files()):
        return "a GPU"
    if names & _DRAWING and _GL_DRIVERS.search(Path("/proc/self/maps").read_bytes()):
        return "OpenGL"
    return None


def end_idle_pools(libraries: Sequence[LibController]) -> None:
    """End the pools that have no fork handler to do it. Each starts again when it is needed."""
    for library in (each for each in libraries if each.user_api == "openmp"):
        if not is_a_fork():  # which would wait for ever on the threads that its parent had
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


def _other_threads(known: set[int | None], but: tuple[str, ...]) -> list[str]:
    names = []
    for task in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):  # it has just ended
            head, _, rest = (task / "stat").read_text(errors="replace").rpartition(")")
            name, flags = head.partition("(")[2], int(rest.split()[6])
            if not (int(task.name) in known or flags & _EXITING or name.startswith(but)):
                names.append(name)
    return names
