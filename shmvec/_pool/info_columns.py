"""Read the infos that workers packed into the ring, a column at a time."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from shmvec._data.info_schema import InfoSchema
from shmvec._data.ring import Ring
from shmvec._data.trees import Array

_PYTHON_KINDS = (int, float, bool)
_copy = np.ndarray.copy


class _Plan:
    """How to read one schema."""

    def __init__(self, schema: InfoSchema, ring: Ring, everyone: Array) -> None:
        self.keys = [(field.key, f"_{field.key}", field.kind) for field in schema.fields]
        self.dtype = np.dtype(
            [(f"f{at}", field.dtype, field.shape) for at, field in enumerate(schema.fields)]
        )
        self.names = self.dtype.names or ()
        self.rows = ring.info_rows[:, : self.dtype.itemsize]
        records = self.rows.view(self.dtype)[:, 0]
        # Where every row has this schema, the batched infos are copies of these.
        self.batched_keys = [name for key, mask_key, _ in self.keys for name in (key, mask_key)]
        self.sources = [array for name in self.names for array in (records[name], everyone)]


class Block(NamedTuple):
    """The rows that share a schema. Each column has a place for every row; the others are zero."""

    mask: Array
    keys: list[tuple[str, str, type]]  # the key, its mask's key, and the values' type
    columns: list[Array]


class InfoColumns:
    def __init__(self, ring: Ring) -> None:
        self._ring = ring
        self._plans: dict[int, _Plan] = {}
        self._uniform: dict[bytes, _Plan] = {}  # by the schema ids of a batch that has only it
        self._everyone = np.ones(ring.layout.num_envs, np.bool_)
        self.in_use = False

    def learn(self, schema: InfoSchema) -> None:
        plan = self._plans[schema.id] = _Plan(schema, self._ring, self._everyone)
        if all(field.kind is not np.bool_ for field in schema.fields):
            self._uniform[np.full_like(self._ring.info_schemas, schema.id).tobytes()] = plan
        self.in_use = True

    def read_uniform(self) -> dict[str, Any] | None:
        """Return the batched infos of all envs if they have one schema, as they mostly do."""
        plan = self._uniform.get(self._ring.info_schemas.tobytes())
        if plan is None:
            return None
        return dict(zip(plan.batched_keys, map(_copy, plan.sources)))  # noqa: B905

    def read(self, index: Array | None) -> list[Block]:
        """Return copies of the given rows, or of all, in the order of each schema's first row."""
        schemas = self._ring.info_schemas if index is None else self._ring.info_schemas[index]
        blocks = []
        for schema in dict.fromkeys(schemas.tolist()):
            if schema:
                plan, mask = self._plans[schema], schemas == schema
                rows = plan.rows if index is None else plan.rows[index]
                records = (rows * mask[:, None]).view(plan.dtype)[:, 0]
                blocks.append(Block(mask, plan.keys, [records[name].copy() for name in plan.names]))
        return blocks


def add_batched(batched: dict[str, Any], blocks: list[Block]) -> bool:
    """Add blocks to infos in Gymnasium's layout. Return False if a key's types disagree."""
    for mask, keys, columns in blocks:
        for (key, mask_key, kind), values in zip(keys, columns, strict=True):
            column = values
            if kind is np.bool_:  # which Gymnasium holds as objects
                column = np.empty(len(mask), object)
                column[mask] = np.fromiter(values[mask], object)
            if key not in batched and mask_key not in batched:
                batched[key], batched[mask_key] = column, mask.copy()
                continue
            known = batched.get(key)
            alike = type(known) is np.ndarray and known.dtype == column.dtype
            if not (alike and mask_key in batched and batched[key].shape == column.shape):
                return False
            batched[key] = merged = batched[key].copy()
            merged[mask] = column[mask]
            batched[mask_key] |= mask
    return True


def per_env(size: int, blocks: list[Block]) -> list[Any]:
    """Return each row's info, with every value in its original type."""
    infos: list[Any] = [{} for _ in range(size)]
    for mask, keys, columns in blocks:
        rows = mask.nonzero()[0]
        values = [
            column[rows].tolist() if kind in _PYTHON_KINDS else _items(kind, column[rows])
            for (_, _, kind), column in zip(keys, columns, strict=True)
        ]
        names = [key for key, _, _ in keys]
        for row, own in zip(rows.tolist(), zip(*values, strict=True), strict=True):
            infos[row] = dict(zip(names, own, strict=True))
    return infos


def _items(kind: type, column: Array) -> list[Any]:
    if kind is np.ndarray and column.ndim == 1:
        return [np.array(value) for value in column]
    return list(column)
