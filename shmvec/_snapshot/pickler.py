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
import weakref
from collections.abc import Container, Sequence
from collections.abc import Set as AbstractSet
from typing import Any

import numpy as np

from shmvec._base.objects import faithful, pickling, script
from shmvec._base.objects.array_file import LARGE_BYTES
from shmvec._base.objects.faithful import FaithfulPickler, Memory
from shmvec._base.objects.installed import package_of_class
from shmvec._base.trees import Array, is_tensor
from shmvec._snapshot import (
    classes,
    code,
    compiled,
    constants,
    files,
    hashed,
    names,
    renderers,
    views,
)
from shmvec._snapshot.blobs import Blobs
from shmvec._snapshot.holdings import Holdings
from shmvec._snapshot.loading import inner_blobs
from shmvec._snapshot.reseeding import make_generator

_ATOMS = frozenset({int, float, bool, type(None), str, tuple})
_CODE = (type, types.FunctionType)
_HOOKS = frozenset({"__getstate__", "__setstate__", "__reduce__", "__reduce_ex__"})
_GENERATORS = (np.random.Generator, np.random.RandomState, np.random.SeedSequence, random.Random)
_COPIED_VIEWS = (memoryview, *weakref.ProxyTypes)
_LOWEST_ADDRESS = 1 << 22
_LOADING = object()  # unpickles as the `Loading`


class StatePickler(FaithfulPickler):
    """The pickling hooks of the env's own classes may drop state: only the `trusted` are used."""

    def __init__(
        self,
        file: io.BytesIO,
        layers: Sequence[object],
        blobs: Blobs,
        trusted: Container[type] = (),
        regions: Sequence[views.Region] = (),
    ) -> None:
        super().__init__(file)
        self._blobs, self._trusted, self._regions = blobs, trusted, regions
        self._live = Holdings(layers)
        self._names: dict[int, tuple[object, ...]] = {
            id(_LOADING): ("loading",),
            id(self._live): ("live",),
            id(sys.stdout): ("attribute", "sys", ("stdout",)),
            id(sys.stderr): ("attribute", "sys", ("stderr",)),
            **{id(layer): ("layer", at) for at, layer in reversed([*enumerate(layers)])},
        }
        self._packages = frozenset(package_of_class(type(x)) for x in layers) - {
            "gymnasium",
            "shmvec",
        }
        self._homes = script.users_objects()
        self._constants = constants.named_by(tuple(map(type, layers)))
        self._wholes: dict[object, str | None] = {}
        self._stored: dict[int, tuple[object, ...]] = {}
        self._spaces: dict[int, code.Globals] = {}
        self._of_arrays: set[int] = set()  # the memories, by `id`
        self._detached: list[Array] = []  # views that were saved without their base
        self._may_overlap = False
        self.borrowed: list[Array] = []  # arrays whose memory is no array's
        self.sets: dict[int, AbstractSet[object]] = {}  # those that it has saved, by `id`
        self.addresses: set[int] = set()  # numbers that may be an object's `id`
        self.is_hooks_state = False
        self.bypassed: set[type] = set()  # classes whose hooks were not used

    def persistent_id(self, obj: Any) -> tuple[object, ...] | None:
        kind = type(obj)
        if kind in _ATOMS:
            if kind is int and obj > _LOWEST_ADDRESS:
                self.addresses.add(obj)
            return None
        if kind is bytes:
            return ("bytes", self._blobs.put(obj)) if len(obj) >= LARGE_BYTES else None
        if kind is Memory and len(obj.content) >= LARGE_BYTES and not self._region_of(obj):
            if id(obj) not in self._stored:  # the number tells two equal arrays apart
                key = self._blobs.put(obj.content.data)
                self._stored[id(obj)] = "array", key, len(self._stored)
            return self._stored[id(obj)]
        if id(obj) in self._names:
            return self._names[id(obj)]
        if issubclass(kind, _CODE):
            return _our_name(obj)
        if (
            (home := self._homes.get(id(obj)))
            and script.holds(home, obj)
            and self._is_constant(obj)
        ):
            return "attribute", *home, kind.__name__
        if issubclass(kind, set | frozenset):  # `reducer_override` is not asked about these
            self.sets[id(obj)] = obj
        is_sentinel = kind is not types.BuiltinFunctionType and faithful.is_sentinel(obj)
        return self._home_of_sentinel(obj) if is_sentinel else None

    def reducer_override(self, obj: Any) -> Any:
        kind: Any = type(obj)
        if kind is Memory and (region := self._region_of(obj)):
            return _view(obj.content, region)
        if kind is np.random.Generator:
            return kind, (obj.bit_generator,)
        if kind is np.random.PCG64 and type(obj.seed_seq) is np.random.SeedSequence:
            return compiled.pcg64, (obj.seed_seq.state, obj.state)
        if issubclass(kind, type):
            return self._reduce_class(obj)
        if kind is types.FunctionType:
            if _is_importable(obj):
                return NotImplemented
            return code.reduce_function(obj, _LOADING, self._blobs.code, self._spaces)
        if by_identity := self._reduce_by_identity(obj):
            return by_identity
        if reduced := views.reduce(obj) or (kind is not np.ndarray and self._reduce_special(obj)):
            return reduced
        if (reason := faithful.tie_to_other_processes(obj)) and kind is not np.memmap:
            raise TypeError(f"it is {reason}")
        if kind in _COPIED_VIEWS or (kind is not np.ndarray and self._is_shared_subclass(obj)):
            raise TypeError("it is a view that would come back as a copy")
        if is_tensor(obj) and obj.is_leaf and obj.grad is not None:  # torch's own pickle drops it
            gradient = None, {"grad": obj.grad}
            return *obj.__reduce_ex__(4)[:2], gradient, None, None, pickling.set_attributes
        make_generator(obj)
        is_plain = kind.__new__ is object.__new__ or issubclass(kind, enum.Enum)
        is_trusted = kind in self._trusted or kind in copyreg.dispatch_table
        if not (is_plain or is_trusted) and _is_envs(kind, self._packages):
            self.bypassed.add(kind)
            return compiled.with_attributes(obj)
        if hashed.has_own_hash(kind) and not is_trusted and _is_envs(kind, self._packages):
            self.bypassed |= {kind} if _has_own_hooks(kind, self._packages) else set()
            return hashed.reduce(obj)
        return super().reducer_override(obj)

    def ignores_hooks(self, kind: type) -> bool:
        if kind not in self._trusted and _has_own_hooks(kind, self._packages):
            self.bypassed.add(kind)
            return True
        return super().ignores_hooks(kind)

    def overlaps(self) -> list[views.Region]:
        """Return the memory that several parts share, but that each has saved for itself."""
        of_tensors = [each for each in self._memories.values() if each.storage]
        if not (of_tensors or self._detached or self.borrowed or self._may_overlap):
            return []
        of_both = [each for each in of_tensors if id(each) in self._of_arrays]
        contents = [each.content for each in (*self._memories.values(), *of_both)]
        return views.overlaps(views.bounds(x) for x in (*contents, *self._detached) if x.size)

    def memory_of_tensors(self) -> list[Array]:
        return [each.content for each in self._memories.values() if each.storage]

    def _is_constant(self, obj: object) -> bool:
        """What a module holds is, unless it is a generator or a hook has given it as state."""
        if self.is_hooks_state:
            return faithful.is_sentinel(obj)
        return not issubclass(type(obj), _GENERATORS)

    def _reduce_by_identity(self, obj: object) -> tuple[object, ...] | None:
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

    def _reduce_array(self, array: Array) -> tuple[Any, ...]:
        if self._regions and (region := self._region_of(array)):
            return _view(array, region)
        reduced = super()._reduce_array(array)
        memory = reduced[1][0]
        self._of_arrays.add(id(memory))
        if not (array.flags.owndata and array.flags.forc):
            if not np.may_share_memory(array, memory.content):
                self._detached.append(array)
            owner = views.owner_of(array)
            self._may_overlap |= getattr(owner, "nbytes", 0) != len(memory.content)
            if not isinstance(owner, np.ndarray):
                self.borrowed.append(array)
        return reduced

    def _region_of(self, obj: Array | Memory) -> views.Region | None:
        array = obj.content if isinstance(obj, Memory) else obj
        if not self._regions or not array.size or any(x.source is obj for x in self._regions):
            return None
        low, high = views.bounds(array)
        return next((x for x in self._regions if x.start <= low and high <= x.end), None)

    def _is_shared_subclass(self, obj: Any) -> bool:
        """Such an array pickles itself, and so cannot join a region."""
        if not issubclass(type(obj), np.ndarray) or not obj.size or type(obj) is np.memmap:
            return False
        self._detached.append(obj)
        return self._region_of(obj) is not None

    def _reduce_class(self, cls: type) -> Any:
        module, name = getattr(cls, "__module__", ""), cls.__qualname__
        if module != "__main__" and "<locals>" not in name:
            return super().reducer_override(cls)
        if module == "__main__" and "<locals>" not in name:
            self._blobs.script_names.add(name.partition(".")[0])
        if _is_importable(cls, True):
            return classes.find_class, (_LOADING, module, name, None)
        by_value = None if any(cls is x for x in pickling.known_objects) else _by_value(cls)
        return classes.find_class, (_LOADING, module, name, by_value, classes.traits_of(cls))

    def _reduce_special(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is Blobs:
            self._blobs.code |= obj.code
            self._blobs.script_names |= obj.script_names
            return inner_blobs, (_LOADING, obj.stored)
        if kind is types.MethodType and names.is_ours(obj.__func__):
            if not obj.__name__.startswith("_"):
                return getattr, (obj.__self__, obj.__name__)
        elif names.stored_class(kind) == "statistics":
            return object.__new__, (kind,), names.own_state(obj), None, None, names.set_own_state
        elif names.own_attributes(kind):
            raise TypeError(f"it is a {kind.__name__} that is none of the saved layers")
        elif renderers.is_renderer(obj):
            return renderers.reduce(obj)
        elif kind.__name__ == "Surface" and package_of_class(kind) == "pygame":
            return compiled.reduce_surface(obj)
        return files.reduce(obj, self._live)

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


def _is_importable(obj: Any, from_script: bool = False) -> bool:
    module = obj.__module__
    if module not in sys.modules or (module == "__main__" and not from_script):
        return False
    return code.look_up(code.space_of(module), obj.__qualname__) is obj


@functools.lru_cache(maxsize=1024)
def _is_envs(cls: type, packages: frozenset[str]) -> bool:
    package = package_of_class(cls)
    return bool(package) and (package in packages or faithful.is_users_class(cls))


@functools.lru_cache(maxsize=1024)
def _has_own_hooks(kind: type, packages: frozenset[str]) -> bool:
    return any(_is_envs(cls, packages) and not _HOOKS.isdisjoint(vars(cls)) for cls in kind.__mro__)


def _view(array: Array, region: views.Region) -> tuple[Any, ...]:
    layout = array.shape, array.dtype, array.ctypes.data - region.start, array.strides
    return names.named("array"), (region.source, *layout, array.flags.writeable)
