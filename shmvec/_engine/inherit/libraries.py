"""Rule 3, for libraries: no clean worker builds an env on other settings than the caller's.

The caller sums up the data of the libraries that the envs may use, and the template compares its
own with that. Public constants travel. Any other difference is raised before an env is built.
"""

from __future__ import annotations

import contextlib
import enum
import importlib
import io
import logging
import multiprocessing
import pickle
import sys
import types
from collections.abc import Container, Iterator, Sequence

import numpy as np

from shmvec._base.errors import FactoryNotPortableError, NotPicklableError, from_signal_handler
from shmvec._base.objects import pickling, script
from shmvec._base.objects.faithful import FaithfulPickler
from shmvec._base.objects.installed import package_of
from shmvec._base.objects.survey import Survey
from shmvec._engine.inherit import forking
from shmvec._engine.inherit.contents import put, value_or_contents
from shmvec._engine.inherit.paths import MISSING, Path, attributes
from shmvec._engine.inherit.picture import Painter, is_users_code
from shmvec._engine.inherit.reach import BYSTANDERS, PLAIN, RUNTIMES, Reach, is_known
from shmvec._engine.inherit.settings import FLAGS, install_flags, read_flags
from shmvec._engine.worker.building import load_factory

_log = logging.getLogger("shmvec")
_CONSTANTS = (tuple, bytes, frozenset, type, types.FunctionType, types.BuiltinFunctionType)
_TABLES = (dict, list, set, np.ndarray)


class CannotTellError(Exception):
    """A library may have been changed where nobody can see it, and nothing rules out a fork."""


class LibraryChangedError(FactoryNotPortableError):
    paths: tuple[Path, ...]
    against_fork: str | None


class Libraries:
    """Made in the caller, and opened in the template. What is in `carries` travels too."""

    def __init__(self, survey: Survey, known: pickling.Known, carries: Sequence[Path]) -> None:
        reach = Reach(survey)
        if reach.doubts:  # a fork spares the rest
            _weigh_fork(reach)
        loaded = [name for name, each in list(sys.modules.items()) if _is_module(each)]
        reached = [name for name in loaded if name in reach.modules]
        self.own_modules = [x for x in reached if script.is_users_module(sys.modules[x])]
        self.objects: dict[int, Path] = {}  # by `id`: what the template has of its own
        self._imports = [name for name in reached if package_of(name) not in BYSTANDERS]
        self._digests: dict[str, dict[Path, str]] = {}
        self._whole: set[str] = set()  # the modules of which all is compared
        self._constants: dict[Path, object] = {}
        self._packages = {"gymnasium", "numpy", *map(package_of, reach.modules | reach.beyond)}
        self._read(loaded, reach, survey.words)
        # As they are now, for a template that has to be started again later.
        self._constants = pickle.loads(pickle.dumps(self._constants))
        known = pickling.Known({}, known.script)
        self._flags = self._read_flags(reach, known)
        self._against_fork = _weigh_fork(reach)
        self._carried = _pickle(carries, reach, known)
        if reach.doubts and not carries:
            _warn_of_doubts(reach)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"objects": {}}

    def require_no_use_of(self, modules: Sequence[str]) -> None:
        """Their settings cannot travel."""
        if used := [name for name in modules if package_of(name) in self._packages]:
            error = LibraryChangedError(f"the settings of {' and '.join(used)} cannot travel")
            error.paths, error.against_fork = (), self._against_fork
            raise error

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Around the arrival of the user's own code and data, which may add to the libraries'."""
        for name in self._imports:
            with contextlib.suppress(Exception):  # the env that needs it will say what is wrong
                importlib.import_module(name)
        if self._flags is not None:
            install_flags(*load_factory(pickling.loads, self._flags))
        painter = Painter()
        for path, value in self._constants.items():
            if path.module in sys.modules and painter.digest(path.value()) != painter.digest(value):
                _try_to_put(path, value)
        with contextlib.suppress(Exception):  # they are then still different, and named
            for path, value in pickling.loads(self._carried).items():
                _try_to_put(path, value)
        try:
            yield
        finally:  # a difference may be why the rest did not arrive
            if paths := tuple(self._differences()):
                error = LibraryChangedError(_say_changed(paths))
                error.paths, error.against_fork = paths, self._against_fork
                raise error

    def _read(self, loaded: list[str], reach: Reach, words: Container[str]) -> None:
        of_known, of_unknown, imports = Painter(), Painter(), set(self._imports)
        for name in loaded:
            package = package_of(name)
            if package not in self._packages:
                continue
            if name in self.own_modules:
                self._read_own(name, reach, words)
            elif not is_known(name):
                if name in reach.modules:
                    self._read_unknown(name, of_unknown, reach)
            elif package in PLAIN:
                self._read_whole(name, of_known)
            elif package in RUNTIMES or name in imports:
                self._read_surface(name, of_known, name in imports, words)

    def _read_unknown(self, module: str, painter: Painter, reach: Reach) -> None:
        painter.met_native = painter.met_cache = False
        self._read_whole(module, painter)
        if painter.met_native:
            reach.note_native(package_of(module))
        if painter.met_cache:
            reach.note_cache(module)
        if painter.missed_some():
            reach.doubts[package_of(module)] = f"{module} has data that lies too deep to compare"

    def _read_own(self, module: str, reach: Reach, words: Container[str]) -> None:
        """Its data travels. But its functions and enums can hold state too, and go by name."""
        painter = Painter()
        named = [x for x in attributes(module) if x[0].names[-1] in words and _is_code(*x)]
        self._digests[module] = {path: painter.digest(value) for path, value in named}
        if painter.met_cache:
            reach.note_cache(module)

    def _read_whole(self, module: str, painter: Painter) -> None:
        self._whole.add(module)
        self._digests[module] = digests = {}
        for path, value in attributes(module):
            if _is_cache(path, value):
                painter.met_cache |= bool(value)
                continue
            digests[path] = painter.digest(value)
            if script.is_plain(value) and _is_public(path.names):
                self._constants[path] = value
            is_constant = script.is_plain_atom(value) or issubclass(type(value), _CONSTANTS)
            if len(path.names) == 1 and not is_constant:
                self.objects.setdefault(id(value), path)

    def _read_flags(self, reach: Reach, known: pickling.Known) -> bytes | None:
        if "absl" not in map(package_of, reach.modules) or FLAGS.module not in sys.modules:
            return None
        self.objects[id(FLAGS.value())] = FLAGS
        try:
            return pickling.dumps(read_flags(), "FLAGS", known=known)
        except NotPicklableError as error:
            reach.doubts["absl"] = str(error)
            return None

    def _read_surface(
        self, module: str, painter: Painter, is_named: bool, words: Container[str]
    ) -> None:
        """Of a runtime or the standard library: replaced code. Of a runtime also its public
        constants, and the tables that the envs' code names."""
        digests = {}
        has_settings = package_of(module) in RUNTIMES and _is_public(module.split("."))
        for path, value in attributes(module):
            if script.is_plain_atom(value):
                # Other names may well be its own book-keeping.
                is_setting = is_named or path.names[-1].isupper()
                if has_settings and is_setting and _is_public(path.names):
                    self._constants[path] = value
            elif type(value) in _TABLES:
                way = [*module.split(".")[1:] * (not is_named), *path.names]
                if has_settings and all(name in words for name in way) and _is_public(way):
                    digests[path] = painter.digest(value)
                    self._imports.append(module)
            elif callable(value) and path.names[-1] != "_" and is_users_code(value):
                digests[path] = painter.digest(value)
                self._imports.append(module)
        self._digests[module] = digests

    def _differences(self) -> Iterator[Path]:
        painter = Painter()
        for module, digests in self._digests.items():
            if not _is_module(sys.modules.get(module)):
                continue
            for path, digest in digests.items():
                if (value := path.value()) is MISSING and len(path.names) == 1:
                    with contextlib.suppress(Exception):  # a module may make it on first use
                        value = getattr(sys.modules[module], path.names[0])
                if painter.digest(value) != digest:
                    yield path
            if module in self._whole:  # what the caller has deleted
                found = (path for path, x in attributes(module) if not _is_cache(path, x))
                yield from (path for path in found if path not in digests)


def _weigh_fork(reach: Reach) -> str | None:
    """Return what rules out a fork. If there is a doubt, and a fork is no risk, ask for one."""
    if sys.platform != "linux":
        return forking.UNSAFE_HERE
    if runtime := forking.lost_in_fork(reach.modules | reach.beyond):
        return f"the envs use {runtime}, as this process has"
    if reach.uses_executor:
        return "the envs use an executor, whose threads a fork lacks"
    if not reach.doubts:
        return None
    if reach.native and (in_use := forking.runtime_in_use()):
        return in_use  # the threads may be that library's, and a fork would wait for them
    if multiprocessing.get_start_method(allow_none=True) in (None, "fork"):
        raise CannotTellError(next(iter(reach.doubts.values())))
    return None


def _warn_of_doubts(reach: Reach) -> None:
    """Only of the libraries that the user's code refers to, and so can have changed."""
    survey = Survey(list(script.own_globals().values()))
    named = {"__main__", *map(package_of, survey.modules | survey.imports)}
    if doubts := [doubt for package, doubt in reach.doubts.items() if package in named]:
        _log.warning(
            "The workers start clean, and %s. If the envs depend on what you set there, set it "
            'inside the factory, or pass context="fork".',
            " and ".join(doubts),
        )


def _pickle(paths: Sequence[Path], reach: Reach, known: pickling.Known) -> bytes:
    """As one graph, so that two names of one object stay so."""
    file = io.BytesIO()
    try:
        if reach.native.intersection(package_of(path.module) for path in paths):
            raise TypeError("the library keeps state outside Python")
        values = {path: value_or_contents(path) for path in paths}
        return pickling.dump_with(FaithfulPickler(file, known), file, values)
    except Exception as error:
        if from_signal_handler(error):
            raise
        message = f"{_say_changed(paths)}, which cannot travel ({error})"
        raise FactoryNotPortableError(message) from error


def _try_to_put(path: Path, value: object) -> None:
    with contextlib.suppress(AttributeError, TypeError):  # it is then still different, and named
        put(path, value)


def _is_code(path: Path, value: object) -> bool:
    if type(value) in (staticmethod, classmethod):
        value = value.__func__  # type: ignore[attr-defined]
    if issubclass(type(value), enum.Enum):
        return len(path.names) > 1
    is_function = type(value) is types.FunctionType or hasattr(type(value), "cache_info")
    return is_function and getattr(value, "__qualname__", "") == ".".join(path.names)


def _is_cache(path: Path, value: object) -> bool:
    return issubclass(type(value), dict) and "cache" in path.names[-1].lower()


def _is_module(value: object) -> bool:
    return issubclass(type(value), types.ModuleType)


def _is_public(names: Sequence[str]) -> bool:
    return not any(name.startswith("_") for name in names)


def _say_changed(paths: Sequence[Path]) -> str:
    named = ", ".join(map(str, paths[:5]))
    return f"your process has changed {named}{' and more' if len(paths) > 5 else ''}"
