"""One numeric thread for each worker, unless the user has chosen otherwise."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys

_GENERAL = "OMP_NUM_THREADS"  # the other libraries fall back on it
_SPECIFIC = (
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
)


def thread_limits() -> dict[str, str]:
    """Return the variables to add to a worker's environment."""
    if _GENERAL in os.environ:
        return {}
    return {name: "1" for name in (_GENERAL, *_SPECIFIC) if name not in os.environ}


def limit_loaded_libraries() -> None:
    """Apply the limits in a fork of the caller, whose libraries have read the variables already."""
    limits = thread_limits()
    os.environ.update(limits)
    if len(limits) > len(_SPECIFIC):
        if "torch" in sys.modules:
            sys.modules["torch"].set_num_threads(1)
        with contextlib.suppress(ImportError):
            importlib.import_module("threadpoolctl").threadpool_limits(1)
