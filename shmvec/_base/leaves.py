"""Select, copy, join and spread the leaves of batches: arrays, tensors or tuples of objects."""

from __future__ import annotations

import copy
import itertools
import sys
from collections.abc import Sequence
from typing import Any, TypeVar, cast

import numpy as np
from gymnasium.vector.utils import create_empty_array

from shmvec._base.trees import Array, Column, Tree, is_tensor, walk

_Value = TypeVar("_Value")
_Leaf = TypeVar("_Leaf", bound=Column)
_NUMPYS_FLOATS = ("torch.float16", "torch.float32", "torch.float64")


def as_numpy(values: object) -> Array:
    """Convert any library's array, on any device. Floats that numpy lacks become float32."""
    if type(values) is np.ndarray:
        return values
    if not is_tensor(values):
        return np.asarray(values)
    tensor = cast(Any, values).detach().cpu()
    is_foreign = tensor.is_floating_point() and not str(tensor.dtype).startswith(_NUMPYS_FLOATS)
    return np.asarray(tensor.float() if is_foreign else tensor)


def as_plain(values: object) -> Array:
    """The same, but also for the dtypes that JAX adds to numpy, such as bfloat16."""
    array = as_numpy(values)
    return array.astype(np.float32) if is_added_float(array.dtype) else array


def is_added_float(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__module__ == "ml_dtypes" and "float" in dtype.name


def copied(value: _Value) -> _Value:
    """Return a deep copy of a leaf, or of dicts and tuples of them. It is quick for arrays."""
    found: Any = value
    if type(found) is np.ndarray and not found.dtype.hasobject:
        return found.copy()  # type: ignore[return-value]
    if type(found) is dict:
        found = {key: copied(each) for key, each in found.items()}
    elif type(found) is tuple:
        found = tuple(map(copied, found))
    else:
        found = found.detach().clone() if is_tensor(found) else copy.deepcopy(found)
    return cast(_Value, found)


def take_leaf(leaf: _Leaf, rows: Array) -> _Leaf:
    is_listed = isinstance(leaf, tuple | list)
    return cast(_Leaf, tuple(leaf[at] for at in rows.tolist()) if is_listed else leaf[rows])


def join_leaves(parts: Sequence[_Leaf]) -> _Leaf:
    joined: object
    if set(map(type, parts)) == {np.ndarray}:
        joined = np.concatenate(cast("Sequence[Array]", parts))
    elif any(isinstance(part, tuple | list) for part in parts):
        joined = tuple(itertools.chain(*cast(Sequence[list[object]], parts)))
    elif (like := next(filter(is_tensor, parts), None)) is not None:
        torch, device = sys.modules["torch"], cast(Any, like).device
        joined = torch.cat([torch.as_tensor(x).to(device if is_tensor(x) else like) for x in parts])
    else:
        joined = np.concatenate(cast(Sequence[Array], parts))
    return cast(_Leaf, joined)


def put_leaf(leaf: Column, rows: Array, new: Column) -> Column:
    """Return a leaf with `new` in the place of these rows. It may be the same one, changed."""
    if type(leaf) is np.ndarray and type(new) is np.ndarray and leaf.dtype == new.dtype:
        leaf[rows] = new
        return leaf
    return _with_others(leaf, rows, new)


def _with_others(leaf: Column, rows: Array, new: Column) -> Column:
    places = np.arange(len(leaf))
    places[rows] = len(leaf) + np.arange(len(rows))
    return take_leaf(join_leaves([leaf, new]), places)


def stack_like(like: Column, items: Sequence[object]) -> Column:
    """Return copies of single values as a batch of the kind of `like`."""
    if isinstance(like, tuple | list):
        return copy.deepcopy(tuple(items))
    if is_tensor(like):
        torch = sys.modules["torch"]
        return cast(Column, torch.stack([torch.as_tensor(item).to(like) for item in items]))
    return np.array(items, cast(Array, like).dtype)


def take_obs(tree: Tree, obs: object, rows: Array) -> object:
    return tree.map(lambda leaf: take_leaf(leaf, rows), obs)


def join_obs(tree: Tree, batches: Sequence[object]) -> object:
    return tree.map(lambda *parts: join_leaves(parts), *batches)


def overwritten(tree: Tree, obs: object, rows: Array, others: object) -> object:
    """Return a new batch, which has `others` in the place of these rows."""
    return tree.map(lambda leaf, new: _with_others(leaf, rows, new), obs, others)


def blank_obs(space: object, size: int) -> object:
    """Return a batch of zeros, or of None where a space has no such value."""
    blanks: list[Any] = [create_empty_array(leaf, size) for _, leaf in walk(space)]
    leaves = [each if type(each) is np.ndarray else tuple(each or [None] * size) for each in blanks]
    return Tree(space).unflatten(leaves)


def spread(value: _Value, rows: Array, size: int) -> _Value:
    """Return an array, or batched infos, with `size` rows: these at `rows`, the others empty."""
    given: Any = value
    if isinstance(given, dict):
        return cast(_Value, {key: spread(each, rows, size) for key, each in given.items()})
    shape = (size, *given.shape[1:])
    if is_tensor(given):
        wide = given.new_zeros(shape)
    else:  # empty objects are None
        wide = (np.empty if given.dtype == object else np.zeros)(shape, given.dtype)
    wide[rows] = given
    return cast(_Value, wide)


def one_by_one(tree: Tree, obs: object, count: int) -> Array:
    """Return an object array with a copy of each row, as `final_obs` is."""
    leaves = tree.flatten(obs, "observation")
    singles = (tree.unflatten([copy.copy(leaf[row]) for leaf in leaves]) for row in range(count))
    return np.fromiter(singles, object, count)


def row_count(values: object) -> int | None:
    is_scalar = isinstance(values, str) or getattr(values, "ndim", None) == 0
    return len(values) if hasattr(values, "__len__") and not is_scalar else None


def as_leaf(values: Column) -> Column:
    """Return a copy that is an array or a tensor."""
    if hasattr(values, "shape"):
        return copied(values)
    items = list(cast(Sequence[object], values))
    if all(isinstance(each, int | float | np.number | np.bool_) for each in items):
        return np.array(items)
    return np.fromiter(copy.deepcopy(items), object, len(items))


def with_rewards(store: Array, axes: int, at: object, rewards: Array) -> Array:
    """Write rewards to a store with so many leading axes, and return it.

    Until an env has stepped, rewards are plain zeros, even if they have several objectives. So
    either side widens to the other.
    """
    rewards = as_numpy(rewards)
    if rewards.ndim - 1 != store.ndim - axes:
        store, rewards = alike(store, axes, rewards)
    store[cast(Array, at)] = rewards
    return store


def alike(store: Array, axes: int, rewards: Array) -> tuple[Array, Array]:
    """Return a store and a batch of rewards with the same objectives; see `with_rewards`."""
    if store.ndim - axes < rewards.ndim - 1:
        return np.zeros((*store.shape, *rewards.shape[1:])), rewards
    if store.ndim - axes > rewards.ndim - 1:
        return store, np.zeros((len(rewards), *store.shape[axes:]))
    return store, rewards


def join_rewards(parts: Sequence[Array], axis: int = 0) -> Array:
    """Join along the last axis before the objectives; see `with_rewards`."""
    shape = max((tuple(each.shape[axis + 1 :]) for each in parts), key=len)
    wide = [
        x if x.shape[axis + 1 :] == shape else np.zeros((*x.shape[: axis + 1], *shape))
        for x in parts
    ]
    return np.concatenate(wide, axis) if axis else join_leaves(wide)
