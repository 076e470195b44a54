"""Where a pool's time goes, and what to do about it."""

from __future__ import annotations

import dataclasses
import logging
import os
import threading
import time
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from shmvec._base.envs.self_contained import Doubt
from shmvec._base.machine import usable_cores
from shmvec._base.trees import Array
from shmvec._engine.core import HOW_TO_SWITCH
from shmvec._engine.core.words import RESETS, STEPS
from shmvec._engine.wire import ring

_log = logging.getLogger("shmvec")
_REVIEW_SECONDS = 0.5
_SHOWN_WORKERS = 16
_SPINNING = (
    "Your own process's threads keep the workers' cores busy while it waits for the envs, as "
    "torch's and numpy's do by spinning. Before Python starts, set OMP_WAIT_POLICY=PASSIVE for "
    "torch, or OPENBLAS_THREAD_TIMEOUT=16 for numpy."
)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Stats:
    """A pool's counts and times. Printed, it is a table and a verdict.

    Attributes:
        steps, restarts: For each env, how many.
        step_seconds, reset_seconds: For each env, the mean, or 0 if it had none.
        slowest_seconds: For each env, its longest step or reset.
        worker_of: For each env, its worker's index.
        pids: For each worker, its process.
        busy: For each worker, the share of the time that it ran envs.
        waiting: The share of the time that the caller waited for envs.
        verdict: What limits the speed, and what to change.
        policy: The share of the time that a collector or an evaluation spent in its policy.
        compiled: Whether the pool uses the compiled core, and not its Python twin.
    """

    steps: Array
    restarts: Array
    step_seconds: Array
    reset_seconds: Array
    slowest_seconds: Array
    worker_of: Array
    pids: Array
    busy: Array
    waiting: float
    verdict: str
    compiled: bool = False
    policy: float = 0.0

    def __repr__(self) -> str:
        rows = [["worker", "pid", "envs", "busy", "steps", "step", "reset", "slowest", "restarts"]]
        shown = sorted(np.argsort(-self.busy, kind="stable")[:_SHOWN_WORKERS].tolist())
        for worker in shown:
            own = np.flatnonzero(self.worker_of == worker)
            means = self.step_seconds[own].mean(), self.reset_seconds[own].mean()
            row = [str(worker), str(self.pids[worker]), f"{own[0]}-{own[-1]}"]
            row += [f"{self.busy[worker]:.0%}", f"{self.steps[own].sum():,}"]
            row += map(_duration, (*means, self.slowest_seconds[own].max()))
            rows.append([*row, str(self.restarts[own].sum())])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.rjust, row, widths)) for row in rows]
        if len(shown) < len(self.busy):
            lines.append(f"and {len(self.busy) - len(shown)} workers that were less busy")
        lines += [
            HOW_TO_SWITCH[self.compiled],
            f"You waited for envs {self.waiting:.0%} of the time.",
        ]
        lines += [f"The policy ran for {self.policy:.0%} of it."] * bool(self.policy)
        return "\n".join([*lines, self.verdict])


def _duration(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds * 1e6:.0f} us"


class _Moment(NamedTuple):
    wall: float
    waited: float
    in_policy: float
    computed: float  # the CPU time of this process
    others: float  # the part of it that is its other threads'
    thread: int


class Timekeeper:
    """The caller's side, and the moment from which counts and shares run."""

    def __init__(self, num_workers: int) -> None:
        self._waited = self._review_due = self.in_policy = 0.0
        self._num_workers = num_workers
        self._cores = usable_cores()
        self._start = self._reviewed = self._now()
        self._meters_then: Array | int = 0
        self._restarts_then: Array | int = 0
        self._crowded_reviews = 0
        self._warned = False

    def restart(self) -> None:
        self._start = self._now()

    def note_wait(self, began: float) -> float:
        """Return the time at which it ended."""
        now = time.monotonic()
        self._waited += now - began
        if began > self._review_due:
            self._review()
        return now

    def read(
        self, shared_meters: Array, restarts_by_env: Mapping[int, int], reset: bool
    ) -> tuple[Array, Array, float, float, float, float, bool]:
        """Return the first fields of `Facts`. With `reset`, they next run from now."""
        meters, restarts = shared_meters.copy(), np.zeros(len(shared_meters), np.int64)
        restarts[list(restarts_by_env)] = list(restarts_by_env.values())
        counts = meters - self._meters_then, restarts - self._restarts_then
        now, start = self._now(), self._start
        if reset:
            shared_meters[:, ring.LONGEST] = meters[:, ring.LONGEST] = 0
            self._meters_then, self._restarts_then, self._start = meters, restarts, now
        wall, waited, in_policy, computed = np.subtract(now[:4], start[:4]).tolist()
        return *counts, wall, waited, in_policy, computed, self._crowded(start, now)

    def _review(self) -> None:
        then, now = self._reviewed, self._now()
        self._reviewed, self._review_due = now, now.wall + _REVIEW_SECONDS
        self._crowded_reviews = self._crowded_reviews + 1 if self._crowded(then, now) else 0
        if self._crowded_reviews == 2 and not self._warned:
            self._warned = True
            _log.warning(_SPINNING)

    def _crowded(self, then: _Moment, now: _Moment) -> bool:
        """While the caller computes, its threads may fairly use every other core."""
        wall, waited = now.wall - then.wall, now.waited - then.waited
        if then.thread != now.thread or wall < 0.1 or waited < 0.2 * wall:
            return False
        if 2 * self._num_workers < self._cores or not self._num_workers:
            return False
        if os.environ.get("OMP_WAIT_POLICY", "").upper() == "PASSIVE":
            return False
        return now.others - then.others - (wall - waited) * (self._cores - 1) > 0.2 * waited

    def _now(self) -> _Moment:
        computed = time.process_time()
        others = computed - time.thread_time()
        return _Moment(
            time.monotonic(), self._waited, self.in_policy, computed, others, threading.get_ident()
        )


class Facts(NamedTuple):
    """What a `Stats` is made from."""

    meters: Array
    restarts: Array
    seconds: float
    waited: float
    in_policy: float
    computed: float  # the caller's CPU time
    crowded: bool
    worker_of: Array
    pids: Array
    envs_wait: float | None  # the share of their steps
    threaded: bool
    in_process: bool
    compiled: bool
    noun: str  # what one of the pool's envs is to the user
    doubt: Doubt | None  # that keeps the envs from sharing processes


def summarise(facts: Facts) -> Stats:
    meters, workers = facts.meters, len(facts.pids)
    steps, resets = meters[:, STEPS], meters[:, RESETS]
    spent = meters[:, STEPS + 1] + meters[:, RESETS + 1]
    busy = np.minimum(np.bincount(facts.worker_of, spent, workers) / facts.seconds, 1.0)
    by_itself = facts.in_process and not facts.threaded
    stats = Stats(
        steps.astype(np.int64),
        facts.restarts,
        meters[:, STEPS + 1] / np.maximum(steps, 1),
        meters[:, RESETS + 1] / np.maximum(resets, 1),
        np.maximum(meters[:, STEPS + 2], meters[:, RESETS + 2]),
        *(facts.worker_of, facts.pids, busy),
        float(busy[0]) if by_itself else min(facts.waited / facts.seconds, 1.0),
        "",
        facts.compiled,
        min(facts.in_policy / facts.seconds, 1.0),
    )
    advice = f" {facts.doubt.as_advice()}" if facts.doubt else ""
    return dataclasses.replace(stats, verdict=_verdict(stats, facts, spent) + advice)


def _verdict(stats: Stats, facts: Facts, spent: Array) -> str:
    size, noun = len(spent), facts.noun
    if not stats.steps.any():
        return "No env has stepped yet."
    if stats.policy > 0.5:
        return (
            f"The policy is the bottleneck: it runs for {stats.policy:.0%} of the time, so quicker "
            "envs will not help. Raise num_envs for larger batches, or, if it waits on a server, "
            "give evaluate an `async def` policy, whose calls overlap."
        )
    if facts.crowded:
        return _SPINNING
    if stats.waiting < 0.35 and stats.busy.max() < 0.8:
        return (
            "The trainer is the bottleneck: the envs are mostly idle, and more workers will not "
            "help. Raise num_envs for larger batches, or overlap the two with send and recv(k)."
        )
    resetting = facts.meters[:, RESETS + 1].sum() / spent.sum()
    if resetting > 0.5 and facts.meters[:, RESETS].sum() > 1.5 * size:
        return (
            f"Resets dominate: they take {resetting:.0%} of the envs' time. Make them cheaper, or "
            "use send and recv(k) with a larger num_workers, so that no env waits for one."
        )
    means = stats.step_seconds
    slowest = int(means.argmax())
    others = np.delete(means, slowest)
    if size > 1 and means[slowest] > 3 * others.max() and means[slowest] > 2e-4:
        return (
            f"{noun.capitalize()} {slowest} is a straggler: its step takes "
            f"{_duration(means[slowest])}, and the others' {_duration(float(np.median(others)))}. "
            f"Use send and recv(k), with num_workers={size} or threaded=True so that it holds up "
            "no neighbour."
        )
    share_workers = size > len(stats.busy) and not facts.threaded
    if facts.envs_wait is not None:
        cure = f"Pass threaded=True, or num_workers={size}, to let them all wait at once."
        return f"The envs mostly wait, for {facts.envs_wait:.0%} of a step. " + (
            cure if share_workers else "They do so at once already, so raise num_envs."
        )
    loads = np.bincount(facts.worker_of, spent)
    if share_workers and loads.max() > 1.6 * loads.min() and stats.busy.max() > 0.5:
        return (
            f"The workers are unevenly loaded: worker {loads.argmax()} is busy "
            f"{stats.busy.max():.0%} of the time, and worker {loads.argmin()} "
            f"{stats.busy.min():.0%}. Mix slow and quick envs in env_fns, or change num_workers, "
            "or use send and recv(k)."
        )
    if stats.busy.mean() < 0.5:
        return (
            "The workers are often idle, as the steps are too short or too uneven to fill them. "
            "Raise num_envs, or use send and recv(k)."
        )
    if (share := _share_of_cores(stats, facts)) < 0.8:
        return (
            f"The envs compute for about {share:.0%} of their cores' time. The rest goes to your "
            "own code and to handing rows over. Raise num_envs or k for larger batches, or overlap "
            "the two with send and recv(k)."
        )
    more = f"Raise num_workers to {min(usable_cores(), size)}."
    return "The envs' own computing is the limit. " + (
        more if len(stats.busy) < min(usable_cores(), size) else "Only more cores would help."
    )


def _share_of_cores(stats: Stats, facts: Facts) -> float:
    """A worker also seems busy while it is pushed off its core, as by the caller."""
    if facts.in_process:
        return float(stats.busy[0])
    cores = usable_cores()
    by_caller = min(facts.computed / facts.seconds, 1 - stats.waiting)
    return min(float(stats.busy.sum()), cores - by_caller) / min(cores, len(stats.busy))
