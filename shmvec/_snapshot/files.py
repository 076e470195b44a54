"""Open files. One that is only written to is no state: the live one stays, and goes on working."""

from __future__ import annotations

import csv
import gc
import io
import mmap
import os
import tempfile
from typing import IO, Any

import numpy as np

from shmvec._base.errors import SnapshotError
from shmvec._base.objects import pickling
from shmvec._base.objects.faithful import state_of
from shmvec._snapshot.holdings import Holdings, walk

_FILES = io.IOBase.__mro__[1], tempfile._TemporaryFileWrapper  # the first is quick to ask
_CSV_WRITER = type(csv.writer(io.StringIO()))
_DIALECT = (
    *("delimiter", "quotechar", "escapechar", "doublequote"),
    *("skipinitialspace", "lineterminator", "quoting"),
)


def is_output(obj: Any) -> bool:
    """A closed file counts, as nothing more comes from it."""
    return _is_file(obj) and (obj.closed or not obj.readable())


def reduce(obj: Any, live: Holdings) -> tuple[Any, ...] | None:
    """Return how to pickle a file or what goes with one, and for anything else None."""
    kind: Any = type(obj)
    if _is_file(obj):
        if not is_output(obj):
            raise TypeError('it is a file that is open for reading, unlike one in mode "w" or "a"')
        return _output, (live, live.place_of.get(id(obj)), obj.closed, _opening(obj))
    if kind is _CSV_WRITER:
        (file,) = (x.__self__ for x in gc.get_referents(obj) if hasattr(x, "__self__"))
        return _csv_writer, (file, {name: getattr(obj.dialect, name) for name in _DIALECT})
    if kind is np.memmap and type(obj.base) is mmap.mmap and obj.mode == "r":
        layout = obj.dtype, "r", obj.offset, obj.shape, "C" if obj.flags.c_contiguous else "F"
        return _mapped, (live, live.place_of.get(id(obj)), str(obj.filename), layout)
    may_close = hasattr(kind, "__del__") and kind.__new__ is object.__new__
    if may_close and any(is_output(part) for _, part in walk([obj])):
        arguments = live, live.place_of.get(id(obj)), kind
        return _holder, arguments, state_of(obj), None, None, pickling.set_attributes
    return None


def _is_file(obj: object) -> bool:
    return issubclass(type(obj), _FILES) and not issubclass(type(obj), io.StringIO | io.BytesIO)


def _opening(file: Any) -> dict[str, Any] | None:
    """Return the arguments of `open` that go on writing a plain file."""
    buffer = getattr(file, "buffer", file)
    raw = getattr(buffer, "raw", buffer)
    if type(raw) is not io.FileIO or isinstance(raw.name, int):
        return None
    path = os.path.abspath(raw.name)
    if buffer is file:
        return {"file": path, "mode": "ab", "buffering": 0 if raw is file else -1}
    buffering = 1 if file.line_buffering else -1
    return {"file": path, "mode": "a", "buffering": buffering, "encoding": file.encoding}


def _output(
    live: Holdings, place: bytes, was_closed: bool, opening: dict[str, Any] | None
) -> IO[Any]:
    found: IO[Any] = live.by_place.get(place)  # type: ignore[assignment]
    if is_output(found) and (was_closed or not found.closed):
        return found
    if was_closed:
        with open(os.devnull, "w") as closed:
            return closed
    if opening is None:
        raise SnapshotError("it wrote to a stream that it has not opened here")
    return open(**opening)  # type: ignore[no-any-return]  # as when only a reset opens it


def _holder(live: Holdings, place: bytes, kind: type) -> object:
    """If a copy took its place, the live one would go, and might close the file as it went."""
    found = live.by_place.get(place)
    return found if type(found) is kind else object.__new__(kind)


def _csv_writer(file: IO[str], dialect: dict[str, Any]) -> object:
    return csv.writer(file, **dialect)


def _mapped(live: Holdings, place: bytes, path: str, layout: tuple[Any, ...]) -> object:
    found = live.by_place.get(place)
    name = os.path.basename(str(getattr(found, "filename", "")))
    has_moved = not os.path.exists(path) and name == os.path.basename(path)
    return np.memmap(found.filename if has_moved else path, *layout)  # type: ignore[union-attr]
