"""Wrappers that normalise observations and rewards by their running statistics."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from shmvec._base.agents import MASK, MOVER
from shmvec._base.errors import is_number
from shmvec._base.source import Spec
from shmvec._base.trees import FIXED_SPACES, Path, name_path, walk
from shmvec._features.normalize.stages import ScaleObservations, ScaleRewards
from shmvec._features.normalize.statistics import FilePath, Statistics
from shmvec._vector.face import Envs
from shmvec._vector.wrapper import BatchWrapper, use_stage


class Normalizer(BatchWrapper):
    statistics: Statistics
    frozen = False

    def save(self, path: FilePath) -> None:
        """Write the statistics to an `.npz` file."""
        self.statistics.save(path)

    def load(self, path: FilePath) -> None:
        """Replace the statistics with saved ones, and take over their `clip` and `epsilon`."""
        own, saved = self.statistics.__shmvec__, Statistics.load(path).__shmvec__
        if own.kind == saved.kind == "reward":  # it may not have seen its objectives yet
            own.moments_of((), saved.moments[()].mean.shape)
        own.require_alike(saved, str(path))
        self.statistics.__shmvec__ = saved
        if saved.kind == "observation" and saved.clip != own.clip:
            self.single_observation_space = _bounded(
                self.env.single_observation_space, self.statistics
            )
            self.observation_space = batch_space(self.single_observation_space, self.num_envs)


class NormalizeObservation(Normalizer):
    """Shifts and scales observations to zero mean and unit variance, as float32.

    Args:
        envs: Any Gymnasium vector env.
        keys: For a Dict or Tuple space, what to normalise: keys, indices, or tuples of them for
            nested ones. By default, every Box with a float dtype, but no game's action mask.
        clip: Results are limited to this size. None turns that off.
        epsilon: Added to the variance.

    Attributes:
        frozen: Set it to stop the statistics from changing, as for evaluation.
        statistics: The `Statistics`.
    """

    def __init__(
        self,
        envs: Envs,
        *,
        keys: Iterable[Hashable] | None = None,
        clip: float | None = 10.0,
        epsilon: float = 1e-8,
    ) -> None:
        super().__init__(envs)
        beneath, spec = envs.single_observation_space, self.__shmvec__.own.spec
        shapes = _chosen_shapes(beneath, keys, spec)
        self.statistics = Statistics("observation", shapes, clip, epsilon)
        self.single_observation_space = _bounded(beneath, self.statistics)
        is_joint = spec.agents and not spec.takes_turns
        agents = envs.unwrapped.metadata["possible_agents"] if is_joint else []
        owners = {x: agents.index(x[0]) for x in shapes if x and x[0] in agents}
        use_stage(self, ScaleObservations(self, beneath, spec.takes_turns, owners))

    def normalize(self, obs: object) -> Any:  # noqa: ANN401 - as the space is
        """Normalise one observation or a batch, without changing the statistics."""
        return self.statistics.normalize(obs)


class NormalizeReward(Normalizer):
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
        envs: Envs,
        *,
        gamma: float = 0.99,
        clip: float | None = 10.0,
        epsilon: float = 1e-8,
    ) -> None:
        if not (is_number(gamma) and 0 <= gamma <= 1):
            raise ValueError(f"gamma must be between 0 and 1, not {gamma!r}")
        super().__init__(envs)
        self.statistics = Statistics("reward", {(): ()}, clip, epsilon)
        use_stage(self, ScaleRewards(self, gamma))


def _is_label(path: Path, spec: Spec) -> bool:
    """Return whether a part of a game's observation means something only as it is."""
    return bool(spec.agents) and (MASK in path or (spec.takes_turns and path == (MOVER,)))


def _chosen_shapes(
    space: object, keys: Iterable[Hashable] | None, spec: Spec
) -> dict[Path, tuple[int, ...]]:
    """Return the path and shape of each leaf to normalise."""
    leaves = {path: leaf for path, leaf in walk(space) if not _is_label(path, spec)}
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
            if _is_label(prefix, spec):
                raise ValueError(f"keys holds {key!r}, which would lose its meaning. Leave it out.")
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


def _bounded(
    space: spaces.Space[Any], statistics: Statistics, path: Path = ()
) -> spaces.Space[Any]:
    """Return the space of the normalised observations."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict(
            [(key, _bounded(x, statistics, (*path, key))) for key, x in space.items()]
        )
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([_bounded(x, statistics, (*path, at)) for at, x in enumerate(space)])
    bound = np.float32(statistics.__shmvec__.clip)
    is_chosen = path in statistics.__shmvec__.moments
    return spaces.Box(-bound, bound, space.shape) if is_chosen else copy.deepcopy(space)
