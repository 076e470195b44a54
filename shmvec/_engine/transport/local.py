"""One group in the caller's own process, where a debugger can follow it."""

from __future__ import annotations

import contextlib
import functools
import queue
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shmvec._engine.core import Core
from shmvec._engine.core.table import Table
from shmvec._engine.transport.base import CutOff, Events, Transport
from shmvec._engine.wire.messages import Grace, Reply, Request
from shmvec._engine.wire.ring import Buffer
from shmvec._engine.worker import activity
from shmvec._engine.worker.building import Factory
from shmvec._engine.worker.group import Group
from shmvec._engine.worker.host import Host, Threads
from shmvec._engine.worker.threads import ThreadedGroup


class _AsTheyAre(NamedTuple):
    """As in `SyncVectorEnv`, the envs share what their factories capture with the caller."""

    factories: Sequence[Factory]

    def factory(self, env_id: int, copied: bool) -> Factory:
        return self.factories[env_id]

    def obstacle(self) -> None:
        return None


class _InProcess(Transport):
    shares_memory = True
    in_process = True
    inherits_factories = True

    def __init__(self, core: Core, factories: Sequence[Factory]) -> None:
        super().__init__(core, [range(len(factories))])
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._memory: list[Buffer] = []
        self._host = Host(
            *(core, self._replies.put, memoryview(bytearray(len(factories))), {}, {}),
            is_callers=True,
            map_ring=functools.partial(self._memory.__getitem__, 0),
            factories=_AsTheyAre(factories),
        )

    def create_ring(self, size: int) -> Buffer:
        self._memory.append(np.zeros(size, np.uint8).data)
        return self._memory[0]

    def activity(self, worker: int) -> None:
        return None

    def replace(self, worker: int) -> None:
        """The caller's own process stays, and each of its envs is rebuilt in place."""

    def _taken(self) -> list[Any]:
        return [self._replies.get() for _ in range(self._replies.qsize())]


class LocalTransport(_InProcess):
    """Runs each request as it is sent."""

    def __init__(self, core: Core, factories: Sequence[Factory]) -> None:
        super().__init__(core, factories)
        self._group = Group(self.groups[0], activity.new_marks(1), self._host)

    def send(self, worker: int, request: Request) -> None:
        self._replies.put(self._group.handle(request))

    def poll(self, table: Table, timeout: float | None, wanted: int, eager: bool) -> Events:
        return [(0, reply) for reply in self._taken()]

    def busy(self, worker: int) -> bool:
        return not self._replies.empty()

    def recover(self) -> list[int]:
        self._group.recover()
        return []

    def close(self, grace: Grace) -> CutOff:
        self._group.close()
        return CutOff()


class LocalThreadsTransport(_InProcess):
    """A thread of ours deals each request out, so that no interrupt can leave it half dealt."""

    def __init__(self, core: Core, factories: Sequence[Factory], threads: Threads) -> None:
        super().__init__(core, factories)
        self._requests: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
        self._unfinished: deque[None] = deque()
        marks = activity.new_marks(len(factories) + 1)
        self._group = ThreadedGroup(
            self.groups[0], marks, self._host, self._finish, self._replies.put, threads
        )
        self._dealer = threading.Thread(target=self._deal, name="shmvec-dealer", daemon=True)

    def start(self) -> None:
        self._dealer.start()

    def send(self, worker: int, request: Request) -> None:
        # One C call, which no interrupt can split.
        next(zip(map(self._unfinished.append, [None]), map(self._requests.put, [request])))  # noqa: B905

    def poll(self, table: Table, timeout: float | None, wanted: int, eager: bool) -> Events:
        replies = []
        with contextlib.suppress(queue.Empty):
            replies.append(self._replies.get(timeout=timeout))
        replies += self._taken()
        for reply in replies:
            if isinstance(reply, BaseException):
                raise reply
        return [(0, reply) for reply in replies if reply is not None]

    def busy(self, worker: int) -> bool:
        return bool(self._unfinished)

    def recover(self) -> list[int]:
        return []

    def wake(self) -> None:
        self._replies.put(None)

    def close(self, grace: Grace) -> CutOff:
        if self._dealer.is_alive():
            self._requests.put(None)
            self._dealer.join()
        self._group.close(grace)
        return CutOff(unclosed=[at for at, state in enumerate(self._host.states) if state])

    def _deal(self) -> None:
        try:
            while (request := self._requests.get()) is not None:
                self._group.handle(request)
        except Exception as error:  # such as a lack of threads
            self._replies.put(error)

    def _finish(self, reply: Reply) -> None:
        self._unfinished.pop()
        self._replies.put(reply)
