"""Any same-step Gymnasium vector env, as an SB3 `VecEnv`."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence, Sized
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv

from shmvec._base.arguments import EnvIds
from shmvec._base.errors import NotInFlightError, SnapshotError
from shmvec._base.infos import row_of
from shmvec._base.trees import Tree
from shmvec._features.record.episode_statistics import RecordEpisodeStatistics
from shmvec._snapshot.stored import Snapshot, State
from shmvec._vector import stack as _stack
from shmvec._vector.peeking import has_everywhere, peek
from shmvec._vector.sharded import ShardedVectorEnv
from shmvec._vector.wrapper import layers

_OF_THE_ENDING: tuple[str, ...] = ("episode", "final_state")
_MASKS = "action_masks"  # the method that MaskablePPO calls
_SHOWN_MASK = "action_mask"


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
        self._shown: dict[str, Any] = {}  # the latest action masks, as infos
        self._has_masks: bool | None = None  # whether the envs have the method, once that is known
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
        self._note_shown(obs, infos)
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
        self._note_shown(obs, batched)
        infos, dones = (
            [row_of(batched, row) for row in range(self.num_envs)],
            terminated | truncated,
        )
        for row, info in enumerate(infos):
            if dones[row]:
                last = info.pop("final_obs")
                of_step = info.pop("final_info", info)  # ale-py gives one info for both
                of_wrappers = {key: info.pop(key) for key in _OF_THE_ENDING if key in info}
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

    def restore(self, state: State, env_ids: EnvIds = None, seed: int | None = None) -> Any:
        """See `shmvec.AsyncVectorEnv.restore`. It returns the observations alone."""
        stack = list(layers(self.gymnasium_envs))
        obs, infos = _stack.restore(stack, Snapshot.from_bytes(state), env_ids, seed)
        if env_ids is None:
            self._note_shown(obs, infos)
        return obs

    def get_images(self) -> Sequence[Any]:
        return list(self.gymnasium_envs.render())

    def has_attr(self, attr_name: str) -> bool:
        is_shown = attr_name == _MASKS and _SHOWN_MASK in self._shown
        return is_shown or has_everywhere(self.gymnasium_envs, attr_name)

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        rows = [range(self.num_envs)[row] for row in self._get_indices(indices)]
        if attr_name == "render_mode":
            return [self.gymnasium_envs.unwrapped.render_mode] * len(rows)
        return peek(self.gymnasium_envs, attr_name, rows)

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        core, rows = self.gymnasium_envs.unwrapped, list(self._get_indices(indices))
        some = () if self._means_all(rows, "set_attr") else (rows,)
        core.set_attr(attr_name, [value] * len(rows), *some)

    def env_method(self, method_name: str, *args: Any, indices: Any = None, **kwargs: Any) -> Any:
        core, rows = self.gymnasium_envs.unwrapped, list(self._get_indices(indices))
        if method_name == _MASKS:
            masks = self._action_masks(*args, **kwargs)
            return [masks[row] for row in rows]
        if self._means_all(rows, "env_method"):
            return list(core.call(method_name, *args, **kwargs))
        return list(core.call_on(rows, method_name, *args, **kwargs))

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        """Told of a `Monitor`, SB3 reports the infos' returns, and not sums of scaled rewards."""
        records = any(isinstance(x, RecordEpisodeStatistics) for x in layers(self.gymnasium_envs))
        return [records and wrapper_class is Monitor for _ in self._get_indices(indices)]

    def _note_shown(self, obs: Any, infos: dict[str, Any]) -> None:
        """PettingZoo's games show a mask in each agent's observation or info."""
        source = obs if isinstance(obs, dict) and _SHOWN_MASK in obs else infos
        if _SHOWN_MASK in source:
            self._shown = {x: source[x] for x in (_SHOWN_MASK, f"_{_SHOWN_MASK}") if x in source}
        elif self._shown:
            self._shown[f"_{_SHOWN_MASK}"] = np.zeros(self.num_envs, np.bool_)

    def _action_masks(self, *args: Any, **kwargs: Any) -> list[Any]:
        """Return a mask for each row. One that has none, as padding does, may do anything."""
        core = self.gymnasium_envs.unwrapped
        if self._has_masks is None:
            self._has_masks = has_everywhere(self.gymnasium_envs, _MASKS)
        if self._shown and not self._has_masks:
            found = [row_of(self._shown, row).get(_SHOWN_MASK) for row in range(self.num_envs)]
        elif not hasattr(core, "call"):
            found = list(getattr(core, _MASKS)(*args, **kwargs))
        else:
            found = list(core.call(_MASKS, *args, **kwargs))
            agents = getattr(core, "possible_agents", None)
            found = [_own_mask(x, row, agents, core) for row, x in enumerate(found)]
        like = next((x for x in found if x is not None), self._shown.get(_SHOWN_MASK, [()])[0])
        return [np.ones_like(like, np.bool_) if x is None else np.asarray(x) for x in found]

    def _means_all(self, rows: list[int], method: str) -> bool:
        core, everyone = self.gymnasium_envs.unwrapped, rows == list(range(self.num_envs))
        if not hasattr(core, "call" if everyone else "call_on"):
            raise TypeError(f"{type(core).__name__} cannot run {method} on the envs {rows}")
        return everyone


def _own_mask(masks: Any, row: int, agents: Sequence[object] | None, core: Any) -> object:
    """A game or a batched shard answers for all its rows at once."""
    if isinstance(masks, Mapping) and agents:
        return masks.get(agents[row % len(agents)])
    if isinstance(core, ShardedVectorEnv) and isinstance(masks[0], Sized):
        shard = core._shard_of[row]
        if len(masks) == core._sizes[shard]:
            return masks[row - core._starts[shard]]
    return masks


def _own(obs: Any) -> Any:
    """SB3 keeps an observation across the next step, which a vector env may write over."""
    if isinstance(obs, dict):
        return {key: _own(each) for key, each in obs.items()}
    if isinstance(obs, tuple):
        return tuple(map(_own, obs))
    return obs.copy() if isinstance(obs, np.ndarray) else obs
