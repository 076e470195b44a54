"""What every shmvec wrapper shares."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from shmvec._data.trees import Array
from shmvec._vector.batch import Batch
from shmvec._vector.env import AsyncVectorEnv, StepResult

_Self = TypeVar("_Self")
_Base: Any = VectorWrapper  # its type parameters differ between Gymnasium's versions


def layers(envs: Any) -> Iterator[Any]:
    """Yield a vector env and everything that it wraps, outermost first."""
    yield envs
    if isinstance(envs, VectorWrapper):
        yield from layers(envs.env)


def first_k_obstacle(envs: Any) -> str | None:
    """Return the name of the layer that cannot do first-k stepping, if there is one."""
    for layer in layers(envs):
        if not isinstance(layer, Wrapper | AsyncVectorEnv):
            return f"{type(layer).__module__}.{type(layer).__name__}"
    return None


class Wrapper(_Base):  # type: ignore[misc]
    """Passes first-k stepping, calls and attributes on to the env beneath."""

    _pads_rows: ClassVar[bool] = False  # whether lock-step rows carry infos["active"]

    def __init__(self, envs: VectorEnv[Any, Any, Any]) -> None:
        if not isinstance(envs, VectorEnv):
            raise TypeError(f"{type(self).__name__} wraps a Gymnasium vector env, not {envs!r}")
        super().__init__(envs)
        self._mode = AutoresetMode(envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._obstacle = first_k_obstacle(envs)

    def send_reset(self, env_ids: Any = None, seed: Any = None, options: Any = None) -> None:
        """See `AsyncVectorEnv.send_reset`."""
        self._first_k_env().send_reset(env_ids, seed, options)

    def send(self, actions: Any, env_ids: Any = None) -> None:
        """See `AsyncVectorEnv.send`."""
        self._first_k_env().send(actions, env_ids)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """See `AsyncVectorEnv.call`."""
        return self.unwrapped.call(name, *args, **kwargs)

    def get_attr(self, name: str) -> Any:
        """See `AsyncVectorEnv.get_attr`."""
        return self.unwrapped.get_attr(name)

    def set_attr(self, name: str, values: Any) -> None:
        """See `AsyncVectorEnv.set_attr`."""
        self.unwrapped.set_attr(name, values)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        """Before Gymnasium 1.3, dropping a wrapper would close envs that others still use."""

    def _send_resets(self, env_ids: list[int], kwargs: Sequence[Mapping[str, Any]]) -> None:
        self.env._send_resets(env_ids, kwargs)

    def _send_steps(self, actions: Any, env_ids: list[int], hold_reset: bool) -> None:
        self.env._send_steps(actions, env_ids, hold_reset)

    def _discard(self) -> None:
        self.env._discard()

    def _first_k_env(self) -> Any:
        if self._obstacle is not None:
            raise TypeError(
                f"first-k stepping cannot pass through {self._obstacle}: it needs a "
                "shmvec.AsyncVectorEnv with only shmvec wrappers on top"
            )
        return self.env


class RowWrapper(Wrapper):
    """Shows lock-step and first-k results to its subclass in one form, as a `Batch`."""

    def __init__(self, envs: VectorEnv[Any, Any, Any]) -> None:
        super().__init__(envs)
        self._padded = any(getattr(layer, "_pads_rows", False) for layer in layers(envs))
        # FiniteEpisodes starts the next sample on a step even where autoreset is off.
        self._resets_on_step = self._mode is AutoresetMode.NEXT_STEP or (
            self._padded and self._mode is AutoresetMode.DISABLED
        )
        self._first: Array
        self._resize(envs.num_envs)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        mask = options.get("reset_mask") if isinstance(options, Mapping) else None
        # A copy, as Gymnasium's own classes take the mask out of the dict.
        obs, infos = self.env.reset(seed=seed, options=options if mask is None else dict(options))
        size = self.num_envs
        if size != len(self._everyone):  # ModelRollout has changed its number of rows
            self._resize(size)
        fresh = np.ones(size, np.bool_) if mask is None else mask.copy()
        self._first = self._first & ~fresh
        no = np.zeros(size, np.bool_)
        batch = Batch(self._everyone, obs, np.zeros(size), no, no, fresh, infos)
        obs, _ = self._process(batch, fresh & infos["active"] if self._padded else fresh)
        return obs, infos

    def step(self, actions: Any) -> StepResult:
        obs, rewards, terminated, truncated, infos = self.env.step(actions)
        batch = Batch(self._everyone, obs, rewards, terminated, truncated, self._first, infos)
        if self._resets_on_step:
            self._first = terminated | truncated
        obs, rewards = self._process(batch, infos["active"] if self._padded else None)
        return obs, rewards, terminated, truncated, infos

    def recv(self, k: int | None = None, timeout: float | None = None) -> Batch:
        """See `AsyncVectorEnv.recv`."""
        batch: Batch = self._first_k_env().recv(k, timeout)
        if self._resets_on_step:
            self._first[batch.env_ids] = batch.terminated | batch.truncated
        obs, rewards = self._process(batch, None)
        return Batch(
            batch.env_ids, obs, rewards, batch.terminated, batch.truncated, batch.first, batch.infos
        )

    def _resize(self, size: int) -> None:
        self._everyone = np.arange(size)
        self._first = np.zeros(size, np.bool_)  # whose next lock-step row only starts an episode

    def _process(self, batch: Batch, real: Array | None) -> tuple[Any, Array]:
        """Return new observations and rewards; infos may be changed in place.

        `real` is false for rows that are padding or mere repeats. None means that there are none.
        """
        raise NotImplementedError


def lost_rows(batch: Batch) -> Array | None:
    """Return which rows only report an episode lost to a fault, or None if none does."""
    if "restarted" not in batch.infos:
        return None
    lost: Array = batch.truncated & batch.infos["restarted"].astype(np.bool_)
    return lost


def stepped_rows(batch: Batch, real: Array | None) -> Array:
    """Return the rows in which an action was applied."""
    stepped = ~batch.first if real is None else real & ~batch.first
    lost = lost_rows(batch)
    return stepped if lost is None else stepped & ~lost
