"""PettingZoo: many parallel games as one Gymnasium vector env, for a shared policy."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence, Sized
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from shmvec._base.arguments import Seed, seeds_for
from shmvec._base.rows import Rows
from shmvec._base.source import Resets
from shmvec._base.trees import Array
from shmvec._engine import Description, Form
from shmvec._vector.shard_rows import ShardRows
from shmvec._vector.sharded import ShardedVectorEnv
from shmvec.adapters._game import Game

__all__ = ["ParallelVectorEnv"]


class _GameRows(ShardRows):
    NOUN = "game"

    def seeds(self, seed: Seed, shards: Sequence[int], order: Array | None) -> list[Any]:
        if isinstance(seed, Sized) and len(seed) != len(shards):
            raise ValueError(f"got {len(seed)} seeds for {len(shards)} games")
        return seeds_for(seed, shards)

    def _for_shards(self, resets: Resets) -> Resets:
        if resets.mask is not None:
            self.whole_shards(np.flatnonzero(resets.mask))
        return super()._for_shards(resets)

    def _as_lost(self, columns: list[Array], before: Sequence[Array] | None) -> None:
        """An agent that was in no episode is padding, unless it has just started one."""
        _, _, truncated, first, playing, active = columns
        super()._as_lost(columns, before)
        first &= playing
        active[:] = truncated | first

    def _complete(self, rows: Rows, columns: list[Array]) -> None:
        """A game is reset whole, once all its agents are done."""
        super()._complete(rows, columns)
        if rows.stopped is not None:
            rows.stopped = np.repeat(rows.stopped.reshape(-1, self.width).all(1), self.width)
        active, everyone = columns[-1], np.ones(len(rows.first), np.bool_)
        rows.idle = ~active
        rows.infos["active"], rows.infos["_active"] = active, everyone
        rows.infos["first"], rows.infos["_first"] = rows.first.copy(), everyone.copy()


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

    _source = _GameRows
    _kind = Game

    def __init__(
        self,
        env_fns: Iterable[Callable[[], Any]],
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        **options: Any,  # noqa: ANN401
    ) -> None:
        self._mode = AutoresetMode(autoreset_mode)
        super().__init__(env_fns, **options)

    def state(self) -> Array | tuple[Any, ...]:
        """Return each game's global state, stacked, as for a central critic."""
        states = self._ask_shards("state")
        return np.stack(states) if isinstance(states[0], np.ndarray) else tuple(states)

    def render(self) -> tuple[Any, ...]:
        """Return a frame for each row, as Gymnasium's wrappers expect. A game's rows share one."""
        return tuple(frame for frame in super().render() for _ in self.possible_agents)

    def _in_worker(self, factory: Callable[[], object]) -> Callable[[], Any]:
        return functools.partial(Game, factory, self._mode)

    def _form(self, copy: bool, shared: bool, mode: object, envs: list[Description]) -> Form:
        agents = [game.metadata.metadata["possible_agents"] for game in envs]
        for game, own in enumerate(agents):
            if own != agents[0]:
                raise ValueError(f"game 0 has the agents {agents[0]}, but game {game} has {own}")
        self.possible_agents, self.num_games = agents[0], len(agents)
        return super()._form(copy, shared, mode, envs)
