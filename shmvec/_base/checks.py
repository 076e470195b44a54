"""Refuse counts, times and ids that make no sense, before anything is started or sent."""

from __future__ import annotations

import itertools
import numbers
from collections import Counter
from collections.abc import Iterable
from time import monotonic
from typing import Final, TypeVar

from shmvec._base.errors import is_number, name_envs

MAX_ENVS: Final = 1_000_000
_Item = TypeVar("_Item")


def check_count(name: str, value: object, *, minimum: int) -> None:
    """Refuse anything but None or an integer of at least `minimum`."""
    is_enough = isinstance(value, numbers.Integral) and int(value) >= minimum
    if value is not None and (isinstance(value, bool) or not is_enough):
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}")


def check_timeout(timeout: float | None) -> float | None:
    if timeout is not None and not (is_number(timeout) and timeout >= 0):
        raise ValueError(f"timeout must be None or a number of seconds, not {timeout!r}")
    return timeout


def deadline_of(timeout: float | None) -> float | None:
    return None if timeout is None else monotonic() + timeout


def check_num_envs(num_envs: int, name: str = "num_envs") -> None:
    check_count(name, "None" if num_envs is None else num_envs, minimum=1)
    if num_envs > MAX_ENVS:
        raise ValueError(f"{name} is {num_envs:,}, but a pool holds at most {MAX_ENVS:,} envs")


def listed(factories: Iterable[_Item]) -> list[_Item]:
    """Return the factories as a list, and refuse too many without reading them all."""
    found = list(itertools.islice(factories, MAX_ENVS + 1))
    if len(found) > MAX_ENVS:
        raise ValueError(f"env_fns is too long: a pool holds at most {MAX_ENVS:,} envs")
    return found


def check_env_ids(env_ids: list[int], num_envs: int) -> None:
    """Refuse unknown and repeated ids."""
    if env_ids and (min(env_ids) < 0 or max(env_ids) >= num_envs):
        unknown = [each for each in env_ids if not 0 <= each < num_envs]
        raise ValueError(f"unknown {name_envs(unknown)}: ids run from 0 to {num_envs - 1}")
    if len(set(env_ids)) != len(env_ids):
        repeated = [each for each, count in Counter(env_ids).items() if count > 1]
        raise ValueError(f"repeated id: {name_envs(repeated)} can take one request at a time")
