"""A worker's end of the shared-memory transport: wait for a request, run it, and reply."""

from __future__ import annotations

import functools
from typing import cast

import posix_ipc

from shmvec._engine.core.words import MESSAGE
from shmvec._engine.transport.shm.cores import Cores
from shmvec._engine.transport.shm.wiring import Block, Tally, Wiring
from shmvec._engine.wire import messages
from shmvec._engine.wire.messages import Done, Message, Regroup, Request
from shmvec._engine.worker import activity
from shmvec._engine.worker.group import Group
from shmvec._engine.worker.threads import ThreadedGroup


class Control:
    """The control segment in its parts. A template makes them once, for all that it forks."""

    def __init__(self, wiring: Wiring) -> None:
        memory = wiring.map_control()
        self.tally, self.cores = Tally(memory), Cores(wiring.cores_in(memory))
        self.lines = tuple(each.line_in(memory) for each in wiring.wires)
        self.block = functools.cache(functools.partial(Block, memory, wiring))  # of a worker


class Server:
    def __init__(self, wiring: Wiring, control: Control, worker: int, generation: int) -> None:
        name, wire = wiring.semaphore_name(worker, generation), wiring.wires[worker]
        if name:
            posix_ipc.Semaphore(name, posix_ipc.O_CREX).close()
        self.tally, self.block = control.tally, control.block(worker)
        self._worker, self._cores, lines = worker, control.cores, control.lines
        self._transfer = activity.mark_of(activity.TRANSFER, wire.env_ids[0])
        # Threads send replies under a lock, and have marks of their own.
        self._writing = self.block.marks if wire.marks == 1 else activity.new_marks(1)
        self._last_size = 0  # of a message since the last tick
        self.port = wiring.core.Port(
            *(self.tally.words, lines, worker, name, wiring.reply_bell.writer),
            self._write,
            self._tick,
        )

    def serve(self, group: Group | ThreadedGroup) -> Regroup | None:
        """Answer requests until the pool closes or regroups. The port answers most steps itself."""
        port = self.port
        while (found := port.next_request(group.stepper)) is not None:
            number, word = found
            request = self._read(number) if word == MESSAGE else word
            if isinstance(request, Regroup):
                return request
            reply = group.handle(request)
            if reply is not None:  # or else its threads will finish it
                port.finish(reply)
                self._tick()
            del request, reply  # they may be large
        return None

    def _tick(self) -> None:
        self._cores.take_offer(self._worker)
        if self.block.replies.holds_memory:
            self.block.replies.trim(self._last_size)
            self._last_size = 0

    def _read(self, number: int) -> Request | Regroup:
        self.block.marks[0] = self._transfer
        return messages.loads(self.block.requests.read_body(number))  # type: ignore[no-any-return]

    def _write(self, number: int, reply: object) -> bool:
        outbox, mark = self.block.replies, self._writing
        doing, mark[0] = mark[0], self._transfer
        data = messages.dumps(cast(Message, reply))
        outbox.write_body(number, data)
        outbox.trim(len(data))
        mark[0], self._last_size = doing, len(data)
        return type(reply) is Done and bool(reply.failures)
