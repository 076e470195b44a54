"""Drive an evaluation with a plain policy, which gets many rows at once."""

from __future__ import annotations

import functools
import inspect
import math
from time import monotonic

import numpy as np

from shmvec._base.arguments import check_policys_actions
from shmvec._base.rows import Rows
from shmvec._base.source import Resets
from shmvec._features.episodes.evaluation.run import Run

_QUICK_POLICY_SECONDS = 0.0002
_GATHER_SECONDS = 0.003


def to_the_end(run: Run) -> Rows | None:
    """Stop early if the policy turns out to be async, and return the rows that await it."""
    source, policy_seconds = run.source, math.inf
    while in_flight := len(source.in_flight()):
        if policy_seconds > _QUICK_POLICY_SECONDS:
            # Half, so that the other half keeps the workers busy while the policy runs.
            rows = source.take((in_flight + 1) // 2, None)
        elif not len((rows := source.take(None, _GATHER_SECONDS)).env_ids):
            rows = source.take(1, None)
        rows, over = run.take(rows)
        seconds = act(run, rows) if len(rows.env_ids) else policy_seconds
        if len(over):
            source.send_reset(Resets(), over)
        if seconds is None:
            return rows
        policy_seconds = seconds
    return None


def act(run: Run, rows: Rows) -> float | None:
    """Send the policy's actions and return its time, or None if it gave an awaitable instead."""
    began = monotonic()
    actions = run.policy(run.for_policy(rows))
    seconds = monotonic() - began
    if type(actions) is not np.ndarray and inspect.isawaitable(actions):
        getattr(actions, "cancel", getattr(actions, "close", int))()
        return None
    run.pool.policy_seconds += seconds
    check_policys_actions(run.schedule.split, actions, len(rows.env_ids))
    run.source.send(actions, rows.env_ids)
    return seconds


def is_async(function: object) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
