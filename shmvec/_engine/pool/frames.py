"""Lend large observations in first-k, where nobody knows beforehand which envs make a batch.

The caller writes the rows of a free slot to a pipe. A worker whose env has returned reads the next,
and writes the observation there. So the oldest rows lie side by side. One that finds the pipe empty
writes to its home slot, and rows that do not lie side by side are copied.

Claim rule: a row is in use while it is in the pipe, or in the ring's `claims`, or on loan. A worker
reads straight into `claims`, so no kill can come between the two, and it holds no lock. An env
keeps its claim, also across a failure or a restart, until a row of its own has been delivered.
"""

from __future__ import annotations

import array
import contextlib
import os
from time import monotonic
from typing import Any

import numpy as np

from shmvec._base.trees import Array, Tree
from shmvec._engine.core.words import LAP, QUEUE, SLOT_SHIFT
from shmvec._engine.pool.lending import Lender
from shmvec._engine.pool.line import Line
from shmvec._engine.wire.ring import LEND_BYTES, Ring, batch_bytes

_CLAIM_BYTES = 8
_WRITING_SECONDS = 0.002  # to wait for a row that has been claimed


def are_large(observations: Tree) -> bool:
    """Return whether a copy of a few rows costs more than their claims."""
    return any(batch_bytes(leaf, 4) >= LEND_BYTES for leaf in observations.leaves)


class FrameQueue:
    """Claims only grow, and two follow each other only if their rows do."""

    def __init__(self, line: Line, ring: Ring, lender: Lender) -> None:
        import fcntl  # not at the top: Windows lacks both, and must get as far as our own message
        import termios

        self.is_open = False  # while it is, a lock-step must keep out of the slots
        self._line, self._lender = line, lender
        self._line_up, self._scatter = line.transport.core.line_up, line.transport.core.scatter
        self._frames, self._claims = ring.frames, ring.claims
        self._zeros = np.zeros_like(ring.claims)
        self._reader, self._writer = line.transport.free_rows
        self._unread = array.array("i", [0])
        self._count_unread = fcntl.ioctl, termios.FIONREAD
        self._size, self._slots = ring.layout.num_envs, ring.layout.slots
        self._last = [0] * self._slots  # the last claim that was offered in each
        self._delivered = (
            0  # the greatest claim that has been read; all before it have left the pipe
        )
        self._spare = 0  # rows in the pipe that no request awaits, at least

    def offer(self, count: int) -> int:
        """See to it that the pipe has a row for so many more requests, and return their flags."""
        self._spare -= count
        if self._spare < 0:
            self._refill(count)
        return QUEUE << SLOT_SHIFT

    def _refill(self, count: int) -> None:
        ioctl, request = self._count_unread
        ioctl(self._reader, request, self._unread)
        unread, size, last = self._unread[0] // _CLAIM_BYTES, self._size, max(self._last)
        self._spare = unread - count - self._line.ledger.table.owed
        # A worker that is being replaced may still write to the slot of a lock-step.
        if self._spare >= 0 or not self._line.transport.is_whole:
            return
        claimed = {claim % LAP // size for claim in self._claims.tolist()}
        for slot in range(1, self._slots):  # the lowest is the likeliest to be in cache
            in_pipe = unread and self._last[slot] > self._delivered
            if not in_pipe and slot not in claimed and self._lender.is_free(slot):
                first = last - last % LAP + slot * size + LAP * (slot * size <= last % LAP)
                self.is_open, self._last[slot] = True, first + size - 1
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

    def end_claims(self, env_ids: Array) -> None:
        self._scatter(self._claims, self._zeros[: len(env_ids)], env_ids)

    def close(self) -> None:
        """Take every row back, once all envs have answered a lock-step."""
        with contextlib.suppress(BlockingIOError):
            while os.read(self._reader, 1 << 16):
                pass
        self._claims[:] = self._spare = 0
        self.is_open = False
