"""Read the infos that workers packed into the ring, a column at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from shmvec._core import Core
from shmvec._data.info_schema import MAX_SCHEMAS, InfoSchema
from shmvec._data.ring import Ring
from shmvec._data.trees import Array

_PYTHON_KINDS = (int, float, bool)

Keys: TypeAlias = tuple[tuple[str, type], ...]
# The rows that share a schema: their mask, or None if they are all the rows; the keys, with their
# values' types; and a column for each key, which is zero in the other rows.
Block: TypeAlias = "tuple[Array | None, Keys, list[Array]]"


class InfoColumns:
    def __init__(self, core: Core, ring: Ring) -> None:
        self._gather, self._ring = core.gather, ring
        self.plans: dict[int, tuple[Keys, tuple[Array, ...]]] = {}  # keys and columns, by schema
        self._announced: dict[int, dict[int, None]] = {}  # each worker's schemas, oldest first

    def learn(self, worker: int, schemas: list[InfoSchema]) -> None:
        """A worker uses about `MAX_SCHEMAS` at most, so far older ones were its predecessor's."""
        own = self._announced.setdefault(worker, {})
        for schema in schemas:
            own.pop(schema.id, None)
            own[schema.id] = None
            if schema.id not in self.plans:
                fields = schema.format_in(self._ring.info_rows).fields
                self.plans[schema.id] = schema.keys, tuple(column for *_, column in fields)
        if len(own) > 3 * MAX_SCHEMAS:
            self._announced[worker] = dict.fromkeys(list(own)[-2 * MAX_SCHEMAS :])
            in_use = set(self._ring.info_schemas.tolist()).union(*self._announced.values())
            self.plans = {key: plan for key, plan in self.plans.items() if key in in_use}

    def read(self, index: Array) -> list[Block]:
        """Return copies of these rows, in the order of each schema's first row."""
        (schemas,) = self._gather((self._ring.info_schemas,), index)
        listed = schemas.tolist()
        if listed and listed[0] and listed.count(listed[0]) == len(listed):  # as they mostly do
            keys, columns = self.plans[listed[0]]
            return [(None, keys, self._gather(columns, index))]
        blocks: list[Block] = []
        for schema in filter(None, dict.fromkeys(listed)):
            (keys, columns), mask = self.plans[schema], schemas == schema
            copies, others = self._gather(columns, index), (~mask).nonzero()[0]
            for copy in copies:
                copy[others] = 0
            blocks.append((mask, keys, copies))
        return blocks


def per_env(size: int, blocks: Sequence[Block]) -> list[Any]:
    """Return each row's info, with every value in its original type."""
    infos: list[Any] = [{} for _ in range(size)]
    for mask, keys, columns in blocks:
        rows = np.arange(size) if mask is None else mask.nonzero()[0]
        values = [
            column[rows].tolist() if kind in _PYTHON_KINDS else _items(kind, column[rows])
            for (_, kind), column in zip(keys, columns, strict=True)
        ]
        names = [key for key, _ in keys]
        for row, own in zip(rows.tolist(), zip(*values, strict=True), strict=True):
            infos[row] = dict(zip(names, own, strict=True))
    return infos


def _items(kind: type, column: Array) -> list[Any]:
    if kind is np.ndarray and column.ndim == 1:
        return [np.array(value) for value in column]
    return list(column)
