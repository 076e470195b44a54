"""Messages between the caller and one worker: a mailbox and a semaphore in each direction.

Hand-over rule: write the cell, then post; acquire, then read the cell. The semaphore orders the
memory, also on ARM. A cell is never overwritten unread, because a mailbox has more cells than the
pool can have messages outstanding. So a sender never waits, and no message is ever half sent.
"""

from __future__ import annotations

import functools
import itertools
import os
import pickle
import struct
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, Final

import posix_ipc

from shmvec._data.protocol import Message

# A cell's word holds how far its sender has got with our messages, and a code: an int message
# plus CODE_OFFSET, or zero for a pickled one.
ACK_SHIFT: Final = 24
CODE_MASK: Final = (1 << ACK_SHIFT) - 1
CODE_OFFSET: Final = 3

_BODY_BYTES = 1024
_HEADER = struct.Struct("qq")  # length, and offset in the spill file or -1
_INLINE_BYTES = _BODY_BYTES - _HEADER.size
_KEPT_SPILL_BYTES = 1 << 20
_ALWAYS_TRY = SimpleNamespace(value=1)  # for platforms that cannot read a semaphore's value


def mailbox_bytes(cells: int) -> int:
    return _words_bytes(cells) + cells * _BODY_BYTES


def _words_bytes(cells: int) -> int:
    return -(-cells // 8) * 64


class Mailbox:
    """A cycle of cells. A pickle too large for its cell goes to the spill file."""

    def __init__(self, memory: memoryview, cells: int, spill: int) -> None:
        self.cells = cells
        self.words = memory[: cells * 8].cast("q")
        self.bodies = memory[_words_bytes(cells) : mailbox_bytes(cells)]
        self.spill = spill


class _Counted:
    """A semaphore operation and the next cell's number, in one C call.

    KeyboardInterrupt lands only between bytecodes, so it cannot separate the two, and `position`
    tells afterwards how many operations really happened.
    """

    def __init__(self, operation: Callable[[], None], cells: int) -> None:
        self._cells = cells
        self._cycle = itertools.cycle([*range(1, cells), 0])
        self.steps: Iterator[tuple[None, int]] = zip(iter(operation, 0), self._cycle)  # noqa: B905

    def position(self) -> int:
        return list(itertools.islice(self._cycle, self._cells))[-1]


class Channel:
    """One end. Nothing here sleeps: a worker acquires for itself, and calls `read_acquired`."""

    def __init__(
        self,
        outbox: Mailbox,
        inbox: Mailbox,
        out_semaphore: Any,
        in_semaphore: Any,
        *,
        readable_value: bool,
    ) -> None:
        self._outbox, self._inbox = outbox, inbox
        self._posts = _Counted(out_semaphore.release, outbox.cells)
        acquire = in_semaphore.acquire  # only after seeing a value, so that it will not block
        if not readable_value:
            acquire = functools.partial(acquire, 0)
        self._acquires = _Counted(acquire, inbox.cells)
        self._spilled: dict[int, tuple[int, int]] = {}
        self._spill_bytes = 0
        # Reading `.value` costs a tenth of a failed acquire. It is only ever a hint to acquire.
        self.unread_out = out_semaphore if readable_value else _ALWAYS_TRY
        self.unread_in = in_semaphore if readable_value else _ALWAYS_TRY
        self.out_words, self.in_words = outbox.words, inbox.words
        self.posts, self.acquires = self._posts.steps, self._acquires.steps
        self.next_out = self.next_in = 0

    def put(self, message: Message, finished: int) -> None:
        """Send a message, and say that we are finished with the cells before `finished`."""
        if type(message) is int:
            self.out_words[self.next_out] = finished << ACK_SHIFT | message + CODE_OFFSET
        else:
            self._write_body(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
            self.out_words[self.next_out] = finished << ACK_SHIFT
        self.next_out = next(self.posts)[1]

    def take(self) -> Any:
        """Acquire the next message."""
        cell = self.next_in
        self.next_in = next(self.acquires)[1]
        return self._message_at(cell)

    def read_acquired(self) -> Any:
        """Return the next message, whose post has been acquired."""
        cell = self.next_in
        self.next_in = (cell + 1) % self._inbox.cells
        return self._message_at(cell)

    def forget_sent(self) -> None:
        """Note that the other end has read everything, although no message of its says so."""
        self._spilled = {}

    def _message_at(self, cell: int) -> Any:
        code = self.in_words[cell] & CODE_MASK
        return code - CODE_OFFSET if code else self._read_body(cell)

    def take_all(self) -> list[Any]:
        """Return messages until the semaphore is seen empty."""
        messages = []
        unread, acquires, words = self.unread_in, self.acquires, self.in_words
        try:
            while unread.value:  # `take`, written out: this runs once for each env in first-k
                cell = self.next_in
                self.next_in = next(acquires)[1]
                code = words[cell] & CODE_MASK
                messages.append(code - CODE_OFFSET if code else self._read_body(cell))
        except posix_ipc.BusyError:
            pass
        return messages

    def answered(self) -> bool:
        """Return whether the last message taken says that all of ours are dealt with."""
        return self.in_words[self.next_in - 1] >> ACK_SHIFT == self.next_out

    def recover(self) -> None:
        """Put the positions right after an interrupt. It may have lost a message just taken."""
        self.next_out, self.next_in = self._posts.position(), self._acquires.position()

    def _read_body(self, cell: int) -> Any:
        inbox, start = self._inbox, cell * _BODY_BYTES
        length, offset = _HEADER.unpack_from(inbox.bodies, start)
        if offset < 0:
            return pickle.loads(inbox.bodies[start + _HEADER.size : start + _HEADER.size + length])
        data = os.pread(inbox.spill, length, offset)
        while len(data) < length:  # one read stops short of 2 GiB
            more = os.pread(inbox.spill, length - len(data), offset + len(data))
            if not more:
                raise EOFError("a message ends early in its spill file")
            data += more
        return pickle.loads(data)

    def _write_body(self, data: bytes) -> None:
        outbox, start, offset = self._outbox, self.next_out * _BODY_BYTES, -1
        if len(data) <= _INLINE_BYTES:
            outbox.bodies[start + _HEADER.size : start + _HEADER.size + len(data)] = data
        else:
            offset, written = self._spill_room(len(data)), 0
            while written < len(data):
                written += os.pwrite(outbox.spill, memoryview(data)[written:], offset + written)
        _HEADER.pack_into(outbox.bodies, start, len(data), offset)

    def _spill_room(self, length: int) -> int:
        """Return the lowest offset at which `length` bytes overlap no message still in use."""
        cells, oldest = self._outbox.cells, self.in_words[self.next_in - 1] >> ACK_SHIFT
        in_use = (self.next_out - oldest) % cells
        live = {at: span for at, span in self._spilled.items() if (at - oldest) % cells < in_use}
        offset = 0
        for start, stop in sorted(live.values()):
            if offset + length <= start:
                break
            offset = max(offset, stop)
        if not live and self._spill_bytes > 8 * length + _KEPT_SPILL_BYTES:
            os.ftruncate(self._outbox.spill, 0)
            self._spill_bytes = 0
        self._spill_bytes = max(self._spill_bytes, offset + length)
        live[self.next_out] = (offset, offset + length)
        self._spilled = live
        return offset
