"""`FiniteVectorEnv`: envs that own a shard of a dataset, and say when it is spent."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from shmvec._base.arguments import EnvIds, as_env_ids
from shmvec._base.errors import ShmvecError
from shmvec._base.trees import Array, Column
from shmvec.adapters.tianshou._envs import Factories, Step, SubprocVectorEnv, objects, stacked

_MAX_EMPTY_STEPS = 1000


class FiniteVectorEnv(SubprocVectorEnv):
    """Runs each sample once per pass, for envs whose `reset` gives None when their data is spent.

    A spent env is neither stepped nor reset again in that pass. Its rows are padding, with
    `info["active"]` false. The `reset` that finds every env spent raises `StopIteration`, which
    ends a `Collector`'s `collect`; the next `reset` starts the next pass.

    Attributes:
        exhausted: Whether a pass has just ended.
        tracker: If set, its `log(obs, reward, terminated, truncated, info)` sees each real step.
    """

    def __init__(self, env_fns: Factories, *args: Any, **kwargs: Any) -> None:  # noqa: ANN401
        super().__init__(env_fns, *args, **kwargs)
        self.exhausted = False
        self.tracker: Any = None
        self._spent: set[int] = set()
        self._unplayed: dict[int, tuple[Any, Any]] = {}  # resets whose sample has had no step yet
        self._filler: Any = None  # some real observation
        self._zero: Any = 0.0
        self._empty_steps = 0

    def reset(self, env_id: EnvIds = None, **kwargs: object) -> tuple[Array, Array]:
        ids, spent, unplayed = self._idle_ids(env_id), self._spent, self._unplayed
        if self.exhausted:
            self.exhausted = False
            spent.clear()
        # Resetting an env twice in a row, as collectors do, must not skip a sample.
        asked = [each for each in ids if each not in spent and each not in unplayed]
        if asked:
            for each, obs, info in zip(asked, *super().reset(asked, **kwargs), strict=True):
                if _says_spent(obs):
                    spent.add(each)
                    self.is_filler[each] = True
                else:
                    unplayed[each] = copy.deepcopy((obs, {**info, "active": True}))
                    self._filler = unplayed[each][0]
        if len(spent) == self.env_num:
            self.exhausted = True
            raise StopIteration("every env's data is spent; the next reset() starts a new pass")
        rows = [
            copy.deepcopy(unplayed.get(each, (self._filler, {"active": False}))) for each in ids
        ]
        return stacked([obs for obs, _ in rows]), objects([info for _, info in rows])

    def step(self, action: Column | None, id: EnvIds = None) -> Step:
        ids = [] if action is None else as_env_ids(id, self.env_num)
        if action is not None and len(action) != len(ids):
            raise AssertionError(f"got {len(action)} actions for {len(ids)} envs")
        live = [row for row, each in enumerate(ids) if each not in self._spent]
        if action is not None and not live and not self.waiting_id:
            return self._only_padding(ids)
        self._empty_steps = 0
        if action is None or len(live) == len(ids):
            result = super().step(action, id)
        else:
            result = super().step([action[row] for row in live], [ids[row] for row in live])
        for each in ids:
            self._unplayed.pop(each, None)
        self._zero = np.zeros_like(result[1][0])
        for row in zip(*result, strict=True):
            row[4]["active"] = True
            if self.tracker is not None:
                self.tracker.log(*row)
        if self.is_async or len(live) == len(ids):  # async batches simply shrink
            return result
        real = iter(zip(*result, strict=True))
        return _batched(
            [self._padding(each) if each in self._spent else next(real) for each in ids]
        )

    def _only_padding(self, env_ids: list[int]) -> Step:
        self._empty_steps += 1
        if self._empty_steps > _MAX_EMPTY_STEPS:
            raise ShmvecError(
                "only spent envs are being stepped, and their episodes never end. Collect with "
                "n_step, not n_episode, and catch StopIteration."
            )
        return _batched([self._padding(each) for each in env_ids])

    def _padding(self, env_id: int) -> tuple[Any, ...]:
        # After the end of a pass it is truncated, so that a collector goes on to reset.
        info = {"env_id": env_id, "active": False}
        return copy.deepcopy(self._filler), self._zero, False, self.exhausted, info


def _batched(rows: list[tuple[Any, ...]]) -> Step:
    obs, rewards, terminated, truncated, infos = zip(*rows, strict=True)
    return stacked(obs), stacked(rewards), np.array(terminated), np.array(truncated), objects(infos)


def _says_spent(obs: object) -> bool:
    """Also take Qlib's sign, an array of NaN or of its dtype's maximum, but not a white image."""
    if obs is None:
        return True
    if isinstance(obs, dict):
        return bool(obs) and all(map(_says_spent, obs.values()))
    if not isinstance(obs, np.ndarray | np.generic) or not obs.size:
        return False
    array: Array = np.asarray(obs)
    if array.dtype.kind == "f":
        return bool(np.isnan(array).all())
    wide_integer = array.dtype.kind in "iu" and array.dtype.itemsize >= 4
    return wide_integer and bool((array == np.iinfo(array.dtype).max).all())
