"""Keep one worker on each core, unless a busy thread crowds that core.

With a worker for every core, the spinning caller is one task too many. The kernel keeps moving
them about, and often leaves two workers on one core, which doubles a step's time. Pinning would
cure that, but an env's own threads and children would inherit the pin. So a worker is moved by a
pin that is lifted before it runs an env again.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import os
from collections.abc import Callable
from time import monotonic
from typing import Any

import posix_ipc

_LIBC = ctypes.CDLL(None)
_current_core: Callable[[], int] = getattr(ctypes.PyDLL(None), "sched_getcpu", int)
# Seconds for a guest to stay. Each stall doubles them, and each quiet stretch halves them.
_SHORTEST_STAY, _LONGEST_STAY, _QUIET_SECONDS = 0.001, 1.0, 0.1


def _one_core_each(num_workers: int) -> set[int]:
    """Return the usable cores if there is exactly one for each worker, and otherwise none."""
    cores = os.sched_getaffinity(0) if _current_core is not int and num_workers > 1 else set()
    return cores if len(cores) == num_workers else set()


class HomeCore:
    """A worker's side. `away_until` is the time before which it should stay where it is."""

    def __init__(self, worker: int, num_workers: int, away_until: Any) -> None:
        self._cores = _one_core_each(num_workers)
        self._home = sorted(self._cores)[worker] if self._cores else None
        self._away_until = away_until

    def go_back(self) -> None:
        if self._home is None or _current_core() == self._home:
            return
        # With any other mask, someone else has chosen for this process.
        if monotonic() > self._away_until[0] and os.sched_getaffinity(0) == self._cores:
            with contextlib.suppress(OSError):
                os.sched_setaffinity(0, {self._home})
                os.sched_setaffinity(0, self._cores)


class Shelter:
    """The caller's side: it brings a worker that cannot start to the caller's own, idle core.

    A worker that wakes beside a spinning thread, such as torch's, may wait a whole timer tick.
    """

    def __init__(self, pids: list[int], away_until: Any) -> None:
        self._cores = _one_core_each(len(pids))
        self._pids = pids
        self._away_until = away_until
        self._stay = _SHORTEST_STAY

    def take_in(self, worker: int, requests: Any) -> None:
        """Move a worker, unless it has acquired its request meanwhile.

        Pin rule: the caller holds the request back for as long as the pin lasts, so no env runs
        pinned. All four operations are one C call, and only the first can raise.
        """
        pid, here = self._pids[worker], _current_core()
        with contextlib.suppress(OSError, posix_ipc.BusyError):
            if here not in self._cores or os.sched_getaffinity(pid) != self._cores:
                return
            now = monotonic()
            stretches = max(now - self._away_until[0], 0) / _QUIET_SECONDS
            self._stay = min(max(2 * self._stay * 0.5**stretches, _SHORTEST_STAY), _LONGEST_STAY)
            self._away_until[0] = now + self._stay
            masks = [_mask({here}), _mask(self._cores)]
            calls = [(pid, ctypes.c_size_t(ctypes.sizeof(mask)), mask) for mask in masks]
            moves = itertools.starmap(_LIBC.sched_setaffinity, calls)
            post = map(posix_ipc.Semaphore.release, [requests])
            list(itertools.chain(map(requests.acquire, [0]), moves, post))


def _mask(cores: set[int]) -> Any:
    bits = 8 * ctypes.sizeof(ctypes.c_ulong)
    words = (ctypes.c_ulong * (max(cores) // bits + 1))()
    for core in cores:
        words[core // bits] |= 1 << core % bits
    return words
