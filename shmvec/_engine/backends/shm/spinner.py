"""The brief spin before a sleep. It saves a wake-up, and stops itself where it does not pay."""

from __future__ import annotations

from collections.abc import Sequence
from os import sched_yield
from time import monotonic
from typing import Any

_SPIN_SECONDS = 0.001
_UNTIMED_YIELDS = 8
# A yield to a busy process costs that one's whole time slice, whereas a sleeper is let in as soon
# as it is woken. One yield that takes this long shows such a process.
_SLICE_SECONDS = 0.0012
_MAX_CROWDED_REST = 2048
_FORGIVEN_BY = 0.97  # for each hit: it takes about twenty to cancel one lost slice
_FORGIVEN_MISSES = 3  # in a row, as one slow step proves little
_MAX_MISSED_REST = 256


class Spinner:
    """When spins keep expiring or losing the core, it sits out twice as many waits each time.

    On most waits its user may first yield `untimed` times itself, which is cheaper than `wait`.
    """

    def __init__(self, enabled: bool) -> None:
        self.rest = 0 if enabled else 1 << 62
        self.untimed = _UNTIMED_YIELDS if enabled else 0
        self.crowded = False
        self._penalty = 0.0
        self._misses = 0

    def wait(self, semaphores: Sequence[Any]) -> bool:
        """Yield the core until one of the semaphores has a value. Return False to give up."""
        if self.rest:
            self.rest -= 1
            return False
        spent, now = 0.0, monotonic()
        while spent < _SPIN_SECONDS:
            sched_yield()
            lap = monotonic() - now
            if lap > _SLICE_SECONDS:
                self._penalty = min(2 * self._penalty + 0.25, _MAX_CROWDED_REST)
                self.rest = int(self._penalty)
                self.crowded = self.rest > 2
                self.untimed *= not self.rest
                return any(semaphore.value for semaphore in semaphores)
            for semaphore in semaphores:
                if semaphore.value:
                    self._misses = 0
                    self._penalty *= _FORGIVEN_BY
                    self.untimed = _UNTIMED_YIELDS if self._penalty < 1 else 0
                    self.crowded = self._penalty > 2
                    return True
            now += lap
            spent += lap
        self._misses += 1
        if self._misses > _FORGIVEN_MISSES:
            self.rest = min(1 << min(self._misses - _FORGIVEN_MISSES, 30), _MAX_MISSED_REST)
            self.untimed = 0
        return False
