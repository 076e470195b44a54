"""Step a source for one `collect`. Single envs make no autoreset, so their resets are sent here.

Rows may be lent by the pool, so none is held while the next step is awaited.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from shmvec._base.rows import Rows
from shmvec._base.source import NO_AUTORESET, USUAL, Resets, Source
from shmvec._base.trees import Array, Tree
from shmvec._features.collect.recorder import Places, Recorder, Steps

Act: TypeAlias = Callable[[Steps, Places], object]  # asks the policy, and notes its decision
_BARE = Tree(None)


def in_lock_step(source: Source, recorder: Recorder, act: Act) -> None:
    terms = USUAL if source.spec.resets_itself else NO_AUTORESET
    for t in range(recorder.steps):
        rows = source.step(act(t, None), terms)
        recorder.note_obs(t + 1, None, rows.obs)
        if (ended := recorder.note_steps(t, None, rows)) is not None:
            start_anew(source, recorder, t + 1, ended, rows.stopped)
        del rows


def start_anew(
    source: Source, recorder: Recorder, t: int, ended: Array, stopped: Array | None
) -> None:
    """Reset single envs that have `ended`, or the rows of shards and games that have `stopped`."""
    if not source.spec.resets_itself:
        source.send_reset(Resets(), ended, NO_AUTORESET)
        rows = source.take(None, None)
    elif stopped is not None and stopped.any():
        rows = source.reset(Resets(None, {}, stopped.copy()))
        rows = rows.take(recorder.form.observations, np.flatnonzero(rows.first))
    else:
        return
    recorder.note_obs(t, rows.env_ids - recorder.first_id, rows.obs)
    recorder.note_starts(t, rows)


def by_first_k(source: Source, recorder: Recorder, act: Act, k: int) -> None:
    size, resets_itself = recorder.size, source.spec.resets_itself
    terms = USUAL if resets_itself else NO_AUTORESET
    steps, in_flight = np.zeros(size, np.int64), size
    for ids in np.split(np.arange(size), [] if resets_itself else range(k, size, k)):
        source.send(act(steps[ids], ids), ids, terms)
    while in_flight:
        rows = source.take(min(k, in_flight), None)
        ready, in_flight = rows.env_ids, in_flight - len(rows.env_ids)
        ended = _note(recorder, rows, steps, resets_itself)
        del rows
        if ended is not None and not resets_itself:
            source.send_reset(Resets(), ended, terms)
            ready, in_flight = ready[~np.isin(ready, ended)], in_flight + len(ended)
        if len(ready := ready[steps[ready] < recorder.steps]):
            source.send(act(steps[ready], ready), ready, terms)
            in_flight += len(ready)


def _note(recorder: Recorder, rows: Rows, steps: Array, resets_itself: bool) -> Array | None:
    """Return the envs whose episodes have ended."""
    has_starts = not resets_itself and np.count_nonzero(rows.first)
    if len(ids := rows.env_ids):
        recorder.note_obs(steps[ids] + (~rows.first if has_starts else 1), ids, rows.obs)
    if has_starts:
        tree = recorder.form.observations
        if not rows.finals:  # then the block has all that is needed of them
            tree, rows.obs = _BARE, ids
        starts = rows.take(tree, rows.first.nonzero()[0])
        recorder.note_starts(steps[starts.env_ids], starts)
        rows = rows.take(tree, (~rows.first).nonzero()[0])
    if not len(ids := rows.env_ids):
        return None
    ended = recorder.note_steps(steps[ids], ids, rows)
    steps[ids] += 1
    return ended
