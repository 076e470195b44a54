"""Arrays that share memory with other parts of a state come back sharing it, or are refused.

A view of a plain array needs nothing from here. For the rest, a first pickling notes where each
array lies, and a second one writes those that meet as views of one `Region`.
"""

from __future__ import annotations

import collections
import ctypes
import gc
import io
import operator
import sys
import types
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from shmvec._base.objects.faithful import FaithfulPickler, Memory, tie_to_other_processes
from shmvec._base.objects.pickling import Call, Reduction
from shmvec._base.trees import Array, is_tensor
from shmvec._snapshot import names

_ALIGNMENT = 16
_COPIED_VIEWS = (memoryview, *weakref.ProxyTypes)
_OF_DICTS = {
    type(getattr(kind(), name)()): operator.methodcaller(name)
    for kind in (dict, collections.OrderedDict)
    for name in ("keys", "values", "items")
}


class Region(NamedTuple):
    start: int
    end: int
    source: object  # unpickles as these bytes


class CopiedViewError(TypeError):
    def __init__(self, at: int) -> None:
        super().__init__("it is a view of another object's memory, and would come back as a copy")
        self.at = at  # how many dumps came before the one that has it


class ViewPickler(FaithfulPickler):
    """It notes where each array lies, and writes those within the `regions` as views of them."""

    def __init__(self, file: io.BytesIO, regions: Sequence[Region]) -> None:
        super().__init__(file)
        self._regions = regions
        self._of_arrays: set[int] = set()  # the memories, by `id`
        self._detached: list[Array] = []  # views that were saved without their base
        self._may_overlap = False
        self._dumps = 0
        self._borrowed: list[tuple[Array, int]] = []  # arrays whose memory is no array's

    def dump(self, obj: object) -> None:
        super().dump(obj)
        self._dumps += 1

    def shared_regions(self) -> list[Region]:
        """Return the memory that several parts share, but that each has saved for itself."""
        of_tensors = [each for each in self._memories.values() if each.storage]
        if not (of_tensors or self._detached or self._borrowed or self._may_overlap):
            return []
        of_both = [each for each in of_tensors if id(each) in self._of_arrays]
        contents = [each.content for each in (*self._memories.values(), *of_both)]
        spans = (_bounds(x) for x in (*contents, *self._detached) if x.size)
        return self._in_simulators(of_tensors if "mujoco" in sys.modules else []) + _overlaps(spans)

    def _in_simulators(self, of_tensors: list[Memory]) -> list[Region]:
        if not (of_tensors or self._borrowed):
            return []
        saved = {key: obj for key, (_, obj) in self.memo.copy().items()}
        mujocos = list(filter(is_mujocos, saved.values()))
        found = [region_in(each.content, mujocos) for each in of_tensors if each.content.size]
        for array, at in self._borrowed:
            suspects = _possible_owners(array, saved, mujocos)
            found.append(region_in(array, suspects))
            if suspects and found[-1] is None:
                raise CopiedViewError(at)
        return list(filter(None, found))

    def _reduce_memory(self, memory: Memory) -> Reduction:
        region = self._region_of(memory)
        return _view(memory.content, region) if region else super().reducer_override(memory)

    def _reduce_array(self, array: Array) -> Reduction:
        if self._regions and (region := self._region_of(array)):
            return _view(array, region)
        reduced = super()._reduce_array(array)
        memory = reduced[1][0]
        self._of_arrays.add(id(memory))
        if not (array.flags.owndata and array.flags.forc):
            if not np.may_share_memory(array, memory.content):
                self._detached.append(array)
            owner = _owner_of(array)
            self._may_overlap |= getattr(owner, "nbytes", 0) != len(memory.content)
            if not isinstance(owner, np.ndarray):
                self._borrowed.append((array, self._dumps))
        return reduced

    def _region_of(self, obj: Array | Memory) -> Region | None:
        array = obj.content if isinstance(obj, Memory) else obj
        if not self._regions or not array.size or any(x.source is obj for x in self._regions):
            return None
        low, high = _bounds(array)
        return next((x for x in self._regions if x.start <= low and high <= x.end), None)

    def _refuse_copies(self, obj: object) -> None:
        kind = type(obj)
        if (reason := tie_to_other_processes(obj)) and kind is not np.memmap:
            raise TypeError(f"it is {reason}")
        is_copied = kind in _COPIED_VIEWS
        # An array of a subclass pickles itself, and so cannot join a region.
        is_subclass = issubclass(kind, np.ndarray) and kind is not np.ndarray and not reason
        if is_subclass and (array := cast(Array, obj)).size:
            self._detached.append(array)
            is_copied = self._region_of(array) is not None
        if is_copied:
            raise TypeError("it is a view that would come back as a copy")


def _view(array: Array, region: Region) -> Reduction:
    layout = array.shape, array.dtype, array.ctypes.data - region.start, array.strides
    return names.named("array"), (region.source, *layout, array.flags.writeable)


def reduce(obj: object) -> Reduction | None:
    """Return how to pickle a view of a dict, a record or some objects, which pickle would copy."""
    kind = type(obj)
    if kind in _OF_DICTS or kind is types.MappingProxyType:
        return _OF_DICTS.get(kind, kind), tuple(gc.get_referents(obj))
    if kind not in (np.void, np.ndarray):
        return None
    view = cast(Array, obj)
    if type(base := view.base) is not np.ndarray or not base.flags.forc:
        return None
    if kind is np.void and not view.dtype.hasobject:
        offset = np.asarray(view).ctypes.data - base.ctypes.data
        return operator.getitem, (np.ndarray((), view.dtype, base, offset), ())
    if kind is np.ndarray and view.dtype == base.dtype == object and view.size:
        first = (view.ctypes.data - base.ctypes.data) // view.itemsize
        return _of_objects, (base, first, view.shape, view.strides)
    return None


def _of_objects(base: Array, first: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Array:
    return np.ndarray(shape, object, base, first * base.itemsize, strides)


def _bounds(array: Array) -> tuple[int, int]:
    start = array.ctypes.data
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    low, high = sum(x for x in reaches if x < 0), sum(x for x in reaches if x > 0)
    return start + low, start + high + array.itemsize


def _owner_of(array: Array) -> object:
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


def _overlaps(spans: Iterable[tuple[int, int]]) -> list[Region]:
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


def _possible_owners(array: Array, saved: dict[int, object], mujocos: list[object]) -> list[object]:
    """Return the `saved` objects in which it may lie. None stands for one that cannot be found."""
    owner = _owner_of(array)
    if isinstance(owner, np.ndarray | bytes) or is_tensor(owner):
        return []
    if type(owner).__name__ == "PyCapsule":  # MuJoCo's arrays do not say whose they are
        return mujocos
    if id(owner) in saved:
        return [owner]
    return [None] if owner is None or _is_from_same_extension(owner, saved.values()) else []


def region_in(array: Array, simulators: Iterable[object]) -> Region | None:
    low, high = _bounds(array)
    for simulator in simulators:
        for name in dir(type(simulator)):
            part = getattr(simulator, name, None) if not name.startswith("_") else None
            if type(part) is np.ndarray and part.size and part.flags.c_contiguous:
                start, end = _bounds(part)
                if start <= low and high <= end:
                    return Region(start, end, Call(_inside, simulator, name))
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
