"""Check what an env returned, and write it to the env's row or to the side channel."""

from __future__ import annotations

import contextlib
import reprlib
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from shmvec._data import pickling, protocol
from shmvec._data.info_schema import InfoSchema, schema_of
from shmvec._data.ring import INFO_ROW_BYTES, REWARD_TYPES, Ring
from shmvec._data.trees import Leaf, checked
from shmvec._errors import BadValueError
from shmvec._group.copying import is_image, suited_to
from shmvec._group.seat import Seat

_MAX_SCHEMAS = 256  # an env that keeps inventing keys must not grow the cache for ever
_REWARD_CODES = {kind: code for code, kind in enumerate(REWARD_TYPES)}


class _Packer:
    __slots__ = ("arrays", "by_field", "id", "pack_into", "schema", "size")

    def __init__(self, schema: InfoSchema) -> None:
        packing = struct.Struct(schema.format)
        self.schema = schema
        self.id = schema.id
        self.size = packing.size
        self.pack_into = packing.pack_into
        self.arrays = [at for at, field in enumerate(schema.fields) if field.kind is np.ndarray]
        self.by_field = not self.arrays and "e" not in schema.format  # memoryviews lack float16

    def fields_in(self, row: memoryview) -> list[tuple[str, type, Any]]:
        return [
            (field.key, field.kind, row[field.offset :][: struct.calcsize(code)].cast(code))  # type: ignore[call-overload]
            for field, code in zip(self.schema.fields, self.schema.format[1:], strict=True)
        ]


class RowWriter:
    """Writes one group's rows. `notes` gathers what must go with the next reply."""

    def __init__(self, ring: Ring) -> None:
        self.notes: dict[tuple[int, int], Any] = {}
        self.info_bytes = 0  # the widest info row so far
        self._rewards: Any = ring.rewards.data
        self.finished_at: Any = ring.finished_at.data
        self._reward_types = ring.reward_types.data
        self._schema_ids = ring.info_schemas.data
        self._info_rows = ring.info_rows.data
        self._ring = ring
        self._tree = ring.layout.observations
        self._checked = ring.layout.checked
        self._packers: dict[tuple[Any, ...], _Packer | None] = {}
        self._announced: set[int] = set()
        leaves = self._tree.leaves
        self._has_loose_leaves = any(leaf.dtype is None for leaf in leaves)
        self.has_images = any(
            is_image(each[0, ...]) for each in ring.observations[0] if each is not None
        )
        self._int_ranges = [_int_range(leaf) for leaf in leaves]
        # An array of exactly this shape and dtype needs no further check.
        plain = ring.observations[0][0] if self._tree.is_leaf else None
        self._plain_shape = None if plain is None else plain.shape[1:]
        self._plain_dtype = np.dtype(float) if plain is None else plain.dtype

    def seat(self, seat: Seat, row: int, slots: int) -> None:
        """Give a seat its row. A private ring's single slot serves for all `slots`."""
        seat.row = row
        seat.targets = []
        for slot in range(slots):
            arrays = self._ring.observations[min(slot, self._ring.layout.slots - 1)]
            places = [None if array is None else array[row, ...] for array in arrays]
            seat.targets.append(places[0] if self._tree.is_leaf else places)
        # Unchecked, a bytes or array.array must stay one, and a memoryview would take them too.
        if self._checked and self._plain_shape is not None and len(self._plain_shape) == 1:
            seat.vectors = [target.data for target in seat.targets]

    def suit_targets(self, seat: Seat) -> None:
        """Expect the seat's next frames at the address of its last."""
        if self._tree.is_leaf:
            seat.targets = [suited_to(seat.obs, place) for place in seat.targets]
            return
        with contextlib.suppress(Exception):  # a bad observation has been reported already
            values = self._tree.flatten(seat.obs, "observation")
            seat.targets = [list(map(suited_to, values, places)) for places in seat.targets]

    def observation(self, seat: Seat, slot: int, obs: Any) -> None:
        places = seat.targets[slot]
        if (
            type(obs) is np.ndarray
            and obs.shape == self._plain_shape
            and obs.dtype == self._plain_dtype
        ):
            places[...] = obs
        elif not self._checked:
            self.notes[protocol.OBS, seat.env_id] = self._dumps(seat, obs, "observation")
        elif self._tree.is_leaf:
            self._leaves(seat, [places], [obs])
        else:
            self._leaves(seat, places, self._tree.flatten(obs, f"env {seat.env_id}: observation"))

    def _leaves(self, seat: Seat, places: list[Any], values: list[Any]) -> None:
        loose = []
        for index, value in enumerate(values):
            place, kind = places[index], type(value)
            if place is None:
                loose.append(value)
            elif (
                value in self._int_ranges[index]
                if kind is int
                else (kind is np.ndarray or kind is place.dtype.type)
                and value.dtype == place.dtype
                and value.shape == place.shape
            ):
                place[...] = value
            else:
                leaf = self._tree.leaves[index]
                place[...] = checked(value, leaf, f"env {seat.env_id}: observation")
        if self._has_loose_leaves:
            self.notes[protocol.OBS, seat.env_id] = self._dumps(seat, loose, "observation")

    def reward(self, seat: Seat, reward: Any) -> None:
        code = _REWARD_CODES.get(type(reward))
        if code is not None:
            seat.reward_type = type(reward)
        else:
            seat.reward_type, code = None, 0
            if self._checked:
                reward = _as_number(reward, seat.env_id)
            else:
                self.notes[protocol.REWARD, seat.env_id] = self._dumps(seat, reward, "reward")
                reward = 0.0
        self._rewards[seat.row] = reward
        self._reward_types[seat.row] = code

    def start_of_episode(self, seat: Seat) -> None:
        ring, row = self._ring, seat.row
        self._rewards[row] = 0.0
        ring.terminated[row] = ring.truncated[row] = False
        seat.flagged = ring.first[row] = True

    def check_final(self, seat: Seat, slot: int, obs: Any) -> bool:
        """Refuse a final observation that does not fit. Return whether it is a plain array."""
        plain = (
            type(obs) is np.ndarray
            and obs.shape == self._plain_shape
            and obs.dtype == self._plain_dtype
        )
        if not plain:
            self.observation(seat, slot, obs)
            self.notes.pop((protocol.OBS, seat.env_id), None)
        return plain

    def final(self, seat: Seat, obs: Any, plain: bool, info: Any) -> None:
        """Capture the end of an episode before the reset can reuse its objects."""
        empty = type(info) is dict and not info
        self.notes[protocol.FINAL, seat.env_id] = (
            obs.tobytes() if plain else self._dumps(seat, obs, "final observation"),
            plain,
            None if empty else self._dumps(seat, self._as_mapping(seat, info), "info"),
        )

    def info(self, seat: Seat, info: Any) -> None:
        packer = self._pack(seat, info) if info and type(info) is dict else None
        if info and packer is None:
            pickled = self._dumps(seat, self._as_mapping(seat, info), "info")
            self.notes[protocol.INFO, seat.env_id] = pickled
        schema_id = 0 if packer is None else packer.id
        if schema_id != seat.schema_id:
            seat.fields = self._fields(seat, packer) if packer and packer.by_field else None
            self._schema_ids[seat.row] = seat.schema_id = schema_id

    def forget_announcements(self) -> None:
        """Announce each schema anew, as an interrupted caller may have dropped a reply."""
        self._announced.clear()

    def _fields(self, seat: Seat, packer: _Packer) -> list[tuple[str, type, Any]]:
        if packer.id not in seat.fields_by_schema:
            seat.fields_by_schema[packer.id] = packer.fields_in(self._ring.info_rows[seat.row].data)
        return seat.fields_by_schema[packer.id]

    def _pack(self, seat: Seat, info: dict[Any, Any]) -> _Packer | None:
        values: Any = info.values()
        signature = (*info, *map(type, values))
        packer = self._packers.get(signature) or self._new_packer(signature, info)
        if packer is not None and packer.arrays:
            values = list(values)
            for at in packer.arrays:
                signature += (values[at].dtype, values[at].shape)
                values[at] = values[at].tobytes()
            packer = self._packers.get(signature) or self._new_packer(signature, info)
        if packer is None:
            return None
        try:
            packer.pack_into(self._info_rows, seat.row * INFO_ROW_BYTES, *values)
        except struct.error:  # an int beyond 64 bits
            return None
        if packer.id not in self._announced:
            self._announced.add(packer.id)
            self.info_bytes = max(self.info_bytes, packer.size)
            self.notes.setdefault((protocol.SCHEMAS, 0), []).append(packer.schema)
        return packer

    def _new_packer(self, signature: tuple[Any, ...], info: dict[Any, Any]) -> _Packer | None:
        if signature not in self._packers and len(self._packers) < _MAX_SCHEMAS:
            schema = schema_of(info)
            self._packers[signature] = None if schema is None else _Packer(schema)
        return self._packers.get(signature)

    def _as_mapping(self, seat: Seat, info: Any) -> Any:
        if type(info) is dict or isinstance(info, Mapping):
            return info
        if info is None:
            return {}
        raise BadValueError(f"env {seat.env_id}: info is {reprlib.repr(info)}; expected a dict")

    def _dumps(self, seat: Seat, value: Any, what: str) -> bytes:
        return pickling.dumps(value, f"env {seat.env_id}: {what}", to_caller=True)


def _int_range(leaf: Leaf) -> range:
    """Return the Python ints that a leaf holds as they are."""
    if leaf.dtype is None or leaf.dtype.kind not in "iu" or leaf.shape:
        return range(0)
    limits = np.iinfo(leaf.dtype)
    return range(limits.min, limits.max + 1)


def _as_number(reward: Any, env_id: int) -> float:
    try:
        if hasattr(reward, "__float__") and not np.iscomplexobj(reward):
            return float(reward.item() if isinstance(reward, np.ndarray) else reward)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise BadValueError(f"env {env_id}: reward is {reprlib.repr(reward)}; expected one real number")
