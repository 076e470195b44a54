"""Step a group's envs and write their usual rows. Any other row goes to the `Writer`, whole.

A row is usual if every value is exactly of the kind that the ring holds, and its info has a format
that the caller knows. So nothing is converted here, and no code of the user's runs but the env's.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from time import monotonic
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from shmvec._core.arrays import Array, InfoFormat, put, put_info
from shmvec._core.streams import Streams
from shmvec._core.words import (
    ENCODING_SHIFT,
    HOLD_RESET,
    RESET_MARK,
    RESETS,
    STEP_MARK,
    STEPS,
    WHOLE_GROUP,
    slot_of,
)

# A space's structure: None for a leaf, or a dict or tuple of outlines.
Outline: TypeAlias = "dict[object, Outline] | tuple[Outline, ...] | None"
_FLAGS = (bool, np.bool_)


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
        self._meters = [_scalars(x) for x in plan.meters[plan.first_row :][: len(plan.members)]]

    def step(self, word: int, actions: tuple[object, ...] | None = None) -> bool:
        """Step the word's env or group, by default with the actions in the ring.

        Return whether the writer had a hand in it.
        """
        plan, env_id, command = self._plan, word & WHOLE_GROUP, word & ~WHOLE_GROUP
        start = 0 if env_id == WHOLE_GROUP else env_id - plan.first_id
        stop = len(plan.members) if env_id == WHOLE_GROUP else start + 1
        chosen = self._actions(word, start, stop) if actions is None else actions
        slot, self._unusual = slot_of(word), False
        for index, action in enumerate(chosen, start):
            seat = plan.members[index]
            try:
                if seat.reset_due:
                    self._put_scalars(plan.first_row + index, 0.0, False, False, True)
                    self._reset(index, slot, {})
                    continue
                result = self._run(index, action, None)
                if not self._put_step(index, command, slot, result):
                    self._unusual = True
                    self.writer.write_step(self, seat, command, result)
            except Exception as error:
                self._unusual = True
                self.writer.fail(seat, error)
        self._mark[0] = 0
        return self._unusual

    def reset(self, word: int, kwargs: dict[str, object], first: bool) -> None:
        """Reset the word's env. Unless the row is a `first` one, it keeps its reward and flags."""
        index = (word & WHOLE_GROUP) - self._plan.first_id
        if first:
            self._put_scalars(self._plan.first_row + index, 0.0, False, False, True)
        self._reset(index, slot_of(word), kwargs)

    def _actions(self, word: int, start: int, stop: int) -> list[object]:
        """Each env gets an action of its own. The items of a 1-D array are copies already."""
        plan = self._plan
        columns = [
            list(rows) if rows.ndim == 1 else [row.copy() for row in rows]
            for leaf in plan.actions[word >> ENCODING_SHIFT & 15]
            for rows in [leaf[plan.first_row + start : plan.first_row + stop]]
        ]
        if plan.action_outline is None:
            return columns[0]
        rows = [[column[at] for column in columns] for at in range(stop - start)]
        return [nest(plan.action_outline, iter(row)) for row in rows]

    def _run(self, index: int, action: object, kwargs: dict[str, object] | None) -> object:
        """Call the env's `step`, or given `kwargs` its `reset`, and time it."""
        plan, steps = self._plan, kwargs is None
        self._mark[0] = (plan.first_id + index) << 3 | (STEP_MARK if steps else RESET_MARK)
        if plan.streams is not None:
            plan.streams.hand_to(index)
        driver, started = plan.members[index].driver, monotonic()
        try:
            return driver.step(action) if kwargs is None else driver.reset(**kwargs)
        finally:
            seconds, meter, at = (
                monotonic() - started,
                self._meters[index],
                STEPS if steps else RESETS,
            )
            meter[at] += 1.0
            meter[at + 1] += seconds
            if seconds > meter[at + 2]:
                meter[at + 2] = seconds

    def _reset(self, index: int, slot: int, kwargs: dict[str, object]) -> None:
        seat, result = self._plan.members[index], self._run(index, None, kwargs)
        seat.reset_due = False
        if not (
            type(result) is tuple and len(result) == 2 and self._put_view(index, slot, *result)
        ):
            self._unusual = True
            self.writer.write_reset(seat, slot, result)

    def _put_step(self, index: int, command: int, slot: int, result: object) -> bool:
        if type(result) is not tuple or len(result) != 5:
            return False
        obs, reward, terminated, truncated, info = result
        plan, kind = self._plan, self._kinds.get(type(reward))
        if kind is None or type(terminated) not in _FLAGS or type(truncated) not in _FLAGS:
            return False
        row, ended = plan.first_row + index, terminated or truncated
        try:
            self._put_scalars(row, float(reward), terminated, truncated, False)
        except OverflowError:
            return False
        self._reward_types[row] = kind
        if not (ended and plan.same_step) or command & HOLD_RESET:
            usual = self._put_view(index, slot, obs, info)
            if usual and ended and plan.next_step:
                plan.members[index].reset_due = True
            return usual
        if plan.finals is None or type(obs) is not np.ndarray:
            return False
        schema_id = put_info(plan.formats, row + len(plan.rewards), info)
        if schema_id < 0 or not put(plan.finals, row, obs):
            return False
        self._schemas[row + len(plan.rewards)], self._has_final[row] = schema_id, True
        self._reset(index, slot, {})
        return True

    def _put_scalars(self, row: int, reward: float, ends: bool, cuts: bool, first: bool) -> None:
        self._rewards[row], self._terminated[row], self._truncated[row] = reward, ends, cuts
        self._first[row], self._has_final[row] = first, False

    def _put_view(self, index: int, slot: int, obs: object, info: object) -> bool:
        """Write what the env shows: its observation and its info."""
        plan = self._plan
        leaves, row = plan.observations[slot], plan.first_row + index
        if leaves is None or not (plan.checked or type(obs) is np.ndarray):
            return False
        if (schema_id := put_info(plan.formats, row, info)) < 0:
            return False
        self._schemas[row] = schema_id
        if plan.outline is None:
            usual = put(leaves[0], row, obs)
        else:
            usual = _put_tree(plan.outline, obs, iter(leaves), row)
        if usual:
            seat = plan.members[index]
            seat.obs, seat.slot = obs, slot
        return usual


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


def nest(outline: Outline, values: Iterator[object]) -> object:
    """Give a value for each leaf the structure of an outline."""
    if outline is None:
        return next(values)
    if isinstance(outline, tuple):
        return tuple([nest(child, values) for child in outline])
    return {key: nest(child, values) for key, child in outline.items()}
