"""What a `ModelRollout` asks of the real envs: their time limits, and their reward and done."""

from __future__ import annotations

import copy
import gc
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from shmvec._base import leaves
from shmvec._base.envs.layers import wrapped_by
from shmvec._base.errors import BadValueError
from shmvec._base.trees import Array, Tree
from shmvec._engine import Call
from shmvec._vector.face import Envs
from shmvec._vector.members import members_of

_LIMIT = "_max_episode_steps"
_ERRAND = "shmvec_errand"
_holders: dict[int, object] = {}  # in one of Gymnasium's workers, its env by its process


class RealEnvs:
    """Row i belongs to real env i modulo their number. Each env answers where it lives."""

    def __init__(self, envs: Envs) -> None:
        self._core: Any = envs.unwrapped
        self._members = members_of(envs)
        self._trees = (Tree(envs.single_observation_space), Tree(envs.single_action_space))
        self.count: int = self._core.num_envs
        self._described: object = None
        self.forget()

    def forget(self) -> None:
        """They are asked each question once, until they are rebuilt or restored."""
        self._limits: Array | None = None
        self._offers: dict[str, bool] = {}

    def time_limits(self) -> Array:
        self._notice_rebuilds()
        if self._limits is None:
            own = self._run(_time_limit, dict.fromkeys(range(self.count), ()), "time limit")
            whole = getattr(self._core, "max_episode_steps", None)  # a natively vectorised env's
            self._limits = np.array([x or whole or np.inf for x in own or [None] * self.count])
        return self._limits

    def offer(self, name: str) -> bool:
        """Return whether every env has a method of this name."""
        self._notice_rebuilds()
        if name not in self._offers:
            answers = self._run(_has, dict.fromkeys(range(self.count), (name,)), name)
            self._offers[name] = all(answers or [False])
        return self._offers[name]

    def apply(self, name: str, rows: Array, *batches: object) -> Array:
        """Return each row's `env.name(...)`, for (next_obs) or (obs, actions, next_obs)."""
        obs_tree, action_tree = self._trees
        trees = [obs_tree] if len(batches) == 1 else [obs_tree, action_tree, obs_tree]
        owners, pairs = rows % self.count, list(zip(trees, batches, strict=True))
        places = {x: np.flatnonzero(owners == x) for x in np.unique(owners).tolist()}
        asked = {
            env_id: (name, len(at), trees, [leaves.take_obs(*pair, at) for pair in pairs])
            for env_id, at in places.items()
        }
        values = np.empty(len(rows))
        for at, answer in zip(places.values(), self._run(_apply, asked, f"{name}()"), strict=True):
            values[at] = answer
        return values

    def _notice_rebuilds(self) -> None:
        if self._members is not None and self._members.pool.descriptions is not self._described:
            self._described = self._members.pool.descriptions
            self.forget()

    def _run(
        self, function: Callable[..., object], asked: Mapping[int, tuple[object, ...]], label: str
    ) -> list[Any]:
        """Return `function(env, *arguments)` of some envs, or nothing if there are none."""
        core = self._core
        if self._members is not None:
            return self._members.run(Call(function, list(asked), list(asked.values()), label))
        if not isinstance(core, gymnasium.vector.AsyncVectorEnv):
            return [
                function(core.envs[x], *own) for x, own in asked.items() if hasattr(core, "envs")
            ]
        core.call("__setattr__", _ERRAND, None)  # so that it goes to the outermost wrapper
        core.set_attr(
            _ERRAND, [x in asked and _Errand(function, asked[x]) for x in range(self.count)]
        )
        answers = core.call(_ERRAND)
        for error in filter(None, (answers[x][1] for x in asked)):
            raise error
        return [answers[x][0] for x in asked]


class _Errand(NamedTuple):
    """Gymnasium's workers call only an env's attributes, and die if one fails. This becomes one."""

    function: Callable[..., object]
    arguments: tuple[object, ...]

    def __call__(self) -> tuple[object, Exception | None]:
        if os.getpid() not in _holders:
            envs = (x for x in gc.get_objects() if issubclass(type(x), gymnasium.Env))
            _holders[os.getpid()] = next(x for x in envs if vars(x).get(_ERRAND) is self)
        try:
            return self.function(_holders[os.getpid()], *self.arguments), None
        except Exception as error:
            return None, error


def _time_limit(env: object) -> int | None:
    limits = []
    while env is not None:
        limits.append(vars(env).get(_LIMIT))
        env = wrapped_by(env)
    return min(filter(None, limits), default=None)


def _find(env: object, name: str) -> Callable[..., object] | None:
    while env is not None:
        # A RewardWrapper's `reward` is another thing: it transforms one.
        if not (name == "reward" and isinstance(env, gymnasium.RewardWrapper)):
            method: Callable[..., object] | None = getattr(env, name, None)
            if callable(method):
                return method
        env = wrapped_by(env)
    return None


def _has(env: object, name: str) -> bool:
    return _find(env, name) is not None


def _apply(env: object, name: str, count: int, trees: list[Tree], batches: list[object]) -> Array:
    """Call a method row by row, or with the whole batch if it takes only batches.

    In that order: a method for batches fails on a single row, but a method for single rows may
    return nonsense of the right length for a batch.
    """
    method = _find(env, name)
    assert method is not None
    try:
        columns = [leaves.one_by_one(*pair, count) for pair in zip(trees, batches, strict=True)]
        rows = zip(*columns, strict=True)
        return np.array([np.asarray(method(*row), float).item() for row in rows])
    except (IndexError, ValueError, TypeError, AssertionError) as error:
        values = np.asarray(method(*copy.deepcopy(batches)), float)
        if values.shape not in ((count,), (count, 1)):
            raise BadValueError(f"the env's {name}() must give one number for each row") from error
        return values.reshape(count)
