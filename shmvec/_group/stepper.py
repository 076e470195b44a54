"""Step and reset a group's envs. This is the hot loop: per-env work here decides cheap envs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from time import monotonic
from typing import Any

from shmvec._data import pickling, protocol
from shmvec._data.actions import ActionRing, unpack
from shmvec._data.failures import Failure
from shmvec._data.protocol import (
    ACTION_SHIFT,
    HOLD_RESET,
    SLOT_MASK,
    STREAM,
    WHOLE_GROUP,
    Message,
)
from shmvec._data.ring import HOME_SLOT, Layout, Ring
from shmvec._group.activity import Activity
from shmvec._group.seat import LostEpisode, Seat
from shmvec._group.writer import RowWriter

_WHOLE = slice(None)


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
        self._plain_actions: dict[int, Any] = {}  # ours, by each order that needs no pacing
        self._writer = RowWriter(self._ring)
        self.notes = self._writer.notes
        self._activity = activity
        ring = self._ring
        # A memoryview takes a scalar several times faster than an array does.
        self._hot: tuple[Any, ...] = (self._writer, activity.mark, ring.rewards.data)
        self._flags: tuple[Any, ...] = (ring.terminated.data, ring.truncated.data, ring.first.data)
        self._started_at = activity.started_at if layout.timed else None
        self._publish = publish
        self._next_step = layout.autoreset == "NextStep"
        self._same_step = layout.autoreset == "SameStep"
        for position, seat in enumerate(seats):
            self._writer.seat(seat, seat.env_id if layout.shared else position, layout.slots)

    def step_all(self, order: int) -> Message:
        """Step every env, with its action in the ring."""
        actions = self._plain_actions.get(order)
        if actions is None:
            return self._step_seats(order, self._seats, self._all_actions(order))
        # Each env gets an action of its own. The items of a 1-D array are copies already.
        self._run(order, zip(self._seats, actions if actions.ndim == 1 else actions.copy()))  # noqa: B905
        return self._reply(self._seats, order) if self.notes else WHOLE_GROUP

    def step(self, env_ids: list[int], order: int, packed: Any) -> Message:
        """Step some envs."""
        seats = self._seats_of(env_ids)
        if packed is None:
            return self._step_seats(
                order, seats, self._actions.read(order >> ACTION_SHIFT, env_ids)
            )
        try:
            actions = unpack(packed)
        except Exception as error:
            for seat in seats:
                self._fail(seat, error, "unpickling its action")
            return self._reply(seats, order)
        return self._step_seats(order, seats, actions)

    def reset(self, env_ids: list[int], order: int, arguments: list[bytes | None]) -> Message:
        """Reset some envs, and write the last observation of those without arguments again."""
        seats, slot, writer = self._seats_of(env_ids), order & SLOT_MASK, self._writer
        writer.forget_announcements()
        publish = self._publish if order & STREAM else None
        for seat, kwargs in zip(seats, arguments, strict=True):
            try:
                info = None
                if kwargs is not None:
                    _, info = self._reset_env(seat, pickling.loads(kwargs))
                    writer.start_of_episode(seat)
                writer.observation(seat, slot, seat.obs)
                writer.info(seat, info)
            except Exception as error:
                self._fail(seat, error)
            if publish is not None and seat is not seats[-1]:
                publish(self._reply([seat], order))
        return self._reply(seats if publish is None else seats[-1:], order)

    def suit_targets(self) -> None:
        if self._writer.has_images:
            for seat in self._seats:
                self._writer.suit_targets(seat)

    def _all_actions(self, order: int) -> Iterable[Any]:
        rows = slice(self._first_id, self._first_id + len(self._seats))
        view = self._actions.view(order >> ACTION_SHIFT)
        if view is not None and self._started_at is None and not order & STREAM:
            self._plain_actions[order] = view[rows]
        return self._actions.read(order >> ACTION_SHIFT, rows)

    def _step_seats(self, order: int, seats: list[Seat], actions: Iterable[Any]) -> Message:
        publish = self._publish if order & STREAM else None
        turns: Iterator[tuple[Seat, Any]] = zip(seats, actions)  # noqa: B905 - it costs an exception
        if self._started_at is not None or (publish is not None and len(seats) > 1):
            turns = self._paced(turns, order, publish, seats[-1])
        self._run(order, turns)
        if seats is self._seats and self._shared and publish is None and not self.notes:
            return WHOLE_GROUP
        return self._reply(seats if publish is None else seats[-1:], order)

    def _paced(
        self,
        turns: Iterator[tuple[Seat, Any]],
        order: int,
        publish: Callable[[Message], None] | None,
        last: Seat,
    ) -> Iterator[tuple[Seat, Any]]:
        """Stamp the start of each turn, and publish each but the last when it has been taken."""
        started_at, finished_at = self._started_at, self._writer.finished_at
        for turn in turns:
            if started_at is not None:
                started_at[0] = monotonic()
            yield turn
            if publish is not None and (seat := turn[0]) is not last:
                if self.notes or not self._shared:
                    publish(self._reply([seat], order))
                else:
                    finished_at[seat.row] = monotonic()
                    publish(seat.env_id)

    def _run(self, order: int, turns: Iterator[tuple[Seat, Any]]) -> None:
        # Written flat on purpose. Beside real env code the caches are cold, and a call that costs
        # 0.1 us in a bare loop costs about 1 us here.
        writer, mark, rewards = self._hot
        slot = order & SLOT_MASK
        for seat, action in turns:
            try:
                if seat.reset_due:
                    mark[0] = seat.reset_mark
                    obs, info = seat.driver.reset()
                    row, (ends, cuts, firsts) = seat.row, self._flags
                    rewards[row] = 0.0
                    seat.reset_due = ends[row] = cuts[row] = False
                    seat.flagged = firsts[row] = True
                else:
                    mark[0] = seat.step_mark
                    obs, reward, terminated, truncated, info = seat.driver.step(action)
                    if type(reward) is seat.reward_type:
                        rewards[seat.row] = reward
                    else:
                        writer.reward(seat, reward)
                    if terminated or truncated:
                        row, (ends, cuts, firsts) = seat.row, self._flags
                        ends[row], cuts[row], firsts[row] = terminated, truncated, False
                        seat.flagged, seat.reset_due = True, self._next_step
                        if self._same_step and not order & HOLD_RESET:
                            obs, info = self._reset_at_once(seat, slot, obs, info)
                    elif seat.flagged:
                        row, (ends, cuts, firsts) = seat.row, self._flags
                        seat.flagged = ends[row] = cuts[row] = firsts[row] = False
                seat.obs, vectors = obs, seat.vectors
                if vectors is not None:
                    try:  # a memoryview refuses any other shape or dtype, faster than we could
                        vectors[slot][_WHOLE] = obs
                    except Exception:
                        vectors = seat.vectors = None
                if vectors is None:
                    writer.observation(seat, slot, obs)
                if not (seat.schema_id or info):
                    continue
                fields = seat.fields
                if fields is not None and type(info) is dict and len(info) == len(fields):
                    try:
                        for (known, kind, place), (key, value) in zip(fields, info.items()):  # noqa: B905
                            if type(value) is not kind or key != known:
                                break
                            place[0] = value
                        else:
                            continue
                    except ValueError:  # an int beyond 64 bits
                        pass
                writer.info(seat, info)
            except Exception as error:
                self._fail(seat, error)
        mark[0] = 0

    def _reset_at_once(self, seat: Seat, slot: int, obs: Any, info: Any) -> tuple[Any, Any]:
        """Capture the end of an episode, and return the start of the next."""
        lost = type(seat.driver) is LostEpisode
        plain = self._writer.check_final(seat, slot, obs)
        try:
            self._writer.final(seat, obs, plain, info)
        finally:  # an info that cannot be pickled must not leave the env finished
            obs, info = self._reset_env(seat, {})
        return obs, ({**(info or {}), "restarted": True} if lost else info)

    def _reset_env(self, seat: Seat, kwargs: dict[str, Any]) -> tuple[Any, Any]:
        self._activity.begin(protocol.RESET, seat.env_id)
        result = seat.driver.reset(**kwargs)
        if result is None and not self._ring.layout.checked:  # an env whose data has run out
            result = (None, {})
        if not (isinstance(result, (tuple, list)) and len(result) == 2):
            raise TypeError(f"reset() must return (observation, info), not {type(result).__name__}")
        seat.reset_due = False
        seat.obs = result[0]
        return result[0], result[1]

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
