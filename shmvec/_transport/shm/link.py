"""The caller's line to one generation of one worker."""

from __future__ import annotations

import array
import contextlib
import functools
import itertools
import pickle
from collections import deque
from collections.abc import Iterator
from typing import Any

import posix_ipc

from shmvec._data.messages import Reply, Request, Step
from shmvec._transport.shm.channel import PICKLED, counted
from shmvec._transport.shm.wiring import Block


class Link:
    """Requests wait in `backlog` until the worker has started and the link is connected."""

    def __init__(self, block: Block, generation: int) -> None:
        self.generation = generation
        self.backlog: list[Request] | None = []
        self.connected = False
        self.gone = False
        self.sent, self.outbox, self.inbox = block.sent, block.requests, block.replies
        self.acquired = [0]  # replies; in a list, so that `counted` can write it
        self.read = 0
        self.posts: Iterator[Any]
        self.acquires: Iterator[Any]
        self._semaphores: list[Any] = []

    def connect(self, names: list[str], replies_so_far: int) -> None:
        self._semaphores.extend(map(posix_ipc.Semaphore, names))
        requests, replies = self._semaphores[-2:]
        self.acquired[0] = self.read = replies_so_far
        self.posts = counted(requests.release, self.sent)
        self.acquires = counted(functools.partial(replies.acquire, 0), self.acquired)
        self.connected = True
        for request in self.backlog or ():
            self.put(request)
        self.backlog = None

    def put(self, request: Request) -> None:
        """A step whose actions are in the ring is its command: negated, if ids go with it."""
        outbox, number, body = self.outbox, self.sent[0], b""
        if type(request) is not Step or request.actions is not None:
            word, body = PICKLED, pickle.dumps(request, pickle.HIGHEST_PROTOCOL)
        elif request.env_ids is None:
            word = request.command
        else:
            word, body = -request.command, array.array("i", request.env_ids).tobytes()
        outbox.write_body(number, body)
        outbox.words[number % outbox.cells] = word
        next(self.posts)
        if outbox.holds_memory:
            outbox.trim()

    def take(self, counted_replies: int) -> list[Reply]:
        """Return the replies that have been posted, of those that the worker has counted."""
        try:  # noqa: SIM105 - `suppress` would cost as much as the rest
            deque(itertools.islice(self.acquires, counted_replies - self.acquired[0]), 0)
        except posix_ipc.BusyError:
            pass  # counted and not yet posted
        inbox, first, count = self.inbox, self.read, self.acquired[0] - self.read
        start = first % inbox.cells
        replies: list[Any] = inbox.words[start : start + count].tolist()
        if len(replies) < count:
            replies += inbox.words[: count - len(replies)].tolist()
        if PICKLED in replies:
            for at, word in enumerate(replies):
                if word == PICKLED:
                    replies[at] = pickle.loads(inbox.read_body(first + at))
        self.read += count
        return replies

    def nudge(self) -> None:
        """Wake the worker without a request."""
        for requests in self._semaphores[-2:-1]:
            requests.release()

    def disconnect(self) -> None:
        self.connected = False
        while self._semaphores:  # posix_ipc does not unmap one that is collected
            with contextlib.suppress(posix_ipc.ExistentialError):
                self._semaphores.pop().close()
