"""The globals of the user's script, of which a worker has one set for all that it is sent.

A function of the script joins that set, and adds the names that are missing from it. If the caller
has changed one of its globals since the pool began, it brings a set of its own instead.
"""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import signal
import sys
import types
from collections.abc import Callable, Collection
from typing import Any, Final, TypeAlias, cast

import numpy as np

from shmvec._base.objects.installed import INTERPRETERS_OWN, is_installed

Home: TypeAlias = tuple[str, tuple[str, ...]]  # a module, and the names that lead on from it

# Types whose values hold nothing, and need no identity.
ATOMS: Final = frozenset({int, float, bool, str, bytes, type(None)})
# Timers that a process sets for itself, as a reward function does to limit a solver.
TIMER_SIGNALS: Final = [
    getattr(signal, name) for name in ("SIGALRM", "SIGPROF", "SIGVTALRM") if hasattr(signal, name)
]
_SMALL = 10_000  # bytes
_in_this_worker: dict[str, Any] = {"__name__": "__main__"}


def own_globals() -> dict[str, Any]:
    """Return the globals of the script that this process runs."""
    return vars(sys.modules["__main__"])


def adopt_own_globals() -> None:
    """In a worker: let `__main__` hold the caller's script."""
    global _in_this_worker
    _in_this_worker = own_globals()


def shared_globals() -> dict[str, Any]:
    return _in_this_worker


def is_users_module(module: object) -> bool:
    """Return whether a module is of the user's own project: neither the script nor installed."""
    names = vars(module) if issubclass(type(module), types.ModuleType) else {}
    if not isinstance(file := names.get("__file__"), str) or file.startswith(INTERPRETERS_OWN):
        return False
    if (name := str(names.get("__name__"))).partition(".")[0] in ("__main__", "shmvec"):
        return False
    # An extension may call itself by the last part of its name alone.
    return not is_installed(file, getattr(names.get("__spec__"), "name", name))


def is_module_space(space: dict[object, object]) -> bool:
    name = space.get("__name__")
    return type(name) is str and getattr(sys.modules.get(name), "__dict__", None) is space


class ModuleObjects:
    """What imported modules hold: the libraries, and with `own` the user's modules too.

    It looks only once it is asked, as that writes to nearly every page of the process.
    """

    def __init__(self, own: bool) -> None:
        self._own = own

    def has(self, obj: object) -> bool:
        return id(obj) in self._ids

    def home_of(self, obj: object) -> Home | None:
        """Return a module that holds it, of which the first import wins, and its name there."""
        for module, space in self._spaces if self.has(obj) else ():
            for name, value in list(space.items()):
                if value is obj:
                    return module, (name,)
        return None

    @functools.cached_property
    def _spaces(self) -> list[tuple[str, dict[str, object]]]:
        return [
            (name, vars(module))
            for name, module in list(sys.modules.items())
            if issubclass(type(module), types.ModuleType)
            and not (name == "builtins" or vars(module) is own_globals() or is_users_module(module))
        ]

    @functools.cached_property
    def _ids(self) -> set[int]:
        found = set(_find_users_objects() if self._own else ())
        for _, space in self._spaces:
            found.update(map(id, list(space.values())))
        return found


def users_objects() -> dict[int, Home]:
    """Return by `id` what the user's modules hold, as of the last import. So ask `holds` too."""
    return _users_objects(len(sys.modules), os.getpid())


@functools.lru_cache(maxsize=1)
def _users_objects(_modules: int, _process: int) -> dict[int, Home]:
    return _find_users_objects()


def _find_users_objects() -> dict[int, Home]:
    found: dict[int, Home] = {}
    for module_name, module in reversed(list(sys.modules.items())):  # so that the first import wins
        if not is_users_module(module) or vars(module) is own_globals():
            continue
        for name, value in list(vars(module).items()):
            found[id(value)] = module_name, (name,)
            if issubclass(type(value), type) and value.__module__ == module_name:
                found |= {id(x): (module_name, (name, key)) for key, x in vars(value).items()}
    return found


def holds(home: Home, obj: object) -> bool:
    found = sys.modules.get(home[0])
    for name in home[1]:
        found = getattr(found, "__dict__", {}).get(name)
    return found is obj


def set_function_state(
    function: types.FunctionType, packed: tuple[Callable[..., None], tuple[object, dict[str, Any]]]
) -> None:
    """Unpickle a function's state as cloudpickle does, but keep the globals that are there."""
    setter, (attributes, slots) = packed
    wanted = slots["__globals__"].items()
    slots["__globals__"] = {name: each for name, each in wanted if name not in function.__globals__}
    setter(function, (attributes, slots))


class Snapshot:
    """The caller's globals when a pool began."""

    def __init__(self) -> None:
        self._then = {name: fingerprint(value) for name, value in list(own_globals().items())}

    def still_holds(self, values: dict[str, object]) -> bool:
        """A later global counts as it is first sent, since a worker keeps that one."""
        now = {name: fingerprint(value) for name, value in values.items()}
        self._then = now | self._then
        return all(self._then[name] == each for name, each in now.items())


def fingerprint(value: object) -> object:
    """Return something that changes with a small value's content, or else with its identity."""
    if isinstance(value, list | dict | set | np.ndarray) and sys.getsizeof(value) < _SMALL:
        with contextlib.suppress(TypeError):
            items = value.values() if isinstance(value, dict) else value
            if isinstance(value, np.ndarray):
                return value.tobytes() if value.nbytes < _SMALL else id(value)
            return pickle.dumps([each if is_plain(each) else id(each) for each in items])
    return (value,) if is_plain(value) else id(value)


def is_plain(value: object, depth: int = 0) -> bool:
    """Return whether a value is a small constant of the kind that settings are made of."""
    if type(value) not in (list, tuple, set, frozenset, dict):
        return is_plain_atom(value) and (type(value) is not str or len(value) < _SMALL)
    if depth >= 3 or len(items := cast("Collection[object]", value)) >= 100:
        return False
    items = [*value, *value.values()] if type(value) is dict else items
    return all(is_plain(each, depth + 1) for each in items)


def is_plain_atom(value: object) -> bool:
    return type(value) in (int, float, bool, type(None), str)
