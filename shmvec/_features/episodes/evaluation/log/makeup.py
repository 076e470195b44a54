"""What counts of a value, for its digest."""

from __future__ import annotations

import contextlib
import copyreg
import dataclasses
import dis
import enum
import functools
import inspect
import itertools
import numbers
import os
import random
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Final, NamedTuple, cast

import numpy as np
from gymnasium import Env, Space

from shmvec._base.leaves import as_plain
from shmvec._base.objects.installed import package_of_class
from shmvec._base.trees import Array, is_tensor
from shmvec._features.episodes.evaluation.log.arrays import is_numeric

_PICKLE_PROTOCOL: Final = 4
_OF_SPACES: Final = (
    *("shape", "low", "high", "n", "nvec", "start", "min_length", "max_length", "characters"),
    *("spaces", "feature_space", "stack", "node_space", "edge_space"),
)


class Makeup(NamedTuple):
    own: bytes
    parts: Sequence[object] = ()
    unordered: int = 0  # if they come in no order, how many belong together


def of_data(value: object) -> Makeup | None:
    """Return None for what is not mere data. Logs of version 2 depend on this as it is."""
    if isinstance(value, enum.Enum):
        return Makeup(b"e" + str(value.name).encode())
    if isinstance(value, np.ndarray) and value.ndim and value.dtype.char in "?bhilqBHILQefd":
        return Makeup(f"a{value.dtype.str}{value.shape}".encode() + value.tobytes())
    if isinstance(value, np.ndarray | np.generic) or is_tensor(value):
        return Makeup(b"", [cast(Array, value).tolist()])
    if isinstance(value, os.PathLike):
        return Makeup(b"", [os.fspath(value)])
    if isinstance(value, str):
        return Makeup(b"s" + value.encode(errors="surrogatepass"))
    if isinstance(value, bytes | bytearray):
        return Makeup(b"b" + value)
    if isinstance(value, int):
        return Makeup(b"i" + hex(value).encode())
    if value is None or isinstance(value, numbers.Number):
        return Makeup(b"n" + str(value).encode())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [each.name for each in dataclasses.fields(value) if each.compare and each.init]
        return Makeup(b"", [{name: getattr(value, name, None) for name in names}])
    if isinstance(value, Mapping):
        return Makeup(b"m", list(itertools.chain.from_iterable(value.items())), unordered=2)
    if isinstance(value, set | frozenset):
        return Makeup(b"u", list(value), unordered=1)
    return Makeup(b"l", value) if isinstance(value, list | tuple) else None


def of_any(value: object) -> Makeup:
    """An object counts by its class's name and by what a pickle of it would hold."""
    parts = None if type(value) in (str, int, float, dict, list, tuple) else _parts_of(value)
    if parts is None:
        return cast(Makeup, of_data(value))
    return Makeup(b"o", [type(value).__name__, *parts])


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
    if isinstance(value, type | types.ModuleType):
        return [value.__name__]
    if isinstance(value, types.BuiltinFunctionType):
        return value.__name__, _captured(value.__self__)
    if isinstance(value, types.FunctionType):
        return _function(value)
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_consts, value.co_names
    if isinstance(value, types.MethodType):
        return value.__func__, _captured(value.__self__)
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
            captured.append(_captured(cell.cell_contents))
    # At a script's top level, the variables around it are globals.
    named = _globals_in(function.__code__, function.__globals__)
    captured += [each for each in named if isinstance(each, numbers.Number | str)]
    return function.__code__, function.__defaults__, function.__kwdefaults__, captured


def _globals_in(code: types.CodeType, scope: Mapping[str, object]) -> list[object]:
    """Follow `args.scale` and `config["scale"]` too, as far as that runs no code."""
    found: list[object] = []
    is_following = False
    for each in dis.get_instructions(code):
        if each.opname == "LOAD_GLOBAL":
            found.append(scope.get(each.argval))
        elif is_following and each.opname == "LOAD_ATTR":
            found.append(inspect.getattr_static(found[-1], each.argval, None))
        elif is_following and each.opname == "LOAD_CONST" and type(found[-1]) is dict:
            found.append(found[-1].get(each.argval) if type(each.argval) is str else None)
        elif each.opname != "BINARY_SUBSCR" and each.argrepr != "[]":
            is_following = False
            continue
        is_following |= each.opname == "LOAD_GLOBAL"
    inner = [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return found + [value for each in inner for value in _globals_in(each, scope)]


def _captured(value: object) -> object:
    """A generator stands elsewhere after each call, and often in each process."""
    is_generator = isinstance(value, np.random.Generator | np.random.RandomState | random.Random)
    return None if is_generator else value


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
