"""Gather recorded transitions into one `Transitions` for each episode."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np

from shmvec._data.trees import Tree
from shmvec._errors import BadValueError
from shmvec._vector import batch_rows
from shmvec._vector.batch import Transitions
from shmvec.wrappers._transitions import RecordTransitions

_SCALARS = {
    "env_ids": np.int64,
    "rewards": np.float64,
    "terminated": np.bool_,
    "truncated": np.bool_,
}


class EpisodeSteps:
    def __init__(self, recorder: RecordTransitions) -> None:
        self._recorder = recorder
        observations = Tree(recorder.single_observation_space)
        actions = Tree(recorder.single_action_space)
        self._trees = {"obs": observations, "actions": actions, "next_obs": observations}
        self._parts: defaultdict[int, list[Transitions]] = defaultdict(list)
        self._empty = recorder.take()

    def end(self, env_ids: list[int]) -> list[Transitions]:
        """Return the steps of these envs' episodes, which have just ended."""
        steps = self._recorder.take()
        for env_id in np.unique(steps.env_ids).tolist():
            self._parts[env_id].append(
                self._rows_of(steps, np.flatnonzero(steps.env_ids == env_id))
            )
        return [self._joined(self._parts.pop(env_id, [self._empty])) for env_id in env_ids]

    def from_json(self, fields: Any) -> Transitions:
        """Undo what the log makes of steps. A leaf of no fixed shape stays as JSON has it."""
        try:
            arrays: dict[str, Any] = {
                name: np.array(fields[name], dtype) for name, dtype in _SCALARS.items()
            }
            for name, tree in self._trees.items():
                pairs = zip(tree.flatten(fields[name], name), tree.leaves, strict=True)
                arrays[name] = tree.unflatten(
                    [
                        tuple(x) if leaf.dtype is None else np.array(x, leaf.dtype)
                        for x, leaf in pairs
                    ]
                )
        except (KeyError, TypeError, ValueError) as error:
            raise BadValueError(f"the log has steps that do not fit these envs: {error}") from None
        return Transitions(**arrays, extras={})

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
