"""What the pool needs from a transport."""

from __future__ import annotations

import abc
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from shmvec._data.messages import Grace, Message, Reply, Request, Step
from shmvec._data.pickling import Known

# A worker, its tickets in order, and its other replies in order.
Events: TypeAlias = "list[tuple[int, Sequence[int], Sequence[Message]]]"


class CutOff(NamedTuple):
    """The envs whose work a close interrupted, and those that did not finish closing."""

    interrupted: Sequence[int] = ()
    unclosed: Sequence[int] = ()


class Threads(NamedTuple):
    """Asks for a thread for each env."""

    max_concurrency: int | None

    def permits(self, worker: int, num_workers: int) -> int | None:
        """Return how many of a worker's envs may run at once. `Throttle` does the rest."""
        limit = self.max_concurrency
        return limit and max(len(split_evenly(limit, num_workers)[worker]), 1)


class Transport(abc.ABC):
    """Carries requests to workers and replies back. Sending never waits for a busy worker."""

    shares_memory = False
    in_process = False
    inherits_factories = False
    known: Known | None = None

    def __init__(self, groups: list[range]) -> None:
        self.groups = groups

    def start(self) -> None:  # noqa: B027
        """Start the workers. If it fails halfway, `close` cleans up."""

    def create_ring(self, size: int) -> Any:
        """Return the buffer that workers will map. Only for a transport that shares memory."""
        raise NotImplementedError

    @abc.abstractmethod
    def send(self, worker: int, request: Request) -> None: ...

    def send_all(self, command: int) -> None:
        """Have every worker step its whole group, with the actions in the ring."""
        for worker in range(len(self.groups)):
            self.send(worker, Step(command, None))

    def send_steps(self, command: int, shares: dict[int, list[int]]) -> None:
        """Have each of these workers step some of its envs, with the actions in the ring."""
        for worker, env_ids in shares.items():
            self.send(worker, Step(command, env_ids))

    def barrier(self, command: int) -> int:
        """Wait briefly for a `send_all`, and take the workers' replies while each is a bare ticket.

        Return how many workers, from the first, have so answered. `poll` finds the rest.
        """
        return 0

    def step_all(self, command: int) -> int:
        self.send_all(command)
        return self.barrier(command)

    @abc.abstractmethod
    def poll(self, timeout: float | None, wanted: int = 1, eager: bool = False) -> Events:
        """Wait for `wanted` replies, a failure or a death. It may return early, even with none.

        An `eager` caller has nothing else under way, so that a quick answer is worth a spin.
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

    @abc.abstractmethod
    def replace(self, worker: int) -> None:
        """End a worker and start an empty one. Nothing more from the old one is delivered."""

    @abc.abstractmethod
    def recover(self) -> list[int]:
        """Go on after an interrupt anywhere. Return the workers that must be replaced."""

    def wake(self) -> None:  # noqa: B027
        """From another thread or a signal handler, make a `poll` return soon."""

    def stop(self, grace: Grace) -> None:  # noqa: B027
        """Do as much of `close` as is safe in a signal handler, above any other method."""

    @abc.abstractmethod
    def close(self, grace: Grace) -> CutOff:
        """Give the envs time to close, then end the workers. It is safe to repeat."""

    def disown(self) -> None:  # noqa: B027
        """Let go in a forked child of the caller, and leave the workers alone."""


def sorted_replies(worker: int, replies: list[Reply]) -> tuple[int, list[int], list[Message]]:
    tickets = [reply for reply in replies if isinstance(reply, int)]
    return worker, tickets, [reply for reply in replies if not isinstance(reply, int)]


def split_evenly(num_envs: int, num_workers: int) -> list[range]:
    """Return consecutive groups whose sizes differ by one at most."""
    size, larger = divmod(num_envs, num_workers)
    bounds = [worker * size + min(worker, larger) for worker in range(num_workers + 1)]
    return [range(start, stop) for start, stop in itertools.pairwise(bounds)]
