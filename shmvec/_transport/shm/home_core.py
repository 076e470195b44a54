"""Keep one worker on each core.

With a worker for every core, the spinning caller is one task too many. The kernel keeps moving
them about, and often leaves two workers on one core, which doubles a step's time. Pinning would
cure that, but an env's own threads and children would inherit the pin. So a worker moves itself,
by a pin that it lifts before it runs an env again.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Callable

_current_core: Callable[[], int] = getattr(ctypes.PyDLL(None), "sched_getcpu", int)


class HomeCore:
    """It does nothing unless there is exactly one worker for each usable core."""

    def __init__(self, worker: int, num_workers: int) -> None:
        self._cores = os.sched_getaffinity(0) if _current_core is not int else set()
        self._home = sorted(self._cores)[worker] if len(self._cores) == num_workers > 1 else None

    def go_back(self) -> None:
        if self._home is None or _current_core() == self._home:
            return
        if os.sched_getaffinity(0) == self._cores:  # or someone else has chosen for this process
            with contextlib.suppress(OSError):
                os.sched_setaffinity(0, {self._home})
                os.sched_setaffinity(0, self._cores)
