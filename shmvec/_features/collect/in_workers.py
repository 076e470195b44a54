"""The caller's side of a rollout in the workers: one task and one outcome for each."""

from __future__ import annotations

import os
import pickle
from typing import Any

import numpy as np

from shmvec._base.source import Source
from shmvec._engine import Drive, Pool, nameless_file
from shmvec._features.collect import policies, shared_block, worker
from shmvec._features.collect.assembly import join_positions, side_by_side
from shmvec._features.collect.recorder import Form, Position, Recorder
from shmvec._features.collect.shared_block import BlockFile
from shmvec._vector.staged import Staged

_WORTH_A_MAPPING_BYTES = 1 << 20  # a process can have only 65,000, and users keep rollouts


def tasks_for(
    pool: Pool, source: Source, form: Form, start: Position, steps: int, policy: object
) -> list[worker.Task]:
    """This is all that can refuse them."""
    packed, stages = policies.pack(policy, "the policy"), source.spec.stages
    for each in _stack(source):
        each.catch_up()

    def stages_for(group: range) -> bytes:
        shares = [stage.share(group) for stage in stages]
        is_ours = not any(stage.runs_users_code for stage in stages)
        if is_ours:
            return pickle.dumps(shares) if shares else b""
        return policies.pack(shares, "a vector wrapper")

    return [
        worker.Task(at, form, start.of(np.array(group)), steps, packed, stages_for(group), (), None)
        for at, group in enumerate(pool.groups)
    ]


def run(
    pool: Pool, source: Source, tasks: list[worker.Task], noise: tuple[int, ...]
) -> tuple[list[Recorder], list[Any], Position]:
    """Return each worker's recorder, the block of observations, and where the envs now stand."""
    # A user's wrapper may give tensors, which stay what they are. The file then has only journals.
    has_users = any(stage.runs_users_code for stage in source.spec.stages)
    form, shape = tasks[0].form, (0 if has_users else tasks[0].steps + 1, pool.num_envs)
    size = shared_block.file_bytes(form.observations, shape)
    with nameless_file(pool.options, size) as descriptor:
        block = None if descriptor is None else BlockFile.of(descriptor, shape)
        tasks = [task._replace(noise=noise, block=block) for task in tasks]
        drive = Drive(worker.collect, tasks, "collect, with the policy in its worker")
        outcomes: list[worker.Outcome] = pool.run(drive).get()
        stores: list[Any] = [None] * len(form.observations.leaves)
        if descriptor is not None and not has_users:
            os.ftruncate(descriptor, size)  # the journals go
            # Private, so that it is the user's alone, even after a fork.
            stores = shared_block.stores_in(descriptor, form.observations, shape, private=True)
            if size < _WORTH_A_MAPPING_BYTES:
                stores = [None if each is None else each.copy() for each in stores]
    for group, (recorder, _, reports) in zip(pool.groups, outcomes, strict=True):
        for staged, (report, latest) in zip(_stack(source), reports, strict=True):
            staged.take_back(group, report, latest)
        recorder.form = form
        pool.policy_seconds += recorder.policy_seconds / len(outcomes)
    recorders = [each.recorder for each in outcomes]
    for at, parts in enumerate(zip(*(each.obs.stores for each in recorders), strict=True)):
        if all(part is not None for part in parts):
            stores[at] = side_by_side(parts)
        for group, part in zip(pool.groups, parts, strict=True):
            if part is not None and any(each is None for each in parts):
                stores[at][:, group.start : group.stop] = part
    return recorders, stores, join_positions([x.end for x in outcomes])


def _stack(source: Source) -> list[Staged]:
    """Innermost first."""
    return [*_stack(source.beneath), source] if isinstance(source, Staged) else []
