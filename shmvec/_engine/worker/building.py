"""Build a group's envs and describe them."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import gymnasium
from gymnasium.vector import VectorEnv

from shmvec._base.envs.layers import core_of, is_env, layers_of
from shmvec._base.errors import FactoryNotPortableError, ShmvecError
from shmvec._base.objects import pickling

Factory: TypeAlias = Callable[[], object]
_Made = TypeVar("_Made")

_REPORTERS = (
    ("gymnasium", "RecordEpisodeStatistics"),
    ("stable_baselines3", "Monitor"),
    ("shmvec", "AtariGame"),
)
_KEEP_REWARDS = (
    *(gymnasium.Wrapper, gymnasium.ObservationWrapper, gymnasium.ActionWrapper),
    *(gymnasium.wrappers.TimeLimit, gymnasium.wrappers.FrameStackObservation),
    *(gymnasium.wrappers.OrderEnforcing, gymnasium.wrappers.PassiveEnvChecker),
)
ONE_PER_PROCESS_HINT = (
    "Another env was already built in the same process, and some simulators allow only one per "
    "process. If this is one of them, pass num_workers=num_envs."
)


class Description(NamedTuple):
    """What the caller learns about an env without ever building one."""

    observation_space: Any
    action_space: Any
    metadata: Any
    render_mode: Any
    kind: str  # "vector", "game" or "single"
    layers: tuple[str, ...]  # the names of their classes
    reports_scores: bool  # whether one of them is known to give `info["episode"]`
    scores_as_paid: bool  # whether that is known to be the sum of the rewards that we get


def describe(env: object) -> Description:
    is_game = hasattr(type(env), "state") and callable(getattr(env, "action_space", None))
    fields = {name: getattr(env, name, None) for name in Description._fields[:-4]}
    if is_game:  # its spaces are methods
        fields |= {"observation_space": None, "action_space": None}
    kind = "vector" if isinstance(env, VectorEnv) else "game" if is_game else "single"
    names = tuple(type(x).__name__ for x in layers_of(env))
    reports = any(map(_reports_scores, layers_of(env, beneath_hooks=True)))
    return Description(
        **fields, kind=kind, layers=names, reports_scores=reports, scores_as_paid=_is_as_paid(env)
    )


def _is_as_paid(env: object) -> bool:
    steps = [kind.step for kind in _KEEP_REWARDS]
    others = (x for x in layers_of(env) if getattr(type(x), "step", None) not in steps)
    outermost = next(others, None)
    return isinstance(outermost, gymnasium.Wrapper) and _reports_scores(outermost)


def pickled_description(env: object) -> bytes:
    return pickling.dumps(describe(env), "its spaces or metadata", to_caller=True)


def _reports_scores(layer: object) -> bool:
    kinds = {(x.__module__.partition(".")[0], x.__name__) for x in type(layer).__mro__}
    is_reporter = not kinds.isdisjoint(_REPORTERS)
    return is_reporter and getattr(layer, "_stats_key", "episode") == "episode"


def load_factory(load: Callable[..., _Made], source: object) -> _Made:
    try:
        return load(source)
    except FactoryNotPortableError:
        raise
    except Exception as error:
        raise FactoryNotPortableError(f"a worker cannot unpickle the factory: {error!r}") from error


def build(make: Callable[[], _Made], cores: dict[int, object]) -> _Made:
    """Return a new env whose core is none of the group's `cores`, and add it to those."""
    env = make()
    if not is_env(env):
        raise TypeError(f"a factory must return an env, but one returned {env!r}")
    claim = [core_of(env)]  # of this call alone, as other threads may be building too
    if cores.setdefault(id(claim[0]), claim) is claim:
        return env
    try:
        env = copy.deepcopy(env)
    except Exception as error:
        raise ShmvecError(
            f"several factories return the same env object, and it cannot be copied ({error}). "
            "Make each factory build a new env."
        ) from error
    cores[id(core_of(env))] = [core_of(env)]
    return env
