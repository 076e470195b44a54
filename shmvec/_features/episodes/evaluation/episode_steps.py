"""Gather recorded transitions into one `Transitions` for each episode."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from shmvec._base import leaves
from shmvec._base.batch import Transitions
from shmvec._base.containers import Kinds, closed
from shmvec._base.policies import extras_leaves
from shmvec._base.rows import Rows
from shmvec._base.step_log import StepLog
from shmvec._base.store import Columns
from shmvec._base.trees import Array, Tree
from shmvec._features.episodes.result import Key

_SCALARS = ("env_ids", "rewards", "terminated", "truncated")


class Kept(NamedTuple):
    steps: Transitions
    failed_step: tuple[object, object] | None


class EpisodeSteps(StepLog):
    """It holds only the steps of running episodes. Its log knows the extras' leaves by number."""

    def __init__(self, observation_space: object, action_space: object) -> None:
        super().__init__(observation_space, action_space)
        self.trees = dict.fromkeys(_SCALARS, Tree(None))
        self.trees |= {
            "obs": self.observations,
            "actions": self.actions,
            "next_obs": self.observations,
        }
        self._parts: defaultdict[int, list[Transitions]] = defaultdict(list)
        self._failed: dict[int, tuple[object, object]] = {}  # by env
        self._extras_tree: Tree | None = None
        self._extras_kinds: Kinds = {}

    def resize(self, size: int) -> None:
        super().resize(size)
        self._latest_extras = Columns("the extras", (size,))

    def note_extras(self, extras: object, env_ids: Array) -> None:
        """They go with each of these envs' steps, until the policy is asked again."""
        if extras is not None or self._extras_tree is None or self._extras_tree.leaves:
            self._extras_tree, found = extras_leaves(
                extras, len(env_ids), self._extras_tree, self._extras_kinds
            )
            self._latest_extras.put(env_ids, found)

    def on_actions(self, actions: object, env_ids: Array) -> object:
        if stores := self._latest_extras.stores:
            self.extras = {at: store[env_ids] for at, store in enumerate(stores)}
        return super().on_actions(actions, env_ids)

    def on_rows(self, rows: Rows) -> Rows:
        lost = rows.lost()
        failed = () if lost is None else rows.env_ids[lost & self.has_obs[rows.env_ids]].tolist()
        for env_id in failed:
            action = _one(self.actions, self.sent, env_id) if self.has_action[env_id] else None
            self._failed[env_id] = _one(self.observations, self.shown, env_id), action
        # What is kept adds up to the return. The policy gets the rewards that it was trained on.
        self.note(rows, rows.paid())
        return rows

    def end(self, env_ids: Array, keys: Iterable[Key]) -> dict[Key, Kept]:
        """Return what there is of the episodes that these envs have just ended."""
        steps = self.take()
        self.on_gap(env_ids)  # so that a reset that fails has no observation
        for env_id in np.unique(steps.env_ids).tolist():
            at = np.flatnonzero(steps.env_ids == env_id)
            own: Any = {x: leaves.take_obs(y, getattr(steps, x), at) for x, y in self.trees.items()}
            extras = {key: leaf[at] for key, leaf in steps.extras.items()}
            self._parts[env_id].append(Transitions(**own, extras=extras))
        return {
            key: Kept(self._joined(self._parts.pop(x, [])), self._failed.pop(x, None))
            for key, x in zip(keys, env_ids.tolist(), strict=True)
        }

    def _joined(self, parts: list[Transitions]) -> Transitions:
        parts = parts or [self.take()]
        fields: Any = {
            name: leaves.join_obs(tree, [getattr(part, name) for part in parts])
            for name, tree in self.trees.items()
        }
        extras: Any = {}
        if self._extras_tree is not None and (count := len(parts[0].extras)):
            each: list[Any] = [part.extras for part in parts]
            found = [leaves.join_leaves([x[at] for x in each]) for at in range(count)]
            extras = closed(self._extras_tree.unflatten(found), self._extras_kinds)
        return Transitions(**fields, extras=extras)


def _one(tree: Tree, store: Columns, env_id: int) -> object:
    return tree.unflatten([leaf[0] for leaf in store.get([env_id])])
