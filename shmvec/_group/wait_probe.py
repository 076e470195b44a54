"""Notice envs that wait rather than compute. In a group they wait in turn, which wastes time."""

from __future__ import annotations

import time

_EVIDENCE = 6  # waiting requests in a row that make the case
_MIN_WAIT_SECONDS = 0.0005
_MIN_WAIT_SHARE = 0.7
_EARLY_SAMPLES = 50
_LATER_INTERVAL = 500
_NEVER = 1 << 62


class WaitProbe:
    """Measures a few step requests: all of the first ones, then one now and then."""

    def __init__(self) -> None:
        self._samples = 0
        self._streak = 0
        self._start = (0.0, 0.0, 0)

    def start(self) -> None:
        self._start = _clocks()

    def stop(self) -> tuple[int, float | None]:
        """Return how many requests to let pass, and the share spent waiting once it is certain."""
        wall, cpu, sleeps = (now - then for now, then in zip(_clocks(), self._start, strict=True))
        waited = wall - cpu
        # A process that was merely pushed off its core has made no voluntary switch.
        waiting = sleeps > 0 and waited > max(_MIN_WAIT_SECONDS, _MIN_WAIT_SHARE * wall)
        self._streak = self._streak + 1 if waiting else 0
        self._samples += 1
        if self._streak == _EVIDENCE:
            return _NEVER, waited / wall
        return (0 if waiting or self._samples < _EARLY_SAMPLES else _LATER_INTERVAL), None


def _clocks() -> tuple[float, float, int]:
    import resource  # not at the top: Windows lacks it, and must get as far as our own message

    return time.monotonic(), time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
