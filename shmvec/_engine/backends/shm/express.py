"""A whole lock-step in one function, for envs so cheap that the caller's own code shows.

The caller shares a core with a worker, so each step finds its caches cold, and every call and
object on the way costs about a microsecond. This repeats what the pool and `Channel` do for the
one case where nothing is unusual, and hands any other back to them.
"""

from __future__ import annotations

from collections.abc import Callable
from os import sched_yield
from typing import Any

from numpy import ndarray

from shmvec._engine.backends.base import CALM, WORKING, Events, ExpressPlan
from shmvec._engine.backends.shm.channel import (
    ACK_SHIFT,
    CODE_MASK,
    CODE_OFFSET,
    WHOLE_GROUP_CODE,
    Channel,
)
from shmvec._engine.backends.shm.spinner import Spinner
from shmvec._engine.data.protocol import PING, QUIET, WHOLE_GROUP, Message


def express_step(
    plan: ExpressPlan,
    channels: list[Channel],
    spinner: Spinner,
    send: Callable[[int, Message], None],
) -> Callable[[Any], Any]:
    gate, view, order, choose_slot, plain, read, finish = plan
    dtype, shape, home_code = view.dtype, view.shape, (order | QUIET) + CODE_OFFSET
    arrays: Any = plain or (None,) * 4
    obs, rewards, terminated, truncated = arrays

    def step(actions: Any) -> Any:
        if type(actions) is not ndarray or actions.shape != shape or actions.dtype != dtype:
            return None
        if gate.state or spinner.rest:
            return None
        gate.state = WORKING
        view[...] = actions
        slot = choose_slot() if choose_slot else 0
        code = home_code + slot
        for channel in channels:
            channel.out_words[channel.next_out] = channel.next_in << ACK_SHIFT | code
            channel.next_out = cell = next(channel.posts)[1]
        yields = spinner.untimed if cell & 7 else 0
        for channel in channels:
            while not channel.unread_in.value:
                if yields:
                    yields -= 1
                    sched_yield()
                elif not spinner.wait((channel.unread_in,)):
                    return finish(order | slot, the_rest(channel, None))
            cell = channel.next_in
            channel.next_in = next(channel.acquires)[1]
            if channel.in_words[cell] & CODE_MASK != WHOLE_GROUP_CODE:
                return finish(order | slot, the_rest(channel, channel.message_at(cell)))
        gate.state = CALM
        if obs is None:
            return read(slot)
        return obs.copy(), rewards.copy(), terminated.copy(), truncated.copy(), {}

    def the_rest(reached: Channel, reply: Message | None) -> Events:
        """Go on from a worker whose reply is late (None) or is no plain one."""
        at = channels.index(reached)
        events: Events = [(worker, [WHOLE_GROUP]) for worker in range(at)]
        for worker, channel in enumerate(channels[at:], at):
            if worker == at and reply is not None:
                events.append((worker, [reply]))
            elif channel.unread_in.value or (
                reply is not None and spinner.wait((channel.unread_in,))
            ):
                events.append((worker, [channel.take()]))
            else:
                reply = None
                send(worker, PING)  # its quiet reply would not wake us; this one will
        return events

    return step
