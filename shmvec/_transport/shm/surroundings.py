"""What a fork would inherit from the caller, and a clean template has to be told."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import logging
import multiprocessing
import sys
import types
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium.envs import registration

from shmvec._data import failures, script
from shmvec._data.pickling import Known
from shmvec._group.building import FactoryNotPortableError
from shmvec._group.registry import (
    Registrations,
    export_registrations,
    install_registrations,
    quieten,
)
from shmvec._transport.shm.bundle import Bundle
from shmvec._transport.shm.relay import Routes

_log = logging.getLogger("shmvec")
_GYMNASIUMS = ("gymnasium", "gymnasium.core", "gymnasium.wrappers.common")
# Constants of the user's own modules that the template has not imported. See `check_late_modules`.
_late_constants: dict[str, dict[str, Any]] = {}


def modules_to_import(bundle: Bundle) -> list[str]:
    """Return the modules that the envs will need, to import them once for all workers."""
    names = {name for name in bundle.modules if name in sys.modules}
    for word in bundle.words:
        package, _, env_id = word.rpartition(":")
        entry_point = getattr(registration.registry.get(env_id), "entry_point", None)
        if isinstance(entry_point, str):
            names.add(entry_point.partition(":")[0])
        elif entry_point is not None:
            names.add(getattr(entry_point, "__module__", "__main__"))
        if package and env_id in registration.registry:
            names.add(package)
    if not bundle.words.isdisjoint({"environ", "putenv", "chdir"}):  # it may prepare for an import
        names &= sys.modules.keys()
    return sorted(names - {"__main__"})


def import_modules(names: list[str]) -> None:
    for name in names:
        with contextlib.suppress(Exception):  # the env that needs it will say what is wrong
            importlib.import_module(name)


@dataclasses.dataclass
class Surroundings:
    argv: list[str]
    script_file: str | None
    authkey: bytes  # with which a Manager's proxies connect
    registrations: Registrations
    routes: Routes
    filters: list[tuple[Any, ...]]
    numpy_errors: Any
    recursion_limit: int
    torch_dtype: str | None  # the default one
    constants: dict[str, dict[str, Any]]
    stands_in_for_fork: bool

    @classmethod
    def of_caller(cls, modules: list[str], known: Known, stands_in_for_fork: bool) -> Surroundings:
        filters = [
            (action, message, (category.__module__, category.__name__), *rest)
            for action, message, category, *rest in warnings.filters
            if isinstance(category, type)
        ]
        watched = {
            name: module
            for name, module in list(sys.modules.items())
            if stands_in_for_fork and _may_hold_settings(name, module, modules)
        }
        if stands_in_for_fork:
            _refuse_patches([*watched.values(), *map(sys.modules.get, _GYMNASIUMS)])
        torch = sys.modules.get("torch")
        return cls(
            sys.argv,
            script.own_globals().get("__file__"),
            bytes(multiprocessing.current_process().authkey),
            export_registrations(known),
            Routes.of_caller(),
            filters,
            np.geterr(),
            sys.getrecursionlimit(),
            None if torch is None else str(torch.get_default_dtype()).removeprefix("torch."),
            {name: _constants(module) for name, module in watched.items()},
            stands_in_for_fork,
        )

    def install_before_imports(self) -> None:
        sys.argv[:] = self.argv
        sys.modules["__main__"] = main = types.ModuleType("__main__")
        if self.script_file is not None:
            main.__file__ = self.script_file
        multiprocessing.current_process().authkey = self.authkey
        install_registrations(self.registrations)
        failures.suggest_fork = self.stands_in_for_fork

    def install_after_imports(self, relay: int) -> None:
        self.routes.install(relay)
        np.seterr(**self.numpy_errors)
        sys.setrecursionlimit(self.recursion_limit)
        if self.torch_dtype not in (None, "float32"):
            torch = importlib.import_module("torch")
            torch.set_default_dtype(getattr(torch, self.torch_dtype))
        warnings.resetwarnings()
        for action, message, (module, name), *rest in self.filters:
            category = getattr(sys.modules.get(module), name, None)
            if category is not None:
                warnings.filters.append((action, message, category, *rest))  # type: ignore[attr-defined]
        quieten()
        for name, constants in self.constants.items():
            if name in sys.modules:
                owners = _owners(sys.modules[name])
                for path, value in _changed(name, constants).items():
                    owner, _, key = path.rpartition(".")
                    if owner in owners:
                        setattr(owners[owner], key, value)
            else:
                _late_constants[name] = constants


def check_late_modules() -> None:
    """After the build: a module that only a factory imported was used without the changes."""
    for name in [name for name in _late_constants if name in sys.modules]:
        if changed := _changed(name, _late_constants.pop(name)):
            _log.warning(
                "%s has other values in this worker than in your process: %s. If you changed "
                'them, pass context="fork", or set them in the factory.',
                *(name, ", ".join(changed)),
            )


def _may_hold_settings(name: str, module: Any, needed: list[str]) -> bool:
    if name in needed:
        return name.partition(".")[0] not in ("numpy", "torch", "shmvec", *sys.stdlib_module_names)
    return script.is_users_module(module)


def _owners(module: Any) -> dict[str, Any]:
    """Return a module, under no name, and the classes that it defines."""
    return {"": module} | {
        name: value
        for name, value in list(vars(module).items())
        if issubclass(type(value), type) and value.__module__ == vars(module).get("__name__")
    }


def _attributes(module: Any) -> Iterator[tuple[str, Any]]:
    for name, owner in _owners(module).items():
        for key, value in list(vars(owner).items()):
            yield f"{name}.{key}".lstrip("."), value


def _refuse_patches(modules: list[Any]) -> None:
    """A clean worker would import these modules without what the script has put into them."""
    for module in filter(None, modules):
        for path, value in _attributes(module):
            if type(value) is types.FunctionType and value.__globals__ is script.own_globals():
                raise FactoryNotPortableError(f"the script has replaced {module.__name__}.{path}")


def _constants(module: Any) -> dict[str, Any]:
    return {
        path: value
        for path, value in _attributes(module)
        if not path.rpartition(".")[2].startswith("_") and script.is_plain(value)
    }


def _changed(name: str, constants: dict[str, Any]) -> dict[str, Any]:
    own = dict(_attributes(sys.modules[name]))
    return {
        path: value
        for path, value in constants.items()
        if path not in own or (script.is_plain(own[path]) and own[path] != value)
    }
