"""Find a slot that may be written, and hand a batch over: lent if large, else copied.

Lending rule: a slot is written again only once no array refers to it. Every view, slice,
memoryview or tensor of a lent batch holds a reference to that batch's `base`, so its reference
count tells.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
import threading
import weakref
from typing import Any

import numpy as np

from shmvec._base.trees import Array, Tree
from shmvec._engine.wire.ring import HOME_SLOT, LEND_BYTES, Ring, batch_bytes

_VIEW_SLOTS = 2  # with copy=False, a batch outlives one more step
_LENT_SLOTS = 4
_HUGE_BATCH_BYTES = 64 << 20  # from here on, lend only the two slots that a plain loop needs
_MAP_FIXED = 0x10  # on Linux and macOS alike


def slot_count(observations: Tree, num_envs: int, copy: bool) -> int:
    """Return how many slots a ring needs."""
    sizes = [batch_bytes(leaf, num_envs) for leaf in observations.leaves]
    if copy and max(sizes, default=0) < LEND_BYTES:
        return 1
    return 1 + (_LENT_SLOTS if copy and sum(sizes) < _HUGE_BATCH_BYTES else _VIEW_SLOTS)


class Lender:
    """The caller's side of a ring's observation slots."""

    def __init__(self, ring: Ring, copy: bool, shared_with_forks: bool) -> None:
        self._slots, self._frames, self._size = ring.observations, ring.frames, ring.layout.num_envs
        self._copy = copy
        self._last = HOME_SLOT
        # A base and its reference count while nothing is lent, for each large leaf of each slot.
        self._bases: dict[int, list[list[Any]]] = {
            slot: [[array.base, 0] for array in arrays if _is_large(array)]
            for slot, arrays in enumerate(self._slots)
            if slot != HOME_SLOT
        }
        for entries in self._bases.values():
            for entry in entries:
                entry[1] = sys.getrefcount(entry[0])
        if copy and shared_with_forks and self._bases:
            _lenders.add(self)
            _lendable.update((id(base), base) for each in self._bases.values() for base, _ in each)

    def choose(self) -> int:
        """Return a slot that may be written."""
        if not self._copy:
            return self._last % _VIEW_SLOTS + 1
        for slot in self._bases:  # the lowest is the likeliest to be in cache
            if self.is_free(slot):
                return slot
        return HOME_SLOT

    def is_free(self, slot: int) -> bool:
        for entry in self._bases[slot]:  # noqa: SIM110 - this is on the path of every step
            if sys.getrefcount(entry[0]) != entry[1]:
                return False
        return True

    def hand_over(self, slot: int) -> list[Any]:
        """Return each leaf's batch outside the home slot, or None if it has no fixed shape."""
        self._last = slot
        smallest_lent = LEND_BYTES * self._copy
        return [
            None
            if array is None
            else array.view()
            if array.nbytes >= smallest_lent
            else array.copy()
            for array in self._slots[slot]
        ]

    def hand_over_rows(self, start: int, count: int) -> list[Any]:
        """The same for some rows of the frames, which lie in one slot or in two."""
        slot, at = divmod(start, self._size)
        found: list[Array | None] = []
        for leaf, rows in enumerate(self._slots[slot]):
            if rows is not None and at + count <= self._size:
                rows = rows[at : at + count]
            elif rows is not None:
                bases = rows.base, self._slots[slot + 1][leaf].base
                rows = np.asarray(_Across(self._frames[leaf][start : start + count], bases))
            found.append(rows if rows is None or rows.nbytes >= LEND_BYTES else rows.copy())
        return found

    def free_memory(self) -> list[int]:
        """Return the `id` of each base that is not on loan."""
        return [
            id(entry[0])
            for entries in self._bases.values()
            for entry in entries
            if sys.getrefcount(entry[0]) == entry[1]
        ]


class _Across:
    """The base of a batch that lies in two slots, and holds both."""

    def __init__(self, rows: Array, bases: object) -> None:
        self.__array_interface__, self._bases = rows.__array_interface__, bases


def _is_large(array: Array | None) -> bool:
    return array is not None and array.nbytes >= LEND_BYTES


# A forked child must keep the batches that it inherits, although its parent will reuse their
# slots. So they are copied just before the fork, and the child maps the copies in their place.
_lenders: weakref.WeakSet[Lender] = weakref.WeakSet()
_lendable: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()  # outlives them
_forking = threading.local()


def _copy_lent_memory() -> None:
    free = {key for lender in list(_lenders) for key in lender.free_memory()}
    lent = [memory for key, memory in list(_lendable.items()) if key not in free]
    _forking.copies = [(memory, memory.copy()) for memory in lent]


def _drop_copies() -> None:
    _forking.copies = []


def _make_lent_memory_private() -> None:
    """All are mapped before any is filled, as two slots may meet within a page."""
    for memory, _ in _forking.copies:
        remap = ctypes.CDLL(None).mmap
        remap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
        remap.restype = ctypes.c_void_p
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
        start = memory.ctypes.data - (before := memory.ctypes.data % mmap.PAGESIZE)
        size = before + memory.nbytes
        if remap(start, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0) != start:
            _forking.copies = [each for each in _forking.copies if each[0] is not memory]
    for memory, copy in _forking.copies:
        memory[:] = copy
    _drop_copies()
    _lenders.clear()
    _lendable.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_copy_lent_memory,
        after_in_parent=_drop_copies,
        after_in_child=_make_lent_memory_private,
    )
