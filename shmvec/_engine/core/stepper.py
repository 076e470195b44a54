"""Step a group's envs and time them. The `Writer` defines how their rows are written.

stepper.c writes the usual rows itself, to the same effect. A row is usual if every value is exactly
of the kind that the ring holds, and its info has a format that the caller knows.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from time import monotonic
from typing import Any, Generic, Protocol, TypeVar

from shmvec._base.trees import Array, Outline, nest
from shmvec._engine.core import words
from shmvec._engine.core.arrays import InfoFormat
from shmvec._engine.core.streams import Streams
from shmvec._engine.core.words import WHOLE_GROUP


class Driver(Protocol):
    """An env, or what stands in for one."""

    def step(self, action: object, /) -> object: ...

    def reset(self, **kwargs: object) -> object: ...


class Seat(Protocol):
    """One env's place in its group."""

    driver: Driver
    reset_due: bool
    obs: object  # its last observation
    slot: int | None  # where that was written
    kept_row: int


_Seat = TypeVar("_Seat", bound=Seat, contravariant=True)


class Writer(Protocol[_Seat]):
    """What checks and writes the results of the envs."""

    def write_step(self, stepper: Stepper, seat: _Seat, command: int, result: object) -> None: ...

    def write_reset(self, seat: _Seat, slot: int, result: object) -> None: ...

    def fail(self, seat: _Seat, error: Exception) -> None: ...

    def reply(self, word: int) -> object: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan(Generic[_Seat]):
    """All that a stepper works on."""

    members: tuple[_Seat, ...]
    first_id: int
    first_row: int
    mark: Array
    meters: Array
    rewards: Array
    terminated: Array
    truncated: Array
    first: Array
    has_final: Array
    actions: Mapping[int, tuple[Array, ...]]  # by encoding and leaf; an entry never changes
    action_outline: Outline
    streams: Streams | None
    writer: Writer[_Seat]

    # The rest is for the usual rows of stepper.c.
    reward_types: Array
    reward_kinds: tuple[type, ...]
    schemas: Array  # for each env's info, and then for each env's final info
    formats: list[InfoFormat]
    observations: tuple[tuple[Array, ...] | None, ...]  # by slot and leaf, if all are fixed
    frames: tuple[Array, ...] | None  # the slots end to end, if rows are claimed
    claims: Array
    free_rows: int
    kept: tuple[Array, ...] | None
    arrivals: Array
    doubted: set[int]  # unless it is empty, a lent observation is written to the home slot too
    outline: Outline
    finals: Array | None  # where a final observation goes, if the ring can take it
    checked: bool  # if not, only an array may pass through the ring as an observation
    next_step: bool
    same_step: bool


class Stepper:
    """`quota` is how many more requests a `Port` may give it without asking the group."""

    def __init__(self, plan: Plan[Any]) -> None:
        self.quota = 0
        self.writer = plan.writer
        self._plan = plan

    def step(self, word: int, actions: tuple[object, ...] | None = None) -> bool:
        """Step the word's env or group, by default with the actions in the ring.

        Return whether the writer had a hand in it, as here it always has.
        """
        plan, env_id, command = self._plan, word & WHOLE_GROUP, word & ~WHOLE_GROUP
        indices = range(len(plan.members)) if env_id == WHOLE_GROUP else [env_id - plan.first_id]
        chosen = actions or [self._action(word, plan.first_row + index) for index in indices]
        for index, action in zip(indices, chosen, strict=True):
            seat = plan.members[index]
            try:
                if seat.reset_due:
                    self.reset(command | plan.first_id + index, {}, True)
                    continue
                started = self._enter(index, words.STEP_MARK)
                try:
                    result = seat.driver.step(action)
                finally:
                    self._count(index, words.STEPS, monotonic() - started)
                self.writer.write_step(self, seat, command, result)
            except Exception as error:
                self.writer.fail(seat, error)
        plan.mark[0] = 0
        return True

    def reset(self, word: int, kwargs: dict[str, object], first: bool) -> None:
        """Reset the word's env. Unless the row is a `first` one, it keeps its reward and flags."""
        plan = self._plan
        index = (word & WHOLE_GROUP) - plan.first_id
        seat, row = plan.members[index], plan.first_row + index
        if first:
            plan.rewards[row], plan.first[row] = 0.0, True
            plan.terminated[row] = plan.truncated[row] = plan.has_final[row] = False
        started = self._enter(index, words.RESET_MARK)
        try:
            result = seat.driver.reset(**kwargs)
        finally:
            self._count(index, words.RESETS, monotonic() - started)
        seat.reset_due = False
        self.writer.write_reset(seat, words.slot_of(word), result)

    def _action(self, word: int, row: int) -> object:
        """Each env gets an action of its own. The items of a 1-D array are copies already."""
        leaves = self._plan.actions[word >> words.ENCODING_SHIFT & words.ENCODING_MASK]
        values = [leaf[row] if leaf.ndim == 1 else leaf[row].copy() for leaf in leaves]
        return nest(self._plan.action_outline, iter(values))

    def _enter(self, index: int, operation: int) -> float:
        """Make ready for an env's code to run, and return the time."""
        plan = self._plan
        plan.mark[0] = (plan.first_id + index) << words.MARK_SHIFT | operation
        if plan.streams is not None:
            plan.streams.hand_to(index)
        return monotonic()

    def _count(self, index: int, at: int, seconds: float) -> None:
        meter = self._plan.meters[self._plan.first_row + index]
        meter[at] += 1.0
        meter[at + 1] += seconds
        if seconds > meter[at + 2]:
            meter[at + 2] = seconds
