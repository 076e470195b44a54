"""What `--score` and `--by` name: a field of a result, or a key of its `info`."""

from __future__ import annotations

import math
import re
from collections.abc import Hashable, Iterator, Mapping

import numpy as np

from shmvec._features.episodes.result import EpisodeResult

_FIELDS = ("index", "repeat", "seed", "env_id", "length", "terminated", "truncated", "attempts")
_MOST_LISTED = 30


def value_of(result: EpisodeResult, key: str) -> object:
    if key in ("return", "episode_return"):
        return result.episode_return
    if key in _FIELDS:
        return getattr(result, key)
    values = dict(_flat(result.info))
    for name in (key.removeprefix("info."), key):
        if name in values:
            return values[name]
    names = ", ".join(list(values)[:_MOST_LISTED]) or "nothing"
    names += f" and {len(values) - _MOST_LISTED} more" * (len(values) > _MOST_LISTED)
    raise LookupError(
        f"sample {result.index}, repeat {result.repeat} has no {key!r}. Its info has {names}. "
        f"Its fields are return, {', '.join(_FIELDS)}."
    )


def as_group(value: object) -> Hashable:
    """Return it in a form that JSON holds."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        raise TypeError("a dict names no group: give one of its keys, as in --by task.name")
    if isinstance(value, list | tuple):
        return tuple(map(as_group, value))
    is_plain = isinstance(value, int | str | None) or (
        type(value) is float and math.isfinite(value)
    )
    return value if is_plain else repr(value)


def label_of(group: object) -> str:
    """Text goes in quotes unless it is plain words, so that no two groups look alike."""
    if isinstance(group, str) and group not in ("True", "False", "None"):
        return group if re.fullmatch(r"[^\W\d][\w./:-]*( [\w./:-]+)*", group) else repr(group)
    return repr(group)


def place_of(group: object) -> tuple[object, ...]:
    """For sorting: numbers, then text, then the rest."""
    if isinstance(group, tuple):
        return 2, [place_of(each) for each in group]
    return (3,) if group is None else (int(isinstance(group, str)), group)


def _flat(info: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in info.items():
        yield f"{prefix}{key}", value
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
