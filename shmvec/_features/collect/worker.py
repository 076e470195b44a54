"""Inside a worker: run its envs, the wrappers' stages and the policy for a whole rollout."""

from __future__ import annotations

import contextlib
import functools
import pickle
from collections.abc import Callable, Generator
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from shmvec._base.containers import Kinds
from shmvec._base.objects import pickling
from shmvec._base.rows import Rows
from shmvec._base.stage import Plain, Stage
from shmvec._base.store import Latest
from shmvec._base.trees import Array
from shmvec._engine import Crew
from shmvec._features.collect.changes import Watch
from shmvec._features.collect.guest import Guest
from shmvec._features.collect.packing import Packed
from shmvec._features.collect.recorder import Form, Policy, Position, Recorder
from shmvec._features.collect.shared_block import BlockFile

_Result = TypeVar("_Result")


class Task(NamedTuple):
    """One worker's part of a rollout."""

    worker: int
    form: Form
    start: Position
    steps: int
    stages: Packed | bytes  # a plain pickle if all are ours
    noise: tuple[int, ...] = ()
    block: BlockFile | None = None


class Outcome(NamedTuple):
    recorder: Recorder  # without the observations that are in the block file
    end: Position
    stages: list[tuple[Plain, Latest]]  # each one's report, and the last rows that it gave


class _Bequest(NamedTuple):
    """Where a rollout stands when its env is due a new process."""

    recorder: Recorder
    stages: list[Stage]
    t: int  # the step that ended the episode
    ended: Array


def collect(crew: Crew, task: Task, packed: Packed) -> Generator[bytes | None, None, Outcome]:
    """`packed` is the policy, with its memory's containers, which may be of its own classes."""
    # Another attempt needs other noise, or it would take the same fatal action.
    guest = Guest(crew, 1, np.random.SeedSequence([*task.noise, task.worker, crew.attempt]))
    policy, kinds = cast("tuple[Policy, Kinds]", guest.load(packed))
    form = task.form._replace(memory_kinds=kinds)
    with guest, _Stack(crew, task) as stack:
        if not crew.runs_users_code:
            guest.stay()
        watch, group = guest.run(Watch, policy, guest.classes.is_new), crew.env_ids
        blocks = task.block.stores(form.observations, group) if task.block else []

        def leave() -> Recorder:
            """Return it without what the caller and a successor have of their own."""
            guest.run(watch.require_unchanged, guest.keys)
            stores = recorder.obs.stores
            for at, block in enumerate(blocks):
                stores[at] = None if stores[at] is block else stores[at]
            del recorder.form
            return recorder

        def bequeath(t: int, ended: Array) -> bytes:
            stack.reports()  # which may refuse what a wrapper has done
            bequest = _Bequest(leave(), stack.stages, t, ended)
            return pickling.dumps(bequest, "the rollout, for rebuild_every,", to_caller=True)

        def start_anew(t: int, ended: Array) -> Generator[bytes | None, None, None]:
            rows = yield from crew.reset(ended, functools.partial(bequeath, t, ended))
            rows = stack.on_rows(rows, t + 1 == task.steps)
            recorder.note_obs(t + 1, rows.env_ids - group.start, rows.obs)
            recorder.note_starts(t + 1, rows)

        if crew.bequest is None:
            recorder, last = Recorder(form, task.start, task.steps, group.start, blocks), -1
        else:
            recorder, stack.stages, last, over = cast(_Bequest, pickling.loads(crew.bequest))
            recorder.form, stores = form, recorder.obs.stores
            stores[:] = [blocks[at] if x is None else x for at, x in enumerate(stores)]
            yield from start_anew(last, over)
        policy = functools.partial(guest.run, policy)
        needs_rows = form.takes_batch or form.agents or stack.stages
        for t in range(last + 1, task.steps):
            actions = recorder.note_decision(t, None, recorder.decide(policy, t, None))
            is_usual, is_last = crew.step(stack.on_actions(actions)), t + 1 == task.steps
            if is_usual and not (is_last or needs_rows) and recorder.rewards.ndim == 2:
                recorder.note_usual(t, crew.obs, crew.rewards)
                continue
            rows = stack.on_rows(crew.rows(), is_last)
            recorder.note_obs(t + 1, None, rows.obs)
            if (ended := recorder.note_steps(t, None, rows)) is not None:
                yield from start_anew(t, ended)
        end = recorder.end(task.steps)
        return Outcome(leave(), end, stack.reports())


class _Stack(contextlib.ExitStack):
    """The worker's copies of the wrappers' stages."""

    def __init__(self, crew: Crew, task: Task) -> None:
        super().__init__()
        self._group, self._env_ids = crew.env_ids, np.array(crew.env_ids)
        self._run: Callable[..., Any] = _call
        self._watch: Watch | None = None  # over what a user's wrapper holds outside itself
        if isinstance(task.stages, bytes):
            self.stages: list[Stage] = pickle.loads(task.stages)
        else:
            seeds = np.random.SeedSequence(
                [*task.noise, task.worker], spawn_key=(1 + crew.attempt,)
            )
            guest = self.enter_context(Guest(crew, 2, seeds))
            self.stages, self._run = cast(list[Stage], guest.load(task.stages)), guest.run
            self._watch = guest.run(Watch, None, guest.classes.is_new, "a vector wrapper")
        self._latest = [Latest() for _ in self.stages]

    def on_actions(self, actions: object) -> object:
        for stage in reversed(self.stages):
            actions = self._run(stage.on_actions, actions, self._env_ids)
        return actions

    def on_rows(self, rows: Rows, is_last: bool) -> Rows:
        for at, stage in enumerate(self.stages):
            rows = self._run(stage.on_rows, rows)
            if is_last and stage.changes:
                obs = rows.obs if "obs" in stage.changes else None
                self._latest[at].note(rows.env_ids, obs, rows.public_infos())
        return rows

    def reports(self) -> list[tuple[Plain, Latest]]:
        reports = [self._run(stage.report, self._group) for stage in self.stages]
        if self._watch is not None:
            self._run(self._watch.require_unchanged, [])
        return list(zip(reports, self._latest, strict=True))


def _call(function: Callable[..., _Result], *arguments: object) -> _Result:
    return function(*arguments)
