"""The brief spin before a sleep. It saves a wake-up, and stops itself where it does not pay."""

from __future__ import annotations

from collections.abc import Sequence
from os import sched_yield
from typing import Any

_YIELDS = range(300)
_FORGIVEN = 2  # misses in a row that cost nothing: one slow step proves little
_MAX_REST = 256


class Spinner:
    """After repeated misses it rests for twice as many waits each time."""

    def __init__(self, enabled: bool) -> None:
        self._misses = 0
        self.crowded = False
        self.rest = 0 if enabled else 1 << 62

    def wait(self, semaphores: Sequence[Any]) -> bool:
        """Yield the core until one of the semaphores has a value. Return False to give up."""
        if self.rest:
            self.rest -= 1
            return False
        for _ in _YIELDS:
            sched_yield()
            for semaphore in semaphores:
                if semaphore.value:
                    self._misses = 0
                    return True
        self._misses += 1
        if self._misses > _FORGIVEN:
            self.rest = min(1 << min(self._misses - _FORGIVEN, 30), _MAX_REST)
        return False
