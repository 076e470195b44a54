"""What a group is doing, readable from outside while it is stuck and after it has died.

The *mark* is one word: an operation and an env. It publishes no data, so it needs no ordering. A
late one only delays a check.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Final

from shmvec._engine.core import words

IDLE: Final = 0
STEP: Final = words.STEP_MARK
RESET: Final = words.RESET_MARK
CALL: Final = 3
BUILD: Final = 4
CLOSE: Final = 5
TRANSFER: Final = 6  # our own pickling, which no env is to blame for

# The bits of an env's state, from which the caller learns what a close has cut off.
OPEN: Final = 1
CUT_SHORT: Final = 2

NAMES: Final = {
    STEP: "step",
    RESET: "reset",
    CALL: "call",
    BUILD: "construction",
    CLOSE: "close",
    TRANSFER: "transfer of the values",
}


def new_marks(count: int) -> memoryview:
    return memoryview(bytearray(8 * count)).cast("q")


def mark_of(operation: int, env_id: int) -> int:
    return env_id << words.MARK_SHIFT | operation


def read_mark(mark: int) -> tuple[int, int]:
    """Return the operation and the env's id."""
    return mark % (1 << words.MARK_SHIFT), mark >> words.MARK_SHIFT & words.WHOLE_GROUP


def with_count(mark: int, meter: Sequence[float]) -> int:
    """Return a mark that also differs from one step of its env to the next."""
    return mark | int(meter[words.STEPS] + meter[words.RESETS]) << 32
