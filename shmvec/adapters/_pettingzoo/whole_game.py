"""Inside a worker: what it takes to show any of PettingZoo's games to the pool as a single env."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Hashable, Mapping
from typing import Any, Final, TypeVar, cast

import numpy as np

from shmvec._base import agents as keys
from shmvec._base.envs.layers import core_of, layers_of
from shmvec._base.errors import BadValueError
from shmvec._base.trees import Array, as_number
from shmvec._vector import in_shard

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")
# The ring has one number for a reward, and several would be pickled. An info's arrays fit it.
REWARDS: Final = "agent_rewards"
_LABELS = (REWARDS, *keys.FLAGS, keys.FINAL_OBS, keys.FINAL_INFO, keys.AT_RESET)
_OUR_INFOS = frozenset(prefix + label for label in _LABELS for prefix in ("", "_"))


class WholeGame:
    def __init__(self, factory: Callable[[], object], takes_turns: bool) -> None:
        check_kind(game := factory(), takes_turns)
        self.game = cast(Any, game)
        self._agents: list[Hashable] = list(self.game.possible_agents)
        self._numbers = {agent: at for at, agent in enumerate(self._agents)}
        self.metadata = {**getattr(self.game, "metadata", {}), "possible_agents": self._agents}
        self.render_mode = getattr(self.game, "render_mode", None)
        self._active: list[Hashable] = []  # whose action the next step takes

    @property
    def unwrapped(self) -> object:
        return core_of(self.game)

    def get_wrapper_attr(self, name: str) -> object:
        return in_shard.attribute(self.game, name)

    def set_wrapper_attr(self, name: str, value: object) -> None:
        """On each layer that has it, as PettingZoo's conversions keep copies."""
        core = self.unwrapped
        above = itertools.takewhile(lambda x: x is not core, layers_of(self.game, True))
        holders = [layer for layer in above if name in getattr(layer, "__dict__", ())]
        for layer in holders + [core] * (hasattr(core, name) or not holders):
            setattr(layer, name, value)

    def close(self) -> object:
        return self.game.close() if hasattr(self.game, "close") else None

    def active(self) -> Array:
        active = np.zeros(len(self._agents), np.bool_)
        for agent in self._active:
            active[self._numbers[agent]] = True
        return active

    def _number(self, agent: Hashable) -> int:
        if agent not in self._numbers:
            raise BadValueError(f"the agent {agent!r} is not in possible_agents")
        return self._numbers[agent]

    def _require_play(self) -> None:
        if not self._active:
            raise BadValueError("no agent is in play: call reset() before the next step")

    def _info(
        self, own: Mapping[Any, object] | None, rewards: Array, ends: Array, cuts: Array
    ) -> dict[str, Any]:
        ours = {
            REWARDS: rewards,
            keys.ACTIVE: self.active(),
            keys.TERMINATED: ends,
            keys.TRUNCATED: cuts,
        }
        return renamed(own, _OUR_INFOS) | ours if own else ours

    def _flags(self, ends: Array, cuts: Array) -> tuple[bool, bool]:
        """A game has terminated only if none of its last agents has a future to bootstrap from."""
        if self._active:
            return False, False
        return not (cuts & ~ends).any(), bool(cuts.any())


def renamed(items: Mapping[_Key, _Value], ours: Container[object]) -> dict[_Key | str, _Value]:
    """Return a copy in which a key of the game's that is also one of ours has the prefix `env_`."""
    new: dict[_Key | str, _Value] = {}
    for key, value in items.items():
        name: _Key | str = key
        while name in ours or (name is not key and name in items):
            name = f"env_{name}"
        new[name] = value
    return new


def reward_of(agent: Hashable, reward: object) -> float:
    if isinstance(reward, (float, int)):
        return float(reward)
    return as_number(reward, f"the reward of {agent}")


def check_kind(game: object, takes_turns: bool) -> None:
    names = {cls.__name__ for layer in layers_of(game, True) for cls in type(layer).__mro__}
    if "turn_based_aec_to_parallel_wrapper" in names:
        raise TypeError(
            "turn_based_aec_to_parallel asks every agent for an action and uses only the mover's, "
            "so the others' steps would be no moves. Give the AEC env itself to TurnVectorEnv."
        )
    if not getattr(game, "possible_agents", None):
        kind = "AECEnv" if takes_turns else "ParallelEnv"
        raise TypeError(f"a factory must return a PettingZoo {kind} with agents, not {game!r}")
    if takes_turns and not hasattr(game, "agent_iter"):
        raise TypeError(
            f"{game} is a parallel game, whose agents move at once. Use JointVectorEnv or "
            "ParallelVectorEnv."
        )
    if not takes_turns and hasattr(game, "agent_iter"):
        raise TypeError(
            f"{game} is an AEC env, whose agents take turns. Use TurnVectorEnv, or the game's "
            "parallel_env() if it has one."
        )


def common_space(game: object, agents: list[Hashable], kind: str) -> Any:  # noqa: ANN401
    first, *others = (getattr(game, f"{kind}_space")(agent) for agent in agents)
    for agent, space in zip(agents[1:], others, strict=True):
        if space != first:
            padding = "pad_observations_v0" if kind == "observation" else "pad_action_space_v0"
            raise ValueError(
                f"all agents need one {kind} space, but {agents[0]} has {first} and {agent} has "
                f"{space}. Wrap the game in supersuit.{padding}, or if its agents move at once, "
                "use JointVectorEnv."
            )
    return first
