"""What a `ModelRollout` asks of the real envs: their time limits, and their reward and done."""

from __future__ import annotations

import copy
import functools
from typing import Any

import gymnasium
import numpy as np

from shmvec._base import leaves as batch_rows
from shmvec._base.envs.layers import wrapped_by
from shmvec._base.errors import BadValueError
from shmvec._base.trees import Array, Tree
from shmvec._vector.env import AsyncVectorEnv, run_in_envs

_LIMIT = "_max_episode_steps"


class RealEnvs:
    """Row i belongs to real env i modulo their number. shmvec's envs answer in their workers."""

    def __init__(self, envs: Any) -> None:
        self._core = core = envs.unwrapped
        self._run = (
            functools.partial(run_in_envs, core) if isinstance(core, AsyncVectorEnv) else None
        )
        self._local: list[Any] = list(getattr(core, "envs", ()))
        self._copies: list[Any] = []
        self._trees = (Tree(envs.single_observation_space), Tree(envs.single_action_space))
        self.count: int = core.num_envs
        self.were_reset = False

    def time_limits(self) -> Array:
        if self._run is not None:
            limits = self._run(_time_limit, range(self.count), [()] * self.count, "time limit")
        else:
            limits = self._core.call(_LIMIT) if self._all_have(_LIMIT) else [None] * self.count
        whole = getattr(self._core, "max_episode_steps", None)  # a natively vectorised env's
        return np.array([limit or whole or np.inf for limit in limits], np.float64)

    def offer(self, name: str) -> bool:
        """Return whether every env has a method of this name."""
        if self._run is not None:
            return all(self._run(_has, range(self.count), [(name,)] * self.count, name))
        if not self._all_have(name):
            return False
        if not self._local:
            # Gymnasium's workers can run no function of ours, and die of a call that fails.
            self._local = self._copies = [make() for make in getattr(self._core, "env_fns", ())]
        return bool(self._local) and all(_has(env, name) for env in self._local)

    def close(self) -> None:
        while self._copies:
            self._copies.pop().close()

    def apply(self, name: str, rows: Array, *batches: Any) -> Array:
        """Return each row's `env.name(...)`, for (next_obs) or (obs, actions, next_obs)."""
        obs_tree, action_tree = self._trees
        trees = [obs_tree] if len(batches) == 1 else [obs_tree, action_tree, obs_tree]
        owners = rows % self.count
        ids = np.unique(owners).tolist()
        places = [np.flatnonzero(owners == env_id) for env_id in ids]
        arguments = [
            (
                name,
                len(at),
                trees,
                [batch_rows.take_obs(*pair, at) for pair in zip(trees, batches, strict=True)],
            )
            for at in places
        ]
        if self._run is not None:
            answers = self._run(_apply, ids, arguments, f"{name}()")
        else:
            envs = [self._local[env_id] for env_id in ids]
            answers = [_apply(env, *own) for env, own in zip(envs, arguments, strict=True)]
        values = np.empty(len(rows))
        for at, answer in zip(places, answers, strict=True):
            values[at] = answer
        return values

    def _all_have(self, name: str) -> bool:
        return hasattr(self._core, "call") and all(self._core.call("has_wrapper_attr", name))


def _time_limit(env: Any) -> Any:
    limits = []
    while env is not None:
        limits.append(vars(env).get(_LIMIT))
        env = wrapped_by(env)
    return min(filter(None, limits), default=None)


def _find(env: Any, name: str) -> Any:
    while env is not None:
        # A RewardWrapper's `reward` is another thing: it transforms one.
        if not (name == "reward" and isinstance(env, gymnasium.RewardWrapper)):
            method = getattr(env, name, None)
            if callable(method):
                return method
        env = wrapped_by(env)
    return None


def _has(env: Any, name: str) -> bool:
    return _find(env, name) is not None


def _apply(env: Any, name: str, count: int, trees: list[Tree], batches: list[Any]) -> Array:
    """Call a method row by row, or with the whole batch if it takes only batches.

    In that order: a method for batches fails on a single row, but a method for single rows may
    return nonsense of the right length for a batch.
    """
    method, everyone = _find(env, name), np.arange(count)
    columns = [
        batch_rows.single_observations(tree, batch, everyone, count)
        for tree, batch in zip(trees, batches, strict=True)
    ]
    try:
        return np.array(
            [np.asarray(method(*row), float).item() for row in zip(*columns, strict=True)]
        )
    except (IndexError, ValueError, TypeError, AssertionError) as error:
        values = np.asarray(method(*copy.deepcopy(batches)), float)
        if values.shape not in ((count,), (count, 1)):
            raise BadValueError(f"the env's {name}() must give one number for each row") from error
        return values.reshape(count)
