"""A worker's loop: wait for a request, run it, and reply."""

from __future__ import annotations

from os import sched_yield
from time import monotonic
from typing import Any

import posix_ipc

from shmvec._engine.backends.shm.channel import ACK_SHIFT, CODE_OFFSET, Channel
from shmvec._engine.backends.shm.home_core import HomeCore
from shmvec._engine.backends.shm.lane import ORDER_MASK
from shmvec._engine.backends.shm.spinner import Spinner
from shmvec._engine.backends.shm.system import Doorbell
from shmvec._engine.backends.shm.wiring import LaneWords
from shmvec._engine.data.protocol import CLOSE, PING, REPORT, WHOLE_GROUP, Message
from shmvec._engine.group.group import Group

_LOOK_SECONDS = 0.002  # about how often a busy worker looks at its core and times a wait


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
        self._looked_at, self._yields = 0.0, 0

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
        channel, order_word = self._channel, self._lane.order
        unread, acquire, post_done = channel.unread_in, self._requests.acquire, self._done.release
        seen, yields = self._first_word, 0
        reply: Message = PING  # to the last lane step
        while True:
            yields -= 1
            while yields > 0 and not unread.value:
                yields -= 1
                sched_yield()
            if not (hasty := yields > 0):
                yields = self._spin()
            try:
                acquire()
            except posix_ipc.SignalError:  # a handler that an env installed has run
                continue
            word = order_word[0]
            if word != seen:
                seen = word
                if hasty:
                    reply = group.step_all(word & ORDER_MASK)
                else:
                    reply = group.handle(word & ORDER_MASK)
                    self._lane.finished_at[0] = monotonic()
                if reply != WHOLE_GROUP:
                    channel.forget_sent()
                    channel.put(reply, self._finished)
                    self._lane.reported[0] = 1
                    reply = PING
                post_done()
                continue
            request = channel.read_acquired()
            if request in (PING, REPORT):
                self._leave_lane(reply if request == REPORT else PING)
            elif type(request) is tuple and request[0] == CLOSE:
                return
            else:
                answer = group.handle(request)
                self._finished = channel.next_in
                self.publish(answer)

    def _spin(self) -> int:
        """Wait briefly for a request. Return how many requests and untimed yields may follow."""
        spinner = self._spinner
        self._home.go_back()
        now = monotonic()
        affordable = max(self._yields, 1) * _LOOK_SECONDS / (now - self._looked_at + 1e-9)
        if not self._channel.unread_in.value:
            spinner.wait((self._requests,))
        self._looked_at, self._yields = now, min(int(affordable), spinner.untimed)
        return self._yields

    def _leave_lane(self, reply: Message) -> None:
        channel = self._channel
        if channel.unread_in is self._requests and self._done.value:
            self._done.acquire()
        self._finished = channel.next_in
        channel.put(reply, self._finished)
        self._ring()  # nobody rang for a reply that is unread before this one
