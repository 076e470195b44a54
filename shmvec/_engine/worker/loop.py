"""Run `Step` and `Reset` requests on the core's stepper."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from shmvec._base.objects import pickling
from shmvec._engine.core.stepper import Plan
from shmvec._engine.core.streams import Streams
from shmvec._engine.core.words import WHOLE_GROUP, slot_of
from shmvec._engine.wire.actions import ActionViews, unpack
from shmvec._engine.wire.messages import RESTORED, Reply, Reset, Step
from shmvec._engine.wire.ring import REWARD_TYPES, Layout, Ring
from shmvec._engine.worker import activity
from shmvec._engine.worker.host import Host
from shmvec._engine.worker.member import Member
from shmvec._engine.worker.writer import RowWriter


class Loop:
    """Each request returns its last reply, and publishes earlier ones.

    Envs that a request names are answered one by one, as they finish, if the host `streams`.
    """

    def __init__(
        self,
        members: list[Member],
        layout: Layout,
        mark: memoryview,
        host: Host,
        streams: Streams | None,
    ) -> None:
        self._members, self._first_id = members, members[0].env_id
        self._mark, self._host = mark, host
        own_layout = dataclasses.replace(layout, num_envs=len(members), slots=1)
        self.ring = ring = Ring(layout, host.map_ring()) if layout.shared else Ring(own_layout)
        for position, member in enumerate(members):
            member.row = member.env_id if layout.shared else position
            member.meter, member.episodes.limit = ring.meters[member.row], layout.rebuild_every
            member.driver = member.usual_driver()
        # A private ring's single slot serves for all.
        slots = ring.observations if layout.shared else ring.observations * layout.slots
        self.writer = writer = RowWriter(ring, slots, members, mark, host)
        is_fixed = layout.observations.is_fixed
        plan = Plan(
            members=tuple(members),
            first_id=self._first_id,
            first_row=members[0].row,
            mark=np.frombuffer(mark, np.int64),
            meters=ring.meters,
            rewards=ring.rewards,
            reward_types=ring.reward_types,
            terminated=ring.terminated,
            truncated=ring.truncated,
            first=ring.first,
            has_final=ring.has_final,
            schemas=ring.info_schemas,
            observations=tuple(tuple(leaves) if is_fixed else None for leaves in slots),
            frames=tuple(ring.frames) if is_fixed and layout.queues else None,
            claims=ring.claims,
            free_rows=host.free_rows,
            kept=tuple(writer.kept) if is_fixed and writer.kept else None,
            arrivals=ring.arrivals,
            doubted=writer.doubted,
            outline=layout.observations.outline,
            finals=ring.finals,
            actions=ActionViews(ring),
            action_outline=layout.actions.outline,
            reward_kinds=REWARD_TYPES,
            formats=writer.formats,
            checked=layout.checked,
            next_step=layout.autoreset == "NextStep",
            same_step=layout.autoreset == "SameStep",
            streams=streams,
            writer=writer,
        )
        self.stepper = host.core.Stepper(plan)

    def step_word(self, word: int) -> Reply:
        self.stepper.step(word)
        return self.writer.reply(word)

    def step(self, request: Step) -> Reply:
        command, env_ids, packed = request
        stepper, members = self.stepper, self._chosen(env_ids)
        given: tuple[object, ...] = ()
        if packed is not None:
            self._mark[0] = activity.mark_of(activity.TRANSFER, members[0].env_id)
            try:
                given = tuple(unpack(packed))
            except Exception as error:
                for member in members:
                    self.writer.fail(member, error, "unpickling its action")
                self._mark[0] = activity.IDLE
                return self.writer.done(command, env_ids)
        if env_ids is None:
            stepper.step(command | WHOLE_GROUP, *([given] if given else []))
            return self.writer.reply(command | WHOLE_GROUP)
        return self._one_by_one(
            command,
            env_ids,
            lambda at: stepper.step(
                command | env_ids[at], *([given[at : at + 1]] if given else [])
            ),
        )

    def reset(self, request: Reset) -> Reply:
        command, env_ids, arguments, announces_anew = request
        members, writer = self._chosen(env_ids), self.writer
        if announces_anew:
            writer.formats.clear()
        if None in arguments:
            kept = [each for each, own in zip(members, arguments, strict=True) if own is None]
            writer.repeat(kept, slot_of(command))

        def reset_one(at: int) -> None:
            member, pickled = members[at], arguments[at]
            if pickled == RESTORED:
                writer.show_restored(member, slot_of(command))
            elif pickled is not None:
                try:
                    self._mark[0] = activity.mark_of(activity.TRANSFER, member.env_id)
                    self.stepper.reset(command | member.env_id, pickling.loads(pickled), True)
                except Exception as error:
                    writer.fail(member, error, "reset")
                self._mark[0] = activity.IDLE

        self._mark[0] = activity.IDLE
        if env_ids is not None:
            return self._one_by_one(command, env_ids, reset_one)
        for at in range(len(members)):
            reset_one(at)
        return writer.reply(command | WHOLE_GROUP)

    def _one_by_one(
        self, command: int, env_ids: Sequence[int], run: Callable[[int], object]
    ) -> Reply:
        streams = self._host.streams
        for at, env_id in enumerate(env_ids):
            run(at)
            if streams and at < len(env_ids) - 1:
                self._host.publish(self.writer.reply(command | env_id))
        if streams:
            return self.writer.reply(command | env_ids[-1])
        return self.writer.done(command, env_ids)

    def _chosen(self, env_ids: Sequence[int] | None) -> list[Member]:
        if env_ids is None:
            return self._members
        return [self._members[env_id - self._first_id] for env_id in env_ids]
