"""Gather recorded transitions into one `Transitions` for each episode."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from shmvec._base import leaves as batch_rows
from shmvec._base.batch import Batch, Transitions
from shmvec._base.errors import BadValueError
from shmvec._base.trees import Array, Tree
from shmvec._features.episodes.finite import LABELS, FiniteEpisodes
from shmvec._features.episodes.passes import Key
from shmvec._features.record.transitions import RecordTransitions
from shmvec._vector.wrapper import own_rewards_of

_SCALARS = {
    "env_ids": np.int64,
    "rewards": np.float64,
    "terminated": np.bool_,
    "truncated": np.bool_,
}


class Kept(NamedTuple):
    steps: Transitions
    failed_step: tuple[object, object] | None


class EpisodeSteps(RecordTransitions, changes=()):
    def __init__(self, envs: FiniteEpisodes) -> None:
        super().__init__(envs)
        self._own_rewards = own_rewards_of(envs)
        observations = self._inner_tree
        self._trees = {"obs": observations, "actions": self._action_tree, "next_obs": observations}
        self._parts: defaultdict[int, list[Transitions]] = defaultdict(list)
        self._failed: dict[int, tuple[object, object]] = {}  # by env
        self._empty = self.take()

    def process_batch(self, batch: Batch) -> Batch:
        lost = batch_rows.lost_rows(batch)
        for env_id in () if lost is None else batch.env_ids[lost].tolist():
            if (shown := self._shown_at[env_id]) >= 0:
                obs, sent = (
                    self._inner_tree.unflatten(self._observations.row(shown)),
                    self._sent_at[env_id],
                )
                action = self._action_tree.unflatten(self._sends.row(sent)) if sent >= 0 else None
                self._failed[env_id] = obs, action
        assert self._own_rewards is not None
        # What is kept adds up to the return. The policy gets the rewards that it was trained on.
        super().process_batch(dataclasses.replace(batch, rewards=self._own_rewards.of(batch)))
        return batch

    def end(self, batch: Batch, ended: Array) -> dict[Key, Kept]:
        """Return what there is of the episodes that these rows have just ended."""
        steps, env_ids = self.take(), batch.env_ids[ended]
        self._lose(env_ids)  # so that a reset that fails has no observation
        for env_id in np.unique(steps.env_ids).tolist():
            rows = np.flatnonzero(steps.env_ids == env_id)
            self._parts[env_id].append(self._rows_of(steps, rows))
        index, repeat = (batch.infos[label][ended].tolist() for label in LABELS[:2])
        return {
            key: Kept(self._joined(self._parts.pop(x, [self._empty])), self._failed.pop(x, None))
            for key, x in zip(zip(index, repeat, strict=True), env_ids.tolist(), strict=True)
        }

    def from_json(self, fields: Any) -> Transitions:
        return steps_from_json(fields, self._trees)

    def _rows_of(self, steps: Transitions, rows: Any) -> Transitions:
        fields = {name: getattr(steps, name)[rows] for name in _SCALARS}
        for name, tree in self._trees.items():
            fields[name] = batch_rows.take_obs(tree, getattr(steps, name), rows)
        return Transitions(**fields, extras={})

    def _joined(self, parts: list[Transitions]) -> Transitions:
        fields = {
            name: batch_rows.join_leaves([getattr(x, name) for x in parts]) for name in _SCALARS
        }
        for name, tree in self._trees.items():
            fields[name] = batch_rows.join_obs(tree, [getattr(part, name) for part in parts])
        return Transitions(**fields, extras={})


def steps_from_json(fields: Any, trees: dict[str, Tree] | None) -> Transitions:
    """Undo what the log makes of steps. A leaf of no fixed shape stays as JSON has it."""
    try:
        arrays: dict[str, Any] = {name: np.array(fields[name], x) for name, x in _SCALARS.items()}
        for name in ("obs", "actions", "next_obs"):
            arrays[name] = (
                _typed(fields[name], trees[name], name) if trees else _arrays(fields[name])
            )
    except (KeyError, TypeError, ValueError) as error:
        raise BadValueError(f"the log has steps that do not fit these envs: {error}") from None
    return Transitions(**arrays, extras={})


def _typed(value: object, tree: Tree, name: str) -> object:
    pairs = zip(tree.flatten(value, name), tree.leaves, strict=True)
    return tree.unflatten([tuple(x) if y.dtype is None else np.array(x, y.dtype) for x, y in pairs])


def _arrays(value: Any) -> object:
    """Without the spaces, numbers of one shape make an array."""
    if isinstance(value, dict):
        return {key: _arrays(each) for key, each in value.items()}
    cells = np.array(value, object)
    return np.array(value) if all(isinstance(x, int | float) for x in cells.flat) else tuple(value)
