"""The brief spin before a sleep. It saves a wake-up, and stops itself where it does not pay."""

from __future__ import annotations

import os
from collections.abc import Callable
from time import monotonic

_SPIN_SECONDS = 0.001  # of our own time
_OWN_LAP_SECONDS = 0.00005  # the rest of a longer yield was another process's time
# A yield to a busy process costs that one's whole time slice, whereas a sleeper is let in as soon
# as it is woken. A yield that is long, and ends well after what we wait for, shows such a process.
_SLICE_SECONDS, _LATE_SECONDS = 0.0012, 0.0003
_MAX_CROWDED_REST, _MAX_MISSED_REST = 2048, 256
_IDLE_LAPS = 32
_FORGIVEN_MISSES = 3  # in a row, as one slow step proves little
_FORGIVEN_BY = 0.97  # for each hit: it takes about twenty to cancel one lost slice


class Spinner:
    """When spins keep expiring or losing the core, it sits out twice as many waits each time.

    `happened_at` returns the time of the awaited event, if that is known. `on_idle` is called after
    a spin during which nobody else wanted the core.
    """

    def __init__(
        self, happened_at: Callable[[], float] = float, on_idle: Callable[[], object] = int
    ) -> None:
        self._on_idle = on_idle
        self._happened_at = happened_at
        self._rest = 0
        self._penalty = 0.0
        self._misses = 0

    def wait(self, has_happened: Callable[[], bool]) -> bool:
        """Yield the core until something has happened. Return False to sleep instead."""
        if self._rest:
            self._rest -= 1
            return has_happened()
        laps, spent, now = 0, 0.0, monotonic()
        while spent < _SPIN_SECONDS:
            os.sched_yield()
            before, now = now, monotonic()
            lap, laps = now - before, laps + 1
            if has_happened():
                if lap > _SLICE_SECONDS and now - self._happened_at() > _LATE_SECONDS:
                    self._penalty = min(2 * self._penalty + 0.25, _MAX_CROWDED_REST)
                    self._rest = int(self._penalty)
                else:
                    self._penalty *= _FORGIVEN_BY
                    self._misses = 0
                    if laps > _IDLE_LAPS:
                        self._on_idle()
                return True
            spent += lap if lap < _OWN_LAP_SECONDS else _OWN_LAP_SECONDS
        self._misses += 1
        if self._misses > _FORGIVEN_MISSES:
            self._rest = min(1 << min(self._misses - _FORGIVEN_MISSES, 30), _MAX_MISSED_REST)
        return False
