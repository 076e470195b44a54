"""Lend large observations in first-k, where nobody knows beforehand which envs make a batch.

The caller writes the rows of a free slot to a pipe. A worker whose env has returned reads the next,
and writes the observation there. So the oldest rows lie side by side. One that finds the pipe empty
writes to its home slot, and rows that do not lie side by side are copied.

Claim rule: a row is in use while it is in the pipe, or in the ring's `claims`, or on loan. A worker
reads straight into `claims`, so no kill can come between the two, and it holds no lock. An env
keeps its claim until its next request.
"""

from __future__ import annotations

import array
import contextlib
import os
from time import monotonic
from typing import Any

import numpy as np

from shmvec._base.trees import Array, Ids, Tree
from shmvec._engine.core.words import LAP, QUEUE
from shmvec._engine.pool.lending import Lender
from shmvec._engine.pool.line import Line
from shmvec._engine.wire.ring import HOME_SLOT, Ring, batch_bytes

_LARGE_BYTES = 16 * 1024  # a smaller frame is copied sooner than it is claimed
_CLAIM_BYTES = 8
_WRITING_SECONDS = 0.002  # to wait for a row that has been claimed


def is_worth_it(observations: Tree, slots: int) -> bool:
    return slots > 1 and any(batch_bytes(leaf, 1) >= _LARGE_BYTES for leaf in observations.leaves)


class FrameQueue:
    """Claims only grow, and two follow each other only if their rows do."""

    def __init__(self, line: Line, ring: Ring, lender: Lender) -> None:
        import fcntl  # not at the top: Windows lacks both, and must get as far as our own message
        import termios

        self._is_open = False  # while it is, a lock-step must keep out of the slots
        self._line, self._lender = line, lender
        self._line_up, self._scatter = line.transport.core.line_up, line.transport.core.scatter
        self._frames, self._claims = ring.frames, ring.claims
        self._zeros = np.zeros_like(ring.claims)
        self._reader, self._writer = line.transport.free_rows
        self._unread = array.array("i", [0])
        self._count_unread = fcntl.ioctl, termios.FIONREAD
        self._size, self._slots = ring.layout.num_envs, ring.layout.slots
        self._last = [0] * self._slots  # the last claim that was offered in each
        self._delivered = 0  # the greatest claim seen; all before it have left the pipe
        self._spare = 0  # rows in the pipe that no request awaits, at least

    def slot_for(self, env_ids: Ids) -> int:
        """Make ready for a request, and see to it that the pipe has a row for each of its envs."""
        if env_ids is None:
            return HOME_SLOT if self._is_open else self._lender.choose()
        if not self._is_open:
            self._claims[:] = 0
            self._is_open = True
        self._scatter(self._claims, self._zeros[: len(env_ids)], env_ids)
        self._spare -= len(env_ids)
        if self._spare < 0:
            self._refill(len(env_ids))
        return QUEUE

    def _refill(self, count: int) -> None:
        ioctl, request = self._count_unread
        ioctl(self._reader, request, self._unread)
        unread, size, last = self._unread[0] // _CLAIM_BYTES, self._size, max(self._last)
        self._spare = unread - count - self._line.ledger.table.owed
        # A worker that is being replaced may still write to the row that it had.
        if self._spare >= 0 or not self._line.transport.is_whole:
            return
        claimed = {claim % LAP // size for claim in self._claims.tolist()}
        for slot in range(1, self._slots):  # the lowest is the likeliest to be in cache
            in_pipe = unread and self._last[slot] > self._delivered
            if not in_pipe and slot not in claimed and self._lender.is_free(slot):
                first = last - last % LAP + slot * size + LAP * (slot * size <= last % LAP)
                self._last[slot] = first + size - 1
                self._spare += size
                try:  # noqa: SIM105 - `suppress` would double the cost
                    os.write(self._writer, array.array("q", range(first, first + size)))
                except BlockingIOError:
                    pass
                return

    def without_gap(self, oldest: Array, timeout: float | None) -> Array:
        """Return as many ready envs: these, unless a later claim has overtaken an earlier one.

        That row is being written, and so is worth a short wait.
        """
        if self._line_up(self._claims, oldest) or not len(oldest):
            return oldest
        ledger, claims = self._line.ledger, self._claims.copy()
        first = claims[oldest].min()
        (run,) = ((first <= claims) & (claims < first + len(oldest))).nonzero()
        if not first or len(run) != len(oldest):
            return oldest
        deadline = monotonic() + (_WRITING_SECONDS if timeout is None else 0)
        self._line.wait(lambda: len(ledger.owed(run)), deadline, eager=True)
        return run if ledger.are_ready(run) else oldest

    def hand_over(self, env_ids: Array, may_sort: bool) -> list[Any]:
        """Return each leaf's batch, or None if it has no fixed shape."""
        if may_sort and (first := self._line_up(self._claims, env_ids)):
            self._delivered = max(self._delivered, first + len(env_ids) - 1)
            return self._lender.hand_over_rows(first % LAP, len(env_ids))
        claims = self._claims[env_ids].tolist()
        self._delivered = max([self._delivered, *claims])
        rows = [claim % LAP or x for claim, x in zip(claims, env_ids.tolist(), strict=True)]
        return [None if frames is None else frames.take(rows, 0) for frames in self._frames]

    def take_back(self) -> None:
        """Give the slots back to lock-step, once all envs have answered one."""
        if self._is_open:
            with contextlib.suppress(BlockingIOError):
                while os.read(self._reader, 1 << 16):
                    pass
            self._spare, self._is_open = 0, False
