"""One numeric thread for each worker, unless the user has chosen otherwise."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from threadpoolctl import LibController

_GENERAL = "OMP_NUM_THREADS"  # the other libraries fall back on it
_SPECIFIC = (
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
)
_openmp_setters: list[Callable[[int], object]] = []  # of the libraries that have been limited


def thread_limits() -> dict[str, str]:
    """Return the variables to add to a worker's environment."""
    if _GENERAL in os.environ:
        return {}
    return {name: "1" for name in (_GENERAL, *_SPECIFIC) if name not in os.environ}


def loaded_libraries() -> Sequence[LibController]:
    """Return those that have pools of threads. Finding them takes several milliseconds."""
    import threadpoolctl

    return list(threadpoolctl.ThreadpoolController().lib_controllers)


def limit_loaded_libraries(libraries: Sequence[LibController] | None = None) -> None:
    """Apply the limits in a fork of the caller, whose libraries have read the variables already."""
    limits = thread_limits()
    os.environ.update(limits)
    if _GENERAL in limits:
        if "torch" in sys.modules:
            sys.modules["torch"].set_num_threads(1)
        for library in loaded_libraries() if libraries is None else libraries:
            if f"{library.internal_api.upper()}_NUM_THREADS" in {*limits, "OPENMP_NUM_THREADS"}:
                library.set_num_threads(1)
                # That call restarts OpenBLAS's pool, which would spin until a fork.
                getattr(library.dynlib, "blas_thread_shutdown_", int)()
                if library.user_api == "openmp":
                    _openmp_setters.append(library.set_num_threads)


def limit_this_thread() -> None:
    """OpenMP keeps its limit for each thread, and a new one starts from the process's first."""
    for set_num_threads in _openmp_setters:
        set_num_threads(1)
