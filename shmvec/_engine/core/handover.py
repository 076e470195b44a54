"""The hand-over between the caller's `Hub` and each worker's `Port`, through a line of words.

Hand-over rule: write the rows and the cell, fence, and raise the count; read the count, fence, and
read the cell and the rows. A line has more cells than the pool can have messages outstanding. So a
sender never waits, no message is ever half sent, and a worker that dies holds nothing.

Wake-up rule: a sleeper says so, fences, and reads the counts once more. A sender raises its count,
fences, and looks for a sleeper. So one of the two sees the other. A worker sleeps on a semaphore,
and the caller on a doorbell, which stays readable until it has woken. Waking too often is harmless.
A caller that spins needs no bell but its core, which a worker yields once enough have replied.

Relay rule: for a lock-step the caller wakes `FAN` workers, and each wakes as many before it steps.
The counts are raised from the last line to the first, so a worker that sees its own knows that
those after it are raised. As a worker may be dead or busy, the caller wakes whoever is left before
it sleeps for long. Only semaphores without a name, which lie in the lines, are within a worker's
reach; macOS has none.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import os
import secrets
import select
import sys
import time
from collections.abc import Callable

from shmvec._base.trees import Array, Ids
from shmvec._engine.core.spinner import Spinner
from shmvec._engine.core.stepper import Stepper
from shmvec._engine.core.table import Table
from shmvec._engine.core.words import (
    ASLEEP,
    AWAITED,
    CELLS,
    CLOSING,
    FAN,
    FINISHED,
    MESSAGE,
    REPLIED,
    SEMAPHORE,
    SENT,
    SPINS_ON,
    TICK_NS,
    WHOLE_GROUP,
)

_RING = (1).to_bytes(8, sys.byteorder)


def line_words(cells: int) -> int:
    return CELLS + 3 * cells


class _Line:
    def __init__(self, words: Array) -> None:
        self.words, self.address = words.data, words[SEMAPHORE:].ctypes.data
        self.cells = cells = (len(words) - CELLS) // 3
        self.requests = self.words[CELLS : CELLS + cells]
        self.replies = self.words[CELLS + cells :: 2]
        self.times = self.words[CELLS + cells + 1 :: 2]
        self.semaphore: _Semaphore | None = None
        self.read = 0  # how many replies
        self.is_relayed_to = False


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.sem_open.restype = ctypes.c_ssize_t
    return libc


class _Semaphore:
    """Through libc, as posix_ipc's wait replaces a signal handler's exception with its own."""

    def __init__(self, name: str, line: _Line) -> None:
        """Without a name it is the one in the line."""
        self._libc = _libc()
        address = self._libc.sem_open(name.encode(), 0) if name else line.address
        if address in (0, -1):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self._address, self._is_named = ctypes.c_void_p(address), bool(name)

    def start(self) -> None:
        if not self._is_named and self._libc.sem_init(self._address, 1, 0):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def post(self) -> None:
        self._libc.sem_post(self._address)

    def wait(self) -> None:
        if self._libc.sem_wait(self._address) and ctypes.get_errno() != errno.EINTR:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def __del__(self) -> None:
        if getattr(self, "_is_named", False):
            self._libc.sem_close(self._address)


class _Fence:
    """Python has no atomics. A post and then a wait keeps all earlier accesses before all later
    ones, also on ARM, which a wait and then a post would not."""

    def __init__(self) -> None:
        import posix_ipc  # not at the top: Windows lacks it, and must get as far as our message

        self._semaphore = posix_ipc.Semaphore(f"/shmvec{secrets.token_hex(5)}f", posix_ipc.O_CREX)
        self._semaphore.unlink()

    def cross(self) -> None:
        self._semaphore.release()
        self._semaphore.acquire()

    def __del__(self) -> None:
        if hasattr(self, "_semaphore"):
            self._semaphore.close()


class Port:
    """A worker's end. It takes over the line where its predecessor left it.

    `write_message` stores a reply's pickle under its number, and returns whether it is urgent.
    `tick` is called every few milliseconds of stepping.
    """

    def __init__(
        self,
        tally: Array,
        lines: tuple[Array, ...],
        worker: int,
        semaphore: str,
        bell: int,
        write_message: Callable[[int, object], bool],
        tick: Callable[[], None],
    ) -> None:
        self._tally, self._line = tally.data, _Line(lines[worker])
        self._all_words = [line.data for line in lines]
        self._semaphore = _Semaphore(semaphore, self._line)
        self._semaphore.start()
        after = [] if semaphore else map(_Line, lines[FAN * (worker + 1) : FAN * (worker + 2)])
        self._relays_to = [(line, _Semaphore("", line)) for line in after]
        self._fence = _Fence().cross
        self._spinner = Spinner()
        self._bell, self._write_message, self._tick = bell, write_message, tick
        self._tick_due = 0
        self._taken = self._line.words[FINISHED] = self._line.words[SENT]

    def next_request(self, stepper: Stepper | None) -> tuple[int, int] | None:
        """Return a request's number and word, or None once the pool closes.

        Steps that are within the stepper's quota are answered here instead.
        """
        line = self._line
        while self._await_request():
            self._fence()
            number, self._taken = self._taken, self._taken + 1
            word = line.requests[number % line.cells]
            for other, semaphore in self._relays_to if word & WHOLE_GROUP == WHOLE_GROUP else ():
                if other.words[ASLEEP]:
                    semaphore.post()
            if word == MESSAGE or stepper is None or stepper.quota <= 0:
                return number, word
            stepper.quota -= 1
            self.finish(stepper.writer.reply(word) if stepper.step(word) else word)
            if (now := time.monotonic_ns()) > self._tick_due:
                self._tick_due = now + TICK_NS
                self._tick()
        return None

    def publish(self, reply: object) -> None:
        """Send a ticket or a message."""
        self._send(reply, False)

    def finish(self, reply: object) -> None:
        """Send a request's last reply."""
        self._send(reply, True)

    def _send(self, reply: object, finishes: bool) -> None:
        line, words = self._line, self._line.words
        number = words[REPLIED]
        urgent = type(reply) is not int and self._write_message(number, reply)
        words[FINISHED] += finishes  # before the reply, so that who waits for it is woken after it
        line.replies[number % line.cells] = reply if type(reply) is int else MESSAGE
        line.times[number % line.cells] = time.monotonic_ns()
        self._fence()
        words[REPLIED] = number + 1
        self._fence()
        awaited = self._tally[AWAITED]  # here, the sum of all counts that the caller waits for
        is_enough = awaited and sum([each[REPLIED] for each in self._all_words]) >= awaited
        self._fence()
        if is_enough and self._tally[SPINS_ON] and not urgent:
            os.sched_yield()  # whatever its core, which Python cannot tell
        elif is_enough or urgent:
            self._tally[AWAITED] = 0  # spares the others a ring
            with contextlib.suppress(BlockingIOError):  # a full pipe is ringing already
                os.write(self._bell, _RING)

    def _has_request(self) -> bool:
        return self._line.words[SENT] > self._taken

    def _await_request(self) -> bool:
        if self._has_request() or self._spinner.wait(self._has_request):
            return True
        while not (self._has_request() or self._tally[CLOSING]):
            self._line.words[ASLEEP] = 1
            self._fence()
            if not self._has_request():
                self._semaphore.wait()
            self._line.words[ASLEEP] = 0
        return self._has_request()


class Hub:
    """The caller's end of all lines. It passes over one that is not connected."""

    def __init__(
        self,
        tally: Array,
        lines: tuple[Array, ...],
        worker_of: Array,
        bell: int,
        on_idle: Callable[[], None],
    ) -> None:
        self._tally, self._lines = tally.data, [_Line(words) for words in lines]
        self._worker_of = worker_of.tolist()
        self._bell, self._poll = bell, select.poll()
        self._poll.register(bell, select.POLLIN)
        self._fence = _Fence().cross
        self._left_some = False  # whether it has left some waking to the workers
        own = self._lines
        self._spinner = Spinner(lambda: _last_reply_time(own), on_idle)

    def connect(self, worker: int, semaphore: str | None) -> None:
        """Begin with a new worker, past what its predecessor sent. None disconnects."""
        line = self._lines[worker]
        line.read = line.words[REPLIED]
        line.semaphore = None if semaphore is None else _Semaphore(semaphore, line)
        line.is_relayed_to = semaphore == "" and worker >= FAN

    def nudge(self) -> None:
        """Wake every worker without a request."""
        for line in self._lines:
            if line.semaphore is not None:
                line.semaphore.post()

    def post(self, worker: int, word: int) -> None:
        self._post(self._lines[worker], [word])

    def post_steps(self, command: int, env_ids: Ids) -> None:
        """Ask for a step of these envs, each answered alone, or else of each whole group."""
        if env_ids is None:
            self._left_some = len(self._lines) > FAN
            for line in reversed(self._lines):
                self._post(line, [command | WHOLE_GROUP], not line.is_relayed_to)
            return
        shares: dict[int, list[int]] = {}
        for env_id in env_ids.tolist():
            shares.setdefault(self._worker_of[env_id], []).append(command | env_id)
        for worker, words in shares.items():
            self._post(self._lines[worker], words)

    def arm(self, wanted: int) -> bool:
        """Have the bell rung once `wanted` replies are unread. Return False if they are already.

        The caller may then sleep for long, so this makes good what the workers have not relayed.
        """
        for line in self._lines[FAN:] if self._left_some else ():
            if line.semaphore and line.words[ASLEEP] and line.words[SENT] != line.words[FINISHED]:
                line.semaphore.post()
        self._left_some, self._tally[SPINS_ON] = False, 0  # an interrupt may have cut a spin short
        return self._arm(wanted)

    def _arm(self, wanted: int) -> bool:
        counts = [x.read if x.semaphore else x.words[REPLIED] for x in self._lines]
        self._tally[AWAITED] = wanted and sum(counts) + wanted
        self._fence()
        return self._unread() < wanted

    def wait(self, wanted: int, spins: bool, milliseconds: int) -> bool:
        """Wait for `wanted` unread replies or the bell, and return whether either came."""
        if self._unread() >= wanted:
            return True
        if spins and self._spin(wanted):
            return True
        self._tally[SPINS_ON] = 0
        came = not self._arm(wanted)
        if not came and self._poll.poll(milliseconds):
            came = bool(os.read(self._bell, 4096))
        self._tally[AWAITED] = 0
        return came

    def take(self, table: Table) -> list[tuple[int, int, int]]:
        """Give the table each ticket, oldest first, up to the first message.

        Return the replies from there on, each as its worker, its number and its word.
        """
        stops = [line.words[REPLIED] if line.semaphore else line.read for line in self._lines]
        self._fence()
        arrivals = sorted(
            (line.times[number % line.cells], worker, number, line.replies[number % line.cells])
            for worker, line in enumerate(self._lines)
            for number in range(line.read, stops[worker])
        )
        for line, stop in zip(self._lines, stops, strict=True):
            line.read = stop
        for at, (_, worker, _, word) in enumerate(arrivals):
            if word == MESSAGE:
                return [arrival[1:] for arrival in arrivals[at:]]
            table.accept(worker, word)
        return []

    def _spin(self, wanted: int) -> bool:
        self._tally[SPINS_ON] = 1
        came = not self._arm(wanted) or self._spinner.wait(lambda: self._unread() >= wanted)
        self._tally[AWAITED] = self._tally[SPINS_ON] = 0
        return came

    def _post(self, line: _Line, words: list[int], wakes: bool = True) -> None:
        if line.semaphore is not None:
            for number, word in enumerate(words, line.words[SENT]):
                line.requests[number % line.cells] = word
            self._fence()
            line.words[SENT] += len(words)
            self._fence()
            if wakes and line.words[ASLEEP]:
                line.semaphore.post()

    def _unread(self) -> int:
        return sum([line.words[REPLIED] - line.read for line in self._lines if line.semaphore])


def _last_reply_time(lines: list[_Line]) -> int:
    return max(line.times[(line.words[REPLIED] - 1) % line.cells] for line in lines)
