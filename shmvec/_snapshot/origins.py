"""Tell that two large arrays have the same bytes, without reading them.

They have if each is a private mapping of one place in a file of ours, and Linux says that neither
has been written to. That is how envs get what a factory captures, and what a restore gives to
several. One address proves nothing: a `__getstate__` may fill one buffer for each env in turn.
"""

from __future__ import annotations

import bisect
import mmap
import os
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from shmvec._base.trees import Array

_PRIVATE_MAPPING = re.compile(rb"^(\w+)-(\w+) rw-p (\w+) (\S+ \d+) +/memfd:shmvec", re.MULTILINE)
_OF_A_FILE, _SWAPPED, _PRESENT = (np.uint64(1 << bit) for bit in (61, 62, 63))  # in a page map


class _Mapping(NamedTuple):
    start: int
    end: int
    offset: int
    file: bytes  # its device and inode


class Origins:
    """The keys of the arrays that one snapshot has read."""

    def __init__(self) -> None:
        self._in_files: dict[tuple[bytes, int, int], bytes] = {}
        self._mappings: list[_Mapping] | None = None

    def forget_mappings(self) -> None:
        """Once an env's hooks have run, which may have ended one."""
        self._mappings = None

    def key_of(self, content: Array, read: Callable[[memoryview], bytes]) -> bytes:
        """Return what `read` gives for these bytes, or gave for the same ones."""
        if (place := self._place_in_file(content)) is None:
            return read(content.data)
        if place not in self._in_files:
            self._in_files[place] = read(content.data)
        return self._in_files[place]

    def _place_in_file(self, content: Array) -> tuple[bytes, int, int] | None:
        if self._mappings is None:
            self._mappings = _private_mappings()
        start = content.ctypes.data
        at = bisect.bisect(self._mappings, start, key=lambda each: each.start) - 1
        if at < 0 or start + len(content) > (found := self._mappings[at]).end:
            return None
        offset = found.offset + start - found.start
        return (found.file, offset, len(content)) if _is_unwritten(content) else None


def _private_mappings() -> list[_Mapping]:
    try:
        with open("/proc/self/maps", "rb") as file:
            found = _PRIVATE_MAPPING.findall(file.read())
    except OSError:
        return []
    return [_Mapping(int(x[0], 16), int(x[1], 16), int(x[2], 16), x[3]) for x in found]


def _is_unwritten(content: Array) -> bool:
    """A write puts a page of the process's own in the place of the file's."""
    first = content.ctypes.data // mmap.PAGESIZE
    count = (content.ctypes.data + len(content) - 1) // mmap.PAGESIZE + 1 - first
    content.item(0)  # so that a page map which tells the truth must show a file's page
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as file:
            pages = np.frombuffer(os.pread(file.fileno(), 8 * count, 8 * first), np.uint64)
    except OSError:
        return False
    is_files, is_there = pages & _OF_A_FILE != 0, pages & (_SWAPPED | _PRESENT) != 0
    return len(pages) == count and bool(is_files[0] and (is_files | ~is_there).all())
