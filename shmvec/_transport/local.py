"""One group in the caller's own process, where a debugger can follow it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shmvec._data.protocol import Message
from shmvec._group.activity import Activity
from shmvec._group.group import Group
from shmvec._transport.base import Backend, Events


class InProcessBackend(Backend):
    """Runs each request as it is sent."""

    shares_memory = True
    in_process = True
    inherits_factories = True

    def __init__(self, factories: Sequence[Callable[[], Any]]) -> None:
        super().__init__([range(len(factories))])
        self._replies: list[Message] = []
        self._memory: list[Any] = []
        self._activity = Activity()
        self._group: Group | None = Group(
            self.groups[0], self._activity, map_ring=self._memory.pop, factories=factories
        )

    def create_ring(self, size: int) -> Any:
        self._memory.append(np.zeros(size, np.uint8).data)
        return self._memory[0]

    def send(self, worker: int, request: Message) -> None:
        assert self._group is not None
        self._replies.append(self._group.handle(request))
        self.busy.add(0)

    def poll(self, timeout: float | None) -> Events:
        replies, self._replies = self._replies, []
        self.busy.clear()
        return [(0, replies)]

    def activity(self, worker: int) -> tuple[int, float]:
        return self._activity.read()

    def replace(self, worker: int) -> None:
        raise AssertionError("the caller's own process can neither die nor time out")

    def recover(self) -> list[int]:
        self.busy.add(0)
        assert self._group is not None
        self._group.recover()
        return []

    def close(self, grace: float) -> None:
        if self._group is not None:
            self._group.close()
            self._group = None
