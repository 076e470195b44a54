"""The env that the user named on the command line."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import gymnasium

from shmvec._vector.make import find_spec, make_env

Factory: TypeAlias = Callable[[], gymnasium.Env[object, object]]


class Target(NamedTuple):
    factory: Factory
    opening: str  # of the call that makes a vector env of it, with NUM_ENVS for the env count


def resolve(name: str, kwargs: dict[str, object]) -> Target:
    """Take an id, `module:id` or `module:factory`. Modules may lie in the working folder."""
    listed = "".join(f", {key}={value!r}" for key, value in kwargs.items())
    module_name, _, attribute = name.rpartition(":")
    if module_name:
        if os.getcwd() not in sys.path:
            sys.path.insert(0, os.getcwd())
        module = importlib.import_module(module_name)
        if hasattr(module, attribute):
            factory = getattr(module, attribute)
            if not callable(factory):
                raise TypeError(f"{attribute} is not a function that returns an env")
            written = f"{module_name}.{attribute}"
            written = f"lambda: {written}({listed[2:]})" if kwargs else written
            opening = f"shmvec.AsyncVectorEnv([{written}] * NUM_ENVS"
            return Target(functools.partial(factory, **kwargs), opening)
    try:
        spec = find_spec(name)
    except gymnasium.error.UnregisteredEnv as error:
        if module_name:
            raise
        hint = f"If a package registers it, name that too, as in package:{name}"
        raise type(error)(f"{error} {hint}") from None
    factory = functools.partial(make_env, spec, (), kwargs)
    return Target(factory, f'shmvec.make_vec("{name}", num_envs=NUM_ENVS{listed}')
