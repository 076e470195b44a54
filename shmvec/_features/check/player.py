"""Inside a worker: play an env, a game or a vector env, and show it to the pool as one env.

The pool's step is one move: a reset if one is due, and else a step with a random action. Its info
holds the `Row`. The player's attributes are saved with the env, so a restore brings back the same
actions.
"""

from __future__ import annotations

import copy
import faulthandler
import inspect
from collections.abc import Callable
from typing import Any, Final, TypeAlias, cast

from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

from shmvec._base.envs import generators
from shmvec._base.envs.layers import layers_of
from shmvec._base.envs.self_contained import Doubt
from shmvec._base.trees import Array
from shmvec._features.check import actions, doubts
from shmvec._features.check.rows import Row, fields_of

Factory: TypeAlias = Callable[[], object]
Info: TypeAlias = dict[str, list[Row]]

ROW: Final = "row"
_OF_A_RESET = ("observation", "info")
_OF_A_STEP = ("observation", "reward", "terminated", "truncated", "info")
_TRIES = 20  # of actions that raise, before the episode is given up
_STDERR = 2
_ENDED = False  # in the place of a mask: the agent's one action is None


class Player:
    observation_space = action_space = spaces.Discrete(1)

    def __init__(self, env_fn: Factory, seed: int, timeout: float, is_first: bool) -> None:
        """As in any pool, torch's generator is seeded for the env that `is_first` in a worker."""
        generators.start_anew(seed, with_torch=is_first)
        self._timeout = timeout
        before = doubts.globals_of(env_fn)
        self.watch(True)
        try:
            self.env: Any = env_fn()
        finally:
            self.watch(False)
        _require_playable(self.env)
        self._set_globals = doubts.set_by_building(self.env, env_fn, before)
        self._is_game = callable(getattr(self.env, "action_space", None))
        self._takes_turns = hasattr(self.env, "agent_iter")
        self._seed = seed
        self._spaces: dict[object, spaces.Space[object]] = {}  # by agent, or None for no game
        self._masks: dict[object, object] = {}  # of those who move next; none if a reset is due
        self._errors = 0
        self._is_timed = False
        self._action: object = None

    def reset(self, seed: int | None = None, options: None = None) -> tuple[int, Info]:
        try:
            started = self.env.reset(seed=seed)
            if self._takes_turns:
                row = self._turn(is_reset=True)
            else:
                obs, info = started
                row = self._row(_OF_A_RESET, (obs, info), False)
        except Exception as error:
            row = Row(True, {}, error=repr(error))
        return 0, {ROW: [row]}

    def step(self, _: object) -> tuple[int, float, bool, bool, Info]:
        info = self._step() if self._masks else self.reset()[1]
        return 0, 0.0, False, False, {} if self._is_timed else info

    def close(self) -> None:
        self.watch(True)
        if hasattr(self.env, "close"):
            self.env.close()

    def watch(self, is_on: bool) -> None:
        """While on, a hang ends the process. It is for work that `step_timeout` does not bound."""
        if is_on:
            faulthandler.dump_traceback_later(self._timeout, file=_STDERR, exit=True)
        else:
            faulthandler.cancel_dump_traceback_later()

    def begin_timing(self) -> None:
        """Record nothing from now on, and keep an action while it serves, as that takes time."""
        self._is_timed = True

    def what_is_known(self) -> tuple[list[Doubt], list[str], list[str]]:
        return doubts.doubts_about(self.env), doubts.claims_of(self.env), self._set_globals

    def _step(self) -> Info:
        try:
            if self._takes_turns:
                ((agent, mask),) = self._masks.items()
                self.env.step(None if mask is _ENDED else actions.sample(self._space(agent), mask))
                return {ROW: [self._turn(is_reset=False)]}
            if self._action is None:
                chosen = {x: actions.sample(self._space(x), own) for x, own in self._masks.items()}
                self._action = chosen if self._is_game else chosen[None]
            obs, reward, terminated, truncated, info = self.env.step(self._action)
            result = obs, reward, terminated, truncated, info
            row = self._row(_OF_A_STEP, result, self._is_over(terminated, truncated))
        except Exception as error:  # an illegal move is no verdict
            self._action, self._errors = None, self._errors + 1
            if self._errors >= _TRIES:
                self._masks = {}
            row = Row(False, {}, error=repr(error))
        return {ROW: [row]}

    def _turn(self, is_reset: bool) -> Row:
        """One round of `agent_iter`, so a dead step is a step too."""
        self._masks, self._errors, parts = {}, 0, {}
        if self.env.agents:
            agent = self.env.agent_selection
            parts = dict(zip(_OF_A_STEP, self.env.last(), strict=True))
            mask = actions.mask_in(parts["observation"], parts["info"])
            self._masks = {agent: _ENDED if parts["terminated"] or parts["truncated"] else mask}
            parts |= {"agent": agent, "rewards": self.env.rewards}
        shown = () if self._is_timed else parts.items()
        return Row(is_reset, dict(x for part in shown for x in fields_of(*part)), not self._masks)

    def _row(self, names: tuple[str, ...], result: tuple[Any, ...], is_over: bool) -> Row:
        """Take note of who moves next, and how they may."""
        obs, info, self._errors = result[0], result[-1], 0
        if is_over:
            self._masks = {}
        elif self._is_game:
            self._masks = {x: actions.mask_in(obs.get(x), info.get(x)) for x in self.env.agents}
        else:
            self._masks = {None: actions.mask_in(obs, info)}
        if self._is_game or not self._is_timed or self._masks.get(None) is not None:
            self._action = None
        parts = () if self._is_timed else zip(names, result, strict=True)
        fields = {name: text for part in parts for name, text in fields_of(*part)}
        return Row(names is _OF_A_RESET, fields, is_over)

    def _is_over(self, *flags: bool | Array) -> bool:
        if self._is_game:
            return not self.env.agents
        if isinstance(self.env, VectorEnv):
            mode = AutoresetMode(self.env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
            return mode is AutoresetMode.DISABLED and any(cast(Array, x).any() for x in flags)
        return any(flags)

    def _space(self, agent: object) -> spaces.Space[object]:
        """Return a copy, as the env may draw from its own."""
        if agent not in self._spaces:
            space = self.env.action_space(agent) if self._is_game else self.env.action_space
            self._spaces[agent] = copy.deepcopy(space)
            self._spaces[agent].seed(self._seed + len(self._spaces))
        return self._spaces[agent]


def _require_playable(env: object) -> None:
    if not all(hasattr(env, name) for name in ("reset", "step", "action_space")):
        raise TypeError(f"env_fn must return an env, a game or a vector env, not {env!r}")
    for layer in layers_of(env, beneath_hooks=True):
        if inspect.iscoroutinefunction(layer.step) or inspect.iscoroutinefunction(layer.reset):
            raise TypeError(
                f"{type(layer).__name__} has `async def` methods, which check cannot run"
            )
