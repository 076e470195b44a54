"""The env that the user named on the command line."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from shmvec._vector.make import find_spec, make_env


class Target(NamedTuple):
    factory: Callable[[], Any]
    opening: str  # of the call that makes a vector env of it, with {} for the env count


def resolve(name: str) -> Target:
    """Take an id, `module:id` or `module:factory`. Modules may lie in the working folder."""
    module_name, _, attribute = name.rpartition(":")
    if module_name:
        if os.getcwd() not in sys.path:
            sys.path.insert(0, os.getcwd())
        module = importlib.import_module(module_name)
        if hasattr(module, attribute):
            factory = getattr(module, attribute)
            if not callable(factory):
                raise TypeError(f"{attribute} is not a function that returns an env")
            return Target(factory, f"shmvec.AsyncVectorEnv([{module_name}.{attribute}] * {{}}")
    factory = functools.partial(make_env, find_spec(name), (), {})
    return Target(factory, f'shmvec.make_vec("{name}", num_envs={{}}')
