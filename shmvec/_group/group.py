"""A group of envs that answers the pool's requests."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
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
from shmvec._group.loop import Loop
from shmvec._group.member import LostEpisode, Member, Unbuilt
from shmvec._group.wait_probe import WaitProbe

_log = logging.getLogger("shmvec")


class Group:
    """The envs of one worker.

    `publish` takes every reply but a request's last, which `handle` returns. It `streams` if it
    delivers them at once. `map_ring` returns the buffer of a shared ring. `factories` are those of
    the whole pool, for a worker that has inherited them.
    """

    def __init__(
        self,
        env_ids: range,
        mark: memoryview,
        publish: Callable[[Reply], None],
        *,
        streams: bool = False,
        map_ring: Callable[[], Any] = lambda: None,
        factories: Sequence[Callable[[], Any]] = (),
    ) -> None:
        self._members = {env_id: Member(env_id) for env_id in env_ids}
        self._cores: dict[int, Any] = {}  # of the envs that are built, by `id`
        self._mark = mark
        self._publish = publish
        self._streams = streams
        self._map_ring = map_ring
        self._factories = factories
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
        return reply

    def recover(self) -> None:
        """Forget a request that was interrupted halfway, as only an in-process one can be."""
        self._loop.forget()

    def close(self) -> None:
        """Close each env once. This may interrupt a stuck env, or another `close`."""
        stuck = activity.read_mark(self._mark[0])[1] if self._mark[0] else None
        for member in sorted(self._members.values(), key=lambda member: member.env_id == stuck):
            self._close(member)

    def _handle_rare(self, request: Any) -> Reply:
        results: list[bytes | Failure] = []
        match request:
            case Reset():
                return self._loop.reset(request)
            case Call():
                results = self._call(request)
            case Build():
                results = self._build(request.factories)
            case Attach(_, layout):
                members = list(self._members.values())
                buffer = self._map_ring() if layout.shared else None
                self._loop = Loop(members, layout, buffer, self._mark, self._publish, self._streams)
            case Revive():
                for revival in request.revivals:
                    self._revive(revival)
        self._mark[0] = activity.IDLE
        return Answer(request.id, results)

    def _build(self, factories: Sequence[bytes | None]) -> list[bytes | Failure]:
        results: list[bytes | Failure] = []
        distinct: dict[bytes, bytes] = {}  # equal descriptions then pickle as one
        # Unpickling a class resets its attributes, so do all of it before any env exists.
        makers = []
        for env_id, factory in zip(self._members, factories, strict=True):
            try:
                makers.append(self._load_factory(env_id, factory))
            except Exception as error:
                return [Failure(env_id, "construction", error)]
        for member, make in zip(self._members.values(), makers, strict=True):
            try:
                self._build_env(member, make)
                described = building.describe(member.env)
                data = pickling.dumps(described, "its spaces or metadata", to_caller=True)
            except Exception as error:
                if results and not isinstance(error, NotPicklableError):
                    add_note(error, building.ONE_PER_PROCESS_HINT)
                return [*results, Failure(member.env_id, "construction", error)]
            results.append(distinct.setdefault(data, data))
        return results

    def _load_factory(self, env_id: int, pickled: bytes | None) -> Any:
        self._mark[0] = activity.mark_of(activity.BUILD, env_id)
        return self._factories[env_id] if pickled is None else building.load_factory(pickled)

    def _build_env(self, member: Member, make: Callable[[], Any]) -> None:
        self._mark[0] = activity.mark_of(activity.BUILD, member.env_id)
        member.env = member.driver = building.build(make, self._cores)
        core = building.core_of(member.env)
        self._cores[id(core)] = core

    def _revive(self, revival: Revival) -> None:
        member = self._members[revival.env_id]
        self._close(member)
        try:
            member.obs, last_step = (
                None if pickled is None else pickling.loads(pickled)
                for pickled in (revival.last_obs, revival.last_step)
            )
            member.slot = None
            self._build_env(member, self._load_factory(member.env_id, revival.factory))
            for function, arguments in revival.settings:
                pickling.loads(function)(member.env, *pickling.loads(arguments))
            member.driver = LostEpisode(member, revival.seed, last_step)
            member.reset_due = revival.episode_over
        except Exception as error:
            self._close(member)
            member.env = member.driver = Unbuilt(error)

    def _call(self, call: Call) -> list[bytes | Failure]:
        results: list[bytes | Failure] = []
        for env_id, pickled in zip(call.env_ids, call.arguments, strict=True):
            self._mark[0] = activity.mark_of(activity.CALL, env_id)
            try:
                function = pickling.loads(call.function)
                result = function(self._members[env_id].env, *pickling.loads(pickled))
                what = f"the result of {call.label}"
                results.append(pickling.dumps(result, what, to_caller=True))
            except Exception as error:
                results.append(Failure(env_id, call.label, error))
        return results

    def _close(self, member: Member) -> None:
        env = member.env
        member.env = member.driver = Unbuilt(ShmvecError(f"env {member.env_id} was closed"))
        self._cores.pop(id(building.core_of(env)), None)
        if hasattr(env, "close") and not isinstance(env, Unbuilt):
            self._mark[0] = activity.mark_of(activity.CLOSE, member.env_id)
            try:
                env.close()
            except Exception:
                _log.warning("env %d raised while closing", member.env_id, exc_info=True)
