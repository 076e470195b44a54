"""`FinalsWatch`: finds a user's wrapper that changes observations, and not the final ones."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from shmvec._base.errors import BadValueError
from shmvec._base.leaves import as_numpy, copied, take_obs
from shmvec._base.rows import Rows
from shmvec._base.trees import Tree, digest_of, is_tensor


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
        self._finals = {x: (holder, copied(value)) for x, holder, value in _finals_of(rows)}

    def after(self, rows: Rows) -> None:
        """It has made these of them."""
        if not self._changes_obs:
            if rows.env_ids is not self._ids:
                order = np.argsort(self._ids)
                places = order[np.searchsorted(self._ids, rows.env_ids, sorter=order)]
                self._obs = take_obs(self._tree, self._obs, places)
            self._changes_obs = not _is_cast(self._obs, rows.obs)
        for env_id, holder, value in _finals_of(rows):
            given, kept = self._finals.get(env_id, (None, None))
            self.is_content |= holder is not given or not _is_cast(kept, value)

    def judge(self, rows: Rows) -> None:
        if self._changes_obs and not self.is_content and _finals_of(rows):
            raise BadValueError(
                f"{self._name}.process_batch changes observations, but not the final ones. For "
                "each row that batch.infos['_final_obs'] marks, assign the changed one to "
                "batch.infos['final_obs'][row]. Or use another autoreset mode."
            )


def _finals_of(rows: Rows) -> list[tuple[int, object, object]]:
    """Return each one's env, what a wrapper would replace, and its value."""
    if not rows.finals:
        return []
    column, marked = rows.finals["final_obs"], np.flatnonzero(as_numpy(rows.finals["_final_obs"]))
    is_stacked = getattr(column, "dtype", object) != np.dtype(object)  # as ale-py's are
    return [(rows.env_ids[x], column if is_stacked else column[x], column[x]) for x in marked]


def _is_cast(before: object, after: object) -> bool:
    """Return whether at most dtypes and devices differ. `Rows.last_obs` makes such a change."""
    old: Any = before
    new: Any = after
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
