"""Gymnasium's batched infos: an array and a `_key` mask for each key.

The arrays are the ones that `SyncVectorEnv` builds, where the first value fixes the dtype, unless
that would change a value. Then the dtype widens, to `object` if nothing narrower keeps them all.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from shmvec._base.errors import BadValueError
from shmvec._base.trees import Array

Infos: TypeAlias = dict[str, Any]
_Item: TypeAlias = "tuple[int, Any]"
_Form: TypeAlias = "tuple[Any, tuple[int, ...]]"  # a column's dtype, and the shape of one value

_OBJECTS: _Form = (np.dtype(object), ())
_NESTED: _Form = ("nested", ())
_NUMERIC = (int, float, np.number, np.bool_, np.ndarray)
_scalar_forms: dict[type, _Form] = {kind: (np.dtype(kind), ()) for kind in (int, float, bool)}


class ClashError(BadValueError):
    rows: list[int]


def overlay(infos: Infos, others: Infos) -> Infos:
    """Return both. Where a row has a key in both, `others` wins. Each of its keys has a mask."""
    both = infos | others
    for key in [key for key in others if key in infos and f"_{key}" in others]:
        old, new, mask = infos[key], others[key], others[f"_{key}"]
        is_plain = type(old) is type(new) is np.ndarray and f"_{key}" in infos
        if is_plain and (old.dtype, old.shape) == (new.dtype, new.shape):
            both[key], both[f"_{key}"] = old.copy(), infos[f"_{key}"] | mask
            both[key][mask] = new[mask]
        else:
            one, two = (
                {x: each[x] for x in (key, f"_{key}") if x in each} for each in (infos, others)
            )
            rows = range(len(mask))
            both |= merge(len(mask), ((row, row_of(one, row) | row_of(two, row)) for row in rows))
    return both


def take(infos: Infos, rows: Array) -> Infos:
    taken: Infos = {
        key: take(column, rows) if isinstance(column, dict) else column[rows]
        for key, column in infos.items()
    }
    for key in [key for key in infos if f"_{key}" in infos and not taken[f"_{key}"].any()]:
        del taken[key], taken[f"_{key}"]
    return taken


def merge(size: int, infos: Iterable[_Item]) -> Infos:
    """Batch `infos`, which are (row, info) in row order."""
    by_key: dict[Any, list[_Item]] = {}
    for row, info in infos:
        for key, value in info.items():
            by_key.setdefault(key, []).append((row, value))
    merged: Infos = {}
    for key, items in by_key.items():
        mask_key = f"_{key}"
        if mask_key in by_key:
            error = ClashError(f"info[{mask_key!r}] would be overwritten by the mask of {key!r}")
            error.rows = [row for row, _ in by_key[mask_key]]
            raise error
        merged[key] = _filled(_OBJECTS, size, items) if key == "final_obs" else _column(size, items)
        merged[mask_key] = mask = np.zeros(size, np.bool_)
        for row, _ in items:
            mask[row] = True
    return merged


def _column(size: int, items: list[_Item]) -> Array | Infos:
    forms = {_form(value) for _, value in items}
    if len(forms) == 1:
        form = forms.pop()
        with contextlib.suppress(OverflowError):  # an int beyond 64 bits
            return merge(size, items) if form is _NESTED else _filled(form, size, items)
    return _lossless(size, items)


def _form(value: object) -> _Form:
    form = _scalar_forms.get(type(value))
    if form is not None:
        return form
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape
    if isinstance(value, np.timedelta64):  # a number whose type does not tell its unit
        return value.dtype, ()
    if isinstance(value, np.number):
        return _scalar_forms.setdefault(type(value), (value.dtype, ()))
    return _NESTED if isinstance(value, dict) else _OBJECTS


def _filled(form: _Form, size: int, items: list[_Item]) -> Array:
    merged = np.empty(size, object) if form is _OBJECTS else np.zeros((size, *form[1]), form[0])
    for row, value in items:
        merged[row] = value
    return merged


def _lossless(size: int, items: list[_Item]) -> Array:
    """Batch values of differing types in the first form that keeps every one of them."""
    first = _form(items[0][1])
    values = [value for _, value in items]
    if first is _OBJECTS or not all(isinstance(value, _NUMERIC) for value in values):
        return _filled(_OBJECTS, size, items)
    arrays = [np.asarray(value) for value in values]
    if all(array.shape == first[1] and array.dtype.kind in "biufc" for array in arrays):
        for dtype in (first[0], np.result_type(*{array.dtype for array in arrays})):
            if all(_survives(array, dtype) for array in arrays if array.dtype != dtype):
                cast = [(row, array) for (row, _), array in zip(items, arrays, strict=True)]
                return _filled((dtype, first[1]), size, cast)
    return _filled(_OBJECTS, size, items)


def _survives(array: Array, dtype: np.dtype[Any]) -> bool:
    if array.dtype.kind == "c" and dtype.kind != "c":
        return False
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
    # Python compares ints with floats exactly; numpy would round both to float64 first.
    pairs = zip(array.ravel().tolist(), cast.ravel().tolist(), strict=True)
    return all(old == new or (old != old and new != new) for old, new in pairs)


def concatenate(parts: Sequence[Mapping[str, Any] | None], sizes: Sequence[int]) -> Infos:
    """Join batched infos of these sizes. A key that a part lacks is zero there, and masked out.

    None stands for a part that is masked out already, one level up.
    """
    joined: Infos = {}
    given = [part for part in parts if part is not None]
    for key in dict.fromkeys(key for part in given for key in part):
        columns = [(part or {}).get(key) for part in parts]
        present = [key in (part or ()) for part in parts]
        if all(isinstance(each, dict) for each in itertools.compress(columns, present)):
            joined[key] = concatenate(columns, sizes)
        else:
            joined[key] = _joined_columns(columns, present, sizes)
        unmasked = not any(
            f"_{key}" in part or str(key).removeprefix("_") in part.keys() - {key} for part in given
        )
        if unmasked and sum(present) < len(given):
            joined[f"_{key}"] = np.repeat(present, sizes)
    return joined


def _joined_columns(columns: list[Any], present: list[bool], sizes: Sequence[int]) -> Array:
    starts = [0, *itertools.accumulate(sizes)]
    given = {at: _as_column(column, sizes[at]) for at, column in enumerate(columns) if present[at]}
    forms = {(column.dtype, column.shape[1:]) for column in given.values()}
    if len(forms) > 1:  # rare, so row by row, by the rule that keeps every value
        items = [(starts[at] + row, x) for at in given for row, x in enumerate(given[at])]
        return _lossless(starts[-1], items)
    dtype, shape = forms.pop()
    joined = (np.empty if dtype.hasobject else np.zeros)((starts[-1], *shape), dtype)
    for at, column in given.items():
        joined[starts[at] : starts[at + 1]] = column
    return joined


def _as_column(value: object, size: int) -> Array:
    """What does not have a row for each env is the whole part's, and so each row's."""
    if isinstance(value, np.ndarray) and value.shape[:1] == (size,):
        return value
    if isinstance(value, dict):
        value = [row_of(value, row) for row in range(size)]
    rows = value if isinstance(value, list | tuple) and len(value) == size else [value] * size
    column = _column(size, list(enumerate(rows)))
    return column if isinstance(column, np.ndarray) else _filled(_OBJECTS, size, [*enumerate(rows)])


def row_of(infos: Mapping[str, Any], row: int) -> Infos:
    """Return one env's info from a batch."""
    info, masks = {}, {f"_{key}" for key in infos}
    for key, column in infos.items():
        mask = infos.get(f"_{key}")
        if (key not in masks) if mask is None else mask[row]:
            value = row_of(column, row) if isinstance(column, dict) else column[row]
            info[key] = value.copy() if isinstance(value, np.ndarray) else value
    return info
