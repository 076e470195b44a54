"""`FinalsWatch`: finds a user's wrapper that changes observations, and not the final ones."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from shmvec._base.errors import BadValueError
from shmvec._base.leaves import as_numpy, copied, take_obs
from shmvec._base.rows import Rows, same_ids
from shmvec._base.trees import Tree, digest_of, is_tensor

_OBJECTS = np.dtype(object)


class FinalsWatch:
    """Final rule: a wrapper that has changed an observation, and has never replaced or changed a
    final one, is refused when it passes one on.

    We cannot change those for it, as a second call would repeat whatever else it does. `tree` is
    that of the observations beneath.
    """

    def __init__(self, name: str, tree: Tree) -> None:
        self._name, self._tree = name, tree
        self._changes_obs = self.is_content = False

    def before(self, rows: Rows) -> None:
        """The user's code is about to get these rows, and may change them in place."""
        self._ids, self._obs = rows.env_ids, None if self._changes_obs else copied(rows.obs)
        self._column = rows.finals and rows.finals["final_obs"]
        self._finals = {x: (_parts(y), copied(y)) for x, y in _finals_of(rows)}

    def after(self, rows: Rows) -> None:
        """It has made these of them."""
        is_in_order = same_ids(rows.env_ids, self._ids)
        if not self._changes_obs:
            if not is_in_order:
                order = np.argsort(self._ids)
                places = order[np.searchsorted(self._ids, rows.env_ids, sorter=order)]
                self._obs = take_obs(self._tree, self._obs, places)
            self._changes_obs = not _is_cast(self._obs, rows.obs)
        if rows.finals and is_in_order and rows.finals["final_obs"] is not self._column:
            self.is_content = True
        for env_id, value in _finals_of(rows):
            parts, kept = self._finals.get(env_id, ([], None))
            has_objects = getattr(self._column, "dtype", None) == _OBJECTS  # not ale-py's
            is_new = has_objects and list(map(id, _parts(value))) != list(map(id, parts))
            self.is_content |= is_new or not _is_cast(kept, value)

    def judge(self, rows: Rows) -> None:
        if self._changes_obs and not self.is_content and _finals_of(rows):
            raise BadValueError(
                f"{self._name}.process_batch changes observations, but not the final ones. Give "
                "the batch a new infos['final_obs'], with the changed one at each row that "
                "infos['_final_obs'] marks. Or use another autoreset mode."
            )


def _finals_of(rows: Rows) -> list[tuple[int, object]]:
    """With each one's env. A column that is no array is already of a wrapper's own making."""
    if not rows.finals or not isinstance(column := rows.finals["final_obs"], np.ndarray):
        return []
    at = as_numpy(rows.finals["_final_obs"]).nonzero()[0].tolist()
    return [(rows.env_ids[x], column[x]) for x in at]


def _parts(value: object) -> list[object]:
    """Return all that a wrapper could replace."""
    if type(value) is np.ndarray or not isinstance(value, Mapping):
        return [value]
    return [value, *(part for each in value.values() for part in _parts(each))]


def _is_cast(before: object, after: object) -> bool:
    """Return whether at most dtypes and devices differ. `Rows.last_obs` makes such a change."""
    old: Any = before
    new: Any = after
    if type(old) is type(new) is np.ndarray and old.dtype == new.dtype and not old.dtype.hasobject:
        return bool(old.shape == new.shape and old.tobytes() == new.tobytes())
    if isinstance(old, Mapping):
        is_alike = isinstance(new, Mapping) and old.keys() == new.keys()
        return is_alike and all(_is_cast(old[key], new[key]) for key in old)
    if isinstance(old, tuple | list):
        is_alike = isinstance(new, tuple | list) and len(old) == len(new)
        return is_alike and all(map(_is_cast, old, new))
    if not (_is_numbers(old) and _is_numbers(new)):
        return digest_of(old) == digest_of(new)
    if old.shape != new.shape:
        return False
    if is_tensor(old) or is_tensor(new):
        new = sys.modules["torch"].as_tensor(new)
        old = sys.modules["torch"].as_tensor(old).to(new)
        return bool(((old == new) | (old.isnan() & new.isnan())).all())
    with np.errstate(all="ignore"):
        return np.asarray(old, new.dtype).tobytes() == np.asarray(new).tobytes()


def _is_numbers(value: object) -> bool:
    return getattr(getattr(value, "dtype", None), "kind", "O") not in "OUS" or is_tensor(value)
