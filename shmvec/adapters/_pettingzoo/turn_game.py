"""Inside a worker: an AEC game as a single env. A step is one move, and the dead steps after it.

Payment rule: from an agent's move to its next turn, its rewards add up to what `last()` then says.
Each comes in the step that earned it if `_cumulative_rewards` bears it out, and else at that turn.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, cast

import numpy as np
from gymnasium import spaces

from shmvec._base import agents as keys
from shmvec._base.arguments import Options
from shmvec._base.errors import BadValueError
from shmvec._base.leaves import copied
from shmvec._base.trees import Array, Tree, checked
from shmvec._vector.in_shard import then
from shmvec.adapters._pettingzoo.whole_game import (
    REWARDS,
    WholeGame,
    common_space,
    renamed,
    reward_of,
)

_Step = tuple[object, float, bool, bool, dict[str, Any]]


class _Ending(NamedTuple):
    obs: object
    info: Mapping[str, object]
    terminated: bool
    truncated: bool


class TurnGame(WholeGame):
    def __init__(self, factory: Callable[[], object]) -> None:
        super().__init__(factory, takes_turns=True)
        own = common_space(self.game, self._agents, "observation")
        self._is_dict = isinstance(own, spaces.Dict)
        parts = self._view(own.spaces if self._is_dict else own, spaces.Discrete(len(self._agents)))
        self.observation_space = spaces.Dict(list(parts.items()))
        self.action_space = common_space(self.game, self._agents, "action")
        self._tree = Tree(self.observation_space)
        self._playing: list[Hashable] = []
        self._paid = [0.0] * len(self._agents)  # to each since its latest move
        self._at_reset: Array | None = None  # until a step can pay it
        self._adds_up: bool | None = None  # whether `last()` has ever shown a reward, if one came

    def reset(self, seed: int | None = None, options: Options = None) -> object:
        self._active, self._playing, self._at_reset = [], [], None
        self._paid = [0.0] * len(self._agents)
        settle = functools.partial(self._settle, np.zeros(len(self._agents)), {})
        return then(then(self.game.reset(seed=seed, options=options), settle), self._as_start)

    def step(self, action: object) -> object:
        self._require_play()
        return then(self.game.step(action), self._after_move)

    def _as_start(self, step: _Step) -> tuple[object, object]:
        obs, *_, info = step
        if not self._active:
            raise BadValueError(
                "the game is over at its reset, so there is no move to ask for. Let reset() deal "
                "again in that case."
            )
        if info[REWARDS].any():
            self._at_reset, info[REWARDS] = info[REWARDS], np.zeros(len(self._agents))
        return obs, info

    def _after_move(self, _: object) -> object:
        self._paid[self._numbers[self._active[0]]] = 0.0
        return self._settle(np.zeros(len(self._agents)), {}, None)

    def _settle(self, rewards: Array, ended: dict[int, _Ending], _: object) -> object:
        """Go on as `agent_iter` does, until an agent has a move to make or none is left.

        It reads each attribute once, as that is slow through PettingZoo's wrappers.
        """
        game, self._active = self.game, []
        while True:
            self._collect(rewards, ended)
            if not (staying := game.agents):
                return self._as_step(None, None, rewards, ended, staying)
            agent = game.agent_selection
            obs, reward, terminated, truncated, info = game.last()
            if (at := self._number(agent)) in ended and (terminated or truncated):
                raise BadValueError(
                    f"{agent} has ended, but is still in `agents` after its step(None). Let step() "
                    "call _was_dead_step for it."
                )
            self._pay(rewards, at, reward_of(agent, reward) - self._paid[at])
            if not (terminated or truncated):
                self._active = [agent]
                return self._as_step(self._view(obs, at), info, rewards, ended, staying)
            ended[at] = self._ending(at, obs, info, terminated, truncated)
            if (result := game.step(None)) is not None and inspect.isawaitable(result):
                return then(result, functools.partial(self._settle, rewards, ended))

    def _collect(self, rewards: Array, ended: dict[int, _Ending]) -> None:
        """Pay what the game's latest step has."""
        for agent, given in self.game.rewards.items():
            if (reward := reward_of(agent, given)) and (at := self._number(agent)) not in ended:
                total = self._total_of(agent)
                if total is None or math.isclose(self._paid[at] + reward, total, rel_tol=1e-5):
                    self._pay(rewards, at, reward)
                elif self._adds_up is None:
                    self._adds_up = False

    def _total_of(self, agent: Hashable) -> float | None:
        """Return the reward that `last()` would give it now, if the game shows that."""
        total = getattr(self.game, "_cumulative_rewards", {}).get(agent)
        return None if total is None else reward_of(agent, total)

    def _pay(self, rewards: Array, at: int, amount: float) -> None:
        if amount:
            rewards[at] += amount
            self._paid[at] += amount
            self._adds_up = True

    def _as_step(
        self,
        obs: object,
        own: Mapping[str, object] | None,
        rewards: Array,
        ended: dict[int, _Ending],
        staying: list[Hashable],
    ) -> _Step:
        if staying != self._playing:
            for agent in self._playing:
                if agent not in staying and (at := self._number(agent)) not in ended:
                    obs = copied(obs)  # the game may show that one's view in the same arrays
                    ended[at] = self._vanished(agent, rewards)
            self._playing = list(staying)
        ends, cuts = np.zeros(len(rewards), np.bool_), np.zeros(len(rewards), np.bool_)
        for at, ending in ended.items():
            ends[at], cuts[at], self._paid[at] = ending.terminated, ending.truncated, 0.0
        if ended and not self._active:
            self._require_rewards()
            obs, own, _, _ = next(iter(ended.values()))
        info = self._info(own, rewards, ends, cuts)
        if ended:
            endings = [ended.get(at) for at in range(len(self._agents))]
            info[keys.FINAL_OBS] = tuple(each and each.obs for each in endings)
            info[keys.FINAL_INFO] = tuple(each and each.info for each in endings)
        if self._at_reset is not None:
            rewards += self._at_reset
            info[keys.AT_RESET], self._at_reset = self._at_reset, None
        return obs, 0.0, *self._flags(ends, cuts), info

    def _vanished(self, agent: Hashable, rewards: Array) -> _Ending:
        """It has left with no dead step. With neither flag, that is to be cut off."""
        game, at = self.game, self._numbers[agent]
        if (total := self._total_of(agent)) is not None:
            self._pay(rewards, at, total - self._paid[at])
        try:
            obs = game.observe(agent)
        except (LookupError, ValueError) as error:
            raise BadValueError(
                f"{agent} has left `agents` with no last observation. Keep it there until its "
                "step(None), and let step() call _was_dead_step for it."
            ) from error
        end, cut = game.terminations.get(agent), game.truncations.get(agent)
        return self._ending(at, obs, game.infos.get(agent), end, cut or not end)

    def _ending(
        self, at: int, obs: object, info: Mapping[str, object] | None, end: object, cut: object
    ) -> _Ending:
        """With copies, as the next dead step may reuse what the game gave."""
        what = f"the last observation of {self._agents[at]}"
        pairs = zip(self._tree.flatten(self._view(obs, at), what), self._tree.leaves, strict=True)
        values = [x if leaf.dtype is None else checked(x, leaf, what)[()] for x, leaf in pairs]
        view = self._tree.unflatten([copied(each) for each in values])
        return _Ending(view, copied(dict(info or {})), bool(end), bool(cut))

    def _view(self, obs: object, mover: object) -> dict[Any, Any]:
        if not self._is_dict:
            return {"observation": obs, keys.MOVER: mover}
        own = cast(Mapping[str, object], obs)
        return {**(renamed(own, [keys.MOVER]) if keys.MOVER in own else own), keys.MOVER: mover}

    def _require_rewards(self) -> None:
        if self._adds_up is False:
            raise BadValueError(
                "the game has put rewards into `rewards`, but last() has given none. Let step() "
                "call _accumulate_rewards."
            )
