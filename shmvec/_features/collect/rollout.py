"""What a policy may return, and what a collector does."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from shmvec._base.trees import Array


@dataclasses.dataclass(frozen=True, eq=False)
class Decision:
    """A policy's answer. All three have a row for each observation.

    Attributes:
        extras: Whatever is to be kept beside the actions, such as values and log-probabilities.
        memory: A recurrent policy's next state.
    """

    actions: Any
    extras: Mapping[str, Any] | None = None
    memory: Any = None


@dataclasses.dataclass(frozen=True, eq=False)
class Rollout:
    """T steps of each of N envs, in which E episodes ended. Nested values are trees of arrays.

    Attributes:
        obs: [T+1, N]. What the policy saw, and last what it will see.
        actions, extras: [T, N]. As the policy gave them.
        rewards, terminated, truncated: [T, N].
        valid: [T, N]. False for a row that is no transition.
        memory: [T+1, N]. What the policy got with each observation, or None.
        final_obs, final_memory, final_infos: [E], in the order of
            `np.nonzero(terminated | truncated)`.
        episode_returns, episode_lengths: [E], of the envs' own rewards, and across calls.
    """

    obs: Any
    actions: Any
    extras: dict[str, Any]
    rewards: Array
    terminated: Array
    truncated: Array
    valid: Array
    memory: Any
    final_obs: Any
    final_memory: Any
    final_infos: dict[str, Any]
    episode_returns: Array
    episode_lengths: Array
