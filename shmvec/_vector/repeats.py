"""The two halves of a masked reset, for a user's wrapper that must see no row twice.

Repeat rule: it gets only the new rows, and the others repeat what it last gave for them. Infos
with Gymnasium's mask, such as "_steps", are not repeated: they are as the reset beneath gave them.

A wrapper may put anything in its infos. A value counts as a column only if its length was the
batch's each time.
"""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple, cast

import numpy as np

from shmvec._base import leaves
from shmvec._base.infos import Infos
from shmvec._base.rows import Rows, join
from shmvec._base.store import Latest
from shmvec._base.trees import Array, Tree, outline_of

_BARE = Tree(None)


class _Part(NamedTuple):
    """In a value of a batch of `size` rows, those at `places` belong to `env_ids`."""

    value: Any
    size: int
    places: Array
    env_ids: Array

    def is_column(self) -> bool:
        is_listed = isinstance(self.value, list | tuple) or hasattr(self.value, "shape")
        return is_listed and leaves.row_count(self.value) == self.size

    def child(self, key: object) -> list[_Part]:
        has_it = isinstance(self.value, dict) and key in self.value
        return [self._replace(value=self.value[key])] if has_it else []


def chosen(rows: Rows, tree: Tree, at: Array) -> Rows:
    def select(part: _Part) -> object:
        if isinstance(part.value, dict):
            return {key: select(*part.child(key)) for key in part.value}
        if not part.is_column():
            return part.value
        taken = leaves.take_leaf(part.value, at)
        return list(taken) if isinstance(part.value, list) else taken

    some = dataclasses.replace(rows, infos={}).take(tree, at)
    some.infos = cast(Infos, select(_Part(rows.infos, len(rows.env_ids), at, at)))
    return some


def completed(fresh: Rows | None, beneath: Rows, old: Array, latest: Latest, tree: Tree) -> Rows:
    """Return a row for each env: the wrapper's `fresh` ones, if any, and repeats for the `old`."""
    size = len(beneath.env_ids)
    if tree.is_leaf:  # it may give dicts, and not have set its space
        tree = Tree.of(outline_of(fresh.obs if fresh else latest.obs(tree, size)))
    whole = dataclasses.replace(beneath, obs=latest.obs(tree, size), infos={}).take(tree, old)
    before = [_Part(*each) for each in latest.parts(old.tolist(), size)]
    if fresh is None:
        newest = before[0]._replace(value=_unmasked(before[0].value, beneath.infos))
        newest = newest._replace(places=old[:0], env_ids=old[:0])
    else:
        whole = join(tree, [dataclasses.replace(fresh, infos={}), whole])
        whole = whole.take(tree, np.argsort(whole.env_ids))
        newest = _Part(
            fresh.infos, len(fresh.env_ids), np.arange(len(fresh.env_ids)), fresh.env_ids
        )
    now = [_Part(beneath.infos, size, old, old)]
    whole.infos = cast(Infos, _widened(newest, before, now, size))
    return whole


def _unmasked(given: Infos, beneath: Infos) -> Infos:
    """Return the infos that a wrapper would give again, over those of the reset beneath."""
    if not isinstance(cast(object, given), dict):
        return given
    return {key: x for key, x in given.items() if not _is_masked(given, key)} | beneath


def _is_masked(infos: Infos, key: object) -> bool:
    return f"_{key}" in infos or (str(key).startswith("_") and str(key)[1:] in infos)


def _widened(newest: _Part, before: list[_Part], now: list[_Part], size: int) -> object:
    if isinstance(infos := newest.value, dict):

        def one(key: object) -> object:
            others = now if _is_masked(infos, key) else before
            found, beneath = ([x for part in y for x in part.child(key)] for y in (others, now))
            return _widened(newest.child(key)[0], found, beneath, size)

        return {key: one(key) for key in infos}
    if not all(part.is_column() for part in (newest, *before)):
        return newest.value
    is_listed = isinstance(newest.value, list | tuple)
    whole: Any = (
        (None,) * size if is_listed else leaves.spread(newest.value[:0], np.arange(0), size)
    )
    for part in *before, newest:
        values = leaves.take_leaf(part.value, part.places)
        whole = leaves.overwritten(_BARE, whole, part.env_ids, values)
    return list(whole) if isinstance(newest.value, list) else whole
