"""The fixed layout of an info whose values are all numbers or small numeric arrays."""

from __future__ import annotations

import hashlib
import math
import struct
from typing import Any, Final, NamedTuple

import numpy as np

from shmvec._data.ring import INFO_ROW_BYTES

MAX_SCHEMAS: Final = 256  # in one group: an env that keeps inventing keys has its infos pickled

_FORMATS: dict[type, str] = {
    bool: "?",
    int: "q",
    float: "d",
    np.bool_: "?",
    np.int8: "b",
    np.int16: "h",
    np.int32: "i",
    np.int64: "q",
    np.uint8: "B",
    np.uint16: "H",
    np.uint32: "I",
    np.uint64: "Q",
    np.float16: "e",
    np.float32: "f",
    np.float64: "d",
}


class Field(NamedTuple):
    """One key of an info."""

    key: str
    kind: type  # the value's exact type
    dtype: str
    shape: tuple[int, ...]
    offset: int


class InfoSchema(NamedTuple):
    """Keys, types and places. Groups agree on `id` without talking, as it is a hash of the rest."""

    id: int
    format: str
    fields: tuple[Field, ...]


def schema_of(info: dict[Any, Any]) -> InfoSchema | None:
    """Return the schema of `info`, or None if it has to be pickled."""
    fields, layout = [], "="
    for key, value in info.items():
        # The last two are special in Gymnasium's batched layout.
        if type(key) is not str or key == "final_obs" or f"_{key}" in info:
            return None
        kind, offset = type(value), struct.calcsize(layout)
        if kind in _FORMATS:
            fields.append(Field(key, kind, np.dtype(kind).str, (), offset))
            layout += _FORMATS[kind]
        elif kind is np.ndarray and value.dtype.kind in "biuf" and math.prod(value.shape):
            fields.append(Field(key, kind, value.dtype.str, value.shape, offset))
            layout += f"{value.nbytes}s"
        else:
            return None
    if struct.calcsize(layout) > INFO_ROW_BYTES:
        return None
    digest = hashlib.blake2b(repr(fields).encode(), digest_size=8).digest()
    return InfoSchema(int.from_bytes(digest, "little") >> 1 | 1, layout, tuple(fields))
