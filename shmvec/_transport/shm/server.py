"""A worker's loop: wait for a request, run it, and reply."""

from __future__ import annotations

from collections.abc import Callable
from os import sched_yield
from time import monotonic
from typing import Any

import posix_ipc

from shmvec._data.protocol import CLOSE, PING, REPORT, WHOLE_GROUP, Message
from shmvec._group.group import Group
from shmvec._transport.shm.channel import ACK_SHIFT, CODE_OFFSET, Channel
from shmvec._transport.shm.home_core import HomeCore
from shmvec._transport.shm.lane import ORDER_MASK
from shmvec._transport.shm.spinner import Spinner
from shmvec._transport.shm.system import Doorbell
from shmvec._transport.shm.wiring import LaneWords

# Quick requests are served in haste. Only now and then does a worker time its wait, look which
# core it is on, and probe its envs. For slow ones it does so every time.
_LOOK_SECONDS = 0.004
_SLOW_SECONDS = 0.0007


class Server:
    """Wake-up rule: post, then ring unless an earlier reply is still unread.

    The caller silences the doorbell first, then takes replies until it sees none. If an earlier
    reply is unread after our post, the caller has yet to take it, and so will see ours too.
    """

    def __init__(
        self,
        channel: Channel,
        requests: Any,
        done: Any,
        lane: LaneWords,
        doorbell: Doorbell,
        spinner: Spinner,
        home: HomeCore,
    ) -> None:
        self._channel = channel
        self._requests = requests
        self._done = done
        self._lane = lane
        self._first_word = lane.order[0]  # read before the caller learns that we have started
        self._ring = doorbell.ring
        self._spinner = spinner
        self._home = home
        self._finished = 0
        self._looked_at = 0.0

    def publish(self, reply: Message) -> None:
        channel = self._channel
        if type(reply) is int:
            channel.out_words[channel.next_out] = self._finished << ACK_SHIFT | reply + CODE_OFFSET
            channel.next_out = next(channel.posts)[1]
        else:
            channel.put(reply, self._finished)
        if channel.unread_out.value <= 1:
            self._ring()

    def serve(self, group: Group) -> None:
        # Flat, and all in locals, for the reason given in `ShmLane.express`.
        channel, order_word = self._channel, self._lane.order
        unread, acquire, post_done = channel.unread_in, self._requests.acquire, self._done.release
        step_all: Callable[[int], Message] = group.handle
        seen, served, hasty = self._first_word, 0, 0
        reply: Message = PING  # to the last lane step, unless it is in the mailbox
        while True:
            served += 1
            if served <= hasty and not unread.value:
                sched_yield()
                if not (unread.value or self._spin_untimed()):
                    hasty = 0
            if served > hasty:
                served, hasty = 0, self._look_and_spin(served)
            try:
                acquire()
            except posix_ipc.SignalError:  # a handler that an env installed has run
                continue
            word = order_word[0]
            if word == seen:
                if not self._answer(group, reply):
                    return
                continue
            seen = word
            if served:
                reply = step_all(word & ORDER_MASK)
            else:
                reply, step_all = group.handle(word & ORDER_MASK), group.step_all
                self._lane.finished_at[0] = monotonic()
            if reply != WHOLE_GROUP:
                channel.forget_sent()
                channel.put(reply, self._finished)
                self._lane.reported[0] = 1
                reply = PING
            post_done()

    def _answer(self, group: Group, lane_reply: Message) -> bool:
        """Answer the next request in the mailbox. Return False if that is CLOSE."""
        request = self._channel.read_acquired()
        if request in (PING, REPORT):
            self._leave_lane(lane_reply if request == REPORT else PING)
        elif type(request) is tuple and request[0] == CLOSE:
            return False
        else:
            reply = group.handle(request)
            self._finished = self._channel.next_in
            self.publish(reply)
        return True

    def _spin_untimed(self) -> bool:
        requests, yields = self._requests, self._spinner.untimed
        while yields:
            sched_yield()
            if requests.value:
                return True
            yields -= 1
        return False

    def _look_and_spin(self, served: int) -> int:
        """Return how many requests to serve in haste, given how many came since the last look."""
        self._home.go_back()
        now = monotonic()
        each, self._looked_at = (now - self._looked_at) / served, now
        if not self._channel.unread_in.value:
            self._spinner.wait((self._requests,))
        if each > _SLOW_SECONDS:
            return 0
        return min(int(_LOOK_SECONDS / (each + 1e-9)), self._spinner.untimed)

    def _leave_lane(self, reply: Message) -> None:
        channel = self._channel
        if channel.unread_in is self._requests and self._done.value:
            self._done.acquire()
        self._finished = channel.next_in
        channel.put(reply, self._finished)
        self._ring()  # nobody rang for a reply that is unread before this one
