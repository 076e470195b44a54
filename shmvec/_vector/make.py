"""`make_vec`: a vector env from a registered id."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, _find_spec

from shmvec._pool.options import check_num_envs
from shmvec._vector.env import AsyncVectorEnv

Wrapper = Callable[[gymnasium.Env[Any, Any]], gymnasium.Env[Any, Any]]


def make_vec(
    id: str | EnvSpec,
    num_envs: int = 1,
    num_workers: int | None = None,
    vector_kwargs: dict[str, Any] | None = None,
    wrappers: Sequence[Wrapper] | None = None,
    **env_kwargs: Any,
) -> AsyncVectorEnv:
    """Make `num_envs` copies of a registered env, like `gymnasium.make_vec`.

    Args:
        id: An id that `gymnasium.make` accepts, or an `EnvSpec`.
        num_envs: How many copies to run.
        num_workers: As for `AsyncVectorEnv`.
        vector_kwargs: More arguments for `AsyncVectorEnv`.
        wrappers: Applied to each env, in order.
        **env_kwargs: Passed to `gymnasium.make`.
    """
    spec = copy.deepcopy(find_spec(id))
    # The spec of a vector env holds these among its kwargs, so that it can be made again.
    num_envs = spec.kwargs.pop("num_envs", num_envs)
    vector_kwargs = dict(spec.kwargs.pop("vector_kwargs", vector_kwargs) or {})
    wrappers = list(spec.kwargs.pop("wrappers", wrappers) or ())
    spec.kwargs.pop("vectorization_mode", None)
    mode = env_kwargs.pop("vectorization_mode", None)
    if getattr(mode, "value", mode) not in (None, "async"):
        raise ValueError(
            f"shmvec has no vectorization_mode={mode!r}. For envs in this process, pass "
            "num_workers=0."
        )
    check_num_envs(num_envs)
    workers: dict[str, Any] = {} if num_workers is None else {"num_workers": num_workers}
    factory = functools.partial(make_env, copy.deepcopy(spec), wrappers, env_kwargs)
    envs = AsyncVectorEnv([factory] * num_envs, **(vector_kwargs | workers))
    settings = {"num_envs": num_envs, "vector_kwargs": vector_kwargs, "wrappers": wrappers}
    spec.kwargs |= env_kwargs | {name: value for name, value in settings.items() if value}
    spec.kwargs["vectorization_mode"] = "async"
    envs.spec = spec
    return envs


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
