"""A group of envs that answers the pool's requests."""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Callable
from typing import Any, cast

from shmvec._base.envs import generators
from shmvec._base.envs.generators import Entropy
from shmvec._base.envs.layers import core_of, layers_of
from shmvec._base.envs.self_contained import Doubt, doubt_about
from shmvec._base.errors import NotPicklableError, ShmvecError, add_note
from shmvec._base.objects import pickling
from shmvec._engine.core.stepper import Stepper
from shmvec._engine.core.streams import Streams
from shmvec._engine.wire.failures import Failure
from shmvec._engine.wire.messages import (
    Abandon,
    Answer,
    Attach,
    Build,
    Grace,
    Maker,
    Query,
    Reply,
    Request,
    Reset,
    Result,
    Revival,
    Revive,
    Run,
    Step,
    Waiting,
)
from shmvec._engine.worker import activity, building, crew, progress
from shmvec._engine.worker.awaiting import Awaited, refuse_coroutines
from shmvec._engine.worker.episodes import seed_of_its_own
from shmvec._engine.worker.host import Host
from shmvec._engine.worker.loop import Loop
from shmvec._engine.worker.member import LostEpisode, Member, Unbuilt
from shmvec._engine.worker.seat import Seat
from shmvec._engine.worker.streams import new_streams
from shmvec._engine.worker.wait_probe import WaitProbe

_log = logging.getLogger("shmvec")


class Group:
    """The envs of one worker, which take turns."""

    def __init__(self, env_ids: range, mark: memoryview, host: Host) -> None:
        self._members: dict[int, Member] = {}
        self._mark = mark
        self._first_id = env_ids[0]
        self._entropy: Entropy | None = None
        self._streams: Streams | None = None
        self.is_threaded = host.tether is not None
        self.shares_generators = self.is_threaded or host.is_callers  # the global ones
        self.core = host.core
        self.request_id = 0
        self.paused: crew.Paused | None = None
        self.effects: list[tuple[int, str]] = []  # for the next `Answer`
        self.loop: Loop
        self._probe = WaitProbe()
        self.stepper: Stepper | None = None  # once there is a ring
        self.grow(env_ids, host)

    def grow(self, env_ids: range, host: Host) -> None:
        """Make room for these envs. The first may have been built already."""
        self._members = {x: self._members.get(x) or Member(x) for x in env_ids}
        self._host = host
        self.is_alone = len(env_ids) == 1 and not self.shares_generators  # in its process
        if len(env_ids) > 1 and not host.is_callers:
            self._streams = new_streams(host.core, len(env_ids))

    def handle(self, request: int | Request) -> Reply:
        """Run one request, or a word, and return its last reply."""
        if not isinstance(request, int | Step):
            return self._handle_rare(request)
        stepper = self.loop.stepper
        if stepper.quota:
            stepper.quota -= 1
            return self._step(request)
        self._probe.start()
        reply = self._step(request)
        stepper.quota, waiting = self._probe.stop()
        if waiting is not None:
            self._host.publish(Waiting(waiting))
        return reply

    @functools.cached_property
    def runs_users_code(self) -> bool:
        """False if its process has only envs of listed libraries, with nothing of the user's."""
        envs = [layers_of(x.env, beneath_hooks=True) for x in self._members.values()]
        kinds = {type(layer) for layers in envs for layer in layers}
        has_own = any("self_contained" in vars(each) for each in kinds)  # or else it is in doubt
        return self._host.is_callers or has_own or any(map(doubt_about, envs))

    def is_cancelled(self) -> bool:
        """Return whether the caller has given up the long request that is under way."""
        return self._host.is_cancelled(self.request_id)

    def recover(self) -> None:
        """Forget a request that was interrupted halfway, as only an in-process one can be."""
        self.loop.writer.take_news()

    def close(self, grace: Grace | None = None) -> None:
        """Close each env once. This may interrupt a stuck env, or another `close`.

        It takes as long as they do: only a signal can bound it, so `grace` is for threads.
        """
        operation, busy = activity.read_mark(self._mark[0])
        stuck = self._members.get(busy) if operation else None
        for member in self._members.values():
            if member is not stuck:
                self.close_env(member)
        if stuck is not None:  # last, as its `close` may be stuck too
            self.close_env(stuck)
            if operation in (activity.STEP, activity.RESET, activity.CALL):
                self._host.states[busy - self._first_id] |= activity.CUT_SHORT
        self._mark[0] = activity.IDLE

    def _step(self, request: int | Step) -> Reply:
        loop = self.loop
        return loop.step_word(request) if isinstance(request, int) else loop.step(request)

    def _handle_rare(self, request: Reset | Query | Abandon) -> Reply:
        results: list[Result] = []
        match request:
            case Reset():
                self.paused = None  # as after a job that the caller gave up
                return self.loop.reset(request)
            case Run(request_id, env_ids, function, arguments, shared, runs_envs, attempt):
                self.request_id, members = request_id, [self._members[x] for x in env_ids]
                self.loop.writer.bring_home(members)
                if runs_envs:
                    results = crew.drive(self, members, function, cast(crew.Order, shared), attempt)
                else:
                    vars(self).pop("runs_users_code", None)  # a job may bring some
                    seats = [Seat(self, member) for member in members]
                    results = cast(list[Result], function(seats, arguments, shared))
            case Build():
                self._entropy = request.entropy
                results = self._build(request)
            case Attach(_, layout):
                members = list(self._members.values())
                self.loop = Loop(members, layout, self._mark, self._host, self._streams)
                self.stepper = self.loop.stepper
            case Revive():
                self._entropy = request.entropy
                vars(self).pop("runs_users_code", None)
                for revival in request.revivals:
                    self._revive(revival)
        self._mark[0] = activity.IDLE
        effects, self.effects = self.effects, []
        return Answer(request.id, results, os.getpid(), effects)

    def enter(self, member: Member, operation: int, for_env: bool = True) -> None:
        """Before an env's code runs other than by the stepper, and before work without limit."""
        self._mark[0] = activity.mark_of(operation, member.env_id)
        if self._streams is not None and for_env:
            self._streams.hand_to(member.env_id - self._first_id)

    def _build(self, request: Build) -> list[Result]:
        results: list[Result] = []
        distinct: dict[bytes, bytes] = {}  # equal descriptions then pickle as one
        # Unpickling a class resets its attributes, so do all of it before any env exists.
        makers = {}
        for env_id, factory in zip(self._members, request.factories, strict=True):
            try:
                if isinstance(self._members[env_id].env, Unbuilt):
                    makers[env_id] = self._load_factory(env_id, factory)
            except Exception as error:
                return [Failure(env_id, "construction", error)]
        for member in self._members.values():
            try:
                if member.env_id in makers:
                    self._build_env(member, makers[member.env_id], 0)
                data = building.pickled_description(member.env)
            except Exception as error:
                if results and not isinstance(error, NotPicklableError):
                    add_note(error, building.ONE_PER_PROCESS_HINT)
                return [*results, Failure(member.env_id, "construction", error)]
            results.append(distinct.setdefault(data, data))
            if request.judges and (doubt := _doubt_about(member.env)):
                return [*results, doubt]
        obstacle = self._host.factories and self._host.factories.obstacle()
        return [*results, obstacle] if obstacle else results

    def _load_factory(self, env_id: int, maker: Maker) -> Callable[[], object]:
        self._mark[0] = activity.mark_of(activity.BUILD, env_id)
        if callable(maker):
            return maker
        if maker is None and self._host.factories is not None:
            load = functools.partial(self._host.factories.factory, copied=self._host.is_crowded)
            return building.load_factory(load, env_id)
        return cast(building.Factory, building.load_factory(pickling.loads, maker))

    def _build_env(self, member: Member, make: Callable[[], Any], rebuilds: int) -> None:
        self.enter(member, activity.BUILD)
        if self._entropy is not None:
            is_first = member.env_id == self._first_id
            generators.seed_for(self._entropy, member.env_id, rebuilds, with_torch=is_first)
        self._make(member, make)
        self._host.states[member.env_id - self._first_id] = activity.OPEN

    def _make(self, member: Member, make: Callable[[], Any]) -> None:
        tether = self._host.tether
        if tether is None:
            member.env = member.base_driver = building.build(make, self._host.cores)
            refuse_coroutines(member.env)
        else:
            build = functools.partial(tether.loop.build, make)
            member.env = building.build(build, self._host.cores)
            member.base_driver = Awaited(member.env, tether)
        member.driver = member.usual_driver()

    def run(self, call: Callable[[], object]) -> object:
        """Run some of an env's code where its other code runs, and await it if need be."""
        return call() if self._host.tether is None else self._host.tether.loop.run(call)

    def _revive(self, revival: Revival) -> None:
        member = self._members[revival.env_id]
        self.close_env(member)
        try:
            member.slot, member.options, member.restored = None, revival.reset_options, None
            make = self._load_factory(member.env_id, revival.factory)
            self._build_env(member, make, revival.rebuilds)
            member.obs, last_step = (  # only now, as the factory may bring their classes
                None if pickled is None else pickling.loads(pickled)
                for pickled in (revival.last_obs, revival.last_step)
            )
            for function, arguments in revival.settings:
                Seat(self, member).apply(function, arguments)
            member.driver = LostEpisode(member, self._seed_anew(member, revival), last_step)
            member.driver.last_info, member.reset_due = revival.last_info, revival.episode_over
        except Exception as error:
            self.close_env(member)
            member.env = member.base_driver = member.driver = Unbuilt(error)
        self.loop.writer.judge(member)

    def _seed_anew(self, member: Member, revival: Revival) -> int | None:
        """With `rebuild_every`, what a factory seeds must not begin each process alike."""
        if member.episodes.limit is None:
            return revival.seed
        if self.is_alone:
            generators.branch_off(member.env_id, revival.rebuilds)
        if revival.seed is None:
            return seed_of_its_own(member.env, member.env_id, revival.rebuilds)
        return revival.seed

    def close_env(self, member: Member) -> None:
        env, driver = member.env, member.base_driver
        member.judged.clear()
        member.env = member.base_driver = member.driver = Unbuilt(
            ShmvecError(f"env {member.env_id} was closed")
        )
        self._host.cores.pop(id(core_of(env)), None)
        if not isinstance(env, Unbuilt) and hasattr(env, "close"):
            self.enter(member, activity.CLOSE)
            try:
                (driver if isinstance(driver, Awaited) else env).close()
            except Exception:
                _log.warning("env %d raised while closing", member.env_id, exc_info=True)
        if not isinstance(env, Unbuilt):
            self._host.states[member.env_id - self._first_id] = 0
            progress.show()


def _doubt_about(env: object) -> Doubt | None:
    layers = layers_of(env, beneath_hooks=True)
    if getattr(env, "render_mode", None) == "human":
        return Doubt("", 'render_mode="human" needs a window for each', "")
    return doubt_about(layers)
