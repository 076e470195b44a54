"""Find workers that have outlasted `step_timeout`."""

from __future__ import annotations

import math
from time import monotonic
from typing import NamedTuple

from shmvec._base.trees import Array
from shmvec._engine.pool.ledger import Ledger
from shmvec._engine.transport.base import Transport
from shmvec._engine.worker import activity

_MIN_REBUILD_SECONDS = 60.0
_MIN_FROZEN_SECONDS = 1.0  # an idle worker may wait this long for a core on a crowded machine
_SECOND_CHANCE_SECONDS = 1.0


class Hang(NamedTuple):
    worker: int
    marks: list[int]  # of the envs that are to blame
    stuck: list[int]  # those, and any that have been at one step for half as long
    is_repeat: bool  # whether the worker has had a second chance


class HangWatch:
    """A step or reset gets `step_timeout`, our own work a large multiple, and a call no limit.

    It adds up the gaps between its looks for as long as a worker is at the same thing. A long gap
    counts only a little, as the whole job may have been suspended during it. Nor is a worker to
    blame for the time in which the others have its core.
    """

    def __init__(
        self,
        transport: Transport,
        ledger: Ledger,
        meters: Array,
        step_timeout: float,
        build_seconds: float,
    ) -> None:
        self._transport = transport
        self._ledger, self._meters = ledger, meters
        self.step_timeout = step_timeout
        self.interval = min(max(step_timeout / 16, 0.001), 0.25)
        self._longest_gap = max(step_timeout / 10, 0.005)
        generous = max(_MIN_REBUILD_SECONDS, 10 * step_timeout, 10 * build_seconds)
        self._limits = {
            # A worker that has work and does not take it up is stopped or frozen.
            activity.IDLE: max(step_timeout, _MIN_FROZEN_SECONDS),
            activity.STEP: step_timeout,
            activity.RESET: step_timeout,
            activity.CALL: math.inf,
            activity.BUILD: generous,
            activity.CLOSE: generous,
            activity.TRANSFER: generous,
        }
        self._looked_at = 0.0
        self._seconds: dict[tuple[int, int, int], float] = {}  # by worker, mark and progress
        self._reported: set[tuple[int, int, int]] = set()

    def find(self) -> list[Hang]:
        """A hang that goes on is reported again a little later."""
        gap = monotonic() - self._looked_at
        if gap < self.interval:
            return []
        self._looked_at += gap
        transport, hung = self._transport, []
        seconds: dict[tuple[int, int, int], float] = {}
        paces = transport.paces({key[0] for key, spent in self._seconds.items() if spent})
        for worker in range(len(transport.groups)):
            marks = transport.activity(worker) if transport.busy(worker) else None
            if marks is None:
                continue
            keys, left = {}, {}
            counted = min(gap, self._longest_gap) * paces.get(worker, 1.0)
            for mark in marks or [activity.IDLE]:
                env_id = activity.read_mark(mark)[1]
                request = (
                    self._ledger.commands.item(env_id) if marks else transport.progress(worker)
                )
                key = worker, activity.with_count(mark, self._meters[env_id].tolist()), request
                known, keys[mark] = self._seconds.get(key), key
                seconds[key] = 0.0 if known is None else known + counted
                left[mark] = self._limits[activity.read_mark(mark)[0]] - seconds[key]
                left[mark] += _SECOND_CHANCE_SECONDS * (key in self._reported)
            if min(left.values()) < 0:  # threads that hung together are seen a look apart at most
                blamed = [mark for mark in marks if left[mark] < 1.5 * self.interval]
                stuck = [x for x in marks if seconds[keys[x]] > self.step_timeout / 2]
                is_repeat = any(keys[mark] in self._reported for mark in blamed)
                # A worker that could not give a thread up is blocked, and by any of its envs.
                hung.append(Hang(worker, marks if is_repeat else blamed, stuck, is_repeat))
                self._reported.update(keys[mark] for mark in blamed)
        self._seconds = seconds
        self._reported &= seconds.keys()
        return hung

    def forget(self, worker: int) -> None:
        self._seconds = {key: value for key, value in self._seconds.items() if key[0] != worker}
        self._reported &= self._seconds.keys()
