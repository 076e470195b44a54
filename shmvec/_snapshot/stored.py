"""The bytes of a snapshot: a name, a version, a checksum, and then a pickle of plain containers."""

from __future__ import annotations

import dataclasses
import hashlib
import pickle
import struct
from collections.abc import Sequence
from typing import Any, Final, TypeAlias

from shmvec._base.errors import SnapshotError
from shmvec._snapshot import code, format_1
from shmvec._snapshot.blobs import Blobs

VERSION: Final = 2
State: TypeAlias = bytes | Sequence[bytes]
_NAME = b"shmvec snapshot\n"
_HEAD = struct.Struct(f"<{len(_NAME)}sI32s")


@dataclasses.dataclass
class Snapshot:
    """Its fields are the stored format. layers.py says what a recipe is."""

    pool: dict[str, object]  # what a pool must have to take it
    envs: list[dict[str, Any]]  # "kind", "recipe", "blobs" that it uses, "history" and two flags
    blobs: dict[bytes, bytes]
    entropy: tuple[Any, ...] | None
    wrappers: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # outermost first
    collector: dict[str, Any] | None = None  # a recipe
    code: dict[code.Key, code.Record] = dataclasses.field(default_factory=dict)
    script_names: list[str] = dataclasses.field(default_factory=list)
    is_joined = False  # from a list of states; never stored

    def add(self, blobs: Blobs) -> None:
        self.blobs |= blobs.stored
        self.code |= blobs.code
        self.script_names = sorted({*self.script_names, *blobs.script_names})

    def to_bytes(self) -> bytes:
        code.name_scripts_code(self.code)
        body = pickle.dumps(vars(self), 4)
        return _HEAD.pack(_NAME, VERSION, hashlib.sha256(body).digest()) + body

    @classmethod
    def from_bytes(cls, state: object) -> Snapshot:
        """Open a state, or a list of states of one env each."""
        if isinstance(state, list | tuple):
            return cls._joined([cls._opened(each) for each in state])
        return cls._opened(state)

    @classmethod
    def _opened(cls, state: object) -> Snapshot:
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
        if not 1 <= version <= VERSION:
            raise SnapshotError(
                f"the snapshot has format version {version}: it needs a newer shmvec, or is damaged"
            )
        if hashlib.sha256(data[_HEAD.size :]).digest() != checksum:
            raise SnapshotError("the snapshot is cut short or damaged: its checksum is wrong")
        fields = pickle.loads(data[_HEAD.size :])
        if (version == 1) == ("code" in fields):  # the checksum does not cover the version
            raise SnapshotError("the snapshot is damaged: its version is wrong")
        return cls(**(format_1.fields(fields) if version == 1 else fields))

    @classmethod
    def _joined(cls, parts: list[Snapshot]) -> Snapshot:
        if not parts:
            raise SnapshotError("the list of states is empty")
        joined = cls(parts[0].pool, [], {}, None)
        joined.is_joined = True
        for at, part in enumerate(parts):
            if len(part.envs) != 1 or part.wrappers or part.collector:
                held = f"{len(part.envs)} envs" if len(part.envs) != 1 else "more than an env"
                raise SnapshotError(
                    f"each state of a list must be of one env, but {at} holds {held}"
                )
            if part.pool != joined.pool:
                raise SnapshotError(f"state 0 is of {joined.pool}, but state {at} of {part.pool}")
            joined.envs += part.envs
            joined.add(Blobs(part.blobs, part.code))
            joined.script_names += part.script_names
        return joined
