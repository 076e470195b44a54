"""Inside a worker: one of PettingZoo's parallel games as a vector env with a row for each agent."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import create_empty_array

from shmvec._data.trees import Tree, checked, walk
from shmvec._errors import BadValueError
from shmvec._vector import infos as batching
from shmvec._vector.batch import HAS_FIRST_ROWS, HAS_INACTIVE_ROWS
from shmvec._vector.in_shard import one_value

_LABELS = ("active", "first")


class GameRows(VectorEnv[Any, Any, Any]):
    def __init__(self, factory: Callable[[], Any], mode: AutoresetMode) -> None:
        self.game = game = factory()
        _check_kind(game)
        self._agents = list(game.possible_agents)
        self.num_envs = len(self._agents)
        self.single_observation_space = _common_space(game, self._agents, "observation")
        self.single_action_space = _common_space(game, self._agents, "action")
        self.render_mode = getattr(game, "render_mode", None)
        self.metadata = {
            **getattr(game, "metadata", {}),
            "autoreset_mode": mode,
            "possible_agents": self._agents,
            HAS_INACTIVE_ROWS: True,
            HAS_FIRST_ROWS: True,
        }
        self._mode = mode
        self._trees = Tree(self.single_observation_space), Tree(self.single_action_space)
        blanks = [
            create_empty_array(leaf, self.num_envs)
            for _, leaf in walk(self.single_observation_space)
        ]
        # Each agent's latest observation, leaf by leaf.
        self._shown: list[Any] = [
            each if isinstance(each, np.ndarray) else [None] * self.num_envs for each in blanks
        ]
        self._playing: set[Any] | None = None  # the agents whose actions count

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        obs, infos = self.game.reset(seed=seed, options=options)
        self._playing = set(self.game.agents)
        active = self._show(obs, self._playing)
        return self._observations(), self._batched(self._own(infos, active), active, active)

    def step(self, actions: Any) -> Any:
        if self._playing is None:
            raise BadValueError("call reset() before the first step of a game")
        no, size = np.zeros(self.num_envs, np.bool_), self.num_envs
        if not self._playing:
            if self._mode is AutoresetMode.NEXT_STEP:
                obs, infos = self.reset()
                return obs, np.zeros(size), no, no, infos
            return self._observations(), np.zeros(size), no, no, self._batched({}, no, no)
        leaves, before = self._trees[1].flatten(actions, "actions"), self._playing
        obs, *by_agent, infos = self.game.step(
            {
                agent: self._trees[1].unflatten([leaf[row] for leaf in leaves])
                for row, agent in enumerate(self._agents)
                if agent in before
            }
        )
        active = self._show(obs, before.union(self.game.agents))
        rewards, terminated, truncated = (
            np.array([each.get(agent, 0) for agent in self._agents], dtype) * active
            for each, dtype in zip(by_agent, (np.float64, np.bool_, np.bool_), strict=True)
        )
        ended, own = terminated | truncated, self._own(infos, active)
        self._playing = set(self.game.agents).difference(
            agent for agent, over in zip(self._agents, ended, strict=True) if over
        )
        first = active & [agent not in before for agent in self._agents]
        if self._mode is AutoresetMode.SAME_STEP and (ended.any() or not self._playing):
            for row in np.flatnonzero(ended).tolist():
                last = self._trees[0].unflatten([copy.copy(leaf[row]) for leaf in self._shown])
                own[row] = {"final_obs": last, "final_info": copy.deepcopy(own.get(row, {}))}
            if not self._playing:
                obs, infos = self.game.reset()
                self._playing = set(self.game.agents)
                started = self._show(obs, self._playing)
                for row, info in self._own(infos, started).items():
                    own[row] = (own.get(row, {}) if ended[row] else {}) | info
                active, first = active | started, first | (started & ~ended)
        batched = self._batched(own, active, first)
        return self._observations(), rewards, terminated, truncated, batched

    def render(self) -> Any:
        return (self.game.render(),)

    def state(self) -> Any:
        return self.game.state()

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        found = getattr(self.game if hasattr(self.game, name) else self.game.unwrapped, name)
        return [found(*args, **kwargs) if callable(found) else found] * self.num_envs

    def set_attr(self, name: str, values: list[Any]) -> None:
        setattr(getattr(self.game, "unwrapped", self.game), name, one_value(name, values))

    def close_extras(self, **kwargs: Any) -> None:
        if hasattr(self, "game") and hasattr(self.game, "close"):
            self.game.close()

    def _show(self, obs: dict[Any, Any], present: set[Any]) -> Any:
        """Store these agents' observations, and return which rows they have."""
        if unknown := present.difference(self._agents):
            raise BadValueError(f"agents {sorted(map(str, unknown))} are not in possible_agents")
        tree = self._trees[0]
        for row, agent in enumerate(self._agents):
            if agent in present and agent in obs:
                what = f"the observation of {agent}"
                values = tree.flatten(obs[agent], what)
                for shown, leaf, value in zip(self._shown, tree.leaves, values, strict=True):
                    shown[row] = value if leaf.dtype is None else checked(value, leaf, what)
        return np.array([agent in present for agent in self._agents])

    def _observations(self) -> Any:
        return self._trees[0].unflatten(self._shown)

    def _own(self, infos: dict[Any, Any], active: Any) -> dict[int, Any]:
        """Return each active row's info. What is under no agent's name is everyone's."""
        common = {key: value for key, value in infos.items() if key not in self._agents}
        return {
            row: {**common, **infos.get(agent, {})}
            for row, agent in enumerate(self._agents)
            if active[row]
        }

    def _batched(self, own: dict[int, Any], active: Any, first: Any) -> dict[str, Any]:
        batched = batching.merge(self.num_envs, sorted(own.items()))
        for key, rows in zip(_LABELS, (active, first), strict=True):
            if key in batched:
                raise BadValueError(f"infos[{key!r}] is taken: the game gives its own")
            batched[key], batched[f"_{key}"] = rows, np.ones(self.num_envs, np.bool_)
        return batched


def _check_kind(game: Any) -> None:
    if hasattr(game, "agent_iter"):
        raise TypeError(
            f"{game} is an AEC env, whose agents take turns. Use its parallel_env(), or convert "
            "it with pettingzoo.utils.conversions.aec_to_parallel (turn_based_aec_to_parallel "
            "for a turn-based game)."
        )
    if not getattr(game, "possible_agents", None):
        raise TypeError(f"a factory must return a PettingZoo ParallelEnv with agents, not {game!r}")


def _common_space(game: Any, agents: list[Any], kind: str) -> Any:
    first, *others = (getattr(game, f"{kind}_space")(agent) for agent in agents)
    for agent, space in zip(agents[1:], others, strict=True):
        if space != first:
            padding = "pad_observations_v0" if kind == "observation" else "pad_action_space_v0"
            raise ValueError(
                f"all agents need one {kind} space, but {agents[0]} has {first} and {agent} has "
                f"{space}. Wrap the game in supersuit.{padding}."
            )
    return first
