"""`max_concurrency`: hold steps and resets back while too many workers are busy."""

from __future__ import annotations

from collections import deque
from typing import Any

from shmvec._data import protocol
from shmvec._data.protocol import Message
from shmvec._transport.base import Backend, Events


class Throttle(Backend):
    """Wraps a back end. The permits live in the caller, so a dying worker cannot take one along."""

    def __init__(self, inner: Backend, limit: int) -> None:
        super().__init__(inner.groups)
        self.shares_memory = inner.shares_memory
        self.inherits_factories = inner.inherits_factories
        self._inner = inner
        self._limit = limit
        self._held: dict[int, deque[Message]] = {}  # in the order in which they began to wait

    def disown(self) -> None:
        self._inner.disown()

    def create_ring(self, size: int) -> Any:
        return self._inner.create_ring(size)

    def send(self, worker: int, request: Message) -> None:
        self.busy.add(worker)
        if protocol.runs_envs(request) or worker in self._held:
            self._held.setdefault(worker, deque()).append(request)
            self._release()
        else:
            self._inner.send(worker, request)

    def poll(self, timeout: float | None) -> Events:
        events = self._inner.poll(timeout)
        for worker, replies in events:
            if replies and type(replies[-1]) is tuple and replies[-1][0] == protocol.EXITED:
                self._held.pop(worker, None)
        self._release()
        return events

    def activity(self, worker: int) -> tuple[int, float]:
        return self._inner.activity(worker) if worker in self._inner.busy else (0, 0.0)

    def replace(self, worker: int) -> None:
        self._held.pop(worker, None)
        self._inner.replace(worker)
        self._release()

    def recover(self) -> list[int]:
        # A held request may be a rebuild, which must not be lost; nor may it be sent twice.
        doubtful = [
            worker
            for worker, requests in self._held.items()
            if any(type(request) is tuple and request[0] == protocol.REVIVE for request in requests)
        ]
        self._held.clear()
        stale = self._inner.recover()
        self._release()
        return [*stale, *doubtful]

    def close(self, grace: float) -> None:
        self._inner.close(grace)

    def _release(self) -> None:
        running = self._inner.busy
        for worker in list(self._held):
            if len(running) >= self._limit:
                break
            if worker not in running:
                for request in self._held[worker]:
                    self._inner.send(worker, request)
                del self._held[worker]
        self.busy.intersection_update(self._held)
        self.busy.update(running)
