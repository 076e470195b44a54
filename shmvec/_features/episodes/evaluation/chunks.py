"""`Chunks`: the actions that a policy has given in advance, for each env."""

from __future__ import annotations

import math
from time import monotonic
from typing import Any, cast

import numpy as np

from shmvec._base.arguments import ActionSplitter, plain_actions
from shmvec._base.containers import is_array
from shmvec._base.errors import BadValueError
from shmvec._base.store import Columns
from shmvec._base.trees import Array, Leaf, name_path


class Chunks:
    """With `as_given`, a wrapper converts the actions, and so tensors stay tensors."""

    def __init__(self, split: ActionSplitter, length: int, size: int, as_given: bool) -> None:
        self._split, self._length, self._as_given = split, length, as_given
        self._actions = Columns("the actions", (size, length))
        self._taken = np.full(size, length)
        self._resetting_since = np.full(size, math.inf)

    def put(self, actions: object, env_ids: Array) -> None:
        tree, count, length = self._split.tree, len(env_ids), self._length
        pairs = zip(tree.flatten(actions, "actions"), tree.leaves, strict=True)
        steps = tree.unflatten([self._end_to_end(x, leaf, count) for x, leaf in pairs])
        steps = plain_actions(self._split, steps, count * length, self._as_given)
        found = [
            tuple(x) if leaf.dtype is None else x if is_array(x) else np.array(x)
            for x, leaf in zip(tree.flatten(steps, "actions"), tree.leaves, strict=True)
        ]
        self._actions.put((env_ids.repeat(length), np.tile(np.arange(length), count)), found)
        self._taken[env_ids] = 0

    def next_actions(self, env_ids: Array) -> object:
        found = self._actions.get((env_ids, self._taken[env_ids]))
        self._taken[env_ids] += 1
        return self._split.tree.unflatten(found)

    def note_rows(self, env_ids: Array) -> Array:
        """Return which of these envs have actions left."""
        self._resetting_since[env_ids] = math.inf
        return self._taken[env_ids] < self._length

    def drop(self, env_ids: list[int]) -> None:
        """Their resets have just been sent."""
        self._taken[env_ids], self._resetting_since[env_ids] = self._length, monotonic()

    def count_slow_resets(self, env_ids: Array, seconds: float) -> int:
        return int(np.count_nonzero(self._resetting_since[env_ids] < monotonic() - seconds))

    def _end_to_end(self, chunks: object, leaf: Leaf, count: int) -> object:
        """Return one leaf's [rows, length, ...] as [rows * length, ...]."""
        expected, shape = (count, self._length, *leaf.shape), _shape_of(chunks, leaf)
        if shape != expected:
            raise BadValueError(
                f"with chunk={self._length} the policy must return [rows, {self._length}, ...], so "
                f"{name_path('actions', leaf.path)} must have the shape {expected}, not {shape}"
            )
        given: Any = chunks
        if is_array(given):
            return given.reshape(count * self._length, *given.shape[2:])
        return [action for chunk in given for action in chunk]


def _shape_of(values: object, leaf: Leaf, depth: int = 0) -> tuple[object, ...]:
    """Of an array or of nested lists. What lies inside an action of no fixed shape is its own."""
    if leaf.dtype is None and depth == 2:
        return ()
    if is_array(values):
        return tuple(cast(Array, values).shape)[: 2 - depth if leaf.dtype is None else None]
    if not isinstance(values, list | tuple):
        return ()
    inner = {_shape_of(each, leaf, depth + 1) for each in values}
    return len(values), *(inner.pop() if len(inner) == 1 else ["uneven"] * bool(inner))
