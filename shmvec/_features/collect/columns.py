"""Store batches of any kind by step and env: arrays, tensors or objects, and trees of them."""

from __future__ import annotations

import copy
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shmvec._base.errors import BadValueError
from shmvec._base.leaves import as_numpy
from shmvec._base.trees import Outline, is_tensor, nest


class Columns:
    """A store for each leaf of a tree, with `shape` before the shape of a row.

    It is made like the first batch. Its dtype widens if a later one would not fit.
    """

    def __init__(self, name: str, shape: tuple[int, ...], stores: Sequence[Any] = ()) -> None:
        self._name, self._shape = name, shape
        self.stores = list(stores)

    def put(self, at: Any, leaves: Sequence[Any]) -> None:
        stores = self.stores
        if not stores:
            stores += [None] * len(leaves)
        for index, leaf in enumerate(leaves):
            store = stores[index]
            is_like = type(leaf) is np.ndarray and type(store) is np.ndarray
            if not (is_like and leaf.dtype == store.dtype and not leaf.dtype.hasobject):
                stores[index], leaf = self._fitted(store, leaf)
            if leaf.shape[1:] != stores[index].shape[len(self._shape) :]:
                expected = tuple(stores[index].shape[len(self._shape) :])
                raise BadValueError(
                    f"a row of {self._name} has the shape {tuple(leaf.shape[1:])}, "
                    f"but earlier ones had {expected}"
                )
            stores[index][at] = leaf

    def get(self, at: Any) -> list[Any]:
        """Return a copy of these rows as a batch, which for objects is a tuple."""
        batches = []
        for store in self.stores:
            rows = store[at]
            if type(rows) is not np.ndarray:
                batches.append(rows.clone())
            elif rows.dtype.hasobject:
                batches.append(copy.deepcopy(tuple(rows)))
            else:
                batches.append(rows if rows.base is None else rows.copy())
        return batches

    def _fitted(self, store: Any, leaf: Any) -> tuple[Any, Any]:
        """Return a store and a batch of one kind and dtype."""
        if is_tensor(leaf if store is None else store):
            torch = sys.modules["torch"]
            leaf = torch.as_tensor(leaf).detach()
            store = leaf.new_zeros((*self._shape, *leaf.shape[1:])) if store is None else store
            store = store.to(torch.promote_types(store.dtype, leaf.dtype))
            return store, leaf.to(store)
        if isinstance(leaf, tuple | list) or (leaf := as_numpy(leaf)).dtype.kind in "OUS":
            leaf = np.fromiter(copy.deepcopy(list(leaf)), object, len(leaf))
        if store is None:
            return np.zeros((*self._shape, *leaf.shape[1:]), leaf.dtype), leaf
        return store.astype(np.result_type(store, leaf), copy=False), leaf


def side_by_side(parts: Sequence[Columns]) -> list[Any]:
    """Join some groups' stores along the axis of envs."""
    joined = []
    for stores in zip(*(each.stores for each in parts), strict=True):
        join = sys.modules["torch"].cat if is_tensor(stores[0]) else np.concatenate
        joined.append(stores[0] if len(stores) == 1 else join(stores, 1))
    return joined


def split(value: Any, containers: tuple[type, ...] = ()) -> tuple[Outline, list[Any]]:
    """Return the outline and the leaves of nested dicts and other `containers`."""
    if isinstance(value, Mapping):
        parts = {key: split(value[key], containers) for key in sorted(value, key=repr)}
        outline = {key: part[0] for key, part in parts.items()}
        return outline, [leaf for part in parts.values() for leaf in part[1]]
    if isinstance(value, containers):
        items = [split(each, containers) for each in value]  # type: ignore[attr-defined]
        return tuple(item[0] for item in items), [leaf for item in items for leaf in item[1]]
    return None, [value]


def joined(outline: Outline, leaves: Sequence[Any]) -> Any:
    return nest(outline, iter(leaves))
