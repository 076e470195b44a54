"""Open files. One that is only written to is no state: the live one stays, and goes on working."""

from __future__ import annotations

import csv
import gc
import io
import mmap
import os
from typing import IO, Any, TextIO, TypeGuard, cast

import numpy as np

from shmvec._base.errors import SnapshotError
from shmvec._base.objects import pickling
from shmvec._base.objects.faithful import is_plain_class, state_of
from shmvec._base.objects.pickling import Reduction
from shmvec._snapshot.holdings import Holdings, walk

_FILE = io.IOBase.__mro__[1]  # which is quicker to ask
_CSV_WRITER = type(csv.writer(io.StringIO()))
_DIALECT = (
    *("delimiter", "quotechar", "escapechar", "doublequote"),
    *("skipinitialspace", "lineterminator", "quoting"),
)


def is_output(obj: object) -> TypeGuard[IO[Any]]:
    """A closed file counts, as nothing more comes from it."""
    return _is_file(obj) and (obj.closed or not obj.readable())


def is_mapping(obj: object, *modes: str) -> TypeGuard[np.memmap[Any, Any]]:
    """Return whether it is a whole mapped file, and no view of one, in one of these modes."""
    base: object = obj.base if type(obj) is np.memmap and obj.mode in modes else None
    return type(base) is mmap.mmap


def reduce(obj: object, live: Holdings) -> Reduction | None:
    """Return how to pickle a file or what goes with one, and for anything else None."""
    kind = type(obj)
    if _is_file(obj):
        if not is_output(obj):
            raise TypeError('it is a file that is open for reading, unlike one in mode "w" or "a"')
        return _output, (live, live.place_of.get(id(obj)), obj.closed, _opening(obj))
    if type(obj) is _CSV_WRITER:
        (file,) = (x.__self__ for x in gc.get_referents(obj) if hasattr(x, "__self__"))
        return _csv_writer, (file, {name: getattr(obj.dialect, name) for name in _DIALECT})
    if is_mapping(obj, "r"):
        layout = obj.dtype, "r", obj.offset, obj.shape, "C" if obj.flags.c_contiguous else "F"
        return _mapped, (live, live.place_of.get(id(obj)), str(obj.filename), layout)
    may_close = hasattr(kind, "__del__") and is_plain_class(kind)
    if may_close and any(is_output(part) for _, part in walk([obj])):
        arguments = live, live.place_of.get(id(obj)), kind
        return _holder, arguments, state_of(obj), None, None, pickling.set_attributes
    return None


def _is_file(obj: object) -> TypeGuard[IO[Any]]:
    kind = type(obj)
    if issubclass(kind, _FILE):
        return not issubclass(kind, io.StringIO | io.BytesIO)
    # `NamedTemporaryFile` gives a proxy for one.
    return getattr(kind, "__module__", "") == "tempfile" and hasattr(kind, "__getattr__")


def _opening(file: IO[Any]) -> dict[str, Any] | None:
    """Return the arguments of `open` that go on writing a plain file."""
    buffer = getattr(file, "buffer", file)
    raw = getattr(buffer, "raw", buffer)
    if type(raw) is not io.FileIO or isinstance(raw.name, int):
        return None
    path = os.path.abspath(raw.name)
    if buffer is file:
        return {"file": path, "mode": "ab", "buffering": 0 if raw is file else -1}
    text = cast(TextIO, file)
    buffering = 1 if text.line_buffering else -1
    return {"file": path, "mode": "a", "buffering": buffering, "encoding": text.encoding}


def _output(
    live: Holdings, place: bytes, was_closed: bool, opening: dict[str, Any] | None
) -> IO[Any]:
    found = live.by_place.get(place)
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
    now = str(getattr(live.by_place.get(place), "filename", ""))
    has_moved = not os.path.exists(path) and os.path.basename(now) == os.path.basename(path)
    return np.memmap(now if has_moved else path, *layout)
