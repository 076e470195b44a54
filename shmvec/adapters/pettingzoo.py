"""PettingZoo: many parallel games as one Gymnasium vector env, for a shared policy."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Sequence, Sized
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from shmvec._base import arguments
from shmvec._base.arguments import Seed
from shmvec._base.trees import Array
from shmvec._engine.pool.pool import ResetArguments
from shmvec._vector.sharded import ShardedVectorEnv
from shmvec.adapters._game import Game

__all__ = ["ParallelVectorEnv"]


class ParallelVectorEnv(ShardedVectorEnv):
    """Has a row for each agent of each game: row = game * agents + agent.

    A game resets when all its agents are done. The row of an agent that is done early, or has not
    joined yet, has `infos["active"]` false, and its action is ignored. `infos["first"]` marks the
    row with which an agent starts. An integer seed gives game i `seed + i`.

    Args:
        env_fns: One function for each game, which builds a PettingZoo `ParallelEnv`.
        autoreset_mode: An `AutoresetMode` or its value. It applies to whole games.
        **options: As for `shmvec.ShardedVectorEnv`, with a game in the place of a shard.

    Attributes:
        possible_agents: The agents of a game, in the order of its rows.
        num_games: How many games there are.
    """

    _noun = "game"
    _kind = Game

    def __init__(
        self,
        env_fns: Iterable[Callable[[], Any]],
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        **options: Any,
    ) -> None:
        self._mode = AutoresetMode(autoreset_mode)
        super().__init__(env_fns, **options)

    def _in_worker(self, factory: Callable[[], Any]) -> Any:
        return functools.partial(Game, factory, self._mode)

    def _attach(self) -> None:
        agents = [game.metadata.metadata["possible_agents"] for game in self._pool.descriptions]
        for game, own in enumerate(agents):
            if own != agents[0]:
                raise ValueError(f"game 0 has the agents {agents[0]}, but game {game} has {own}")
        self.possible_agents, self.num_games = agents[0], len(agents)
        super()._attach()

    def state(self) -> Any:
        """Return each game's global state, stacked, as for a central critic."""
        states = self._ask_shards("state")
        return np.stack(states) if isinstance(states[0], np.ndarray) else tuple(states)

    def render(self) -> tuple[Any, ...]:
        """Return a frame for each game. Gymnasium's wrappers insist on one for each row."""
        caller = sys._getframe(1)
        while caller.f_back is not None and caller.f_code.co_name == "render":
            caller = caller.f_back
        by_row = caller.f_globals.get("__name__") == "gymnasium.wrappers.vector.rendering"
        copies = len(self.possible_agents) if by_row else 1
        return tuple(frame for frame in super().render() for _ in range(copies))

    def _seeds(self, seed: Seed, shards: Sequence[int], order: Array | None) -> list[Any]:
        if isinstance(seed, Sized) and len(seed) != len(shards):
            raise ValueError(f"got {len(seed)} seeds for {len(shards)} games")
        return arguments.seeds_for(seed, shards)

    def _reset_arguments(self, seed: Seed, options: Any) -> tuple[ResetArguments, list[int]]:
        mask, _ = arguments.split_reset_mask(options, self.num_envs)
        if mask is not None:
            self._whole_shards(np.flatnonzero(mask))
        return super()._reset_arguments(seed, options)

    def _as_lost(self, columns: list[Array], before: Sequence[Array] | None) -> None:
        """An agent that was in no episode is padding, unless it has just started one."""
        _, _, truncated, first, playing, active = columns
        super()._as_lost(columns, before)
        first &= playing
        active[:] = truncated | first

    def _awaiting_reset(self, columns: list[Array]) -> Array:
        """A game is reset whole, once all its agents are done."""
        over, agents = super()._awaiting_reset(columns), len(self.possible_agents)
        return np.repeat(over.reshape(-1, agents).all(1), agents)

    def _label(self, batched: dict[str, Any], columns: list[Array]) -> None:
        *_, first, _, active = columns
        everyone = np.ones(len(first), np.bool_)
        batched["active"], batched["_active"] = active, everyone
        batched["first"], batched["_first"] = first.copy(), everyone.copy()
