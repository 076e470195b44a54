"""`StepLog`: the stage that turns actions and rows into transitions."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from shmvec._base import leaves
from shmvec._base.arguments import ActionSplitter
from shmvec._base.batch import Transitions
from shmvec._base.rows import Rows
from shmvec._base.stage import Plain, Stage
from shmvec._base.store import Columns, index_of
from shmvec._base.trees import Array, Column, Tree, is_tensor, outline_of

_SCALARS = 4  # the columns before those of the observations


class Logged(NamedTuple):
    """The steps of one batch."""

    columns: list[Any]  # ids, rewards, the two flags, then the leaves of `next_obs` and of the sent
    is_linked: Array  # it starts from where the env's step before it, in this log, has led
    obs: list[Any]  # where the steps that are not linked began, if there are any


@dataclasses.dataclass(slots=True)
class _Run:
    """Lock-steps of plain rows, each like the one before. They need no book-keeping by env."""

    kinds: list[object]  # of the columns
    everyone: Array  # their `is_linked`, which is true throughout
    sent: list[Any] | None = None  # if every env is at an action


class StepLog(Stage):
    """It keeps each env's latest observation and the action that it is at, until its next row.

    An observation that ends one step and starts the next is held once, until `take`. During a
    run, what is kept for each env is out of date, so all else begins with `_end_run`.
    """

    stays = True

    def __init__(self, observation_space: object, action_space: object) -> None:
        self.extras: object = None  # for the next actions
        self.observations, self.actions = Tree(observation_space), Tree(action_space)
        self._spaces = observation_space, action_space
        self._split, self._extras = ActionSplitter(action_space), Tree.of({})
        self._offered: tuple[list[Any], Tree] = [], self._extras
        self._steps: list[Logged] = []
        self._run: _Run | None = None

    def resize(self, size: int) -> None:
        self._run = None
        self.shown, self.sent = Columns("the observations", (size,)), Columns("actions", (size,))
        self.has_obs, self.has_action, self._is_linked = np.zeros((3, size), np.bool_)

    def on_gap(self, env_ids: Array) -> None:
        self._end_run()
        self.has_obs[env_ids] = self.has_action[env_ids] = False

    def on_actions(self, actions: object, env_ids: Array) -> object:
        """Check and copy what is about to be sent."""
        count, tree = len(env_ids), self._extras
        is_array = type(actions) is np.ndarray
        if not is_array and is_tensor(actions) and leaves.row_count(actions) == count:
            found: list[Any] = [leaves.copied(actions)]
        else:
            found = list(map(leaves.copied, self._split.leaves(actions, count)))
        if self.extras is not None or tree.outline:
            tree = self._add_extras(found, count)
        if count and self._holds_actions():
            self._require_like(found, tree)
        self._offered = found, tree
        return actions

    def on_sent(self, env_ids: Array) -> None:
        envs = index_of(env_ids, len(self.has_action))
        if self._run is not None and envs is ...:
            self._run.sent = self._offered[0]
        elif len(env_ids):
            self._end_run()
            if not self._holds_actions():  # then they may be of another kind
                self.sent.stores, self._extras = [], self._offered[1]
            self.sent.put(envs, self._offered[0])
            self.has_action[envs] = True

    def on_rows(self, rows: Rows) -> Rows:
        run = self._run
        is_plain = index_of(rows.env_ids, len(self.has_obs)) is ... and rows.are_plain()
        if is_plain and run is not None and (sent := run.sent) is not None:
            obs = self.observations.flatten(rows.obs, "observation")
            columns = [rows.env_ids, rows.rewards, rows.terminated, rows.truncated, *obs]
            if _kinds(columns + sent) == run.kinds:
                self._steps.append(
                    Logged([*map(np.ndarray.copy, columns), *sent], run.everyone, [])
                )
                run.sent = None
                return rows
        self._end_run()
        self.note(rows, rows.rewards)
        # Whoever takes each step at once would gain nothing by a run.
        if is_plain and len(self._steps) > 1 and self._is_linked.all():
            kinds = _kinds(self._steps[-1].columns)
            self._run = _Run(kinds, self._is_linked.copy()) if all(kinds) else None
        return rows

    def note(self, rows: Rows, rewards: Array) -> None:
        ids, tree = rows.env_ids, self.observations
        if not len(ids):
            return
        envs, obs = index_of(ids, len(self.has_obs)), tree.flatten(rows.obs, "observation")
        is_step = rows.followed() & self.has_obs[envs] & self.has_action[envs]
        if len(at := is_step.nonzero()[0]):
            after = tree.flatten(rows.last_obs(tree), "observation") if rows.finals else obs
            columns = [ids, rewards, rows.terminated, rows.truncated, *after]
            columns = [x[at] if type(x) is np.ndarray else _taken(x, at) for x in columns]
            is_linked = self._is_linked[own := columns[0]]
            before = self.shown.get(others) if len(others := own[~is_linked]) else []
            self._steps.append(Logged(columns + self.sent.get(own), is_linked, before))
        self.shown.put(envs, obs)
        if tree.is_fixed:  # objects must not be shared between `obs` and `next_obs`
            final = rows.with_final()
            self._is_linked[envs] = is_step if final is None else is_step & ~final
        self.has_obs[envs], self.has_action[envs] = True, False

    def take(self) -> Transitions:
        if not self._steps:
            return self._none()
        self._end_run()
        taken = self._built(self._all_steps())
        self._is_linked[:] = False
        self._steps = []  # last, so that an interrupt finds either all as it was or all taken
        return taken

    def save_state(self) -> Plain:
        self._end_run()
        stores = {"shown": self.shown.stores, "sent": self.sent.stores}
        masks = {"has obs": self.has_obs, "has action": self.has_action}
        steps = [self._all_steps()] if self._steps else []
        return {"steps": steps, "extras": self._extras.outline, **stores, **masks}

    def load_state(self, state: Plain) -> None:
        self._run, end = None, _SCALARS + len(self.observations.leaves)
        self._steps = [
            Logged([*x[:_SCALARS], *x[end:]], np.zeros(len(x[0]), np.bool_), x[_SCALARS:end])
            for x in state["steps"]
        ]
        self._extras = Tree.of(state["extras"])
        self.shown.stores, self.sent.stores = state["shown"], state["sent"]
        self.has_obs, self.has_action = state["has obs"], state["has action"]
        self._is_linked = np.zeros_like(self.has_obs)

    def _end_run(self) -> None:
        if (run := self._run) is not None:
            last, end = self._steps[-1].columns, _SCALARS + len(self.observations.leaves)
            self.shown.put(..., last[_SCALARS:end])
            self.sent.put(..., run.sent or last[end:])
            self.has_action[:] = run.sent is not None
            self._run = None

    def _add_extras(self, found: list[Any], count: int) -> Tree:
        """Add copies of their leaves, and return their tree."""
        extras, tree = self.extras, self._extras
        if extras is not None and not isinstance(extras, Mapping):
            raise TypeError(f"extras must be a dict with a row for each action, not {extras!r}")
        if (extras or tree.leaves) and (outline := outline_of(extras or {})) != tree.outline:
            tree = Tree.of(outline)
        for leaf, values in zip(tree.leaves, tree.flatten(extras, "extras"), strict=True):
            if leaves.row_count(values) != count:
                name = _names([leaf.path])
                raise ValueError(f"extras{name} must have a row for each of {count} actions")
            found.append(leaves.as_leaf(values))
        return tree

    def _all_steps(self) -> list[Any]:
        """Return the leaves of all steps, in the order of `_built`."""
        batches, links, starts = zip(*self._steps, strict=True)
        columns = [leaves.join_leaves(each) for each in zip(*batches, strict=True)]
        obs = [leaves.join_leaves(each) for each in zip(*filter(None, starts), strict=True)]
        if np.count_nonzero(is_linked := np.concatenate(links)):
            by_env, before = np.argsort(columns[0], kind="stable"), np.zeros(len(is_linked), int)
            before[by_env[1:]] = by_env[:-1]
            (others,) = (~is_linked).nonzero()
            pairs = zip(columns[_SCALARS:], obs, strict=False)
            obs = [
                leaves.put_leaf(
                    leaves.take_leaf(x.detach() if is_tensor(x) else x, before), others, y
                )
                for x, y in pairs
            ]
        return [*columns[:_SCALARS], *obs, *columns[_SCALARS:]]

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
        for at, store in enumerate(self.sent.stores[: len(found)]):
            if (shape := getattr(found[at], "shape", ())[1:]) != store.shape[1:]:
                extras = [f"extras[{name!r}]" for name in _names([x.path for x in tree.leaves])]
                name = [*["actions"] * len(self.actions.leaves), *extras][at]
                raise ValueError(
                    f"a row of {name} has the shape {tuple(shape)}, "
                    f"{before} {tuple(store.shape[1:])}"
                )


def _kinds(columns: list[Any]) -> list[object]:
    return [type(x) is np.ndarray and (x.shape, x.dtype) for x in columns]


def _taken(leaf: Column, at: Array) -> Column:
    rows = leaves.take_leaf(leaf, at)
    return leaves.copied(rows) if type(rows) is tuple else rows


def _names(paths: list[tuple[object, ...]]) -> list[str]:
    return [".".join(map(str, path)) for path in paths]
