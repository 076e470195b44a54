"""Turn an EnvPool task and its options into an env factory."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Set
from typing import Any, NamedTuple

import gymnasium

from shmvec._base.arguments import Seed, seeds_for
from shmvec._base.checks import check_count
from shmvec._vector.make import find_spec, make_env
from shmvec.adapters._atari import game as atari

# EnvPool's options that have no counterpart here, with the one value that asks for nothing.
_FIXED_OPTIONS = {
    "thread_affinity_offset": -1,
    "max_num_players": 1,
    "gym_reset_return_info": True,
    "zero_discount_on_life_loss": False,
    "use_inter_area_resize": True,
}


class Task(NamedTuple):
    factory: Callable[[], Any]
    config: dict[str, Any]  # the options, with their defaults
    is_atari: bool

    def reset_arguments(self, seed: int | None) -> dict[str, Any]:
        """Return the arguments that start a whole new episode, and in Atari a new game."""
        return {"seed": seed, "options": atari.NEW_GAME} if self.is_atari else {"seed": seed}


def resolve(task: str | Callable[[], Any], options: dict[str, Any]) -> Task:
    """Options that are not ours go to `gymnasium.make`, whose env refuses those it lacks."""
    check_count("max_episode_steps", options.get("max_episode_steps"), minimum=1)
    if callable(task):
        refuse_unknown(options, {"max_episode_steps"}, "a factory")
        limit = options.get("max_episode_steps")
        return Task(functools.partial(_limited, task, limit), {"max_episode_steps": limit}, False)
    if isinstance(task, str) and (game := atari.game_of(task)):
        refuse_unknown(options, atari.OPTION_NAMES, task)
        chosen = atari.AtariOptions(**options)
        factory = functools.partial(atari.AtariGame, game, chosen)
        return Task(factory, dataclasses.asdict(chosen), True)
    spec = find_spec(task)
    config = {
        "max_episode_steps": spec.max_episode_steps,
        "reward_threshold": spec.reward_threshold,
    }
    return Task(functools.partial(make_env, spec, (), options), config | options, False)


def first_seeds(seed: Seed, num_envs: int) -> list[int | None]:
    """EnvPool takes negative seeds, as unsigned."""
    return [x % 2**32 if x and x < 0 else x for x in seeds_for(seed, range(num_envs))]


def drop_fixed(options: dict[str, Any]) -> None:
    for name, neutral in _FIXED_OPTIONS.items():
        if options.pop(name, neutral) != neutral:
            raise ValueError(f"shmvec supports only {name}={neutral}")


def refuse_unknown(options: dict[str, Any], known: Set[str], what: str) -> None:
    unknown = sorted(options.keys() - known)
    if unknown:
        raise TypeError(f"unknown option {', '.join(unknown)} for {what}; it takes {sorted(known)}")


def _limited(factory: Callable[[], Any], limit: int | None) -> object:
    return factory() if limit is None else gymnasium.wrappers.TimeLimit(factory(), limit)
