"""Stable-Baselines3: `from shmvec.adapters.sb3 import SubprocVecEnv`."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from shmvec._base.arguments import (
    ActionSplitter,
    Options,
    as_env_ids,
    options_for_each,
    seeds_for,
)
from shmvec._base.checks import check_env_ids
from shmvec._base.envs import accessors
from shmvec._base.errors import BusyError, NotInFlightError, needing_extra, still_in_flight
from shmvec._engine.pool.options import PoolOptions, Threaded
from shmvec._engine.pool.pool import Pool
from shmvec._engine.pool.stats import Stats
from shmvec._engine.transport.ray_options import RayBackend
from shmvec._snapshot import pools
from shmvec._snapshot.stored import Snapshot, State
from shmvec.adapters import _in_worker

with needing_extra("sb3", "stable_baselines3"):
    from shmvec.adapters._as_vec_env import SnapshotVecEnv, as_vec_env

__all__ = ["SubprocVecEnv", "as_vec_env"]

_FACTS: dict[str, object] = {"autoreset mode": "SameStep", "kind of pool": "env"}
_Indices = None | int | Iterable[int]


class SubprocVecEnv(SnapshotVecEnv):
    """SB3's class of this name. The keyword arguments are those of `shmvec.AsyncVectorEnv`."""

    def __init__(
        self,
        env_fns: Sequence[Callable[[], Any]],
        start_method: str | None = None,
        *,
        num_workers: int | None = None,
        backend: str | RayBackend = "shm",
        on_error: str = "raise",
        step_timeout: float | None = None,
        threaded: Threaded = False,
        self_contained: bool | None = None,
    ) -> None:
        self.waiting = False
        self.closed = False
        options = PoolOptions(
            num_workers,
            backend,
            on_error,
            step_timeout,
            start_method,
            None,
            threaded,
            self_contained,
        )
        factories = [functools.partial(_in_worker.as_gymnasium, each) for each in env_fns]
        self._pool = Pool(factories, options)
        with self._pool.closed_on_error():
            first = self._pool.descriptions[0]
            self._pool.attach(first.observation_space, first.action_space, "SameStep")
            self._split = ActionSplitter(first.action_space)
            self._listed = ActionSplitter(spaces.Discrete(1))  # any space of one leaf
            super().__init__(len(factories), first.observation_space, first.action_space)
        if "render_fps" in (first.metadata or {}):  # VecVideoRecorder looks for it here
            self.metadata["render_fps"] = first.metadata["render_fps"]

    def reset(self) -> Any:
        arguments = [
            {"seed": seed, "options": options} if options else {"seed": seed}
            for seed, options in zip(self._seeds, self._options, strict=True)
        ]
        self.waiting = False
        rows = self._pool.reset_all(arguments)
        self.reset_infos = rows.env_infos()
        self._reset_seeds()
        self._reset_options()
        return rows.obs

    def step_async(self, actions: Any) -> None:
        if self.waiting:
            raise BusyError("cannot begin a step while another awaits its `step_wait`", "step")
        self._request = self._pool.begin_step_all(actions, self._one_for_each)
        self.waiting = True

    def step_wait(self) -> tuple[Any, Any, Any, list[dict[str, Any]]]:
        if not self.waiting:
            raise NotInFlightError("`step_wait` needs a call to `step_async` first", "step")
        self.waiting = False
        rows = self._pool.wait_all(self._request)
        assert rows is not None  # there is no timeout
        infos, finals = rows.env_infos(), rows.finals()
        for info in infos:
            info["TimeLimit.truncated"] = False
        for row, (obs, info) in finals.items():
            self.reset_infos[row], infos[row] = infos[row], info
            del self.reset_infos[row]["TimeLimit.truncated"]
            info["TimeLimit.truncated"] = rows.truncated.item(row) and not rows.terminated.item(row)
            info["terminal_observation"] = obs
        rewards = np.asarray(rows.env_rewards())
        if rewards.dtype.kind != "f":  # PPO adds to them in place
            rewards = rows.rewards
        return rows.obs, rewards, rows.terminated | rows.truncated, infos

    def close(self, timeout: float | None = None) -> None:
        self._pool.close(timeout)
        self.closed = True

    def stats(self, reset: bool = False) -> Stats:
        """See `shmvec.AsyncVectorEnv.stats`."""
        return self._pool.stats(reset)

    def snapshot(self, env_ids: _Indices = None, check: bool = True) -> bytes:
        """See `shmvec.AsyncVectorEnv.snapshot`."""
        return pools.take(self._pool, self._idle_ids(env_ids), _FACTS, check).to_bytes()

    def restore(self, state: State, env_ids: _Indices = None, seed: int | None = None) -> Any:
        """See `shmvec.AsyncVectorEnv.restore`. It returns the observations alone."""
        snapshot, ids = Snapshot.from_bytes(state), self._idle_ids(env_ids)
        seeds = seeds_for(pools.checked_seed(seed), ids)
        pools.require_wrappers(snapshot, [])
        pools.require_fit(snapshot, self._pool, ids, _FACTS)
        return pools.restore(snapshot, self._pool, ids, seeds).obs

    def set_reset_options(
        self, options: Options | Sequence[Options], env_ids: _Indices = None
    ) -> None:
        """See `shmvec.AsyncVectorEnv.set_reset_options`."""
        ids = self._idle_ids(env_ids)
        self._pool.set_reset_options(ids, options_for_each(options, len(ids)))

    def _idle_ids(self, env_ids: _Indices) -> list[int]:
        ids = as_env_ids(env_ids, self.num_envs)
        check_env_ids(ids, self.num_envs)
        if self.waiting:
            raise still_in_flight(ids)
        return ids

    def get_images(self) -> Sequence[Any]:
        if self.render_mode != "rgb_array":
            message = f"images need render_mode='rgb_array', not {self.render_mode!r}"
            warnings.warn(message, stacklevel=2)
            return [None] * self.num_envs
        return self.env_method("render")

    def has_attr(self, attr_name: str) -> bool:
        return all(self._call(accessors.has_attribute, None, "has_attr", attr_name))

    def get_attr(self, attr_name: str, indices: _Indices = None) -> list[Any]:
        return self._call(accessors.get_through_wrappers, indices, "get_attr", attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: _Indices = None) -> None:
        self._call(setattr, indices, "set_attr", attr_name, value, setting=attr_name)

    def env_method(
        self, method_name: str, *method_args: Any, indices: _Indices = None, **method_kwargs: Any
    ) -> list[Any]:
        arguments = (method_name, method_args, method_kwargs)
        return self._call(_in_worker.call_method, indices, "env_method", *arguments)

    def env_is_wrapped(self, wrapper_class: type, indices: _Indices = None) -> list[bool]:
        names = (wrapper_class.__module__, wrapper_class.__name__)
        return self._call(_in_worker.is_wrapped, indices, "env_is_wrapped", *names)

    def _one_for_each(self, actions: Any, count: int) -> Any:
        """SB3 gives one action for each env, whatever the space. A dict of batches works too."""
        if isinstance(actions, Mapping):
            return self._split(actions, count)
        return self._listed(actions, count)

    def _call(
        self, function: Any, indices: _Indices, method: str, *args: Any, setting: str | None = None
    ) -> list[Any]:
        size = self.num_envs
        ids = [each + size if -size <= each < 0 else each for each in as_env_ids(indices, size)]
        check_env_ids(list(set(ids)), size)
        label = f"{method}({args[0]!r})"
        return self._pool.call(function, ids, [args] * len(ids), label, setting)
