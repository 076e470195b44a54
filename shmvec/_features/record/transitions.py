"""`RecordTransitions`: (s, a, r, s') with no book-keeping."""

from __future__ import annotations

import bisect
import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from shmvec._base import arguments
from shmvec._base import leaves as batch_rows
from shmvec._base.arguments import EnvIds, Seed
from shmvec._base.batch import Batch, Transitions
from shmvec._base.leaves import final_rows
from shmvec._base.trees import Array, Tree, is_tensor
from shmvec._engine.wire.actions import LeafBatches
from shmvec._vector.env import StepResult
from shmvec._vector.wrapper import BatchWrapper

_NOWHERE = -1


class _Log:
    """Batches of rows, each a list of leaves. A row's place is its number among all of them."""

    def __init__(self) -> None:
        self.batches: list[tuple[int, list[Any]]] = []  # each with the place after its last row

    def add(self, leaves: list[Any], count: int) -> Array:
        start = self.batches[-1][0] if self.batches else 0
        self.batches.append((start + count, leaves))
        return np.arange(start, start + count)

    def row(self, place: int) -> list[Any]:
        """Return a copy of each leaf's row."""
        stop, leaves = self.batches[bisect.bisect(self.batches, place, key=lambda each: each[0])]
        return [batch_rows.take_leaf(x, np.array([len(x) + place - stop]))[0] for x in leaves]

    def cut(self, kept: Array, *wanted: Array) -> tuple[_Log, Array, list[list[Any]]]:
        """Return a log of only the `kept` places, their new places, and the `wanted` leaves."""
        columns = zip(*(leaves for _, leaves in self.batches), strict=True)
        leaves, live = [batch_rows.join_leaves(parts) for parts in columns], kept != _NOWHERE
        found = [
            [batch_rows.take_leaf(leaf, at) for leaf in leaves] for at in (kept[live], *wanted)
        ]
        rest, places = _Log(), kept.copy()
        if live.any():
            places[live] = rest.add(found[0], int(live.sum()))
        return rest, places, found[1:]


class RecordTransitions(BatchWrapper, changes=()):
    """Records each real step: never a reset row, padding, or the row that ends a lost episode.

    Put it on top of other wrappers, as it records what passes here. It works in first-k, and in
    lock-step over any Gymnasium vector env. What it has recorded stays in memory until `take`.
    """

    def __init__(self, envs: VectorEnv[Any, Any, Any]) -> None:
        self._steps: list[tuple[Array, ...]] = []
        self._observations, self._sends = _Log(), _Log()
        self._extra_paths: list[tuple[Any, ...]] = []
        self._before_sending: Any = None  # what a `step` is about to send
        self._shown_at: Array
        self._sent_at: Array
        super().__init__(envs)
        self._action_tree = Tree(envs.single_action_space)
        self._split = arguments.ActionSplitter(envs.single_action_space)

    def step(self, actions: Any, extras: Mapping[str, Any] | None = None) -> StepResult:
        """As usual. `extras` holds a row for each action, and comes back with its transition."""
        self._before_sending = self._copied(actions, extras, self.num_envs)
        return super().step(actions)

    def send(
        self, actions: Any, env_ids: EnvIds = None, extras: Mapping[str, Any] | None = None
    ) -> None:
        """As usual. `extras` holds a row for each action, and comes back with its transition."""
        ids = np.array(arguments.as_env_ids(env_ids, self.num_envs), np.int64)
        copied = self._copied(actions, extras, len(ids))
        super().send(actions, ids)
        self._note_sent(ids, *copied)

    def take(self) -> Transitions:
        """Return the transitions that were completed since the last `take`."""
        if not self._steps:
            return self._none()
        columns = [batch_rows.join_leaves(column) for column in zip(*self._steps, strict=True)]
        ids, rewards, terminated, truncated, before, after, sent = columns
        observations, shown_at, (obs, next_obs) = self._observations.cut(
            self._shown_at, before, after
        )
        sends, sent_at, (leaves,) = self._sends.cut(self._sent_at, sent)
        count, nest = len(self._action_tree.leaves), self._inner_tree.unflatten
        actions = self._action_tree.unflatten(leaves[:count])
        extras = _nested(self._extra_paths, leaves[count:])
        taken = Transitions(
            ids, nest(obs), actions, rewards, nest(next_obs), terminated, truncated, extras
        )
        # No call from here on, so an interrupt finds either all as it was or all taken.
        self._observations, self._shown_at = observations, shown_at
        self._sends, self._sent_at, self._steps = sends, sent_at, []
        return taken

    def process_batch(self, batch: Batch) -> Batch:
        ids, infos = batch.env_ids, batch.infos
        if self._before_sending is not None and ids is self._everyone:
            self._note_sent(ids, *self._before_sending)
        self._before_sending = None
        leaves = self._inner_tree.flatten(batch.obs, "observation")
        shown = after = self._observations.add(list(map(batch_rows.copy_leaf, leaves)), len(ids))
        if (final := final_rows(batch)) is not None:
            ended = final.nonzero()[0]
            finals = [self._inner_tree.flatten(infos["final_obs"][at], "final_obs") for at in ended]
            after = shown.copy()
            stacked = [batch_rows.stack_like(*each) for each in zip(leaves, zip(*finals))]  # noqa: B905
            after[ended] = self._observations.add(stacked, len(ended)) if len(ended) else 0
        before, sent = self._shown_at[ids], self._sent_at[ids]
        rows = (self._stepped_rows(batch) & (before != _NOWHERE) & (sent != _NOWHERE)).nonzero()[0]
        if len(rows):
            columns = (ids, batch.rewards, batch.terminated, batch.truncated, before, after, sent)
            self._steps.append(tuple(column[rows] for column in columns))
        self._shown_at[ids], self._sent_at[ids] = shown, _NOWHERE
        if not self._steps and len(self._observations.batches) > 64:  # only resets and padding
            self._observations, self._shown_at, _ = self._observations.cut(self._shown_at)
        return batch

    def reset(self, *, seed: Seed = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._before_sending = None
        return super().reset(seed=seed, options=options)

    def _resize(self, size: int) -> None:
        # Where each env's latest observation is, and the action that it is at.
        self._shown_at, self._sent_at = np.full(size, _NOWHERE), np.full(size, _NOWHERE)

    def _lose(self, env_ids: Array) -> None:
        self._shown_at[env_ids] = self._sent_at[env_ids] = _NOWHERE

    def _copied(self, actions: Any, extras: Any, count: int) -> tuple[list[Any], list[Any]]:
        """Check and copy what is about to be sent. Return its leaves and the extras' paths."""
        if extras is not None and not isinstance(extras, Mapping):
            raise TypeError(f"extras must be a dict with a row for each action, not {extras!r}")
        if is_tensor(actions) and len(actions) == count:
            leaves = [batch_rows.copy_leaf(actions)]
        else:
            split = self._split(actions, count)
            parts = split.leaves if type(split) is LeafBatches else [split]
            pairs = zip(parts, self._split.fixed, strict=True)
            leaves = [np.array(x) if fixed else tuple(copy.deepcopy(x)) for x, fixed in pairs]
        found = dict(_walk(extras or {}, ()))
        same_keys = found.keys() == set(self._extra_paths)
        if same_keys:
            found = {path: found[path] for path in self._extra_paths}
        elif count and self._holds_sends():
            raise ValueError(
                f"extras has the keys {_names(found)}, but steps that have not been taken yet were "
                f"sent with {_names(self._extra_paths)}"
            )
        for path, values in found.items():
            if batch_rows.row_count(values) != count:
                raise ValueError(
                    f"extras{_names([path])} must have a row for each of {count} actions"
                )
            leaves.append(batch_rows.as_rows(values))
        if same_keys and count and self._sends.batches:
            self._require_like(leaves, self._sends.batches[-1][1])
        return leaves, list(found)

    def _require_like(self, leaves: list[Any], earlier: list[Any]) -> None:
        """Refuse now what `take` could not join."""
        for at, (new, old) in enumerate(zip(leaves, earlier, strict=True)):
            shapes = [tuple(getattr(each, "shape", ())[1:]) for each in (new, old)]
            if shapes[0] != shapes[1] and self._holds_sends():
                extras = [f"extras[{name!r}]" for name in _names(self._extra_paths)]
                name = [*["actions"] * len(self._action_tree.leaves), *extras][at]
                raise ValueError(
                    f"a row of {name} has the shape {shapes[0]}, but steps that have not been "
                    f"taken yet were sent with {shapes[1]}"
                )

    def _holds_sends(self) -> bool:
        return bool(self._steps or (self._sent_at != _NOWHERE).any())

    def _note_sent(self, env_ids: Array, leaves: list[Any], paths: list[Any]) -> None:
        if len(env_ids):
            if paths != self._extra_paths or not self._holds_sends():
                self._sends, self._extra_paths = _Log(), paths
            self._sent_at[env_ids] = self._sends.add(leaves, len(env_ids))

    def _none(self) -> Transitions:
        obs = batch_rows.blank_obs(self.env.single_observation_space, 0)
        actions, no = batch_rows.blank_obs(self.env.single_action_space, 0), np.zeros(0, np.bool_)
        leaves = [np.zeros(0)] * len(self._extra_paths)
        if self._sends.batches:
            leaves = [x[:0] for x in self._sends.batches[0][1][len(self._action_tree.leaves) :]]
        extras = _nested(self._extra_paths, leaves)
        return Transitions(np.arange(0), obs, actions, np.zeros(0), obs, no, no, extras)


def _walk(extras: Mapping[Any, Any], path: tuple[Any, ...]) -> Any:
    for key, value in extras.items():
        if isinstance(value, Mapping):
            yield from _walk(value, (*path, key))
        else:
            yield (*path, key), value


def _nested(paths: Sequence[tuple[Any, ...]], leaves: Sequence[Any]) -> dict[str, Any]:
    root: dict[Any, Any] = {}
    for path, leaf in zip(paths, leaves, strict=True):
        branch = root
        for key in path[:-1]:
            branch = branch.setdefault(key, {})
        branch[path[-1]] = leaf
    return root


def _names(paths: Any) -> list[str]:
    return [".".join(map(str, path)) for path in paths]
