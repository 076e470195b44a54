"""`Rollout`: what a collector returns."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

from shmvec._base.trees import Array
from shmvec._features.collect.advantages import estimate
from shmvec._features.collect.minibatches import shuffled

Seed: TypeAlias = "int | np.random.Generator | None"
_Values = TypeVar("_Values")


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
        first: [T+1, N]. This observation starts an episode.
        scores: The returns to report: one for each whole episode that ended. Where an env gives
            `info["episode"]["r"]`, they are those.
        active: [T+1, N, agents]. For games with a row each: whose action the step takes.
        agent_terminated, agent_truncated: [T, N, agents], for such games. Otherwise all are None.
        takes_turns: Whether their agents move one at a time.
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
    # A rollout that 0.3.0 stored has None for all of these.
    first: Array = None  # type: ignore[assignment]
    scores: Array = None  # type: ignore[assignment]
    active: Array | None = None
    agent_terminated: Array | None = None
    agent_truncated: Array | None = None
    takes_turns: bool = False

    def advantages(
        self, values: _Values, final_values: object, gamma: float = 0.99, lam: float = 0.95
    ) -> tuple[_Values, _Values]:
        """Return GAE's advantages and the returns, both [T, N] and of the kind of `values`.

        A truncation bootstraps from `final_values`, and a termination from nothing. A row that is
        not `valid` has advantage 0. In games, it follows each agent's own moves.

        Args:
            values: [T+1, N]. The critic's, for `obs`.
            final_values: [E]. The same, for `final_obs`.
        """
        return cast("tuple[_Values, _Values]", estimate(self, values, final_values, gamma, lam))

    def minibatches(
        self, size: int, seed: Seed = None, length: int | None = None, **more: object
    ) -> Iterator[dict[str, Any]]:
        """Yield each valid row once, shuffled, in dicts of `obs`, `actions`, the extras and `more`.

        Args:
            size: The rows of each. The last may have fewer.
            seed: A number, or a numpy generator to draw from.
            length: Yield `size` sequences of so many steps instead, as [length, size], with
                `first`, `valid`, and the `memory` at their start. It must divide T.
            **more: Arrays of [T, N] or [T+1, N], or trees of such.
        """
        return shuffled(self, size, seed, length, more)
