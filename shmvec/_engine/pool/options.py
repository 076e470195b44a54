"""The choices that every front end offers, checked once."""

from __future__ import annotations

import dataclasses
import sys
from typing import Literal, TypeAlias

import numpy as np

from shmvec._base.checks import check_count
from shmvec._base.errors import ShmvecError, is_number
from shmvec._engine.transport.ray_options import RayBackend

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
    rebuild_every: int | None = None

    def __post_init__(self) -> None:
        if sys.platform == "win32":
            raise ShmvecError("shmvec needs POSIX semaphores, which Windows lacks. Run it in WSL.")
        check_count("num_workers", self.num_workers, minimum=0)
        check_count("max_concurrency", self.max_concurrency, minimum=1)
        check_count("rebuild_every", self.rebuild_every, minimum=1)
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

    def for_envs(self, count: int) -> PoolOptions:
        """Return them with a process for each env, if `rebuild_every` needs that."""
        if self.rebuild_every is None:
            return self
        if self.num_workers is not None and self.num_workers < count:
            raise ValueError(
                "rebuild_every replaces an env's process, so each env needs one of its own, but "
                f"num_workers={self.num_workers} is too few for {count}. Leave num_workers out."
            )
        return dataclasses.replace(self, num_workers=count)
