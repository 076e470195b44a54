"""Pickle an object as it is, where its class's own way would lose something.

`EzPickle` builds a new env, a view forgets what it is a view of, and a lock does not pickle at all.
"""

from __future__ import annotations

import contextlib
import importlib
import io
import mmap
import sys
import threading
import types
from typing import Any, Final

import numpy as np
from gymnasium.utils import EzPickle

from shmvec._base.objects import pickling, script
from shmvec._base.objects.pickling import Call, Reduction, State
from shmvec._base.trees import Array, is_tensor

LOCKS: Final = type(threading.Lock()), type(threading.RLock())
_LARGEST_BASE_BYTES = 1 << 26  # a view of more than this leaves the rest behind


class FaithfulPickler(pickling.Pickler):
    """The content of each array and tensor is a `Memory`, which a subclass may store elsewhere."""

    renews_locks = True

    def __init__(self, file: io.BytesIO, known: pickling.Known | None = None) -> None:
        super().__init__(file, False, known)
        self._memories: dict[tuple[int, int], Memory] = {}

    def reducer_override(self, obj: object) -> Reduction:
        kind = type(obj)
        if type(obj) is np.ndarray and not obj.dtype.hasobject and obj.size:
            return self._reduce_array(obj)
        if type(obj) is Memory:
            return _writable, (obj.content.tobytes(),)
        if kind.__name__ == "TypedStorage" and (reduced := self._reduce_storage(obj)):
            return reduced
        if kind in LOCKS and self.renews_locks:
            return _new_lock, (kind is LOCKS[1],)
        if type(obj) is types.CellType:
            with contextlib.suppress(ValueError):
                return _new_cell, (), (obj.cell_contents,), None, None, _fill_cell
            return _new_cell, ()
        if is_plain_class(kind) and self.ignores_hooks(kind):
            return object.__new__, (kind,), state_of(obj), None, None, pickling.set_attributes
        return super().reducer_override(obj)

    def ignores_hooks(self, kind: type) -> bool:
        """Return whether a class's instances are pickled by their attributes alone."""
        return issubclass(kind, EzPickle)

    def _memory_of(self, content: Array) -> Memory:
        return self._memories.setdefault((content.ctypes.data, len(content)), Memory(content))

    def _reduce_array(self, array: Array) -> Reduction:
        owner = array
        while type(owner.base) is np.ndarray and owner.base.nbytes <= _LARGEST_BASE_BYTES:
            owner = owner.base
        if not owner.flags.forc or owner.dtype.hasobject:
            owner = array if array.flags.forc else np.ascontiguousarray(array)
            view = owner
        else:
            view = array
        memory = self._memory_of(owner.ravel("K").view(np.uint8))
        layout = view.shape, view.dtype, view.ctypes.data - owner.ctypes.data, view.strides
        return _array, (memory, *layout, array.flags.writeable)

    def _reduce_storage(self, typed: object) -> Reduction | None:
        """By its attributes, as each of its methods warns that the class is deprecated."""
        torch, parts = sys.modules["torch"], vars(typed)
        (untyped,) = (x for x in parts.values() if isinstance(x, torch.UntypedStorage))
        if untyped.device.type != "cpu":
            return None
        content = torch.empty(0, dtype=torch.uint8).set_(untyped)
        # Not through `numpy()`, which would forbid resizing the original for good.
        memory = self._memory_of(np.from_dlpack(content) if len(content) else np.zeros(0, np.uint8))
        memory.storage = memory.storage or Call(_untyped_storage, memory)
        return _typed_storage, (memory.storage, parts["dtype"])


class Segment(mmap.mmap):
    """A pool's shared memory. An array in it that a user holds was lent, and is the user's own."""


class Memory:
    """The bytes behind some arrays or tensors. It unpickles as a writable array."""

    def __init__(self, content: Array) -> None:
        self.content = content
        self.storage: Call | None = None  # if tensors lie in it


def is_plain_class(kind: type) -> bool:
    """Return whether its instances begin blank, and have all their state in attributes."""
    return kind.__new__ is object.__new__  # type: ignore[comparison-overlap]


def slot_names(kind: type) -> list[str]:
    names = []
    for cls in kind.__mro__ if hasattr(kind, "__slots__") else ():
        declared = cls.__dict__.get("__slots__", ())
        for name in (declared,) if isinstance(declared, str) else declared:
            if name.startswith("__") and not name.endswith("__"):
                names.append(f"_{cls.__name__.lstrip('_')}{name}")
            elif name not in ("__dict__", "__weakref__"):
                names.append(name)
    return names


def state_of(obj: object) -> State:
    """Return an object's attributes and slots."""
    slots = {}
    for name in slot_names(type(obj)):
        with contextlib.suppress(AttributeError):
            slots[name] = object.__getattribute__(obj, name)
    return _dict_of(obj), slots


def _dict_of(obj: object) -> dict[str, object] | None:
    try:
        return object.__getattribute__(obj, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return None


def attributes_of(obj: object) -> dict[str, Any]:
    space, slots = state_of(obj)
    return {**(space or {}), **slots}


def is_sentinel(obj: object) -> bool:
    """Return whether an object has nothing but its identity."""
    return is_plain_class(type(obj)) and not _dict_of(obj) and not state_of(obj)[1]


def is_users_class(kind: type) -> bool:
    module = kind.__module__
    return module == "__main__" or script.is_users_module(sys.modules.get(module))


def tie_to_other_processes(obj: object) -> str | None:
    """Return what an object is, if a copy would quietly stop being the same thing."""
    found: Any = obj
    if type(found).__module__ == "multiprocessing.connection":
        return "a pipe"
    if is_tensor(found):
        return "a shared tensor" if found.device.type == "cpu" and found.is_shared() else None
    memory = _memory_beneath(obj)
    is_mapped = isinstance(memory, mmap.mmap) and not isinstance(memory, Segment)
    if (is_mapped and not is_copied_on_write(obj)) or hasattr(memory, "_wrapper"):  # a RawArray's
        return "shared or mapped memory"
    return None


def is_copied_on_write(obj: object) -> bool:
    """Return whether an array is a private mapping of a file, which only a `repr` tells."""
    memory = _memory_beneath(obj)
    return isinstance(memory, mmap.mmap) and "ACCESS_COPY" in mmap.mmap.__repr__(memory)


def _memory_beneath(obj: object) -> object:
    found: object = obj if issubclass(type(obj), np.ndarray) else None
    while isinstance(found, np.ndarray | memoryview):
        found = found.base if isinstance(found, np.ndarray) else found.obj
    return found


def _writable(content: bytes) -> Array:
    return np.frombuffer(content, np.uint8).copy()


def _array(
    memory: Array,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    offset: int,
    strides: tuple[int, ...],
    writeable: bool,
) -> Array:
    array: Array = np.ndarray(shape, dtype, memory, offset, strides)
    array.flags.writeable = writeable
    return array


def _untyped_storage(memory: Array) -> object:
    torch = importlib.import_module("torch")
    storage = torch.from_numpy(memory).untyped_storage()
    return storage.clone() if memory.flags.owndata else storage  # a clone can be resized


def _typed_storage(untyped: object, dtype: object) -> object:
    return sys.modules["torch"].TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)


def _new_lock(reentrant: bool) -> object:
    return threading.RLock() if reentrant else threading.Lock()


def _new_cell() -> types.CellType:
    return types.CellType()


def _fill_cell(cell: types.CellType, state: tuple[object]) -> None:
    cell.cell_contents = state[0]


def reduce_function(function: types.FunctionType, space: object) -> Reduction:
    """Return the reduction of a function whose globals are to be whatever `space` unpickles as."""
    names = ["__defaults__", "__kwdefaults__", "__qualname__", "__module__", "__doc__"]
    # From Python 3.14 on, hints are evaluated only when they are read, which may fail.
    names += ["__annotate__" if getattr(function, "__annotate__", None) else "__annotations__"]
    names += ["__type_params__"] if getattr(function, "__type_params__", ()) else []
    state = vars(function), {name: getattr(function, name) for name in names}
    parts = function.__code__, space, function.__name__, function.__closure__
    return _new_function, parts, state, None, None, pickling.set_attributes


def _new_function(
    code: types.CodeType,
    space: dict[str, object],
    name: str,
    closure: tuple[types.CellType, ...] | None,
) -> object:
    return types.FunctionType(code, space, name, None, closure)
