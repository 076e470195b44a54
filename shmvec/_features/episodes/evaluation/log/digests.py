"""A short hash of a value, on which every process agrees."""

from __future__ import annotations

import contextlib
import copyreg
import dataclasses
import enum
import functools
import hashlib
import numbers
import os
import types
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Final, cast

import numpy as np
from gymnasium import Env, Space

from shmvec._base.leaves import as_plain
from shmvec._base.objects.installed import package_of_class
from shmvec._base.trees import Array, is_tensor
from shmvec._features.episodes.evaluation.log.arrays import is_numeric

_DEEPEST: Final = 50
_HEAVY_BYTES: Final = 1 << 12
_PICKLE_PROTOCOL: Final = 4
_OF_SPACES: Final = (
    *("shape", "low", "high", "n", "nvec", "start", "min_length", "max_length", "characters"),
    *("spaces", "feature_space", "stack", "node_space", "edge_space"),
)


class DataDigests:
    """Those of log version 2. Only data counts, so that any other object has none."""

    def __init__(self) -> None:
        self._above: list[int] = []

    def of(self, value: object) -> str | None:
        found = self._digest(value)
        return None if found is None else found.hex()

    def _part(self, value: object) -> bytes:
        return self._digest(value) or bytes(8)

    def _digest(self, value: object) -> bytes | None:
        if id(value) in self._above or len(self._above) > _DEEPEST:
            return None
        self._above.append(id(value))
        try:
            content = self._content(value)
        finally:
            self._above.pop()
        return None if content is None else hashlib.blake2b(content, digest_size=8).digest()

    def _content(self, value: object) -> bytes | None:
        of = self._part
        if isinstance(value, enum.Enum):
            return b"e" + str(value.name).encode()
        if isinstance(value, np.ndarray) and value.ndim and value.dtype.char in "?bhilqBHILQefd":
            return f"a{value.dtype.str}{value.shape}".encode() + value.tobytes()
        if isinstance(value, np.ndarray | np.generic) or is_tensor(value):
            return of(cast(Array, value).tolist())
        if isinstance(value, os.PathLike):
            return of(os.fspath(value))
        if isinstance(value, str):
            return b"s" + value.encode(errors="surrogatepass")
        if isinstance(value, bytes | bytearray):
            return b"b" + value
        if isinstance(value, int):
            return b"i" + hex(value).encode()
        if value is None or isinstance(value, numbers.Number):
            return b"n" + str(value).encode()
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            names = [each.name for each in dataclasses.fields(value) if each.compare and each.init]
            return of({name: getattr(value, name, None) for name in names})
        if isinstance(value, Mapping):
            return b"m" + b"".join(sorted(of(key) + of(each) for key, each in value.items()))
        if isinstance(value, set | frozenset):
            return b"u" + b"".join(sorted(map(of, value)))
        return b"l" + b"".join(map(of, value)) if isinstance(value, list | tuple) else None


class Digests(DataDigests):
    """An object counts by its class's name and by what a pickle of it would hold.

    A large one that many values share is read once.
    """

    def __init__(self) -> None:
        super().__init__()
        self._seen: dict[int, tuple[object, bytes | None]] = {}  # within one value
        self._heavy: dict[int, tuple[Callable[[], object], bytes | None]] = {}  # while they live
        self._bytes_read = 0

    def of(self, value: object) -> str:
        try:
            return super().of(value) or ""
        finally:
            self._seen.clear()

    def _digest(self, value: object) -> bytes | None:
        if (key := id(value)) in self._seen:
            return self._seen[key][1]
        if self._above and key in self._heavy and self._heavy[key][0]() is value:
            return self._heavy[key][1]
        if key in self._above:
            return None
        before, found = self._bytes_read, super()._digest(value)
        self._seen[key] = value, found
        if self._above and self._bytes_read - before >= _HEAVY_BYTES:
            with contextlib.suppress(TypeError):  # a list or a dict
                self._heavy[key] = weakref.ref(value), found
        return found

    def _content(self, value: object) -> bytes | None:
        parts = None if type(value) in (str, int, float, dict, list, tuple) else _parts_of(value)
        if parts is None:
            content = super()._content(value)
        else:
            content = b"o" + self._part(type(value).__name__) + b"".join(map(self._part, parts))
        self._bytes_read += len(content or b"")
        return content


def _parts_of(value: Any) -> Iterable[object] | None:  # noqa: ANN401 - any sample
    """Return what tells an object from others of its class, or None if it is mere data."""
    if isinstance(value, enum.Enum):
        return value.name, value.value
    if isinstance(value, np.ndarray) and hasattr(value, "mask"):
        return [np.asarray(value), value.mask]
    if isinstance(value, np.ndarray | np.generic | os.PathLike | numbers.Number | bytes | str):
        return None
    if value is None or type(value) in (set, frozenset, bytearray):
        return None
    if isinstance(value, type | types.ModuleType | types.BuiltinFunctionType):
        return [value.__name__]
    if isinstance(value, types.FunctionType):
        return _function(value)
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_consts, value.co_names
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, Env):  # as a wrapper's function may capture one, in the midst of its work
        return ()
    if isinstance(value, Space):
        return _space(value)
    if dataclasses.is_dataclass(value):
        ignored = {each.name for each in dataclasses.fields(value) if not each.compare}
        own = {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
        return [_without_caches(own | getattr(value, "__dict__", {}), type(value), ignored)]
    if isinstance(value, set | frozenset):  # its pickle has a list, in no fixed order
        return [set(value)]
    with contextlib.suppress(Exception):
        return [as_plain(value)] if is_numeric(value) else _pickled(value)
    return [getattr(value, "__dict__", None)]


def _space(space: Space[Any]) -> Iterable[object]:
    """Without its generator, and without what Gymnasium's versions disagree on."""
    own = {name: getattr(space, name) for name in _OF_SPACES if hasattr(space, name)}
    if package_of_class(type(space)) != "gymnasium":
        own |= {name: x for name, x in vars(space).items() if not name.startswith("_")}
    if isinstance(parts := own.get("spaces"), Mapping):
        own["spaces"] = dict(parts)
    return [own | {"dtype": str(space.dtype)}]


def _function(function: types.FunctionType) -> Iterable[object]:
    """One that has no name to go by is known by its code, and by what it has captured."""
    if "<" not in function.__qualname__:
        return [function.__qualname__]
    captured = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # not assigned yet
            captured.append(cell.cell_contents)
    return function.__code__, function.__defaults__, function.__kwdefaults__, captured


def _pickled(value: Any) -> Iterable[object]:  # noqa: ANN401
    reduce = copyreg.dispatch_table.get(type(value))
    reduced = reduce(value) if reduce else value.__reduce_ex__(_PICKLE_PROTOCOL)
    if isinstance(reduced, str):
        return [reduced]
    _, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
    if isinstance(state, dict):
        state = _without_caches(state, type(value), set())
    return arguments, state or None, list(items or ()), dict(pairs or ())


def _without_caches(state: Mapping[str, object], kind: type, ignored: set[str]) -> object:
    for each in kind.__mro__:
        ignored |= {x for x, y in vars(each).items() if isinstance(y, functools.cached_property)}
    return {name: value for name, value in state.items() if name not in ignored}
