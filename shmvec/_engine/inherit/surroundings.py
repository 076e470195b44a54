"""The process around the envs, as a fork would inherit it and a clean template has to be told."""

from __future__ import annotations

import multiprocessing
import sys
import types
import warnings

from shmvec._base.envs import registry
from shmvec._base.objects import script
from shmvec._base.objects.pickling import Known
from shmvec._engine.inherit.settings import install_settings, read_settings
from shmvec._engine.wire import failures


class Surroundings:
    """Read in the caller, and installed in the template."""

    def __init__(self, known: Known, stands_in_for_fork: bool) -> None:
        self._argv, self._script_file = sys.argv, script.own_globals().get("__file__")
        self._authkey = bytes(multiprocessing.current_process().authkey)  # for a Manager's proxies
        self._registrations = registry.export_registrations(known)
        self._filters = [
            (action, message, category.__module__, category.__name__, rest)
            for action, message, category, *rest in warnings.filters
            if isinstance(category, type)
        ]
        self._settings = read_settings(Known({}, known.script))
        self.left_behind = sorted(name for name, x in self._settings.items() if x is None)
        self._stands_in_for_fork = stands_in_for_fork

    def install_before_imports(self) -> None:
        sys.argv[:] = self._argv
        sys.modules["__main__"] = main = types.ModuleType("__main__")
        if self._script_file is not None:
            main.__file__ = self._script_file
        script.adopt_own_globals()
        multiprocessing.current_process().authkey = self._authkey
        registry.install_registrations(self._registrations)
        install_settings(self._settings)
        failures.suggest_fork = self._stands_in_for_fork

    def install_after_imports(self) -> None:
        warnings.resetwarnings()
        for action, message, module, name, rest in self._filters:
            category = getattr(sys.modules.get(module), name, None)
            if category is not None:
                warnings.filters.append((action, message, category, *rest))  # type: ignore[attr-defined]
        registry.quieten()
