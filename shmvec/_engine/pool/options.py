"""The choices that every front end offers, checked once."""

from __future__ import annotations

import dataclasses
import itertools
import numbers
import sys
from collections import Counter
from collections.abc import Iterable
from time import monotonic
from typing import Any, Literal, TypeAlias

import numpy as np

from shmvec._base.errors import ShmvecError, is_number, name_envs
from shmvec._engine.transport.ray_options import RayBackend
from shmvec._engine.wire.messages import MAX_ENVS

Threaded: TypeAlias = bool | Literal["loop"]
_CONTEXTS = (None, "fork", "forkserver", "spawn")


@dataclasses.dataclass(frozen=True)
class PoolOptions:
    num_workers: int | None = None
    backend: str | RayBackend = "shm"
    on_error: str = "raise"
    step_timeout: float | None = None
    context: str | None = None
    max_concurrency: int | None = None
    threaded: Threaded = False
    self_contained: bool | None = None

    def __post_init__(self) -> None:
        if sys.platform == "win32":
            raise ShmvecError("shmvec needs POSIX semaphores, which Windows lacks. Run it in WSL.")
        check_count("num_workers", self.num_workers, minimum=0)
        check_count("max_concurrency", self.max_concurrency, minimum=1)
        if not isinstance(self.backend, RayBackend) and self.backend not in ("shm", "ray"):
            raise ValueError(f"backend must be 'shm', 'ray' or a RayBackend, not {self.backend!r}")
        if self.on_error not in ("raise", "restart"):
            raise ValueError(f"on_error must be 'raise' or 'restart', not {self.on_error!r}")
        if self.context not in _CONTEXTS:
            raise ValueError(f"context must be one of {_CONTEXTS}, not {self.context!r}")
        if self.threaded not in (True, False, "loop"):
            raise ValueError(f"threaded must be True, False or 'loop', not {self.threaded!r}")
        if not (self.self_contained is None or isinstance(self.self_contained, bool | np.bool_)):
            raise ValueError(
                f"self_contained must be True, False or None, not {self.self_contained!r}"
            )
        if self.self_contained is not None:
            object.__setattr__(self, "self_contained", bool(self.self_contained))
        timeout = self.step_timeout
        if timeout is not None and not (is_number(timeout) and timeout > 0):
            raise ValueError(f"step_timeout must be a positive number of seconds, not {timeout!r}")
        if self.num_workers == 0 and timeout is not None:
            raise ValueError("step_timeout needs a worker to stop, and num_workers=0 has none")
        if self.backend != "shm" and (self.num_workers == 0 or self.context is not None):
            raise ValueError("num_workers=0 and context are about local processes, not Ray actors")


def check_count(name: str, value: Any, *, minimum: int) -> None:
    """Refuse anything but None or an integer of at least `minimum`."""
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if value is not None and not (is_integer and value >= minimum):
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}")


def check_timeout(timeout: float | None) -> None:
    if timeout is not None and not (is_number(timeout) and timeout >= 0):
        raise ValueError(f"timeout must be None or a number of seconds, not {timeout!r}")


def deadline_of(timeout: float | None) -> float | None:
    return None if timeout is None else monotonic() + timeout


def check_num_envs(num_envs: Any, name: str = "num_envs") -> None:
    check_count(name, "None" if num_envs is None else num_envs, minimum=1)
    if num_envs > MAX_ENVS:
        raise ValueError(f"{name} is {num_envs:,}, but a pool holds at most {MAX_ENVS:,} envs")


def listed(factories: Iterable[Any]) -> list[Any]:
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
