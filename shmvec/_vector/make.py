"""`make_vec`: a vector env from a registered id."""

from __future__ import annotations

import copy
import dataclasses
import enum
import functools
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, _find_spec, load_env_creator

from shmvec._base.checks import check_count, check_num_envs
from shmvec._base.machine import split_evenly, usable_cores
from shmvec._vector.env import AsyncVectorEnv
from shmvec._vector.sharded import ShardedVectorEnv

_SHARDED = "vector_entry_point"
_DECIDE_VALUES = ("autoreset_mode", "self_contained")  # an env must not swallow these

Wrapper = Callable[[gymnasium.Env[Any, Any]], gymnasium.Env[Any, Any]]


def make_vec(
    id: str | EnvSpec,
    num_envs: int = 1,
    num_workers: int | str | None = None,
    vector_kwargs: dict[str, Any] | None = None,
    wrappers: Sequence[Wrapper] | None = None,
    **env_kwargs: object,
) -> AsyncVectorEnv:
    """Make `num_envs` copies of a registered env, like `gymnasium.make_vec`.

    Args:
        id: An id that `gymnasium.make` accepts, or an `EnvSpec`.
        num_envs: How many copies to run.
        num_workers: As for `AsyncVectorEnv`. Gymnasium has `vectorization_mode` in this place,
            so that may stand here too.
        vector_kwargs: More arguments for `AsyncVectorEnv`.
        wrappers: Applied to each env, in order.
        **env_kwargs: Passed to `gymnasium.make`. An argument of `AsyncVectorEnv` goes to that
            instead, unless the env takes one of the same name. With
            `vectorization_mode="vector_entry_point"`, each worker runs one shard of the env's own
            vector class.
    """
    spec = copy.deepcopy(find_spec(id))
    # The spec of a vector env holds these among its kwargs, so that it can be made again.
    num_envs = spec.kwargs.pop("num_envs", num_envs)
    vector_kwargs = dict(spec.kwargs.pop("vector_kwargs", vector_kwargs) or {})
    wrappers = list(spec.kwargs.pop("wrappers", wrappers) or ())
    was_sharded = spec.kwargs.pop("vectorization_mode", None) == _SHARDED
    mode = env_kwargs.pop("vectorization_mode", _SHARDED if was_sharded else None)
    if isinstance(num_workers, str | enum.Enum):
        mode, num_workers = num_workers, None
    mode = getattr(mode, "value", mode) or "async"
    if mode not in ("async", _SHARDED):
        raise ValueError(
            f"shmvec has no vectorization_mode={mode!r}. For envs in this process, pass "
            "num_workers=0."
        )
    check_num_envs(num_envs)
    vector_kwargs |= _take_ours(spec, env_kwargs, mode == _SHARDED)
    workers: dict[str, Any] = {} if num_workers is None else {"num_workers": num_workers}
    # As arguments of `make`, since some of a spec's kwargs, such as the time limit, are its own.
    kwargs, bare = spec.kwargs | env_kwargs, dataclasses.replace(spec, kwargs={})
    if mode == _SHARDED:
        envs = _make_sharded(bare, num_envs, wrappers, kwargs, vector_kwargs | workers)
    else:
        factory = functools.partial(make_env, bare, wrappers, kwargs)
        envs = AsyncVectorEnv([factory] * num_envs, **(vector_kwargs | workers))
    settings = {"num_envs": num_envs, "vector_kwargs": vector_kwargs, "wrappers": wrappers}
    spec.kwargs |= env_kwargs | {name: value for name, value in settings.items() if value}
    spec.kwargs["vectorization_mode"] = mode
    envs.spec = spec
    return envs


def _make_sharded(
    spec: EnvSpec,
    num_envs: int,
    wrappers: list[Wrapper],
    kwargs: dict[str, Any],
    options: dict[str, Any],
) -> AsyncVectorEnv:
    if spec.vector_entry_point is None:
        raise ValueError(f"{spec.id} has no vector entry point, so it cannot be sharded")
    if wrappers:
        raise ValueError("wrappers are for single envs: wrap the sharded vector env instead")
    workers = options.get("num_workers")
    check_count("num_workers", workers, minimum=0)
    count = min(usable_cores() if workers is None else workers or 1, num_envs)
    make = functools.partial(gymnasium.make_vec, spec, vectorization_mode=_SHARDED, **kwargs)
    shards = [functools.partial(make, num_envs=len(rows)) for rows in split_evenly(num_envs, count)]
    return ShardedVectorEnv(shards, **options)


def _take_ours(spec: EnvSpec, env_kwargs: dict[str, Any], sharded: bool) -> dict[str, Any]:
    """Remove and return the arguments that are the vector env's and cannot be the env's."""
    names = (
        env_kwargs.keys()
        & inspect.signature(ShardedVectorEnv if sharded else AsyncVectorEnv).parameters.keys()
    )
    names -= spec.kwargs.keys()
    entry_point = spec.vector_entry_point if sharded else spec.entry_point
    if not names or entry_point is None:
        return {}
    creator = entry_point if callable(entry_point) else load_env_creator(entry_point)
    chain: list[Any] = [creator]
    if isinstance(creator, type):
        chain = [vars(cls)["__init__"] for cls in creator.__mro__[:-1] if "__init__" in vars(cls)]
    takes_any = False
    for function in chain:
        parameters = inspect.signature(function).parameters
        names -= parameters.keys()
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        if not takes_any:
            break
    if takes_any and (unclear := sorted(names.intersection(_DECIDE_VALUES))):
        raise TypeError(
            f"{spec.id} takes any keyword, so it is not known whose {' and '.join(unclear)} this "
            "is. Put the vector env's in vector_kwargs, and the env's in its registered kwargs."
        )
    if names and takes_any:
        warnings.warn(
            f"{spec.id} takes any keyword, so it was given {', '.join(sorted(names))}. If that is "
            "meant for the vector env, put it in vector_kwargs.",
            stacklevel=3,
        )
        return {}
    return {name: env_kwargs.pop(name) for name in names}


def find_spec(id: str | EnvSpec) -> EnvSpec:
    """Look an id up as `gymnasium.make` does, which also takes "module:id" and a bare name."""
    if isinstance(id, EnvSpec):
        return id
    if not isinstance(id, str):
        raise gymnasium.error.Error(f"an env id must be a string or an EnvSpec, not {id!r}")
    if id.startswith("ALE/") and id not in gymnasium.registry:
        id = f"ale_py:{id}"
    return _find_spec(id)


def make_env(
    spec: EnvSpec, wrappers: Sequence[Wrapper], kwargs: dict[str, Any]
) -> gymnasium.Env[Any, Any]:
    env = gymnasium.make(spec, **kwargs)
    for wrapper in wrappers:
        env = wrapper(env)
    return env
