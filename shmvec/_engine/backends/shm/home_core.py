"""Keep one worker on each core, without pinning.

With a worker for every core, the spinning caller is one task too many. The kernel keeps moving
them about, and often leaves two workers on one core, which doubles a step's time. Pinning would
cure that, but an env's own threads and children would inherit the pin.
"""

from __future__ import annotations

import contextlib
import ctypes
import os


class HomeCore:
    """It does nothing unless the pool has exactly one worker for each core that it may use."""

    def __init__(self, worker: int, num_workers: int) -> None:
        self._home: int | None = None
        if hasattr(os, "sched_getaffinity") and num_workers > 1:
            self._cores = os.sched_getaffinity(0)
            self._current_core = getattr(ctypes.PyDLL(None), "sched_getcpu", int)
            if len(self._cores) == num_workers and self._current_core is not int:
                self._home = sorted(self._cores)[worker]

    def go_back(self) -> None:
        if self._home is None or self._current_core() == self._home:
            return
        if os.sched_getaffinity(0) != self._cores:  # someone else has chosen for this process
            self._home = None
            return
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, {self._home})
            os.sched_setaffinity(0, self._cores)
