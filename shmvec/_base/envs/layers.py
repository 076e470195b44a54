"""An env and all that it wraps."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

from gymnasium import Wrapper

# The attributes by which wrappers, vector envs, games and our own stand-ins hold what is beneath.
_LINKS = ("env", "envs", "aec_env", "par_env", "game")


class StandIn(functools.partial[object]):
    """What a worker has put on a layer in the place of a method. It is none of the env's state."""


def wrapped_by(env: object) -> object:
    """Return what a Gymnasium wrapper wraps, or else None.

    Not through `vars`, which gives the wrapper a real dict, and so slows each of its steps.
    """
    with contextlib.suppress(AttributeError):
        return object.__getattribute__(env, "env") if isinstance(env, Wrapper) else None
    return None


def has_hooks(layer: object) -> bool:
    kind = type(layer)
    return callable(getattr(kind, "save_state", None)) and callable(
        getattr(kind, "load_state", None)
    )


def layers_of(env: object, beneath_hooks: bool = False) -> list[Any]:
    """Return an env and all that it wraps, outermost first. Hooks speak for what is beneath."""
    found, waiting = {}, [env]
    while waiting:
        layer = waiting.pop()
        if id(layer) in found or not is_env(layer):
            continue
        found[id(layer)] = layer
        for name in () if has_hooks(layer) and not beneath_hooks else _LINKS:
            try:
                inner = object.__getattribute__(layer, name)
            except Exception:
                continue
            waiting += reversed(inner) if type(inner) is list else [inner]
    return list(found.values())


def is_env(found: object) -> bool:
    """Its class may lack the methods, as a proxy's does."""
    with contextlib.suppress(Exception):  # a dict with attribute access may raise KeyError
        return not isinstance(found, type) and hasattr(found, "step") and hasattr(found, "reset")
    return False


def core_of(env: object) -> object:
    try:
        return getattr(env, "unwrapped", env)
    except Exception:
        return env
