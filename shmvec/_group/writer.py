"""Check what an env returned, and write it to the env's row or to the row's extras."""

from __future__ import annotations

import functools
import reprlib
import struct
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from shmvec._data import messages, pickling
from shmvec._data.info_schema import MAX_SCHEMAS, InfoSchema, schema_of
from shmvec._data.messages import Extras
from shmvec._data.ring import HOME_SLOT, INFO_ROW_BYTES, RESETS, REWARD_TYPES, STEPS, Ring
from shmvec._data.trees import Leaf, as_number, checked
from shmvec._errors import BadValueError
from shmvec._group import activity
from shmvec._group.member import Member

_BOOLS = (bool, np.bool_)
_REWARD_CODES = {kind: code for code, kind in enumerate(REWARD_TYPES)}


class _Packer:
    __slots__ = ("arrays", "id", "pack_into", "schema", "size")

    def __init__(self, schema: InfoSchema) -> None:
        packing = struct.Struct(schema.format)
        self.schema = schema
        self.id = schema.id
        self.size = packing.size
        self.pack_into = packing.pack_into
        self.arrays = [at for at, field in enumerate(schema.fields) if field.kind is np.ndarray]


class RowWriter:
    """Writes one group's rows. While `has_news`, the next reply must carry more than a ticket."""

    def __init__(self, ring: Ring, mark: memoryview, packers: dict[Any, Any]) -> None:
        self.has_news = not ring.layout.shared
        self.extras: dict[int, Extras] = {}
        self.info_bytes = 0  # the widest info row so far
        self._new_schemas: list[InfoSchema] = []
        self._mark = mark
        self._rewards: Any = ring.rewards.data
        self._reward_types = ring.reward_types.data
        self._schema_ids = ring.info_schemas.data
        self._info_rows = ring.info_rows.data
        self._ring = ring
        self._tree = ring.layout.observations
        self._checked = ring.layout.checked
        self._packers: dict[tuple[Any, ...], _Packer | None] = packers
        self._announced: set[int] = set()
        self._members: list[Member] = []
        self._last_loose: dict[int, bytes] = {}  # each env's leaves of no fixed shape
        leaves = self._tree.leaves
        self._has_loose_leaves = any(leaf.dtype is None for leaf in leaves)
        self._int_ranges = [_int_range(leaf) for leaf in leaves]
        # An array of exactly this shape and dtype needs no further check.
        plain = ring.observations[0][0] if self._tree.is_leaf else None
        self._plain_shape = None if plain is None else plain.shape[1:]
        self._plain_dtype = np.dtype(float) if plain is None else plain.dtype

    def place(self, member: Member, row: int, slots: int) -> None:
        """Give an env its row. A private ring's single slot serves for all `slots`."""
        self._members.append(member)
        member.row = row
        meter = self._ring.meters[row].data
        member.step_meter, member.reset_meter = meter[STEPS:RESETS], meter[RESETS : 2 * RESETS]
        member.targets = []
        for slot in range(slots):
            arrays = self._ring.observations[min(slot, self._ring.layout.slots - 1)]
            places = [None if array is None else array[row, ...] for array in arrays]
            member.targets.append(places[0] if self._tree.is_leaf else places)
        # Unchecked, a bytes or array.array must stay one, and a memoryview would take them too.
        if self._checked and self._plain_shape is not None and len(self._plain_shape) == 1:
            member.vectors = [target.data for target in member.targets]

    def take_news(self) -> tuple[dict[int, Extras], list[InfoSchema]]:
        news = self.extras, self._new_schemas
        self.extras, self._new_schemas, self.has_news = {}, [], not self._ring.layout.shared
        return news

    def drop_extras(self, member: Member) -> None:
        """The env has failed, and the next reply must say so instead."""
        self.extras.pop(member.env_id, None)
        self.has_news = True

    def observation(self, member: Member, slot: int, obs: Any) -> None:
        places = member.targets[slot]
        if (
            type(obs) is np.ndarray
            and obs.shape == self._plain_shape
            and obs.dtype == self._plain_dtype
        ):
            if obs.flags.c_contiguous:
                places[...] = obs
            else:
                _copy_strided(places, obs)
        elif not self._checked:
            self._add(member, messages.OBS, self.dumps(member, obs, "observation"))
        elif self._tree.is_leaf:
            self._leaves(member, [places], [obs])
        else:
            values = self._tree.flatten(obs, f"env {member.env_id}: observation")
            self._leaves(member, places, values)

    def repeat(self, members: list[Member], slot: int) -> None:
        """Write these envs' last observations again.

        The object that an env returned may have changed since, and a row that was lent may have
        been edited by the caller. So a lent row is the source only where envs share a buffer.
        """
        owners = Counter(address for each in self._members for address in self._addresses(each))
        for member in members:
            shared = any(owners[address] > 1 for address in self._addresses(member))
            if member.slot == HOME_SLOT or (shared and member.slot is not None):
                old, new = member.targets[member.slot], member.targets[slot]
                pairs = [(old, new)] if self._tree.is_leaf else zip(old, new, strict=True)
                for source, place in pairs:
                    if place is not None:
                        place[...] = source
                if self._has_loose_leaves:
                    self._add(member, messages.OBS, self._last_loose[member.env_id])
            else:
                self.observation(member, slot, member.obs)
            member.slot = slot if shared or member.slot == slot else None
            self.info(member, None)

    def _addresses(self, member: Member) -> set[int]:
        try:
            leaves = self._tree.flatten(member.obs, "observation")
        except BadValueError:  # reported when it was written
            return set()
        return {leaf.ctypes.data for leaf in leaves if isinstance(leaf, np.ndarray)}

    def _leaves(self, member: Member, places: list[Any], values: list[Any]) -> None:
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
                if kind is not np.ndarray or value.flags.c_contiguous:
                    place[...] = value
                else:
                    _copy_strided(place, value)
            else:
                leaf = self._tree.leaves[index]
                place[...] = checked(value, leaf, f"env {member.env_id}: observation")
        if self._has_loose_leaves:
            self._last_loose[member.env_id] = pickled = self.dumps(member, loose, "observation")
            self._add(member, messages.OBS, pickled)

    def reward(self, member: Member, reward: Any) -> None:
        code = _REWARD_CODES.get(type(reward))
        if code is not None:
            member.reward_type = type(reward)
        else:
            member.reward_type, code = None, 0
            if self._checked and not _has_objectives(reward):
                reward = as_number(reward, f"env {member.env_id}: reward")
            else:
                self._add(member, messages.REWARD, self.dumps(member, reward, "reward"))
                reward = 0.0
        self._rewards[member.row] = reward
        self._reward_types[member.row] = code

    def flags(self, member: Member, terminated: Any, truncated: Any) -> tuple[Any, Any]:
        """Return two truth values. Flags for each agent pass only where nothing is checked."""
        if type(terminated) in _BOOLS and type(truncated) in _BOOLS:
            return terminated, truncated
        flags = (terminated, truncated)
        if not any(isinstance(each, Mapping) or np.size(each) != 1 for each in flags):
            return bool(np.ravel(terminated)[0]), bool(np.ravel(truncated)[0])
        if self._checked:
            raise BadValueError(
                f"env {member.env_id}: terminated and truncated are {reprlib.repr(flags)}; "
                "expected one bool each"
            )
        self._add(member, messages.FLAGS, self.dumps(member, flags, "done flags"))
        return False, False

    def start_of_episode(self, member: Member) -> None:
        ring, row = self._ring, member.row
        self._rewards[row] = 0.0
        ring.terminated[row] = ring.truncated[row] = False
        member.flagged = ring.first[row] = True

    def check_final(self, member: Member, slot: int, obs: Any) -> bool:
        """Refuse a final observation that does not fit. Return whether it is a plain array."""
        plain = (
            type(obs) is np.ndarray
            and obs.shape == self._plain_shape
            and obs.dtype == self._plain_dtype
        )
        if not plain:
            self.observation(member, slot, obs)
            self.extras.get(member.env_id, {}).pop(messages.OBS, None)
        return plain

    def final(self, member: Member, obs: Any, plain: bool, info: Any) -> None:
        """Capture the end of an episode before the reset can reuse its objects."""
        empty = type(info) is dict and not info
        final = (
            obs.tobytes() if plain else self.dumps(member, obs, "final observation"),
            plain,
            None if empty else self.dumps(member, self._as_mapping(member, info), "info"),
        )
        self._add(member, messages.FINAL, final)

    def info(self, member: Member, info: Any) -> None:
        packer = self._pack(member, info) if info and type(info) is dict else None
        if info and packer is None:
            pickled = self.dumps(member, self._as_mapping(member, info), "info")
            self._add(member, messages.INFO, pickled)
        schema_id = 0 if packer is None else packer.id
        if schema_id != member.schema_id:
            self._schema_ids[member.row] = member.schema_id = schema_id
            member.signature = None
            if packer is not None and not packer.arrays:
                member.signature = (*info, *map(type, info.values()))
                offset = member.row * INFO_ROW_BYTES
                member.pack_info = functools.partial(packer.pack_into, self._info_rows, offset)

    def forget_announcements(self, members: list[Member]) -> None:
        """Announce each schema anew, as an interrupted caller may have dropped a reply."""
        self._announced.clear()
        for member in members:
            member.forget_row()

    def dumps(self, member: Member, value: Any, what: str) -> bytes:
        doing, self._mark[0] = self._mark[0], activity.mark_of(activity.TRANSFER, member.env_id)
        try:
            return pickling.dumps(value, f"env {member.env_id}: {what}", to_caller=True)
        finally:
            self._mark[0] = doing

    def _add(self, member: Member, key: str, value: Any) -> None:
        self.extras.setdefault(member.env_id, {})[key] = value
        self.has_news = True

    def _pack(self, member: Member, info: dict[Any, Any]) -> _Packer | None:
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
            packer.pack_into(self._info_rows, member.row * INFO_ROW_BYTES, *values)
        except struct.error:  # an int beyond 64 bits
            return None
        if packer.id not in self._announced:
            self._announced.add(packer.id)
            self.info_bytes = max(self.info_bytes, packer.size)
            self._new_schemas.append(packer.schema)
            self.has_news = True
        return packer

    def _new_packer(self, signature: tuple[Any, ...], info: dict[Any, Any]) -> _Packer | None:
        if signature not in self._packers and len(self._packers) < MAX_SCHEMAS:
            schema = schema_of(info)
            self._packers[signature] = None if schema is None else _Packer(schema)
        return self._packers.get(signature)

    def _as_mapping(self, member: Member, info: Any) -> Any:
        if type(info) is dict or isinstance(info, Mapping):
            return info
        if info is None:
            return {}
        raise BadValueError(f"env {member.env_id}: info is {reprlib.repr(info)}; expected a dict")


def _copy_strided(place: Any, value: Any) -> None:
    """numpy loops along the last axis, which is slow for a frame with, say, reversed channels."""
    if value.size > 4096 and value.shape[-1] <= 8 and value.strides[-2:] != place.strides[-2:]:
        for channel in range(value.shape[-1]):
            place[..., channel] = value[..., channel]
    else:
        place[...] = value


def _int_range(leaf: Leaf) -> range:
    """Return the Python ints that a leaf holds as they are."""
    if leaf.dtype is None or leaf.dtype.kind not in "iu" or leaf.shape:
        return range(0)
    limits = np.iinfo(leaf.dtype)
    return range(limits.min, limits.max + 1)


def _has_objectives(reward: Any) -> bool:
    """Return whether a reward is several real numbers, as a multi-objective env's is."""
    try:
        return np.size(reward) > 1 and np.asarray(reward).dtype.kind in "biuf"
    except (TypeError, ValueError, RuntimeError):
        return False
