"""What the adapters run beside an env. Workers import this, so it imports no framework."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from shmvec._base.envs.accessors import get_through_wrappers

# SB3


def as_gymnasium(factory: Callable[[], Any]) -> Any:
    """Build an env, and have SB3 convert it if it is one of the old Gym's."""
    env = factory()
    if isinstance(env, gymnasium.Env):
        return env
    from stable_baselines3.common.vec_env.patch_gym import _patch_env

    return _patch_env(env)


def call_method(env: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    method: Any = get_through_wrappers(env, name)
    return method(*args, **kwargs)


def is_wrapped(env: Any, module: str, name: str) -> bool:
    """Compare names: unpickling the class itself could import torch."""
    while isinstance(env, gymnasium.Wrapper):
        if any((cls.__module__, cls.__name__) == (module, name) for cls in type(env).__mro__):
            return True
        env = env.env
    return False


# Tianshou


def set_unwrapped(env: Any, name: str, value: Any) -> None:
    setattr(getattr(env, "unwrapped", env), name, value)


def seed_now(env: Any, seed: int | None) -> Any:
    if hasattr(env, "seed"):
        return env.seed(seed)
    env.action_space.seed(seed)
    env.reset(seed=seed)
    return None


def render_if_able(env: Any, kwargs: dict[str, Any]) -> Any:
    return env.render(**kwargs) if hasattr(env, "render") else None


# DI-engine

PLAYERS = "the info of each player"  # a key under which a list of infos travels


class FromDing:
    """Gives one of DI-engine's envs the calling conventions of Gymnasium's."""

    def __init__(self, factory: Callable[[], Any]) -> None:
        self.env = self.unwrapped = factory()
        self.observation_space = _plain_box(self.env, "observation_space")
        self.action_space = None  # its collectors pass actions one by one

    def reset(
        self, seed: int | None = None, dynamic_seed: bool | None = None, params: Any = None
    ) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self.env.seed(seed, *(() if dynamic_seed is None else (dynamic_seed,)))
        return self.env.reset(**(params or {})), {}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, Any]:
        timestep = self.env.step(action)
        info = (
            {PLAYERS: timestep.info} if isinstance(timestep.info, list | tuple) else timestep.info
        )
        return timestep.obs, timestep.reward, bool(timestep.done), False, info

    def close(self) -> None:
        self.env.close()


def on_ding_env(env: Any, function: Callable[..., Any], *args: Any) -> Any:
    return function(env.env if isinstance(env, FromDing) else env, *args)


def ding_image(env: Any, mode: str) -> Any:
    if isinstance(env, gymnasium.Env):
        return env.render()
    from ding.utils import render

    return render(env, mode)


def _plain_box(env: Any, name: str) -> Any:
    """Return a space of the same shape and dtype, so that observations that fit use the ring."""
    try:
        space = getattr(env, name)
        return gymnasium.spaces.Box(0, 1, space.shape, np.dtype(space.dtype).type)
    except Exception:  # many have no space until their first reset
        return None
