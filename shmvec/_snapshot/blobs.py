"""Pieces of pickles, each stored once under its hash, however many envs have it."""

from __future__ import annotations

import functools
import hashlib
import mmap
import os
import zlib
from collections.abc import Callable, Container, Sequence
from typing import TypeVar, cast

import numpy as np

from shmvec._base.objects.array_file import LARGE_BYTES, map_file
from shmvec._base.trees import Array
from shmvec._snapshot.code import Key, Record
from shmvec._snapshot.origins import Origins

_T = TypeVar("_T")
_MOST_HASHED = 4
_MAPPED_BYTES = 1 << 20  # from here on, envs that load one array share its pages


class Content:
    """Bytes that are hashed and compressed once, however many snapshots have them."""

    def __init__(self, data: bytes, key: bytes | None = None) -> None:
        self.data, self.key = data, key or hashlib.sha256(data).digest()
        self.compressed = functools.cache(functools.partial(zlib.compress, data))  # by level


class Blobs:
    """With them go the records of the code that they name, and the script's other names."""

    def __init__(
        self,
        stored: dict[bytes, bytes] | None = None,
        code: dict[Key, Record] | None = None,
        level: int = 1,
        origins: Origins | None = None,
    ) -> None:
        self.stored = {} if stored is None else stored
        self.code = {} if code is None else code
        self.script_names: set[str] = set()
        self.used: set[bytes] = set()  # by `put`, since this was last cleared
        self._level, self.origins = level, origins
        self._hashed: dict[int, tuple[bytes, bytes]] = {}  # some content and its key, by size

    def put(self, data: bytes | memoryview) -> bytes:
        known, key = self._hashed.get(len(data), (None, b""))
        if type(data) is not bytes or data != known:  # to compare is far quicker than to hash
            key = hashlib.sha256(data).digest()
        if type(data) is bytes and len(data) >= LARGE_BYTES and len(self._hashed) < _MOST_HASHED:
            self._hashed.setdefault(len(data), (data, key))
        if key not in self.stored:
            self.stored[key] = zlib.compress(data, self._level)
        self.used.add(key)
        return key

    def put_array(self, content: Array) -> bytes:
        key = self.origins.key_of(content, self.put) if self.origins else self.put(content.data)
        self.used.add(key)
        return key

    def put_content(self, content: Content) -> bytes:
        if content.key not in self.stored:
            self.stored[content.key] = content.compressed(self._level)
        self.used.add(content.key)
        return content.key

    def get(self, key: bytes) -> bytes:
        return zlib.decompress(self.stored[key])


class BlobReader:
    """For one restore. A large array that is `common` to several envs is mapped for each."""

    def __init__(self, blobs: Blobs, common: Container[bytes] = ()) -> None:
        self.blobs, self._common = blobs, common
        self._opened: dict[bytes, bytes] = {}
        self._made: dict[tuple[bytes, ...], object] = {}
        self._file: int | None = None
        self._places: dict[bytes, tuple[int, int]] = {}
        self._end = 0

    def get(self, key: bytes) -> bytes:
        content = self._opened.get(key) or self.blobs.get(key)
        if key in self._common:
            self._opened[key] = content
        return content

    def once(self, keys: Sequence[bytes], make: Callable[[], _T]) -> _T:
        """Return what `make` makes of these blobs. Several envs may get it, so none may hold it."""
        if (name := tuple(keys)) in self._made:
            return cast(_T, self._made[name])
        made = make()
        if all(key in self._common for key in keys):
            self._made[name] = made
        return made

    def array(self, key: bytes) -> Array:
        if key not in self._places:
            content = self.get(key)
            if key not in self._common or not self._is_mappable(len(content)):
                return np.frombuffer(content, np.uint8).copy()
            self._place(key, self._opened.pop(key))
        assert self._file is not None
        offset, size = self._places[key]
        return map_file(self._file, size, offset=offset)

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)

    def _is_mappable(self, size: int) -> bool:
        """A file in memory needs no folder, but `ulimit -f` bounds it like any other."""
        import resource  # not at the top: Windows lacks it

        limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
        fits = limit == resource.RLIM_INFINITY or self._end + size <= limit
        return size >= _MAPPED_BYTES and fits and hasattr(os, "memfd_create")

    def _place(self, key: bytes, content: bytes) -> None:
        if self._file is None:
            self._file = os.memfd_create("shmvec-restore")
        with open(self._file, "r+b", closefd=False) as file:
            self._places[key] = file.seek(self._end), file.write(content)
        self._end += len(content) + -len(content) % mmap.ALLOCATIONGRANULARITY
