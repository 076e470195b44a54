"""Inside a worker: run its envs and the policy for a whole rollout."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shmvec._base import infos
from shmvec._base.batch import Batch
from shmvec._base.errors import from_signal_handler
from shmvec._base.objects import pickling
from shmvec._base.trees import Array
from shmvec._engine.core.words import ENCODING_SHIFT, HOLD_RESET, WHOLE_GROUP
from shmvec._engine.pool.lending import Lender
from shmvec._engine.pool.reader import Reader
from shmvec._engine.wire.actions import NOT_IN_RING, ActionRing, unpack
from shmvec._engine.wire.failures import Failure
from shmvec._engine.wire.messages import Result
from shmvec._engine.wire.ring import HOME_SLOT
from shmvec._engine.worker import activity
from shmvec._engine.worker.group import Group
from shmvec._engine.worker.member import LostEpisode, Member
from shmvec._engine.worker.writer import News
from shmvec._features.collect import shared_block
from shmvec._features.collect.policies import NoisyPolicy
from shmvec._features.collect.recorder import Form, Position, Recorder
from shmvec._features.collect.rollout import Decision
from shmvec._features.collect.shared_block import BlockFile, Journal
from shmvec._features.collect.stack import Travelling


class Task(NamedTuple):
    """One worker's part of a `collect`."""

    worker: int
    form: Form
    start: Position
    steps: int
    policy: bytes
    noise: tuple[int, ...]
    wrappers: Travelling
    block: BlockFile | None
    journal: list[bytes]  # what it did before a rebuild, where there is no block file


class Outcome(NamedTuple):
    """With `crashes`, the task is to be sent again once those envs have been rebuilt."""

    crashes: list[Failure]
    journal: list[bytes]
    made_progress: list[int]
    meters: Array | None  # if the caller cannot see them
    policy_seconds: float
    recorder: Recorder | None = None  # without the observations that are in the block file
    end: Position | None = None
    wrappers: Travelling | None = None
    latest: Sequence[object] = ()  # the envs' own observations, in restart mode


def collect(group: Group, members: list[Member], _: object, task: Task) -> list[Result]:
    others: list[Result] = [b""] * (len(members) - 1)
    group.loop.writer.formats.clear()  # each side must hear of every schema
    try:
        with task.block.opened() if task.block else contextlib.nullcontext() as descriptor:
            run = _Run(group, members, task, descriptor)
            outcome = run.to_the_end()
        if run.failures:
            return [*run.failures, *others][: len(members)]
        return [pickling.dumps(outcome, "the rollout", to_caller=True), *others]
    except Exception as error:
        if from_signal_handler(error):
            raise
        return [
            Failure(members[0].env_id, "collect, with the policy in its worker", error),
            *others,
        ]
    finally:
        group.loop.writer.formats.clear()


class _Run:
    """In restart mode it keeps a journal of all that the recorder is given, to give that again."""

    def __init__(
        self, group: Group, members: list[Member], task: Task, descriptor: int | None
    ) -> None:
        self.failures: list[Failure] = []  # that end the call
        self._group, self._members, self._task = group, members, task
        self._crashes: list[Failure] = []
        self._ring = ring = group.loop.ring
        self._ring_rows = np.array([member.row for member in members], np.int64)
        self._ids = np.array([member.env_id for member in members], np.int64)
        self._actions = ActionRing(group.core, ring, is_at_hand=True)
        space = members[0].env.observation_space
        self._reader = Reader(group.core, ring, Lender(ring, False, False), space, False)
        stores: list[Any] = []
        if descriptor is not None and task.block is not None:
            own = slice(members[0].env_id, members[-1].env_id + 1)
            whole = shared_block.stores_in(
                descriptor, task.form.observations, task.block.shape, False
            )
            stores = [None if each is None else each[:, own] for each in whole]
        self._is_shared = [each is not None for each in stores]
        self._recorder = Recorder(task.form, task.start, task.steps, members[0].env_id, stores)
        self._journal = (
            list(task.journal) if descriptor is None else Journal(descriptor, task.worker)
        )
        self._t, self._over = 0, np.zeros(len(members), np.bool_)
        self._progress = np.zeros(len(members), np.bool_)
        self._wrappers = task.wrappers.arrived()
        rows = slice(members[0].row, members[-1].row + 1)
        self._in_ring = [x[rows] for x in ring.observations[HOME_SLOT] if x is not None]
        self._rewards, self._ends = (
            ring.rewards[rows],
            (ring.terminated[rows], ring.truncated[rows]),
        )
        needs_batches = ring.layout.restarts or task.form.takes_batch or self._wrappers.stack
        self._may_skip_batches = ring.layout.observations.is_fixed and not needs_batches

    def to_the_end(self) -> Outcome:
        task, recorder, first = self._task, self._recorder, self._members[0]
        self._group.enter(first, activity.CALL)
        for entry in self._journal:
            self._note(*pickling.loads(entry))
        self._progress[:] = False
        noise = np.random.SeedSequence([*task.noise, task.worker, self._t])
        policy = NoisyPolicy(self._group.core, task.policy, noise)
        self._show_lost_envs_their_obs()
        while not (self._crashes or self.failures or self._group.is_cancelled()):
            if np.count_nonzero(self._over):
                self._reset(self._over.nonzero()[0])
            elif self._t < task.steps:
                self._step(recorder.decide(policy, self._t, None))
            else:
                return self._finished()
        return self._outcome()

    def _step(self, decision: Decision) -> None:
        form, stepper, size = self._task.form, self._group.loop.stepper, len(self._members)
        actions = form.split_actions(self._recorder.note_decision(self._t, None, decision), size)
        encoding, word = self._actions.write(actions, self._ring_rows), HOLD_RESET | WHOLE_GROUP
        if encoding == NOT_IN_RING:
            stepper.step(word, tuple(unpack(self._actions.pack(actions, range(size), _dumps))))
        else:
            stepper.step(word | encoding << ENCODING_SHIFT)
        news = self._group.loop.writer.take_news()
        is_usual = not (any(news) or any(map(np.count_nonzero, self._ends)))
        if is_usual and self._may_skip_batches and self._t + 1 < self._task.steps:
            self._group.enter(self._members[0], activity.CALL, for_env=False)
            self._recorder.note_usual_step(self._t, self._in_ring, self._rewards)
            self._t += 1
        elif (batch := self._rows(None, news, loses_episodes=True)) is not None:
            self._write_down(decision, batch)

    def _reset(self, rows: Array) -> None:
        loop = self._group.loop
        for member in [self._members[row] for row in rows]:
            try:
                loop.stepper.reset(member.env_id, {}, True)
            except Exception as error:
                loop.writer.fail(member, error, "reset")
        if (batch := self._rows(rows, loop.writer.take_news(), loses_episodes=False)) is not None:
            self._write_down(None, batch)

    def _rows(self, rows: Array | None, news: News, loses_episodes: bool) -> Batch | None:
        """Read what was just written. An env that crashed in a step ends its episode instead."""
        loop, first_id = self._group.loop, self._members[0].env_id
        extras, failures, schemas = news
        if failures and not (self._ring.layout.restarts and all(x.crashed for x in failures)):
            self.failures += failures
            return None
        self._crashes += failures
        for member in [
            self._members[each.env_id - first_id] for each in failures if loses_episodes
        ]:
            member.driver, member.reset_due = LostEpisode(member, None, None), False
            member.obs = self._own_obs(member.env_id - first_id)
            loop.stepper.step(HOLD_RESET | member.env_id, (None,))
            more, _, new = loop.writer.take_news()
            extras, schemas = extras | more, schemas + new
        self._group.enter(self._members[0], activity.CALL, for_env=False)
        if failures and rows is not None:
            rows = np.setdiff1d(rows, [each.env_id - first_id for each in failures])
        if schemas:
            self._reader.columns.learn(0, schemas)
        offset = first_id - self._members[0].row
        index = self._ring_rows if rows is None else self._ring_rows[rows]
        read = self._reader.read(index, HOME_SLOT, {x - offset: y for x, y in extras.items()})
        read.index = self._ids if rows is None else self._ids[rows]
        flags = read.terminated, read.truncated, read.first
        return Batch(read.index, read.obs, read.rewards, *flags, infos.batched(read))

    def _write_down(self, decision: Decision | None, batch: Batch) -> None:
        entry = None
        if self._ring.layout.restarts:
            is_in_block = all(self._is_shared or [False]) and not self._wrappers.stack
            needs_obs = (
                not is_in_block or decision is None or (batch.terminated | batch.truncated).any()
            )
            entry = _dumps(
                (decision, batch if needs_obs else dataclasses.replace(batch, obs=None)), "a step"
            )
        self._note(decision, batch, has_decision=True)
        if entry is not None:
            self._journal.append(entry)

    def _note(self, decision: Decision | None, batch: Batch, has_decision: bool = False) -> None:
        recorder, t, wrappers = self._recorder, self._t, self._wrappers
        if decision is None:
            rows = batch.env_ids - self._members[0].env_id
            recorder.note_starts(t, rows, wrappers.process(batch))
            self._over[rows] = False
            return
        if not has_decision:
            recorder.note_decision(t, None, decision)
        if batch.obs is None:
            batch = dataclasses.replace(
                batch, obs=recorder.form.observations.unflatten(recorder.obs.get(t + 1))
            )
        own_rewards = batch.rewards if wrappers.stack else None
        ended = recorder.note_steps(t, None, wrappers.process(batch), own_rewards)
        if ended is not None:
            self._over[ended] = True
        if self._ring.layout.restarts:
            self._progress |= recorder.valid[t]
        self._t += 1

    def _show_lost_envs_their_obs(self) -> None:
        for row, member in enumerate(self._members):
            if isinstance(member.driver, LostEpisode):
                member.obs, member.reset_due = self._own_obs(row), False

    def _own_obs(self, row: int) -> object:
        """Return an env's latest observation, before any normaliser."""
        tree, rows = self._task.form.observations, np.array([row])
        leaves = self._wrappers.raw_leaves(rows) or self._recorder.obs.get((self._t, rows))
        return tree.unflatten([leaf[0] for leaf in leaves])

    def _outcome(self) -> Outcome:
        meters = None
        if not self._ring.layout.shared:
            meters, self._ring.meters[:] = self._ring.meters.copy(), 0
        journal = self._journal if isinstance(self._journal, list) and self._crashes else []
        progress = self._ids[self._progress].tolist()
        return Outcome(self._crashes, journal, progress, meters, self._recorder.policy_seconds)

    def _finished(self) -> Outcome:
        recorder, end = self._recorder, self._recorder.end()
        rows = range(len(self._members)) if self._ring.layout.restarts else ()
        latest = [self._own_obs(row) for row in rows]
        for at, is_shared in enumerate(self._is_shared):
            recorder.obs.stores[at] = None if is_shared else recorder.obs.stores[at]
        self._wrappers.leave()
        del recorder.form  # the caller has it
        return self._outcome()._replace(
            recorder=recorder, end=end, wrappers=self._wrappers, latest=latest
        )


def _dumps(value: object, what: str) -> bytes:
    return pickling.dumps(value, what, to_caller=True)
