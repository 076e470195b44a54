"""Park the caller's OpenMP threads while it waits for envs, if they spin on the workers' cores."""

from __future__ import annotations

import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from time import monotonic

from shmvec._base.errors import unless_os_refuses
from shmvec._base.machine import usable_cores
from shmvec._engine.pool import openmp
from shmvec._engine.transport.base import Events

_USERS_CHOICE = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT")
_WATCH_SECONDS = 0.02  # longer than one spin
_LONGEST_WATCH_SECONDS = 0.15  # beyond that, the caller did something else meanwhile, such as learn
_BUSY_SHARE = 0.05
_SHORT_REST_SECONDS, _LONG_REST_SECONDS = 0.2, 2.0
_PARKED_SECONDS = 1.5  # of waiting. Then we watch again, as parking itself keeps a team spinning.
_GAIN = 0.5  # what parking is taken to save, as a share of the wait
_STAKE_SECONDS = 0.04  # it stops once it has cost this much more than it saved


class Parking:
    """Until the time `due`, a wait need not come here. `num_workers` are those on this machine."""

    def __init__(self, num_workers: int) -> None:
        is_wanted = num_workers and not any(name in os.environ for name in _USERS_CHOICE)
        self.due = 0.0 if is_wanted and sys.platform == "linux" else math.inf
        self.teams: list[openmp.Team] = []
        self._num_workers, self._watch = num_workers, _watch(num_workers)
        self._waited = self._cost = 0.0

    def wait(self, poll: Callable[[], Events]) -> Events:
        if not self.teams:
            self._look()
            return poll()
        call, began = partial(self._timed, poll), monotonic()
        for team in self.teams:
            call = partial(team.asleep_during, call)
        before, events = self._waited, call()
        self._cost += monotonic() - began - (self._waited - before)
        if self._cost > _GAIN * self._waited + _STAKE_SECONDS:
            self.teams, self.due = [], monotonic() + _LONG_REST_SECONDS
        elif self._waited > _PARKED_SECONDS:
            self.teams = []
        return events

    def _timed(self, poll: Callable[[], Events]) -> Events:
        began = monotonic()
        events = poll()
        self._waited += monotonic() - began
        return events

    def _look(self) -> None:
        self._waited = self._cost = 0.0
        step = None
        with unless_os_refuses():  # /proc may be unreadable
            step = next(self._watch, None)
        if step is None:  # that or an interrupt has ended it
            step, self._watch = (_SHORT_REST_SECONDS, []), _watch(self._num_workers)
        rest, self.teams = step
        self.due = monotonic() + rest


def _watch(num_workers: int) -> Iterator[tuple[float, list[openmp.Team]]]:
    """Yield the seconds until the next look, or the teams that have been seen to spin."""
    while True:
        began = monotonic()
        yield _WATCH_SECONDS, []  # a spin that parking or learning has left behind dies down
        before, watched_from = _cpu_seconds(), monotonic()
        yield _WATCH_SECONDS, []
        after, now = _cpu_seconds(), monotonic()
        if now - began > _LONGEST_WATCH_SECONDS:
            continue
        least = _BUSY_SHARE * (now - watched_from)
        busy = {x for x in after if after[x] - before.get(x, math.inf) > least}
        busy -= {thread.native_id for thread in threading.enumerate()}
        if not busy or len(busy) + num_workers <= usable_cores():
            yield _SHORT_REST_SECONDS, []
        else:
            teams = [team for team in openmp.teams() if team.is_among(busy)]
            yield 0.0 if teams else _LONG_REST_SECONDS, teams


def _cpu_seconds() -> dict[int, float]:
    seconds = {}
    for thread in openmp.thread_ids():
        with unless_os_refuses():  # it has just ended
            seconds[thread] = time.clock_gettime(~thread << 3 | 6)  # Linux's id of a thread's clock
    return seconds
