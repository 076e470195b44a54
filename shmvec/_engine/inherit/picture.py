"""Sum up a library's data, in a way that two processes agree on unless it has been changed."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import gc
import hashlib
import io
import logging
import os
import random
import sys
import threading
import types
from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np
from gymnasium.envs import registration

from shmvec._base.envs.generators import NUMPY, PYTHON
from shmvec._base.errors import from_signal_handler
from shmvec._base.objects import script
from shmvec._base.objects.faithful import state_of
from shmvec._base.objects.installed import package_of, package_of_class
from shmvec._engine.inherit.paths import MISSING, Path, held_by
from shmvec._engine.inherit.reach import BYSTANDERS, RUNTIMES, is_known

_Key = TypeVar("_Key")
_DEEPEST = 10
_HOLDING_CODE = {classmethod, staticmethod, property, types.MethodType, functools.partial}
_OUTLETS = (io.IOBase, logging.Logger, logging.Handler, threading.Thread)
_FIRST_REGISTRY = registration.registry  # a clean template gets another
_WITH_CACHE = type(functools.cache(int))
# By package: objects that each process has of its own, and those whose state is not Python's.
_OF_THE_PROCESS = (BYSTANDERS - {"__main__"}) | {
    *("_thread", "threading", "queue", "asyncio", "concurrent", "selectors", "socket"),
    *("os", "subprocess", "tempfile", "importlib", "typing", "weakref", "_weakrefset"),
    "absl",  # its flags travel by settings.py
}
_NATIVE = frozenset({"ctypes", "_ctypes", "mmap", "multiprocessing", "sqlite3"})
_WRITTEN_IN_C = 1 << 8  # among a class's flags, as only such a class is immutable


def _has_no_path(owner: type | types.ModuleType) -> bool:
    """Return whether a library has made this class or module where `attributes` cannot find it."""
    if not isinstance(owner, type):
        return vars(owner).get("__name__") not in sys.modules
    home = str(vars(owner).get("__module__"))
    if home not in sys.modules or is_known(home) or is_users_code(owner):
        return False
    with contextlib.suppress(TypeError):  # its name leads through something without attributes
        return Path(home, tuple(owner.__qualname__.split("."))).value() is not owner
    return True


def _is_ours(function: types.FunctionType) -> bool:
    return str(function.__globals__.get("__name__")).startswith("shmvec.")


def is_users_code(value: object) -> bool:
    """Return whether a library can hold this only because someone has put it there."""
    if type(value) in _HOLDING_CODE:
        return any(map(is_users_code, gc.get_referents(value)))
    if type(value) is types.FunctionType:
        name = str(value.__globals__.get("__name__"))
    else:
        kind = value if issubclass(type(value), type) else type(value)
        name = str(getattr(kind, "__module__", "builtins"))
    if name == "builtins" or package_of(name) in RUNTIMES:  # most are, and this is quicker
        return False
    return name in ("__main__", "unittest.mock") or script.is_users_module(sys.modules.get(name))


class Painter:
    """It notes what it could not see into."""

    def __init__(self) -> None:
        self.met_native = self.met_cache = False
        self._opened: set[int] = set()  # by `id`, as is the next
        self._too_deep: set[int] = set()
        self._done: dict[tuple[int, int], tuple[object, str]] = {}
        # These are the process's own, or travel in another way.
        registries = _FIRST_REGISTRY, registration.registry
        self._left_out = set(map(id, (sys.modules, sys.path, sys.argv, *registries, PYTHON, NUMPY)))

    def digest(self, value: object, depth: int = 0) -> str:
        if type(value) in script.ATOMS or type(value) is complex:
            return hex(value) if type(value) is int else repr(value)  # `repr` refuses a long one
        if type(value) is types.FunctionType and _is_ours(value):
            value = vars(value).get("__wrapped__", value)  # an adapter's wrapper changes no env
        if (key := (id(value), depth)) not in self._done:
            (self._opened if depth < _DEEPEST else self._too_deep).add(id(value))
            try:
                parts = list(self._parts(value, depth + 1)) if depth < _DEEPEST else []
            except Exception as error:  # such as a tensor on a GPU, or a proxy of nothing
                if from_signal_handler(error):
                    raise
                parts, self.met_native = [], True
            text = "\0".join(parts).encode(errors="backslashreplace")
            self._done[key] = value, hashlib.blake2b(text, digest_size=8).hexdigest()
        return self._done[key][1]

    def missed_some(self) -> bool:
        """Return whether anything has lain too deep since the last call. A cycle does not count."""
        missed, self._too_deep = self._too_deep - self._opened, set()
        return bool(missed)

    def _parts(self, value: object, depth: int) -> Iterator[str]:
        kind = type(value)
        package = package_of_class(kind)
        if id(value) in self._left_out or issubclass(kind, _OUTLETS):
            return
        yield kind.__name__
        if type(value) is types.FunctionType:
            yield from self._function(value, depth)
        elif issubclass(kind, type | types.ModuleType):
            yield str(getattr(value, "__name__", ""))
            if _has_no_path(value):  # type: ignore[arg-type]
                yield from self._entries(held_by(value), depth)
        elif issubclass(kind, threading.local):
            yield from self._entries(vars(value), depth)
        elif package in _NATIVE:
            self.met_native = True
        elif package not in _OF_THE_PROCESS:
            yield from self._content(value, depth)

    def _function(self, function: types.FunctionType, depth: int) -> Iterator[str]:
        code = function.__code__
        yield f"{code.co_filename}:{code.co_firstlineno}:{code.co_name}"
        if function.__globals__ is vars(functools) and "registry" in vars(function):
            # Of a `singledispatch`. What a library adds to it comes with that library's types.
            own = vars(function)["registry"]
            yield from self._entries({x: own[x] for x in own if is_users_code(own[x])}, depth)
            return
        yield from self._each(function.__defaults__ or (), depth)
        yield from self._entries({**(function.__kwdefaults__ or {}), **vars(function)}, depth)
        for cell in function.__closure__ or ():
            yield from self._each(gc.get_referents(cell), depth)

    def _content(self, value: object, depth: int) -> Iterator[str]:
        kind = type(value)
        if type(value) is _WITH_CACHE:
            self.met_cache |= bool(value.cache_info().currsize)
            yield self.digest(value.__wrapped__, depth)
            return
        if issubclass(kind, os.PathLike):
            yield os.fspath(value)  # type: ignore[call-overload]
            return
        if type(value) is contextvars.ContextVar:
            yield self.digest(value.get(MISSING), depth)
            return
        own, slots = state_of(value)
        if own and "__wrapped__" in own and package_of(kind.__module__) in RUNTIMES:
            yield self.digest(own["__wrapped__"], depth)  # the rest is what it has compiled
            return
        yield from self._entries({**(own or {}), **slots}, depth)
        if issubclass(kind, dict):
            if not script.is_module_space(value):  # type: ignore[arg-type]
                yield from self._entries(value, depth)  # type: ignore[arg-type]
        elif issubclass(kind, set | frozenset):
            yield from sorted(self._each(gc.get_referents(value), depth))
        elif issubclass(kind, random.Random):
            yield self.digest(super(random.Random, value).getstate(), depth)  # type: ignore[misc]
        elif issubclass(kind, np.random.BitGenerator):
            yield self.digest(value.state, depth)  # type: ignore[attr-defined]
        elif hasattr(kind, "__array__") and package_of(kind.__module__) in RUNTIMES:
            yield from self._array(value, depth)
        elif kind.__new__ is not object.__new__ and not hasattr(kind, "gi_frame"):
            yield from self._built_in(value, depth)
        elif kind.__flags__ & _WRITTEN_IN_C:  # such as a compiled function, a pattern or a dtype
            yield _shown(value)

    def _array(self, value: object, depth: int) -> Iterator[str]:
        array = np.asarray(value)
        yield f"{array.dtype}{array.shape}"
        if array.dtype.hasobject:
            yield from self._each(array.flat, depth)
        else:
            yield hashlib.blake2b(array.ravel().view(np.uint8).data).hexdigest()

    def _built_in(self, value: object, depth: int) -> Iterator[str]:
        """Of a list, a method, a date and their like."""
        held = [each for each in gc.get_referents(value) if each is not type(value)]
        yield from self._each(held, depth)
        if not any(type(each) is not dict or each for each in held):
            yield _shown(value)

    def _entries(self, table: dict[_Key, object], depth: int) -> list[str]:
        pairs = list(dict.items(table))
        return sorted(f"{self.digest(key, depth)}={self.digest(x, depth)}" for key, x in pairs)

    def _each(self, values: Iterable[object], depth: int) -> list[str]:
        return [self.digest(each, depth) for each in values]


def _shown(value: object) -> str:
    text = repr(value)
    return "" if "0x" in text else text
