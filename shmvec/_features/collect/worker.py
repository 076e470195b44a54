"""Inside a worker: run its envs, the wrappers' stages and the policy for a whole rollout."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from typing import Any, NamedTuple, cast

import numpy as np
from gymnasium.vector import AutoresetMode

from shmvec._base.objects import pickling
from shmvec._base.rows import Rows, join
from shmvec._base.source import Resets, Source, Spec, Terms
from shmvec._base.stage import Plain, Stage
from shmvec._base.store import Latest
from shmvec._base.trees import Array
from shmvec._engine import Crew
from shmvec._features.collect import loops, shared_block
from shmvec._features.collect.policies import Noise
from shmvec._features.collect.recorder import Form, Places, Policy, Position, Recorder, Steps
from shmvec._features.collect.shared_block import BlockFile, Journal


class Task(NamedTuple):
    """One worker's part of a `collect`."""

    worker: int
    form: Form
    start: Position
    steps: int
    policy: bytes
    stages: bytes
    noise: tuple[int, ...]
    block: BlockFile | None


class Outcome(NamedTuple):
    recorder: Recorder  # without the observations that are in the block file
    end: Position
    stages: list[tuple[Plain, Latest]]  # each one's report, and the last rows that it gave


def collect(crew: Crew, task: Task) -> Outcome:
    with task.block.opened() if task.block else contextlib.nullcontext() as descriptor:
        return _Run(crew, task, descriptor).to_the_end()


class _Run:
    """The source for the loop. In restart mode it keeps a journal of the policy's decisions and
    the envs' rows. When it is run again, it gives those first.
    """

    spec = Spec(AutoresetMode.DISABLED)

    def __init__(self, crew: Crew, task: Task, descriptor: int | None) -> None:
        self._crew, self._task, self._t = crew, task, 0
        group, tree = crew.env_ids, task.form.observations
        self._env_ids, self._resetting = np.array(group), np.arange(0)
        # It is seeded alike each time, so that the journal's rows pass the stages alike.
        noise = Noise(crew, 2, np.random.SeedSequence([*task.noise, task.worker], spawn_key=(1,)))
        self._stages = cast(list[Stage], noise.load(task.stages)) if task.stages else []
        has_users = any(stage.runs_users_code for stage in self._stages)
        self._aside: Any = noise.run if has_users else lambda call, *given: call(*given)
        self._latest = [Latest() for _ in self._stages]
        self._blocks: list[Any] = [None] * len(tree.leaves)
        if descriptor is not None and task.block is not None and task.block.shape[0]:
            whole = shared_block.stores_in(descriptor, tree, task.block.shape, False)
            self._blocks = [None if x is None else x[:, group.start : group.stop] for x in whole]
        self._recorder = Recorder(task.form, task.start, task.steps, group.start, self._blocks)
        self._journal = crew.carried if descriptor is None else Journal(descriptor, task.worker)
        self._earlier = map(
            pickling.loads, self._journal[:] if isinstance(self._journal, list) else self._journal
        )
        self._next: tuple[bytes, Rows] | None = next(self._earlier, None)
        self._unwritten: list[bytes] = []

    def to_the_end(self) -> Outcome:
        recorder, group = self._recorder, self._crew.env_ids
        loops.in_lock_step(cast(Source, self), recorder, self._act)
        self._write()
        end, reports = recorder.end(recorder.steps), [x.report(group) for x in self._stages]
        pairs = zip(recorder.obs.stores, self._blocks, strict=True)
        recorder.obs.stores = [None if store is block else store for store, block in pairs]
        del recorder.form  # the caller has it
        return Outcome(recorder, end, list(zip(reports, self._latest, strict=True)))

    @functools.cached_property
    def _policy(self) -> Policy:
        seeds = np.random.SeedSequence([*self._task.noise, self._task.worker, self._t])
        noise = Noise(self._crew, 1, seeds)
        return functools.partial(noise.run, cast(Policy, noise.load(self._task.policy)))

    def _act(self, t: Steps, places: Places) -> object:
        self._write()
        recorder = self._recorder
        if self._next is not None:
            return recorder.note_decision(t, places, pickling.loads(self._next[0]))
        decision = recorder.decide(self._policy, t, places)
        self._decision = self._crew.restarts and _dumps(decision)  # before a stage can change it
        return recorder.note_decision(t, places, decision)

    def step(self, actions: object, terms: Terms) -> Rows:
        for stage in reversed(self._stages):
            actions = self._aside(stage.on_actions, actions, self._env_ids)
        self._t += 1
        if self._next is not None:
            return self._through_stages(self._replayed())
        rows = self._crew.step(actions)
        if self._crew.restarts:
            is_in_block = not (
                self._stages or rows.ended().any() or any(x is None for x in self._blocks)
            )
            kept = dataclasses.replace(rows, obs=None) if is_in_block else rows
            self._unwritten.append(_dumps((self._decision, kept)))
        return self._through_stages(rows)

    def send_reset(self, resets: Resets, env_ids: Array, terms: Terms) -> None:
        self._resetting = env_ids

    def take(self, count: None, timeout: None) -> Rows:
        """An env that crashes in its reset gives its row only when this is run again."""
        parts = []
        while True:
            self._write()
            is_new = self._next is None
            parts.append(rows := self._crew.reset(self._resetting) if is_new else self._replayed())
            if is_new and self._crew.restarts:
                self._journal.append(_dumps((None, rows)))
            if len(rows.env_ids) == len(self._resetting):
                break
            self._resetting = np.setdiff1d(self._resetting, rows.env_ids)
        return self._through_stages(join(self._task.form.observations, parts))

    def _replayed(self) -> Rows:
        assert self._next is not None
        rows, self._next = self._next[1], next(self._earlier, None)
        if rows.obs is None:
            rows.obs = self._task.form.observations.unflatten(self._recorder.obs.get(self._t))
        self._crew.note(rows)
        return rows

    def _write(self) -> None:
        """A step's entry waits until the recorder has put its observations into the block."""
        while self._unwritten:
            self._journal.append(self._unwritten.pop(0))

    def _through_stages(self, rows: Rows) -> Rows:
        for stage, latest in zip(self._stages, self._latest, strict=True):
            rows = self._aside(stage.on_rows, rows)
            if self._t == self._task.steps and stage.changes:
                obs = rows.obs if "obs" in stage.changes else None
                latest.note(rows.env_ids, obs, rows.public_infos())
        return rows


def _dumps(entry: object) -> bytes:
    return pickling.dumps(entry, "a step", to_caller=True)
