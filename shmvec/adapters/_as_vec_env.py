"""Any same-step Gymnasium vector env, as an SB3 `VecEnv`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Sized
from typing import Any, cast

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv

from shmvec._base.arguments import EnvIds
from shmvec._base.errors import BadValueError, NotInFlightError
from shmvec._base.infos import Infos, row_of
from shmvec._base.leaves import copied
from shmvec._base.rows import Rows
from shmvec._base.source import Resets
from shmvec._base.trees import Array, Tree
from shmvec._engine import Stats
from shmvec._snapshot.stored import Snapshot, State
from shmvec._vector import stack
from shmvec._vector.bridge import kept_source, mode_of
from shmvec._vector.face import Envs
from shmvec._vector.members import Members, has_everywhere, members_of, peek
from shmvec._vector.sharded import ShardMembers
from shmvec.adapters import _in_worker
from shmvec.adapters._vec_env import SourceVecEnv
from shmvec.adapters.pettingzoo import ParallelVectorEnv

_MASKS = "action_masks"  # the method that MaskablePPO calls
_SHOWN_MASK = "action_mask"


def as_vec_env(envs: Envs) -> VecEnv:
    """Give a Gymnasium vector env to SB3. It needs `autoreset_mode="SameStep"`."""
    if not isinstance(envs, VectorEnv):
        raise TypeError(f"as_vec_env takes a Gymnasium vector env, not {envs!r}")
    mode = mode_of(envs.metadata)
    if mode is not AutoresetMode.SAME_STEP:
        raise ValueError(
            f"SB3 expects a reset in the step that ends an episode, but these envs have the mode "
            f'{mode.value}. Build them with autoreset_mode="SameStep".'
        )
    return _FromGymnasium(envs)


class _FromGymnasium(SourceVecEnv):
    _ending_keys = ("episode", "final_state")

    def __init__(self, envs: Envs) -> None:
        self.gymnasium_envs, self._source = envs, kept_source(envs)
        if self._source.spec.agents:
            raise TypeError(
                f"SB3 takes one reward for each row, but a {type(envs.unwrapped).__name__} has one "
                "for each agent. Use ParallelVectorEnv if they move at once, or shmvec.Collector."
            )
        self._core: Any = envs.unwrapped
        self._actions: object = None
        self._masks: Infos = {}  # the latest action masks
        self._has_masks: bool | None = None  # whether the envs have the method, once that is known
        self._nested_actions = not Tree(envs.single_action_space).is_leaf
        super().__init__(envs.num_envs, envs.single_observation_space, envs.single_action_space)
        if "render_fps" in envs.metadata:
            self.metadata["render_fps"] = envs.metadata["render_fps"]

    def step_async(self, actions: Sequence[object]) -> None:
        self._actions = actions
        if self._nested_actions:  # SB3 gives one action for each env
            empty: Any = create_empty_array(self.action_space, self.num_envs)
            self._actions = concatenate(self.action_space, actions, empty)

    def close(self, timeout: float | None = None) -> None:
        self.gymnasium_envs.close(**({} if timeout is None else {"timeout": timeout}))

    def stats(self, reset: bool = False) -> Stats:
        """See `shmvec.AsyncVectorEnv.stats`."""
        return cast(Stats, self._core.stats(reset))

    def snapshot(self, env_ids: EnvIds = None, check: bool = True) -> bytes:
        """See `shmvec.AsyncVectorEnv.snapshot`."""
        return stack.take(self.gymnasium_envs, env_ids, check).to_bytes()

    def restore(self, state: State, env_ids: EnvIds = None, seed: int | None = None) -> object:
        """See `shmvec.AsyncVectorEnv.restore`. It returns the observations alone."""
        rows = stack.restore(self.gymnasium_envs, Snapshot.from_bytes(state), env_ids, seed)
        return self._shown(rows) if env_ids is None else rows.obs

    def get_images(self) -> Sequence[object]:
        return list(cast(Sequence[object], self.gymnasium_envs.render()))

    def has_attr(self, attr_name: str) -> bool:
        is_shown = attr_name == _MASKS and _SHOWN_MASK in self._masks
        return is_shown or has_everywhere(self.gymnasium_envs, attr_name)

    def get_attr(self, attr_name: str, indices: EnvIds = None) -> list[Any]:
        rows = [range(self.num_envs)[row] for row in self._get_indices(indices)]
        if attr_name == "render_mode":
            return [self._core.render_mode] * len(rows)
        return list(peek(self.gymnasium_envs, attr_name, rows))

    def set_attr(self, attr_name: str, value: object, indices: EnvIds = None) -> None:
        rows = list(self._get_indices(indices))
        some = () if self._means_all(rows, "set_attr") else (rows,)
        self._core.set_attr(attr_name, [value] * len(rows), *some)

    def env_method(
        self, method_name: str, *args: object, indices: EnvIds = None, **kwargs: object
    ) -> list[Any]:
        rows = list(self._get_indices(indices))
        if method_name == _MASKS:
            masks = self._action_masks(*args, **kwargs)
            return [masks[row] for row in rows]
        if self._means_all(rows, "env_method"):
            return list(self._core.call(method_name, *args, **kwargs))
        return list(self._core.call_on(rows, method_name, *args, **kwargs))

    def env_is_wrapped(self, wrapper_class: type, indices: EnvIds = None) -> list[bool]:
        """Told of a `Monitor`, SB3 reports the infos' returns, and not sums of scaled rewards."""
        records = any("episode" in each.inner.ending_keys for each in self._source.spec.stages)
        rows, members = list(self._get_indices(indices)), members_of(self._core)
        if (records and wrapper_class is Monitor) or type(members) is not Members:
            return [records and wrapper_class is Monitor] * len(rows)
        names = wrapper_class.__module__, wrapper_class.__name__
        ids = [range(self.num_envs)[row] for row in rows]
        return members.each(_in_worker.is_wrapped, ids, "env_is_wrapped", *names)

    def _resets(self) -> Resets:
        options = self._options[0]
        if any(each != options for each in self._options):
            raise ValueError("a Gymnasium vector env takes one set of options for all its envs")
        # SB3's seeds are always consecutive, which is what one integer means here.
        return Resets(self._seeds[0], options or None)

    def _finish_step(self) -> Rows:
        actions, self._actions = self._actions, None
        if actions is None:
            raise NotInFlightError("`step_wait` needs a call to `step_async` first", "step")
        rows = self._source.step(actions)
        if isinstance(self._core, ParallelVectorEnv):
            _require_everyone(rows, self._core.possible_agents)
        elif rows.idle is not None and rows.idle.any():
            raise BadValueError(
                f"envs {rows.env_ids[rows.idle].tolist()} have no episode left, and SB3 would "
                "learn from their padding. Leave out FiniteEpisodes, or a model's once=True."
            )
        return rows

    def _shown(self, rows: Rows) -> object:
        """SB3 keeps an observation across the next step, which a vector env may write over.

        PettingZoo's games show a mask in each agent's observation or info.
        """
        obs = rows.obs
        source = obs if isinstance(obs, dict) and _SHOWN_MASK in obs else rows.infos
        if _SHOWN_MASK in source:
            self._masks = {x: source[x] for x in (_SHOWN_MASK, f"_{_SHOWN_MASK}") if x in source}
        elif self._masks:
            self._masks[f"_{_SHOWN_MASK}"] = np.zeros(self.num_envs, np.bool_)
        return copied(obs)

    def _action_masks(self, *args: object, **kwargs: object) -> list[Array]:
        """Return a mask for each row. One that has none, as padding does, may do anything."""
        if self._has_masks is None:
            self._has_masks = has_everywhere(self.gymnasium_envs, _MASKS)
        if self._masks and not self._has_masks:
            found = [row_of(self._masks, row).get(_SHOWN_MASK) for row in range(self.num_envs)]
        elif not hasattr(self._core, "call"):
            found = list(getattr(self._core, _MASKS)(*args, **kwargs))
        else:
            answers = self._core.call(_MASKS, *args, **kwargs)
            found = [self._own_mask(masks, row) for row, masks in enumerate(answers)]
        like = next((x for x in found if x is not None), self._masks.get(_SHOWN_MASK, [()])[0])
        return [np.ones_like(like, np.bool_) if x is None else np.asarray(x) for x in found]

    def _own_mask(self, masks: Sequence[object] | Mapping[object, object], row: int) -> object:
        """A game or a batched shard answers for all its rows at once."""
        agents, members = getattr(self._core, "possible_agents", None), members_of(self._core)
        if isinstance(masks, Mapping):
            return masks.get(agents[row % len(agents)]) if agents else masks
        if isinstance(members, ShardMembers) and isinstance(masks[0], Sized):
            shard = members.rows.shard_of[row]
            if len(masks) == members.rows.sizes[shard]:
                return masks[row - members.rows.starts[shard]]
        return masks

    def _means_all(self, rows: list[int], method: str) -> bool:
        everyone = rows == list(range(self.num_envs))
        if not hasattr(self._core, "call" if everyone else "call_on"):
            raise TypeError(f"{type(self._core).__name__} cannot run {method} on the envs {rows}")
        return everyone


def _require_everyone(rows: Rows, agents: list[object]) -> None:
    """SB3 has no way to skip a row, and would learn from it."""
    if len(padding := np.flatnonzero(rows.first if rows.idle is None else rows.first | rows.idle)):
        game, at = divmod(int(padding[0]), len(agents))
        raise BadValueError(
            f"{agents[at]} of game {game} has left or has not joined yet, and SB3 would learn from "
            "its padding as from a step. Wrap the game in supersuit.black_death_v3, which keeps "
            "those who leave in play, or train with shmvec.Collector, which marks such rows."
        )
