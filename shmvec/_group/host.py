"""What a group needs from the process that it is in."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from shmvec._core import Core
from shmvec._data.info_schema import InfoSchema
from shmvec._data.messages import Reply
from shmvec._data.ring import Buffer
from shmvec._group.awaiting import EventLoop


class Host(NamedTuple):
    core: Core
    publish: Callable[[Reply], None]  # takes every reply but a request's last
    states: memoryview  # a byte for each env; see activity.py
    # What the groups of a process share: the built envs' cores by `id`, and the infos' schemas.
    cores: dict[int, object]
    schemas: dict[tuple[object, ...], InfoSchema | None]
    is_callers: bool = False  # whether the process is, and with it the global generators
    streams: bool = False  # whether `publish` delivers at once
    map_ring: Callable[[], Buffer | None] = lambda: None
    factories: Any = ()  # of the whole pool, where they are here already
    after_build: Callable[[], None] = lambda: None
    event_loop: EventLoop | None = None  # for a group of one env on a thread
