"""A group of envs that answers the pool's requests."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

from shmvec._data import pickling
from shmvec._data.failures import Failure, add_note
from shmvec._data.messages import (
    Answer,
    Attach,
    Build,
    Call,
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
from shmvec._group.generators import Generators
from shmvec._group.loop import Loop
from shmvec._group.member import LostEpisode, Member, Unbuilt
from shmvec._group.sharing import SharingWatch
from shmvec._group.wait_probe import WaitProbe

_log = logging.getLogger("shmvec")


class Group:
    """The envs of one worker.

    `publish` takes every reply but a request's last, which `handle` returns. It `streams` if it
    delivers them at once. `map_ring` returns the buffer of a shared ring. `factories` are those of
    the whole pool, for a worker that has them already. `states` has a byte for each env.
    """

    def __init__(
        self,
        env_ids: range,
        mark: memoryview,
        publish: Callable[[Reply], None],
        *,
        streams: bool = False,
        map_ring: Callable[[], Any] = lambda: None,
        factories: Any = (),
        states: Any = None,
        after_build: Callable[[], None] = lambda: None,
    ) -> None:
        self._members = {env_id: Member(env_id) for env_id in env_ids}
        self._cores: dict[int, Any] = {}  # of the envs that are built, by `id`
        self._mark = mark
        self._publish = publish
        self._streams = streams
        self._map_ring = map_ring
        self._factories = factories
        self._states = bytearray(len(env_ids)) if states is None else states
        self._first_id = env_ids[0]
        self._after_build = after_build
        self._generators: Generators | None = None
        self._loop: Loop
        self._probe = WaitProbe()
        self._until_probe = 0 if len(env_ids) > 1 else -1  # counts down; negative is never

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
                self._publish(Waiting(waiting))
            if self._until_probe and self._generators is not None:
                self._generators.look()
        return reply

    def recover(self) -> None:
        """Forget a request that was interrupted halfway, as only an in-process one can be."""
        self._loop.forget()

    def close(self) -> None:
        """Close each env once. This may interrupt a stuck env, or another `close`."""
        operation, busy = activity.read_mark(self._mark[0])
        stuck = self._members.get(busy) if operation else None
        for member in self._members.values():
            if member is not stuck:
                self._close(member, activity.CLOSE)
        if stuck is not None:
            self._close(stuck, operation)  # under its old mark, as it gets no more patience
            if operation in (activity.STEP, activity.RESET, activity.CALL):
                self._states[busy - self._first_id] |= activity.CUT_SHORT
        self._mark[0] = activity.IDLE

    def _handle_rare(self, request: Any) -> Reply:
        results: list[Any] = []
        match request:
            case Reset():
                return self._loop.reset(request)
            case Call():
                results = self._call(request)
            case Build():
                self._seed_with(request.entropy)
                results = self._build(request)
                self._after_build()
            case Attach(_, layout):
                members = list(self._members.values())
                buffer = self._map_ring() if layout.shared else None
                self._loop = Loop(members, layout, buffer, self._mark, self._publish, self._streams)
            case Revive():
                self._seed_with(request.entropy)
                for revival in request.revivals:
                    self._revive(revival)
        self._mark[0] = activity.IDLE
        return Answer(request.id, results)

    def _seed_with(self, entropy: Any) -> None:
        if self._generators is None and entropy is not None:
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
                need = watch.look() or need
                if need and request.may_regroup:
                    break
        return results if need is None else [*results, need]

    def _load_factory(self, env_id: int, pickled: bytes | None) -> Any:
        self._mark[0] = activity.mark_of(activity.BUILD, env_id)
        if pickled is None:
            return building.load_factory(self._factories.__getitem__, env_id)
        return building.load_factory(pickling.loads, pickled)

    def _build_env(self, member: Member, make: Callable[[], Any], rebuilds: int) -> None:
        self._mark[0] = activity.mark_of(activity.BUILD, member.env_id)
        generators = self._generators
        if generators is not None:
            generators.before_build(member.env_id, rebuilds)
        member.env = building.build(make, self._cores)
        member.live = member.driver = generators.driver_for(member) if generators else member.env
        self._states[member.env_id - self._first_id] = activity.OPEN
        core = building.core_of(member.env)
        self._cores[id(core)] = core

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
                result = function(self._members[env_id].env, *pickling.loads(pickled))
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
                env.close()
            except Exception:
                _log.warning("env %d raised while closing", member.env_id, exc_info=True)
        if not isinstance(env, Unbuilt):
            self._states[member.env_id - self._first_id] = 0
