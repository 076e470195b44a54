"""The actor: one group of envs, behind pickled messages.

Ray passes bytes through untouched, and its own pickling is several times slower.
"""

from __future__ import annotations

import contextlib
import math
import os
import pickle
import queue
import sys

from shmvec._base.envs.registry import install_registrations
from shmvec._engine.core import Core
from shmvec._engine.transport.ray.cluster import Cancellation, ray
from shmvec._engine.wire.messages import Grace, Reply
from shmvec._engine.worker import activity, progress
from shmvec._engine.worker.group import Group
from shmvec._engine.worker.host import Host, Threads
from shmvec._engine.worker.threads import ThreadedGroup

_COLLECT_SECONDS = 1.0


class GroupActor:
    def __init__(
        self,
        core: Core,
        cancellation: Cancellation,
        env_ids: range,
        path: list[str],
        registrations: bytes,
        threads: Threads | None,
    ) -> None:
        sys.path += [entry for entry in path if entry not in sys.path]
        install_registrations(pickle.loads(registrations))
        self._transfer = activity.mark_of(activity.TRANSFER, env_ids[0])
        self._marks = marks = activity.new_marks(1 + len(env_ids) * (threads is not None))
        self._replies: queue.SimpleQueue[tuple[Reply, bool]] = queue.SimpleQueue()  # and if last
        host = Host(core, self._publish, memoryview(bytearray(len(env_ids))), {}, {})
        self._host = host = host._replace(is_cancelled=cancellation.is_set)
        self._first_id = env_ids[0]
        self._group = (
            Group(env_ids, marks, host)
            if threads is None
            else ThreadedGroup(env_ids, marks, host, self._finish, lambda _: os._exit(1), threads)
        )

    def hello(self) -> tuple[str, int]:
        """Return its node and its process, once the actor has been placed and started."""
        return ray.get_runtime_context().get_node_id(), os.getpid()

    def grow(self, env_ids: range) -> None:
        states = bytearray(self._host.states).ljust(len(env_ids), b"\0")
        self._host = self._host._replace(states=memoryview(states))
        assert isinstance(self._group, Group)
        self._group.grow(env_ids, self._host)

    def handle(self, request: bytes) -> bytes:
        """Run a request, and return its replies."""
        self.begin(request)
        self._marks[0] = self._transfer
        return self.collect()

    def begin(self, request: bytes) -> None:
        self._marks[0] = self._transfer
        if (reply := self._group.handle(pickle.loads(request))) is not None:
            self._finish(reply)  # or else its threads will

    def collect(self) -> bytes:
        """Wait a while for replies. Return them, and how many requests they finish."""
        found = []
        with contextlib.suppress(queue.Empty):
            found.append(self._replies.get(timeout=_COLLECT_SECONDS))
        found += [self._replies.get() for _ in range(self._replies.qsize())]
        content = [reply for reply, _ in found], sum(last for _, last in found)
        return pickle.dumps(content, pickle.HIGHEST_PROTOCOL)

    def activity(self) -> list[int]:
        marks, loop = list(filter(None, self._marks.tolist())), getattr(self._group, "loop", None)
        if loop is None:
            return marks
        rows = [activity.read_mark(mark)[1] - self._first_id for mark in marks]
        return list(map(activity.with_count, marks, loop.ring.meters[rows]))

    def close(self, grace: Grace) -> list[int]:
        """Return the positions of the envs that did not close."""
        if len(self._marks) == 1 and self._marks[0] == self._transfer:
            self._marks[0] = activity.IDLE
        with progress.awaiting_jobs(math.inf):  # the caller keeps the clock
            self._group.close(grace)
        return [at for at, state in enumerate(self._host.states) if state & activity.OPEN]

    def _publish(self, reply: Reply) -> None:
        self._replies.put((reply, False))

    def _finish(self, reply: Reply) -> None:
        self._replies.put((reply, True))


def family_of(pid: int) -> list[progress.Process]:
    """A task on an actor's node, as a busy actor takes no call."""
    return progress.Processes().family_of(pid)
