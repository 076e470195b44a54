"""One group in the caller's own process, where a debugger can follow it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shmvec._data.messages import Reply, Request
from shmvec._group import activity
from shmvec._group.group import Group
from shmvec._transport.base import CutOff, Events, Grace, Transport


class LocalTransport(Transport):
    """Runs each request as it is sent."""

    shares_memory = True
    in_process = True
    inherits_factories = True

    def __init__(self, factories: Sequence[Callable[[], Any]]) -> None:
        super().__init__([range(len(factories))])
        self._replies: list[Reply] = []
        self._memory: list[Any] = []
        self._group = Group(
            self.groups[0],
            activity.new_mark(),
            self._replies.append,
            map_ring=functools.partial(self._memory.__getitem__, 0),
            factories=factories,
        )

    def create_ring(self, size: int) -> Any:
        self._memory.append(np.zeros(size, np.uint8).data)
        return self._memory[0]

    def send(self, worker: int, request: Request) -> None:
        self._replies.append(self._group.handle(request))

    def poll(self, timeout: float | None, wanted: int = 1, eager: bool = False) -> Events:
        replies = self._replies.copy()
        self._replies.clear()
        tickets = [reply for reply in replies if isinstance(reply, int)]
        return [(0, tickets, [reply for reply in replies if not isinstance(reply, int)])]

    def busy(self, worker: int) -> bool:
        return bool(self._replies)

    def activity(self, worker: int) -> None:
        return None

    def replace(self, worker: int) -> None:
        """The caller's own process stays, and each of its envs is rebuilt in place."""
        self._replies.clear()

    def recover(self) -> list[int]:
        self._group.recover()
        return []

    def close(self, grace: Grace) -> CutOff:
        self._group.close()
        return CutOff()
