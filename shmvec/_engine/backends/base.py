"""What the pool needs from a back end."""

from __future__ import annotations

import abc
import itertools
from typing import Any, TypeAlias

from shmvec._engine.data.protocol import Message

Events: TypeAlias = "list[tuple[int, list[Any]]]"  # a worker, and its replies in order


class Backend(abc.ABC):
    """Carries requests to workers and replies back. `send` never waits for a busy worker."""

    shares_memory = False
    in_process = False
    inherits_factories = False

    def __init__(self, groups: list[range]) -> None:
        self.groups = groups
        self.busy: set[int] = set()  # workers whose replies have not all been polled

    def start(self) -> None:  # noqa: B027
        """Start the workers. If it fails halfway, `close` cleans up."""

    def disown(self) -> None:  # noqa: B027
        """Let go in a forked child of the caller, and leave the workers alone."""

    def create_ring(self, size: int) -> Any:
        """Return the buffer that workers will map. Only for a back end that shares memory."""
        raise NotImplementedError

    @abc.abstractmethod
    def send(self, worker: int, request: Message) -> None: ...

    @abc.abstractmethod
    def poll(self, timeout: float | None) -> Events:
        """Wait for replies. It may return early with none. A death is a last reply, EXITED."""

    def step_groups(self, order: int) -> Events | None:
        """Send `order` to every worker, all of them idle.

        Return None if each has already answered WHOLE_GROUP. Otherwise return the replies taken
        so far; the rest come through `poll`.
        """
        for worker in range(len(self.groups)):
            self.send(worker, order)
        return []

    @abc.abstractmethod
    def activity(self, worker: int) -> tuple[int, float]:
        """Return the worker's activity mark, and for how many seconds it has stood."""

    @abc.abstractmethod
    def replace(self, worker: int) -> None:
        """End a worker and start an empty one. Nothing more from the old one is delivered."""

    @abc.abstractmethod
    def recover(self) -> list[int]:
        """Make `busy` true again after an interrupt anywhere. Return the workers to replace."""

    @abc.abstractmethod
    def close(self, grace: float) -> None:
        """Give the envs `grace` seconds to close, then end the workers. It is safe to repeat."""


def split_evenly(num_envs: int, num_workers: int) -> list[range]:
    """Return consecutive groups whose sizes differ by one at most."""
    size, larger = divmod(num_envs, num_workers)
    bounds = [worker * size + min(worker, larger) for worker in range(num_workers + 1)]
    return [range(start, stop) for start, stop in itertools.pairwise(bounds)]
