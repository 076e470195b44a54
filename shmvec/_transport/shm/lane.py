"""The lane: lock-steps that bypass the mailboxes, so that a step is one semaphore post each way.

Lane rule: the caller changes the order word only while every worker is idle, and posts to each
worker in the same C call. So a worker that acquires a request and finds a new word has a lane
step, and otherwise a message. It puts any reply but the plain one in its mailbox, raises the
`reported` word, and in either case posts its `done` semaphore.

Nobody rings for a lane step. A caller that stops waiting for `done` sends REPORT or PING, which
queue behind the step. The worker then takes its post back, and rings.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from os import sched_yield
from time import monotonic
from typing import Any, Final

import posix_ipc
from numpy import ndarray

from shmvec._data.protocol import REPORT, WHOLE_GROUP, Message
from shmvec._transport.base import CALM, WORKING, Events, ExpressPlan, Lane
from shmvec._transport.shm.channel import Channel
from shmvec._transport.shm.home_core import Shelter
from shmvec._transport.shm.spinner import SLICE_SECONDS, SPIN_SECONDS, Spinner
from shmvec._transport.shm.wiring import LaneWords

_WHOLE = slice(None)
_TOGGLE = 1 << 16  # makes a new word of the same order
ORDER_MASK: Final = _TOGGLE - 1
_PATIENCE_SECONDS = 0.01  # a semaphore shows no exit, so this is the longest that one goes unseen
_OWN_LAP_SECONDS = 0.00005  # the rest of a longer yield was another process's time
_STALL_SECONDS = 0.00005  # of idling on our core, while a worker has not even started
_LATE_SECONDS = 0.0003  # results that lay ready for this long show a stranger on our core


class ShmLane(Lane):
    """The caller's end. It holds until a worker is replaced."""

    def __init__(
        self,
        words: LaneWords,
        channels: list[Channel],
        dones: list[Any],
        spinner: Spinner,
        shelter: Shelter,
        send: Callable[[int, Message], None],
    ) -> None:
        self._words = words
        self._reported = words.reported
        self._channels = channels
        self._dones = dones
        self._spinner = spinner
        self._shelter = shelter
        self._send = send
        self._starters: dict[int, Iterator[Any]] = {}

    def starter(self, order: int) -> Iterator[Any]:
        starter = self._starters.get(order)
        if starter is None:
            word = self._words.order
            first = order ^ _TOGGLE if word[0] == order else order
            writes = map(
                word.__setitem__, itertools.repeat(0), itertools.cycle([first, first ^ _TOGGLE])
            )
            requests = [channel.unread_out for channel in self._channels]
            posts = map(posix_ipc.Semaphore.release, itertools.cycle(requests))
            starter = self._starters[order] = zip(writes, *[posts] * len(requests))  # noqa: B905
        return starter

    def collect(self) -> Events | None:
        return self._wait_from(0)

    def leave(self) -> Events:
        return self._replies(0)

    def express(self, plan: ExpressPlan) -> Callable[[Any], Any]:
        # The caller shares a core with a worker, so each step finds its caches cold, and every
        # call and object on the way costs about a microsecond. Hence one flat function.
        gate, view, order, choose_slot, plain, read, finish = plan
        arrays: Any = plain or (None,) * 4
        obs, rewards, terminated, truncated = arrays
        dtype, shape, dones, reported = view.dtype, view.shape, self._dones, self._reported
        scalars: Any = view.data if view.ndim == 1 else None
        starter, yields = self.starter(order), 0

        def step(actions: Any) -> Any:
            nonlocal yields
            if gate.state or type(actions) is not ndarray:
                return None
            if scalars is not None:
                try:  # a memoryview refuses any other shape or dtype, faster than we could
                    scalars[_WHOLE] = actions
                except (ValueError, NotImplementedError):
                    return None
            elif actions.shape == shape and actions.dtype == dtype:
                view[...] = actions
            else:
                return None
            gate.state = WORKING
            if choose_slot is None:
                slot = 0
                next(starter)
            else:
                slot = choose_slot()
                next(self.starter(order | slot))
            for done in dones:
                while not done.value:
                    if not yields:
                        events = self._wait_from(dones.index(done))
                        yields = self._spinner.untimed
                        if events is not None:
                            return finish(order | slot, events)
                        gate.state = CALM
                        return read(slot)
                    yields -= 1
                    sched_yield()
                done.acquire()
            if reported[0]:
                return finish(order | slot, self._replies(len(dones)))
            gate.state = CALM
            if obs is None:
                return read(slot)
            return obs.copy(), rewards.copy(), terminated.copy(), truncated.copy(), {}

        return step

    def _wait_from(self, first: int) -> Events | None:
        deadline = monotonic() + _PATIENCE_SECONDS
        if not self._spinner.sits_out():
            self._spin(first, deadline)
        for worker, done in enumerate(self._dones[first:], first):
            try:
                done.acquire(None if done.value else max(deadline - monotonic(), 0))
            except (posix_ipc.BusyError, posix_ipc.SignalError):
                return self._replies(worker)
        return self._replies(len(self._dones)) if self._reported[0] else None

    def _spin(self, first: int, deadline: float) -> None:
        """Like `Spinner.wait`, but it counts neither of two delays that sleeping would not cure.

        One is a yield to our own worker. The other is a worker's wait for a crowded core: were we
        to sleep, the kernel would move the crowd, often a trainer's threads, onto our core.
        """
        spent = lap = 0.0
        now = monotonic()
        for worker in range(first, len(self._dones)):
            done, requests, idled = self._dones[worker], self._channels[worker].unread_out, 0.0
            while not done.value:
                if spent > SPIN_SECONDS or now > deadline:
                    return self._spinner.missed()
                if not requests.value:
                    spent += min(lap, _OWN_LAP_SECONDS)
                elif lap < _OWN_LAP_SECONDS and (idled := idled + lap) > _STALL_SECONDS:
                    self._shelter.take_in(worker, requests)
                    idled = -SPIN_SECONDS
                sched_yield()
                lap = monotonic() - now
                now += lap
        if lap > SLICE_SECONDS and now - self._words.finished_at[0] > _LATE_SECONDS:
            return self._spinner.lost_core()
        return self._spinner.hit()

    def _replies(self, collected: int) -> Events:
        """Return the replies of the first workers, and have the late ones report by mailbox."""
        self._reported[0] = 0
        events: Events = []
        for worker, (channel, done) in enumerate(zip(self._channels, self._dones, strict=True)):
            if worker >= collected:
                if not done.value:
                    self._send(worker, REPORT)
                    continue
                done.acquire()
            events.append((worker, [channel.take() if channel.unread_in.value else WHOLE_GROUP]))
        return events
