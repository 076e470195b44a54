"""Park the caller's OpenMP threads while it waits for envs, if they spin on the workers' cores."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from time import monotonic

from shmvec._base.machine import usable_cores
from shmvec._engine.pool import openmp
from shmvec._engine.transport.base import Events

_USERS_CHOICE = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT")
_WATCH_SECONDS = 0.02  # longer than one spin
_LONGEST_WATCH_SECONDS = 0.15  # beyond that, the caller did something else meanwhile, such as learn
_REST_SECONDS = 0.2
_HOLD_SECONDS = 2.0
_BUSY_SHARE = 0.05
_GAIN = 0.5  # what a wait is taken to save, as a share of its length
_STAKE_SECONDS = 0.02  # parking stops once it has cost this much more than it saved


class Parking:
    """Before the time `due`, a wait need not come here. `num_workers` are those on this machine."""

    def __init__(self, num_workers: int) -> None:
        is_wanted = num_workers and not any(name in os.environ for name in _USERS_CHOICE)
        self.due = 0.0 if is_wanted and sys.platform == "linux" else math.inf
        self._num_workers = num_workers
        self._plan = _plan(num_workers)
        self._teams: list[openmp.Team] = []
        self._until = self._credit = self._waited = 0.0

    def wait(self, poll: Callable[[], Events]) -> Events:
        if monotonic() > self._until:
            self._go_on()
        if not self._teams:
            self.due = self._until
            return poll()
        call, began = partial(self._timed, poll), monotonic()
        for team in self._teams:
            call = partial(team.asleep_during, call)
        events = call()
        self._credit += (1 + _GAIN) * self._waited - (monotonic() - began)
        if self._credit < 0:
            self._teams = []
        return events

    def _timed(self, poll: Callable[[], Events]) -> Events:
        began = monotonic()
        events = poll()
        self._waited = monotonic() - began
        return events

    def _go_on(self) -> None:
        try:
            seconds, self._teams = next(self._plan)
        except (StopIteration, OSError):  # an interrupt has ended it, or /proc cannot be read
            seconds, self._teams, self._plan = _HOLD_SECONDS, [], _plan(self._num_workers)
        self.due, self._until, self._credit = 0.0, monotonic() + seconds, _STAKE_SECONDS


def _plan(num_workers: int) -> Iterator[tuple[float, list[openmp.Team]]]:
    """Yield how long to park which teams. Whether they spin shows only while they are let be."""
    while True:
        began = monotonic()
        yield _WATCH_SECONDS, []  # a spin that parking or learning has left behind dies down
        before, watched_from = _cpu_seconds(), monotonic()
        yield _WATCH_SECONDS, []
        after, now = _cpu_seconds(), monotonic()
        least = _BUSY_SHARE * (now - watched_from)
        busy = {x for x in after if after[x] - before.get(x, math.inf) > least}
        busy -= {thread.native_id for thread in threading.enumerate()}
        if not busy or now - began > _LONGEST_WATCH_SECONDS:
            yield _REST_SECONDS, []
        elif len(busy) + num_workers <= usable_cores():
            yield _HOLD_SECONDS, []
        else:
            yield _HOLD_SECONDS, [team for team in openmp.teams() if team.is_among(busy)]


def _cpu_seconds() -> dict[int, float]:
    seconds = {}
    for thread in openmp.thread_ids():
        with contextlib.suppress(OSError):  # it has just ended
            seconds[thread] = time.clock_gettime(~thread << 3 | 6)  # Linux's id for a thread's clock
    return seconds
