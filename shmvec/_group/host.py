"""What a group needs from the process that it is in."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from shmvec._core import Core
from shmvec._data.info_schema import InfoSchema
from shmvec._data.messages import NeedsOwnProcess, Reply
from shmvec._data.ring import Buffer
from shmvec._group.awaiting import Tether


class Factories(Protocol):
    def factory(self, env_id: int) -> Callable[[], Any]: ...

    def obstacle(self) -> NeedsOwnProcess | None:
        """Return why envs that share a process would share what their factories capture."""

    def kept(self) -> list[object]:
        """Return what their copies refer to, and so share."""

    def after_build(self) -> None: ...


class Host(NamedTuple):
    core: Core
    publish: Callable[[Reply], None]  # takes every reply but a request's last
    states: memoryview  # a byte for each env; see activity.py
    # What the groups of a process share: the built envs' cores by `id`, and the infos' schemas.
    cores: dict[int, object]
    schemas: dict[tuple[object, ...], InfoSchema | None]
    checked_kinds: set[object]  # of env, that have passed a snapshot's check
    is_callers: bool = False  # whether the process is, and with it the global generators
    streams: bool = False  # whether `publish` delivers at once
    map_ring: Callable[[], Buffer | None] = lambda: None
    factories: Factories | None = None  # of the whole pool, where they are here already
    on_new_thread: Callable[[], None] = lambda: None
    is_cancelled: Callable[[int], bool] = lambda _request_id: False
    tether: Tether | None = None  # for a group of one env on a thread
