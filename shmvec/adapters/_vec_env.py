"""SB3's API, on any source with same-step autoresets."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from shmvec._base.errors import BadValueError, SnapshotError
from shmvec._base.infos import Infos
from shmvec._base.rows import Rows
from shmvec._base.source import Resets, Source
from shmvec._base.trees import Array

StepResult: TypeAlias = tuple[Any, Array, Array, list[Infos]]


class _WrapperInTheWayError(SnapshotError, AttributeError):
    pass


class SourceVecEnv(VecEnv):  # type: ignore[misc]
    """A subclass says how a step begins and ends, and what a reset is given."""

    _source: Source
    _ending_keys: tuple[str, ...] = ()  # infos beside a reset's that are of the episode before

    def reset(self) -> object:
        """Reset every env, with what `seed` and `set_options` gave. Infos go to `reset_infos`."""
        rows = self._source.reset(self._resets())
        self.reset_infos = rows.as_unbatched().infos
        self._reset_seeds()
        self._reset_options()
        return self._shown(rows)

    def step_wait(self) -> StepResult:
        """Finish a `step_async`, and return `obs, rewards, dones, infos`."""
        return self._as_step(self._finish_step())

    def _as_step(self, rows: Rows) -> StepResult:
        infos, finals, own_rewards, _ = rows.as_unbatched()
        # Unbatched rows come straight from a pool, where each end has its final observation.
        if rows.unbatched is None and np.count_nonzero(rows.ended()) > len(finals):
            raise BadValueError(
                "an episode has ended without a reset and infos['final_obs'], which SB3 needs. "
                "If a vector wrapper ends episodes, wrap each env instead."
            )
        dones = np.zeros(len(infos), np.bool_)
        for info in infos:
            info["TimeLimit.truncated"] = False
        for row, (obs, info) in finals.items():
            self.reset_infos[row] = first = infos[row]
            del first["TimeLimit.truncated"]
            for key in self._ending_keys:
                if key in first:
                    info[key] = first.pop(key)
            info["TimeLimit.truncated"] = bool(rows.truncated[row] and not rows.terminated[row])
            info["terminal_observation"], infos[row], dones[row] = obs, info, True
        rewards = np.asarray(own_rewards)
        if rewards.dtype.kind != "f":  # PPO adds to them in place
            rewards = rows.rewards
        return self._shown(rows), rewards, dones, infos

    def getattr_depth_check(self, name: str, already_found: bool) -> object:
        """SB3's wrappers call this before they pass a method on, which would leave them out."""
        if name in ("snapshot", "restore"):
            raise _WrapperInTheWayError(
                "SB3's wrappers, such as VecNormalize, cannot be in a snapshot. Save them by SB3's "
                f"own means, and call unwrapped.{name}() for the envs."
            )
        return super().getattr_depth_check(name, already_found)

    def _resets(self) -> Resets:
        raise NotImplementedError

    def _finish_step(self) -> Rows:
        raise NotImplementedError

    def _shown(self, rows: Rows) -> object:
        """Return the observations for SB3 to keep."""
        return rows.obs
