"""The fixed layout of an info whose values are all numbers or small numeric arrays."""

from __future__ import annotations

import hashlib
from typing import Any, Final, NamedTuple

import numpy as np

from shmvec._base.trees import Array
from shmvec._engine.core.arrays import InfoFormat
from shmvec._engine.wire.ring import INFO_ROW_BYTES

MAX_SCHEMAS: Final = 256  # in one group: an env that keeps inventing keys has its infos pickled

PICKLED_INFO: Final = 2  # in the place of an id, all of which are odd; 0 is an empty info

_NUMBERS = frozenset({bool, int, float, *(np.dtype(char).type for char in "?bBhHiIlLefd")})


class InfoSchema(NamedTuple):
    """Groups agree on `id` without talking, as it is a hash of the rest."""

    id: int
    keys: tuple[tuple[str, type], ...]  # each with its value's exact type
    dtype: np.dtype[np.void]  # of a row

    def format_in(self, info_rows: Array) -> InfoFormat:
        """Return the schema with a column of a ring's rows for each key."""
        records = info_rows[:, : self.dtype.itemsize].view(self.dtype)[:, 0]
        fields = [(key, kind, records[f"f{at}"]) for at, (key, kind) in enumerate(self.keys)]
        return InfoFormat(self.id, tuple(fields))


def schema_of(info: dict[Any, Any]) -> InfoSchema | None:
    """Return the schema of `info`, or None if it has to be pickled."""
    fields: list[tuple[str, str, tuple[int, ...]]] = []
    for at, (key, value) in enumerate(info.items()):
        # The last two are special in Gymnasium's batched layout.
        if type(key) is not str or key == "final_obs" or f"_{key}" in info:
            return None
        if type(value) in _NUMBERS:
            fields.append((f"f{at}", np.dtype(type(value)).str, ()))
        elif type(value) is np.ndarray and value.dtype.kind in "biuf" and value.size:
            if value.nbytes > INFO_ROW_BYTES:
                return None
            fields.append((f"f{at}", value.dtype.str, value.shape))
        else:
            return None
    keys, dtype = tuple((key, type(value)) for key, value in info.items()), np.dtype(fields)
    if dtype.itemsize > INFO_ROW_BYTES:
        return None
    digest = hashlib.blake2b(repr((keys, fields)).encode(), digest_size=8).digest()
    return InfoSchema(int.from_bytes(digest, "little") >> 1 | 1, keys, dtype)
