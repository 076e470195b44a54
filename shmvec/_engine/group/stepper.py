"""Step and reset a group's envs. This is the hot loop: per-env work here decides cheap envs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Any

from numpy import ndarray

from shmvec._engine.data import pickling, protocol
from shmvec._engine.data.actions import ActionRing, unpack
from shmvec._engine.data.failures import Failure
from shmvec._engine.data.protocol import ACTION_SHIFT, HOLD_RESET, SLOT_MASK, STREAM, Message
from shmvec._engine.data.ring import HOME_SLOT, Layout, Ring
from shmvec._engine.group.activity import Activity
from shmvec._engine.group.seat import LostEpisode, Seat
from shmvec._engine.group.writer import RowWriter


class Stepper:
    """Runs STEP and RESET requests. Each returns its last reply, and publishes earlier ones."""

    def __init__(
        self,
        seats: list[Seat],
        layout: Layout,
        buffer: Any,
        activity: Activity,
        publish: Callable[[Message], None] | None,
    ) -> None:
        self._seats = seats
        self._first_id = seats[0].env_id
        self._shared = layout.shared
        own_layout = dataclasses.replace(layout, num_envs=len(seats), slots=1)
        self._ring = Ring(layout, buffer) if layout.shared else Ring(own_layout)
        self._actions = ActionRing(self._ring)
        self._group_actions: dict[int, Any] = {}
        self._writer = RowWriter(self._ring)
        self.notes = self._writer.notes
        self._activity = activity
        self._timed = layout.timed
        self._publish = publish
        self._next_step = layout.autoreset == "NextStep"
        self._same_step = layout.autoreset == "SameStep"
        for position, seat in enumerate(seats):
            self._writer.seat(seat, seat.env_id if layout.shared else position, layout.slots)

    def step_group(self, order: int) -> Message:
        """Step every env with its action in the ring."""
        view = self._group_actions.get(order)
        if view is not None:
            return self._step(self._seats, view.copy(), order)
        rows = slice(self._first_id, self._first_id + len(self._seats))
        view = self._actions.view(order >> ACTION_SHIFT)
        if view is not None:
            self._group_actions[order] = view[rows]
        return self._step(self._seats, self._actions.read(order >> ACTION_SHIFT, rows), order)

    def step(self, env_ids: list[int], order: int, packed: Any) -> Message:
        """Step some envs."""
        seats = self._seats_of(env_ids)
        if packed is None:
            return self._step(seats, self._actions.read(order >> ACTION_SHIFT, env_ids), order)
        try:
            actions = unpack(packed)
        except Exception as error:
            for seat in seats:
                self._fail(seat, error, "unpickling its action")
            return self._reply(seats, order)
        return self._step(seats, actions, order)

    def reset(self, env_ids: list[int], order: int, arguments: list[bytes | None]) -> Message:
        """Reset some envs, and write the last observation of those without arguments again."""
        seats, slot, writer = self._seats_of(env_ids), order & SLOT_MASK, self._writer
        writer.forget_announcements()
        publish = self._publish if order & STREAM else None
        for seat, kwargs in zip(seats, arguments, strict=True):
            try:
                if kwargs is None:
                    writer.observation(seat, slot, seat.obs)
                    writer.info(seat, None)
                else:
                    self._begin_episode(seat, slot, pickling.loads(kwargs))
            except Exception as error:
                self._fail(seat, error)
            if publish is not None and seat is not seats[-1]:
                publish(self._reply([seat], order))
        return self._reply(seats if publish is None else seats[-1:], order)

    def _step(self, seats: list[Seat], actions: Iterable[Any], order: int) -> Message:
        writer, mark, timed = self._writer, self._activity.mark, self._timed
        rewards, shape, dtype = writer.rewards, writer.plain_shape, writer.plain_dtype
        slot = order & SLOT_MASK
        publish = self._publish if order & STREAM else None
        for seat, action in zip(seats, actions):  # noqa: B905 - strict would cost an exception
            if timed:
                self._activity.started_at[0] = monotonic()
            mark[0] = seat.step_mark
            try:
                if seat.reset_due:
                    self._begin_episode(seat, slot, {})
                else:
                    obs, reward, terminated, truncated, info = seat.driver.step(action)
                    if type(obs) is ndarray and obs.shape == shape and obs.dtype == dtype:
                        seat.targets[slot][...] = obs
                    else:
                        writer.observation(seat, slot, obs)
                    seat.obs = obs
                    if type(reward) is seat.reward_type:
                        rewards[seat.row] = reward
                    else:
                        writer.reward(seat, reward)
                    if terminated or truncated:
                        self._end_episode(seat, order, bool(terminated), bool(truncated), info)
                    else:
                        if seat.flagged:
                            writer.flags(seat, False, False, False)
                        if info or seat.schema_id:
                            writer.info(seat, info)
            except Exception as error:
                self._fail(seat, error)
            if publish is not None and seat is not seats[-1]:
                if self.notes or not self._shared:
                    publish(self._reply([seat], order))
                else:
                    writer.finished_at[seat.row] = monotonic()
                    publish(seat.env_id)
        if seats is self._seats and self._shared and publish is None and not self.notes:
            return protocol.WHOLE_GROUP
        return self._reply(seats if publish is None else seats[-1:], order)

    def _begin_episode(self, seat: Seat, slot: int, kwargs: dict[str, Any]) -> None:
        writer = self._writer
        info = self._reset_env(seat, slot, kwargs)
        writer.flags(seat, False, False, True)
        writer.reward(seat, 0.0)
        if info or seat.schema_id:
            writer.info(seat, info)

    def _end_episode(
        self, seat: Seat, order: int, terminated: bool, truncated: bool, info: Any
    ) -> None:
        writer = self._writer
        writer.flags(seat, terminated, truncated, False)
        seat.reset_due = self._next_step
        if self._same_step and not order & HOLD_RESET:
            lost = type(seat.driver) is LostEpisode
            try:
                writer.final(seat, seat.obs, info)
            finally:  # an info that cannot be pickled must not leave the env finished
                info = self._reset_env(seat, order & SLOT_MASK, {})
            if lost:
                info = {**(info or {}), "restarted": True}
        if info or seat.schema_id:
            writer.info(seat, info)

    def _reset_env(self, seat: Seat, slot: int, kwargs: dict[str, Any]) -> Any:
        self._activity.begin(protocol.RESET, seat.env_id)
        result = seat.driver.reset(**kwargs)
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(f"reset() must return (observation, info), not {type(result).__name__}")
        seat.reset_due = False
        seat.obs = result[0]
        self._writer.observation(seat, slot, seat.obs)
        return result[1]

    def _fail(self, seat: Seat, error: Exception, operation: str | None = None) -> None:
        if operation is None:
            operation = "step" if self._activity.mark[0] == seat.step_mark else "reset"
        for note in (protocol.INFO, protocol.OBS, protocol.FINAL, protocol.REWARD):
            self.notes.pop((note, seat.env_id), None)
        self.notes[protocol.FAILURE, seat.env_id] = Failure(seat.env_id, operation, error)

    def _seats_of(self, env_ids: list[int]) -> list[Seat]:
        return [self._seats[env_id - self._first_id] for env_id in env_ids]

    def _reply(self, seats: list[Seat], order: int) -> Message:
        writer = self._writer
        if len(seats) == 1:
            writer.finished_at[seats[0].row] = monotonic()
            if self._shared and not self.notes:
                return seats[0].env_id
        notes = self.notes.copy()
        self.notes.clear()
        if not self._shared:
            rows = [seat.row for seat in seats]
            copies = self._ring.copy_out(HOME_SLOT, rows, writer.info_bytes)
            notes[protocol.COPIES, 0] = (order & SLOT_MASK, copies)
        return protocol.ROWS, [seat.env_id for seat in seats], notes
