"""Gymnasium's batched infos: an array and a `_key` mask for each key.

The arrays are the ones that `SyncVectorEnv` builds, where the first value fixes the dtype, unless
that would change a value. Then the dtype widens, to `object` if nothing narrower keeps them all.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from shmvec._engine.data.trees import Array
from shmvec._errors import BadValueError

# Rows that share a schema, and for each key the values' type and their column.
Block: TypeAlias = "tuple[Array, list[tuple[str, type, Array]]]"
_Item: TypeAlias = "tuple[int, Any]"
_Form: TypeAlias = "tuple[Any, tuple[int, ...]]"  # a column's dtype, and the shape of one value

_OBJECTS: _Form = (np.dtype(object), ())
_NESTED: _Form = ("nested", ())
_NUMERIC = (int, float, np.number, np.bool_, np.ndarray)
_scalar_forms: dict[type, _Form] = {kind: (np.dtype(kind), ()) for kind in (int, float, bool)}


def merge(size: int, infos: Iterable[_Item], blocks: Iterable[Block] = ()) -> dict[str, Any]:
    """Batch `infos`, which are (row, info) in row order, together with `blocks` of columns."""
    columns: dict[Any, list[tuple[Array, type, Array]]] = {}
    items: dict[Any, list[_Item]] = {}
    for rows, fields in blocks:
        for key, kind, column in fields:
            columns.setdefault(key, []).append((rows, kind, column))
    for row, info in infos:
        for key, value in info.items():
            items.setdefault(key, []).append((row, value))
    merged: dict[str, Any] = {}
    for key in columns | items:
        if f"_{key}" in columns or f"_{key}" in items:
            raise BadValueError(f"info[{f'_{key}'!r}] would be overwritten by the mask of {key!r}")
        mask = np.zeros(size, np.bool_)
        merged[key] = _merge_key(key, columns.get(key, []), items.get(key, []), mask)
        merged[f"_{key}"] = mask
    return merged


def column_values(kind: type, column: Array) -> list[Any]:
    """Return a column's values in their original type."""
    return column.tolist() if kind in (int, float, bool) else list(column)


def whole_column(kind: type, column: Array) -> Array:
    """Return a column as Gymnasium would hold it, which keeps `np.bool_` as objects."""
    return np.fromiter(column, object, len(column)) if kind is np.bool_ else column


def _merge_key(
    key: Any, columns: list[tuple[Array, type, Array]], items: list[_Item], mask: Array
) -> Any:
    forms = {_form(value) for _, value in items} if key != "final_obs" else {_OBJECTS}
    for rows, kind, column in columns:
        mask[rows] = True
        forms.add(_OBJECTS if kind is np.bool_ else (column.dtype, column.shape[1:]))
    for row, _ in items:
        mask[row] = True
    if len(forms) == 1:
        form = forms.pop()
        if form is _NESTED:
            return merge(len(mask), items)
        try:
            merged = _filled(form, len(mask), items)
        except OverflowError:
            pass
        else:
            for rows, kind, column in columns:
                merged[rows] = whole_column(kind, column)
            return merged
    for rows, kind, column in columns:
        items.extend(zip(rows.tolist(), column_values(kind, column), strict=True))
    return _lossless(len(mask), sorted(items, key=lambda item: item[0]))


def _form(value: Any) -> _Form:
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


def row_of(infos: Mapping[str, Any], row: int) -> dict[str, Any]:
    """Return one env's info from a batch."""
    info = {}
    for key, column in infos.items():
        mask = infos.get(f"_{key}")
        if mask is not None and mask[row]:
            value = row_of(column, row) if isinstance(column, dict) else column[row]
            info[key] = value.copy() if isinstance(value, np.ndarray) else value
    return info
