"""Select, join and spread the rows of batches."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from shmvec._data.actions import LeafBatches
from shmvec._data.trees import Array, Tree
from shmvec._vector import infos as info_batch
from shmvec._vector.batch import Batch

_ARRAYS = ("rewards", "terminated", "truncated", "first")


def take_leaf(leaf: Any, rows: Array) -> Any:
    return leaf[rows] if isinstance(leaf, np.ndarray) else tuple(leaf[at] for at in rows.tolist())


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
    columns = zip(*(tree.flatten(batch.obs, "observation") for batch in batches), strict=True)
    leaves = [
        np.concatenate(parts)
        if isinstance(parts[0], np.ndarray)
        else tuple(itertools.chain(*parts))
        for parts in columns
    ]
    infos = [
        info_batch.row_of(each.infos, at) for each in batches for at in range(len(each.env_ids))
    ]
    ids, rewards, terminated, truncated, first = (
        np.concatenate([getattr(batch, name) for batch in batches])
        for name in ("env_ids", *_ARRAYS)
    )
    merged = info_batch.merge(len(ids), enumerate(infos))
    return Batch(ids, tree.unflatten(leaves), rewards, terminated, truncated, first, merged)


def spread(value: Any, rows: Array, size: int) -> Any:
    """Return an array, or batched infos, with `size` rows: these at `rows`, the others empty."""
    if isinstance(value, dict):
        return {key: spread(each, rows, size) for key, each in value.items()}
    make = np.empty if value.dtype == object else np.zeros  # empty objects are None
    wide = make((size, *value.shape[1:]), value.dtype)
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
