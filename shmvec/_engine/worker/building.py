"""Build a group's envs and describe them."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable
from typing import Any, NamedTuple

from gymnasium import Wrapper
from gymnasium.vector import VectorEnv

from shmvec._base.errors import FactoryNotPortableError, ShmvecError

# The attributes by which wrappers, vector envs, games and our own stand-ins hold what is beneath.
_LINKS = ("env", "envs", "aec_env", "par_env", "game")
ONE_PER_PROCESS_HINT = (
    "Another env was already built in the same process, and some simulators allow only one per "
    "process. If this is one of them, pass num_workers=num_envs."
)


class Description(NamedTuple):
    """What the caller learns about an env without ever building one."""

    observation_space: Any
    action_space: Any
    metadata: Any
    render_mode: Any
    kind: str  # "vector", "game" or "single"
    layers: tuple[str, ...]  # the names of their classes


def describe(env: Any) -> Description:
    kind = (
        "game"
        if hasattr(type(env), "state") and callable(getattr(env, "action_space", None))
        else "single"
    )
    fields = {name: getattr(env, name, None) for name in Description._fields[:-2]}
    if kind == "game":  # its spaces are methods
        fields |= {"observation_space": None, "action_space": None}
    names = tuple(type(layer).__name__ for layer in layers_of(env))
    return Description(
        **fields, kind="vector" if isinstance(env, VectorEnv) else kind, layers=names
    )


def load_factory(load: Callable[[Any], Any], source: Any) -> Any:
    try:
        return load(source)
    except FactoryNotPortableError:
        raise
    except Exception as error:
        raise FactoryNotPortableError(f"a worker cannot unpickle the factory: {error!r}") from error


def build(make: Callable[[], Any], cores: dict[int, Any]) -> Any:
    """Return a new env whose core is none of the group's `cores`, and add it to those."""
    env = make()
    if not _is_env(env):
        raise TypeError(f"a factory must return an env, but one returned {env!r}")
    claim = [core_of(env)]  # of this call alone, as other threads may be building too
    if cores.setdefault(id(claim[0]), claim) is claim:
        return env
    try:
        env = copy.deepcopy(env)
    except Exception as error:
        raise ShmvecError(
            f"several factories return the same env object, and it cannot be copied ({error}). "
            "Make each factory build a new env."
        ) from error
    cores[id(core_of(env))] = [core_of(env)]
    return env


def wrapped_by(env: Any) -> Any:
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
        if id(layer) in found or not _is_env(layer):
            continue
        found[id(layer)] = layer
        for name in () if has_hooks(layer) and not beneath_hooks else _LINKS:
            try:
                inner = object.__getattribute__(layer, name)
            except Exception:
                continue
            waiting += reversed(inner) if type(inner) is list else [inner]
    return list(found.values())


def _is_env(found: object) -> bool:
    """Its class may lack the methods, as a proxy's does."""
    with contextlib.suppress(Exception):  # a dict with attribute access may raise KeyError
        return not isinstance(found, type) and hasattr(found, "step") and hasattr(found, "reset")
    return False


def core_of(env: Any) -> Any:
    try:
        return env.unwrapped
    except Exception:
        return env
