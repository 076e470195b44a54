"""Rule 3, for libraries: no clean worker builds an env on other settings than the caller's.

The caller sums up the data of the libraries that the envs may use, and the template compares its
own with that. Public constants travel. Any other difference is raised before an env is built.
"""

from __future__ import annotations

import contextlib
import importlib
import io
import logging
import multiprocessing
import sys
import types
from collections.abc import Iterator, Sequence

from shmvec._data import pickling, script
from shmvec._data.faithful import FaithfulPickler
from shmvec._errors import FactoryNotPortableError, from_signal_handler
from shmvec._inherit import forking
from shmvec._inherit.paths import MISSING, Path
from shmvec._inherit.picture import Painter, attributes, is_users_code
from shmvec._inherit.reach import BYSTANDERS, PLAIN, RUNTIMES, Reach, is_known, package_of
from shmvec._inherit.survey import Survey

_log = logging.getLogger("shmvec")
_CONSTANTS = (tuple, bytes, frozenset, type, types.FunctionType, types.BuiltinFunctionType)


class CannotTellError(Exception):
    """A library may have been changed where nobody can see it, and nothing rules out a fork."""


class LibraryChangedError(FactoryNotPortableError):
    paths: tuple[Path, ...]
    against_fork: str | None


class Libraries:
    """Made in the caller, and opened in the template. What is in `carries` travels too."""

    def __init__(self, survey: Survey, known: pickling.Known, carries: Sequence[Path]) -> None:
        reach = Reach(survey)
        loaded = [x for x, each in list(sys.modules.items()) if _is_module(each)]
        reached = [name for name in loaded if name in reach.modules]
        self.own_modules = [x for x in reached if script.is_users_module(sys.modules[x])]
        self.objects: dict[int, Path] = {}  # by `id`: what the template has of its own
        self._imports = [x for x in reached if package_of(x) not in BYSTANDERS]
        self._digests: dict[str, dict[Path, str]] = {}
        self._whole: set[str] = set()  # the modules of which all is compared
        self._constants: dict[Path, object] = {}
        self._native, self._doubt = reach.native, reach.doubt
        used = reach.modules | reach.beyond
        packages = {"gymnasium", "numpy", *map(package_of, used)}
        for name in loaded:
            package = package_of(name)
            if not is_known(name):
                if name in reach.modules and name not in self.own_modules:
                    self._read_whole(name)
            elif package in PLAIN and package in packages:
                self._read_whole(name)
            elif (package in RUNTIMES and package in packages) or name in self._imports:
                self._read_surface(name, name in reach.modules)
        self._against_fork = self._weigh_fork(used, is_first_try=not carries)
        self._carried = self._pickle(carries, known)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"objects": {}}

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Around the arrival of the user's own code and data, which may add to the libraries'."""
        for name in self._imports:
            with contextlib.suppress(Exception):  # the env that needs it will say what is wrong
                importlib.import_module(name)
        painter = Painter()
        for path, value in self._constants.items():
            if path.module in sys.modules and painter.digest(path.value()) != painter.digest(value):
                _put(path, value)
        with contextlib.suppress(Exception):  # they are then still different, and named
            for path, value in pickling.loads(self._carried).items():
                _put(path, value)
        try:
            yield
        finally:  # a difference may be why the rest did not arrive
            if paths := tuple(self._differences()):
                error = LibraryChangedError(_say_changed(paths))
                error.paths, error.against_fork = paths, self._against_fork
                raise error

    def _read_whole(self, module: str) -> None:
        painter, is_unknown = Painter(), not is_known(module)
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
        if is_unknown and painter.met_native:
            self._native.add(package_of(module))
        if is_unknown and painter.met_cache:
            self._doubt = f"{module} has cached results, which you may have changed"

    def _read_surface(self, module: str, is_named: bool) -> None:
        """Of a runtime or the standard library: replaced code, and a runtime's public constants."""
        painter, digests = Painter(), {}
        has_settings = package_of(module) in RUNTIMES and _is_public(module.split("."))
        for path, value in attributes(module):
            if script.is_plain_atom(value):
                if has_settings and _is_public(path.names):
                    digests[path] = painter.digest(value)
                    if is_named or path.names[-1].isupper():  # others may be flags of its own
                        self._constants[path] = value
            elif callable(value) and path.names[-1] != "_" and is_users_code(value):
                digests[path] = painter.digest(value)
                self._imports.append(module)
        self._digests[module] = digests

    def _weigh_fork(self, used: set[str], is_first_try: bool) -> str | None:
        """Return what rules out a fork, and ask for one if nothing does and there is a doubt."""
        against = None
        if sys.platform != "linux":
            against = f"forking is unsafe on {sys.platform}"
        elif runtime := forking.lost_in_fork(used):
            against = f"the envs use {runtime}, as this process has"
        doubt = f"{min(self._native)} keeps state outside Python" if self._native else self._doubt
        if doubt is None:
            return against
        in_use = against or forking.runtime_in_use()
        if not in_use and multiprocessing.get_start_method(allow_none=True) in (None, "fork"):
            raise CannotTellError(doubt)
        if is_first_try:
            _log.warning(
                "The workers start clean, and %s. If the envs depend on what you set there, set "
                'it inside the factory, or pass context="fork".',
                doubt,
            )
        return in_use if self._native else against  # the threads may be that library's

    def _pickle(self, paths: Sequence[Path], known: pickling.Known) -> bytes:
        """As one graph, so that two names of one object stay so."""
        file = io.BytesIO()
        try:
            if self._native.intersection(package_of(path.module) for path in paths):
                raise TypeError("the library keeps state outside Python")
            pickler = FaithfulPickler(file, pickling.Known({}, known.script))
            return pickling.dump_with(pickler, file, {path: path.value() for path in paths})
        except Exception as error:
            if from_signal_handler(error):
                raise
            message = f"{_say_changed(paths)}, which cannot travel ({error})"
            raise FactoryNotPortableError(message) from error

    def _differences(self) -> Iterator[Path]:
        painter = Painter()
        for module, digests in self._digests.items():
            if not _is_module(sys.modules.get(module)):
                continue
            for path, digest in digests.items():
                if path.value() is MISSING and len(path.names) == 1:
                    with contextlib.suppress(Exception):  # a module may make it on first use
                        getattr(sys.modules[module], path.names[0])
                if painter.digest(path.value()) != digest:
                    yield path
            if module in self._whole:  # what the caller has deleted
                found = (path for path, x in attributes(module) if not _is_cache(path, x))
                yield from (path for path in found if path not in digests)


def _put(path: Path, value: object) -> None:
    with contextlib.suppress(AttributeError, TypeError):  # it is then still different, and named
        setattr(path.owner(), path.names[-1], value)


def _is_cache(path: Path, value: object) -> bool:
    return issubclass(type(value), dict) and "cache" in path.names[-1].lower()


def _is_module(value: object) -> bool:
    return issubclass(type(value), types.ModuleType)


def _is_public(names: Sequence[str]) -> bool:
    return not any(name.startswith("_") for name in names)


def _say_changed(paths: Sequence[Path]) -> str:
    named = ", ".join(map(str, paths[:5]))
    return f"your process has changed {named}{' and more' if len(paths) > 5 else ''}"
