"""Drive an evaluation with a plain policy, which gets many rows at once."""

from __future__ import annotations

import functools
import inspect
import math
from time import monotonic

import numpy as np

from shmvec._base.batch import Batch
from shmvec._features.episodes.evaluation.run import Run

_QUICK_POLICY_SECONDS = 0.0002
_GATHER_SECONDS = 0.003


def to_the_end(run: Run) -> Batch | None:
    """Stop early if the policy turns out to be async, and return the rows that await it."""
    envs, policy_seconds = run.envs, math.inf
    while in_flight := len(envs.in_flight):
        if policy_seconds > _QUICK_POLICY_SECONDS:
            # Half, so that the other half keeps the workers busy while the policy runs.
            batch = envs.recv((in_flight + 1) // 2)
        elif not len((batch := envs.recv(None, _GATHER_SECONDS)).env_ids):
            batch = envs.recv(1)
        batch, over = run.take(batch)
        seconds = act(run, batch) if len(batch.env_ids) else policy_seconds
        if len(over):
            envs.send_reset(over)
        if seconds is None:
            return batch
        policy_seconds = seconds
    return None


def act(run: Run, batch: Batch) -> float | None:
    """Send the policy's actions and return its time, or None if it gave an awaitable instead."""
    began = monotonic()
    actions = run.policy(run.for_policy(batch))
    seconds = monotonic() - began
    if type(actions) is not np.ndarray and inspect.isawaitable(actions):
        getattr(actions, "cancel", getattr(actions, "close", int))()
        return None
    run.pool.note_policy_time(seconds)
    run.check_actions(actions, len(batch.env_ids))
    run.envs.send(actions, batch.env_ids)
    return seconds


def is_async(function: object) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
