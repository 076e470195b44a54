"""A worker's end of the shared-memory transport: wait for a request, run it, and reply."""

from __future__ import annotations

from time import monotonic
from typing import Any

import posix_ipc

from shmvec._data import messages
from shmvec._data.messages import Done, Reply, Request, Step
from shmvec._group import activity
from shmvec._group.group import Group
from shmvec._group.threads import ThreadedGroup
from shmvec._transport.shm import system
from shmvec._transport.shm.channel import PICKLED
from shmvec._transport.shm.cores import Cores
from shmvec._transport.shm.spinner import Spinner
from shmvec._transport.shm.wiring import Block, Tally, Wiring

_CORE_CHECK_SECONDS = 0.002


class Server:
    def __init__(
        self, wiring: Wiring, worker: int, generation: int, block: Block, tally: Tally
    ) -> None:
        names = wiring.semaphore_names(worker, generation)
        self._requests, self._replies = (
            posix_ipc.Semaphore(name, posix_ipc.O_CREX) for name in names
        )
        self._sleep = system.sleeper_on(names[0])
        self._post, self._count = self._replies.release, tally.replies[worker : worker + 1]
        self._awaited = tally.awaited
        self._block = block
        self._worker = worker
        self._outbox = block.replies
        self._tally = tally
        self._ring = wiring.reply_bell.ring
        self._transfer = activity.mark_of(activity.TRANSFER, wiring.wires[worker].env_ids[0])
        # Threads send replies under a lock, and have marks of their own.
        self._writing = block.marks if len(block.marks) == 1 else activity.new_marks(1)
        block.finished[0] = self._first_number = block.sent[0]

    def serve(self, group: Group | ThreadedGroup) -> None:
        """Answer requests until the pool closes."""
        block, closing, spinner = self._block, self._tally.closing, Spinner()
        sent, finished, words = block.sent, block.finished, block.requests.words
        cells, acquire, number = block.requests.cells, self._requests.acquire, self._first_number
        look_at = 0.0
        finished_at = self._tally.finished_at
        cores = Cores(self._tally.cores)
        while True:
            if sent[0] > number or spinner.wait(sent, number + 1):
                acquire()  # it was posted before it was counted, so this does not wait
            else:
                self._sleep()
            if closing[0] and sent[0] <= number:
                return
            word = words[number % cells]
            reply = group.handle(word if word > 0 else self._read(number, word))
            if reply is None:  # its threads will call `finish`
                number += 1
                continue
            # Before the reply, so that a caller who waits for this is woken after it.
            finished[0] = number = number + 1
            finished_at[0] = now = monotonic()
            self.publish(reply)
            if now > look_at:
                look_at = now + _CORE_CHECK_SECONDS
                cores.take_offer(self._worker)

    def finish(self, reply: Reply) -> None:
        self._block.finished[0] += 1
        self._tally.finished_at[0] = monotonic()
        self.publish(reply)

    def publish(self, reply: Reply) -> None:
        """Send a reply, and wake the caller if it is the last one that the caller sleeps for.

        Wake-up rule. A worker adds to its count, posts, and then reads `awaited` and all counts.
        The caller writes `awaited`, posts to a semaphore of its own, reads all counts, and sleeps
        only if they fall short. A post synchronises memory, so whichever of these parties posts
        last sees what all the others wrote. If that is the caller, it does not sleep. If it is a
        worker, it rings, and the doorbell stays readable until the caller has woken. A worker
        clears `awaited` only just before it rings. For a failure it rings in any case.
        """
        outbox, count, urgent = self._outbox, self._count, False
        number = count[0]
        if type(reply) is int:
            outbox.words[number % outbox.cells] = reply
            if outbox.holds_memory:
                outbox.trim()
        else:
            self._write(number, reply)
            urgent = type(reply) is Done and bool(reply.failures)
        count[0] = number + 1
        self._post()
        awaited = self._awaited[0]
        if urgent or (awaited and sum(self._tally.replies) >= awaited):
            self._awaited[0] = 0  # spares the others a ring
            self._ring()

    def _read(self, number: int, word: int) -> Request:
        if word != PICKLED:
            return Step(-word, self._block.requests.read_body(number).cast("I").tolist())
        self._block.marks[0] = self._transfer
        return messages.loads(self._block.requests.read_body(number))  # type: ignore[no-any-return]

    def _write(self, number: int, reply: Any) -> None:
        outbox, mark = self._outbox, self._writing
        doing, mark[0] = mark[0], self._transfer
        data = messages.dumps(reply)
        outbox.write_body(number, data)
        outbox.trim(len(data))
        outbox.words[number % outbox.cells] = PICKLED
        mark[0] = doing
