"""The pickles that go with a line's words. core/handover.py has the rules of their hand-over."""

from __future__ import annotations

import os
import struct
from collections import deque

_BODY_BYTES = 512
_HEADER = struct.Struct("qq")  # length, and offset in the spill file or -1
_INLINE_BYTES = _BODY_BYTES - _HEADER.size
_KEPT_SPILL_BYTES = 1 << 20
_LINE = 64


def mailbox_bytes(cells: int) -> int:
    return _LINE + cells * _BODY_BYTES


class Mailbox:
    """A cycle of cells, each with a body. One too large for its cell is spilled to a file.

    Messages are numbered from the pool's start, and message n has cell n modulo `cells`.
    """

    def __init__(self, memory: memoryview, cells: int, spill: int) -> None:
        self.cells = cells
        self._unspilled = memory[:8].cast("q")  # the reader has no use for messages before this
        self._bodies = memory[_LINE : mailbox_bytes(cells)]
        self._spill = spill
        # The writer's own: the number, start and end of each spilled body that may be unread.
        self._spans: deque[tuple[int, int, int]] = deque()
        self._ascending_from = 0
        self._spill_bytes = 0
        self.holds_memory = False  # if so, `trim` now and then

    def write_body(self, number: int, data: bytes) -> None:
        start, offset = number % self.cells * _BODY_BYTES, -1
        if len(data) <= _INLINE_BYTES:
            self._bodies[start + _HEADER.size : start + _HEADER.size + len(data)] = data
        else:
            offset, written = self._spill_room(number, len(data)), 0
            while written < len(data):
                written += os.pwrite(self._spill, memoryview(data)[written:], offset + written)
        _HEADER.pack_into(self._bodies, start, len(data), offset)

    def read_body(self, number: int) -> memoryview:
        start = number % self.cells * _BODY_BYTES
        length, offset = _HEADER.unpack_from(self._bodies, start)
        if offset < 0:
            return self._bodies[start + _HEADER.size : start + _HEADER.size + length]
        data = os.pread(self._spill, length, offset)
        while len(data) < length:  # one read stops short of 2 GiB
            more = os.pread(self._spill, length - len(data), offset + len(data))
            if not more:
                raise EOFError("a message ends early in its spill file")
            data += more
        self._unspilled[0] = number + 1
        return memoryview(data)

    def trim(self, needed: int = 0) -> None:
        """Forget spilled bodies that have been read, and give back a file that is far too large."""
        spans = self._spans
        while spans and spans[0][0] < self._unspilled[0]:
            spans.popleft()
        if not spans and self._spill_bytes > 8 * needed + _KEPT_SPILL_BYTES:
            os.ftruncate(self._spill, 0)
            self._spill_bytes, self.holds_memory = 0, False

    def _spill_room(self, number: int, length: int) -> int:
        """Return an offset at which `length` bytes overlap no unread body. It works as a ring."""
        self.trim(length)
        spans, offset = self._spans, 0
        if spans:
            (oldest, low, _), end = spans[0], spans[-1][2]
            if oldest >= self._ascending_from:
                offset = 0 if length <= low else end
            else:
                offset = end if end + length <= low else self._spill_bytes
            if offset != end:
                self._ascending_from = number
        self._spill_bytes = max(self._spill_bytes, offset + length)
        self.holds_memory = self._spill_bytes > _KEPT_SPILL_BYTES
        spans.append((number, offset, offset + length))
        return offset
