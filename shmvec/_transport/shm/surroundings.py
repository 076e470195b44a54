"""What a fork would inherit from the caller, and a clean template has to be told."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import logging
import multiprocessing
import sys
import sysconfig
import types
import warnings
from typing import Any

import numpy as np
from gymnasium.envs import registration

from shmvec._data import failures, script
from shmvec._data.pickling import Known
from shmvec._group.registry import (
    Registrations,
    export_registrations,
    install_registrations,
    quieten,
)
from shmvec._transport.shm.bundle import Bundle
from shmvec._transport.shm.relay import Routes

_log = logging.getLogger("shmvec")
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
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
        return cls(
            sys.argv,
            script.own_globals().get("__file__"),
            bytes(multiprocessing.current_process().authkey),
            export_registrations(known),
            Routes.of_caller(),
            filters,
            np.geterr(),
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
        warnings.resetwarnings()
        for action, message, (module, name), *rest in self.filters:
            category = getattr(sys.modules.get(module), name, None)
            if category is not None:
                warnings.filters.append((action, message, category, *rest))  # type: ignore[attr-defined]
        quieten()
        for name, constants in self.constants.items():
            if name in sys.modules:
                vars(sys.modules[name]).update(_changed(name, constants))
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
    file = getattr(module, "__dict__", {}).get("__file__")
    package = name.partition(".")[0]
    if not isinstance(file, str) or package in ("__main__", "shmvec", *sys.stdlib_module_names):
        return False
    is_envs = name in needed and package not in ("numpy", "torch")
    return is_envs or not (file.startswith(_INSTALLED) or "-packages/" in file)


def _constants(module: Any) -> dict[str, Any]:
    values = list(vars(module).items())
    return {name: each for name, each in values if name[:1] != "_" and script.is_plain(each)}


def _changed(name: str, constants: dict[str, Any]) -> dict[str, Any]:
    own = vars(sys.modules[name])
    return {
        key: value
        for key, value in constants.items()
        if key not in own or (script.is_plain(own[key]) and own[key] != value)
    }
