"""`Player`: ask an evaluation's policy, and keep its memory and its chunks for each env."""

from __future__ import annotations

import dataclasses
from time import monotonic
from typing import Any

import numpy as np

from shmvec._base import policies
from shmvec._base.arguments import plain_actions
from shmvec._base.batch import Batch
from shmvec._base.containers import closed
from shmvec._base.leaves import take_obs
from shmvec._base.policies import Decision, Policy
from shmvec._base.rows import Rows, join
from shmvec._base.store import Columns
from shmvec._base.trees import Array
from shmvec._features.episodes.evaluation.chunks import Chunks
from shmvec._features.episodes.finite import LABELS, label
from shmvec._features.episodes.schedule import Schedule

_SLOW_RESET_SECONDS = 1.0


class Player:
    """It sends nothing, so an async policy's tasks may use it."""

    def __init__(
        self,
        schedule: Schedule,
        policy: Policy,
        takes_batch: bool,
        memory: object,
        chunk: int | None,
    ) -> None:
        self.policy, self.seconds = policy, 0.0  # of its latest call
        self.chunks: Chunks | None = None
        self._schedule, self._takes_batch, self._chunk = schedule, takes_batch, chunk
        self._memory_tree, self._memory_kinds, self._fresh = policies.memory_form(memory)
        self._converts_actions = any(x.converts_actions for x in schedule.spec.stages)
        self._waiting: list[Rows] = []  # for a full batch

    def resize(self, size: int) -> None:
        if self._chunk is not None:
            split = self._schedule.split
            self.chunks = Chunks(split, int(self._chunk), size, self._converts_actions)
        self._memory = Columns("the memory", (size,))

    def forget(self, env_ids: list[int]) -> None:
        """These envs' resets have just been sent."""
        if self._memory_tree is not None:
            self._memory.put(env_ids, policies.repeated(self._fresh, len(env_ids)))
        if self.chunks is not None:
            self.chunks.drop(env_ids)

    def gathered(self, rows: Rows) -> Rows | None:
        """Return a plain policy's next batch, if one is due now that these rows await it.

        Batch rule: with chunks, it is due when no env is at work, so it has all that have an
        episode. Only a reset that outlasts a second and a call of the policy is not waited for.
        """
        schedule = self._schedule
        self._waiting += [rows] if len(rows.env_ids) else []
        if not self._waiting:
            return None
        if self.chunks is not None and (at_work := schedule.count_in_flight()):
            patience = max(_SLOW_RESET_SECONDS, self.seconds)
            if self.chunks.count_slow_resets(schedule.beneath.in_flight(), patience) < at_work:
                return None
        parts, self._waiting = self._waiting, []
        return join(schedule.tree, parts)

    def ask(self, rows: Rows) -> object:
        arguments = [self._as_batch(rows) if self._takes_batch else rows.obs]
        if self._memory_tree is not None:
            memory = self._memory_tree.unflatten(self._memory.get(rows.env_ids))
            arguments.append(closed(memory, self._memory_kinds))
        began = monotonic()
        answer = self.policy(*arguments)
        self.seconds = monotonic() - began
        return answer

    def note(self, answer: object, env_ids: Array) -> tuple[object, object]:
        """Take the policy's answer. Return the actions of these envs' next step, and its extras."""
        actions, extras, memory = answer, None, None
        if isinstance(answer, Decision):
            actions, extras, memory = answer.actions, answer.extras, answer.memory
        split, count = self._schedule.split, len(env_ids)
        if memory is not None or self._memory_tree is not None:
            self._memory.put(env_ids, policies.memory_leaves(memory, count, self._memory_tree))
        actions = policies.opened_actions(actions, split.tree, {})
        if self.chunks is None:
            return plain_actions(split, actions, count, self._converts_actions), extras
        self.chunks.put(actions, env_ids)
        return self.chunks.next_actions(env_ids), extras

    def rows_of(self, rows: Rows, at: Array) -> Rows:
        """Return a copy of some rows, with only what the policy reads."""
        if self._takes_batch:
            return rows.take(self._schedule.tree, at)
        obs, unread = rows.obs, at
        obs = obs.take(at, 0) if type(obs) is np.ndarray else take_obs(self._schedule.tree, obs, at)
        return Rows(rows.env_ids[at], obs, unread, unread, unread, unread, {})

    def _as_batch(self, rows: Rows) -> Batch:
        batch, labels = rows.as_batch(), dict[str, Any]()
        label(labels, *self._schedule.keys[:, rows.env_ids])
        own = {
            f"{mask}env_{key}" if key != "active" else mask + key: batch.infos[mask + key]
            for key in batch.infos.keys() & LABELS
            for mask in ("", "_")
            if mask + key in batch.infos
        }  # our "active" says nothing here
        return dataclasses.replace(
            batch, env_ids=rows.env_ids.copy(), infos=batch.infos | labels | own
        )
