"""Inside a worker: a parallel game as a single env, whose observations and actions are by agent."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from shmvec._base.arguments import Options
from shmvec._base.errors import BadValueError
from shmvec._base.trees import Tree, walk
from shmvec._vector.in_shard import then
from shmvec.adapters._pettingzoo.whole_game import WholeGame, reward_of

_ByAgent = Mapping[Hashable, Any]


class JointGame(WholeGame):
    def __init__(self, factory: Callable[[], object]) -> None:
        super().__init__(factory, takes_turns=False)
        self.observation_space, self.action_space = (
            spaces.Dict([(agent, space_of(agent)) for agent in self.game.possible_agents])
            for space_of in (self.game.observation_space, self.game.action_space)
        )
        self._blanks = {x: _blank(self.game.observation_space(x)) for x in self._agents}
        self._shown = self._blanks

    def reset(self, seed: int | None = None, options: Options = None) -> object:
        self._active = []
        return then(self.game.reset(seed=seed, options=options), self._as_start)

    def step(self, actions: _ByAgent) -> object:
        self._require_play()
        return then(self.game.step({x: actions[x] for x in self._active}), self._as_step)

    def _as_start(self, result: tuple[_ByAgent, _ByAgent]) -> tuple[object, object]:
        obs, infos = result
        self._active = sorted(self.game.agents, key=self._number)
        if not self._active:
            raise BadValueError("the game has no agents after its reset")
        ends, cuts = np.zeros((2, len(self._agents)), np.bool_)
        return self._show(obs, []), self._info(self._own(infos), np.zeros(len(ends)), ends, cuts)

    def _as_step(self, result: tuple[_ByAgent, ...]) -> tuple[object, ...]:
        obs, paid, terminated, truncated, infos = result
        rewards, ended = np.zeros(len(self._agents)), []
        ends, cuts = np.zeros((2, len(self._agents)), np.bool_)
        staying = {x for x in self.game.agents if not (terminated.get(x) or truncated.get(x))}
        for at, agent in enumerate(self._agents):
            rewards[at] = reward_of(agent, paid.get(agent, 0.0))
        for agent in self._active:
            if agent not in staying:  # to leave with neither flag is to be cut off
                at, end = self._numbers[agent], bool(terminated.get(agent))
                ends[at], cuts[at] = end, bool(truncated.get(agent)) or not end
                ended.append(agent)
        self._active = sorted(staying, key=self._number)
        info = self._info(self._own(infos), rewards, ends, cuts)
        return self._show(obs, ended), 0.0, *self._flags(ends, cuts), info

    def _show(self, obs: _ByAgent, ended: list[Hashable]) -> object:
        """One that has just ended shows its last observation, and from then on a blank."""
        shown = self._blanks | {x: obs[x] if x in obs else self._shown[x] for x in ended}
        for agent in self._active:
            if agent not in obs:
                raise BadValueError(f"{agent} is in `agents`, but the game gave it no observation")
            shown[agent] = obs[agent]
        self._shown = shown
        return shown

    def _own(self, infos: _ByAgent | None) -> dict[Hashable, object]:
        """Without the agents' empty ones, which would have each row's info pickled."""
        return {key: x for key, x in (infos or {}).items() if key not in self._numbers or x}


def _blank(space: spaces.Space[object]) -> object:
    """Return the value nearest to zero, or where a space has none, always the same sample."""
    values = []
    for _, leaf in walk(space):
        if isinstance(leaf, spaces.Box):
            values.append(np.zeros(leaf.shape, leaf.dtype).clip(leaf.low, leaf.high))
        elif isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
            values.append(leaf.start)
        elif isinstance(leaf, spaces.MultiBinary):
            values.append(np.zeros(leaf.shape, leaf.dtype))
        else:
            (own := copy.deepcopy(leaf)).seed(0)
            values.append(own.sample())
    return Tree(space).unflatten(values)
