"""Copy rows into and out of the ring. A value is written only if that changes nothing in it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from shmvec._base.trees import Array, Ids

_PYTHON_NUMBERS = {bool: np.dtype(bool), int: np.dtype(np.int64), float: np.dtype(np.float64)}


class InfoFormat(NamedTuple):
    """An info schema's id, and for each key in order its value's exact type and its column."""

    id: int
    fields: tuple[tuple[str, type, Array], ...]


def gather(sources: tuple[Array, ...], env_ids: Ids) -> list[Array]:
    """Return a copy of these rows of each array."""
    if env_ids is None:
        return [source.copy() for source in sources]
    return [source[env_ids] for source in sources]


def scatter(target: Array, batch: object, env_ids: Ids) -> bool:
    """Write a batch to these rows if it is an array of exactly their shape and dtype."""
    count = len(target if env_ids is None else env_ids)
    if type(batch) is not np.ndarray or batch.shape != (count, *target.shape[1:]):
        return False
    if batch.dtype != target.dtype:
        return False
    target[... if env_ids is None else env_ids] = batch
    return True


def line_up(claims: Array, env_ids: Array) -> int:
    """If these envs' claims leave no gap, sort the ids by them and return the first. Or else 0."""
    own = claims[env_ids]
    if not len(own) or own.min() <= 0 or own.max() - own.min() >= len(own):
        return 0
    env_ids[own - own.min()] = env_ids.copy()
    return int(own.min())


def _put(target: Array, row: int, value: object) -> bool:
    """Write one row if the value is exactly of its kind."""
    if type(value) is np.ndarray:
        if value.shape != target.shape[1:] or value.dtype != target.dtype:
            return False
    else:
        kind, dtype = type(value), target.dtype
        if target.ndim != 1 or not dtype.isnative:
            return False
        if kind is not dtype.type and not (
            kind in _PYTHON_NUMBERS and _PYTHON_NUMBERS[kind] == dtype
        ):
            return False
        if type(value) is int and not -(1 << 63) <= value < 1 << 63:
            return False
    target[row] = value
    return True


def put_info(formats: list[InfoFormat], row: int, info: object) -> int:
    """Write an info in the format that it has, and return that one's id: 0 if empty, -1 if none."""
    if type(info) is not dict:
        return -1
    if not info:
        return 0
    for schema_id, fields in formats:
        if len(fields) == len(info) and all(
            type(value) is kind and type(key) is str and key == name and _put(column, row, value)
            for (name, kind, column), (key, value) in zip(fields, info.items(), strict=True)
        ):
            return schema_id
    return -1
