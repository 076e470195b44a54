"""Classes go by name. Several of one name are told apart by their traits."""

from __future__ import annotations

import gc
import hashlib
import types
from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

import numpy as np

from shmvec._base.errors import SnapshotError
from shmvec._base.objects import pickling, script
from shmvec._snapshot import code

if TYPE_CHECKING:
    from shmvec._snapshot.loading import Loading

_SMALL_BYTES = 1 << 16


def traits_of(cls: type) -> str:
    """Return a hash of a class's attributes and of what its methods have captured."""
    found: list[str] = []
    for name, value in sorted(vars(cls).items()):
        function = value.fget if type(value) is property else getattr(value, "__func__", value)
        if type(function) is types.FunctionType:
            held = [*gc.get_referents(*function.__closure__ or ()), *(function.__defaults__ or ())]
            found += map(_shown, held)
        elif not name.startswith(("__", "_abc_")):
            found.append(_shown(value))
    found += [traits_of(base) for base in cls.__bases__ if "<locals>" in base.__qualname__]
    return hashlib.blake2b(ascii(found).encode(), digest_size=8).hexdigest()


def _shown(value: object) -> str:
    if type(value) is np.ndarray and value.nbytes < _SMALL_BYTES and not value.dtype.hasobject:
        return repr(value.tolist())
    if type(value) in (set, frozenset) and script.is_plain(value):
        return repr(sorted(map(repr, value)))  # type: ignore[call-overload]
    if script.is_plain(value) or issubclass(type(value), np.generic):
        return repr(value)
    is_code = issubclass(type(value), type | types.FunctionType | np.ufunc)
    return str(getattr(value if is_code else type(value), "__name__", ""))


def find_class(
    loading: Loading, module: str, name: str, by_value: bytes | None, traits: str | None = None
) -> type:
    """Return this process's class of that name, which no import can give.

    Without `traits` it had that name to itself. If none has them, the code or the run's settings
    have changed, and the env's own will do.
    """
    namesakes = []
    for cls in _by_preference(loading, "<locals>" in name):
        if getattr(cls, "__qualname__", None) == name and getattr(cls, "__module__", "") == module:
            if traits is None or traits_of(cls) == traits:
                return _take(loading, cls, traits)
            namesakes += [] if cls in loading.made else [cls]
    held = set(map(id, _held_by_env(loading))) if namesakes else set()
    namesakes = [cls for cls in namesakes if id(cls) in held] or namesakes
    if len(set(map(traits_of, namesakes))) > 1:
        raise _ambiguous(name)
    if namesakes:
        return _take(loading, namesakes[0], traits)
    if by_value is None:
        raise ImportError(f"the class {name} is unknown here")
    loading.made.append(loading.class_from(by_value))
    return loading.made[-1]


def _take(loading: Loading, cls: type, traits: str | None) -> type:
    if traits is not None and loading.traits.setdefault(id(cls), traits) != traits:
        raise _ambiguous(cls.__qualname__)
    return cls


def _ambiguous(name: str) -> SnapshotError:
    return SnapshotError(f"the snapshot's class {name} cannot be told from others of that name")


def _held_by_env(loading: Loading) -> Iterator[type]:
    """Yield the classes of what it holds, and those that its layers' methods have captured."""
    for each in loading.live.by_place.values():
        yield cast(type, each) if issubclass(type(each), type) else type(each)
    for layer in loading.live.layers:
        for method in vars(type(layer)).values():
            cells = method.__closure__ or () if type(method) is types.FunctionType else ()
            yield from (x for x in gc.get_referents(*cells) if issubclass(type(x), type))


def _by_preference(loading: Loading, is_local: bool) -> Iterator[type]:
    if is_local:  # each call of its function has made another, so take the env's own
        yield from _held_by_env(loading)
    yield from pickling.known_objects
    yield from (x for x in list(code.space_of("__main__").values()) if issubclass(type(x), type))
    yield from code.all_classes()
