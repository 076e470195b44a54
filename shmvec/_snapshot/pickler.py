"""Pickle a layer's state for another process that runs the same code.

Code, a module's objects and the layers themselves go by name. Large arrays go to the blobs.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
import pickle
import sys
import tempfile
import types
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np

from shmvec._data import pickling, script
from shmvec._data.faithful import (
    FaithfulPickler,
    Memory,
    is_sentinel,
    reduce_function,
    tie_to_other_processes,
)
from shmvec._data.trees import Array
from shmvec._inherit.array_file import LARGE_BYTES, ArrayFile, Place
from shmvec._snapshot.stored import Blobs

_MAPPED_BYTES = 1 << 20  # from here on, envs that load one array share its pages


class _Globals:
    def __init__(self, module: str) -> None:
        self.module = module


class StatePickler(FaithfulPickler):
    def __init__(self, file: io.BytesIO, layers: Sequence[object], blobs: Blobs) -> None:
        super().__init__(file)
        self._blobs = blobs
        self._names = {id(layer): ("layer", at) for at, layer in enumerate(layers)}
        self._homes = _users_objects(len(sys.modules))
        self._stored: dict[int, tuple[object, ...]] = {}

    def persistent_id(self, obj: Any) -> tuple[object, ...] | None:
        kind = type(obj)
        if kind is bytes and len(obj) >= LARGE_BYTES:
            return "bytes", self._blobs.put(obj)
        if script.is_plain_atom(obj) or kind is tuple:
            return None
        if kind is Memory and len(obj.content) >= LARGE_BYTES:
            if id(obj) not in self._stored:  # the number tells two equal arrays apart
                self._stored[id(obj)] = (
                    "array",
                    self._blobs.put(obj.content.data),
                    len(self._stored),
                )
            return self._stored[id(obj)]
        if kind is _Globals:
            return "globals", obj.module
        if id(obj) in self._names:
            return self._names[id(obj)]
        if (home := self._homes.get(id(obj))) and not isinstance(obj, type | types.FunctionType):
            with contextlib.suppress(KeyError):
                if _attribute(*home) is obj:
                    return "attribute", *home
        return _home_of_sentinel(obj) if is_sentinel(obj) else None

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if issubclass(kind, type) and (
            obj.__module__ == "__main__" or "<locals>" in obj.__qualname__
        ):
            known = any(obj is each for each in pickling.known_objects)
            return _find_class, (
                obj.__module__,
                obj.__qualname__,
                None if known else _by_value(obj),
            )
        if (reason := tie_to_other_processes(obj)) and kind is not np.memmap:
            raise TypeError(f"it is {reason}")
        if kind.__name__ == "MujocoRenderer":  # its windows are made again when needed
            state = vars(obj) | {"viewer": None, "_viewers": {}}
            return object.__new__, (kind,), state, None, None, pickling.set_attributes
        reduced = super().reducer_override(obj)
        if kind is types.FunctionType and reduced is not NotImplemented:
            space = obj.__globals__
            if space is script.shared_globals() or script.is_module_space(space):
                return reduce_function(obj, _Globals(space["__name__"]))
        return reduced


class BlobReader:
    """For one restore: each blob is opened once, and a large array is mapped for each env."""

    def __init__(self, blobs: Blobs) -> None:
        self.get = functools.cache(blobs.get)
        self._file: IO[bytes] | None = None
        self._places: dict[bytes, Place] = {}

    def array(self, key: bytes) -> Array:
        content = np.frombuffer(self.get(key), np.uint8)
        if len(content) < _MAPPED_BYTES:
            return content.copy()
        self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
        arrays = ArrayFile(self._file.fileno())
        if key not in self._places:
            self._places[key] = arrays.place(content)
        return arrays.reader()(self._places[key])

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


class StateUnpickler(pickle.Unpickler):
    def __init__(self, recipe: list[bytes], layers: Sequence[object], reader: BlobReader) -> None:
        super().__init__(io.BytesIO(b"".join(map(reader.get, recipe))))
        self._layers, self._reader = layers, reader
        self._arrays: dict[int, Array] = {}

    def persistent_load(self, reference: tuple[Any, ...]) -> object:
        match reference:
            case "layer", at:
                return self._layers[at]
            case "bytes", key:
                return self._reader.get(key)
            case "array", key, number:
                if number not in self._arrays:
                    self._arrays[number] = self._reader.array(key)
                return self._arrays[number]
            case "globals", module:
                return _space_of(module)
        return _attribute(*reference[1:])


@functools.lru_cache(maxsize=1)
def _users_objects(_modules_loaded: int) -> dict[int, tuple[str, tuple[str, ...]]]:
    return script.module_objects(libraries=False)


def _space_of(module: str) -> dict[str, Any]:
    if module == "__main__" and len(script.shared_globals()) > 1:
        return script.shared_globals()
    return vars(importlib.import_module(module))


def _attribute(module: str, names: tuple[str, ...]) -> object:
    found = _space_of(module)[names[0]]
    return vars(found)[names[1]] if names[1:] else found


def _home_of_sentinel(obj: object) -> tuple[object, ...] | None:
    for module in ("__main__", type(obj).__module__):
        for name, value in list(_space_of(module).items()) if module in sys.modules else ():
            if value is obj:
                return "attribute", module, (name,)
    return None


@functools.lru_cache(maxsize=256)
def _by_value(cls: type) -> bytes | None:
    with contextlib.suppress(Exception):
        return pickling.dumps_by_value(cls)
    return None


def _find_class(module: str, name: str, by_value: bytes | None) -> object:
    """Return this process's class of that name, which no import can give."""
    for cls in _classes_by_preference():
        if getattr(cls, "__qualname__", None) == name and cls.__module__ == module:
            return cls
    if by_value is None:
        raise ImportError(f"the class {name} is unknown here")
    return pickling.loads(by_value)


def _classes_by_preference() -> Iterator[type]:
    yield from pickling.known_objects
    yield from (x for x in list(_space_of("__main__").values()) if issubclass(type(x), type))
    waiting: list[type] = [object]
    while waiting:  # the newest first
        yield (cls := waiting.pop())
        waiting += type.__subclasses__(cls)
