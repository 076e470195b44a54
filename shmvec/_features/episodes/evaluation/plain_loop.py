"""Drive an evaluation with a plain policy, which gets many rows at once."""

from __future__ import annotations

import functools
import inspect
import math
from time import monotonic

import numpy as np

from shmvec._base.rows import Rows
from shmvec._features.episodes.evaluation.run import Run

_QUICK_POLICY_SECONDS = 0.0002
_GATHER_SECONDS = 0.005
_LOOK_SECONDS = 0.05  # for whether a reset has become too slow to wait for


def to_the_end(run: Run) -> Rows | None:
    """Stop early if the policy turns out to be async, and return the rows that await it."""
    return _as_they_come(run) if run.player.chunks is None else _in_full_batches(run)


def _as_they_come(run: Run) -> Rows | None:
    schedule, policy_seconds = run.schedule, math.inf
    # A message to a worker costs as much as several quick steps. So while rows come quickly, the
    # envs that have ended wait a moment for each other, and are reset together.
    ended, due, enough = list[int](), 0.0, run.size // 8 if run.pool.num_workers else 0
    while in_flight := schedule.count_in_flight():
        if policy_seconds > _QUICK_POLICY_SECONDS:
            # Half, so that the other half keeps the workers busy while the policy runs.
            rows, over = run.take((in_flight + 1) // 2, None)
        else:
            rows, over = run.take(in_flight, _GATHER_SECONDS)
            if not (len(rows.env_ids) or over or ended):
                rows, over = run.take(1, None)
        if over and not ended:
            due = monotonic() + _GATHER_SECONDS
        ended += over
        seconds = act(run, rows) if len(rows.env_ids) else policy_seconds
        is_quick = len(rows.env_ids) and seconds is not None and seconds <= _QUICK_POLICY_SECONDS
        if ended and not (is_quick and len(ended) < enough and monotonic() < due):
            run.start(ended)
            ended = []
        if seconds is None:
            return rows
        policy_seconds = seconds
    return None


def _in_full_batches(run: Run) -> Rows | None:
    while in_flight := run.schedule.count_in_flight():
        rows, over = run.take(in_flight, _GATHER_SECONDS)
        if not (len(rows.env_ids) or over):
            rows, over = run.take(1, _LOOK_SECONDS)
        if over:
            run.start(over)
        batch = run.player.gathered(run.follow_chunks(rows))
        if batch is not None and act(run, batch) is None:
            return batch
    return None


def act(run: Run, rows: Rows) -> float | None:
    """Send the policy's actions and return its time, or None if it gave an awaitable instead."""
    answer = run.player.ask(rows)
    if type(answer) is not np.ndarray and inspect.isawaitable(answer):
        getattr(answer, "cancel", getattr(answer, "close", int))()
        return None
    run.pool.policy_seconds += run.player.seconds
    run.send(run.note_answer(answer, rows.env_ids), rows.env_ids)
    return run.player.seconds


def is_async(function: object) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
