"""Step a stack of wrappers for one `collect`, with the policy in this process."""

from __future__ import annotations

from typing import Any

import numpy as np

from shmvec._base import leaves as batch_rows
from shmvec._base.batch import Batch
from shmvec._base.trees import Array, Tree
from shmvec._features.collect.recorder import Policy, Recorder
from shmvec._vector.env import AsyncVectorEnv
from shmvec._vector.sharded import ShardedVectorEnv
from shmvec._vector.wrapper import BatchWrapper, layers, own_rewards_of


class CallersLoop:
    """Single envs make no autoreset meanwhile, so in every mode their resets are ours to send."""

    def __init__(self, envs: Any, recorder: Recorder, policy: Policy) -> None:
        self._envs, self._recorder, self._policy = envs, recorder, policy
        self._core: AsyncVectorEnv = envs.unwrapped
        self._everyone = np.arange(recorder.size)
        self._own_rewards = own_rewards_of(envs)
        # A wrapper's own `process_actions` gets them as the policy gave them, tensors and all.
        self._converts = any(
            type(each).process_actions is not BatchWrapper.process_actions
            for each in layers(envs)
            if isinstance(each, BatchWrapper)
        )

    def run(self, batch_size: int | None) -> None:
        core = self._core
        is_off = isinstance(core, ShardedVectorEnv) and core.autoreset_mode.value == "Disabled"
        core._pool.holds_resets = not self._recorder.form.has_own_resets
        try:
            if batch_size is None or is_off:  # only a lock-step can reset some rows of a shard
                self._in_lock_step(is_off)
            else:
                self._by_first_k(batch_size)
        finally:
            core._pool.holds_resets = False

    def _in_lock_step(self, resets_by_mask: bool) -> None:
        envs, recorder, core = self._envs, self._recorder, self._core
        form = recorder.form
        needs_batches = envs is not core or form.takes_batch or form.has_own_resets
        may_skip_batches = not needs_batches and form.observations.is_fixed
        for t in range(recorder.steps):
            obs, rewards, terminated, truncated, infos = envs.step(self._actions(t, None))
            is_usual = not (np.count_nonzero(terminated) or np.count_nonzero(truncated))
            if is_usual and may_skip_batches and rewards.ndim == 1 and t + 1 < recorder.steps:
                recorder.note_usual_step(t, form.observations.flatten(obs, "observation"), rewards)
                continue
            batch = Batch(self._everyone, obs, rewards, terminated, truncated, core._first, infos)
            ended = recorder.note_steps(t, None, batch, self._own(batch))
            if ended is not None and not recorder.form.has_own_resets:
                envs.send_reset(ended)
                starts = envs.recv()
                recorder.note_starts(t + 1, starts.env_ids, starts)
            elif ended is not None and resets_by_mask:
                rows, starts = reset_what_is_over(envs)
                if len(rows):
                    recorder.note_starts(t + 1, rows, starts)

    def _by_first_k(self, k: int) -> None:
        envs, recorder = self._envs, self._recorder
        steps, in_flight = np.zeros(recorder.size, np.int64), recorder.size
        first_k = recorder.size if recorder.form.has_own_resets else k
        for start in range(0, recorder.size, first_k):
            ids = self._everyone[start : start + first_k]
            envs.send(self._actions(steps[ids], ids), ids)
        while in_flight:
            batch = envs.recv(min(k, in_flight))
            ready, ended = self._note(batch, steps)
            if ended is not None:
                envs.send_reset(ended)
            in_flight -= len(batch.env_ids) - (0 if ended is None else len(ended))
            if len(ready := ready[steps[ready] < recorder.steps]):
                envs.send(self._actions(steps[ready], ready), ready)
                in_flight += len(ready)

    def _note(self, batch: Batch, steps: Array) -> tuple[Array, Array | None]:
        """Return the envs that can take an action, and those that need a reset."""
        recorder, ids = self._recorder, batch.env_ids
        tree, resets = recorder.form.observations, not recorder.form.has_own_resets
        if resets and np.count_nonzero(batch.first):
            starts = batch_rows.take(tree, batch, batch.first.nonzero()[0])
            recorder.note_starts(steps[starts.env_ids], starts.env_ids, starts)
            batch = batch_rows.take(tree, batch, (~batch.first).nonzero()[0])
        stepped, ended = batch.env_ids, None
        if len(stepped):
            ended = recorder.note_steps(steps[stepped], stepped, batch, self._own(batch))
            steps[stepped] += 1
        if ended is None or not resets:
            return ids, None
        return ids[~np.isin(ids, ended)], ended

    def _actions(self, t: int | Array, rows: Array | None) -> Any:
        decision = self._recorder.decide(self._policy, t, rows)
        plain = self._recorder.note_decision(t, rows, decision)
        return decision.actions if self._converts else plain

    def _own(self, batch: Batch) -> Array | None:
        return None if self._own_rewards is None else self._own_rewards.of(batch)


def reset_what_is_over(envs: Any) -> tuple[Array, Batch]:
    """Reset the envs, rows or games whose episodes have ended. Return those and their new rows."""
    mask, size = envs.unwrapped._over, envs.num_envs
    if not mask.any():
        empty = batch_rows.blank_obs(envs.single_observation_space, 0)
        return mask.nonzero()[0], Batch(
            np.arange(0), empty, np.zeros(0), mask[:0], mask[:0], mask[:0], {}
        )
    obs, infos = envs.reset(options={"reset_mask": mask.copy()})
    rows, no = np.flatnonzero(envs.unwrapped._first), np.zeros(size, np.bool_)
    whole = Batch(np.arange(size), obs, np.zeros(size), no, no, no, infos)
    return rows, batch_rows.take(Tree(envs.single_observation_space), whole, rows)
