"""Wrappers that normalise observations and rewards by their running statistics."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space

from shmvec._base.batch import Batch
from shmvec._base.errors import is_number
from shmvec._base.leaves import alike, as_numpy, final_rows, lost_rows
from shmvec._base.trees import FIXED_SPACES, Array, Path, name_path, walk
from shmvec._features.normalize import statistics as _statistics
from shmvec._features.normalize.moments import require_finite
from shmvec._features.normalize.pending import Pending
from shmvec._features.normalize.statistics import FilePath, Statistics
from shmvec._vector.wrapper import BatchWrapper


class Normalizer(BatchWrapper):
    statistics: Statistics
    frozen = False
    _pending: Pending | None = None  # while a collector holds the statistics still

    def save(self, path: FilePath) -> None:
        """Write the statistics to an `.npz` file."""
        self.statistics.save(path)

    def load(self, path: FilePath) -> None:
        """Replace the statistics with saved ones. The wrapper's own settings stay."""
        _statistics.adopt(self.statistics, Statistics.load(path), str(path))

    def _after_load(self, before: dict[str, Any], *others: Any) -> tuple[Any, dict[str, Any]]:
        """Others may hold the statistics, so the object stays."""
        before["statistics"].__dict__ = vars(self.statistics)
        self.statistics = before["statistics"]
        return super()._after_load(before, *others)


class NormalizeObservation(Normalizer):
    """Shifts and scales observations to zero mean and unit variance, as float32.

    Args:
        envs: Any Gymnasium vector env.
        keys: For a Dict or Tuple space, what to normalise: keys, indices, or tuples of them for
            nested ones. By default, every Box with a float dtype.
        clip: Results are limited to this size. None turns that off.
        epsilon: Added to the variance.

    Attributes:
        frozen: Set it to stop the statistics from changing, as for evaluation.
        statistics: The `Statistics`.
    """

    def __init__(
        self,
        envs: VectorEnv[Any, Any, Any],
        *,
        keys: Iterable[Any] | None = None,
        clip: float | None = 10.0,
        epsilon: float = 1e-8,
    ) -> None:
        super().__init__(envs)
        shapes = chosen_shapes(envs.single_observation_space, keys)
        self.statistics = Statistics("observation", shapes, clip, epsilon)
        bound = np.float32(np.inf if clip is None else clip)
        boxes = {path: spaces.Box(-bound, bound, shape) for path, shape in shapes.items()}
        self.single_observation_space = _with_leaves(envs.single_observation_space, boxes, ())
        self._resize(envs.num_envs)

    def normalize(self, obs: Any) -> Any:
        """Normalise one observation or a batch, without changing the statistics."""
        return self.statistics.normalize(obs)

    def _resize(self, size: int) -> None:
        self.observation_space = batch_space(self.single_observation_space, size)

    def process_batch(self, batch: Batch) -> Batch:
        statistics, infos, ids = self.statistics, batch.infos, batch.env_ids
        real = self._real_rows(batch)
        counted: Array | bool = True if real is None else real
        lost, final = lost_rows(batch), final_rows(batch)
        if lost is not None:  # such a row repeats an observation, unless a reset came with it
            counted = counted & ~(lost if final is None else lost & ~final)
        ended = () if final is None else final.nonzero()[0]
        for row in ended:
            _statistics.check_final(statistics, infos["final_obs"][row], ids.item(row))
        is_still = self.frozen or self._pending is not None
        obs = _statistics.observe(statistics, batch.obs, ids, False if is_still else counted)
        if statistics._only_starts and not is_still:
            statistics._only_starts = not self._stepped_rows(batch).any()
        if self._pending is not None:
            self._put_off(self._pending, batch, counted, final)
        if len(ended):
            finals = np.empty(len(ids), object)
            for row in ended:
                finals[row] = statistics.normalize(infos["final_obs"][row])
            infos["final_obs"], infos["_final_obs"] = finals, final
        flags = batch.terminated, batch.truncated, batch.first
        return Batch(ids, obs, batch.rewards, *flags, infos)

    def _put_off(
        self, pending: Pending, batch: Batch, counted: Array | bool, final: Array | None
    ) -> None:
        pending.note_raw(self._inner_tree, batch.env_ids, batch.obs)
        if not self.frozen:
            goes_on = ~as_numpy(batch.terminated | batch.truncated) | pending.counts_endings
            rows = counted & (goes_on if final is None else goes_on | final)
            pending.add(
                batch.env_ids[rows], _statistics.chosen_leaves(self.statistics, batch.obs, rows)
            )

    def _after_load(self, before: dict[str, Any], *others: Any) -> tuple[Any, dict[str, Any]]:
        self._restored_obs = others[1][0]  # for a collector to normalise anew
        return super()._after_load(before, *others)


class NormalizeReward(Normalizer, changes=()):
    """Scales rewards so that each episode's running discounted return has unit variance.

    Until that return has varied, rewards pass as they are.

    Args:
        envs: Any Gymnasium vector env.
        gamma: The discount of that return.
        clip: Results are limited to this size. None turns that off.
        epsilon: Added to the variance.

    Attributes:
        frozen: Set it to stop the statistics from changing, as for evaluation.
        statistics: The `Statistics`.
    """

    def __init__(
        self,
        envs: VectorEnv[Any, Any, Any],
        *,
        gamma: float = 0.99,
        clip: float | None = 10.0,
        epsilon: float = 1e-8,
    ) -> None:
        if not (is_number(gamma) and 0 <= gamma <= 1):
            raise ValueError(f"gamma must be between 0 and 1, not {gamma!r}")
        super().__init__(envs)
        self._gamma = gamma
        self.statistics = Statistics("reward", {(): ()}, clip, epsilon)

    def _resize(self, size: int) -> None:
        self._returns = np.zeros(size)

    def _lose(self, env_ids: Array) -> None:
        self._returns[env_ids] = 0.0  # the episode may have ended unseen

    def process_batch(self, batch: Batch) -> Batch:
        ids, rewards, real = batch.env_ids, as_numpy(batch.rewards), self._real_rows(batch)
        require_finite(rewards, ids, "reward")
        self._returns, wide = alike(self._returns, 1, rewards)
        returns, stepped = self._returns[ids] * self._gamma + wide, self._stepped_rows(batch)
        counted = None if self.frozen else returns[stepped]
        if counted is not None and self._pending is not None:
            if len(counted):
                self._pending.add(ids[stepped], {(): counted})
            counted = None
        scaled = _statistics.scale_rewards(self.statistics, wide, counted)
        if real is not None:
            returns[~real] = self._returns[ids[~real]]
        returns[as_numpy(batch.terminated | batch.truncated) | batch.first] = 0.0
        self._returns[ids] = returns
        flags = batch.terminated, batch.truncated, batch.first
        return Batch(ids, batch.obs, scaled, *flags, batch.infos)


def chosen_shapes(space: Any, keys: Iterable[Any] | None) -> dict[Path, tuple[int, ...]]:
    """Return the path and shape of each leaf to normalise."""
    leaves = dict(walk(space))
    if keys is None:
        chosen = [
            path
            for path, leaf in leaves.items()
            if isinstance(leaf, spaces.Box) and (not path or np.dtype(leaf.dtype).kind == "f")
        ]
    else:
        chosen = []
        for key in [keys] if isinstance(keys, str | int) else keys:
            prefix = key if isinstance(key, tuple) else (key,)
            below = [path for path in leaves if path[: len(prefix)] == prefix]
            if not below:
                raise ValueError(f"keys holds {key!r}, which the observation space lacks: {space}")
            chosen += below
    for path in chosen:
        if not isinstance(leaves[path], FIXED_SPACES):
            name = name_path("observation", path)
            raise ValueError(f"{name} cannot be normalised: {leaves[path]} has no fixed shape")
    if not chosen:
        raise ValueError(f"nothing to normalise in {space}: it needs a float Box, or `keys`")
    return {path: tuple(leaf.shape) for path, leaf in leaves.items() if path in chosen}


def _with_leaves(space: Any, leaves: dict[Path, Any], path: Path) -> Any:
    if isinstance(space, spaces.Dict):
        items = space.spaces.items()
        return spaces.Dict([(key, _with_leaves(each, leaves, (*path, key))) for key, each in items])
    if isinstance(space, spaces.Tuple):
        children = enumerate(space.spaces)
        return spaces.Tuple([_with_leaves(each, leaves, (*path, at)) for at, each in children])
    return leaves[path] if path in leaves else copy.deepcopy(space)
