"""Kept steps on disk: a `.npz` file for each episode, which is read when a field is asked for."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import json
import operator
import os
import weakref
import zipfile
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Any, Final, NamedTuple, cast

import numpy as np

from shmvec._base.batch import Transitions
from shmvec._base.errors import BadValueError
from shmvec._base.trees import Array, is_tensor
from shmvec._features.episodes.evaluation.log.values import Reader, Writer
from shmvec._features.episodes.result import Key

SUFFIX: Final = ".steps"
_EPISODES_IN_MEMORY: Final = 4
_recent = collections.deque["weakref.ref[Stored]"]()


class Entry(NamedTuple):
    """What a line says of its steps."""

    file: str  # as "folder/name", beside the log
    size: int  # in bytes
    count: int  # type: ignore[assignment]


def save(steps: Transitions, log: Path, key: Key, inexact: set[str]) -> Entry:
    """Each try gets a name of its own, so no line and no result can ever meet another's steps."""
    members = _as_members(steps, inexact)
    name = f"{log.name}{SUFFIX}/{key[0]}-{key[1]}-{os.urandom(6).hex()}.npz"
    (path := log.parent / name).parent.mkdir(exist_ok=True)
    try:
        with path.open("xb") as file:
            np.savez(file, **cast("dict[str, Any]", members))
            return Entry(name, file.tell(), len(steps))
    except BaseException as error:
        path.unlink(missing_ok=True)
        if isinstance(error, OSError):
            error.filename = os.fspath(path)
        raise


def _as_members(steps: Transitions, inexact: set[str]) -> dict[str, Array]:
    members: dict[str, Array] = {}

    def store(array: Array) -> str:
        members[name := f"{field.name}.{len(members) - before}"] = array
        return name

    fields, follows, writer = {}, {}, Writer(store)
    for field in dataclasses.fields(steps):
        before = len(members)
        fields[field.name] = writer.write(getattr(steps, field.name))
    inexact |= writer.inexact
    # A step leads to the next one's observation, so of `next_obs` only the last row is new.
    for name, array in list(members.items()):
        obs = members.get(earlier := name.removeprefix("next_"))
        if earlier != name and obs is not None and _follows(obs, array):
            members[name], follows[name] = array[-1:], earlier
    layout = json.dumps({"fields": fields, "follows": follows}).encode()
    return {"layout": np.frombuffer(layout, np.uint8), **members}


def _follows(obs: Array, next_obs: Array) -> bool:
    if not obs.ndim or (obs.dtype, obs.shape) != (next_obs.dtype, next_obs.shape):
        return False
    return np.array_equal(obs[1:].ravel().view(np.uint8), next_obs[:-1].ravel().view(np.uint8))


class Stored:
    """Only the episodes that were read last stay in memory, and fields that the user has changed.

    Arrays are read-only, as a change to one would not show.
    """

    __slots__ = ("__weakref__", "_changed", "_entry", "_log", "_may_import", "_read")

    def __init__(self, entry: Entry, log: Path, may_import: Container[str]) -> None:
        folder, _, name = entry.file.partition("/")
        if not (folder.endswith(SUFFIX) and name.endswith(".npz")) or "/" in name:
            raise ValueError(f"{entry.file!r} is not the name of a file of steps")
        self._entry, self._log, self._may_import = entry, log, may_import
        self._read: dict[str, list[object]] = {}  # each field and all in it, as it was read
        self._changed: dict[str, object] = {}

    def __len__(self) -> int:
        return self._entry.count

    def __repr__(self) -> str:
        return f"<{len(self)} steps in {self._log.parent / self._entry.file}>"

    def is_there(self) -> bool:
        return any(x.is_file() and x.stat().st_size == self._entry.size for x in self._places())

    def field(self, name: str) -> object:
        if name in (read := self._read):
            return read[name][0]
        if name in self._changed:
            return self._changed[name]
        path = next(filter(Path.exists, self._places()), self._log.parent / self._entry.file)
        try:
            with path.open("rb") as file, np.load(file, allow_pickle=False) as members:
                value = self._decoded(members, name)
        except (FileNotFoundError, EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
            cause = "is gone" if isinstance(error, FileNotFoundError) else f"is damaged ({error})"
            raise BadValueError(
                f"{path} {cause}, and it held these steps. Steps are read from beside their log "
                "when they are used. Without that file, `evaluate` runs the episode again."
            ) from error
        if not read:
            self._make_room()
        read[name] = list(_all_in(value))
        for each in read[name]:
            if type(each) is np.ndarray:
                each.flags.writeable = False
        return value

    def forget(self) -> None:
        self._changed |= {name: x[0] for name, x in list(self._read.items()) if _has_changed(x)}
        self._read = {}

    def _places(self) -> Iterable[Path]:
        """The log may have been renamed, with its folder or without."""
        yield self._log.parent / self._entry.file
        yield Path(f"{self._log}{SUFFIX}", Path(self._entry.file).name)

    def _decoded(self, members: np.lib.npyio.NpzFile, name: str) -> object:
        layout = json.loads(members["layout"].tobytes())

        def load(member: str) -> Array:
            if (earlier := layout["follows"].get(member)) is None:
                return members[member]
            return np.concatenate([members[earlier][1:], members[member]])

        return Reader(self._may_import, load).read(*layout["fields"][name])

    def _make_room(self) -> None:
        _recent.append(weakref.ref(self))
        with contextlib.suppress(IndexError):  # another thread has
            while len(_recent) > _EPISODES_IN_MEMORY:
                if (oldest := _recent.popleft()()) is not None:
                    oldest.forget()


def _all_in(value: object) -> Iterator[object]:
    yield value
    if isinstance(value, dict | tuple | list):
        for each in (*value, *value.values()) if isinstance(value, dict) else value:
            yield from _all_in(each)


def _has_changed(as_read: list[Any]) -> bool:
    now = list(_all_in(as_read[0]))
    if len(now) != len(as_read) or not all(map(operator.is_, now, as_read)):
        return True
    # A tensor cannot be read-only, but counts its changes, unless it was made in inference mode.
    return any(is_tensor(x) and (x.is_inference() or x._version) for x in as_read)  # noqa: SLF001
