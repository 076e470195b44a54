"""The brief spin before a sleep. It saves a wake-up, and stops itself where it does not pay."""

from __future__ import annotations

import os
from collections.abc import Callable
from time import monotonic_ns

from shmvec._engine.core import words


class Spinner:
    """When spins keep expiring or losing the core, it sits out twice as many waits each time.

    `happened_at` returns the time of the awaited event, if that is known. `on_idle` is called after
    a spin during which nobody else wanted the core.
    """

    def __init__(
        self, happened_at: Callable[[], int] = int, on_idle: Callable[[], object] = int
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
        laps, spent, now = 0, 0, monotonic_ns()
        while spent < words.SPIN_NS:
            os.sched_yield()
            before, now = now, monotonic_ns()
            lap, laps = now - before, laps + 1
            if has_happened():
                if lap > words.SLICE_NS and now - self._happened_at() > words.LATE_NS:
                    self._penalty = min(2 * self._penalty + words.LEAST_PENALTY, words.MOST_PENALTY)
                    self._rest = int(self._penalty)
                else:
                    self._penalty *= words.FORGIVEN_BY
                    self._misses = 0
                    if laps > words.IDLE_LAPS:
                        self._on_idle()
                return True
            spent += min(lap, words.OWN_LAP_NS)
        self._misses = min(self._misses + 1, words.MOST_MISSES)
        if self._misses > words.FORGIVEN_MISSES:
            self._rest = 1 << (self._misses - words.FORGIVEN_MISSES)
        return False
