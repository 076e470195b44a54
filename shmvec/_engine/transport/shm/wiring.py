"""All that the caller, the template and the workers share, and where it lies."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import mmap
import os
from collections.abc import Sequence
from typing import Final, NamedTuple

import numpy as np
import posix_ipc

from shmvec._base import machine
from shmvec._base.trees import Array
from shmvec._engine.core import Core
from shmvec._engine.core.handover import line_words
from shmvec._engine.core.words import CLOSING, PULSE, TALLY_WORDS
from shmvec._engine.transport.shm import system
from shmvec._engine.transport.shm.channel import Mailbox, mailbox_bytes
from shmvec._engine.transport.shm.system import Doorbell, Features
from shmvec._engine.worker import activity

# A worker's status words. Each has one writer and stands alone: none publishes other data.
# A worker's generation counts how often it has been started.
WANTED: Final = 0  # by the caller: the generation that should be running
STARTED: Final = 1  # by the worker: the generation whose semaphore can be opened
_EXIT: Final = 2  # by the template: the last generation that ended, and its exit code
PID: Final = 3  # by the worker
CLOSE_BEGAN: Final = 4  # by the worker: when it began to close its envs; see progress.py

_LINE = 64
_TALLY_BYTES = 8 * TALLY_WORDS
_LEAST_WORKER_BYTES = 1 << 20


class Exit(enum.IntEnum):
    """In place of an exit code."""

    NO_ROOM_TO_FORK = 256 + 253
    UNSAFE_TO_FORK = 256 + 254  # the worker was never started
    LOST_WITH_TEMPLATE = 256 + 255


class Tally:
    """The start of the control segment, which all workers share."""

    def __init__(self, control: mmap.mmap) -> None:
        self.words = np.frombuffer(control, np.int64, TALLY_WORDS)  # see core/words.py
        self.closing = self.words[CLOSING:].data
        self.pulse = self.words[PULSE:].data


class Wire(NamedTuple):
    """One worker's share. Its replacement takes it over, and counts on where it stopped."""

    env_ids: range
    room: int  # for so many envs
    line_offset: int
    offset: int  # of its block
    marks: int  # how many; see `ThreadedGroup`

    @property
    def cells(self) -> int:
        """More than can be unread: for each env two answers, an `Ended` and a row, and a few."""
        return 4 * self.room + 8

    def part_bytes(self) -> list[int]:
        mailbox = mailbox_bytes(self.cells)
        return [_LINE, mailbox, mailbox, 8 * self.marks, self.room]

    def end(self) -> int:
        return self.offset + sum(map(_whole_lines, self.part_bytes()))

    def line_in(self, control: mmap.mmap) -> Array:
        """Return the words of core/handover.py."""
        return np.frombuffer(control, np.int64, line_words(self.cells), self.line_offset)


class Block:
    """One worker's part of the control segment."""

    def __init__(self, control: mmap.mmap, wiring: Wiring, worker: int) -> None:
        wire = wiring.wires[worker]
        memory, parts = memoryview(control)[wire.offset :], []
        for size in wire.part_bytes():
            parts.append(memory[:size])
            memory = memory[_whole_lines(size) :]
        status, requests, replies, marks, self.states = parts
        self.status, self.marks = status.cast("q"), marks.cast("q")
        self.line = wire.line_in(control)
        self.requests = Mailbox(requests, wire.cells, wiring.spills[worker][0])
        self.replies = Mailbox(replies, wire.cells, wiring.spills[worker][1])

    def note_exit(self, generation: int, exit_code: int) -> None:
        self.status[_EXIT] = generation << 16 | exit_code + 256

    def last_exit(self) -> tuple[int, int]:
        """Return the last generation that ended, and its exit code."""
        generation, low = divmod(self.status[_EXIT], 1 << 16)
        return generation, low - 256

    def has_ended(self, generation: int) -> bool:
        return self.last_exit()[0] == generation

    def closing(self) -> list[int]:
        """Return the marks that show an env inside its own `close`."""
        return [mark for mark in self.marks if activity.read_mark(mark)[0] == activity.CLOSE]


@dataclasses.dataclass
class Wiring:
    """Inherited descriptors keep their numbers, so this pickles as it is.

    The control segment has the tally, a line and a block for each worker, and the cores that they
    are on.
    """

    features: Features
    core: Core
    name: str = dataclasses.field(default_factory=system.unique_name)
    caller_pid: int = dataclasses.field(default_factory=os.getpid)
    wires: list[Wire] = dataclasses.field(default_factory=list)
    spills: dict[int, Sequence[int]] = dataclasses.field(default_factory=dict)  # two for each
    num_envs: int = 0
    descriptors: set[int] = dataclasses.field(default_factory=set)
    control: int = -1
    ring: int = -1  # empty until the workers have reported their spaces
    arrays: int = -1  # see array_file.py
    relay: int = -1  # see relay.py
    free_rows: Sequence[int] = (-1, -1)  # a pipe's two ends; see pool/frames.py
    reply_bell: Doorbell = Doorbell(-1, -1)  # noqa: RUF009
    status_bell: Doorbell = Doorbell(-1, -1)  # noqa: RUF009 - a worker has started or ended

    def open(self, groups: list[range], threaded: bool, first_only: bool) -> None:
        self.make_room(1 if first_only else len(groups))
        self.control = self._own(system.new_segment(self.features))
        self.ring = self._own(system.new_segment(self.features))
        self.arrays = self._own(system.new_file(self.features))
        self.reply_bell = Doorbell(*map(self._own, Doorbell.new(self.features)))
        self.status_bell = Doorbell(*map(self._own, Doorbell.new(self.features)))
        self.free_rows = [*map(self._own, system.new_pipe())]
        self.num_envs = groups[-1].stop
        self._add_wires(groups[:1] if first_only else groups, threaded)
        if first_only:
            self.wires[0] = self.wires[0]._replace(env_ids=range(1))
        self.open_spills()

    def make_room(self, num_workers: int, bytes_each: int = 0) -> None:
        """Raise our own limit if so many more workers need that, or refuse them."""
        machine.require_room(num_workers, max(bytes_each, _LEAST_WORKER_BYTES))
        # Two files for each worker, and two more descriptors in the template, which takes our
        # limit. Where semaphores are not in /dev/shm, as on macOS, each takes one too.
        system.make_descriptor_room((4 if self.features.eventfd else 6) * num_workers + 30)
        if not (self.features.nameless_semaphores and self.core.compiled):  # the twin's fences
            system.check_semaphore_room(2 * num_workers + 1)

    def regroup(self, num_workers: int) -> None:
        """Each process does so for itself. The first worker's block stays where it is."""
        first, *others = machine.split_evenly(self.num_envs, num_workers)
        self.wires[:] = [self.wires[0]._replace(env_ids=first)]
        self._add_wires(others, threaded=False)

    def open_spills(self) -> None:
        for worker in range(len(self.spills), len(self.wires)):
            self.spills[worker] = [self._own(system.new_file(self.features)) for _ in range(2)]

    def adopt_spills(self, worker: int, spills: Sequence[int]) -> None:
        """In a process that began before the caller opened them."""
        self.spills[worker] = list(map(self._own, spills))
        for descriptor in spills:
            os.set_inheritable(descriptor, False)

    @property
    def control_bytes(self) -> int:
        return self.wires[-1].end() + 8 * (len(self.wires) + 1)

    def map_control(self) -> mmap.mmap:
        return mmap.mmap(self.control, self.control_bytes)

    def cores_in(self, control: mmap.mmap) -> memoryview:
        return memoryview(control)[self.wires[-1].end() :].cast("q")

    def passed_on(self) -> set[int]:
        return self.descriptors | {self.relay} - {-1}

    def descriptors_of(self, worker: int) -> set[int]:
        shared = {self.control, self.ring, self.arrays, *self.reply_bell, *self.status_bell}
        return shared | {self.free_rows[0], *self.spills[worker]}

    def close(self, keep: frozenset[int] | set[int] = frozenset()) -> None:
        for descriptor in self.descriptors - keep:
            self.descriptors.remove(descriptor)  # first, so that it can never be closed twice
            os.close(descriptor)

    def semaphore_name(self, worker: int, generation: int) -> str:
        """It is empty where a semaphore can lie in the worker's line."""
        return "" if self.features.nameless_semaphores else f"{self.name}q{worker:x}.{generation:x}"

    def unlink_semaphore(self, worker: int, generation: int) -> None:
        """Remove the name. The caller does so once it holds it; the template if it never did."""
        if name := self.semaphore_name(worker, generation):
            with contextlib.suppress(posix_ipc.ExistentialError):
                posix_ipc.unlink_semaphore(name)

    def _add_wires(self, groups: Sequence[range], threaded: bool) -> None:
        """The lines lie side by side, as each page costs the caller time in every step."""
        offset, wires = self.wires[-1].end() if self.wires else _TALLY_BYTES, []
        for env_ids in groups:
            wires.append(Wire(env_ids, len(env_ids), offset, 0, 1 + len(env_ids) * threaded))
            offset += _whole_lines(8 * line_words(wires[-1].cells))
        for wire in wires:
            self.wires.append(wire._replace(offset=offset))
            offset = self.wires[-1].end()

    def _own(self, descriptor: int) -> int:
        self.descriptors.add(descriptor)
        return descriptor


def _whole_lines(size: int) -> int:
    return size + -size % _LINE
