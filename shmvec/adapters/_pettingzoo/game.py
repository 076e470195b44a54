"""Inside a worker: show one of PettingZoo's parallel games to the pool as a shard.

It has a row for each agent, in the form that in_shard.py describes, and a last column `active`.
"""

from __future__ import annotations

import copy
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import create_empty_array

from shmvec._base import infos as batching
from shmvec._base.arguments import Options
from shmvec._base.envs.layers import core_of
from shmvec._base.errors import BadValueError
from shmvec._base.source import Keywords
from shmvec._base.trees import Column, Tree, as_number, checked, walk
from shmvec._vector import in_shard
from shmvec._vector.in_shard import then
from shmvec.adapters._pettingzoo.whole_game import check_kind, common_space

_log = logging.getLogger("shmvec")
_LABELS = ("active", "first", "restarted", "final_obs", "final_info", "final_state")
_OUR_KEYS = frozenset(prefix + label for label in _LABELS for prefix in ("", "_"))


class Game:
    COLUMNS = (*in_shard.Shard.COLUMNS, np.bool_)

    def __init__(self, factory: Callable[[], Any], mode: AutoresetMode) -> None:
        self.game = game = factory()
        check_kind(game, takes_turns=False)
        self._agents = agents = list(game.possible_agents)
        self._rows = {agent: row for row, agent in enumerate(agents)}
        self.observation_space = common_space(game, agents, "observation")
        self.action_space = common_space(game, agents, "action")
        self.render_mode = getattr(game, "render_mode", None)
        ours = {"autoreset_mode": mode, "possible_agents": agents}
        self.metadata = in_shard.ShardFacts(len(agents), {**getattr(game, "metadata", {}), **ours})
        self._mode = mode
        self._observations, self._actions = Tree(self.observation_space), Tree(self.action_space)
        blanks = [create_empty_array(leaf, len(agents)) for _, leaf in walk(self.observation_space)]
        # Each agent's latest observation, leaf by leaf.
        self._shown: list[Any] = [
            each if isinstance(each, np.ndarray) else [None] * len(agents) for each in blanks
        ]
        self._columns: list[Any] = [np.zeros(len(agents), kind) for kind in self.COLUMNS]
        self._playing: list[Any] | None = None  # the agents whose actions count

    def reset(
        self, seed: int | None = None, options: Options = None, mask: object = None
    ) -> object:
        """A `mask` can only be of the whole game."""
        self._clear()
        started = self.game.reset(seed=seed, options=options)
        return then(started, lambda result: self._packed(self._start(*result)))

    def step(self, action: Sequence[Column]) -> object:
        if self._playing is None:
            raise BadValueError("call reset() before the first step of a game")
        self._clear()
        infos: object = {}
        if self._playing:
            rows, nest = self._rows, self._actions.unflatten
            actions = {x: nest([leaf[rows[x]] for leaf in action]) for x in self._playing}
            infos = then(self.game.step(dict(actions)), functools.partial(self._play, actions))
        elif self._mode is AutoresetMode.NEXT_STEP:
            infos = then(self.game.reset(), lambda result: self._start(*result))
        return then(infos, self._as_step)

    def _as_step(self, infos: dict[int, Any]) -> tuple[object, ...]:
        packed, boxed = self._packed(infos)
        return packed, 0.0, False, False, boxed

    def close(self) -> object:
        return self.game.close() if hasattr(self.game, "close") else None

    def set_place(self, width: int, first_row: int) -> None:
        """All games have the same agents, so none is padded."""

    def ask(self, name: str) -> object:
        answer = getattr(self.game, name)()
        return then(answer, lambda frame: (frame,)) if name == "render" else answer

    def call_for_rows(self, name: str, args: Sequence[object], kwargs: Keywords) -> object:
        answer = in_shard.one_answer(self.game, name, args, kwargs)
        return then(answer, lambda each: [each] * len(self._agents))

    def get_for_rows(self, name: str) -> list[Any]:
        return [in_shard.attribute(self.game, name)] * len(self._agents)

    def has(self, name: str) -> bool:
        return hasattr(self.game, name) or hasattr(core_of(self.game), name)

    def set_for_rows(self, name: str, values: list[Any]) -> None:
        setattr(core_of(self.game), name, in_shard.one_value(name, values))

    def _clear(self) -> None:
        for column in self._columns:
            column.fill(0)

    def _start(self, obs: dict[Any, Any], infos: dict[Any, Any]) -> dict[int, Any]:
        """Enter the result of the game's reset, and return the infos by row."""
        _, terminated, truncated, first, _, active = self._columns
        self._playing = self._in_order(self.game.agents)
        for agent in self._playing:
            row = self._rows[agent]
            active[row], first[row] = True, not (terminated[row] or truncated[row])
        self._show(obs, self._playing)
        return self._by_row(infos, self._playing)

    def _play(self, actions: dict[Any, Any], result: tuple[Any, ...]) -> object:
        """Enter the result of the game's step, and return the infos by row."""
        (obs, paid, ends, cuts, infos), rows, before = result, self._rows, list(actions)
        rewards, terminated, truncated, first, _, active = self._columns
        staying = self.game.agents
        present = before if staying == before else self._in_order([*before, *staying])
        staying, self._playing, ended = set(staying), [], []
        for agent in present:
            row, reward = rows[agent], paid.get(agent, 0.0)
            if not isinstance(reward, float | int):
                reward = as_number(reward, f"the reward of {agent}")
            rewards[row], active[row], first[row] = reward, True, agent not in actions
            end, cut = bool(ends.get(agent)), bool(cuts.get(agent))
            if end or cut or agent not in staying:  # to leave with neither flag is to be cut off
                terminated[row], truncated[row] = end, cut or not end
                ended.append(row)
            else:
                self._playing.append(agent)
        self._show(obs, present)
        own = self._by_row(infos, present)
        if self._mode is not AutoresetMode.SAME_STEP or not ended:
            return own
        return then(self._state(), functools.partial(self._end, own, set(ended)))

    def _end(self, own: dict[int, Any], ended: set[int], state: object) -> object:
        def with_start(result: tuple[Any, ...]) -> dict[int, Any]:
            for row, info in self._start(*result).items():
                own[row] = (own[row] if row in ended else {}) | info
            return own

        finals = {} if state is None else {"final_state": copy.deepcopy(state)}
        for row in ended:
            last = self._observations.unflatten([copy.copy(leaf[row]) for leaf in self._shown])
            own[row] = {"final_obs": last, "final_info": copy.deepcopy(own.get(row, {})), **finals}
        return own if self._playing else then(self.game.reset(), with_start)

    def _state(self) -> object:
        try:
            return self.game.state() if callable(getattr(self.game, "state", None)) else None
        except Exception:  # NotImplementedError is PettingZoo's way to have none, but wrappers vary
            _log.debug("A game gave no final state.", exc_info=True)
            return None

    def _in_order(self, agents: list[Any]) -> list[Any]:
        if unknown := set(agents).difference(self._rows):
            raise BadValueError(f"agents {sorted(map(str, unknown))} are not in possible_agents")
        return sorted(set(agents), key=self._rows.__getitem__)

    def _show(self, obs: dict[Any, Any], present: list[Any]) -> None:
        tree = self._observations
        for agent in filter(obs.__contains__, present):
            row, what = self._rows[agent], f"the observation of {agent}"
            for at, value in enumerate(tree.flatten(obs[agent], what)):
                leaf = tree.leaves[at]
                self._shown[at][row] = value if leaf.dtype is None else checked(value, leaf, what)

    def _by_row(self, infos: dict[Any, Any], present: list[Any]) -> dict[int, Any]:
        """What is under no agent's name is everyone's."""
        common = {key: value for key, value in infos.items() if key not in self._rows}
        own = {self._rows[agent]: {**common, **infos.get(agent, {})} for agent in present}
        for info in own.values():
            for key in _OUR_KEYS.intersection(info):
                info[f"env_{key}"] = info.pop(key)
        return own

    def _packed(self, infos: dict[int, Any]) -> tuple[Any, Any]:
        batched = {}
        self._columns[-2][[self._rows[agent] for agent in self._playing or ()]] = True
        if any(infos.values()):
            batched = batching.merge(len(self._agents), sorted(infos.items()))
        return (*self._shown, *self._columns), in_shard.boxed(batched)
