"""The caller's side of a rollout in the workers: one request and one reply for each."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from shmvec._base import leaves as batch_rows
from shmvec._base.objects import pickling
from shmvec._engine.pool.pool import Pool
from shmvec._features.collect import shared_block, worker
from shmvec._features.collect.recorder import Form, Position, Recorder
from shmvec._features.collect.shared_block import BlockFile
from shmvec._features.collect.stack import Stack

_WORTH_A_MAPPING_BYTES = 1 << 20  # a process can have only 65,000, and users keep rollouts


def run(
    pool: Pool,
    stack: Stack,
    form: Form,
    start: Position,
    steps: int,
    packed: bytes,
    noise: tuple[int, ...],
) -> tuple[list[Recorder], list[Any], Position]:
    """Return each worker's recorder, the block of observations, and where the envs now stand."""
    shape = steps + 1, pool.num_envs
    size = sum(shared_block.block_bytes(form.observations, shape)) + 1
    with _block_file(pool, size) as descriptor:
        block = None if descriptor is None else BlockFile.of(descriptor, shape)
        tasks = {
            at: worker.Task(
                *(at, form, start.of(np.array(group)), steps, packed, noise),
                *(stack.share(group), block, []),
            )
            for at, group in enumerate(pool.groups)
        }
        outcomes = _outcomes(pool, tasks)
        stores: list[Any] = [None] * len(form.observations.leaves)
        if descriptor is not None:
            os.ftruncate(descriptor, size)  # the journals go
            # Private, so that it is the user's alone, even after a fork.
            stores = shared_block.stores_in(descriptor, form.observations, shape, private=True)
            if size < _WORTH_A_MAPPING_BYTES:
                stores = [None if each is None else each.copy() for each in stores]
    recorders, ends = [], []
    for group, outcome in zip(pool.groups, outcomes, strict=True):
        assert outcome.recorder and outcome.end and outcome.wrappers
        stack.take_back(outcome.wrappers, group)
        pool.history.note_latest(group, outcome.latest)
        for at, own in enumerate(outcome.recorder.obs.stores):
            if own is not None:
                if stores[at] is None:
                    stores[at] = np.empty((*shape, *own.shape[2:]), own.dtype)
                stores[at][:, group.start : group.stop] = own
        outcome.recorder.obs.stores.clear()
        outcome.recorder.form = form
        recorders.append(outcome.recorder)
        ends.append(outcome.end)
    return recorders, stores, _joined(ends)


def _outcomes(pool: Pool, tasks: dict[int, worker.Task]) -> list[worker.Outcome]:
    finished: dict[int, worker.Outcome] = {}
    while tasks:
        results = pool.run_rollouts(worker.collect, tasks)
        outcomes: dict[int, worker.Outcome] = {at: pickling.loads(x) for at, x in results.items()}
        pool.note_policy_time(sum(x.policy_seconds for x in outcomes.values()) / len(pool.groups))
        for at, outcome in outcomes.items():
            pool.after_rollout(at, outcome.meters, outcome.made_progress, outcome.crashes)
        finished |= outcomes
        tasks = {
            at: tasks[at]._replace(journal=x.journal) for at, x in outcomes.items() if x.crashes
        }
    return [finished[at] for at in sorted(finished)]


@contextlib.contextmanager
def _block_file(pool: Pool, size: int) -> Iterator[int | None]:
    from shmvec._engine.transport.shm import system  # cannot be imported on Windows

    features = system.Features.detect()
    if not (features.memfd and pool.options.backend == "shm"):
        yield None
        return
    descriptor = system.new_segment(features)
    try:
        system.reserve(descriptor, size, features).close()
        yield descriptor
    finally:
        os.close(descriptor)


def _joined(parts: list[Position]) -> Position:
    obs, memory = (
        [batch_rows.join_leaves(leaves) for leaves in zip(*each, strict=True)]
        for each in ([x.obs for x in parts], [x.memory for x in parts])
    )
    first = np.concatenate([each.first for each in parts])
    rewards, start = np.zeros(len(first)), 0
    for each in parts:
        rows, start = slice(start, start + len(each.first)), start + len(each.first)
        rewards = batch_rows.with_rewards(rewards, 1, rows, each.rewards)
    return Position(obs, memory, first, rewards, [info for each in parts for info in each.infos])
