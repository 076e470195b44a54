"""Objects of compiled classes, whose own pickle drops a part of them or is missing."""

from __future__ import annotations

import collections
from typing import Any

import numpy as np

from shmvec._base.errors import SnapshotError
from shmvec._base.objects import pickling
from shmvec._base.objects.faithful import state_of

_CONTAINERS = (collections.OrderedDict, collections.defaultdict, collections.deque, dict, list, set)


def with_attributes(obj: object) -> Any:
    """Return an object's own reduction, with its attributes on top. A compiled base drops them."""
    kind = type(obj)
    base = next((cls for cls in kind.__mro__ if cls in _CONTAINERS), None)
    if base and kind.__new__ is base.__new__:
        state = base, _contents(obj, base), state_of(obj)
        return _container, (kind, base), state, None, None, _fill_container
    if isinstance(obj, tuple) and len(getattr(kind, "_fields", ())) == len(obj) > 0:
        fields = dict(zip(kind._fields, obj, strict=True))  # type: ignore[attr-defined]
        return _named_tuple, (kind, fields), state_of(obj), None, None, pickling.set_attributes
    reduced = obj.__reduce_ex__(4)
    if isinstance(reduced, str) or len(reduced) > 5:
        return reduced
    make, arguments, own, items, pairs = (*reduced, None, None, None)[:5]
    return make, arguments, (own, state_of(obj)), items, pairs, _set_both


def _named_tuple(kind: Any, saved: dict[str, object]) -> object:
    """By name, as a corrected script may have other fields."""
    fields = {**getattr(kind, "_field_defaults", {}), **saved}
    if new := [name for name in kind._fields if name not in fields]:
        raise SnapshotError(f"{kind.__name__} now has the field {new[0]}, with no default")
    return tuple.__new__(kind, [fields[name] for name in kind._fields])


def _set_both(obj: Any, states: tuple[object, object]) -> None:
    if states[0] is not None and hasattr(type(obj), "__setstate__"):
        obj.__setstate__(states[0])
    pickling.set_attributes(obj, states[1])


def _contents(obj: Any, base: Any) -> tuple[list[object], object]:
    """Return a container's items, and the one setting that its base may have."""
    items = list(base.items(obj) if issubclass(base, dict) else base.__iter__(obj))
    if base is collections.deque:
        return items, obj.maxlen
    return items, obj.default_factory if base is collections.defaultdict else None


def _container(kind: type, base: Any) -> object:
    return base.__new__(kind)


def _fill_container(obj: Any, state: tuple[Any, ...]) -> None:
    """Only by its base's methods, as its own may take other arguments, or change the items."""
    base, (items, setting), attributes = state
    if base is collections.defaultdict:
        base.__init__(obj, setting)
    if issubclass(base, dict):
        for key, value in items:
            base.__setitem__(obj, key, value)
    else:
        base.__init__(obj, *([items, setting] if base is collections.deque else [items]))
    if attributes[0] is obj:  # a dict whose items are its attributes
        object.__setattr__(obj, "__dict__", obj)
    else:
        pickling.set_attributes(obj, attributes)


def pcg64(seed: dict[str, Any], state: Any) -> np.random.PCG64:
    """numpy's own pickle is slower, and before its version 2 forgets what `spawn` starts from."""
    bits = np.random.PCG64(np.random.SeedSequence(**seed))
    bits.state = state
    return bits


def reduce_surface(surface: Any) -> tuple[Any, ...]:
    if surface.get_parent() is not None or surface.get_bitsize() == 8:
        raise TypeError("it is a part of another Surface, or has a palette")
    form = surface.get_size(), surface.get_flags(), surface.get_bitsize(), surface.get_masks()
    pixels = surface.get_buffer().raw
    return _surface, (type(surface), form, pixels, surface.get_colorkey(), surface.get_alpha())


def _surface(kind: Any, form: tuple[Any, ...], pixels: bytes, key: object, alpha: object) -> object:
    surface = kind(*form)
    surface.get_buffer().write(pixels)
    surface.set_colorkey(key)
    surface.set_alpha(alpha)
    return surface
