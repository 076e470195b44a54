"""Pickle a layer's state for another process that runs the same program.

Code, a module's objects and the layers themselves go by name. Large arrays go to the blobs.
"""

from __future__ import annotations

import contextlib
import copyreg
import enum
import functools
import io
import random
import sys
import types
from collections.abc import Container, Sequence
from collections.abc import Set as AbstractSet
from typing import Any, cast

import numpy as np

from shmvec._base.errors import SnapshotError
from shmvec._base.objects import faithful, pickling, script
from shmvec._base.objects.array_file import LARGE_BYTES
from shmvec._base.objects.faithful import Memory
from shmvec._base.objects.installed import package_of_class
from shmvec._base.objects.pickling import Call, Reduction
from shmvec._base.trees import is_tensor
from shmvec._snapshot import (
    classes,
    code,
    constants,
    files,
    instances,
    libraries,
    names,
    sets,
    simulators,
    views,
)
from shmvec._snapshot.blobs import Blobs
from shmvec._snapshot.holdings import Holdings
from shmvec._snapshot.loading import inner_blobs
from shmvec._snapshot.reseeding import make_generator

_UNNAMED = script.ATOMS - {bytes} | {tuple}  # what never goes by a name
_NO_SENTINELS = frozenset({list, dict, types.BuiltinFunctionType})
_CODE = (type, types.FunctionType)
_OWNERS = (type, types.ModuleType)
_GENERATORS = (np.random.Generator, np.random.RandomState, np.random.SeedSequence, random.Random)
_FRAMEWORKS = {"gymnasium", "shmvec"}  # whose pickling hooks are sound
_LOWEST_ADDRESS = 1 << 22
_LOADING = object()  # unpickles as the `Loading`


class StatePickler(views.ViewPickler):
    """The pickling hooks of the env's own classes may drop state: only the `trusted` are used."""

    def __init__(
        self,
        file: io.BytesIO,
        layers: Sequence[object],
        blobs: Blobs,
        trusted: Container[type] = (),
        regions: Sequence[views.Region] = (),
    ) -> None:
        super().__init__(file, regions)
        self._blobs, self._trusted = blobs, trusted
        self._live = Holdings(layers)
        self._names: dict[int, tuple[object, ...]] = {
            id(_LOADING): ("loading",),
            id(self._live): ("live",),
            id(sys.stdout): ("attribute", "sys", ("stdout",)),
            id(sys.stderr): ("attribute", "sys", ("stderr",)),
            **{id(layer): ("layer", at) for at, layer in reversed([*enumerate(layers)])},
        }
        self._packages = frozenset(package_of_class(type(x)) for x in layers) - _FRAMEWORKS
        self._homes = script.users_objects()
        self._constants = constants.named_by(tuple(map(type, layers)))
        self._wholes: dict[object, str | None] = {}
        self._stored: dict[int, tuple[object, ...]] = {}
        self._kept_alive: list[bytes] = []  # so that no other takes the `id` of one that is stored
        self._spaces: dict[int, Call] = {}
        self._sets: dict[int, AbstractSet[object]] = {}  # those that it has saved, by `id`
        self._addresses: set[int] = set()  # numbers that may be an object's `id`
        self.is_hooks_state = False
        self.bypassed: set[type] = set()  # classes whose hooks were not used

    def persistent_id(self, obj: object) -> tuple[object, ...] | None:
        kind = type(obj)
        if kind in _UNNAMED:
            if type(obj) is int and obj > _LOWEST_ADDRESS:
                self._addresses.add(obj)
            return None
        if type(obj) is bytes:
            if len(obj) >= LARGE_BYTES and id(obj) not in self._stored:
                self._stored[id(obj)] = "bytes", self._blobs.put(obj), len(self._stored)
                self._kept_alive.append(obj)
            return self._stored.get(id(obj))
        if type(obj) is Memory and len(obj.content) >= LARGE_BYTES and not self._region_of(obj):
            if id(obj) not in self._stored:  # the number tells two equal arrays apart
                key = self._blobs.put_array(obj.content)
                self._stored[id(obj)] = "array", key, len(self._stored)
            return self._stored[id(obj)]
        if id(obj) in self._names:
            return self._names[id(obj)]
        if issubclass(kind, _CODE):
            return _our_name(obj)
        if type(obj) is types.BuiltinFunctionType and isinstance(obj.__self__, _OWNERS):
            return None  # it has a name of its own, though any enum holds `object.__new__` too
        home = self._homes.get(id(obj))
        if home and script.holds(home, obj) and self._is_constant(obj):
            return "attribute", *home, kind.__name__
        if issubclass(kind, set | frozenset):  # `reducer_override` is not asked about these
            self._sets[id(obj)] = cast("AbstractSet[object]", obj)
        is_sentinel = kind not in _NO_SENTINELS and faithful.is_sentinel(obj)
        return self._home_of_sentinel(obj) if is_sentinel else None

    def reducer_override(self, obj: object) -> Reduction:
        kind = type(obj)
        if type(obj) is Memory:
            return self._reduce_memory(obj)
        if type(obj) is np.random.Generator:
            return kind, (obj.bit_generator,)
        if type(obj) is np.random.PCG64 and type(obj.seed_seq) is np.random.SeedSequence:
            return libraries.pcg64, (obj.seed_seq.state, obj.state)
        if issubclass(kind, type):
            return self._reduce_class(cast(type, obj))
        if type(obj) is types.FunctionType:
            if obj.__module__ != "__main__" and _is_importable(obj):
                return cast(Reduction, NotImplemented)
            return code.reduce_function(obj, _LOADING, self._blobs.code, self._spaces)
        if reduced := self._reduce_by_identity(obj) or views.reduce(obj):
            return reduced
        if kind is not np.ndarray and (reduced := self._reduce_special(obj)):
            return reduced
        self._refuse_copies(obj)
        make_generator(obj)
        return self._reduce_instance(obj) or super().reducer_override(obj)

    def ignores_hooks(self, kind: type) -> bool:
        if kind not in self._trusted and instances.has_own_hooks(kind, self._packages):
            self.bypassed.add(kind)
            return True
        return super().ignores_hooks(kind)

    def finish(self) -> None:
        """After the last entry: write what puts its sets in order, if it has any."""
        self._refuse_addresses()
        if self._sets and sets.IS_KNOWN_LAYOUT:
            self.dump(list(map(sets.order_of, self._sets.values())))

    def _refuse_addresses(self) -> None:
        """A key that is an object's `id` would belong to no object after a restore."""
        if not self._addresses or not (ids := self._addresses & self.memo.copy().keys()):
            return
        held = self._live.by_place.values()
        keys = {x for each in held if isinstance(each, dict | set) for x in each if type(x) is int}
        for each in held:
            if id(each) in ids and id(each) in keys:
                raise SnapshotError(
                    f"it has the `id` of a {type(each).__name__} as a key, which a restore would "
                    "not keep. Use the object itself as the key, or a number of your own."
                )

    def _reduce_instance(self, obj: object) -> Reduction | None:
        """For those that need more than their attributes."""
        kind: type = type(obj)
        if is_tensor(obj) and (tensor := cast(Any, obj)).is_leaf and tensor.grad is not None:
            gradient = None, {"grad": tensor.grad}  # torch's own pickle drops it
            return *obj.__reduce_ex__(4)[:2], gradient, None, None, pickling.set_attributes
        is_trusted = kind in self._trusted or kind in copyreg.dispatch_table
        if is_trusted or not instances.is_envs(kind, self._packages):
            return None
        if not (faithful.is_plain_class(kind) or issubclass(kind, enum.Enum)):
            self.bypassed.add(kind)
            return instances.reduce_compiled(obj)
        if instances.has_own_hash(kind):
            self.bypassed |= {kind} if instances.has_own_hooks(kind, self._packages) else set()
            return instances.reduce_hashed(obj)
        return None

    def _is_constant(self, obj: object) -> bool:
        """What a module holds is, unless it is a generator or a hook has given it as state."""
        if self.is_hooks_state:
            return faithful.is_sentinel(obj)
        return not issubclass(type(obj), _GENERATORS)

    def _reduce_by_identity(self, obj: object) -> Reduction | None:
        if issubclass(type(obj), enum.Enum) and faithful.is_users_class(type(obj)):
            name = vars(obj)["_name_"]  # a corrected script may give it another value
            return (getattr, (type(obj), name)) if name in vars(type(obj))["_member_map_"] else None
        if callable(obj) and (name := _name_in_script(obj)):
            self._blobs.script_names.add(name)
            return code.attribute, ("__main__", (name,))
        if (way := self._constants.get(id(obj))) is None:
            return None
        self._blobs.script_names |= {str(way[1])} if way[0] == "__main__" else set()
        return constants.reduce(obj, way, _LOADING, self._wholes)

    def _reduce_class(self, cls: type) -> Reduction:
        module, name = getattr(cls, "__module__", ""), cls.__qualname__
        if module != "__main__" and "<locals>" not in name:
            return super().reducer_override(cls)
        if module == "__main__" and "<locals>" not in name:
            self._blobs.script_names.add(name.partition(".")[0])
        if _is_importable(cls):
            return classes.find_class, (_LOADING, module, name, None)
        by_value = None if any(cls is x for x in pickling.known_objects) else _by_value(cls)
        return classes.find_class, (_LOADING, module, name, by_value, classes.traits_of(cls))

    def _reduce_special(self, obj: object) -> Reduction | None:
        kind = type(obj)
        if type(obj) is Blobs:
            self._blobs.code |= obj.code
            self._blobs.script_names |= obj.script_names
            return inner_blobs, (_LOADING, obj.stored)
        if type(obj) is types.MethodType and names.is_ours(obj.__func__):
            if not obj.__name__.startswith("_"):
                return getattr, (obj.__self__, obj.__name__)
        elif names.stored_class(kind) == "statistics":
            return object.__new__, (kind,), names.own_state(obj), None, None, names.set_own_state
        elif names.own_attributes(kind):
            raise TypeError(f"it is a {kind.__name__} that is none of the saved layers")
        elif libraries.is_renderer(obj):
            return libraries.reduce_renderer(obj)
        elif kind.__name__ == "Surface" and package_of_class(kind) == "pygame":
            return libraries.reduce_surface(obj)
        return simulators.reduce(obj, _LOADING, self._blobs) or files.reduce(obj, self._live)

    def _home_of_sentinel(self, obj: object) -> tuple[object, ...] | None:
        for module in ("__main__", getattr(type(obj), "__module__", "")):
            for name, value in list(code.space_of(module).items()) if module in sys.modules else ():
                if value is obj and not names.is_ours(type(obj)):
                    self._blobs.script_names |= {name} if module == "__main__" else set()
                    return "attribute", module, (name,)
        return None


class _ClassPickler(pickling.Pickler):
    def persistent_id(self, obj: object) -> tuple[str, str] | None:
        return _our_name(obj) if issubclass(type(obj), _CODE) else None


@functools.lru_cache(maxsize=256)
def _by_value(cls: type) -> bytes | None:
    """For a class that only running some code makes, in case that has not run yet."""
    with contextlib.suppress(Exception):
        _ClassPickler(file := io.BytesIO(), False).dump(cls)
        return file.getvalue()
    return None


def _our_name(obj: object) -> tuple[str, str] | None:
    return ("ours", names.name_of(obj)) if names.is_ours(obj) else None


def _name_in_script(obj: object) -> str | None:
    """Return the name of a function of the script that a decorator has made an object of."""
    function = (faithful.state_of(obj)[0] or {}).get("__wrapped__")
    if type(function) is not types.FunctionType or faithful.is_users_class(type(obj)):
        return None  # one of the user's own may have state, such as a count of its calls
    return function.__name__ if code.space_of("__main__").get(function.__name__) is obj else None


def _is_importable(obj: type | types.FunctionType) -> bool:
    module = obj.__module__
    return module in sys.modules and code.look_up(code.space_of(module), obj.__qualname__) is obj
