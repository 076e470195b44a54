"""The brief spin before a sleep. It saves a wake-up, and stops itself where it does not pay."""

from __future__ import annotations

from os import sched_yield
from time import monotonic

_SPIN_SECONDS = 0.001
# A yield to a busy process costs that one's whole time slice, whereas a sleeper is let in as soon
# as it is woken. One yield that takes this long shows such a process.
_SLICE_SECONDS = 0.0012
_MAX_REST = 2048
_FORGIVEN_BY = 0.97  # for each hit: it takes about twenty to cancel one bad spin


class Spinner:
    """When spins keep expiring or losing the core, it sits out twice as many waits each time."""

    def __init__(self) -> None:
        self._rest = 0
        self._penalty = 0.0

    def wait(self, counts: memoryview, total: int) -> bool:
        """Yield the core until shared counts add up to `total`. Return False to sleep instead."""
        if self._rest:
            self._rest -= 1
            return sum(counts) >= total
        now = monotonic()
        deadline = now + _SPIN_SECONDS
        while now < deadline:
            sched_yield()
            before, now = now, monotonic()
            if now - before > _SLICE_SECONDS:
                break
            if sum(counts) >= total:
                self._penalty *= _FORGIVEN_BY
                return True
        self._penalty = min(2 * self._penalty + 0.25, _MAX_REST)
        self._rest = int(self._penalty)
        return sum(counts) >= total
