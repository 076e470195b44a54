"""A group of envs that answers the pool's requests."""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from shmvec._data import pickling
from shmvec._data.failures import Failure, add_note
from shmvec._data.messages import (
    Answer,
    Attach,
    Build,
    Call,
    Grace,
    Reply,
    Request,
    Reset,
    Revival,
    Revive,
    Step,
    Waiting,
)
from shmvec._errors import NotPicklableError, ShmvecError
from shmvec._group import activity, building
from shmvec._group.awaiting import Awaited, EventLoop, refuse_coroutines
from shmvec._group.generators import Generators, seed_all
from shmvec._group.loop import Loop
from shmvec._group.member import LostEpisode, Member, Unbuilt
from shmvec._group.sharing import SharingWatch
from shmvec._group.wait_probe import WaitProbe

_log = logging.getLogger("shmvec")


class Host(NamedTuple):
    """What a group needs from the process that it is in."""

    publish: Callable[[Reply], None]  # takes every reply but a request's last
    states: memoryview  # a byte for each env; see activity.py
    streams: bool = False  # whether `publish` delivers at once
    map_ring: Callable[[], Any] = lambda: None  # returns the buffer of a shared ring
    factories: Any = ()  # of the whole pool, where they are here already
    after_build: Callable[[], None] = lambda: None
    # For groups of one env on threads: what they share, and each one's own loop.
    cores: dict[int, Any] | None = None
    packers: dict[Any, Any] | None = None
    event_loop: EventLoop | None = None


class Group:
    """The envs of one worker, which take turns."""

    def __init__(self, env_ids: range, mark: memoryview, host: Host) -> None:
        self._members = {env_id: Member(env_id) for env_id in env_ids}
        self._cores = {} if host.cores is None else host.cores  # of the built envs, by `id`
        self._packers = {} if host.packers is None else host.packers
        self._mark = mark
        self._host = host
        self._first_id = env_ids[0]
        self._entropy: Any = None
        self._generators: Generators | None = None  # only envs that share a process need it
        self._sharing: SharingWatch | None = None
        self._loop: Loop
        self._probe = WaitProbe()
        self._until_probe = 0  # counts down

    def handle(self, request: int | Request) -> Reply:
        """Run one request, or a bare command, and return its last reply."""
        if type(request) is not int and type(request) is not Step:
            return self._handle_rare(request)
        probed = self._until_probe == 0
        self._until_probe -= 1
        if probed:
            self._probe.start()
        reply = self._loop.step(request) if type(request) is Step else self._loop.step_all(request)  # type: ignore[arg-type]
        if probed:
            self._until_probe, waiting = self._probe.stop()
            if waiting is not None:
                self._host.publish(Waiting(waiting))
            if self._until_probe and self._generators is not None:
                self._generators.look()
            if self._sharing is not None:
                self._sharing.after_step()
        return reply

    def recover(self) -> None:
        """Forget a request that was interrupted halfway, as only an in-process one can be."""
        self._loop.forget()

    def close(self, grace: Grace | None = None) -> None:
        """Close each env once. This may interrupt a stuck env, or another `close`.

        It takes as long as they do: only a signal can bound it, so `grace` is for threads.
        """
        operation, busy = activity.read_mark(self._mark[0])
        stuck = self._members.get(busy) if operation else None
        for member in self._members.values():
            if member is not stuck:
                self._close(member, activity.CLOSE)
        if stuck is not None:
            self._close(stuck, operation)  # under its old mark, as it gets no more patience
            if operation in (activity.STEP, activity.RESET, activity.CALL):
                self._host.states[busy - self._first_id] |= activity.CUT_SHORT
        self._mark[0] = activity.IDLE

    def _handle_rare(self, request: Any) -> Reply:
        results: list[Any] = []
        match request:
            case Reset():
                return self._loop.reset(request)
            case Call():
                results = self._call(request)
                if self._sharing is not None:
                    self._sharing.after_call()
            case Build():
                self._seed_with(request.entropy)
                results = self._build(request)
                self._host.after_build()
            case Attach(_, layout):
                members = list(self._members.values())
                buffer = self._host.map_ring() if layout.shared else None
                self._loop = Loop(
                    members,
                    layout,
                    buffer,
                    self._mark,
                    self._host.publish,
                    self._host.streams,
                    self._packers,
                )
            case Revive():
                self._seed_with(request.entropy)
                for revival in request.revivals:
                    self._revive(revival)
        self._mark[0] = activity.IDLE
        return Answer(request.id, results, os.getpid())

    def _seed_with(self, entropy: Any) -> None:
        self._entropy = entropy
        if self._generators is None and entropy is not None and len(self._members) > 1:
            self._generators = Generators(self._members, self._mark, entropy)

    def _build(self, request: Build) -> list[Any]:
        results: list[Any] = []
        watch = SharingWatch() if len(self._members) > 1 and request.entropy else None
        need = None
        distinct: dict[bytes, bytes] = {}  # equal descriptions then pickle as one
        # Unpickling a class resets its attributes, so do all of it before any env exists.
        makers = []
        for env_id, factory in zip(self._members, request.factories, strict=True):
            try:
                makers.append(self._load_factory(env_id, factory))
            except Exception as error:
                return [Failure(env_id, "construction", error)]
        for member, make in zip(self._members.values(), makers, strict=True):
            try:
                self._build_env(member, make, 0)
                described = building.describe(member.env)
                data = pickling.dumps(described, "its spaces or metadata", to_caller=True)
            except Exception as error:
                if results and not isinstance(error, NotPicklableError):
                    add_note(error, building.ONE_PER_PROCESS_HINT)
                return [*results, Failure(member.env_id, "construction", error)]
            results.append(distinct.setdefault(data, data))
            if watch is not None and not (need and need.changes_results):
                need = watch.after_build(member.env, make) or need
                if need and request.may_regroup:
                    break
        self._sharing = None if need and need.changes_results else watch
        return results if need is None else [*results, need]

    def _load_factory(self, env_id: int, pickled: bytes | None) -> Any:
        self._mark[0] = activity.mark_of(activity.BUILD, env_id)
        if pickled is None:
            return building.load_factory(self._host.factories.__getitem__, env_id)
        return building.load_factory(pickling.loads, pickled)

    def _build_env(self, member: Member, make: Callable[[], Any], rebuilds: int) -> None:
        self._mark[0] = activity.mark_of(activity.BUILD, member.env_id)
        generators, loop = self._generators, self._host.event_loop
        if generators is not None:
            generators.before_build(member.env_id, rebuilds)
        elif self._entropy is not None:
            seed_all(self._entropy, member.env_id, rebuilds)
        if loop is not None:
            make = functools.partial(loop.build, make)
        member.env = member.live = building.build(make, self._cores)
        if loop is None:
            refuse_coroutines(member.env)
        else:
            loop.hide_coroutines(member.env)
            member.live = Awaited(member.env, loop)
        if generators is not None:
            member.live = generators.driver_for(member)
        member.driver = member.live
        self._host.states[member.env_id - self._first_id] = activity.OPEN

    def _awaited(self, value: Any) -> Any:
        loop = self._host.event_loop
        return value if loop is None else loop.result_of(value)

    def _revive(self, revival: Revival) -> None:
        member = self._members[revival.env_id]
        self._close(member, activity.CLOSE)
        try:
            member.obs, last_step = (
                None if pickled is None else pickling.loads(pickled)
                for pickled in (revival.last_obs, revival.last_step)
            )
            member.slot = None
            make = self._load_factory(member.env_id, revival.factory)
            self._build_env(member, make, revival.rebuilds)
            for function, arguments in revival.settings:
                pickling.loads(function)(member.env, *pickling.loads(arguments))
            member.driver = LostEpisode(member, revival.seed, last_step)
            member.reset_due = revival.episode_over
        except Exception as error:
            self._close(member, activity.CLOSE)
            member.env = member.live = member.driver = Unbuilt(error)

    def _call(self, call: Call) -> list[bytes | Failure]:
        results: list[bytes | Failure] = []
        for env_id, pickled in zip(call.env_ids, call.arguments, strict=True):
            self._mark[0] = activity.mark_of(activity.CALL, env_id)
            try:
                if self._generators is not None:
                    self._generators.hand_to(env_id)
                function = pickling.loads(call.function)
                result = self._awaited(
                    function(self._members[env_id].env, *pickling.loads(pickled))
                )
                what = f"the result of {call.label}"
                results.append(pickling.dumps(result, what, to_caller=True))
            except Exception as error:
                results.append(Failure(env_id, call.label, error))
        return results

    def _close(self, member: Member, operation: int) -> None:
        env = member.env
        member.env = member.live = member.driver = Unbuilt(
            ShmvecError(f"env {member.env_id} was closed")
        )
        self._cores.pop(id(building.core_of(env)), None)
        if hasattr(env, "close") and not isinstance(env, Unbuilt):
            self._mark[0] = activity.mark_of(operation, member.env_id)
            try:
                self._awaited(env.close())
            except Exception:
                _log.warning("env %d raised while closing", member.env_id, exc_info=True)
        if not isinstance(env, Unbuilt):
            self._host.states[member.env_id - self._first_id] = 0
