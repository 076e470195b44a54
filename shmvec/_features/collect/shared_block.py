"""The memory of one rollout's observations, which workers on this machine write straight into.

The file has no name, so nothing can leak. A worker opens it through the caller's descriptor.
"""

from __future__ import annotations

import contextlib
import math
import mmap
import os
from typing import Any, NamedTuple

import numpy as np

from shmvec._base.errors import acquire
from shmvec._base.objects.array_file import LEAD_BYTES, map_file
from shmvec._base.trees import Array, Tree


class BlockFile(NamedTuple):
    path: str
    inode: int
    shape: tuple[int, int]

    def stores(self, tree: Tree, group: range) -> list[Any]:
        """Return these envs' part, or nothing. After an interrupt the path may lead elsewhere."""
        owned: list[int] = []
        try:
            with contextlib.suppress(OSError):
                if os.stat(self.path).st_ino == self.inode:
                    acquire(owned, os.open, self.path, os.O_RDWR)
            if not owned or os.fstat(owned[0]).st_ino != self.inode:
                return []
            whole = stores_in(owned[0], tree, self.shape, private=False)
        finally:
            if owned:
                os.close(owned[0])
        return [None if each is None else each[:, group.start : group.stop] for each in whole]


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
