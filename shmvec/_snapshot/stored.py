"""The bytes of a snapshot: a name, a version, a checksum, and then a pickle of plain containers."""

from __future__ import annotations

import dataclasses
import hashlib
import pickle
import struct
import zlib
from typing import Any, Final

from shmvec._errors import SnapshotError

VERSION: Final = 1
_NAME = b"shmvec snapshot\n"
_HEAD = struct.Struct(f"<{len(_NAME)}sI32s")


class Blobs:
    """Pieces of pickles, each stored once under its hash, however many envs have it."""

    def __init__(self, stored: dict[bytes, bytes] | None = None, level: int = 1) -> None:
        self.stored = {} if stored is None else stored
        self.used: set[bytes] = set()  # by `put`, since this was last cleared
        self._level = level

    def put(self, data: bytes | memoryview) -> bytes:
        key = hashlib.sha256(data).digest()
        if key not in self.stored:
            self.stored[key] = zlib.compress(data, self._level)
        self.used.add(key)
        return key

    def get(self, key: bytes) -> bytes:
        return zlib.decompress(self.stored[key])


@dataclasses.dataclass
class Snapshot:
    """Its fields are the stored format. A *recipe* is the keys of the blobs that make a pickle."""

    pool: dict[str, object]  # what a pool must have to take it
    envs: list[dict[str, Any]]  # "kind", "recipe", "blobs" that it uses, and "history"
    blobs: dict[bytes, bytes]
    entropy: tuple[Any, ...] | None
    wrappers: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # outermost first
    collector: list[bytes] | None = None  # a recipe

    def to_bytes(self) -> bytes:
        body = pickle.dumps(vars(self), 4)
        return _HEAD.pack(_NAME, VERSION, hashlib.sha256(body).digest()) + body

    @classmethod
    def from_bytes(cls, state: object) -> Snapshot:
        if not isinstance(state, bytes | bytearray | memoryview):
            raise TypeError(
                f"a state is the bytes that snapshot() gave, not {type(state).__name__}"
            )
        data = memoryview(state).cast("B")
        if not _NAME.startswith(data[: len(_NAME)].tobytes()):
            raise SnapshotError("these bytes are not a shmvec snapshot, or are damaged")
        if len(data) < _HEAD.size:
            raise SnapshotError("the snapshot is cut short")
        _, version, checksum = _HEAD.unpack_from(data)
        if version != VERSION:
            raise SnapshotError(
                f"the snapshot has format version {version}: it needs a newer shmvec, or is damaged"
            )
        if hashlib.sha256(data[_HEAD.size :]).digest() != checksum:
            raise SnapshotError("the snapshot is cut short or damaged: its checksum is wrong")
        return cls(**pickle.loads(data[_HEAD.size :]))
