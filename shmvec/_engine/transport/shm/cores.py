"""Keep two workers from sharing a core while the caller spins alone on another.

The kernel takes that for an even load, but it doubles a step's time. Pinning would cure it, but an
env's own threads and children would inherit the pin, and a pinned worker could not get away from a
busy thread. So one of the two moves itself, by a pin that it lifts before it runs an env again.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Callable

_current_core: Callable[[], int] = getattr(ctypes.PyDLL(None), "sched_getcpu", int)
_UNKNOWN = -1


class Cores:
    """`seen` has each worker's core, and last the caller's. They are only hints."""

    def __init__(self, seen: memoryview) -> None:
        self._seen = seen
        self._usable = os.sched_getaffinity(0) if _current_core is not int else set()
        self._one_each = len(self._usable) == len(seen) - 1 > 1

    def offer_own(self) -> None:
        """In the caller, once it has had its core to itself."""
        self._seen[-1] = _current_core()

    def take_offer(self, worker: int) -> None:
        """In a worker, now and then. It does nothing unless there is a worker for each core."""
        if not self._one_each:
            return
        self._seen[worker] = here = _current_core()
        *workers, offered = self._seen.tolist()
        if worker == len(workers) - 1:  # an offer soon lapses
            self._seen[-1] = _UNKNOWN
        if here not in workers[:worker] or offered in workers or offered not in self._usable:
            return
        if os.sched_getaffinity(0) == self._usable:  # or someone else has chosen for this process
            self._seen[worker], self._seen[-1] = offered, _UNKNOWN
            with contextlib.suppress(OSError):
                os.sched_setaffinity(0, {offered})
                os.sched_setaffinity(0, self._usable)
