"""Select, join and spread the rows of batches."""

from __future__ import annotations

import copy
import itertools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector.utils import create_empty_array

from shmvec._base import infos as info_batch
from shmvec._base.batch import Batch
from shmvec._base.trees import Array, Tree, is_tensor, walk
from shmvec._engine.wire.actions import LeafBatches

_ARRAYS = ("rewards", "terminated", "truncated", "first")


def as_numpy(values: Any) -> Array:
    """A wrapper beneath may have turned a batch's arrays into torch's, on any device."""
    return values if type(values) is np.ndarray else np.asarray(_on_cpu(values))


def _on_cpu(values: Any) -> Any:
    return values.detach().cpu() if is_tensor(values) else values


def take_leaf(leaf: Any, rows: Array) -> Any:
    return tuple(leaf[at] for at in rows.tolist()) if isinstance(leaf, tuple | list) else leaf[rows]


def copy_leaf(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
        return leaf.copy()
    return leaf.detach().clone() if is_tensor(leaf) else copy.deepcopy(leaf)


def stack_like(like: Any, items: Sequence[Any]) -> Any:
    """Return copies of single values as a batch of the kind of `like`."""
    if isinstance(like, tuple | list):
        return copy.deepcopy(tuple(items))
    if is_tensor(like):
        torch = sys.modules["torch"]
        return torch.stack([torch.as_tensor(item).to(like) for item in items])
    return np.array(items, like.dtype)


def join_leaves(parts: Sequence[Any]) -> Any:
    if isinstance(parts[0], tuple | list):
        return tuple(itertools.chain(*parts))
    for like in filter(is_tensor, parts):
        torch = sys.modules["torch"]
        return torch.cat([torch.as_tensor(part).to(like) for part in parts])
    return np.concatenate(parts)


def join_obs(tree: Tree, batches: Sequence[Any]) -> Any:
    columns = zip(*(tree.flatten(obs, "observation") for obs in batches), strict=True)
    return tree.unflatten([join_leaves(parts) for parts in columns])


def blank_obs(space: Any, size: int) -> Any:
    """Return a batch of zeros, or of None where a space has no such value."""
    blanks: list[Any] = [create_empty_array(leaf, size) for _, leaf in walk(space)]
    leaves = [each if type(each) is np.ndarray else tuple(each or [None] * size) for each in blanks]
    return Tree(space).unflatten(leaves)


def take_obs(tree: Tree, obs: Any, rows: Array) -> Any:
    if tree.is_leaf:
        return take_leaf(obs, rows)
    return tree.unflatten([take_leaf(leaf, rows) for leaf in tree.flatten(obs, "observation")])


def take_actions(tree: Tree, checked: Any, rows: Array) -> Any:
    """Return some of the actions that an ActionSplitter has checked, as a batch again."""
    if type(checked) is LeafBatches:
        return tree.unflatten([take_leaf(leaf, rows) for leaf in checked.leaves])
    return take_leaf(checked, rows)


def take(tree: Tree, batch: Batch, rows: Array) -> Batch:
    arrays = (getattr(batch, name)[rows] for name in _ARRAYS)
    obs, infos = take_obs(tree, batch.obs, rows), take_infos(batch.infos, rows)
    return Batch(batch.env_ids[rows], obs, *arrays, infos=infos)  # type: ignore[misc]


def join(tree: Tree, batches: Sequence[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    infos = [
        info_batch.row_of(each.infos, at) for each in batches for at in range(len(each.env_ids))
    ]
    ids, rewards, terminated, truncated, first = (
        join_leaves([getattr(batch, name) for batch in batches]) for name in ("env_ids", *_ARRAYS)
    )
    merged = info_batch.merge(len(ids), enumerate(infos))
    for key, column in merged.items():  # `merge` makes objects of numpy's flags, as Gymnasium does
        parts = [each.infos[key] for each in batches if key in each.infos]
        if parts and all(type(part) is np.ndarray and part.dtype == np.bool_ for part in parts):
            merged[key] = column.astype(np.bool_, copy=False)
    obs = join_obs(tree, [batch.obs for batch in batches])
    return Batch(ids, obs, rewards, terminated, truncated, first, merged)


def spread(value: Any, rows: Array, size: int) -> Any:
    """Return an array, or batched infos, with `size` rows: these at `rows`, the others empty."""
    if isinstance(value, dict):
        return {key: spread(each, rows, size) for key, each in value.items()}
    shape = (size, *value.shape[1:])
    if is_tensor(value):
        wide = value.new_zeros(shape)
    else:  # empty objects are None
        wide = (np.empty if value.dtype == object else np.zeros)(shape, value.dtype)
    wide[rows] = value
    return wide


def single_observations(tree: Tree, obs: Any, rows: Array, size: int) -> Array:
    """Return an object array of `size` with a copy of each of these rows, as `final_obs` is."""
    leaves, singles = tree.flatten(obs, "observation"), np.empty(size, object)
    for row in rows.tolist():
        singles[row] = tree.unflatten([copy.copy(leaf[row]) for leaf in leaves])
    return singles


def take_infos(infos: dict[str, Any], rows: Array) -> dict[str, Any]:
    taken: dict[str, Any] = {
        key: take_infos(column, rows) if isinstance(column, dict) else column[rows]
        for key, column in infos.items()
    }
    for key in [key for key in infos if f"_{key}" in infos and not taken[f"_{key}"].any()]:
        del taken[key], taken[f"_{key}"]
    return taken


def final_rows(batch: Batch) -> Array | None:
    """Return which rows have a `final_obs`, or None if none has.

    ale-py gives one for every row as soon as any has ended, and no mask.
    """
    if "final_obs" not in batch.infos:
        return None
    ended: Array = as_numpy(batch.terminated | batch.truncated)
    return ended & as_numpy(batch.infos.get("_final_obs", ended))


def lost_rows(batch: Batch) -> Array | None:
    """Return which rows only report an episode lost to a fault, or None if none does."""
    if "restarted" not in batch.infos:
        return None
    lost: Array = as_numpy(batch.truncated) & batch.infos["restarted"].astype(np.bool_)
    return lost


def row_count(values: Any) -> int | None:
    is_scalar = isinstance(values, str) or getattr(values, "ndim", None) == 0
    return len(values) if hasattr(values, "__len__") and not is_scalar else None


def as_rows(values: Any) -> Any:
    if hasattr(values, "shape"):
        return copy_leaf(values)
    if all(isinstance(each, int | float | np.number | np.bool_) for each in values):
        return np.array(values)
    return np.fromiter(copy.deepcopy(list(values)), object, len(values))


def with_rewards(store: Array, axes: int, at: Any, rewards: Any) -> Array:
    """Write rewards to a store with so many leading axes, and return it.

    Until an env has stepped, rewards are plain zeros, even if they have several objectives. So
    either side widens to the other.
    """
    rewards = as_numpy(rewards)
    if rewards.ndim - 1 != store.ndim - axes:
        store, rewards = alike(store, axes, rewards)
    store[at] = rewards
    return store


def alike(store: Array, axes: int, rewards: Array) -> tuple[Array, Array]:
    """Return a store and a batch of rewards with the same objectives; see `with_rewards`."""
    if store.ndim - axes < rewards.ndim - 1:
        return np.zeros((*store.shape, *rewards.shape[1:])), rewards
    if store.ndim - axes > rewards.ndim - 1:
        return store, np.zeros((len(rewards), *store.shape[axes:]))
    return store, rewards
