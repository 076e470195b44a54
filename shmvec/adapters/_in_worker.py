"""What the adapters run beside an env. Workers import this, so it imports no framework."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from shmvec._base.arguments import Options
from shmvec._base.envs.accessors import get_through_wrappers
from shmvec._base.source import Keywords

# SB3


def as_gymnasium(factory: Callable[[], object]) -> object:
    """Build an env, and have SB3 convert it if it is one of the old Gym's."""
    env = factory()
    if isinstance(env, gymnasium.Env):
        return env
    from stable_baselines3.common.vec_env.patch_gym import _patch_env

    return _patch_env(env)


def call_method(env: object, name: str, args: tuple[object, ...], kwargs: Keywords) -> object:
    method: Any = get_through_wrappers(env, name)
    return method(*args, **kwargs)


def is_wrapped(env: object, module: str, name: str) -> bool:
    """Compare names: unpickling the class itself could import torch."""
    while isinstance(env, gymnasium.Wrapper):
        if any((cls.__module__, cls.__name__) == (module, name) for cls in type(env).__mro__):
            return True
        env = env.env
    return False


# Tianshou


def set_unwrapped(env: object, name: str, value: object) -> None:
    setattr(getattr(env, "unwrapped", env), name, value)


def seed_now(env: gymnasium.Env[Any, Any], seed: int | None) -> object:
    if hasattr(env, "seed"):
        return env.seed(seed)
    env.action_space.seed(seed)
    env.reset(seed=seed)
    return None


def seed_but_for_reset(env: gymnasium.Env[Any, Any], seed: int | None) -> tuple[bool, object]:
    """Return whether the env has a `seed` method, and its result. A reset would spend a sample."""
    if hasattr(env, "seed"):
        return True, env.seed(seed)
    env.action_space.seed(seed)
    return False, None


def render_if_able(env: object, kwargs: Keywords) -> object:
    return env.render(**kwargs) if hasattr(env, "render") else None


# DI-engine

PLAYERS = "the info of each player"  # a key under which a list of infos travels


class FromDing:
    """Gives one of DI-engine's envs the calling conventions of Gymnasium's."""

    def __init__(self, factory: Callable[[], Any]) -> None:
        self.env = self.unwrapped = factory()
        self.observation_space: object = None
        self.action_space = None  # its collectors pass actions one by one
        with contextlib.suppress(Exception):  # many have no space until their first reset
            # One of the same shape and dtype, so that observations that fit use the ring.
            own = self.env.observation_space
            self.observation_space = gymnasium.spaces.Box(0, 1, own.shape, np.dtype(own.dtype).type)

    def reset(
        self, seed: int | None = None, dynamic_seed: bool | None = None, params: Options = None
    ) -> tuple[object, dict[str, object]]:
        if seed is not None:
            self.env.seed(seed, *(() if dynamic_seed is None else (dynamic_seed,)))
        return self.env.reset(**(params or {})), {}

    def step(self, action: object) -> tuple[object, object, bool, bool, object]:
        timestep = self.env.step(action)
        if isinstance(info := timestep.info, list | tuple):
            info = {PLAYERS: info}
        return timestep.obs, timestep.reward, bool(timestep.done), False, info

    def close(self) -> None:
        self.env.close()


def on_ding_env(env: object, function: Callable[..., object], *args: object) -> object:
    return function(env.env if isinstance(env, FromDing) else env, *args)


def ding_image(env: object, mode: str) -> object:
    if isinstance(env, gymnasium.Env):
        return env.render()
    from ding.utils import render

    return render(env, mode)
