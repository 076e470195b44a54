"""Tianshou's vector wrappers, made to work under `AsyncCollector` too."""

from __future__ import annotations

import copy
import math
import weakref
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import DTypeLike
from tianshou import env as tianshou_env
from tianshou.env import BaseVectorEnv
from tianshou.utils import RunningMeanStd

from shmvec._base.arguments import EnvIds, as_env_ids
from shmvec._base.errors import BadValueError
from shmvec._base.source import IdList
from shmvec._base.trees import Array, Column, Path
from shmvec._features.normalize.moments import Moments, require_finite
from shmvec._features.normalize.scaler import replaced
from shmvec.adapters.tianshou._envs import Step, objects

# Which wrapper keeps which statistics up to date, by their id.
_keepers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def _passed_on(name: str) -> Any:  # noqa: ANN401
    def get(self: VectorEnvWrapper) -> object:
        return getattr(self.venv, name)

    get.__doc__ = f"The `{name}` of the env beneath."
    return property(get)


class VectorEnvWrapper(tianshou_env.VectorEnvWrapper):  # type: ignore[misc]
    """Tianshou's class of this name, which also shows the state of the env beneath."""

    env_num = _passed_on("env_num")
    is_closed = _passed_on("is_closed")
    ready_id = _passed_on("ready_id")
    stats = _passed_on("stats")
    timeout = _passed_on("timeout")
    wait_num = _passed_on("wait_num")
    waiting_id = _passed_on("waiting_id")
    workers = _passed_on("workers")

    def close(self, timeout: float | None = None) -> None:
        """Close the env beneath."""
        self.venv.close(**({} if timeout is None else {"timeout": timeout}))


class VectorEnvNormObs(VectorEnvWrapper):
    """Normalises observations by their running statistics.

    `obs_rms` is a Tianshou `RunningMeanStd`, so checkpoints move freely between the two. For dict
    observations the float arrays are normalised, and its `mean` and `var` are dicts by key path.

    Attributes:
        obs_rms: The statistics.
        update_obs_rms: Whether observations change them.
    """

    def __init__(
        self, venv: BaseVectorEnv, update_obs_rms: bool = True, clip_max: float | None = 10.0
    ) -> None:
        super().__init__(venv)
        self.update_obs_rms = update_obs_rms
        self.set_obs_rms(RunningMeanStd(clip_max=clip_max))
        while hasattr(venv, "venv"):
            venv = venv.venv
        self._core = venv

    def __getattribute__(self, key: str) -> Any:  # noqa: ANN401
        found = super().__getattribute__(key)
        if key != "observation_space":
            return found
        if not isinstance(found, list):  # as in EnvPool
            return _normalized_space(found, _clip(self.obs_rms), True)
        return [_normalized_space(space, _clip(self.obs_rms), True) for space in found]

    def get_obs_rms(self) -> RunningMeanStd:
        """Return the statistics themselves, not a copy."""
        return self.obs_rms

    def set_obs_rms(self, obs_rms: RunningMeanStd) -> None:
        """Use these statistics. If another wrapper is updating them, this one stops updating."""
        keeper = _keepers.get(id(obs_rms))
        if keeper not in (None, self) and keeper.obs_rms is obs_rms and keeper.update_obs_rms:
            self.update_obs_rms = False
        else:
            _keepers[id(obs_rms)] = self
        self.obs_rms = obs_rms

    def reset(self, env_id: EnvIds = None, **kwargs: object) -> tuple[Array, Array]:
        """Reset the envs beneath, and normalise their observations."""
        obs, infos = self.venv.reset(env_id, **kwargs)
        ids = infos["env_id"] if isinstance(infos, dict) else as_env_ids(env_id, len(self))
        return self._normalized(obs, ids), infos

    def step(self, action: Column | None, id: EnvIds = None) -> Step:
        """Step the envs beneath, and normalise their observations."""
        obs, rewards, terminated, truncated, infos = self.venv.step(action, id)
        ids = infos["env_id"] if isinstance(infos, dict) else [info["env_id"] for info in infos]
        return self._normalized(obs, ids), rewards, terminated, truncated, infos

    def _normalized(self, obs: Any, env_ids: IdList) -> Any:  # noqa: ANN401
        rms = self.obs_rms
        if not rms:
            return obs
        leaves = _leaves(obs)
        for path, rows in leaves.items():
            require_finite(rows, env_ids, "observation", path)
        if self.update_obs_rms:
            is_filler = getattr(self._core, "is_filler", None)  # only our own envs have such rows
            real = slice(None) if is_filler is None else ~is_filler[env_ids]
            _update(rms, {path: rows[real] for path, rows in leaves.items()})
        bound = _clip(rms)
        for path, rows in leaves.items():
            scaled = (rows - _at(rms.mean, path)) / np.sqrt(_at(rms.var, path) + rms.eps)
            scaled = np.clip(scaled, -bound, bound).astype(_output_dtype(rows.dtype))
            if isinstance(obs, dict) or not path:
                obs = replaced(obs, path, scaled)
            else:  # a dict for each row
                obs = objects([replaced(x, path, row) for x, row in zip(obs, scaled, strict=True)])
        return obs


def _clip(rms: RunningMeanStd) -> float:
    return math.inf if getattr(rms, "clip_max", None) is None else float(rms.clip_max)


def _output_dtype(dtype: DTypeLike) -> type[np.floating[Any]]:
    return np.float64 if dtype == np.float64 else np.float32


def _at(values: Array | dict[Path, Array], path: Path) -> Array:
    return values[path] if isinstance(values, dict) else values


def _leaves(obs: Array | dict[str, object]) -> dict[Path, Array]:
    if isinstance(obs, dict):  # a dict of batches, which one row can stand for
        return {path: leaf[0] for path, leaf in _float_leaves([obs], ()).items()}
    if obs.dtype.kind in "biuf":
        return {(): obs}
    leaves = _float_leaves(list(obs), ()) if isinstance(obs[0], dict) else {}
    if not leaves:
        raise BadValueError(
            "only arrays of one shape, or dicts with float arrays, can be normalised"
        )
    return leaves


def _float_leaves(rows: list[Any], path: Path) -> dict[Path, Array]:
    if isinstance(rows[0], dict):
        below = (_float_leaves([row[key] for row in rows], (*path, key)) for key in rows[0])
        return {path: leaf for leaves in below for path, leaf in leaves.items()}
    is_float = isinstance(rows[0], np.ndarray) and rows[0].dtype.kind == "f"
    return {path: np.stack(rows)} if is_float else {}


def _update(rms: RunningMeanStd, leaves: dict[Path, Array]) -> None:
    means, variances, count = {}, {}, rms.count
    for path, rows in leaves.items():
        moments = Moments(rows.shape[1:])
        moments.count = rms.count
        moments.mean += _at(rms.mean, path)
        moments.squares += _at(rms.var, path) * rms.count
        moments.update(rows)
        means[path], variances[path], count = moments.mean, moments.var, moments.count
    rms.mean, rms.var, rms.count = means.get((), means), variances.get((), variances), count


def _normalized_space(space: spaces.Space[Any], bound: float, whole: bool) -> spaces.Space[Any]:
    if isinstance(space, spaces.Dict):
        return spaces.Dict(
            [(key, _normalized_space(each, bound, False)) for key, each in space.items()]
        )
    if isinstance(space, spaces.Box) and (whole or np.dtype(space.dtype).kind == "f"):
        return spaces.Box(-bound, bound, space.shape, _output_dtype(space.dtype))
    return copy.deepcopy(space)
