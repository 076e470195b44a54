"""Save the state of some layers, such as an env and its wrappers, and load it in place.

A layer with the two hooks is saved by them, and any other by its attributes. Each attribute is a
pickle of its own, largest first, and all share one memo. So the objects stay one graph, and yet a
dataset comes out as the same bytes for each env that has it.
"""

from __future__ import annotations

import functools
import io
import mmap
import threading
import types
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from shmvec._data.faithful import state_of, tie_to_other_processes
from shmvec._errors import SnapshotError, from_signal_handler
from shmvec._group.awaiting import blocking
from shmvec._group.building import has_hooks
from shmvec._snapshot.pickler import BlobReader, StatePickler, StateUnpickler
from shmvec._snapshot.stored import Blobs

_OWN_BLOB_BYTES = 1 << 13
_PICTURES = ("Surface", "Clock", "Font", "Window")  # pygame's, which only rendering uses
_LOCKS = type(threading.Lock()), type(threading.RLock()), threading.Semaphore, threading.Event
_sizes: dict[tuple[type, str], int] = {}  # of each class's large attributes, when last pickled


class Entry(NamedTuple):
    """One attribute of a layer, or with no name its hook's state. Layer -1 is anything else."""

    layer: int
    name: str
    value: object


class UnsavedError(SnapshotError):
    entry: Entry


def entries_of(
    layers: Sequence[Any], awaited: Callable[[object], object], ignored: Container[str] = ()
) -> list[Entry]:
    found = []
    for at, layer in enumerate(layers):
        if has_hooks(layer):
            found.append(Entry(at, "", awaited(layer.save_state())))
            continue
        for name, value in _attributes(layer).items():
            if name not in ignored:
                found.append(Entry(at, name, _Stays if _stays(value) else value))
    return found


def dump(entries: list[Entry], layers: Sequence[object], blobs: Blobs) -> list[bytes]:
    """Return the recipe of these entries. Raise `UnsavedError` for one that does not pickle."""

    def key(entry: Entry) -> tuple[type, str]:
        return type(layers[entry.layer]) if entry.layer >= 0 else object, entry.name

    ordered = sorted(entries, key=lambda entry: -_sizes.get(key(entry), 0))
    pieces = _pieces(ordered, layers, blobs)
    large = {key(x): len(piece) for x, piece in zip(ordered, pieces, strict=True)}
    if new := {k: size for k, size in large.items() if size >= _OWN_BLOB_BYTES and k not in _sizes}:
        _sizes.update(new)
        return dump(entries, layers, blobs)
    count = sum(key(entry) in _sizes for entry in entries)
    return [*map(blobs.put, pieces[:count]), blobs.put(b"".join(pieces[count:]) + b"N.")]


def read(recipe: list[bytes], layers: Sequence[object], reader: BlobReader) -> list[Entry]:
    """Undo `dump`. No layer changes yet."""
    unpickler = StateUnpickler(recipe, layers, reader)
    return [Entry(*fields) for fields in iter(unpickler.load, None)]


def load(
    entries: list[Entry],
    layers: Sequence[Any],
    awaited: Callable[[object], object],
    ignored: Container[str] | None = (),
) -> None:
    """An attribute that the entries lack goes, unless it is `ignored`. None ignores all such."""
    saved: dict[int, dict[str, object]] = {at: {} for at in range(-1, len(layers))}
    for at, name, value in entries:
        saved[at][name] = value
    for at, layer in enumerate(layers):
        if "" in saved[at]:
            awaited(layer.load_state(saved[at][""]))
            continue
        space, live = state_of(layer)[0], _attributes(layer)
        for name in live.keys() - saved[at].keys() if ignored is not None else ():
            if not (ignored and name in ignored) and not _stays(live[name]):
                object.__delattr__(layer, name)
        for name, value in saved[at].items():
            if value is _Stays or (value is None and _stays(live.get(name))):
                continue
            if type(live.get(name)).__name__ == "MujocoRenderer":
                live[name].close()
            if (
                space is None
                or type(getattr(type(layer), name, None)) is types.MemberDescriptorType
            ):
                object.__setattr__(layer, name, value)
            else:
                space[name] = value


class _Stays:
    """In the place of an attribute that is no state, so that the live one is left as it is."""


def _stays(value: Any) -> bool:
    """What only draws, or joins the env to other threads or processes, is not its own state."""
    kind = type(value)
    if kind in (list, tuple, dict):
        items = value.values() if kind is dict else value
        return bool(value) and all(map(_stays, items))
    if kind is functools.partial:
        return value.func is blocking
    if kind is np.memmap:
        return type(value.base) is mmap.mmap and value.mode != "c"
    module = str(kind.__module__).partition(".")[0]
    is_picture = module == "pygame" and kind.__name__ in _PICTURES
    is_shared = module == "multiprocessing" and kind.__name__.startswith("Synchronized")
    if kind is np.ndarray or module == "torch":
        return tie_to_other_processes(value) is not None
    return is_picture or is_shared or issubclass(kind, _LOCKS)


def _attributes(obj: object) -> dict[str, Any]:
    space, slots = state_of(obj)
    return {**(space or {}), **slots}


def _pieces(entries: list[Entry], layers: Sequence[object], blobs: Blobs) -> list[bytes]:
    file, pieces = io.BytesIO(), []
    pickler = StatePickler(file, layers, blobs)
    for entry in entries:
        try:
            pickler.dump(tuple(entry))
        except Exception as cause:
            if from_signal_handler(cause):
                raise
            owner = f"{type(layers[entry.layer]).__name__}." if entry.layer >= 0 else ""
            path = owner + (entry.name or "save_state()") + _path_in(entry.value, layers)
            error = UnsavedError(f"{path} cannot be pickled ({cause})")
            error.entry = entry
            raise error from None
        pieces.append(file.getvalue())
        file.seek(0)
        file.truncate()
    return pieces


def _path_in(value: object, layers: Sequence[object], depth: int = 0) -> str:
    """Return the way from a value to the part of it that does not pickle."""
    parts: Iterable[tuple[str, object]]
    if isinstance(value, dict):
        parts = ((f"[{key!r}]", each) for key, each in value.items())
    elif isinstance(value, list | tuple):
        parts = ((f"[{at}]", each) for at, each in enumerate(value))
    else:
        parts = ((f".{name}", each) for name, each in _attributes(value).items())
    for step, part in parts if depth < 8 else ():
        try:
            StatePickler(io.BytesIO(), [*layers, value], Blobs(level=0)).dump(part)
        except Exception:
            return step + _path_in(part, [*layers, value], depth + 1)
    return ""
