"""`StepLog`: the stage that turns actions and rows into transitions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from shmvec._base import leaves
from shmvec._base.arguments import ActionSplitter
from shmvec._base.batch import Transitions
from shmvec._base.rows import Rows
from shmvec._base.stage import Plain, Stage
from shmvec._base.store import Columns
from shmvec._base.trees import Array, Tree, is_tensor, outline_of


class StepLog(Stage):
    """It keeps each env's latest observation and the action that it is at, until its next row."""

    stays = True

    def __init__(self, observation_space: object, action_space: object) -> None:
        self.extras: object = None  # for the next actions
        self.observations, self.actions = Tree(observation_space), Tree(action_space)
        self._spaces = observation_space, action_space
        self._split, self._extras = ActionSplitter(action_space), Tree.of({})
        self._offered: tuple[list[Any], Tree] = [], self._extras
        self._steps: list[list[Any]] = []  # the leaves of each batch, in the order of `_built`

    def resize(self, size: int) -> None:
        self.shown, self.sent = Columns("the observations", (size,)), Columns("actions", (size,))
        self.has_obs, self.has_action = np.zeros((2, size), np.bool_)

    def on_gap(self, env_ids: Array) -> None:
        self.has_obs[env_ids] = self.has_action[env_ids] = False

    def on_actions(self, actions: object, env_ids: Array) -> object:
        """Check and copy what is about to be sent."""
        extras, count, tree = self.extras, len(env_ids), self._extras
        if extras is not None and not isinstance(extras, Mapping):
            raise TypeError(f"extras must be a dict with a row for each action, not {extras!r}")
        if is_tensor(actions) and leaves.row_count(actions) == count:
            found: list[Any] = [leaves.copied(actions)]
        else:
            found = list(map(leaves.copied, self._split.leaves(actions, count)))
        if (extras or tree.leaves) and (outline := outline_of(extras or {})) != tree.outline:
            tree = Tree.of(outline)
        for leaf, values in zip(tree.leaves, tree.flatten(extras, "extras"), strict=True):
            if leaves.row_count(values) != count:
                name = _names([leaf.path])
                raise ValueError(f"extras{name} must have a row for each of {count} actions")
            found.append(leaves.as_leaf(values))
        if count and self._holds_actions():
            self._require_like(found, tree)
        self._offered = found, tree
        return actions

    def on_sent(self, env_ids: Array) -> None:
        if len(env_ids):
            if not self._holds_actions():  # then they may be of another kind
                self.sent.stores, self._extras = [], self._offered[1]
            self.sent.put(env_ids, self._offered[0])
            self.has_action[env_ids] = True

    def on_rows(self, rows: Rows) -> Rows:
        self.note(rows, rows.rewards)
        return rows

    def note(self, rows: Rows, rewards: Array) -> None:
        ids, tree = rows.env_ids, self.observations
        (at,) = (rows.followed() & self.has_obs[ids] & self.has_action[ids]).nonzero()
        if len(at):
            own, after = ids[at], tree.flatten(rows.last_obs(tree), "observation")
            step = [own, rewards[at], rows.terminated[at], rows.truncated[at], *self.shown.get(own)]
            after = [leaves.take_leaf(leaf, at) for leaf in after]
            step += [leaves.copied(x) if type(x) is tuple else x for x in after]
            self._steps.append(step + self.sent.get(own))
        if len(ids):
            self.shown.put(ids, tree.flatten(rows.obs, "observation"))
            self.has_obs[ids], self.has_action[ids] = True, False

    def take(self) -> Transitions:
        if not self._steps:
            return self._none()
        taken = self._built([leaves.join_leaves(each) for each in zip(*self._steps, strict=True)])
        self._steps = []  # last, so that an interrupt finds either all as it was or all taken
        return taken

    def save_state(self) -> Plain:
        stores = {"shown": self.shown.stores, "sent": self.sent.stores}
        masks = {"has obs": self.has_obs, "has action": self.has_action}
        return {"steps": self._steps, "extras": self._extras.outline, **stores, **masks}

    def load_state(self, state: Plain) -> None:
        self._steps, self._extras = state["steps"], Tree.of(state["extras"])
        self.shown.stores, self.sent.stores = state["shown"], state["sent"]
        self.has_obs, self.has_action = state["has obs"], state["has action"]

    def _built(self, columns: list[Any]) -> Transitions:
        ids, rewards, terminated, truncated, *rest = columns
        nested = []
        for tree in (self.observations, self.observations, self.actions):
            nested.append(tree.unflatten(rest[: len(tree.leaves)]))
            del rest[: len(tree.leaves)]
        arrays = [np.fromiter(x, object, len(x)) if type(x) is tuple else x for x in rest]
        extras: Any = self._extras.unflatten(arrays)
        obs, next_obs, actions = nested
        return Transitions(ids, obs, actions, rewards, next_obs, terminated, truncated, extras)

    def _none(self) -> Transitions:
        obs, actions = (Tree(x).flatten(leaves.blank_obs(x, 0), "") for x in self._spaces)
        extras = self.sent.get(slice(0))[len(actions) :] or [np.zeros(0)] * len(self._extras.leaves)
        no = np.zeros(0, np.bool_)
        return self._built([np.arange(0), np.zeros(0), no, no, *obs, *obs, *actions, *extras])

    def _holds_actions(self) -> bool:
        return bool(self._steps or np.count_nonzero(self.has_action))

    def _require_like(self, found: list[Any], tree: Tree) -> None:
        """Refuse now what `take` could not join."""
        before = "but steps that have not been taken yet were sent with"
        if tree is not self._extras:
            new, old = (_names([x.path for x in each.leaves]) for each in (tree, self._extras))
            raise ValueError(f"extras has the keys {new}, {before} {old}")
        for at, (leaf, store) in enumerate(zip(found, self.sent.stores, strict=False)):
            if (shape := tuple(getattr(leaf, "shape", ())[1:])) != store.shape[1:]:
                extras = [f"extras[{name!r}]" for name in _names([x.path for x in tree.leaves])]
                name = [*["actions"] * len(self.actions.leaves), *extras][at]
                raise ValueError(
                    f"a row of {name} has the shape {shape}, {before} {tuple(store.shape[1:])}"
                )


def _names(paths: list[tuple[object, ...]]) -> list[str]:
    return [".".join(map(str, path)) for path in paths]
