"""Step a group's envs and write their usual rows. Any other row goes to the `Writer`, whole.

A row is usual if every value is exactly of the kind that the ring holds, and its info has a format
that the caller knows. So nothing is converted here, and no code of the user's runs but the env's.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping
from time import monotonic
from typing import Any, NamedTuple, Protocol

import numpy as np

from shmvec._base.trees import Array, Outline, nest
from shmvec._engine.core.arrays import InfoFormat, put, put_info
from shmvec._engine.core.streams import Streams
from shmvec._engine.core.words import (
    ENCODING_SHIFT,
    HOLD_RESET,
    RESET_MARK,
    RESETS,
    STEP_MARK,
    STEPS,
    WHOLE_GROUP,
    slot_of,
)

_FLAGS = frozenset({bool, np.bool_})


class Driver(Protocol):
    """An env, or what stands in for one."""

    def step(self, action: Any, /) -> object: ...

    def reset(self, **kwargs: Any) -> object: ...


class Seat(Protocol):
    """One env's place in its group."""

    driver: Driver
    reset_due: bool
    obs: object  # its last observation
    slot: int | None  # where that was written


class Writer(Protocol):
    """What deals with the rows that are not usual."""

    def write_step(self, stepper: Stepper, seat: Any, command: int, result: object) -> None: ...

    def write_reset(self, seat: Any, slot: int, result: object) -> None: ...

    def fail(self, seat: Any, error: Exception) -> None: ...

    def reply(self, word: int) -> object: ...


class Plan(NamedTuple):
    """All that a stepper works on. compiled.c reads it by position."""

    members: tuple[Seat, ...]
    first_id: int
    first_row: int
    mark: Array
    rewards: Array
    reward_types: Array
    terminated: Array
    truncated: Array
    first: Array
    has_final: Array
    meters: Array
    schemas: Array  # for each env's info, and then for each env's final info
    observations: tuple[tuple[Array, ...] | None, ...]  # by slot and leaf, if all are fixed
    outline: Outline
    finals: Array | None  # where a final observation goes, if the ring can take it
    actions: Mapping[int, tuple[Array, ...]]  # by encoding and leaf
    action_outline: Outline
    reward_kinds: tuple[type, ...]
    formats: list[InfoFormat]
    checked: bool  # if not, only an array may pass through the ring as an observation
    next_step: bool
    same_step: bool
    streams: Streams | None
    writer: Writer


class Stepper:
    """`quota` is how many more requests a `Port` may give it without asking the group."""

    def __init__(self, plan: Plan) -> None:
        self.quota = 0
        self.writer = plan.writer
        self._plan = plan
        self._unusual = False
        self._kinds = {kind: code for code, kind in enumerate(plan.reward_kinds)}
        # A memoryview takes a scalar several times faster than an array does.
        self._mark, self._rewards, self._reward_types, self._schemas = (
            _scalars(x) for x in (plan.mark, plan.rewards, plan.reward_types, plan.schemas)
        )
        self._terminated, self._truncated, self._first, self._has_final = (
            _scalars(x) for x in (plan.terminated, plan.truncated, plan.first, plan.has_final)
        )
        rows = range(plan.first_row, plan.first_row + len(plan.members))
        self._meters = [_scalars(plan.meters[row]) for row in rows]
        self._hand_to = None if plan.streams is None else plan.streams.hand_to
        # Where the observation is one flat array: by slot and env, its place.
        self._vectors = [
            [_scalars(leaves[0][row]) for row in rows]
            if leaves and plan.outline is None and leaves[0].ndim == 2
            else None
            for leaves in plan.observations
        ]

    def step(self, word: int, actions: tuple[object, ...] | None = None) -> bool:
        """Step the word's env or group, by default with the actions in the ring.

        Return whether the writer had a hand in it.
        """
        members, first_id, first_row = self._plan[:3]
        env_id, command = word & WHOLE_GROUP, word & ~WHOLE_GROUP
        start = 0 if env_id == WHOLE_GROUP else env_id - first_id
        stop = len(members) if env_id == WHOLE_GROUP else start + 1
        chosen = actions or self._actions(word, first_row + start, first_row + stop)
        slot, self._unusual = slot_of(word), False
        mark, hand_to, meters = self._mark, self._hand_to, self._meters
        for index, action in enumerate(chosen, start):
            seat = members[index]
            try:
                if seat.reset_due:
                    self.reset(command | first_id + index, {}, True)
                    continue
                mark[0] = (first_id + index) << 3 | STEP_MARK
                if hand_to is not None:
                    hand_to(index)
                started = monotonic()
                try:
                    result = seat.driver.step(action)
                finally:
                    _count(meters[index], STEPS, monotonic() - started)
                if not self._put_step(seat, index, first_row + index, command, slot, result):
                    self._unusual = True
                    self.writer.write_step(self, seat, command, result)
            except Exception as error:
                self._unusual = True
                self.writer.fail(seat, error)
        mark[0] = 0
        return self._unusual

    def reset(self, word: int, kwargs: dict[str, object], first: bool) -> None:
        """Reset the word's env. Unless the row is a `first` one, it keeps its reward and flags."""
        plan, slot = self._plan, slot_of(word)
        index = (word & WHOLE_GROUP) - plan.first_id
        seat, row = plan.members[index], plan.first_row + index
        if first:
            self._rewards[row], self._first[row] = 0.0, True
            self._terminated[row] = self._truncated[row] = self._has_final[row] = False
        self._mark[0] = (word & WHOLE_GROUP) << 3 | RESET_MARK
        if self._hand_to is not None:
            self._hand_to(index)
        started = monotonic()
        try:
            result = seat.driver.reset(**kwargs)
        finally:
            _count(self._meters[index], RESETS, monotonic() - started)
        seat.reset_due = False
        is_pair = type(result) is tuple and len(result) == 2
        if not (is_pair and self._put_view(seat, index, row, slot, *result)):  # type: ignore[misc]
            self._unusual = True
            self.writer.write_reset(seat, slot, result)

    def _actions(self, word: int, start: int, stop: int) -> Iterable[object]:
        plan = self._plan
        leaves = plan.actions[word >> ENCODING_SHIFT & 15]
        if plan.action_outline is None:
            return _copies(leaves[0], start, stop)
        columns = [_copies(leaf, start, stop) for leaf in leaves]
        rows = [[column[at] for column in columns] for at in range(stop - start)]
        return [nest(plan.action_outline, iter(row)) for row in rows]

    def _put_step(
        self, seat: Seat, index: int, row: int, command: int, slot: int, result: object
    ) -> bool:
        if type(result) is not tuple or len(result) != 5:
            return False
        obs, reward, terminated, truncated, info = result
        kind = self._kinds.get(type(reward))
        if kind is None or type(terminated) not in _FLAGS or type(truncated) not in _FLAGS:
            return False
        if type(reward) is int and abs(reward) > sys.float_info.max:
            return False
        self._rewards[row] = reward
        # Neighbouring workers share these cache lines, so an unchanged value is not written.
        if self._reward_types[row] != kind:
            self._reward_types[row] = kind
        if (
            terminated
            or truncated
            or self._terminated[row]
            or self._truncated[row]
            or self._first[row]
        ):
            self._terminated[row], self._truncated[row] = terminated, truncated
            self._first[row] = self._has_final[row] = False
        if not (terminated or truncated):
            return self._put_view(seat, index, row, slot, obs, info)
        plan = self._plan
        if not plan.same_step or command & HOLD_RESET:
            written = self._put_view(seat, index, row, slot, obs, info)
            seat.reset_due = written and plan.next_step
            return written
        if plan.finals is None or type(obs) is not np.ndarray:
            return False
        schema_id = put_info(plan.formats, row + len(plan.rewards), info)
        if schema_id < 0 or not put(plan.finals, row, obs):
            return False
        self._schemas[row + len(plan.rewards)], self._has_final[row] = schema_id, True
        self.reset(command | plan.first_id + index, {}, False)
        return True

    def _put_view(self, seat: Seat, index: int, row: int, slot: int, obs: Any, info: Any) -> bool:
        """Write what the env shows: its observation and its info."""
        is_empty = type(info) is dict and not info
        if (schema_id := 0 if is_empty else put_info(self._plan.formats, row, info)) < 0:
            return False
        if self._schemas[row] != schema_id:
            self._schemas[row] = schema_id
        if (vectors := self._vectors[slot]) and type(obs) is np.ndarray:
            try:
                vectors[index][:] = obs  # it refuses any other shape or dtype
            except (TypeError, ValueError, NotImplementedError):
                return False
        else:
            leaves = self._plan.observations[slot]
            if leaves is None or not (self._plan.checked or type(obs) is np.ndarray):
                return False
            if not _put_tree(self._plan.outline, obs, iter(leaves), row):
                return False
        seat.obs, seat.slot = obs, slot
        return True


def _count(meter: Any, at: int, seconds: float) -> None:
    meter[at] += 1.0
    meter[at + 1] += seconds
    if seconds > meter[at + 2]:
        meter[at + 2] = seconds


def _copies(leaf: Array, start: int, stop: int) -> list[object]:
    """Each env gets an action of its own. The items of a 1-D array are copies already."""
    if leaf.ndim == 1:
        return [leaf[row] for row in range(start, stop)]
    return [leaf[row].copy() for row in range(start, stop)]


def _scalars(array: Array) -> Any:
    return array.data


def _put_tree(outline: Outline, value: Any, leaves: Iterator[Array], row: int) -> bool:
    if outline is None:
        return put(next(leaves), row, value)
    if type(value) is not (tuple if isinstance(outline, tuple) else dict):
        return False
    if isinstance(outline, tuple):
        return len(value) == len(outline) and all(
            _put_tree(child, item, leaves, row) for child, item in zip(outline, value, strict=True)
        )
    items: Any = value
    return all(
        key in items and _put_tree(child, items[key], leaves, row) for key, child in outline.items()
    )
