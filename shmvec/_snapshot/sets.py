"""A set comes back in its order, so that `list(free)[i]` and `pop()` have the same future.

The order follows from all that was ever added and removed, which only CPython's table of slots
tells. Where the items now hash otherwise, as strings do in a new interpreter, no order is theirs.
"""

from __future__ import annotations

import ctypes
from collections.abc import Set as AbstractSet
from typing import Final

import numpy as np

from shmvec._base.objects.pickling import Call
from shmvec._base.trees import Array

# The words of a set, after an object's own. A slot is two: an item's address and its hash.
_FILL, _MASK, _TABLE, _FINGER, _SMALL_TABLE, _WORDS = 0, 2, 3, 5, 6, 22
_SMALL_SLOTS = 8
_REMOVED = -1  # the hash in a slot whose item is gone
IS_KNOWN_LAYOUT: Final = set.__basicsize__ == object.__basicsize__ + 8 * (_WORDS + 1)


def order_of(items: AbstractSet[object]) -> Call:
    """Unpickling it arranges the set, which must be whole by then."""
    head = _head(items)
    slots = _slots(head)
    taken = np.flatnonzero(slots[:, 0])
    layout = len(slots), int(head[_FINGER]), taken.tobytes(), slots[taken, 1].tobytes()
    return Call(_arrange, items, _held_by(items), *layout)


def _arrange(
    items: AbstractSet[object],
    in_order: tuple[object, ...],
    size: int,
    finger: int,
    taken_slots: bytes,
    their_hashes: bytes,
) -> None:
    taken, hashes = np.frombuffer(taken_slots, np.int64), np.frombuffer(their_hashes, np.int64)
    is_held, own = hashes != _REMOVED, {each: each for each in _held_by(items)}
    is_whole = len(in_order) == len(own) and all(each in own for each in in_order)
    if not (IS_KNOWN_LAYOUT and is_whole and hashes[is_held].tolist() == [*map(hash, in_order)]):
        return
    slots = np.zeros((size, 2), np.int64)
    slots[taken, 0], slots[taken, 1] = _mark_of_removal(), hashes
    slots[taken[is_held], 0] = [id(own[each]) for each in in_order]  # the references that it owns
    head, small = _head(items), id(items) + object.__basicsize__ + 8 * _SMALL_TABLE
    new, old_table = head.copy(), int(head[_TABLE])
    new[_FILL], new[_MASK], new[_FINGER] = len(taken), size - 1, finger
    if size == _SMALL_SLOTS:
        new[_TABLE], new[_SMALL_TABLE:] = small, slots.ravel()
    else:
        allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)
        if not (table := allocate(("PyMem_Malloc", ctypes.pythonapi))(slots.nbytes)):
            raise MemoryError
        new[_TABLE] = table
        _slots(new)[:] = slots
    head[:] = new  # all at once, as the garbage collector may look at any other moment
    if old_table != small:
        ctypes.pythonapi.PyMem_Free(ctypes.c_void_p(old_table))


def _held_by(items: AbstractSet[object]) -> tuple[object, ...]:
    """A subclass may iterate over other objects than those in its slots."""
    return tuple(set.__iter__(items) if isinstance(items, set) else frozenset.__iter__(items))  # type: ignore[arg-type]


def _mark_of_removal() -> int:
    emptied = {0}
    emptied.remove(0)
    return int(_slots(_head(emptied))[0, 0])


def _head(items: AbstractSet[object]) -> Array:
    return _words(id(items) + object.__basicsize__, _WORDS)


def _slots(head: Array) -> Array:
    return _words(int(head[_TABLE]), 2 * int(head[_MASK] + 1)).reshape(-1, 2)


def _words(address: int, count: int) -> Array:
    return np.frombuffer(memoryview((ctypes.c_int64 * count).from_address(address)), np.int64)
