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
from typing import Any, NamedTuple

from shmvec._base.envs import generators
from shmvec._base.envs.generators import Entropy
from shmvec._base.errors import StepTimeoutError
from shmvec._engine.core.words import WHOLE_GROUP
from shmvec._engine.wire.actions import unpack
from shmvec._engine.wire.failures import Failure
from shmvec._engine.wire.messages import (
    Abandon,
    Answer,
    Attach,
    Build,
    Done,
    Grace,
    Query,
    Reply,
    Request,
    Reset,
    Revive,
    Run,
    Step,
    Waiting,
)
from shmvec._engine.worker import activity, progress
from shmvec._engine.worker.awaiting import Abandoned, Tether
from shmvec._engine.worker.event_loops import OwnLoop, SharedLoop, WorkersLoop
from shmvec._engine.worker.group import Group
from shmvec._engine.worker.host import Host, Threads
from shmvec._engine.worker.progress import Patience, Process, Processes

_log = logging.getLogger("shmvec")
_CHECK_GENERATORS_AT = 16  # requests
_MOST_ABANDONED = 8  # threads that are still stuck
_LOOP_ANSWERS_SECONDS = 0.25


class _Work(NamedTuple):
    part: Request
    job: _Job
    at: int


class _Lane:
    """An env's thread. One that replaces an abandoned thread `holds` work until it has an env."""

    def __init__(self, group: Group, tether: Tether, live: Callable[[_Lane], None]) -> None:
        self.group, self.tether = group, tether
        self.thread = threading.Thread(target=live, args=(self,), daemon=True)
        self.queue: queue.SimpleQueue[_Work | None] = queue.SimpleQueue()
        self.current: _Work | None = None
        self.holds: list[_Work] | None = None

    def give(self, work: _Work) -> None:
        if self.thread.ident is None:
            self.thread.start()
        if self.holds is not None and type(work.part) is not Revive:
            self.holds.append(work)
            return
        held, self.holds = self.holds or [], None
        for each in (work, *held):
            self.queue.put(each)


class ThreadedGroup:
    """Like `Group`, but `handle` returns at once, and the last reply goes to `finish`.

    `marks` has one word for the thread that calls `handle`, then one for each env. `fatal` takes
    what is no `Exception`.
    """

    stepper = None  # each request passes through `handle`

    def __init__(
        self,
        env_ids: range,
        marks: memoryview,
        host: Host,
        finish: Callable[[Reply], None],
        fatal: Callable[[BaseException], None],
        threads: Threads,
    ) -> None:
        permits, one_loop = threads
        self._env_ids, self._marks, self._host = env_ids, marks, host
        self._finish, self._fatal = finish, fatal
        self._permits = threading.Semaphore(permits) if permits else None
        self._lock = threading.Lock()
        self._told_of_waiting = False
        self._requests = 0
        self._untouched: object = None  # the global generators' states, as seeded
        self._map_ring = functools.cache(host.map_ring)
        self._loop = WorkersLoop(host.on_new_thread) if one_loop else None
        self._lanes = {env_id: self._new_lane(env_id) for env_id in env_ids}
        self._abandoned: list[threading.Thread] = []
        self._attach: Attach

    def handle(self, request: int | Request) -> None:
        if isinstance(request, int):
            env_id = request & WHOLE_GROUP
            request = Step(request - env_id, None if env_id == WHOLE_GROUP else [env_id])
        if self._loop is not None and self._loop.thread.ident is None:
            self._loop.thread.start()
        if isinstance(request, Abandon):
            self._abandon(request)
            return
        parts = self._split(request)
        self._marks[0] = activity.IDLE
        job = _Job(request, len(parts))
        for at, (env_id, part) in enumerate(parts):
            self._lanes[env_id].give(_Work(part, job, at))
        self._requests += 1
        is_due = self._requests == _CHECK_GENERATORS_AT
        if is_due and self._untouched not in (None, generators.mark_of_globals()):
            _log.warning(
                "These envs draw from the global `random` or `numpy.random`, which threads share, "
                "so a seeded run will not repeat. Use self.np_random, or threaded=False."
            )

    def close(self, grace: Grace) -> None:
        """Have each thread close its env, and wait for as long as `grace` allows."""
        for thread in self._threads():
            progress.start_no_daemons(thread)
        for lane in self._lanes.values():
            lane.queue.put(None)
        stuck_at, began = time.monotonic() + grace.stuck, progress.this_moment()
        patience, threads = Patience(grace.closing), [x.thread for x in self._lanes.values()]
        for thread in threads:
            while thread.is_alive():
                is_closing = any(activity.read_mark(x)[0] == activity.CLOSE for x in self._marks)
                if time.monotonic() > stuck_at and not (
                    is_closing and patience.lasts(lambda: self._at_work(began))
                ):
                    break
                thread.join(0.05)
        if self._loop is not None:
            self._loop.close()

    def _at_work(self, since: int) -> list[Process]:
        """Only our own threads and new jobs count, as this process may be the caller's."""
        jobs = Processes().jobs_of(os.getpid(), os.getpgrp(), since)
        return jobs + progress.threads(each.native_id for each in self._threads())

    def _threads(self) -> list[threading.Thread]:
        return [each.thread for each in (*self._lanes.values(), self._loop) if each]

    def _new_lane(self, env_id: int) -> _Lane:
        at = env_id - self._env_ids[0]
        tether = Tether(SharedLoop(self._loop) if self._loop else OwnLoop())
        host = self._host._replace(publish=self._publish, streams=True, map_ring=self._map_ring)
        host = host._replace(states=host.states[at : at + 1], tether=tether)
        group = Group(range(env_id, env_id + 1), self._marks[at + 1 : at + 2], host)
        lane = _Lane(group, tether, self._live)
        lane.thread.name = f"env-{env_id}"
        return lane

    def _live(self, lane: _Lane) -> None:
        self._host.on_new_thread()
        try:
            while (work := lane.queue.get()) is not None:
                lane.current = work
                self._complete(work, self._do(lane, work.part))
                lane.current = work = None  # it may be large
            lane.group.close()
        except Abandoned as abandoned:
            with contextlib.suppress(Exception):
                abandoned.driver.close()
        lane.tether.loop.close()

    def _do(self, lane: _Lane, part: Request) -> Reply:
        permits = self._permits if isinstance(part, Step | Reset) else None
        if permits is not None:
            permits.acquire()
        try:
            reply = lane.group.handle(part)
        except Abandoned:
            raise
        except BaseException as error:
            self._fatal(error)
            reply = Answer(0, [], os.getpid())
        if permits is not None:
            permits.release()
        return reply

    def _complete(self, work: _Work, reply: Reply) -> None:
        with self._lock:
            job = work.job
            job.replies[work.at] = reply
            job.left -= 1
            if job.streams:
                (self._host.publish if job.left else self._finish)(reply)
            elif not job.left:
                self._finish(job.merged())

    def _abandon(self, request: Abandon) -> None:
        """If it does nothing, the caller soon replaces this whole worker."""
        self._marks[0] = activity.IDLE
        self._abandoned = [each for each in self._abandoned if each.is_alive()]
        has_room = len(self._abandoned) < _MOST_ABANDONED
        if has_room and (self._loop is None or self._loop.answers(_LOOP_ANSWERS_SECONDS)):
            for env_id in request.env_ids:
                self._replace_lane(env_id, request.step_timeout)
        with self._lock:
            self._finish(Answer(request.id, [], os.getpid()))

    def _replace_lane(self, env_id: int, step_timeout: float) -> None:
        old, at = self._lanes[env_id], env_id - self._env_ids[0] + 1
        work, operation = old.current, activity.read_mark(self._marks[at])[0]
        if work is None or not isinstance(work.part, Step | Reset) or not old.tether.cut():
            return
        self._abandoned.append(old.thread)
        self._marks[at] = activity.IDLE
        if self._permits is not None:
            self._permits.release()
        self._lanes[env_id] = new = self._new_lane(env_id)
        new.group.handle(self._attach)
        new.holds = [x for x in (old.queue.get() for _ in range(old.queue.qsize())) if x]
        name = activity.NAMES.get(operation, "step")
        text = f"The {name} of env {env_id} gave no answer within step_timeout={step_timeout:g} s."
        failure = Failure(env_id, name, StepTimeoutError(f"{text} That env is being rebuilt."))
        failure.env_is_gone = True
        self._complete(work, Done(work.part.command, work.part.env_ids, {}, [failure], [], []))

    def _publish(self, reply: Reply) -> None:
        with self._lock:
            if not (type(reply) is Waiting and self._told_of_waiting):
                self._host.publish(reply)
            self._told_of_waiting |= type(reply) is Waiting

    def _split(self, request: Step | Reset | Query) -> list[tuple[int, Request]]:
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
            case Run():
                return [
                    (each, request._replace(env_ids=[each], arguments=[own]))
                    for each, own in zip(request.env_ids, request.arguments, strict=True)
                ]
            case Build():
                self._seed(request.entropy, 0)
                makers = zip(self._env_ids, request.factories, strict=True)
                return [(each, Build(request.id, [own], None)) for each, own in makers]
            case Revive():
                self._seed(request.entropy, request.revivals[0].rebuilds)
                return [(own.env_id, Revive(request.id, [own], None)) for own in request.revivals]
            case Attach():
                self._attach = request
                if request.layout.shared:
                    self._map_ring()  # once, before the threads ask for it
                return [(each, request) for each in self._env_ids]

    def _seed(self, entropy: Entropy | None, rebuilds: int) -> None:
        if entropy is not None and self._untouched is None:
            generators.seed_for(entropy, self._env_ids[0], rebuilds, with_torch=True)
            self._untouched = generators.mark_of_globals()


class _Job:
    """One request, and its envs' replies so far."""

    def __init__(self, request: Request, count: int) -> None:
        self.request, self.left = request, count
        self.replies: list[Any] = [None] * count
        self.streams = isinstance(request, Step | Reset) and request.env_ids is not None

    def merged(self) -> Reply:
        request = self.request
        if not isinstance(request, Step | Reset):
            results = [result for answer in self.replies for result in answer.results]
            effects = [effect for answer in self.replies for effect in answer.effects]
            return Answer(request.id, results, os.getpid(), effects)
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
