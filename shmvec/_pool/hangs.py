"""Find workers that have outlasted `step_timeout`."""

from __future__ import annotations

from time import monotonic

from shmvec._data import protocol
from shmvec._transport.base import Backend

_MIN_REBUILD_SECONDS = 60.0
_MIN_FROZEN_SECONDS = 1.0  # an idle worker may wait this long for a core on a crowded machine


class HangWatch:
    """A step or reset gets `step_timeout`, a rebuild a large multiple, and a call no limit."""

    def __init__(self, backend: Backend, step_timeout: float, build_seconds: float) -> None:
        self._backend = backend
        self.step_timeout = step_timeout
        self.interval = min(max(step_timeout / 8, 0.002), 0.25)
        rebuild = max(_MIN_REBUILD_SECONDS, 10 * step_timeout, 10 * build_seconds)
        self._limits = {
            protocol.STEP: step_timeout,
            protocol.RESET: step_timeout,
            protocol.BUILD: rebuild,
            protocol.CLOSE: rebuild,
        }
        self._due = 0.0
        # Since when a worker has had work but run no env, as a stopped process would.
        self.frozen_since: dict[int, float] = {}

    def find(self) -> list[tuple[int, int]]:
        """Return each hung worker with its activity mark."""
        now = monotonic()
        if now < self._due:
            return []
        self._due = now + self.interval
        hung = []
        for worker in self._backend.busy:
            mark, seconds = self._backend.activity(worker)
            if mark or not seconds:
                self.frozen_since.pop(worker, None)
                limit = self._limits.get(protocol.read_mark(mark)[0], float("inf"))
            else:
                seconds = now - self.frozen_since.setdefault(worker, now)
                limit = max(self.step_timeout, _MIN_FROZEN_SECONDS)
            if seconds > limit:
                hung.append((worker, mark))
        return hung
