"""What happens for every row: once in plain Python, which defines it, and once in C."""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Callable
from typing import Final, NamedTuple

from shmvec._base.errors import ShmvecError
from shmvec._base.trees import Array, Ids
from shmvec._engine.core import arrays, handover, stepper, streams, table, words
from shmvec._engine.core.arrays import InfoFormat

HOW_TO_SWITCH: Final = {
    True: "The compiled core is in use. SHMVEC_PURE=1 selects its Python twin.",
    False: (
        "The slower Python twin of the core is in use. For the compiled one, install shmvec again "
        "with a C compiler and Python's headers present, and leave SHMVEC_PURE unset."
    ),
}


class Core(NamedTuple):
    """One of the two. Its parts work only with each other."""

    compiled: bool
    gather: Callable[[tuple[Array, ...], Ids], list[Array]]
    scatter: Callable[[Array, object, Ids], bool]
    line_up: Callable[[Array, Array], int]
    put_info: Callable[[list[InfoFormat], int, object], int]
    Table: type[table.Table]
    Streams: type[streams.Streams]
    Stepper: type[stepper.Stepper]
    Port: type[handover.Port]
    Hub: type[handover.Hub]

    def __reduce__(self) -> tuple[Callable[[bool], Core], tuple[bool]]:
        return load, (self.compiled,)


def choose() -> Core:
    """Return the core for a new pool."""
    return load(os.environ.get("SHMVEC_PURE", "") in ("", "0"))


@functools.cache
def load(compiled: bool) -> Core:
    """Return the twin if it is asked for, or if nothing was compiled."""
    if compiled:
        try:
            module = importlib.import_module("shmvec._engine.core.compiled")
        except ImportError:
            return load(False)
        if str(getattr(module, "STAMP", None)) != words.macros()["STAMP"]:
            raise ShmvecError(
                f"{module.__file__} was built from another version of shmvec. Delete it, and "
                "install shmvec again or run `python setup.py build_ext --inplace`."
            )
        return Core(True, *(getattr(module, name) for name in Core._fields[1:]))
    types = table.Table, streams.Streams, stepper.Stepper, handover.Port, handover.Hub
    return Core(False, arrays.gather, arrays.scatter, arrays.line_up, arrays.put_info, *types)
