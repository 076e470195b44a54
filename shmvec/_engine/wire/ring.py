"""The ring: typed arrays over one block of memory, with a row for each env.

Ownership rule: from the request that names an env until the reply that names it, that env's rows
belong to its worker. At all other times they belong to the pool. Nothing else guards them.

Keeping rule: where the layout `keeps`, an observation is also written to the one of its env's two
`kept` rows that does not hold the latest to arrive. So that one outlives a worker that dies while
it writes, and a caller that changes a batch that it was lent.
"""

from __future__ import annotations

import dataclasses
import math
import mmap
from collections.abc import Sequence
from typing import Any, Final, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from shmvec._base.objects import pickling
from shmvec._base.objects.array_file import LEAD_BYTES
from shmvec._base.trees import Array, Leaf, Tree
from shmvec._engine.core.words import RESETS, STEPS

Buffer: TypeAlias = mmap.mmap | memoryview
_Rows = TypeVar("_Rows", int, Array)

HOME_SLOT: Final = 0  # never lent, so always free to write
INFO_ROW_BYTES: Final = 1024
ACTION_ITEM_BYTES: Final = 8  # room for any usual dtype, as actions are never cast
LEND_BYTES: Final = 64 * 1024  # a smaller batch is copied in about a microsecond
_CACHE_LINE = 64
LONGEST: Final = slice(STEPS + 2, RESETS + 3, RESETS)  # in an env's meter

# Rewards of these types are stored as float64, with their index here in `reward_types`.
REWARD_TYPES: Final = (float, int, np.float64, np.float32, np.int64, np.int32, np.float16, bool)


@dataclasses.dataclass(frozen=True)
class Layout:
    """All that a group needs to know to find its rows and fill them."""

    num_envs: int
    observations: Tree
    actions: Tree
    slots: int
    autoreset: str  # the value of a Gymnasium AutoresetMode
    shared: bool  # if not, each end has a ring of its own and replies carry copies of the rows
    checked: bool  # if not, values that do not fit their space pass by the side channel
    restarts: bool  # whether an env that crashes is rebuilt
    rebuild_every: int | None
    queues: bool  # whether first-k writes its observations to rows that it claims
    trusts_classes: bool  # whether an env's classes may say that it is self-contained

    @property
    def keeps(self) -> bool:
        """Whether an env's latest row must outlive its worker."""
        return self.restarts or self.rebuild_every is not None


class Ring:
    """The arrays of a `Layout`. Without a buffer they are private to this process."""

    def __init__(self, layout: Layout, buffer: Buffer | None = None) -> None:
        self.layout = layout
        offsets, size = _plan(layout)
        self._memory = memoryview(np.zeros(size, np.uint8).data if buffer is None else buffer)
        self._offsets = offsets
        self.rewards = self.view("rewards")
        self.reward_types = self.view("reward_types")
        self.terminated = self.view("terminated")
        self.truncated = self.view("truncated")
        self.first = self.view("first")
        self.has_final = self.view("has_final")  # whether `finals` has the row's same-step ending
        self.finals = self.view("finals") if "finals" in offsets else None
        self.meters = self.view("meters")
        # With `finals`, these two go on with a second row for each env, for its final info.
        self.info_schemas = self.view("info_schemas")
        self.info_rows = self.view("info_rows")
        self.claims = self.view("claims")  # 0 for none
        self.arrivals = self.view("arrivals")  # by the pool, in restart mode: each env's rows
        # By leaf; None stands for one with no fixed shape. `frames` has the slots end to end.
        size = layout.num_envs
        self.frames = self._leaves("frames")
        self.kept = self._leaves("kept") if layout.keeps else []
        self.observations = [
            self._leaves("frames", range(slot * size, (slot + 1) * size))
            for slot in range(layout.slots)
        ]

    def view(self, name: object, rows: range | None = None) -> Array:
        """Return a new array over one field. Every view of it keeps its `base` alive."""
        offset, shape, dtype = self._offsets[name]
        if rows is not None:
            offset, shape = offset + rows.start * _bytes(shape[1:], dtype), (len(rows), *shape[1:])
        block = np.frombuffer(self._memory[offset : offset + _bytes(shape, dtype)], np.uint8)
        return np.ndarray(shape, dtype, block)

    def kept_row(self, row: _Rows, ahead: int = 0) -> _Rows:
        """Return where `kept` has an env's latest observation, or one `ahead` its next."""
        return 2 * row + (self.arrivals[row] + ahead) % 2  # type: ignore[no-any-return]

    def action_view(self, index: int, dtype: np.dtype[Any]) -> Array:
        """Return one action leaf as `dtype`. A row's place does not depend on the dtype."""
        shape = self.layout.actions.leaves[index].shape
        rows = self.view(("actions", index))[:, : _bytes(shape, dtype)].view(dtype)
        return rows.reshape(len(rows), *shape)

    def open_ending(self, obs: bytes, plain: bool, info: bytes | None) -> tuple[Any, Any]:
        """Return the final observation and info of a same-step ending that came as an extra."""
        leaf = self.layout.observations.leaves[0] if plain else None
        return (
            pickling.loads(obs) if leaf is None else np.ndarray(leaf.shape, leaf.dtype, obs).copy(),
            {} if info is None else pickling.loads(info),
        )

    def copy_out(self, slot: int, rows: list[int], info_bytes: int) -> list[bytes]:
        """Return copies of some rows, for `copy_in` on another ring."""
        copies = [
            array[rows].tobytes() for array in (*self._results(slot, info_bytes), self.meters)
        ]
        self.meters[rows] = 0  # the other ring adds them up
        return copies

    def copy_in(self, slot: int, rows: Sequence[int], copies: list[bytes]) -> None:
        """Write the rows that `copy_out` returned."""
        index = np.array(rows)
        arrays = self._results(slot, len(copies[0]) // len(rows))
        for array, data in zip(arrays, copies[:-1], strict=True):
            array[index] = np.ndarray((len(rows), *array.shape[1:]), array.dtype, data)
        for kept, array in zip(self.kept, self.observations[slot], strict=False):
            if kept is not None:
                kept[self.kept_row(index, 1)] = array[index]
        self.add_meters(index, np.frombuffer(copies[-1]).reshape(len(rows), -1))

    def add_meters(self, index: Array, new: Array) -> None:
        old = self.meters[index]
        total = old + new
        total[:, LONGEST] = np.maximum(old, new)[:, LONGEST]
        self.meters[index] = total

    def _leaves(self, name: str, rows: range | None = None) -> list[Any]:
        return [
            None if leaf.dtype is None else self.view((name, index), rows)
            for index, leaf in enumerate(self.layout.observations.leaves)
        ]

    def _results(self, slot: int, info_bytes: int) -> list[Array]:
        return [
            self.info_rows[:, :info_bytes],
            self.info_schemas,
            self.rewards,
            self.reward_types,
            self.terminated,
            self.truncated,
            self.first,
            *(array for array in self.observations[slot] if array is not None),
        ]


def ring_bytes(layout: Layout) -> int:
    """Return the size of the buffer that a ring needs."""
    return _plan(layout)[1]


def batch_bytes(leaf: Leaf, num_envs: int) -> int:
    """Return the size of one leaf's batch."""
    return 0 if leaf.dtype is None else num_envs * _bytes(leaf.shape, leaf.dtype)


def _bytes(shape: tuple[int, ...], dtype: DTypeLike) -> int:
    return math.prod(shape) * int(np.dtype(dtype).itemsize)


def _plan(layout: Layout) -> tuple[dict[Any, tuple[int, tuple[int, ...], Any]], int]:
    fields: dict[Any, tuple[tuple[int, ...], Any]] = {
        "rewards": ((), np.float64),
        "reward_types": ((), np.uint8),
        "terminated": ((), np.bool_),
        "truncated": ((), np.bool_),
        "first": ((), np.bool_),
        "has_final": ((), np.bool_),
        "meters": ((_CACHE_LINE // 8,), np.float64),
        "claims": ((), np.int64),
        "arrivals": ((), np.int64),
        "info_schemas": ((), np.int64),
        "info_rows": ((INFO_ROW_BYTES,), np.uint8),
    }
    for index, leaf in enumerate(layout.actions.leaves):
        if leaf.dtype is not None:
            fields["actions", index] = ((math.prod(leaf.shape) * ACTION_ITEM_BYTES,), np.uint8)
    rows = dict.fromkeys(fields, layout.num_envs)
    for name, count in {"frames": layout.slots, "kept": 2 * layout.keeps}.items():
        for index, leaf in enumerate(layout.observations.leaves):
            if leaf.dtype is not None:
                # Unpickling copies a dtype; numpy compares its own instance fastest.
                fields[name, index] = (leaf.shape, np.dtype(leaf.dtype.str))
                rows[name, index] = count * layout.num_envs
    # An ending that must outlive its worker is sent ahead as an `Ended`.
    is_one_array = layout.observations.is_leaf and layout.observations.is_fixed
    if layout.autoreset == "SameStep" and is_one_array and layout.shared and not layout.keeps:
        fields["finals"], rows["finals"] = fields["frames", 0], layout.num_envs
        rows["info_schemas"] = rows["info_rows"] = 2 * layout.num_envs
    offsets, size = {}, 0
    for name, (row_shape, dtype) in fields.items():
        shape = (rows[name], *row_shape)
        # A field that may be lent has its pages to itself, so that a fork can swap them.
        is_large = _bytes(shape, dtype) >= LEND_BYTES
        unit = mmap.PAGESIZE if is_large else _CACHE_LINE
        size += -size % unit + LEAD_BYTES * is_large
        offsets[name] = (size, shape, dtype)
        size += _bytes(shape, dtype)
        size += -size % unit
    return offsets, size
