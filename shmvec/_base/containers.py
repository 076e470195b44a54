"""See a user's containers as plain dicts and tuples, and give them their types back."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from shmvec._base.trees import Outline, Path

_Parts: TypeAlias = "dict[Any, object] | tuple[object, ...]"
IsLeaf: TypeAlias = Callable[[object, Path], bool]


class _Kind(NamedTuple):
    make: Callable[[Any], object]
    keys: tuple[object, ...] | None  # in their order, if it has any


Kinds: TypeAlias = dict[Path, _Kind]  # of the containers that are no plain dicts or tuples


def is_array(value: object) -> bool:
    """Of any library. A container of arrays may have a dtype or a shape too."""
    return hasattr(type(value), "__array__") and hasattr(type(value), "dtype")


def opened(
    value: object, kinds: Kinds, is_leaf: IsLeaf | None = None, path: Path = ()
) -> tuple[object, Outline]:
    """Return a value in plain containers, and its outline. `kinds` notes what they were."""
    is_plain = is_array(value) or (is_leaf and is_leaf(value, path))
    if is_plain or (found := _parts_of(value)) is None:
        return value, None
    make, parts = found
    if make is not None:
        kinds[path] = _Kind(make, tuple(parts) if isinstance(parts, dict) else None)
    if isinstance(parts, dict):
        by_key = {key: opened(x, kinds, is_leaf, (*path, key)) for key, x in parts.items()}
        outline = {key: by_key[key][1] for key in sorted(by_key, key=repr)}
        return {key: each[0] for key, each in by_key.items()}, outline
    items = [opened(x, kinds, is_leaf, (*path, at)) for at, x in enumerate(parts)]
    return tuple([each[0] for each in items]), tuple([each[1] for each in items])


def closed(value: object, kinds: Kinds, path: Path = ()) -> object:
    """Undo `opened`, on a value whose leaves may be others."""
    if not kinds or not isinstance(value, dict | tuple):
        return value
    kind = kinds.get(path)
    if isinstance(value, tuple):
        items = tuple([closed(x, kinds, (*path, at)) for at, x in enumerate(value)])
        return items if kind is None else kind.make(items)
    keys = [key for key in kind.keys if key in value] if kind and kind.keys else value
    parts = {key: closed(value[key], kinds, (*path, key)) for key in keys}
    return parts if kind is None else kind.make(parts)


def map_leaves(function: Callable[[Any, Path], object], value: object) -> object:
    """Return the same containers, with a function of each leaf and its path."""

    def visit(each: object, path: Path) -> object:
        if type(each) is dict:
            return {key: visit(x, (*path, key)) for key, x in each.items()}
        if type(each) is tuple:
            return tuple([visit(x, (*path, at)) for at, x in enumerate(each)])
        return function(each, path)

    kinds: Kinds = {}
    return closed(visit(opened(value, kinds)[0], ()), kinds)


def _parts_of(value: object) -> tuple[Callable[[Any], object] | None, _Parts] | None:
    """Return what makes such a container of its parts, and those."""
    kind: Any = type(value)
    if type(value) is dict or type(value) is tuple:
        return None, value
    if value is None:
        return _nothing, ()
    if isinstance(value, tuple | list):
        return kind._make if hasattr(kind, "_fields") else kind, tuple(value)
    if isinstance(value, collections.defaultdict):
        return functools.partial(kind, value.default_factory), dict(value)
    if isinstance(value, Mapping):
        return functools.partial(_mapping, kind), dict(value.items())
    if trees := sys.modules.get("jax.tree_util"):  # before dataclasses, for their static fields
        children, nesting = trees.tree_flatten(value, lambda each: each is not value)
        if not trees.treedef_is_leaf(nesting) or not children:
            return functools.partial(trees.tree_unflatten, nesting), tuple(children)
    if dataclasses.is_dataclass(kind):
        parts = {each.name: getattr(value, each.name) for each in dataclasses.fields(kind)}
        return functools.partial(_with_attributes, type(value)), parts
    if kind is types.SimpleNamespace:
        return functools.partial(_with_attributes, kind), vars(value)
    return None


def _mapping(kind: Callable[[object], Mapping[object, object]], parts: dict[Any, object]) -> object:
    """One that cannot be made of a dict stays a dict."""
    with contextlib.suppress(Exception):
        if set((made := kind(parts)).keys()) == parts.keys():
            return made
    return parts


def _nothing(_parts: object) -> None:
    return None


def _with_attributes(kind: type, parts: dict[str, object]) -> object:
    """Past `__init__`, which may check or change what it is given."""
    made: object = kind.__new__(kind)  # type: ignore[call-overload]
    for name, value in parts.items():
        object.__setattr__(made, name, value)
    return made
