"""`max_concurrency`: hold steps and resets back while too many workers are busy."""

from __future__ import annotations

from collections import deque

from shmvec._engine.core.table import Table
from shmvec._engine.transport.base import CutOff, Events, Transport
from shmvec._engine.wire.messages import Exited, Grace, Request, Revive, runs_envs

# What it leaves to the transport that it wraps.
_UNCHANGED = (
    *("shares_memory", "inherits_factories", "known", "create_ring"),
    *("progress", "paces", "doorbell", "cancel", "wake", "stop", "disown"),
)


class Throttle(Transport):
    """Wraps a transport. The permits live in the caller, so a dying worker takes none along."""

    def __init__(self, inner: Transport, limit: int) -> None:
        super().__init__(inner.core, inner.groups)
        for name in _UNCHANGED:
            setattr(self, name, getattr(inner, name))
        self._inner = inner
        self._limit = limit
        self._held: dict[int, deque[Request]] = {}  # in the order in which they began to wait
        self._permits: set[int] = set()

    def send(self, worker: int, request: Request) -> None:
        if runs_envs(request) or worker in self._held:
            self._held.setdefault(worker, deque()).append(request)
            self._release()
        else:
            self._inner.send(worker, request)

    def poll(self, table: Table, timeout: float | None, wanted: int, eager: bool) -> Events:
        events = self._inner.poll(table, timeout, 1 if self._held else wanted, eager)
        for worker, reply in events:
            if type(reply) is Exited:
                self._held.pop(worker, None)
        self._release()
        return events

    def busy(self, worker: int) -> bool:
        return worker in self._held or self._inner.busy(worker)

    def activity(self, worker: int) -> list[int] | None:
        waits = worker in self._held and not self._inner.busy(worker)
        return None if waits else self._inner.activity(worker)

    def replace(self, worker: int) -> None:
        self._held.pop(worker, None)
        self._inner.replace(worker)
        self._release()

    def recover(self) -> list[int]:
        # A held request may be a rebuild, which must not be lost; nor may it be sent twice.
        doubtful = [
            worker
            for worker, requests in self._held.items()
            if any(type(request) is Revive for request in requests)
        ]
        stale = self._inner.recover()
        self._held.clear()
        return [*stale, *doubtful]

    def close(self, grace: Grace) -> CutOff:
        return self._inner.close(grace)

    def _release(self) -> None:
        self._permits = set(filter(self._inner.busy, self._permits))
        for worker in list(self._held):
            if len(self._permits) >= self._limit:
                break
            if worker not in self._permits:
                self._permits.add(worker)
                for request in self._held[worker]:
                    self._inner.send(worker, request)
                del self._held[worker]
