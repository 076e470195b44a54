"""All that the caller, the template and the workers share, and where it lies."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from typing import Any, Final, NamedTuple

import posix_ipc

from shmvec._group import activity
from shmvec._transport.shm import system
from shmvec._transport.shm.channel import Mailbox, mailbox_bytes
from shmvec._transport.shm.system import Doorbell, Features

# A worker's status words. Each has one writer and stands alone: none publishes other data.
# A worker's generation counts how often it has been started.
WANTED: Final = 0  # by the caller: the generation that should be running
STARTED: Final = 1  # by the worker: the generation whose semaphores can be opened
EXIT: Final = 2  # by the template: the last generation that ended, and its exit code

_LINE = 64


def exit_word(generation: int, exit_code: int) -> int:
    return generation << 16 | exit_code + 256


def read_exit_word(word: int) -> tuple[int, int]:
    return word >> 16, (word & 0xFFFF) - 256


class Tally:
    """The start of the control segment, which all workers share. See `Server.publish`."""

    def __init__(self, control: Any, num_workers: int) -> None:
        words = memoryview(control)[: _tally_bytes(num_workers)].cast("q")
        self.awaited = words[0:1]  # by the caller: the sum of `replies` that it sleeps until, or 0
        self.closing = words[1:2]  # by the caller: the next post is no request, but the end
        # By any worker: when a request was last finished. It only steers the spin.
        self.finished_at: Any = memoryview(control)[_LINE : _LINE + 8].cast("d")
        self.replies = words[_LINE // 8 + 1 :][:num_workers]  # by each worker: how many it has sent
        self.cores = words[-num_workers - 1 :]  # see cores.py


def _tally_bytes(num_workers: int) -> int:
    return _LINE + 2 * (num_workers // 8 + 1) * _LINE


class Wire(NamedTuple):
    """One worker's share. Its replacement takes it over, and counts on where it stopped."""

    env_ids: range
    offset: int
    request_spill: int
    reply_spill: int
    marks: int  # how many; see `ThreadedGroup`


class Block:
    """One worker's part of the control segment."""

    def __init__(self, control: Any, wire: Wire) -> None:
        memory = memoryview(control)[wire.offset :]
        cells = _cells(wire.env_ids)
        self.status = memory[:_LINE].cast("q")
        self.sent = memory[_LINE:][:8].cast("q")  # by the caller: requests
        self.finished = memory[2 * _LINE :][:8].cast("q")  # by the worker: requests
        self.requests = Mailbox(memory[3 * _LINE :], cells, wire.request_spill)
        rest = memory[3 * _LINE + 2 * mailbox_bytes(cells) :]
        self.marks = rest[: 8 * wire.marks].cast("q")
        self.states = rest[8 * wire.marks :][: len(wire.env_ids)]
        self.replies = Mailbox(memory[3 * _LINE + mailbox_bytes(cells) :], cells, wire.reply_spill)

    def closing(self) -> list[int]:
        """Return the marks that show an env inside its own `close`."""
        return [mark for mark in self.marks if activity.read_mark(mark)[0] == activity.CLOSE]


@dataclasses.dataclass
class Wiring:
    """Descriptors keep their numbers in every process, so this pickles as it is."""

    features: Features
    name: str = dataclasses.field(default_factory=system.unique_name)
    caller_pid: int = dataclasses.field(default_factory=os.getpid)
    wires: list[Wire] = dataclasses.field(default_factory=list)
    descriptors: set[int] = dataclasses.field(default_factory=set)
    control: int = -1
    control_bytes: int = 0
    ring: int = -1  # empty until the workers have reported their spaces
    arrays: int = -1  # see bundle.py
    relay: int = -1  # see relay.py
    reply_bell: Doorbell = Doorbell(-1, -1)  # noqa: RUF009
    status_bell: Doorbell = Doorbell(-1, -1)  # noqa: RUF009 - a worker has started or ended

    def open(self, groups: list[range], threaded: bool) -> None:
        # Two files for each worker, and two descriptors in the template, which inherits our limit.
        # Where semaphores are not in /dev/shm, as on macOS, each takes one too.
        per_worker = 4 if self.features.eventfd else 6
        system.check_descriptor_room(per_worker * len(groups) + 28)
        system.check_semaphore_room(2 * len(groups) + 1)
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
            self.control_bytes += 3 * _LINE + 2 * mailbox_bytes(_cells(env_ids))
            self.control_bytes += ((8 * marks + len(env_ids)) // _LINE + 1) * _LINE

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

    def semaphore_names(self, worker: int, generation: int) -> list[str]:
        """Return the names of the request and reply semaphores."""
        return [f"{self.name}{end}{worker:x}.{generation:x}" for end in "qr"]

    def unlink_semaphores(self, worker: int, generation: int) -> None:
        """Remove the names. The caller does so once it holds them; the template if it never did."""
        for name in self.semaphore_names(worker, generation):
            with contextlib.suppress(posix_ipc.ExistentialError):
                posix_ipc.unlink_semaphore(name)

    def _own(self, descriptor: int) -> int:
        self.descriptors.add(descriptor)
        return descriptor


def _cells(env_ids: range) -> int:
    """Return more than can be unread: for each env a rebuild, an `Ended` and a row, and a few."""
    return 3 * len(env_ids) + 8
