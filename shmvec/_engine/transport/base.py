"""What the pool needs from a transport."""

from __future__ import annotations

import abc
from collections.abc import Collection, Sequence
from typing import NamedTuple, TypeAlias

from shmvec._base.objects.pickling import Known
from shmvec._base.trees import Ids
from shmvec._engine.core import Core
from shmvec._engine.core.table import Table
from shmvec._engine.wire.messages import Grace, Reply, Request, Step
from shmvec._engine.wire.ring import Buffer

Events: TypeAlias = "list[tuple[int, Reply]]"  # each with its worker, oldest first


class CutOff(NamedTuple):
    """The envs whose work a close interrupted, and those that did not finish closing."""

    interrupted: Sequence[int] = ()
    unclosed: Sequence[int] = ()


class Transport(abc.ABC):
    """Carries requests to workers and replies back. Sending never waits for a busy worker."""

    shares_memory = False
    in_process = False
    inherits_factories = False
    known: Known | None = None
    free_rows: Sequence[int] = ()  # the ends of a pipe that all workers read, if there is one
    is_whole = False  # whether every worker has started, and so every replaced one has ended

    def __init__(self, core: Core, groups: list[range]) -> None:
        self.core = core
        self._set_groups(groups)

    def start(self) -> None:  # noqa: B027
        """Start the workers. If it fails halfway, `close` cleans up."""

    def start_first(self) -> None:
        """In place of `start`: start one worker, which has only the first env until `regroup`."""
        raise NotImplementedError

    def regroup(self, groups: list[range]) -> None:
        """Start the other workers. The first, which must be idle, keeps its env.

        The groups are those that this transport was made with, or else one for each env.
        """
        raise NotImplementedError

    def create_ring(self, size: int) -> Buffer:
        """Return the buffer that workers will map. Only for a transport that shares memory."""
        raise NotImplementedError

    @abc.abstractmethod
    def send(self, worker: int, request: Request) -> None: ...

    def send_steps(self, command: int, env_ids: Ids) -> None:
        """Step these envs, or each whole group, with the actions in the ring."""
        if env_ids is None:
            for worker in range(len(self.groups)):
                self.send(worker, Step(command, None))
            return
        shares: dict[int, list[int]] = {}
        for env_id in env_ids.tolist():
            shares.setdefault(self.worker_of[env_id], []).append(env_id)
        for worker, own in shares.items():
            self.send(worker, Step(command, own))

    @abc.abstractmethod
    def poll(self, table: Table, timeout: float | None, wanted: int, eager: bool) -> Events:
        """Wait for `wanted` replies, a failure or a death. It may return early, even with none.

        It may give tickets straight to the table, instead of returning them.
        An `eager` caller awaits rows, which are worth a spin that may outlast the timeout.
        """

    @abc.abstractmethod
    def busy(self, worker: int) -> bool:
        """Return whether the worker has a request to finish. No interrupt makes this wrong."""

    @abc.abstractmethod
    def activity(self, worker: int) -> list[int] | None:
        """Return the marks that are not idle, or None if the worker need not be at work."""

    def progress(self, worker: int) -> int:
        """Return a number that changes whenever the worker finishes a request."""
        return 0

    def paces(self, workers: Collection[int]) -> dict[int, float]:
        """Return the part of a core that each has, for those that wait for one another's."""
        return {}

    @abc.abstractmethod
    def replace(self, worker: int) -> None:
        """End a worker and start an empty one. Nothing more from the old one is delivered."""

    @abc.abstractmethod
    def recover(self) -> list[int]:
        """Go on after an interrupt anywhere. Return the workers that must be replaced."""

    def doorbell(self) -> int | None:
        """Return a descriptor that is readable once there is news, until the next `poll`."""
        return None

    def cancel(self, request_id: int) -> None:  # noqa: B027
        """Have the workers end a long request soon. They still answer it."""

    def wake(self) -> None:  # noqa: B027
        """From another thread or a signal handler, make a `poll` return soon."""

    def stop(self, grace: Grace) -> None:  # noqa: B027
        """Do as much of `close` as is safe in a signal handler, above any other method."""

    @abc.abstractmethod
    def close(self, grace: Grace) -> CutOff:
        """Give the envs time to close, then end the workers. It is safe to repeat."""

    def disown(self) -> None:  # noqa: B027
        """Let go in a forked child of the caller, and leave the workers alone."""

    def _set_groups(self, groups: list[range]) -> None:
        self.groups = groups
        self.worker_of = [worker for worker, group in enumerate(groups) for _ in group]
