"""The brief spin before a sleep. It saves a wake-up, and stops itself where it does not pay."""

from __future__ import annotations

from collections.abc import Sequence
from os import sched_yield
from time import monotonic
from typing import Any, Final

SPIN_SECONDS: Final = 0.001
# A yield to a busy process costs that one's whole time slice, whereas a sleeper is let in as soon
# as it is woken. One yield that takes this long shows such a process.
SLICE_SECONDS: Final = 0.0012
_UNTIMED_YIELDS = 64
_MAX_CROWDED_REST = 2048
_FORGIVEN_BY = 0.97  # for each hit: it takes about twenty to cancel one lost slice
_FORGIVEN_MISSES = 3  # in a row, as one slow step proves little
_MAX_MISSED_REST = 256


class Spinner:
    """When spins keep expiring or losing the core, it sits out twice as many waits each time.

    Between two timed spins its user may yield `untimed` times itself, which is cheaper.
    """

    def __init__(self, enabled: bool) -> None:
        self.untimed = _UNTIMED_YIELDS if enabled else 0
        self._rest = 0 if enabled else 1 << 62
        self._penalty = 0.0
        self._misses = 0

    def wait(self, semaphores: Sequence[Any]) -> bool:
        """Yield the core until one of the semaphores has a value. Return False to give up."""
        if self.sits_out():
            return False
        now = monotonic()
        deadline = now + SPIN_SECONDS
        while now < deadline:
            sched_yield()
            before, now = now, monotonic()
            if now - before > SLICE_SECONDS:
                self.lost_core()
                return any(semaphore.value for semaphore in semaphores)
            for semaphore in semaphores:
                if semaphore.value:
                    self.hit()
                    return True
        self.missed()
        return False

    def sits_out(self) -> bool:
        """Return whether this wait should sleep at once. If not, say below how its spin ended."""
        if not self._rest:
            return False
        self._rest -= 1
        return True

    def hit(self) -> None:
        self._misses = 0
        self._penalty *= _FORGIVEN_BY
        self.untimed = _UNTIMED_YIELDS if self._penalty < 1 else 0

    def missed(self) -> None:
        self._misses += 1
        if self._misses > _FORGIVEN_MISSES:
            self._rest = min(1 << min(self._misses - _FORGIVEN_MISSES, 30), _MAX_MISSED_REST)
            self.untimed = 0

    def lost_core(self) -> None:
        self._penalty = min(2 * self._penalty + 0.25, _MAX_CROWDED_REST)
        self._rest = int(self._penalty)
        self.untimed *= not self._rest
