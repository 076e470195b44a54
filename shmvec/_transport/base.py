"""What the pool needs from a back end."""

from __future__ import annotations

import abc
import itertools
from collections.abc import Callable, Iterator
from typing import Any, Final, NamedTuple, TypeAlias

from shmvec._data.protocol import Message
from shmvec._data.trees import Array

Events: TypeAlias = "list[tuple[int, list[Any]]]"  # a worker, and its replies in order

# The states of a pool.
CALM: Final = 0  # idle and sound, so that the next lock-step needs no checks
OPEN: Final = 1
IN_LANE: Final = 2  # a lock-step is under way, and only the lane knows of it
WORKING: Final = 3
CLOSED: Final = 4


class Gate:
    """A pool's state, apart from the pool so that a shortcut does not keep the pool alive."""

    __slots__ = ("state",)

    def __init__(self) -> None:
        self.state: int = OPEN


class ExpressPlan(NamedTuple):
    gate: Gate
    actions: Array  # their place in the ring
    order: int  # without its slot
    choose_slot: Callable[[], int] | None  # None means the home slot
    plain: tuple[Array, Array, Array, Array] | None  # the whole result, if copying these is all
    read: Callable[[int], Any]  # otherwise, the result from a slot
    finish: Callable[[int, Events], Any]  # takes over, given the order and the replies so far


class Lane(abc.ABC):
    """A faster way to give every worker the same bare order, while all of them are idle.

    Until `collect` or `leave` has returned, the back end's `busy` does not show the step.
    """

    @abc.abstractmethod
    def starter(self, order: int) -> Iterator[Any]:
        """Return an iterator whose `next` starts a step. No interrupt can split that."""

    @abc.abstractmethod
    def collect(self) -> Events | None:
        """Wait briefly. Return None if every reply was WHOLE_GROUP, or else do as `leave`."""

    @abc.abstractmethod
    def leave(self) -> Events:
        """Return the replies so far. The rest come through `poll`."""

    @abc.abstractmethod
    def express(self, plan: ExpressPlan) -> Callable[[Any], Any]:
        """Return a whole lock-step of a calm pool as one function.

        It takes the actions and returns the step's result, or None if it has done nothing.
        """


class Backend(abc.ABC):
    """Carries requests to workers and replies back. `send` never waits for a busy worker."""

    shares_memory = False
    in_process = False
    inherits_factories = False
    lane: Lane | None = None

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
