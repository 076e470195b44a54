"""The memory of one rollout's observations, which workers on this machine write straight into.

The file has no name, so nothing can leak. A worker opens it through the caller's descriptor. Far
beyond the block, each worker has room for a journal, from which a replacement can go on.
"""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from shmvec._base.errors import acquire
from shmvec._base.objects.array_file import LEAD_BYTES, map_file
from shmvec._base.trees import Array, Tree

_JOURNAL_BYTES = 1 << 40
_LENGTH = struct.Struct("q")


class BlockFile(NamedTuple):
    path: str
    inode: int
    shape: tuple[int, int]

    @classmethod
    def of(cls, descriptor: int, shape: tuple[int, int]) -> BlockFile:
        return cls(f"/proc/{os.getpid()}/fd/{descriptor}", os.fstat(descriptor).st_ino, shape)

    @contextlib.contextmanager
    def opened(self) -> Iterator[int | None]:
        """Yield None if it cannot be had. After an interrupt the path may name another file."""
        owned: list[int] = []
        try:
            with contextlib.suppress(OSError):
                if os.stat(self.path).st_ino == self.inode:
                    acquire(owned, os.open, self.path, os.O_RDWR)
            yield owned[0] if owned and os.fstat(owned[0]).st_ino == self.inode else None
        finally:
            if owned:
                os.close(owned[0])


def block_bytes(tree: Tree, shape: tuple[int, int]) -> list[int]:
    """Return each leaf's share, in whole cache lines."""
    sizes = [
        math.prod((*shape, *x.shape)) * (x.dtype.itemsize if x.dtype else 0) for x in tree.leaves
    ]
    return [size + -size % 64 for size in sizes]


def file_bytes(tree: Tree, shape: tuple[int, int]) -> int:
    return LEAD_BYTES + sum(block_bytes(tree, shape))


def stores_in(descriptor: int, tree: Tree, shape: tuple[int, int], private: bool) -> list[Any]:
    """Return an array for each leaf, or None for one of no fixed shape."""
    flags = mmap.MAP_PRIVATE if private else mmap.MAP_SHARED
    memory = map_file(descriptor, file_bytes(tree, shape), flags)[LEAD_BYTES:]
    stores: list[Array | None] = []
    for leaf, size in zip(tree.leaves, block_bytes(tree, shape), strict=True):
        own, memory = memory[:size], memory[size:]
        stores.append(
            None if leaf.dtype is None else np.ndarray((*shape, *leaf.shape), leaf.dtype, own)
        )
    return stores


class Journal:
    """Entries that outlive their writer. One counts only once its length stands before it."""

    def __init__(self, descriptor: int, worker: int) -> None:
        self._descriptor, self._end = descriptor, (worker + 1) * _JOURNAL_BYTES

    def __iter__(self) -> Iterator[bytes]:
        while length := _LENGTH.unpack(os.pread(self._descriptor, 8, self._end).ljust(8, b"\0"))[0]:
            yield os.pread(self._descriptor, length, self._end + 8)
            self._end += 8 + length

    def append(self, entry: bytes) -> None:
        os.pwrite(self._descriptor, entry + bytes(8), self._end + 8)
        os.pwrite(self._descriptor, _LENGTH.pack(len(entry)), self._end)
        self._end += 8 + len(entry)
