"""PettingZoo: many games as one Gymnasium vector env, with a row for each game or agent."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence, Sized
from typing import Any, ClassVar

import numpy as np
from gymnasium.vector import AutoresetMode

from shmvec._base.arguments import Seed, seeds_for
from shmvec._base.checks import listed
from shmvec._base.rows import Rows
from shmvec._base.source import Resets
from shmvec._base.trees import Array, Tree
from shmvec._engine import Description, Form
from shmvec._vector.env import AsyncVectorEnv
from shmvec._vector.face import Inside
from shmvec._vector.shard_rows import ShardRows
from shmvec._vector.sharded import ShardedVectorEnv
from shmvec.adapters._pettingzoo.game import Game
from shmvec.adapters._pettingzoo.joint_game import JointGame
from shmvec.adapters._pettingzoo.turn_game import TurnGame
from shmvec.adapters._pettingzoo.whole_rows import WholeMembers, WholeRows

__all__ = ["JointVectorEnv", "ParallelVectorEnv", "TurnVectorEnv"]


class _WholeGames(AsyncVectorEnv):
    _kind: ClassVar[type[TurnGame | JointGame]]  # what stands for a game in its worker

    def __init__(self, env_fns: Iterable[Callable[[], object]], options: dict[str, Any]) -> None:
        factories = listed(env_fns)
        super().__init__([self._in_worker(x) if callable(x) else x for x in factories], **options)
        self.env_fns = factories

    def state(self) -> Array | tuple[Any, ...]:
        """Return each game's global state, stacked, as for a central critic."""
        return _stacked(self.call("state"))

    def _in_worker(self, factory: Callable[[], object]) -> Callable[[], Any]:
        return functools.partial(self._kind, factory)

    def _form(self, copy: bool, shared: bool, mode: object, envs: list[Description]) -> Form:
        self.possible_agents = _common_agents([game.metadata for game in envs])
        return super()._form(copy, shared, mode, envs)

    def _open(self) -> Inside:
        super()._open()
        tree, agents = Tree(self.single_observation_space), len(self.possible_agents)
        rows = WholeRows(self._pool, tree, agents, takes_turns=self._kind is TurnGame)
        return Inside(rows, WholeMembers(rows))


class TurnVectorEnv(_WholeGames):
    """Has a row for each game whose agents take turns. A step is one move in each.

    The observation is the mover's own, and `obs["agent"]` is its number. Rewards are `[N, agents]`,
    as are the infos "active", "agent_terminated" and "agent_truncated". A game ends with its last
    agent.

    Args:
        aec_fns: One function for each game, which builds a PettingZoo `AECEnv`.
        **options: As for `shmvec.AsyncVectorEnv`.

    Attributes:
        possible_agents: The agents of a game, in the order of their numbers.
    """

    _kind = TurnGame

    def __init__(self, aec_fns: Iterable[Callable[[], object]], **options: object) -> None:
        super().__init__(aec_fns, options)


class JointVectorEnv(_WholeGames):
    """Has a row for each game whose agents move at once. They may have any spaces.

    Observations and actions are dicts by agent. Rewards are `[N, agents]`, as are the infos
    "active", "agent_terminated" and "agent_truncated". An agent that is not active has its next
    action ignored. A game ends with its last agent.

    Args:
        parallel_fns: One function for each game, which builds a PettingZoo `ParallelEnv`.
        **options: As for `shmvec.AsyncVectorEnv`.

    Attributes:
        possible_agents: The agents of a game, in the order of their numbers.
    """

    _kind = JointGame

    def __init__(self, parallel_fns: Iterable[Callable[[], object]], **options: object) -> None:
        super().__init__(parallel_fns, options)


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
        return _stacked(self._ask_shards("state"))

    def render(self) -> tuple[Any, ...]:
        """Return a frame for each row, as Gymnasium's wrappers expect. A game's rows share one."""
        return tuple(frame for frame in super().render() for _ in self.possible_agents)

    def _in_worker(self, factory: Callable[[], object]) -> Callable[[], Any]:
        return functools.partial(Game, factory, self._mode)

    def _form(self, copy: bool, shared: bool, mode: object, envs: list[Description]) -> Form:
        self.possible_agents = _common_agents([game.metadata.metadata for game in envs])
        self.num_games = len(envs)
        return super()._form(copy, shared, mode, envs)


def _common_agents(metadata: list[dict[str, list[object]]]) -> list[object]:
    agents = [each["possible_agents"] for each in metadata]
    for game, own in enumerate(agents):
        if own != agents[0]:
            raise ValueError(f"game 0 has the agents {agents[0]}, but game {game} has {own}")
    return agents[0]


def _stacked(states: Sequence[Array]) -> Array | tuple[Any, ...]:
    return np.stack(states) if isinstance(states[0], np.ndarray) else tuple(states)
