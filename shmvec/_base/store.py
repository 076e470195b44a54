"""Where rows are kept: in columns by step and env, or as each env's latest."""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Iterator, Sequence
from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np

from shmvec._base import infos as batching
from shmvec._base.errors import BadValueError
from shmvec._base.infos import Infos
from shmvec._base.leaves import as_numpy, copied, join_obs, row_count, take_obs
from shmvec._base.trees import Array, Tree, is_tensor, outline_of


def index_of(env_ids: Array, size: int) -> Array | EllipsisType:
    """For arrays with a row for each env. All envs in order give a view, which is far quicker."""
    return ... if len(env_ids) == size and env_ids.tobytes() == _in_order(size) else env_ids


@functools.lru_cache(maxsize=16)
def _in_order(size: int) -> bytes:
    return np.arange(size).tobytes()


class Columns:
    """A store for each leaf of a tree, with `shape` before the shape of a row.

    It is made like the first batch. Its dtype widens if a later one would not fit.
    """

    def __init__(self, name: str, shape: tuple[int, ...], stores: Sequence[Any] = ()) -> None:
        self._name, self._shape = name, shape
        self.stores = list(stores)

    def put(self, at: object, leaves: Sequence[Any]) -> None:
        stores = self.stores or [None] * len(leaves)
        for index, leaf in enumerate(leaves):
            store = stores[index]
            is_like = type(leaf) is np.ndarray and type(store) is np.ndarray
            if not (is_like and leaf.dtype == store.dtype and not leaf.dtype.hasobject):
                store, leaf = self._fit(store, leaf)
                stores[index] = store
            if leaf.shape[1:] != store.shape[len(self._shape) :]:
                expected = tuple(store.shape[len(self._shape) :])
                raise BadValueError(
                    f"a row of {self._name} has the shape {tuple(leaf.shape[1:])}, "
                    f"but earlier ones had {expected}"
                )
            store[at] = leaf
        self.stores = stores  # last, so that an interrupt leaves none half made

    def get(self, at: object) -> list[Any]:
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

    def _fit(self, old: object, new: object) -> tuple[Any, Any]:
        """Return a store and a leaf that are of one kind and dtype."""
        store: Any = old
        leaf: Any = new
        if is_tensor(leaf) or is_tensor(store):
            torch = sys.modules["torch"]
            leaf = torch.as_tensor(leaf).detach()
            if store is None:
                store = leaf.new_zeros((*self._shape, *leaf.shape[1:]))
            elif not is_tensor(store):
                store = torch.as_tensor(store, device=leaf.device)
            store = store.to(torch.promote_types(store.dtype, leaf.dtype))
            return store, leaf.to(store)
        if isinstance(leaf, tuple | list):
            leaf = np.fromiter(leaf, object, len(leaf))
        elif (leaf := as_numpy(leaf)).dtype.kind in "US":
            leaf = leaf.astype(object)
        array: Array = copy.deepcopy(leaf) if leaf.dtype.hasobject else leaf
        if store is None:
            store = np.zeros((*self._shape, *array.shape[1:]), array.dtype)
        return store.astype(np.result_type(store, array), copy=False), array


class _Given(NamedTuple):
    env_ids: Array | None
    obs: object
    infos: Infos  # always whole, as only its length may tell a column from another value
    obs_ids: Array | None = None  # those of `env_ids` whose observations are left


class Latest:
    """Each env's latest observation and info. It holds copies of batches, until asked."""

    def __init__(self) -> None:
        self._of_all: _Given | None = None
        self._of_each: dict[int, _Given] = {}  # newer than `_of_all`
        self._new_rows = 0  # since `_compact`

    def note(self, env_ids: Array | None, obs: object, infos: Infos) -> None:
        """No ids means all envs, in order."""
        obs, infos = obs if obs is None else copied(obs), infos and _arrays_copied(infos)
        if env_ids is None:
            self._of_all, self._of_each = _Given(None, obs, infos or {}), {}
        else:
            given = _Given(ids := env_ids.copy(), obs, infos or {}, ids)
            self._of_each.update(dict.fromkeys(env_ids.tolist(), given))
            self._new_rows += 0 if obs is None else len(env_ids)
            if self._new_rows > 8 * len(self._of_each):
                self._compact()

    def update(self, newer: Latest) -> None:
        self._of_each |= newer.by_env()

    def by_env(self) -> dict[int, _Given]:
        return self._of_each

    def has_all(self, size: int) -> bool:
        return self._of_all is not None or len(self._of_each) == size

    def obs(self, tree: Tree, size: int) -> object:
        if self._of_all is not None and not self._of_each:
            return self._of_all.obs
        found = self._find(range(size), in_obs=True)
        return join_obs(tree, [take_obs(tree, given.obs, np.array([at])) for given, at in found])

    def each_info(self, env_ids: Sequence[int]) -> list[Infos]:
        return [batching.row_of(given.infos, at) for given, at in self._find(env_ids)]

    def infos(self, env_ids: Array | None, size: int) -> Infos:
        if env_ids is None and self._of_all is not None and not self._of_each:
            return self._of_all.infos
        each = self.each_info(range(size) if env_ids is None else env_ids.tolist())
        return batching.merge(len(each), enumerate(each))

    def parts(self, env_ids: Sequence[int], size: int) -> list[tuple[Infos, int, Array, Array]]:
        """For each batch that has some of them: its infos and size, their places and ids."""
        found: dict[int, tuple[_Given, list[tuple[int, int]]]] = {}
        for env_id, (given, at) in zip(env_ids, self._find(env_ids), strict=True):
            found.setdefault(id(given), (given, []))[1].append((at, env_id))
        pairs = ((given, np.array(rows)) for given, rows in found.values())
        return [
            (x.infos, size if x.env_ids is None else len(x.env_ids), rows[:, 0], rows[:, 1])
            for x, rows in pairs
        ]

    def _find(self, env_ids: Sequence[int], in_obs: bool = False) -> Iterator[tuple[_Given, int]]:
        places: dict[int, dict[int, int]] = {}  # for each batch, each env's row
        for env_id in env_ids:
            given = self._of_each.get(env_id, self._of_all)
            assert given is not None
            ids = given.obs_ids if in_obs else given.env_ids
            if ids is not None and id(given) not in places:
                places[id(given)] = {x: at for at, x in enumerate(ids.tolist())}
            yield given, env_id if ids is None else places[id(given)][env_id]

    def _compact(self) -> None:
        """Drop outdated observations, or each idle env could keep a whole batch alive.

        A tuple may hold rows or leaves, so a batch that has one stays whole.
        """
        sharers: dict[int, list[int]] = {}
        for env_id, given in self._of_each.items():
            sharers.setdefault(id(given), []).append(env_id)
        for env_ids in sharers.values():
            given = self._of_each[env_ids[0]]
            if given.obs_ids is None or 2 * len(env_ids) > (size := len(given.obs_ids)):
                continue
            found = (tree := Tree.of(outline_of(given.obs))).flatten(given.obs, "observation")
            if all(hasattr(leaf, "shape") and row_count(leaf) == size for leaf in found):
                at = np.array([at for _, at in self._find(env_ids, in_obs=True)])
                fewer = given._replace(obs=take_obs(tree, given.obs, at), obs_ids=given.obs_ids[at])
                self._of_each.update(dict.fromkeys(env_ids, fewer))
        self._new_rows = 0


def _arrays_copied(infos: Infos) -> Infos:
    """An env's own objects stay as they are, as they may be large or refuse a copy."""
    if not isinstance(infos, dict):  # such as a list, from DictInfoToList
        return infos
    own: Infos = {
        key: x.copy() if type(x) is np.ndarray else _arrays_copied(x) for key, x in infos.items()
    }
    if type(finals := own.get("final_obs")) is np.ndarray and finals.dtype.hasobject:
        for at in np.asarray(own.get("_final_obs", ())).nonzero()[0].tolist():
            finals[at] = copied(finals[at])
    return own
