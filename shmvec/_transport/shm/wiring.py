"""All that the caller, the template and the workers share, and where it lies."""

from __future__ import annotations

import contextlib
import dataclasses
import mmap
import os
from typing import Final, NamedTuple

import numpy as np
import posix_ipc

from shmvec._core import Core
from shmvec._core.arrays import Array
from shmvec._core.wire import line_words
from shmvec._core.words import CLOSING, TALLY_WORDS
from shmvec._group import activity
from shmvec._transport.shm import system
from shmvec._transport.shm.channel import Mailbox, mailbox_bytes
from shmvec._transport.shm.system import Doorbell, Features

# A worker's status words. Each has one writer and stands alone: none publishes other data.
# A worker's generation counts how often it has been started.
WANTED: Final = 0  # by the caller: the generation that should be running
STARTED: Final = 1  # by the worker: the generation whose semaphore can be opened
EXIT: Final = 2  # by the template: the last generation that ended, and its exit code

# In place of an exit code.
UNSAFE_TO_FORK: Final = 256 + 254  # the worker was never started
LOST_WITH_TEMPLATE: Final = 256 + 255

_LINE = 64


def exit_word(generation: int, exit_code: int) -> int:
    return generation << 16 | exit_code + 256


def read_exit_word(word: int) -> tuple[int, int]:
    return word >> 16, (word & 0xFFFF) - 256


class Tally:
    """The start of the control segment, which all workers share."""

    def __init__(self, control: mmap.mmap, num_workers: int) -> None:
        self.words = np.frombuffer(control, np.int64, TALLY_WORDS)  # see _core/words.py
        self.closing = self.words[CLOSING:].data
        self.cores = memoryview(control)[8 * TALLY_WORDS :][: 8 * num_workers + 8].cast("q")


def _tally_bytes(num_workers: int) -> int:
    return _whole_lines(8 * (TALLY_WORDS + num_workers + 1))


class Wire(NamedTuple):
    """One worker's share. Its replacement takes it over, and counts on where it stopped."""

    env_ids: range
    offset: int
    request_spill: int
    reply_spill: int
    marks: int  # how many; see `ThreadedGroup`

    def line_in(self, control: mmap.mmap) -> Array:
        """Return the words of _core/wire.py, which follow the status words."""
        count = line_words(_cells(self.env_ids))
        return np.frombuffer(control, np.int64, count, self.offset + _LINE)


class Block:
    """One worker's part of the control segment."""

    def __init__(self, control: mmap.mmap, wire: Wire) -> None:
        cells, memory, parts = _cells(wire.env_ids), memoryview(control)[wire.offset :], []
        for size in _part_bytes(wire.env_ids, wire.marks):
            parts.append(memory[:size])
            memory = memory[_whole_lines(size) :]
        status, _, requests, replies, marks, self.states = parts
        self.status, self.marks = status.cast("q"), marks.cast("q")
        self.line = wire.line_in(control)
        self.requests = Mailbox(requests, cells, wire.request_spill)
        self.replies = Mailbox(replies, cells, wire.reply_spill)

    def closing(self) -> list[int]:
        """Return the marks that show an env inside its own `close`."""
        return [mark for mark in self.marks if activity.read_mark(mark)[0] == activity.CLOSE]


@dataclasses.dataclass
class Wiring:
    """Descriptors keep their numbers in every process, so this pickles as it is."""

    features: Features
    core: Core
    name: str = dataclasses.field(default_factory=system.unique_name)
    caller_pid: int = dataclasses.field(default_factory=os.getpid)
    wires: list[Wire] = dataclasses.field(default_factory=list)
    descriptors: set[int] = dataclasses.field(default_factory=set)
    control: int = -1
    control_bytes: int = 0
    ring: int = -1  # empty until the workers have reported their spaces
    arrays: int = -1  # see _inherit/array_file.py
    relay: int = -1  # see _processes/relay.py
    reply_bell: Doorbell = Doorbell(-1, -1)  # noqa: RUF009
    status_bell: Doorbell = Doorbell(-1, -1)  # noqa: RUF009 - a worker has started or ended

    def open(self, groups: list[range], threaded: bool) -> None:
        check_room(len(groups), self.features)
        self.control = self._own(system.new_segment(self.features))
        self.ring = self._own(system.new_segment(self.features))
        self.arrays = self._own(system.new_file(self.features))
        self.reply_bell = Doorbell(*map(self._own, Doorbell.new(self.features)))
        self.status_bell = Doorbell(*map(self._own, Doorbell.new(self.features)))
        self.control_bytes = _tally_bytes(len(groups))
        for env_ids in groups:
            spills = [self._own(system.new_file(self.features)) for _ in range(2)]
            marks = 1 + len(env_ids) * threaded
            self.wires.append(Wire(env_ids, self.control_bytes, spills[0], spills[1], marks))
            self.control_bytes += sum(map(_whole_lines, _part_bytes(env_ids, marks)))

    def passed_on(self) -> set[int]:
        return self.descriptors | {self.relay} - {-1}

    def descriptors_of(self, worker: int) -> set[int]:
        wire = self.wires[worker]
        shared = {self.control, self.ring, self.arrays, *self.reply_bell, *self.status_bell}
        return shared | {wire.request_spill, wire.reply_spill}

    def close(self, keep: frozenset[int] | set[int] = frozenset()) -> None:
        for descriptor in self.descriptors - keep:
            self.descriptors.remove(descriptor)  # first, so that it can never be closed twice
            os.close(descriptor)

    def semaphore_name(self, worker: int, generation: int) -> str:
        return f"{self.name}q{worker:x}.{generation:x}"

    def unlink_semaphore(self, worker: int, generation: int) -> None:
        """Remove the name. The caller does so once it holds it; the template if it never did."""
        with contextlib.suppress(posix_ipc.ExistentialError):
            posix_ipc.unlink_semaphore(self.semaphore_name(worker, generation))

    def _own(self, descriptor: int) -> int:
        self.descriptors.add(descriptor)
        return descriptor


def check_room(num_workers: int, features: Features) -> None:
    # Two files for each worker, and two descriptors in the template, which inherits our limit.
    # Where semaphores are not in /dev/shm, as on macOS, each takes one too.
    system.check_descriptor_room((4 if features.eventfd else 6) * num_workers + 28)
    system.check_semaphore_room(2 * num_workers + 1)


def _cells(env_ids: range) -> int:
    """Return more than can be unread: for each env two answers, an `Ended` and a row, and a few."""
    return 4 * len(env_ids) + 8


def _part_bytes(env_ids: range, marks: int) -> list[int]:
    cells = _cells(env_ids)
    return [_LINE, 8 * line_words(cells), *[mailbox_bytes(cells)] * 2, 8 * marks, len(env_ids)]


def _whole_lines(size: int) -> int:
    return size + -size % _LINE
