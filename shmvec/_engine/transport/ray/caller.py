"""The caller's end of the Ray transport.

Ordering rule: an actor runs one caller's tasks in the order sent, so only the oldest outstanding
result of each is waited on.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import pickle
import sys
import weakref
from collections import deque
from time import monotonic

from shmvec._base.envs.registry import export_registrations
from shmvec._base.errors import ClosedError, ResourceError
from shmvec._base.machine import split_evenly
from shmvec._base.objects import pickling, script
from shmvec._engine.core import Core
from shmvec._engine.core.table import Table
from shmvec._engine.transport.base import CutOff, Events, Transport
from shmvec._engine.transport.ray import cluster
from shmvec._engine.transport.ray.actor import GroupActor, family_of
from shmvec._engine.transport.ray.cluster import ray
from shmvec._engine.transport.ray_options import RayBackend
from shmvec._engine.wire.messages import PATIENCE_SECONDS, Exited, Grace, Request, runs_envs
from shmvec._engine.worker.host import Threads
from shmvec._engine.worker.progress import LongWait, Patience, Process

_GONE_SECONDS = 2.0  # to wait for killed actors to be seen dead
_STATUS_SECONDS = 1.0  # for a live actor to say what it is doing
_POLL_SECONDS = 0.25  # nothing can wake a wait on Ray, so it ends this often

_open: weakref.WeakSet[RayTransport] = weakref.WeakSet()


@functools.cache
def _actor_class(watched: bool) -> ray.actor.ActorClass:
    if not watched:
        return ray.remote(GroupActor)
    # A second thread answers while an env is stuck. It also moves the envs off the main thread,
    # so it is there only for `step_timeout` and for threads.
    beside = ray.method(concurrency_group="watch")
    methods = {
        "activity": beside(lambda self: GroupActor.activity(self)),
        "close_now": beside(lambda self, grace: GroupActor.close(self, grace)),
        "collect_beside": beside(lambda self: GroupActor.collect(self)),
    }
    return ray.remote(concurrency_groups={"watch": 3})(type("GroupActor", (GroupActor,), methods))


class _Link:
    def __init__(self, actor: ray.actor.ActorHandle, node: str | None) -> None:
        self.actor = actor
        self.node = node
        self.placing: ray.ObjectRef | None = actor.hello.remote()  # None once it has answered
        self.place: tuple[str, int]  # that answer
        self.since = monotonic()  # of the start, or of the oldest outstanding request
        self.pending: deque[tuple[ray.ObjectRef, bool]] = (
            deque()
        )  # each result, and whether it runs envs
        self.sent = self.finished = 0
        self.status: tuple[ray.ObjectRef, float] | None = (
            None  # a question for its mark, and since when
        )
        self.mark: list[int] | None = None
        self.gone = False


class RayTransport(Transport):
    def __init__(
        self,
        core: Core,
        num_envs: int,
        workers: int | None,
        settings: RayBackend,
        step_timeout: float | None,
        threads: Threads | None,
    ) -> None:
        self._session = cluster.Session(settings.address)
        workers = workers or cluster.default_workers(settings)
        super().__init__(core, split_evenly(num_envs, min(workers, num_envs)))
        self.known = pickling.Known({}, script.Snapshot())
        self._settings, self._threads = settings, threads
        self._step_timeout = step_timeout
        self._links: list[_Link] = []
        self._cancellation = cluster.Cancellation()
        self._registrations = pickle.dumps(export_registrations(self.known))
        _open.add(self)
        # Ray shuts down at exit too. Registered after its hook, ours runs before it.
        atexit.unregister(_close_all)
        atexit.register(_close_all)

    def start(self) -> None:
        settings, count = self._settings, len(self.groups)
        needs = cluster.reserved(settings)
        if cluster.Session.is_private and needs and cluster.capacity(needs) < count:
            raise ResourceError(f"Ray has no room: {cluster.shortage(settings, count)}")
        cluster.require_room(settings, count - len(self._links))
        for worker in range(len(self._links), count):
            self._links.append(self._new_link(worker, None))
        late = [link.placing for link in self._links if link.placing is not None]
        while late:  # many take turns to start, so the timeout is for each next one
            placed, late = ray.wait(late, timeout=min(settings.schedule_timeout, 1e6))
            if not placed:
                raise ResourceError(f"Ray's actors {self._not_placed(len(late))}")
        for link in self._links:
            link.since = monotonic()

    def start_first(self) -> None:
        self._set_groups([range(1)])
        self.start()

    def regroup(self, groups: list[range]) -> None:
        self._set_groups(groups)
        self._links[0].actor.grow.remote(groups[0])
        self.start()

    def send(self, worker: int, request: Request) -> None:
        link = self._links[worker]
        if link.gone:
            return
        if not ray.is_initialized():
            raise ClosedError("this vector env cannot be used: Ray was shut down")
        if not link.pending and link.placing is None:
            link.since, link.status, link.mark = monotonic(), None, None
        pickled = pickle.dumps(request, pickle.HIGHEST_PROTOCOL)
        if self._threads is None:
            result = link.actor.handle.remote(pickled)
            link.pending.append((result, runs_envs(request)))
            return
        # Threads answer in any order. One `collect` is pending while a request is unfinished.
        link.sent += 1
        link.actor.begin.remote(pickled)
        if not link.pending:
            link.pending.append((link.actor.collect_beside.remote(), True))

    def poll(self, table: Table, timeout: float | None, wanted: int, eager: bool) -> Events:
        events: Events = []
        waited = {
            link.placing or link.pending[0][0]: worker
            for worker, link in enumerate(self._links)
            if link.pending and not link.gone
        }
        seconds = _POLL_SECONDS if timeout is None else min(timeout, _POLL_SECONDS)
        ready, rest = ray.wait(list(waited), timeout=seconds) if waited else ([], [])
        if ready and len(rest) > 1:
            ready += ray.wait(rest, num_returns=len(rest), timeout=0)[0]
        for result in ready:
            self._take(waited.pop(result), result, events)
        for worker in waited.values():
            link = self._links[worker]
            if link.placing and monotonic() > link.since + self._settings.schedule_timeout:
                self._lose(worker, self._not_placed(1), True, events)
        return events

    def busy(self, worker: int) -> bool:
        return bool(self._links[worker].pending) and not self._links[worker].gone

    def activity(self, worker: int) -> list[int] | None:
        """Ask the actor only once a request is taking a while, and never wait for its answer."""
        link, now, limit = self._links[worker], monotonic(), self._step_timeout
        if limit is None or link.gone or link.placing is not None:
            return None
        if self._threads is None and now - link.since < limit / 8:
            return None
        if link.status is not None and ray.wait([link.status[0]], timeout=0)[0]:
            answer, link.status = link.status[0], None
            with contextlib.suppress(ray.exceptions.RayError):
                link.mark = ray.get(answer)
        if link.status is None:
            link.status = (link.actor.activity.remote(), now)
        elif now - link.status[1] > _STATUS_SECONDS and link.pending[0][1]:
            return []  # an env holds the GIL, or the node is frozen
        return link.mark

    def progress(self, worker: int) -> int:
        return self._links[worker].finished

    def replace(self, worker: int) -> None:
        old = self._links[worker]
        ray.kill(old.actor)
        suspect, old.node = old.node if old.gone else None, None
        self._links[worker] = self._new_link(worker, suspect)

    def recover(self) -> list[int]:
        # With threads, the counts of requests may be torn.
        return [worker for worker, link in enumerate(self._links) if link.gone or self._threads]

    def cancel(self, request_id: int) -> None:
        if self._session.alive:
            self._cancellation.set(request_id)

    def close(self, grace: Grace) -> CutOff:
        unclosed: list[int] = []
        if self._links and self._session.alive:
            unclosed = self._close_envs(grace)
            for link in self._links:
                ray.kill(link.actor)
            deadline = monotonic() + _GONE_SECONDS
            for link in self._links:
                with contextlib.suppress(ray.exceptions.RayError):
                    while monotonic() < deadline:  # a kill is a request: ask until it has worked
                        ray.get(link.actor.hello.remote(), timeout=max(deadline - monotonic(), 0))
            self._cancellation.remove()
        self._links = []
        self._session.release()
        return CutOff(unclosed=unclosed)

    def disown(self) -> None:
        _open.discard(self)

    def _close_envs(self, grace: Grace) -> list[int]:
        """Return the envs of the actors that did not finish."""
        links = {worker: link for worker, link in enumerate(self._links) if not link.gone}
        closing = {link.actor.close.remote(grace): worker for worker, link in links.items()}
        late = _wait_for_all(list(closing), max(grace.stuck, 0.5))
        # An actor that has answered all else is inside an env's own `close`.
        stuck = [
            each
            for each in late
            if (link := links[closing[each]]).placing is not None
            or (not self._threads and _wait_for_all([result for result, _ in link.pending], 0))
        ]
        at_it = [each for each in late if each not in stuck]
        if self._step_timeout is not None:
            now = {
                links[closing[each]].actor.close_now.remote(grace): closing[each] for each in stuck
            }
            closing |= now
            stuck = _wait_for_all(list(now), 0.5)
        late = stuck + self._while_at_work({each: closing[each] for each in at_it}, grace.closing)
        unclosed = {env_id for each in late for env_id in self.groups[closing[each]]}
        for each in closing.keys() - _wait_for_all(list(closing), 0):
            with contextlib.suppress(ray.exceptions.RayError):
                unclosed.update(self.groups[closing[each]][at] for at in ray.get(each))
        return sorted(unclosed)

    def _while_at_work(self, closing: dict[object, int], seconds: float) -> list[object]:
        """Wait for these workers' results. Return those that were given up for lack of progress."""
        late, patience = list(closing), {each: Patience(seconds) for each in closing}
        given_up, long_wait = [], LongWait(seconds)
        while late := _wait_for_all(late, 0.5):
            long_wait.tell()
            for each in list(late):
                if not patience[each].lasts(functools.partial(self._look_at, closing[each])):
                    late.remove(each)
                    given_up.append(each)
        return given_up

    def _look_at(self, worker: int) -> list[Process]:
        node, pid = self._links[worker].place
        task = ray.remote(family_of).options(**cluster.beside_an_actor(self._settings, node))
        timeout = min(self._settings.schedule_timeout, PATIENCE_SECONDS)  # it may be infinite
        with contextlib.suppress(ray.exceptions.RayError):
            return list(ray.get(task.remote(pid), timeout=timeout))
        return []

    def _new_link(self, worker: int, suspect: str | None) -> _Link:
        settings = self._settings
        strategy, node = cluster.placement(settings, (link.node for link in self._links), suspect)
        actor = _actor_class(bool(self._step_timeout or self._threads)).options(
            num_cpus=settings.num_cpus,
            num_gpus=settings.num_gpus,
            memory=cluster.token_memory(settings),
            resources=dict(settings.resources or {}),
            runtime_env=cluster.runtime_env(settings),
            scheduling_strategy=strategy,
        )
        threads = self._threads and self._threads.share(worker, len(self.groups))
        setup = self._cancellation, self.groups[worker], sys.path, self._registrations, threads
        return _Link(actor.remote(self.core, *setup), node)

    def _take(self, worker: int, result: ray.ObjectRef, events: Events) -> None:
        link = self._links[worker]
        try:
            reply = ray.get(result)
        except ray.exceptions.RayError as error:
            hopeless = isinstance(error, ray.exceptions.RuntimeEnvSetupError)
            reason = " ".join(str(error).split())
            self._lose(worker, f"lost its Ray actor ({reason})", hopeless, events)
            return
        if self._threads is None:
            link.since, link.status, link.mark = monotonic(), None, None
        if link.placing is not None:
            link.placing, link.place = None, reply
            return
        link.pending.popleft()
        replies, finished = pickle.loads(reply)
        link.finished += finished
        if link.finished < link.sent:
            link.pending.append((link.actor.collect_beside.remote(), True))
        events += [(worker, each) for each in replies]

    def _lose(self, worker: int, cause: str, hopeless: bool, events: Events) -> None:
        self._links[worker].gone = True
        events.append((worker, Exited(cause, hopeless)))

    def _not_placed(self, count: int) -> str:
        return (
            f"did not start within schedule_timeout={self._settings.schedule_timeout:g} s "
            f"({cluster.shortage(self._settings, count)})"
        )


def _wait_for_all(results: list[ray.ObjectRef], seconds: float) -> list[ray.ObjectRef]:
    """Return those that are still not ready after `seconds`."""
    return (
        ray.wait(results, num_returns=len(results), timeout=min(seconds, 1e6))[1] if results else []
    )


def _close_all() -> None:
    for transport in list(_open):
        transport.close(Grace.of(None))
