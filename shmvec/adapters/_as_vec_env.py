"""Any same-step Gymnasium vector env, as an SB3 `VecEnv`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array
from stable_baselines3.common.vec_env import VecEnv

from shmvec._data.trees import Tree
from shmvec._errors import NotInFlightError, SnapshotError
from shmvec._snapshot.stored import Snapshot
from shmvec._vector.arguments import EnvIds
from shmvec._vector.infos import row_of
from shmvec.wrappers import _stack
from shmvec.wrappers._base import layers


def as_vec_env(envs: VectorEnv[Any, Any, Any]) -> VecEnv:
    """Give a Gymnasium vector env to SB3. It needs `autoreset_mode="SameStep"`."""
    if not isinstance(envs, VectorEnv):
        raise TypeError(f"as_vec_env takes a Gymnasium vector env, not {envs!r}")
    mode = AutoresetMode(envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
    if mode is not AutoresetMode.SAME_STEP:
        raise ValueError(
            f"SB3 expects a reset in the step that ends an episode, but these envs have the mode "
            f'{mode.value}. Build them with autoreset_mode="SameStep".'
        )
    return _FromGymnasium(envs)


class _WrapperInTheWayError(SnapshotError, AttributeError):
    pass


class SnapshotVecEnv(VecEnv):  # type: ignore[misc]
    def getattr_depth_check(self, name: str, already_found: bool) -> Any:
        """SB3's wrappers call this before they pass a method on, which would leave them out."""
        if name in ("snapshot", "restore"):
            wrapper = type(sys._getframe(1).f_locals.get("self")).__name__
            raise _WrapperInTheWayError(
                f"{wrapper} cannot be in a snapshot. Save it by SB3's own means, and call "
                f"unwrapped.{name}() for the envs."
            )
        return super().getattr_depth_check(name, already_found)


class _FromGymnasium(SnapshotVecEnv):
    def __init__(self, envs: Any) -> None:
        self.gymnasium_envs = envs
        self._actions: Any = None
        self._nested_actions = not Tree(envs.single_action_space).is_leaf
        super().__init__(envs.num_envs, envs.single_observation_space, envs.single_action_space)
        if "render_fps" in envs.metadata:
            self.metadata["render_fps"] = envs.metadata["render_fps"]

    def reset(self) -> Any:
        options = self._options[0]
        if any(each != options for each in self._options):
            raise ValueError("a Gymnasium vector env takes one set of options for all its envs")
        # SB3's seeds are always consecutive, which is what one integer means here.
        obs, infos = self.gymnasium_envs.reset(seed=self._seeds[0], options=options or None)
        self.reset_infos = [row_of(infos, row) for row in range(self.num_envs)]
        self._reset_seeds()
        self._reset_options()
        return _own(obs)

    def step_async(self, actions: Any) -> None:
        if self._nested_actions:  # SB3 gives one action for each env
            empty: Any = create_empty_array(self.action_space, self.num_envs)
            actions = concatenate(self.action_space, actions, empty)
        self._actions = actions

    def step_wait(self) -> tuple[Any, Any, Any, list[dict[str, Any]]]:
        actions, self._actions = self._actions, None
        if actions is None:
            raise NotInFlightError("`step_wait` needs a call to `step_async` first", "step")
        obs, rewards, terminated, truncated, batched = self.gymnasium_envs.step(actions)
        infos, dones = (
            [row_of(batched, row) for row in range(self.num_envs)],
            terminated | truncated,
        )
        for row, info in enumerate(infos):
            if dones[row]:
                last, of_step = info.pop("final_obs"), info.pop("final_info", {})
                of_wrappers = {key: info.pop(key) for key in ("episode",) if key in info}
                self.reset_infos[row] = info
                infos[row] = {**of_step, **of_wrappers, "terminal_observation": last}
            infos[row]["TimeLimit.truncated"] = bool(truncated[row] and not terminated[row])
        return _own(obs), np.array(rewards, np.float64), dones, infos

    def close(self, timeout: float | None = None) -> None:
        self.gymnasium_envs.close(**({} if timeout is None else {"timeout": timeout}))

    def stats(self, reset: bool = False) -> Any:
        """See `shmvec.AsyncVectorEnv.stats`."""
        return self.gymnasium_envs.unwrapped.stats(reset)

    def snapshot(self, env_ids: EnvIds = None, check: bool = True) -> bytes:
        """See `shmvec.AsyncVectorEnv.snapshot`."""
        return _stack.take(list(layers(self.gymnasium_envs)), env_ids, check).to_bytes()

    def restore(self, state: bytes, env_ids: EnvIds = None, seed: int | None = None) -> Any:
        """See `shmvec.AsyncVectorEnv.restore`. It returns the observations alone."""
        stack = list(layers(self.gymnasium_envs))
        return _stack.restore(stack, Snapshot.from_bytes(state), env_ids, seed)[0]

    def get_images(self) -> Sequence[Any]:
        return list(self.gymnasium_envs.render())

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        core = self.gymnasium_envs.unwrapped
        if attr_name != "render_mode" and hasattr(core, "get_attr"):
            values = core.get_attr(attr_name)
        else:
            values = [getattr(core, attr_name)] * self.num_envs
        return [values[row] for row in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        core, rows = self.gymnasium_envs.unwrapped, list(self._get_indices(indices))
        some = () if self._means_all(rows, "set_attr") else (rows,)
        core.set_attr(attr_name, [value] * len(rows), *some)

    def env_method(self, method_name: str, *args: Any, indices: Any = None, **kwargs: Any) -> Any:
        core, rows = self.gymnasium_envs.unwrapped, list(self._get_indices(indices))
        if self._means_all(rows, "env_method"):
            return list(core.call(method_name, *args, **kwargs))
        return list(core.call_on(rows, method_name, *args, **kwargs))

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]

    def _means_all(self, rows: list[int], method: str) -> bool:
        core, everyone = self.gymnasium_envs.unwrapped, rows == list(range(self.num_envs))
        if not hasattr(core, "call" if everyone else "call_on"):
            raise TypeError(f"{type(core).__name__} cannot run {method} on the envs {rows}")
        return everyone


def _own(obs: Any) -> Any:
    """SB3 keeps an observation across the next step, which a vector env may write over."""
    if isinstance(obs, dict):
        return {key: _own(each) for key, each in obs.items()}
    if isinstance(obs, tuple):
        return tuple(map(_own, obs))
    return obs.copy() if isinstance(obs, np.ndarray) else obs
