"""Rule 2: an env owns what its factory captures, as it would in a process of its own.

Each factory is pickled once, and unpickled for each env. What a fork would share between processes
stays itself: code, a module's objects, and handles such as pipes and shared memory. Large arrays
and tensors are shared until written. An env that is alone in its process needs no copy.
"""

from __future__ import annotations

import copy
import io
import math
import pickle
import types
from collections.abc import Collection, Sequence
from typing import cast

import numpy as np

from shmvec._base.envs.self_contained import Doubt
from shmvec._base.errors import from_signal_handler
from shmvec._base.objects import pickling, script
from shmvec._base.objects.array_file import LARGE_BYTES, ArrayFile, Place
from shmvec._base.objects.faithful import (
    FaithfulPickler,
    Memory,
    is_copied_on_write,
    is_users_class,
    reduce_function,
    tie_to_other_processes,
)
from shmvec._base.objects.script import ATOMS
from shmvec._base.objects.survey import Survey, globals_in
from shmvec._engine.worker.building import Factory

_CONTAINERS = (list, set, dict)
_CODE = (type, types.ModuleType, types.CodeType)
_HANDLES = ("multiprocessing", "socket", "_socket", "mmap", "_thread", "tempfile", "logging")
_WORTH_A_PROCESS_BYTES = 1 << 20  # of a pickle, whose copy takes several times as much
_MOST_BYTES = 1 << 28  # of all envs' pickles together, if they cannot have processes instead
_MOST_ARRAY_BYTES = 1 << 30  # of one, or of all together if the envs can have processes instead


class Captures:
    def __init__(
        self,
        factories: Sequence[Factory],
        sharing: Sequence[int],
        arrays: ArrayFile,
        may_regroup: bool,
    ) -> None:
        """The envs in `sharing` may share their process with others."""
        self.obstacle: Doubt | None = None  # why the rule cannot be kept for them
        self._kept: list[object] = []
        self._factories, self._arrays = factories, arrays
        self._numbers: dict[int, int] = {}
        self._packed: dict[int, bytes] = {}  # by the factory's `id`
        self._originals: list[object] = []  # so that no other object gets their `id`
        self._places: dict[tuple[int, int], tuple[Place, Memory]] = {}  # by address and size
        self._array_room = _MOST_ARRAY_BYTES if may_regroup else math.inf
        self._budget = (
            _WORTH_A_PROCESS_BYTES if may_regroup else _MOST_BYTES // max(len(sharing), 1)
        )
        if distinct := {id(factories[env_id]): factories[env_id] for env_id in sharing}:
            self._pack_all(distinct, may_regroup)
            self._places.clear()

    def factory(self, env_id: int, copied: bool) -> Factory:
        factory = self._factories[env_id]
        if not copied or id(factory) not in self._packed:
            return factory
        read, copies = self._arrays.reader(), {}

        def resolve(reference: Place | int) -> object:
            if isinstance(reference, Place):
                return read(reference)
            if reference < 0 and reference not in copies:
                copies[reference] = copy.copy(self._kept[~reference])
            return self._kept[reference] if reference >= 0 else copies[reference]

        return pickling.loads(self._packed[id(factory)], resolve)  # type: ignore[no-any-return]

    def keep(self, obj: object, as_it_is_now: bool = False) -> int:
        if id(obj) not in self._numbers:
            self._numbers[id(obj)] = len(self._kept)
            self._originals.append(obj)
            self._kept.append(copy.copy(obj) if as_it_is_now else obj)
        return self._numbers[id(obj)]

    def place(self, memory: Memory) -> Place | None:
        content = memory.content
        if len(content) < LARGE_BYTES:
            return None
        if (key := (content.ctypes.data, len(content))) not in self._places:
            self._array_room -= len(content)
            if len(content) > _MOST_ARRAY_BYTES or self._array_room < 0:
                raise pickling.TooLargeError
            self._places[key] = self._arrays.place(content), memory  # held, to keep its address
        return self._places[key][0]

    def note_obstacle(self, problem: str) -> None:
        self.obstacle = self.obstacle or Doubt("", f"what a factory captures {problem}", "")

    def _pack_all(self, factories: dict[int, Factory], may_regroup: bool) -> None:
        modules, private = script.ModuleObjects(own=True), _ScriptCaptures(list(factories.values()))
        for key, factory in factories.items():
            file = pickling.LimitedFile(self._budget)
            try:
                copier = _Copier(file, self, modules, private)
                self._packed[key] = pickling.dump_with(copier, file, factory)
            except pickling.TooLargeError:
                self.note_obstacle("is too large to copy for each env")
            except Exception as error:
                if from_signal_handler(error):
                    raise
                self.note_obstacle(f"cannot be copied ({error})")
            if self.obstacle and may_regroup:
                return


class _ScriptCaptures:
    """A global of the script that only factories use is captured, just as a local would be.

    One that the script's classes use, or code that assigns globals, is as a module's: it stays.
    """

    def __init__(self, factories: list[Factory]) -> None:
        survey, space = Survey(factories), script.own_globals()
        reads = {each: globals_in(each.__code__, "LOAD_") for each in survey.script_functions}
        writes = {each: globals_in(each.__code__, "STORE_") for each in survey.script_functions}
        assigned = set().union(*writes.values())
        anchors = [each for each in reads if writes[each] or reads[each] & assigned]
        pinned = Survey([*survey.classes, *anchors]).script_functions
        shared = set().union(*(reads.get(each, ()) for each in pinned))
        self.staying = {id(space[name]) for name in shared if name in space}
        self.functions = self.unpinned = set(reads).difference(pinned)
        names = set().union(*(reads[each] for each in self.functions)) - shared
        self.values = {name: space[name] for name in sorted(names) if name in space}
        if all(
            type(x) in ATOMS or isinstance(x, (*_CODE, types.FunctionType))
            for x in self.values.values()
        ):
            self.functions = set()

    def __reduce__(self) -> tuple[object, ...]:
        """It unpickles as the globals of one env's copies of those functions."""
        return _copy_of_globals, (), self.values, None, None, _update


def _copy_of_globals() -> dict[str, object]:
    return dict(script.own_globals())


def _update(space: dict[str, object], values: dict[str, object]) -> None:
    space.update(values)


class _Same:
    def __init__(self, obj: object) -> None:
        self.obj = obj


def _itself(obj: object) -> object:
    return obj


def _with_own_bytes(parts: tuple[object, ...]) -> tuple[object, ...]:
    """numpy makes the bytes in an array's state its memory, so no two copies may share them."""
    return tuple(
        pickling.Call(bytes, pickling.Call(memoryview, x))
        if type(x) is bytes
        else _with_own_bytes(x)
        if type(x) is tuple
        else x
        for x in parts
    )


class _Copier(FaithfulPickler):
    def __init__(
        self,
        file: io.BytesIO,
        captures: Captures,
        modules: script.ModuleObjects,
        private: _ScriptCaptures,
    ) -> None:
        super().__init__(file)
        self._captures, self._modules, self._private = captures, modules, private

    def persistent_id(self, obj: object) -> Place | int | None:
        """A number stands for an object that is kept, and its complement for a shallow copy."""
        kind, keep = type(obj), self._captures.keep
        if kind in ATOMS:
            return keep(obj) if isinstance(obj, (str, bytes)) and len(obj) > 200 else None
        if type(obj) is _Same:
            return keep(obj.obj)
        if type(obj) is Memory:
            return self._captures.place(obj)
        if self._stays(obj):
            return keep(obj)
        if kind in _CONTAINERS and len(held := cast("Collection[object]", obj)) > 1000:
            items = (*held, *held.values()) if type(held) is dict else held
            if ATOMS.issuperset(map(type, items)):  # the first env may get the original
                return ~keep(obj, as_it_is_now=True)
        return None

    def reducer_override(self, obj: object) -> pickling.Reduction:
        if type(obj) is types.FunctionType:
            is_private = obj in self._private.functions
            return reduce_function(obj, self._private if is_private else _Same(obj.__globals__))
        try:
            reduced: pickling.Reduction | str = super().reducer_override(obj)
            if reduced is NotImplemented and type(obj) not in self.dispatch_table:
                reduced = obj.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        except Exception as error:
            if from_signal_handler(error):
                raise
            self._captures.note_obstacle(f"cannot be copied: a {type(obj).__name__} ({error})")
            return _itself, (_Same(obj),)
        if isinstance(reduced, str):
            return _itself, (_Same(obj),)
        if issubclass(type(obj), np.ndarray) and type(reduced) is tuple:
            return _with_own_bytes(reduced)
        return reduced

    def ignores_hooks(self, kind: type) -> bool:
        """A fork would ignore them too. A library's are trusted, as it may have C state."""
        return super().ignores_hooks(kind) or is_users_class(kind)

    def _stays(self, obj: object) -> bool:
        kind = type(obj)
        if type(obj) is types.FunctionType:
            if obj in self._private.functions:
                return False
            if not (obj.__closure__ or obj.__defaults__ or obj.__kwdefaults__):
                return True
            is_local = "<" in obj.__qualname__ and not self._is_a_modules(obj)
            return not (is_local or obj in self._private.unpinned)
        if kind is object or issubclass(kind, _CODE) or self._is_a_modules(obj):
            return True
        if is_copied_on_write(obj):  # it may be larger than the memory, and a fork copies it free
            self._captures.note_obstacle("is a copy-on-write mapping")
            return True
        is_file = issubclass(kind, io.IOBase) and kind not in (io.BytesIO, io.StringIO)
        is_handle = is_file or str(kind.__module__).partition(".")[0] in _HANDLES
        return is_handle or tie_to_other_processes(obj) is not None

    def _is_a_modules(self, obj: object) -> bool:
        return id(obj) in self._private.staying or self._modules.has(obj)
