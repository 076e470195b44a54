"""A picture of the state that all envs of a process share, as far as it can be seen cheaply."""

from __future__ import annotations

import contextlib
import itertools
import os
import pickle
import random
import sys
import types
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

from shmvec._data import script
from shmvec._group.building import wrapped_by

Picture: TypeAlias = "dict[str, Any]"  # something that compares equal, by the name of each thing

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_SETTINGS_PACKAGES = ("argparse", "types")


def of_process() -> Picture:
    picture: Picture = {f"the variable {name}": value for name, value in os.environ.items()}
    picture["the working folder"] = os.stat(".")[1:3]  # it may have been removed
    if "torch" in sys.modules:
        picture["torch's seed"] = sys.modules["torch"].initial_seed()
    return picture


def of_generator() -> Picture:
    """That of torch: generators.py gives each env its own `random` and `numpy.random`."""
    if "torch" not in sys.modules:
        return {}
    return {"torch's generator": bytes(sys.modules["torch"].get_rng_state().tolist())}


def classes_of(env: Any) -> set[type]:
    return set() if env is None else classes_of(wrapped_by(env)).union(type(env).__mro__)


def own_modules_with(objects: list[object]) -> list[str]:
    """Return the user's modules that hold any of these objects as data."""
    wanted = {
        id(each) for each in objects if not callable(each) and type(each) is not types.ModuleType
    }
    spaces = _own(list(sys.modules.values())) if wanted else {}
    return [
        name for name, space in spaces.items() if not wanted.isdisjoint(map(id, space.values()))
    ]


def of_own_code(code: Iterable[Any], more_modules: list[str]) -> Picture:
    """The globals and class attributes of the script, and of the user's modules behind `code`."""
    names = [*more_modules, *(getattr(each, "__module__", "") for each in code)]
    modules = _own(map(sys.modules.get, names))
    spaces = {"__main__": script.shared_globals()} | modules
    spaces |= _own(_values(spaces))
    classes = [each for each in (*code, *_values(spaces)) if issubclass(type(each), type)]
    homes = {*spaces, *_SETTINGS_PACKAGES}
    owned = {cls.__qualname__: vars(cls) for cls in classes if cls.__module__ in spaces}
    return {
        f"{owner}.{name}".removeprefix("__main__."): _state_of(value, homes)
        for owner, space in (spaces | owned).items()
        for name, value in list(space.items())
        if not str(name).startswith("__") and not callable(value)
    }


def _values(spaces: dict[str, Any]) -> list[Any]:
    return [value for space in spaces.values() for value in list(space.values())]


def _own(values: Iterable[Any]) -> dict[str, Any]:
    modules = (each for each in values if type(each) is types.ModuleType)
    return {each.__name__: vars(each) for each in modules if script.is_users_module(each)}


def _state_of(value: Any, homes: set[str]) -> Any:
    kind = type(value)
    with contextlib.suppress(Exception):  # the user's objects may refuse anything
        if kind in _GENERATORS:
            return pickle.dumps(value)
        if kind is itertools.count:
            return repr(value)
        is_settings = kind.__module__ in homes and hasattr(value, "__dict__")
        return script.fingerprint(vars(value) if is_settings else value)
    return id(value)
