"""The caller's line to one generation of one worker."""

from __future__ import annotations

import array
import contextlib
import functools
import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

import posix_ipc

from shmvec._data import messages
from shmvec._data.messages import Message, Request, Step
from shmvec._transport.shm.channel import PICKLED, counted
from shmvec._transport.shm.wiring import Block, Tally


class Link:
    """Requests wait in `backlog` until the worker has started and the link is connected."""

    def __init__(self, worker: int, block: Block, tally: Tally, generation: int) -> None:
        self._worker = worker
        self.counted = tally.replies[worker : worker + 1]
        self.generation = generation
        self.backlog: list[Request] | None = []
        self.connected = False
        self.gone = False
        self.sent, self.outbox, self.inbox = block.sent, block.requests, block.replies
        self.acquired, self.read = [0], 0  # how many replies; the list is for `counted`
        self.posts: Iterator[Any]
        self.tries: Iterator[Any]  # acquires that raise where they would wait
        self._acquires: Iterator[Any]
        self._semaphores: list[Any] = []

    def connect(self, names: list[str]) -> None:
        self._semaphores.extend(map(posix_ipc.Semaphore, names))
        requests, replies = self._semaphores[-2:]
        self.acquired[0] = self.read = self.counted[0]
        (self.posts,) = counted(self.sent, requests.release)
        attempt = functools.partial(replies.acquire, 0)
        self._acquires, self.tries = counted(self.acquired, replies.acquire, attempt)
        self.connected = True
        for request in self.backlog or ():
            self.put(request)
        self.backlog = None

    def put(self, request: Request) -> None:
        """A step whose actions are in the ring is its command: negated, if ids go with it."""
        if type(request) is not Step or request.actions is not None:
            self.put_word(PICKLED, messages.dumps(request))
        elif request.env_ids is None:
            self.put_word(request.command, b"")
        else:
            self.put_word(-request.command, array.array("I", request.env_ids).tobytes())

    def put_word(self, word: int, body: bytes) -> None:
        outbox, number = self.outbox, self.sent[0]
        outbox.write_body(number, body)
        outbox.words[number % outbox.cells] = word
        next(self.posts)
        if outbox.holds_memory:
            outbox.trim()

    def take(self) -> tuple[int, list[int], list[Message]]:
        """Return the worker, and the tickets and messages that it has posted."""
        acquired, inbox, count = self.acquired, self.inbox, self.counted[0]
        # Only the last can be counted and not yet posted, so only that needs the slower try.
        if count > acquired[0] + 1:
            deque(itertools.islice(self._acquires, count - acquired[0] - 1), 0)
        try:
            if count > acquired[0]:
                next(self.tries)
        except posix_ipc.BusyError:
            pass
        first, count = self.read, acquired[0] - self.read
        start = first % inbox.cells
        words = inbox.words[start : start + count].tolist()
        if len(words) < count:
            words += inbox.words[: count - len(words)].tolist()
        others = []
        if PICKLED in words:
            numbers = [number for number, word in enumerate(words, first) if word == PICKLED]
            others = [messages.loads(inbox.read_body(number)) for number in numbers]
            words = [word for word in words if word != PICKLED]
        self.read += count
        return self._worker, words, others

    def nudge(self) -> None:
        """Wake the worker without a request."""
        for requests in self._semaphores[-2:-1]:
            requests.release()

    def disconnect(self) -> None:
        self.connected = False
        while self._semaphores:  # posix_ipc does not unmap one that is collected
            with contextlib.suppress(posix_ipc.ExistentialError):
                self._semaphores.pop().close()
