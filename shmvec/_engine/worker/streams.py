"""Give each env of a group its own state of the global `random` and `numpy.random`.

Rule: before an env runs, both generators get that env's state, whether or not it will draw. What is
swapped is the C body of the two objects, so a draw by any name for them finds it.
"""

from __future__ import annotations

import ctypes
import gc
import random

import numpy as np

from shmvec._base.envs.generators import NUMPY, PYTHON, body_of
from shmvec._engine.core import Core
from shmvec._engine.core.streams import Streams


def new_streams(core: Core, count: int) -> Streams:
    """Return the means to swap, with the present state as each of `count` envs' own."""
    # numpy's body points to its bit generator and lock, so each copy must own a reference to them.
    for owned in gc.get_referents(NUMPY) * (count - 1):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owned))
    first, second = body_of(PYTHON, random.Random.__mro__[1]), body_of(NUMPY, type(NUMPY))
    stored = np.tile(first, (count, 1)), np.tile(second, (count, 1))
    return core.Streams((first, second), stored, PYTHON, [None] * count)
