"""Read the infos that workers packed into the ring, a column at a time."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shmvec._base import infos as batching
from shmvec._base.infos import Infos
from shmvec._base.trees import Array, Ids
from shmvec._engine.core import Core
from shmvec._engine.wire.info_schema import MAX_SCHEMAS, InfoSchema
from shmvec._engine.wire.ring import Ring

_PYTHON_KINDS = (int, float, bool)


class _Plan:
    """How to read one schema: a column and then its mask for each key, as Gymnasium has them."""

    def __init__(self, schema: InfoSchema, ring: Ring, all_true: Array) -> None:
        fields = schema.format_in(ring.info_rows).fields
        self.id, self.kinds = np.int64(schema.id).tobytes(), dict(schema.keys)
        self.names = [name for key, _, _ in fields for name in (key, f"_{key}")]
        self.sources = tuple(source for _, _, column in fields for source in (column, all_true))
        self.with_ids = *self.sources, ring.info_schemas


class Block(NamedTuple):
    """The infos of the rows that share a schema."""

    mask: Array | None  # None if they are all the rows
    kinds: dict[str, type]  # each key's exact type
    columns: dict[str, Array]  # with masks, and zero in the other rows


class InfoColumns:
    def __init__(self, core: Core, ring: Ring) -> None:
        self._gather, self._ring = core.gather, ring
        self.plans: dict[int, _Plan] = {}
        self._usual: _Plan | None = None  # the last that all rows of a batch had
        self._all_true = np.ones(len(ring.info_schemas), np.bool_)
        self._announced: dict[int, dict[int, None]] = {}  # each worker's schemas, oldest first

    def learn(self, worker: int, schemas: list[InfoSchema]) -> None:
        """A worker uses about `MAX_SCHEMAS` at most, so far older ones were its predecessor's."""
        own = self._announced.setdefault(worker, {})
        for schema in schemas:
            own.pop(schema.id, None)
            own[schema.id] = None
            if schema.id not in self.plans:
                self.plans[schema.id] = _Plan(schema, self._ring, self._all_true)
        if len(own) > 3 * MAX_SCHEMAS:
            self._announced[worker] = dict.fromkeys(list(own)[-2 * MAX_SCHEMAS :])
            in_use = set(self._ring.info_schemas.tolist()).union(*self._announced.values())
            self.plans = {key: plan for key, plan in self.plans.items() if key in in_use}

    def read_usual(self, env_ids: Ids) -> Infos | None:
        """Return these rows' infos in Gymnasium's layout, if they are all like the last ones."""
        if (plan := self._usual) is not None:
            copies = self._gather(plan.with_ids, env_ids)
            if copies[-1].tobytes() == plan.id * len(copies[-1]) != b"":
                return dict(zip(plan.names, copies, strict=False))
        return None

    def read(self, index: Array) -> list[Block]:
        """Return copies of these rows, in the order of each schema's first row."""
        (schemas,) = self._gather((self._ring.info_schemas,), index)
        listed = schemas.tolist()
        blocks = []
        for schema in [each for each in dict.fromkeys(listed) if each & 1]:
            plan, mask = self.plans[schema], None
            copies = self._gather(plan.sources, index)
            if listed.count(schema) < len(listed):
                mask = schemas == schema
                (others,) = (~mask).nonzero()
                for copy in copies:
                    copy[others] = 0
            blocks.append(Block(mask, plan.kinds, dict(zip(plan.names, copies, strict=True))))
        is_usual = len(blocks) == 1 and mask is None and np.bool_ not in plan.kinds.values()
        self._usual = plan if is_usual else None
        return blocks


def batched(size: int, blocks: Sequence[Block], pickled: dict[int, Any]) -> Infos:
    """Return the infos in Gymnasium's layout. `pickled` has the rows that are in no block."""
    infos = batching.merge(size, sorted(pickled.items())) if pickled else {}
    for _, kinds, columns in blocks:
        for key in [key for key, kind in kinds.items() if kind is np.bool_]:
            mask, objects = columns["_" + key], np.empty(size, object)  # as Gymnasium holds them
            objects[mask] = np.fromiter(columns[key][mask], object)
            columns = columns | {key: objects}
        if infos.keys().isdisjoint(columns):
            infos |= columns
        elif all(_joins(infos, columns, key) for key in kinds):
            infos = batching.overlay(infos, columns)
        else:  # then the rows' order decides the types
            return batching.merge(size, enumerate(per_env(size, blocks, pickled)))
    return infos


def _joins(infos: Infos, columns: Infos, key: str) -> bool:
    if key not in infos or "_" + key not in infos:
        return key not in infos and "_" + key not in infos
    old, new = infos[key], columns[key]
    return type(old) is np.ndarray and (old.dtype, old.shape) == (new.dtype, new.shape)


def per_env(size: int, blocks: Sequence[Block], pickled: dict[int, Any]) -> list[Any]:
    """Return each row's info, with every value in its original type."""
    infos: list[Any] = [{} for _ in range(size)]
    for mask, kinds, columns in blocks:
        own = infos if mask is None else list(itertools.compress(infos, mask.tolist()))
        for key, kind in kinds.items():
            column = columns[key] if mask is None else columns[key][mask]
            values = column.tolist() if kind in _PYTHON_KINDS else _items(kind, column)
            for at, info in enumerate(own):
                info[key] = values[at]
    for row, info in pickled.items():
        infos[row] = info
    return infos


def _items(kind: type, column: Array) -> list[Any]:
    if kind is not np.ndarray:
        return list(column.flat)
    return [np.array(value) for value in column] if column.ndim == 1 else list(column)
