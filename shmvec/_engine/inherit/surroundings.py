"""The process around the envs, as a fork would inherit it and a clean template has to be told."""

from __future__ import annotations

import dataclasses
import multiprocessing
import sys
import types
import warnings
from typing import Any

from shmvec._base.envs.registry import (
    Registrations,
    export_registrations,
    install_registrations,
    quieten,
)
from shmvec._base.objects import script
from shmvec._base.objects.pickling import Known
from shmvec._engine.inherit.settings import install_settings, read_settings
from shmvec._engine.wire import failures


@dataclasses.dataclass
class Surroundings:
    argv: list[str]
    script_file: str | None
    authkey: bytes  # with which a Manager's proxies connect
    registrations: Registrations
    filters: list[tuple[Any, ...]]
    settings: dict[str, bytes | None]
    stands_in_for_fork: bool

    @classmethod
    def of_caller(cls, known: Known, stands_in_for_fork: bool) -> Surroundings:
        filters = [
            (action, message, (category.__module__, category.__name__), *rest)
            for action, message, category, *rest in warnings.filters
            if isinstance(category, type)
        ]
        return cls(
            sys.argv,
            script.own_globals().get("__file__"),
            bytes(multiprocessing.current_process().authkey),
            export_registrations(known),
            filters,
            read_settings(Known({}, known.script)),
            stands_in_for_fork,
        )

    def install_before_imports(self) -> None:
        sys.argv[:] = self.argv
        sys.modules["__main__"] = main = types.ModuleType("__main__")
        if self.script_file is not None:
            main.__file__ = self.script_file
        script.adopt_own_globals()
        multiprocessing.current_process().authkey = self.authkey
        install_registrations(self.registrations)
        install_settings(self.settings)
        failures.suggest_fork = self.stands_in_for_fork

    def install_after_imports(self) -> None:
        warnings.resetwarnings()
        for action, message, (module, name), *rest in self.filters:
            category = getattr(sys.modules.get(module), name, None)
            if category is not None:
                warnings.filters.append((action, message, category, *rest))  # type: ignore[attr-defined]
        quieten()
