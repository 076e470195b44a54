"""All that some live layers hold, at any depth.

Each object has a *place*: a hash of the way to it, which is the same in every env of that shape.
"""

from __future__ import annotations

import collections
import functools
import gc
import hashlib
import io
import random
import types
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import cast

import numpy as np

from shmvec._base.objects.faithful import is_plain_class, state_of
from shmvec._base.objects.installed import package_of_class
from shmvec._base.objects.script import ATOMS, is_module_space

_ENDS = (
    *(type, types.ModuleType, types.CodeType, io.IOBase, np.generic),
    *(np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random),
)
# Their objects lead out of the env, to its neighbours and the pool.
_SURROUNDINGS = ("asyncio", "_asyncio", "concurrent", "logging", "threading", "shmvec")


class Holdings:
    """It looks only when asked."""

    def __init__(self, layers: Sequence[object]) -> None:
        self.layers = layers

    @functools.cached_property
    def by_place(self) -> dict[bytes, object]:
        return dict(walk(self.layers))

    @functools.cached_property
    def place_of(self) -> dict[int, bytes]:
        """By `id`."""
        return {id(obj): place for place, obj in self.by_place.items()}


def walk(layers: Sequence[object], closed: Container[int] = ()) -> Iterator[tuple[bytes, object]]:
    """Yield each object once, nearest first. Those whose `id` is `closed` are not looked into."""
    waiting = collections.deque((b"%d" % at, layer) for at, layer in enumerate(layers))
    seen = {id(layer): layer for layer in layers}
    while waiting:
        yield (found := waiting.popleft())
        for step, part in () if id(found[1]) in closed else _parts_of(found[1]):
            if type(part) not in ATOMS and id(part) not in seen:
                seen[id(part)] = part
                way = found[0] + ascii(step).encode()
                waiting.append((hashlib.blake2b(way, digest_size=16).digest(), part))


def _parts_of(obj: object) -> Iterable[tuple[object, object]]:
    """Return what an object holds. The step to each part is a name, a key or a position."""
    kind = type(obj)
    if kind in (list, tuple, set, frozenset):
        items = cast("Iterable[object]", obj)
        return () if ATOMS.issuperset(map(type, items)) else enumerate(items)
    if type(obj) is dict:
        return () if is_module_space(obj) else _items(obj)
    if type(obj) is np.ndarray:
        return _parts_of(obj.ravel().tolist()) if obj.dtype.hasobject else ()
    if type(obj) is types.FunctionType:
        cells = zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True)
        return [*cells, (0, obj.__defaults__), (1, obj.__kwdefaults__)]
    package = package_of_class(kind)
    if issubclass(kind, _ENDS) or (package in _SURROUNDINGS and not hasattr(kind, "reset")):
        return ()
    space, slots = state_of(obj)
    attributes = sorted({**(space or {}), **slots}.items(), key=lambda item: str(item[0]))
    if issubclass(kind, dict):
        return [*attributes, *_items(dict(dict.items(cast("dict[object, object]", obj))))]
    if attributes and is_plain_class(kind):
        return attributes
    return [*attributes, *enumerate(x for x in gc.get_referents(obj) if x is not space)]


def _items(mapping: dict[object, object]) -> Iterable[tuple[object, object]]:
    if ATOMS.issuperset(map(type, mapping.values())):
        return ()
    items = enumerate(mapping.items())
    return [((key,) if type(key) in ATOMS else at, value) for at, (key, value) in items]
