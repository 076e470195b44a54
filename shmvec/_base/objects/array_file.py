"""Large arrays and tensors, stored once in a file. Each copy is a private mapping of that file, so
it shares the pages until they are written."""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref
from collections.abc import Callable
from typing import Final, NamedTuple

import numpy as np

from shmvec._base.errors import acquire
from shmvec._base.trees import Array

LARGE_BYTES: Final = 1 << 16
# Shared observations start this far into a page. numpy's large arrays start at 16, and on AMD's
# Zen 3 a copy from 0 to there takes eight times as long.
LEAD_BYTES: Final = 64


class Place(NamedTuple):
    offset: int
    size: int


class ArrayFile:
    """Its descriptor has the same number in every process of a pool."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._mappings: list[Array] = []  # whose content is still the file's

    def place(self, memory: Array) -> Place:
        """Store some bytes, unless they are in the file already."""
        for mapping in self._mappings:
            if 0 <= (offset := memory.ctypes.data - mapping.ctypes.data) < len(mapping):
                return Place(offset, len(memory))
        with open(self._descriptor, "r+b", closefd=False) as file:
            end = file.seek(0, os.SEEK_END)
            offset = file.seek(end + -end % 64)
            file.write(memory.data)
        return Place(offset, len(memory))

    def reader(self, stays_unchanged: bool = False) -> Callable[[Place], Array]:
        """Return a function that gives what was stored, all from one new mapping."""
        mapped: list[Array] = []

        def read(place: Place) -> Array:
            if not mapped:
                mapped.append(map_file(self._descriptor, os.fstat(self._descriptor).st_size))
                self._mappings += mapped * stays_unchanged
            return mapped[0][place.offset :][: place.size]

        return read


class _Mapping:
    def __init__(self) -> None:
        self.addresses: list[int] = []


def map_file(descriptor: int, size: int, sharing: int | None = None, offset: int = 0) -> Array:
    """Map privately by default. Python's own `mmap` would hold a descriptor for each mapping."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    libc.mmap.restype = ctypes.c_ssize_t
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    rights, owner = mmap.PROT_READ | mmap.PROT_WRITE, _Mapping()
    # The owner comes first, and `map` looks for the address only in the end.
    weakref.finalize(owner, list, map(libc.munmap, owner.addresses, [size])).atexit = False
    how = sharing or mmap.MAP_PRIVATE
    if acquire(owner.addresses, libc.mmap, None, size, rights, how, descriptor, offset) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    memory = (ctypes.c_char * size).from_address(owner.addresses[0])
    vars(memory)["owner"] = owner
    return np.frombuffer(memoryview(memory), np.uint8)
