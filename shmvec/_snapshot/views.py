"""Arrays that share memory with other parts of a state come back sharing it, or are refused.

A view of a plain array needs nothing from here. For the rest, a first pickling notes where each
array lies, and a second one writes those that meet as views of one `Region`.
"""

from __future__ import annotations

import collections
import ctypes
import gc
import operator
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from shmvec._base.objects.faithful import Memory
from shmvec._base.trees import Array, is_tensor

_ALIGNMENT = 16
_OF_DICTS = {
    type(getattr(kind(), name)()): operator.methodcaller(name)
    for kind in (dict, collections.OrderedDict)
    for name in ("keys", "values", "items")
}


class Region(NamedTuple):
    start: int
    end: int
    source: object  # unpickles as these bytes


class Inside:
    """Unpickles as the bytes of one of a simulator's arrays."""

    def __init__(self, simulator: object, name: str) -> None:
        self._arguments = simulator, name

    def __reduce__(self) -> tuple[Any, ...]:
        return _inside, self._arguments


def reduce(obj: Any) -> tuple[Any, ...] | None:
    """Return how to pickle a view of a dict, a record or some objects, which pickle would copy."""
    kind = type(obj)
    if kind in _OF_DICTS or kind is types.MappingProxyType:
        return _OF_DICTS.get(kind, kind), tuple(gc.get_referents(obj))
    table = obj.base if kind is np.void and not obj.dtype.hasobject else None
    if type(table) is np.ndarray and table.flags.forc:
        offset = np.asarray(obj).ctypes.data - table.ctypes.data
        return operator.getitem, (np.ndarray((), obj.dtype, table, offset), ())
    base = obj.base if kind is np.ndarray and obj.dtype == object and obj.size else None
    if type(base) is np.ndarray and base.dtype == object and base.flags.forc:
        first = (obj.ctypes.data - base.ctypes.data) // obj.itemsize
        return _of_objects, (base, first, obj.shape, obj.strides)
    return None


def _of_objects(base: Array, first: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Array:
    return np.ndarray(shape, object, base, first * base.itemsize, strides)


def bounds(array: Array) -> tuple[int, int]:
    start = array.ctypes.data
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    low, high = sum(x for x in reaches if x < 0), sum(x for x in reaches if x > 0)
    return start + low, start + high + array.itemsize


def owner_of(array: Array) -> Any:
    """Return what keeps an array's memory alive."""
    found: Any = array
    while True:
        if isinstance(found, memoryview):
            found = found.obj
        elif isinstance(found, np.ndarray) and found.flags.owndata:
            return found
        elif isinstance(found, np.ndarray) or type(found).__name__ == "DummyArray":  # as_strided's
            found = found.base
        else:
            return found


def overlaps(spans: Iterable[tuple[int, int]]) -> list[Region]:
    """Return a region for each stretch of memory in which several spans meet."""
    stretches: list[list[int]] = []
    for start, end in sorted(spans):
        if stretches and start < stretches[-1][1]:
            stretches[-1][1:] = max(end, stretches[-1][1]), stretches[-1][2] + 1
        else:
            stretches.append([start, end, 1])
    regions = []
    for start, end, _ in filter(lambda stretch: stretch[2] > 1, stretches):
        start -= start % _ALIGNMENT
        content = np.ctypeslib.as_array((ctypes.c_uint8 * (end - start)).from_address(start))
        regions.append(Region(start, end, Memory(content)))
    return regions


def in_simulator(array: Array, saved: dict[int, Any]) -> Region | None:
    """Return where an array lies in one of the `saved` objects, or None if it is in none."""
    owner = owner_of(array)
    if isinstance(owner, np.ndarray | bytes) or is_tensor(owner):
        return None
    if type(owner).__name__ == "PyCapsule":  # MuJoCo's arrays do not say whose they are
        suspects = [obj for obj in saved.values() if is_mujocos(obj)]
    elif id(owner) in saved:
        suspects = [owner]
    elif owner is None or _is_from_same_extension(owner, saved.values()):
        suspects = [None]
    else:
        suspects = []
    region = region_in(array, suspects)
    if suspects and region is None:
        raise TypeError("it is a view of another object's memory, and would come back as a copy")
    return region


def region_in(array: Array, simulators: Iterable[object]) -> Region | None:
    low, high = bounds(array)
    for simulator in simulators:
        for name in dir(type(simulator)):
            part = getattr(simulator, name, None) if not name.startswith("_") else None
            if type(part) is np.ndarray and part.size and part.flags.c_contiguous:
                start, end = bounds(part)
                if start <= low and high <= end:
                    return Region(start, end, Inside(simulator, name))
    return None


def is_mujocos(obj: object) -> bool:
    return _module_of(obj) == "mujoco._structs"


def _is_from_same_extension(owner: object, others: Iterable[object]) -> bool:
    """A view of a simulator's part may name the part as its owner."""
    module = _module_of(owner)
    is_plain = module.partition(".")[0] in ("builtins", "ctypes", "shmvec", "numpy", "mmap")
    return not is_plain and any(_module_of(obj) == module for obj in others)


def _module_of(obj: object) -> str:
    return str(getattr(type(obj), "__module__", ""))


def _inside(simulator: object, name: str) -> Array:
    part: Array = getattr(simulator, name)
    return part.reshape(-1).view(np.uint8)
