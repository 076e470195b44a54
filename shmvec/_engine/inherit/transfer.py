"""Rule 3: in a clean start, the data of the user's own modules arrives whole.

It is pickled as one graph with the factories, and put in place once the template has imported those
modules. The template is then like a fork of the caller. What cannot travel is named.
"""

from __future__ import annotations

import contextvars
import enum
import importlib
import io
import queue
import signal
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias, cast

import numpy as np

from shmvec._base.errors import FactoryNotPortableError, from_signal_handler
from shmvec._base.objects import pickling, script
from shmvec._base.objects.array_file import LARGE_BYTES, ArrayFile, Place
from shmvec._base.objects.faithful import (
    FaithfulPickler,
    Memory,
    is_copied_on_write,
    is_sentinel,
    is_users_class,
    reduce_function,
    state_of,
    tie_to_other_processes,
)
from shmvec._base.objects.survey import Survey
from shmvec._base.trees import digest_of, is_tensor
from shmvec._engine.inherit.contents import Contents, of_own_function, put
from shmvec._engine.inherit.libraries import Libraries
from shmvec._engine.inherit.paths import Path, attributes
from shmvec._engine.worker.building import Factory

Handler: TypeAlias = Callable[[int, types.FrameType | None], object]
_UNNAMED_BYTES = 1 << 20  # of one value that no code of the envs' names, such as a replay buffer


class _AlreadyThere(NamedTuple):
    """What the template has of its own, and so is referred to by name."""

    known: pickling.Known
    own_modules: list[str]
    libraries: script.ModuleObjects
    anchors: dict[int, Path]  # by `id`: what stays as its import made it


class Transfer:
    """Made in the caller, and opened in the template. Modules' data goes only with `libraries`."""

    def __init__(
        self,
        factories: Sequence[Factory],
        survey: Survey,
        known: pickling.Known,
        arrays: ArrayFile,
        libraries: Libraries | None,
    ) -> None:
        self._left: dict[Path, object] = {}  # what cannot travel, in outline
        there = _AlreadyThere(
            pickling.Known({}, known.script),
            libraries.own_modules if libraries else [],
            script.ModuleObjects(own=False),
            dict(libraries.objects) if libraries else {},
        )
        values = dict(self._own_data(survey.words, there))
        handlers = {each: signal.getsignal(each) for each in script.TIMER_SIGNALS}
        handlers = {number: each for number, each in handlers.items() if _is_users_code(each)}
        file = io.BytesIO()
        try:
            sender = _Sender(file, there, arrays)
            sender.factories = list(factories)
            graph = values, handlers, sender.factories, survey.classes
            self._pickled = pickling.dump_with(sender, file, graph)
        except Exception as error:
            if from_signal_handler(error):
                raise
            raise FactoryNotPortableError(f"a factory cannot be pickled: {error}") from error

    def open(self, arrays: ArrayFile) -> tuple[list[Factory], list[type], dict[int, Handler]]:
        """Return the factories, their classes and the timers' handlers, and set modules' data."""
        read, pickled, self._pickled = arrays.reader(stays_unchanged=True), self._pickled, b""
        try:
            values, handlers, factories, classes = pickling.loads(
                pickled, lambda found: read(found) if type(found) is Place else found.value()
            )
        except Exception as error:
            raise FactoryNotPortableError(
                f"a worker cannot unpickle a factory: {error!r}"
            ) from error
        for path, outline in self._left.items():
            if _outline(path.value()) != outline:
                raise FactoryNotPortableError(f"{path} cannot be pickled, and no import makes it")
        for path, value in values.items():
            if not _is_same(path.value(), value):
                put(path, value)
        return factories, classes, handlers

    def _own_data(self, words: set[str], there: _AlreadyThere) -> Iterator[tuple[Path, object]]:
        """Yield what travels. What does not is added to the anchors."""
        libraries, anchors = there.libraries, there.anchors
        held = [pair for name in there.own_modules for pair in attributes(name)]
        found = [pair for path, value in held for pair in _data_in(path, value)]
        for path, value in found:
            if type(value) is object or (not script.is_plain_atom(value) and libraries.has(value)):
                anchors.setdefault(id(value), path)
            elif _may_be_awaited(value) and id(value) not in anchors:
                anchors[id(value)] = path
                if path.names[-1] in words:
                    self._left[path] = _outline(value)
        named = [path for path, _ in held if path.names[-1] in words]
        found += [(path, own) for path in named if (own := of_own_function(path))]
        for path, value in found:
            is_named = path.names[-1] in words or path.names[-1].startswith("__")
            if anchors.get(id(value)) == path:
                continue
            try:
                if not script.is_plain_atom(value):
                    _Sender(pickling.LimitedFile(_UNNAMED_BYTES), there, None).dump(value)
            except pickling.TooLargeError:
                if not is_named:
                    continue
            except Exception as error:
                if from_signal_handler(error):
                    raise
                anchors.setdefault(id(value), path)
                if is_named and type(value) is not Contents:  # that is compared anyway
                    self._left[path] = _outline(value)
                continue
            yield path, value


def _data_in(path: Path, value: object) -> Iterator[tuple[Path, object]]:
    """Yield an attribute if it is data or replaced code, and of a function its defaults."""
    name, kind = path.names[-1], type(value)
    if issubclass(type(path.owner()), enum.EnumMeta):
        return
    if type(value) is types.FunctionType:
        if value.__globals__ is script.own_globals() or value.__name__ != name:
            yield path, value
        elif value.__module__ == path.module:
            for part in ("__defaults__", "__kwdefaults__"):
                defaults = getattr(value, part) or ()
                each = defaults.values() if isinstance(defaults, dict) else defaults
                if not all(map(script.is_plain_atom, each)):
                    yield Path(path.module, (*path.names, part)), defaults
    elif not name.startswith("__"):
        if issubclass(kind, type):
            if cast(type, value).__name__ != name:
                yield path, value
        elif not (hasattr(kind, "__get__") or issubclass(kind, types.ModuleType)):
            yield path, value


def _may_be_awaited(value: object) -> bool:
    """By a thread that the import starts, which a copy would never wake."""
    if issubclass(type(value), queue.Queue):
        return cast("queue.Queue[object]", value).empty()
    return type(value) is threading.Event and not value.is_set()


def _is_users_code(value: object) -> bool:
    module = sys.modules.get(getattr(getattr(value, "func", value), "__module__", ""))
    return module is sys.modules["__main__"] or script.is_users_module(module)


def _is_same(own: object, callers: object) -> bool:
    if own is callers:
        return True
    return type(own) is type(callers) and script.is_plain_atom(own) and own == callers


def _outline(value: object, depth: int = 0) -> object:
    """Return what two processes can compare of a value that cannot be pickled."""
    kind = type(value)
    if script.is_plain_atom(value):
        return repr(value)
    if kind.__module__.startswith("multiprocessing") or (
        (tie_to_other_processes(value) or is_copied_on_write(value)) and kind.__name__ != "memmap"
    ):
        return id(value), "of one process"
    if kind is np.ndarray or issubclass(kind, np.generic) or (is_tensor(value) and value.is_cpu):  # type: ignore[attr-defined]
        return digest_of(value)
    parts: Iterable[object] = ()
    if isinstance(value, contextvars.ContextVar):
        parts = [value.get(None)]
    elif isinstance(value, queue.Queue | threading.Event):
        parts = [_may_be_awaited(value)]
    elif isinstance(value, threading.local):
        parts = vars(value).values()
    elif isinstance(value, dict | list | tuple) and depth < 3:
        parts = value.values() if isinstance(value, dict) else value
    elif (is_users_class(kind) or kind.__name__.endswith("Namespace")) and depth < 3:
        parts = (state_of(value)[0] or {}).values()
    return kind.__name__, [_outline(part, depth + 1) for part in parts]


class _GlobalsOf:
    """Unpickles as a module's globals."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __reduce__(self) -> tuple[object, ...]:
        return _globals_of, (self._module,)


def _globals_of(module: str) -> dict[str, object]:
    return vars(importlib.import_module(module))


class _Sender(FaithfulPickler):
    """Without `arrays` it only tries, and charges the file for what it would have stored."""

    def __init__(self, file: io.BytesIO, there: _AlreadyThere, arrays: ArrayFile | None) -> None:
        super().__init__(file, there.known)
        self._there, self._arrays = there, arrays
        self._places: dict[int, Place] = {}
        self._stored = 0
        self.factories: list[Factory] = []

    def persistent_id(self, obj: object) -> Place | Path | None:
        if obj is self.factories:
            self.renews_locks = False  # one that is no module's is to be shared with the caller
        if type(obj) is Memory and len(obj.content) >= LARGE_BYTES:
            if id(obj) not in self._places:
                self._stored += len(obj.content)
                if self._arrays is None and self._stored > _UNNAMED_BYTES:
                    raise pickling.TooLargeError
                place = self._arrays.place(obj.content) if self._arrays else Place(0, 0)
                self._places[id(obj)] = place
            return self._places[id(obj)]
        may_be_named = type(obj) not in script.ATOMS and is_sentinel(obj)
        if may_be_named and (home := self._there.libraries.home_of(obj)):
            return Path(*home)
        return self._there.anchors.get(id(obj))

    def reducer_override(self, obj: object) -> pickling.Reduction:
        if reason := "mapped memory" if is_copied_on_write(obj) else tie_to_other_processes(obj):
            raise TypeError(f"it holds {reason}, which belongs to this process")
        reduced = super().reducer_override(obj)
        if type(obj) is not types.FunctionType or reduced is NotImplemented:
            return reduced
        module = obj.__globals__.get("__name__")
        is_own = module in self._there.own_modules
        return reduce_function(obj, _GlobalsOf(str(module))) if is_own else reduced
