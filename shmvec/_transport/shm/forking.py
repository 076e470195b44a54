"""Whether this process can be forked without harm."""

from __future__ import annotations

import multiprocessing
import os
import sys
import threading

from shmvec._group.sharing import open_files

# These run threads of their own, or hold a runtime that a child cannot use.
_RUNTIMES = (
    "jax",
    "tensorflow",
    "grpc",
    "mpi4py.MPI",
    "jpype",
    "juliacall",
    "taichi",
    "numba.np.ufunc.omppool",
)
_DEVICES = ("/dev/nvidia", "/dev/kfd", "/dev/dri/", "/dev/accel", "/dev/dxg")


def hazard(has_run: bool = True) -> str | None:
    """Return why a fork of this process would be unsafe. It `has_run` more than imports."""
    if sys.platform != "linux":
        return f"forking is unsafe on {sys.platform}"
    if threading.active_count() > 1 or len(sys._current_frames()) > 1:
        return "another Python thread is running"
    for name in _RUNTIMES if has_run else ():
        if name in sys.modules:
            return f"{name} is loaded"
    if "ray" in sys.modules and getattr(sys.modules["ray"], "is_initialized", bool)():
        return "Ray is running"
    for target in open_files():
        if target.startswith(_DEVICES):
            return f"a GPU is in use ({target})"
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        return "CUDA is in use"
    # A child hangs in OpenMP if it may use a pool of threads that its parent has started.
    chosen = {os.environ.get(name, "1") for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS")}
    if has_run and chosen != {"1"} and len(os.listdir("/proc/self/task")) > 1:
        return "OpenMP may be running, and workers are to have several of its threads"
    return None


def reason_to_start_clean() -> str | None:
    method = multiprocessing.get_start_method(allow_none=True)
    return hazard() if method in (None, "fork") else f"the start method is set to {method!r}"
