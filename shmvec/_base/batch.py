"""The batches that users get."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclasses.dataclass(frozen=True, eq=False, init=False)
class Batch:
    """One row for each env that was ready, oldest first.

    Attributes:
        env_ids: The env of each row.
        obs: Observations, batched as `step` batches them.
        rewards: Zero where `first` is true.
        terminated: As in `step`.
        truncated: As in `step`.
        first: The row only starts an episode: no action was applied. In same-step mode a row
            that ends one also has the next one's first observation, and is not `first`.
        infos: Gymnasium's layout, with one entry for each row.
    """

    env_ids: NDArray[np.int64]
    obs: Any
    rewards: NDArray[np.float64]
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]
    first: NDArray[np.bool_]
    infos: dict[str, Any]

    def __init__(
        self,
        env_ids: NDArray[np.int64],
        obs: object,
        rewards: NDArray[np.float64],
        terminated: NDArray[np.bool_],
        truncated: NDArray[np.bool_],
        first: NDArray[np.bool_],
        infos: dict[str, Any],
    ) -> None:
        # A frozen dataclass's own constructor is several times slower.
        fields = self.__dict__
        fields["env_ids"], fields["obs"], fields["rewards"] = env_ids, obs, rewards
        fields["terminated"], fields["truncated"] = terminated, truncated
        fields["first"], fields["infos"] = first, infos


@dataclasses.dataclass(frozen=True, eq=False)
class Transitions:
    """One row for each real step, in the order of completion.

    Attributes:
        next_obs: The final observation where the episode ended, in every autoreset mode.
        extras: What was sent along with each action.
    """

    env_ids: NDArray[Any]
    obs: Any
    actions: Any
    rewards: NDArray[Any]
    next_obs: Any
    terminated: NDArray[Any]
    truncated: NDArray[Any]
    extras: dict[str, Any]

    def __len__(self) -> int:
        return len(self.env_ids)
