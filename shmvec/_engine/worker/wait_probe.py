"""Notice envs that wait rather than compute. In a group they wait in turn, which wastes time."""

from __future__ import annotations

import threading
import time

_EVIDENCE = 4  # requests that waited, within one window
_WINDOW = 24  # requests in a row that are measured
_MIN_WAIT_SECONDS = 0.0005
_MIN_WAIT_SHARE = 0.7
_PAUSE = 5000  # requests between windows
_NEVER = 1 << 62


class WaitProbe:
    """Measures a window of step requests at the start, and another now and then."""

    def __init__(self) -> None:
        self._start = (0.0, 0.0, 0)
        self._samples: list[tuple[float, float]] = []  # seconds in all, and spent waiting

    def start(self) -> None:
        self._start = _clocks()

    def stop(self) -> tuple[int, float | None]:
        """Return how many requests to let pass, and the share spent waiting once it is certain."""
        wall, cpu, sleeps = (now - then for now, then in zip(_clocks(), self._start, strict=True))
        # A process that was merely pushed off its core has made no voluntary switch.
        self._samples.append((wall, wall - cpu if sleeps else 0.0))
        waits = [
            waited
            for seconds, waited in self._samples
            if waited > max(_MIN_WAIT_SECONDS, _MIN_WAIT_SHARE * seconds)
        ]
        share = sum(waits) / sum(seconds for seconds, _ in self._samples)
        if len(waits) >= _EVIDENCE and share > _MIN_WAIT_SHARE:
            return _NEVER, share
        if len(self._samples) < _WINDOW:
            return 0, None
        self._samples.clear()
        return (0 if waits else _PAUSE), None


def _clocks() -> tuple[float, float, int]:
    import resource  # not at the top: Windows lacks it, and must get as far as our own message

    usage = resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF))
    cpu = time.process_time() if threading.active_count() == 1 else time.thread_time()
    return time.monotonic(), cpu, usage.ru_nvcsw
