"""What a group needs from the process that it is in."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

from shmvec._base.envs.self_contained import Doubt
from shmvec._base.machine import split_evenly
from shmvec._engine.core import Core
from shmvec._engine.wire.info_schema import InfoSchema
from shmvec._engine.wire.messages import Reply
from shmvec._engine.wire.ring import Buffer
from shmvec._engine.worker.awaiting import Tether
from shmvec._engine.worker.building import Factory


class Factories(Protocol):
    def factory(self, env_id: int, copied: bool) -> Factory:
        """Return an env's factory, or a fresh copy of it with all that it captures."""

    def obstacle(self) -> Doubt | None:
        """Return why envs that share a process would share what their factories capture."""


class Threads(NamedTuple):
    """Asks for a thread for each env."""

    max_concurrency: int | None  # how many envs may step or reset at once
    one_loop: bool  # whether the threads hand their envs' code to one event loop

    def share(self, worker: int, num_workers: int) -> Threads:
        """Return what one worker may do. Each gets a permit at least: `Throttle` does the rest."""
        limit = self.max_concurrency
        permits = limit and max(len(split_evenly(limit, num_workers)[worker]), 1)
        return Threads(permits, self.one_loop)


class Host(NamedTuple):
    core: Core
    publish: Callable[[Reply], None]  # takes every reply but a request's last
    states: memoryview  # a byte for each env; see activity.py
    # What the groups of a process share: the built envs' cores by `id`, and the infos' schemas.
    cores: dict[int, object]
    schemas: dict[tuple[object, ...], InfoSchema | None]
    is_callers: bool = False  # whether the process is, and with it the global generators
    is_crowded: bool = False  # whether the process has several envs
    streams: bool = False  # whether `publish` delivers at once
    map_ring: Callable[[], Buffer | None] = lambda: None
    free_rows: int = -1  # a pipe; see pool/frames.py
    factories: Factories | None = None  # of the whole pool, where they are here already
    on_new_thread: Callable[[], None] = lambda: None
    is_cancelled: Callable[[int], bool] = lambda _request_id: False
    tether: Tether | None = None  # for a group of one env on a thread
