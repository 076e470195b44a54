"""`Crew`: a worker's envs, for a job that steps them itself."""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator, Hashable
from typing import TYPE_CHECKING, NamedTuple, TypeVar, cast

import numpy as np

from shmvec._base.arguments import ActionSplitter
from shmvec._base.errors import ShmvecError, from_signal_handler
from shmvec._base.leaves import copied, take_obs
from shmvec._base.objects import pickling
from shmvec._base.rows import Rows, join
from shmvec._base.trees import Array
from shmvec._engine.core import Core
from shmvec._engine.core.stepper import Driver
from shmvec._engine.core.streams import Streams
from shmvec._engine.core.words import ENCODING_SHIFT, HOLD_RESET, WHOLE_GROUP
from shmvec._engine.wire.actions import NOT_IN_RING, ActionRing, unpack
from shmvec._engine.wire.failures import Failure
from shmvec._engine.wire.messages import Report, Result
from shmvec._engine.wire.reader import Reader
from shmvec._engine.wire.ring import HOME_SLOT
from shmvec._engine.worker import activity
from shmvec._engine.worker.member import LostEpisode, Member, Unbuilt
from shmvec._engine.worker.streams import new_streams

if TYPE_CHECKING:
    from shmvec._engine.worker.group import Group

_Result = TypeVar("_Result")


class Order(NamedTuple):
    task: bytes
    shared: object
    label: str
    bequest: bytes | None = None  # of the same job, in this worker's predecessor


class Paused(NamedTuple):
    request_id: int
    crew: Crew
    job: Generator[bytes | None, None, object]


class _StoppedError(Exception):
    """Ends the job, at a failure or a cancel."""


def drive(
    group: Group, members: list[Member], function: Callable[..., object], order: Order, attempt: int
) -> list[Result]:
    """Run a job until it ends or pauses. The same request again lets it go on.

    If its env `is_spent`, the job yields a bequest, and is then begun with that in a new process.
    """
    formats, paused, group.paused = group.loop.writer.formats, group.paused, None
    formats.clear()  # each side must hear of every schema
    try:
        if paused is None or paused.request_id != group.request_id:
            crew = Crew(group, members, attempt, order.bequest)
            job = function(crew, pickling.loads(order.task), order.shared)
            paused = Paused(group.request_id, crew, cast("Generator[bytes, None, object]", job))
        try:
            bequest = next(paused.job)
        except StopIteration as end:
            return [paused.crew.report(_dumps(end.value, "the rollout"))]
        except _StoppedError:
            return [*paused.crew.failures]
        group.paused = paused
        return [paused.crew.report(None, bequest)]
    except Exception as error:
        if from_signal_handler(error):
            raise
        return [Failure(members[0].env_id, order.label, error)]
    finally:
        formats.clear()


class Crew:
    """It steps all its envs together, and makes no autoreset. Ids are the pool's."""

    def __init__(
        self, group: Group, members: list[Member], attempt: int, bequest: bytes | None
    ) -> None:
        self.attempt = attempt  # how often the job has been begun before, in other processes
        self.bequest = bequest
        # A rebuild runs the user's factory.
        self.runs_users_code = group.loop.ring.layout.restarts or group.runs_users_code
        self.env_ids = range(members[0].env_id, members[-1].env_id + 1)
        self.failures: list[Failure] = []  # that end the job for good
        self._group, self._members, self._loop = group, members, group.loop
        ring, env = group.loop.ring, members[0].env
        self._restarts, self._keeps = ring.layout.restarts, ring.layout.keeps
        self._tree = ring.layout.observations
        self._split = ActionSplitter(env.action_space, ring.layout.actions)
        self._ring_rows = np.array([member.row for member in members], np.int64)
        self._actions = ActionRing(group.core, ring, is_at_hand=True)
        self._reader = Reader(
            group.core, ring, env.observation_space, batches=True, autoresets=False
        )
        own = slice(members[0].row, members[-1].row + 1)
        self.obs = [None if x is None else x[own] for x in ring.observations[HOME_SLOT]]
        self.rewards = ring.rewards[own]
        self._ends = ring.terminated[own].data, ring.truncated[own].data
        self._crashes: list[Failure] = []
        self._progress = np.zeros(len(members), np.bool_)
        # If it `keeps`: each env's latest observation, with its place in a batch if it is in one.
        self._latest: list[tuple[object, int | None]] = [
            (
                x.obs
                if isinstance(x.driver, LostEpisode)
                else copied(group.loop.writer.latest(x).obs),
                None,
            )
            for x in (members if self._keeps else ())
        ]
        self._show_lost_envs_their_obs()
        group.enter(members[0], activity.CALL)

    def aside(self, stream: int, function: Callable[..., _Result], *arguments: object) -> _Result:
        """Run the job's code with global generators of its own: those of stream 1 or 2."""
        streams = _more_streams(cast(Hashable, self._group.core))
        try:
            streams.hand_to(stream)
            return function(*arguments)
        finally:
            streams.hand_to(0)

    def step(self, actions: object) -> bool:
        """Return whether the step was usual: no episode has ended, and `obs` and `rewards` have it.

        An env that crashes ends its episode, as a lost one.
        """
        if self._group.is_cancelled():
            raise _StoppedError
        size, word = len(self._members), HOLD_RESET | WHOLE_GROUP
        if (encoding := self._actions.write(actions, self._ring_rows)) == NOT_IN_RING:
            actions = self._split(actions, size)
            encoding = self._actions.write(actions, self._ring_rows)
        if encoding == NOT_IN_RING:
            given = tuple(unpack(self._actions.pack(actions, range(size), _dumps)))
            is_unusual = self._loop.stepper.step(word, given)
        else:
            is_unusual = self._loop.stepper.step(word | encoding << ENCODING_SHIFT)
        self._group.enter(self._members[0], activity.CALL, for_env=False)
        return not (is_unusual or self._restarts or any(map(any, self._ends)))

    def rows(self) -> Rows:
        """Return those of the step, as it must be asked for unless that was usual."""
        rows = self._read(None)
        if self._restarts:
            self._progress |= rows.stepped()
        return rows

    def reset(
        self, env_ids: Array, bequeath: Callable[[], bytes]
    ) -> Generator[bytes | None, None, Rows]:
        """The job pauses here, while the caller has the envs rebuilt that have crashed."""
        parts = []
        while len(env_ids):
            if self._crashes:
                yield bequeath() if self._crashes[0].is_spent else None
            for member in [self._members[at] for at in env_ids - self.env_ids.start]:
                try:
                    self._loop.stepper.reset(member.env_id, {}, True)
                except Exception as error:
                    self._loop.writer.fail(member, error, "reset")
            parts.append(self._read(env_ids))
            env_ids = np.array([each.env_id for each in self._crashes], np.int64)
        return join(self._tree, parts)

    def report(self, value: bytes | None, bequest: bytes | None = None) -> Report:
        ring, meters = self._loop.ring, None
        if not ring.layout.shared:
            meters, ring.meters[:] = ring.meters.copy(), 0
        progress = (np.flatnonzero(self._progress) + self.env_ids.start).tolist()
        places = () if value is bequest is None else range(len(self._latest))
        latest = [_dumps(self._latest_obs(at), "the last observation") for at in places]
        crashes, self._crashes, self._progress[:] = self._crashes, [], False
        return Report(value, crashes, progress, latest, meters, bequest)

    def _read(self, env_ids: Array | None) -> Rows:
        """Read the rows of a step, or those of these envs' resets."""
        loop, first_id = self._loop, self.env_ids.start
        extras, failures, schemas = loop.writer.take_news()
        if not all(x.is_spent or (self._restarts and x.crashed) for x in failures):
            self.failures += failures
            raise _StoppedError
        self._crashes += failures
        for failure in failures if env_ids is None else ():
            member = self._members[failure.env_id - first_id]
            member.driver = LostEpisode(member, None, None)
            self._show_lost_envs_their_obs()
            loop.stepper.step(HOLD_RESET | member.env_id, (None,))
            more, _, new = loop.writer.take_news()
            extras, schemas = extras | more, schemas + new
        for failure in failures:  # if the caller never reads of this, its next reset must crash
            if failure.is_spent:
                continue
            crashed = ShmvecError(f"it crashed in a call that was given up: {failure.summary}")
            self._members[failure.env_id - first_id].driver = cast(Driver, Unbuilt(crashed))
        self._group.enter(self._members[0], activity.CALL, for_env=False)
        if schemas:
            self._reader.columns.learn(0, schemas)
        offset, index = first_id - self._members[0].row, self._ring_rows
        if env_ids is not None:
            failed = [each.env_id for each in failures]
            index = (np.setdiff1d(env_ids, failed) if failed else env_ids) - offset
        rows = self._reader.read(index, None, {x - offset: y for x, y in extras.items()})
        rows.env_ids = index + offset
        if self._keeps:
            obs = take_obs(self._tree, rows.obs, np.arange(len(index)))  # a copy
            for at, env_id in enumerate(rows.env_ids.tolist()):
                self._latest[env_id - first_id] = obs, at
        return rows

    def _show_lost_envs_their_obs(self) -> None:
        for row, member in enumerate(self._members if self._restarts else ()):
            if isinstance(member.driver, LostEpisode):
                member.obs, member.reset_due = self._latest_obs(row), False

    def _latest_obs(self, row: int) -> object:
        obs, at = self._latest[row]
        return obs if at is None else self._tree.map(lambda leaf: leaf[at], obs)


@functools.cache
def _more_streams(core: Core) -> Streams:
    """Stream 0 is that of whichever env held the generators last."""
    streams = new_streams(core, 3)
    for stream in (1, 2):  # or they would share that env's bit generator
        streams.hand_to(stream)
        np.random.mtrand.set_bit_generator(np.random.MT19937(stream))
    streams.hand_to(0)
    return streams


def _dumps(value: object, what: str) -> bytes:
    return pickling.dumps(value, what, to_caller=True)
