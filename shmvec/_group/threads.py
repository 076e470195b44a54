"""A group in which each env lives on a thread of its own.

Thread rule: an env, and the `Group` of one that holds it, are touched only by that env's thread,
which takes its requests in order. Replies leave under one lock.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from shmvec._core.words import WHOLE_GROUP
from shmvec._data.actions import unpack
from shmvec._data.messages import (
    Answer,
    Attach,
    Build,
    Done,
    Entropy,
    Grace,
    Reply,
    Request,
    Reset,
    Revive,
    RunFunction,
    RunOnGroup,
    Step,
    Waiting,
)
from shmvec._group import activity, generators
from shmvec._group.awaiting import EventLoop
from shmvec._group.group import Group
from shmvec._group.host import Host

_log = logging.getLogger("shmvec")
_CHECK_GENERATORS_AT = 16  # requests


class ThreadedGroup:
    """Like `Group`, but `handle` returns at once, and the last reply goes to `finish`.

    `marks` has one word for the thread that calls `handle`, then one for each env. `permits` is
    how many envs may step or reset at once. `fatal` takes what is no `Exception`.
    """

    stepper = None  # each request passes through `handle`

    def __init__(
        self,
        env_ids: range,
        marks: memoryview,
        host: Host,
        finish: Callable[[Reply], None],
        fatal: Callable[[BaseException], None],
        permits: int | None,
    ) -> None:
        self._env_ids, self._marks, self._host = env_ids, marks, host
        self._finish, self._fatal = finish, fatal
        self._permits = threading.Semaphore(permits) if permits else contextlib.nullcontext()
        self._lock = threading.Lock()
        self._told_of_waiting = False
        self._requests = 0
        self._untouched: object = None  # the global generators' states, as seeded
        self._queues: dict[int, queue.SimpleQueue[tuple[Request, _Job, int] | None]] = {}
        self._threads: dict[int, threading.Thread] = {}
        self._map_ring = functools.cache(host.map_ring)
        own = host._replace(publish=self._publish, streams=True, map_ring=self._map_ring)
        for at, env_id in enumerate(env_ids):
            loop = EventLoop()
            states = host.states[at : at + 1]
            its = own._replace(states=states, event_loop=loop)
            group = Group(range(env_id, env_id + 1), marks[at + 1 : at + 2], its)
            self._queues[env_id] = queue.SimpleQueue()
            requests = self._queues[env_id]
            self._threads[env_id] = threading.Thread(
                target=self._live, args=(group, loop, requests), name=f"env-{env_id}", daemon=True
            )

    def handle(self, request: int | Request) -> None:
        if isinstance(request, int):
            env_id = request & WHOLE_GROUP
            request = Step(request - env_id, None if env_id == WHOLE_GROUP else [env_id])
        parts = self._split(request)
        self._marks[0] = activity.IDLE
        replies: list[Any] = [None] * len(parts)
        job = _Job(request, replies, len(parts))
        for at, (env_id, part) in enumerate(parts):
            if self._threads[env_id].ident is None:
                self._threads[env_id].start()
            self._queues[env_id].put((part, job, at))
        self._requests += 1
        if self._requests == _CHECK_GENERATORS_AT and self._untouched not in (
            None,
            generators.positions(),
        ):
            _log.warning(
                "These envs draw from the global `random` or `numpy.random`, which threads share, "
                "so a seeded run will not repeat. Use self.np_random, or threaded=False."
            )

    def close(self, grace: Grace) -> None:
        """Have each thread close its env, and wait for as long as `grace` allows."""
        for requests in self._queues.values():
            requests.put(None)
        started = time.monotonic()
        for at, thread in enumerate(self._threads.values(), 1):
            while thread.is_alive():
                closing = activity.read_mark(self._marks[at])[0] == activity.CLOSE
                if time.monotonic() - started > grace.stuck + grace.closing * closing:
                    break
                thread.join(0.05)

    def _live(
        self,
        group: Group,
        loop: EventLoop,
        requests: queue.SimpleQueue[tuple[Request, _Job, int] | None],
    ) -> None:
        self._host.on_new_thread()
        while (item := requests.get()) is not None:
            part, job, at = item
            try:
                with self._permits if isinstance(part, Step | Reset) else contextlib.nullcontext():
                    reply = group.handle(part)
            except BaseException as error:
                self._fatal(error)
                reply = Answer(0, [], os.getpid())
            with self._lock:
                job.replies[at] = reply
                job.left -= 1
                if job.streams:
                    (self._host.publish if job.left else self._finish)(reply)
                elif not job.left:
                    self._finish(job.merged())
            del item, part, job, reply  # they may be large
        group.close()
        loop.close()

    def _publish(self, reply: Reply) -> None:
        with self._lock:
            if not (type(reply) is Waiting and self._told_of_waiting):
                self._host.publish(reply)
            self._told_of_waiting |= type(reply) is Waiting

    def _split(self, request: Request) -> list[tuple[int, Request]]:
        match request:
            case Step(command, ids, packed):
                chosen = ids or self._env_ids
                if isinstance(packed, bytes):
                    packed = list(unpack(packed))
                return [
                    (each, Step(command, ids and [each], packed and packed[at : at + 1]))
                    for at, each in enumerate(chosen)
                ]
            case Reset(command, ids, arguments, anew):
                pairs = zip(ids or self._env_ids, arguments, strict=True)
                return [(each, Reset(command, ids and [each], [own], anew)) for each, own in pairs]
            case RunFunction() | RunOnGroup():
                whole: Any = request
                return [
                    (each, whole._replace(env_ids=[each], arguments=[own]))
                    for each, own in zip(request.env_ids, request.arguments, strict=True)
                ]
            case Build():
                self._seed(request.entropy, 0)
                pairs = zip(self._env_ids, request.factories, strict=True)
                return [(each, Build(request.id, [own], None, False)) for each, own in pairs]
            case Revive():
                self._seed(request.entropy, request.revivals[0].rebuilds)
                return [(own.env_id, Revive(request.id, [own], None)) for own in request.revivals]
            case Attach():
                if request.layout.shared:
                    self._map_ring()  # once, before the threads ask for it
                return [(each, request) for each in self._env_ids]

    def _seed(self, entropy: Entropy | None, rebuilds: int) -> None:
        if entropy is not None and self._untouched is None:
            generators.seed_for(entropy, self._env_ids[0], rebuilds, with_torch=True)
            self._untouched = generators.positions()


class _Job:
    """One request, and its envs' replies so far."""

    def __init__(self, request: Request, replies: list[Any], left: int) -> None:
        self.request, self.replies, self.left = request, replies, left
        self.streams = isinstance(request, Step | Reset) and request.env_ids is not None

    def merged(self) -> Reply:
        request = self.request
        if not isinstance(request, Step | Reset):
            results = [result for answer in self.replies for result in answer.results]
            return Answer(request.id, results, os.getpid())
        dones = [reply for reply in self.replies if type(reply) is Done]
        if not dones:
            return request.command | WHOLE_GROUP
        return Done(
            request.command,
            None,
            {env_id: own for done in dones for env_id, own in done.extras.items()},
            [failure for done in dones for failure in done.failures],
            list({schema.id: schema for done in dones for schema in done.schemas}.values()),
            [copies for done in dones for copies in done.copies],
        )
