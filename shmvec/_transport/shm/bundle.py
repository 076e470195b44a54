"""The factories of a pool, packed so that each env gets a copy of its own of what they capture.

That is what an env would have in a process of its own. What is large is packed only once: each env
maps an array copy-on-write, and gets a shallow copy of a container.
"""

from __future__ import annotations

import copy
import ctypes
import io
import mmap
import os
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shmvec._data import pickling, script
from shmvec._data.trees import is_tensor
from shmvec._errors import from_signal_handler
from shmvec._group.building import FactoryNotPortableError

_LARGE_BYTES = 1 << 20
_LARGE_LENGTH = 10_000
_MAX_COPIED_BYTES = 1 << 30  # a fork shares a larger array as it is
_CONTAINERS = (list, dict, set, tuple, frozenset, str, bytes)
_ATOMS = frozenset({int, float, bool, type(None)})
_HANDLES = ("multiprocessing.", "socket", "_socket", "_io", "mmap", "_thread", "tempfile")

_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_LIBC.mmap.restype = ctypes.c_ssize_t

Factory = Callable[[], Any]


class Bundle:
    """`bundle[env_id]` is a fresh copy of that env's factory, once `open` has been called.

    For a fork, classes, code and whatever belongs to the caller's process stay as they are. For a
    clean start, the bundle is pickled, and a factory that needs the caller's process is refused.
    A fork that the user chose makes no `copies`.
    """

    def __init__(
        self, factories: Sequence[Factory], forks: bool, arrays: int, copies: bool
    ) -> None:
        self._copies = copies
        self._broken: Exception | None = None
        self.modules: set[str] = set()  # that the factories refer to
        self.words: set[str] = set()  # their names and strings, among which may be an env's id
        self._scanned: set[types.CodeType] = set()
        self._forks = forks
        self._arrays, self._array_bytes = arrays, 0  # a file of the large arrays
        self._places: dict[Any, tuple[int, Any]] = {}
        self._objects: list[Any] = []
        self._pickled_objects: list[bytes] = []
        self.known = pickling.Known({}, script.Snapshot())
        self._numbers: dict[int, int] = {}
        for value in list(script.own_globals().values()) if forks else ():
            if isinstance(value, type):
                self._keep(value)
        by_identity: dict[int, bytes | Factory] = {}
        for env_id, factory in enumerate(factories):
            if id(factory) not in by_identity:
                by_identity[id(factory)] = self._pack(env_id, factory)
        self._packed = [by_identity[id(factory)] for factory in factories]
        self._places = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_objects": [], "known": None, "_scanned": set()}

    def open(self) -> None:
        """In the template, after its imports."""
        try:
            for data in self._pickled_objects:
                self._objects.append(pickling.loads(data, self._resolve))
        except Exception as error:
            self._broken = error
        self._pickled_objects = []
        pickling.known_objects[:] = self._objects

    def __getitem__(self, env_id: int) -> Any:
        if self._broken is not None:
            raise self._broken
        packed = self._packed[env_id]
        if not isinstance(packed, bytes):
            return packed
        copies: dict[Any, Any] = {}  # so that two references to one object stay that

        def resolve(reference: Any) -> Any:
            if reference not in copies:
                copies[reference] = self._resolve(reference)
            return copies[reference]

        return pickling.loads(packed, resolve)

    def _pack(self, env_id: int, factory: Factory) -> bytes | Factory:
        try:
            return self._dumps(factory, None) if self._copies else factory
        except Exception as error:
            if from_signal_handler(error):
                raise
            if self._forks:
                return factory
            message = f"the factory of env {env_id} cannot be pickled: {error}"
            raise FactoryNotPortableError(message) from error

    def _dumps(self, value: Any, root: Any) -> bytes:
        file = io.BytesIO()
        pickler = _Pickler(file, False, pickling.Known({}, self.known.script))
        pickler.refer, pickler.forks, pickler.root = self.refer, self._forks, root
        pickler.scan = self.scan
        return pickling.dump_with(pickler, file, value)

    def refer(self, obj: Any, root: Any) -> Any:
        """Return a reference to an object that is not to be pickled here, or else None."""
        kind = type(obj)
        if kind in _ATOMS or obj is root:
            return None
        if kind in _CONTAINERS:
            if kind is str and len(obj) < 100:
                self.words.add(obj)
            if self._forks and kind is dict and obj is _globals_of(obj.get("__name__")):
                return "same", self._keep(obj)
            large = len(obj) >= (_LARGE_BYTES if kind in (str, bytes) else _LARGE_LENGTH)
            return ("copy", self._keep(obj)) if large and root is None else None
        if reason := _tie_to_this_process(obj):
            if not self._forks:
                raise TypeError(f"it holds {reason}, which belongs to this process")
            return "same", self._keep(obj)
        if kind is np.ndarray and obj.nbytes >= _LARGE_BYTES and not obj.dtype.hasobject:
            if self._forks and obj.nbytes > _MAX_COPIED_BYTES:
                return "same", self._keep(obj)
            return self._place(obj)
        if isinstance(obj, type | types.ModuleType | types.FunctionType):
            self.modules.add(obj.__name__ if kind is types.ModuleType else obj.__module__)
        if self._forks:
            return ("same", self._keep(obj)) if _stays_in_a_fork(obj) else None
        if isinstance(obj, type) and (id(obj) in self._numbers or root is None):
            return ("same", self._keep(obj)) if _is_the_scripts(obj) else None
        return None

    def scan(self, function: Any) -> None:
        """Note a function's words, and those of the functions of its own module that it calls."""
        seen = self._scanned
        codes = [] if function.__code__ in seen else [function.__code__]
        while codes:
            code = codes.pop()
            seen.add(code)
            named = [function.__globals__.get(name) for name in code.co_names]
            for value in (*code.co_names, *code.co_consts, *named):
                if getattr(value, "__globals__", None) is function.__globals__:
                    value = value.__code__
                if type(value) is str:
                    self.words.add(value)
                elif type(value) is types.CodeType and value not in seen:
                    codes.append(value)

    def _keep(self, obj: Any) -> int:
        if id(obj) not in self._numbers:
            if not self._forks:
                self._pickled_objects.append(self._dumps(obj, obj))
            self._numbers[id(obj)] = len(self._objects)
            self._objects.append(obj)
            if isinstance(obj, type):
                self.known.numbers[id(obj)] = self._numbers[id(obj)]
                pickling.note_sent(obj)
        return self._numbers[id(obj)]

    def _place(self, array: Any) -> tuple[Any, ...]:
        key = (array.ctypes.data, array.shape, array.strides, array.dtype)
        order = "F" if array.flags.f_contiguous else "C"
        if key not in self._places:
            offset = self._array_bytes
            self._places[key] = offset, array  # held, so that its address means it alone
            self._array_bytes += array.nbytes + -array.nbytes % mmap.ALLOCATIONGRANULARITY
            with open(self._arrays, "r+b", closefd=False) as file:
                file.seek(offset)
                file.write(array.ravel(order).view(np.uint8))
        return "array", self._places[key][0], array.shape, array.dtype, order

    def _resolve(self, reference: tuple[Any, ...]) -> Any:
        if reference[0] != "array":
            found = self._objects[reference[1]]
            return copy.copy(found) if reference[0] == "copy" else found
        _, offset, shape, dtype, order = reference
        memory = _private_map(self._arrays, offset, int(np.prod(shape)) * dtype.itemsize)
        return np.ndarray(shape, dtype, memory, order=order)


class _Pickler(pickling.Pickler):
    refer: Any
    scan: Any
    root: Any
    forks: bool

    def persistent_id(self, obj: Any) -> Any:
        if type(obj) is types.FunctionType:
            self.scan(obj)
        return self.refer(obj, self.root)

    def reducer_override(self, obj: Any) -> Any:
        if not (self.forks and type(obj) is types.FunctionType and "<" in obj.__qualname__):
            return super().reducer_override(obj)
        state = {"__kwdefaults__": obj.__kwdefaults__, "__qualname__": obj.__qualname__}
        parts = (obj.__code__, obj.__globals__, obj.__name__, obj.__defaults__, obj.__closure__)
        return types.FunctionType, parts, (vars(obj) or None, state)


def _globals_of(name: Any) -> Any:
    return getattr(sys.modules.get(name), "__dict__", None) if type(name) is str else None


def _is_the_scripts(cls: type) -> bool:
    return cls.__module__ == "__main__" or "<locals>" in cls.__qualname__


def _stays_in_a_fork(obj: Any) -> bool:
    """Pickling may lose an env's state, and `building.build` copies one that is used twice."""
    if type(obj) is types.FunctionType:
        return "<" not in obj.__qualname__
    if isinstance(obj, type | types.ModuleType | types.CodeType):
        return True
    kind = type(obj)
    is_handle = kind.__module__.startswith(_HANDLES)
    return is_handle or (hasattr(kind, "step") and hasattr(kind, "reset"))


def _tie_to_this_process(obj: Any) -> str | None:
    """Return what an object is, if a pickled copy would quietly stop being the same thing."""
    module = type(obj).__module__
    if module == "multiprocessing.connection":
        return "a pipe"
    if is_tensor(obj):
        return "a shared tensor" if obj.device.type == "cpu" and obj.is_shared() else None
    if isinstance(obj, np.ndarray):
        while isinstance(obj, np.ndarray | memoryview):
            obj = obj.base if isinstance(obj, np.ndarray) else obj.obj
        if isinstance(obj, mmap.mmap) or hasattr(obj, "_wrapper"):  # as a RawArray has
            return "shared or mapped memory"
    return None


class _PrivateMap:
    """Python's own `mmap` would hold a descriptor for each env."""

    def __init__(self, file: int, offset: int, size: int) -> None:
        rights = mmap.PROT_READ | mmap.PROT_WRITE
        self.address = _LIBC.mmap(None, size, rights, mmap.MAP_PRIVATE, file, offset)
        self.size = size
        if self.address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def __del__(self) -> None:
        _LIBC.munmap(ctypes.c_void_p(self.address), ctypes.c_size_t(self.size))


def _private_map(file: int, offset: int, size: int) -> Any:
    mapping = _PrivateMap(file, offset, size)
    memory = (ctypes.c_char * size).from_address(mapping.address)
    vars(memory)["mapping"] = mapping
    return memory
