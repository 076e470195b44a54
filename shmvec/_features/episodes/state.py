"""The saved state of a `FiniteEpisodes`: write it, and read it back with every field checked."""

from __future__ import annotations

import copy
import numbers
from collections.abc import Iterable, Mapping
from typing import Any, Final, NamedTuple

import numpy as np

from shmvec._base.errors import BadValueError
from shmvec._features.episodes.result import EpisodeResult, Key

STATE_VERSION: Final = 2
_DEFAULTS = {"repeats": 1, "max_steps": None, "repeat": 0, "error": None, "steps": None}
_DEFAULTS |= {"attempts": 1, "failed_step": None, "seed": None, "env_id": None}
_TYPES: dict[str, Any] = {
    "index": numbers.Integral,
    "episode_return": numbers.Real | np.ndarray,
    "length": numbers.Integral,
    "terminated": bool | np.bool_,
    "truncated": bool | np.bool_,
    "info": dict,
    "repeat": numbers.Integral,
    "error": str | None,
    "attempts": numbers.Integral,
    "env_id": numbers.Integral | None,
}


class Identity(NamedTuple):
    """What two passes must share for one to resume the other."""

    rank: int
    world_size: int
    size: int | None
    repeats: int
    max_steps: int | None


def dump(
    seed: int | None, identity: Identity, results: Iterable[EpisodeResult], tries: Mapping[Key, int]
) -> dict[str, Any]:
    saved = [copy.deepcopy(_without_defaults(vars(result))) for result in results]
    fields = _without_defaults(identity._asdict())
    fields |= {"tries": [[*key, count] for key, count in tries.items()]} if tries else {}
    for each in saved:
        each["episode_return"] = np.asarray(each["episode_return"]).tolist()  # for JSON
    return {"version": STATE_VERSION, "seed": seed, **fields, "results": saved}


def load(
    state: Mapping[str, Any], identity: Identity
) -> tuple[Any, dict[Key, EpisodeResult], dict[Key, int]]:
    """Return the seed, the results, and the unfinished episodes' tries."""
    try:
        if state["version"] not in (1, STATE_VERSION):
            raise BadValueError(f"state version {state['version']} needs a newer shmvec")
        listed = [_result(copy.deepcopy(each)) for each in state["results"]]
        tries = {(int(x), int(y)): int(count) for x, y, count in state.get("tries", ())}
        seed = state["seed"]
        saved = {name: {**_DEFAULTS, **state}[name] for name in identity._fields}
    except BadValueError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise BadValueError(f"this is not a state of FiniteEpisodes: {error!r}") from error
    for name, value in identity._asdict().items():
        if value != saved[name] and not (name == "size" and None in (value, saved[name])):
            raise BadValueError(f"the state has {name}={saved[name]}, but here it is {value}")
    if seed is not None and not isinstance(seed, numbers.Integral):
        raise BadValueError(f"the state's seed is {seed!r}, which is no integer")
    results: dict[Key, EpisodeResult] = {}
    for result in listed:
        check_result(result, identity, "the state")
        if results.setdefault((result.index, result.repeat), result) is not result:
            raise BadValueError(f"the state has two results for sample {result.index}")
    return seed, results, tries


def _result(fields: dict[str, Any]) -> EpisodeResult:
    if isinstance(total := fields["episode_return"], list):
        fields["episode_return"] = np.array(total, np.float64)
    return EpisodeResult(**fields)


def check_result(result: EpisodeResult, identity: Identity, source: str) -> None:
    """Refuse a result that this pass could not have given."""
    wrong = [
        name
        for name, kind in _TYPES.items()
        if not isinstance(value := getattr(result, name), kind)
        or (kind is numbers.Integral and (value < 0 or isinstance(value, bool)))
    ]
    if not wrong:
        beyond = identity.size is not None and result.index >= identity.size
        wrong += ["index"] * (beyond or result.index % identity.world_size != identity.rank)
        wrong += ["repeat"] * (result.repeat >= identity.repeats)
    if wrong:
        found = ", ".join(f"{name}={getattr(result, name)!r}" for name in wrong)
        raise BadValueError(f"{source} has a result that cannot be of this pass: {found}")


def _without_defaults(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in fields.items()
        if name not in _DEFAULTS or value != _DEFAULTS[name]
    }
