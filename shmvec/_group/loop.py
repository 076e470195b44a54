"""Step and reset a group's envs. This is the hot loop: per-env work here decides cheap envs."""

from __future__ import annotations

import dataclasses
import inspect
import struct
from collections.abc import Callable, Iterable, Sequence
from time import monotonic
from typing import Any

from shmvec._data import pickling
from shmvec._data.actions import ActionRing, unpack
from shmvec._data.failures import Failure
from shmvec._data.messages import (
    ENCODING_SHIFT,
    HOLD_RESET,
    LOW_BITS,
    SLOT_MASK,
    WHOLE_GROUP,
    Done,
    Ended,
    Reply,
    Reset,
    Step,
)
from shmvec._data.ring import HOME_SLOT, Layout, Ring
from shmvec._group import activity
from shmvec._group.member import Member
from shmvec._group.writer import RowWriter

_WHOLE = slice(None)


class Loop:
    """Runs `Step` and `Reset` requests. Each returns its last reply, and publishes earlier ones.

    Envs that a request names are answered one by one, as they finish, if the transport `streams`.
    """

    def __init__(
        self,
        members: list[Member],
        layout: Layout,
        buffer: Any,
        mark: memoryview,
        publish: Callable[[Reply], None],
        streams: bool,
        packers: dict[Any, Any],
    ) -> None:
        self._members = members
        self._by_id = {member.env_id: member for member in members}
        self._rows = slice(members[0].env_id, members[-1].env_id + 1)
        self._layout = layout
        own_layout = dataclasses.replace(layout, num_envs=len(members), slots=1)
        self._ring = ring = Ring(layout, buffer) if layout.shared else Ring(own_layout)
        self._actions = ActionRing(ring)
        self._own_actions: dict[int, Any] = {}  # the group's rows, by encoding
        self._writer = RowWriter(ring, mark, packers)
        self._failures: list[Failure] = []
        self._mark = mark
        self._publish = publish
        self._streams = streams
        # A memoryview takes a scalar several times faster than an array does.
        self._rewards: Any = ring.rewards.data
        self._finished_at: Any = ring.finished_at.data
        self._flags: tuple[Any, ...] = (ring.terminated.data, ring.truncated.data, ring.first.data)
        self._next_step = layout.autoreset == "NextStep"
        self._same_step = layout.autoreset == "SameStep"
        for position, member in enumerate(members):
            self._writer.place(member, member.env_id if layout.shared else position, layout.slots)

    def step_all(self, command: int) -> Reply:
        """Step every env, with its action in the ring."""
        encoding = (command & LOW_BITS) >> ENCODING_SHIFT
        view = self._own_actions.get(encoding)
        if view is not None:
            # Each env gets an action of its own. The items of a 1-D array are copies already.
            actions = view if view.ndim == 1 else view.copy()
        else:
            actions = self._actions.read(encoding, self._rows)
            if (view := self._actions.view(encoding)) is not None:
                self._own_actions[encoding] = view[self._rows]
        self._run(command, self._members, actions, None)
        if self._writer.has_news:
            return self._done(command, None)
        return command | WHOLE_GROUP

    def step(self, request: Step) -> Reply:
        command, env_ids, packed = request
        if env_ids is None and packed is None:
            return self.step_all(command)
        members = self._chosen(env_ids)
        if packed is None:
            actions = self._actions.read((command & LOW_BITS) >> ENCODING_SHIFT, env_ids)
        else:
            self._mark[0] = activity.mark_of(activity.TRANSFER, members[0].env_id)
            try:
                actions = unpack(packed)
            except Exception as error:
                for member in members:
                    self._fail(member, error, "unpickling its action")
                self._mark[0] = activity.IDLE
                return self._done(command, env_ids)
        if env_ids is None or not self._streams:
            self._run(command, members, actions, None)
            return self._done(command, env_ids)
        self._run(command, members, actions, members[-1])
        return self._single(command, members[-1])

    def reset(self, request: Reset) -> Reply:
        command, env_ids, arguments = request
        members, slot, writer = self._chosen(env_ids), command & SLOT_MASK, self._writer
        streams = self._streams and env_ids is not None
        writer.forget_announcements(members)
        if None in arguments:
            writer.repeat([m for m, own in zip(members, arguments, strict=True) if not own], slot)
        for member, pickled in zip(members, arguments, strict=True):
            if pickled is not None:
                try:
                    self._mark[0] = activity.mark_of(activity.TRANSFER, member.env_id)
                    member.obs, info = self._reset_env(member, pickling.loads(pickled))
                    member.slot = slot
                    writer.start_of_episode(member)
                    writer.observation(member, slot, member.obs)
                    writer.info(member, info)
                except Exception as error:
                    self._fail(member, error, "reset")
            if streams and member is not members[-1]:
                self._publish(self._single(command, member))
        self._mark[0] = activity.IDLE
        return self._single(command, members[-1]) if streams else self._done(command, env_ids)

    def forget(self) -> None:
        """Forget a request that was interrupted halfway, as only an in-process one can be."""
        self._writer.take_news()
        self._failures.clear()
        for member in self._members:
            member.forget_row()

    def _run(
        self, command: int, members: list[Member], actions: Iterable[Any], last: Member | None
    ) -> None:
        """Step these envs. Given the `last`, publish each of the others as it finishes."""
        # Written flat on purpose. Beside real env code the caches are cold, and a call that costs
        # 0.1 us in a bare loop costs about 1 us here.
        writer, mark, rewards, slot = self._writer, self._mark, self._rewards, command & SLOT_MASK
        if last is not None:
            publish, finished_at, request = self._publish, self._finished_at, command & ~LOW_BITS
        then = monotonic()
        for member, action in zip(members, actions):  # noqa: B905 - checking costs an exception
            try:
                if member.reset_due:
                    mark[0], meter = member.reset_mark, member.reset_meter
                    obs, info = member.driver.reset()
                    row, (ends, cuts, firsts) = member.row, self._flags
                    rewards[row] = 0.0
                    member.reset_due = ends[row] = cuts[row] = False
                    member.flagged = firsts[row] = True
                else:
                    mark[0], meter = member.step_mark, member.step_meter
                    obs, reward, terminated, truncated, info = member.driver.step(action)
                    if type(reward) is member.reward_type:
                        rewards[member.row] = reward
                    else:
                        writer.reward(member, reward)
                    if terminated is not False or truncated is not False:
                        terminated, truncated = writer.flags(member, terminated, truncated)
                    if terminated or truncated:
                        row, (ends, cuts, firsts) = member.row, self._flags
                        ends[row], cuts[row], firsts[row] = terminated, truncated, False
                        member.flagged, member.reset_due = True, self._next_step
                        if self._same_step and not command & HOLD_RESET:
                            step = (obs, reward, terminated, truncated, info)
                            then -= member.reset_meter[1]  # the reset's time is not the step's
                            try:
                                obs, info = self._reset_at_once(command, member, step)
                            finally:
                                then += member.reset_meter[1]
                    elif member.flagged:
                        row, (ends, cuts, firsts) = member.row, self._flags
                        member.flagged = ends[row] = cuts[row] = firsts[row] = False
                member.obs, member.slot, vectors = obs, slot, member.vectors
                if vectors is not None:
                    try:  # a memoryview refuses any other shape or dtype, faster than we could
                        vectors[slot][_WHOLE] = obs
                    except Exception:
                        vectors = member.vectors = None
                if vectors is None:
                    writer.observation(member, slot, obs)
                if member.schema_id or info:
                    values = info.values() if type(info) is dict else None
                    try:
                        if values and (*info, *map(type, values)) == member.signature:
                            member.pack_info(*values)
                        else:
                            writer.info(member, info)
                    except struct.error:  # an int beyond 64 bits
                        writer.info(member, info)
            except Exception as error:
                self._fail(member, error, "reset" if mark[0] == member.reset_mark else "step")
            now = monotonic()
            spent, then = now - then, now
            meter[0] += 1.0
            meter[1] += spent
            if spent > meter[2]:
                meter[2] = spent
            if last is not None and member is not last:
                if writer.has_news:
                    publish(self._single(command, member))
                else:
                    finished_at[member.row] = now
                    publish(request | member.env_id)
        mark[0] = activity.IDLE

    def _reset_at_once(self, command: int, member: Member, step: Any) -> tuple[Any, Any]:
        """Capture the end of an episode, and return the start of the next."""
        writer, (obs, *_, info) = self._writer, step
        lost = member.driver is not member.live and "restarted" in (info or ())
        plain = writer.check_final(member, command & SLOT_MASK, obs)
        try:
            writer.final(member, obs, plain, info)
            if self._layout.restarts and not lost:
                saved = writer.dumps(member, step, "last step")
                self._publish(Ended(command & ~LOW_BITS, member.env_id, saved))
        finally:  # an info that cannot be pickled must not leave the env finished
            obs, info = self._reset_env(member, {})
        return obs, ({**(info or {}), "restarted": True} if lost else info)

    def _reset_env(self, member: Member, kwargs: dict[str, Any]) -> tuple[Any, Any]:
        self._mark[0] = member.reset_mark
        meter, started = member.reset_meter, monotonic()
        result = member.driver.reset(**kwargs)
        spent = monotonic() - started
        meter[0], meter[1], meter[2] = meter[0] + 1, meter[1] + spent, max(meter[2], spent)
        if inspect.iscoroutine(result):
            result.close()
            raise TypeError("an env whose methods are `async def` needs threaded=True")
        if result is None and not self._layout.checked:  # an env whose data has run out
            result = (None, {})
        if not (isinstance(result, (tuple, list)) and len(result) == 2):
            raise TypeError(f"reset() must return (observation, info), not {type(result).__name__}")
        member.reset_due = False
        return result[0], result[1]

    def _fail(self, member: Member, error: Exception, operation: str) -> None:
        self._writer.drop_extras(member)
        self._failures.append(Failure(member.env_id, operation, error))

    def _chosen(self, env_ids: Sequence[int] | None) -> list[Member]:
        return self._members if env_ids is None else [*map(self._by_id.__getitem__, env_ids)]

    def _single(self, command: int, member: Member) -> Reply:
        self._finished_at[member.row] = monotonic()
        if self._writer.has_news:
            return self._done(command, [member.env_id])
        return command & ~LOW_BITS | member.env_id

    def _done(self, command: int, env_ids: Sequence[int] | None) -> Reply:
        writer, copies = self._writer, []
        if not writer.has_news and env_ids is None:
            return command | WHOLE_GROUP
        if not self._layout.shared:
            members = self._chosen(env_ids)
            rows = self._ring.copy_out(HOME_SLOT, [each.row for each in members], writer.info_bytes)
            copies.append(([member.env_id for member in members], rows))
        (extras, schemas), failures, self._failures = writer.take_news(), self._failures, []
        return Done(command & ~LOW_BITS, env_ids, extras, failures, schemas, copies)
