"""All that the caller, the template and the workers share, and where it lies."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from typing import Any, Final, NamedTuple

import posix_ipc

from shmvec._group.activity import Activity
from shmvec._transport.shm import system
from shmvec._transport.shm.channel import Mailbox, mailbox_bytes
from shmvec._transport.shm.system import Doorbell, Features

# A worker's status words. Each has one writer and stands alone: none publishes other data.
# A worker's generation counts how often it has been started.
WANTED: Final = 0  # by the caller: the generation that should be running
STARTED: Final = 1  # by the worker: the generation whose semaphores can be opened
EXIT: Final = 2  # by the template: the last generation that ended, and its exit code
PID: Final = 3  # by the worker, before STARTED: only ever used to move it between cores

_LINE = 64


def exit_word(generation: int, exit_code: int) -> int:
    return generation << 16 | exit_code + 256


def read_exit_word(word: int) -> tuple[int, int]:
    return word >> 16, (word & 0xFFFF) - 256


class LaneWords:
    """The start of the control segment, which all workers share. See lane.py."""

    def __init__(self, control: Any) -> None:
        self.order = memoryview(control)[:_LINE].cast("q")
        self.reported = memoryview(control)[_LINE : _LINE + 1]
        # Hints: when a worker last finished a slow step, and when workers may go home again.
        self.finished_at: Any = memoryview(control)[2 * _LINE : 3 * _LINE].cast("d")
        self.away_until: Any = memoryview(control)[3 * _LINE : 4 * _LINE].cast("d")


class Wire(NamedTuple):
    """One worker's share. Its replacement takes it over."""

    env_ids: range
    offset: int
    doorbell: Doorbell
    request_spill: int
    reply_spill: int

    @property
    def descriptors(self) -> set[int]:
        return {*self.doorbell, self.request_spill, self.reply_spill}


class Block:
    """One worker's part of the control segment."""

    def __init__(self, control: Any, wire: Wire) -> None:
        memory = memoryview(control)[wire.offset :]
        cells = _cells(wire.env_ids)
        self.status = memory[:_LINE].cast("q")
        self.activity = Activity(memory[_LINE:])
        self.requests = Mailbox(memory[2 * _LINE :], cells, wire.request_spill)
        self.replies = Mailbox(memory[2 * _LINE + mailbox_bytes(cells) :], cells, wire.reply_spill)


@dataclasses.dataclass
class Wiring:
    """Descriptors keep their numbers in every process, so this pickles as it is."""

    features: Features
    name: str = dataclasses.field(default_factory=system.unique_name)
    caller_pid: int = dataclasses.field(default_factory=os.getpid)
    wires: list[Wire] = dataclasses.field(default_factory=list)
    descriptors: set[int] = dataclasses.field(default_factory=set)
    control: int = -1
    control_bytes: int = 4 * _LINE
    ring: int = -1  # empty until the workers have reported their spaces

    def open(self, groups: list[range]) -> None:
        per_worker = 3 if self.features.eventfd else 4
        # The template needs two more for each worker, and inherits the caller's limit.
        system.check_descriptor_room((per_worker + 2) * len(groups) + 16)
        system.check_semaphore_room(3 * len(groups))
        self.control = self._own(system.new_segment(self.features))
        self.ring = self._own(system.new_segment(self.features))
        for env_ids in groups:
            doorbell = Doorbell.new(self.features)
            self.descriptors.update(doorbell)
            spills = [self._own(system.new_file(self.features)) for _ in range(2)]
            self.wires.append(Wire(env_ids, self.control_bytes, doorbell, *spills))
            self.control_bytes += 2 * _LINE + 2 * mailbox_bytes(_cells(env_ids))

    def close(self, keep: frozenset[int] | set[int] = frozenset()) -> None:
        for descriptor in self.descriptors - keep:
            self.descriptors.remove(descriptor)  # first, so that it can never be closed twice
            os.close(descriptor)

    def semaphore_names(self, worker: int, generation: int) -> list[str]:
        """Return the names of the request, reply and `done` semaphores."""
        return [f"{self.name}{end}{worker:x}.{generation:x}" for end in "qrd"]

    def unlink_semaphores(self, worker: int, generation: int) -> None:
        """Remove the names. The caller does so once it holds them; the template if it never did."""
        for name in self.semaphore_names(worker, generation):
            with contextlib.suppress(posix_ipc.ExistentialError):
                posix_ipc.unlink_semaphore(name)

    def _own(self, descriptor: int) -> int:
        self.descriptors.add(descriptor)
        return descriptor


def _cells(env_ids: range) -> int:
    """Return more than can ever be unread: a step and a rebuild per env, a call, and a few more."""
    return 2 * len(env_ids) + 8
