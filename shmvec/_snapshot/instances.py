"""Objects of the env's own classes come back with all their attributes, whatever their pickling
hooks or a compiled base would drop."""

from __future__ import annotations

import collections
import enum
import functools
import types
from typing import Any, NamedTuple, cast

import numpy as np

from shmvec._base.errors import SnapshotError
from shmvec._base.objects import script
from shmvec._base.objects.faithful import attributes_of, is_plain_class, is_users_class, state_of
from shmvec._base.objects.installed import package_of_class
from shmvec._base.objects.pickling import Reduction, State, set_attributes

_HOOKS = frozenset({"__getstate__", "__setstate__", "__reduce__", "__reduce_ex__"})
_CONTAINERS = (collections.OrderedDict, collections.defaultdict, collections.deque, dict, list, set)
_SETTINGS = {collections.deque: "maxlen", collections.defaultdict: "default_factory"}
_LONGEST, _MOST_PARTS = 400, 32


@functools.lru_cache(maxsize=1024)
def is_envs(cls: type, packages: frozenset[str]) -> bool:
    """Return whether a class is the user's, or from one of the `packages` of the env's layers."""
    package = package_of_class(cls)
    return bool(package) and (package in packages or is_users_class(cls))


@functools.lru_cache(maxsize=1024)
def has_own_hooks(kind: type, packages: frozenset[str]) -> bool:
    return any(is_envs(cls, packages) and not _HOOKS.isdisjoint(vars(cls)) for cls in kind.__mro__)


# With a compiled base


def reduce_compiled(obj: object) -> Reduction:
    """Return an object's own reduction, with its attributes on top."""
    kind = type(obj)
    base = next((cls for cls in kind.__mro__ if cls in _CONTAINERS), None)
    if base and kind.__new__ is base.__new__:
        state = base, _contents(obj, base), state_of(obj)
        return _container, (kind, base), state, None, None, _fill_container
    if isinstance(obj, tuple) and len(fields := getattr(kind, "_fields", ())) == len(obj) > 0:
        saved = dict(zip(fields, obj, strict=True))
        return _named_tuple, (kind, saved), state_of(obj), None, None, set_attributes
    reduced = obj.__reduce_ex__(4)
    if isinstance(reduced, str) or len(reduced) > 5:
        return cast(Reduction, reduced)
    make, arguments, own, items, pairs = (*reduced, None, None, None)[:5]
    return make, arguments, (own, state_of(obj)), items, pairs, _set_both


def _named_tuple(kind: type[NamedTuple], saved: dict[str, object]) -> object:
    """By name, as a corrected script may have other fields."""
    fields = {**getattr(kind, "_field_defaults", {}), **saved}
    if new := [name for name in kind._fields if name not in fields]:
        raise SnapshotError(f"{kind.__name__} now has the field {new[0]}, with no default")
    return tuple.__new__(kind, [fields[name] for name in kind._fields])


def _set_both(obj: object, states: tuple[object, State]) -> None:
    if states[0] is not None and hasattr(type(obj), "__setstate__"):
        cast(Any, obj).__setstate__(states[0])
    set_attributes(obj, states[1])


def _contents(obj: object, base: type) -> tuple[list[object], object]:
    """Return a container's items, and the one setting that its base may have."""
    read = cast(Any, base).items if issubclass(base, dict) else cast(Any, base).__iter__
    return list(read(obj)), getattr(obj, _SETTINGS[base]) if base in _SETTINGS else None


def _container(kind: type, base: type[object]) -> object:
    return base.__new__(kind)


def _fill_container(obj: object, state: tuple[Any, ...]) -> None:
    """Only by its base's methods, as its own may take other arguments, or change the items."""
    base, (items, setting), attributes = state
    if isinstance(obj, dict):
        if base in _SETTINGS:
            base.__init__(obj, setting)
        for key, value in items:
            base.__setitem__(obj, key, value)
    else:
        base.__init__(obj, *([items, setting] if base in _SETTINGS else [items]))
    if attributes[0] is obj:  # a dict whose items are its attributes
        object.__setattr__(obj, "__dict__", obj)
    else:
        set_attributes(obj, attributes)


# With a hash of their own


def has_own_hash(kind: type) -> bool:
    return type(kind.__hash__) is types.FunctionType and is_plain_class(kind)


def reduce_hashed(obj: object) -> Reduction:
    """It needs its attributes before it joins a set or becomes a key.

    In a cycle, as among a graph's nodes, pickle would add it first. So it is made with those of its
    attributes that can lead to no cycle, and gets the others later.
    """
    space, slots = state = state_of(obj)
    early = tuple({x: y for x, y in each.items() if _is_value(y)} for each in (space or {}, slots))
    return _begin, (type(obj), early), state, None, None, _fill


def _is_value(whole: object) -> bool:
    """Only a small one counts, as many objects may share a large one."""
    found = [whole]
    for value in found:
        if isinstance(value, tuple | frozenset | list) and len(value) <= _LONGEST:
            parts = list(value)
        elif has_own_hash(type(value)) and not isinstance(value, enum.Enum):
            parts = list(attributes_of(value).values())
        elif _is_leaf(value):
            continue
        else:
            return False
        found += [each for each in parts if not script.is_plain_atom(each)]
        if len(found) > _MOST_PARTS:
            return False
    return True


def _is_leaf(value: object) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return not value.dtype.hasobject
    return script.is_plain_atom(value) or isinstance(value, bytes | enum.Enum | type)


def _begin(kind: type, early: State) -> object:
    obj: object = object.__new__(kind)
    set_attributes(obj, early)
    return obj


def _fill(obj: object, state: State) -> None:
    (state_of(obj)[0] or {}).clear()  # so that they are in their order
    set_attributes(obj, state)
