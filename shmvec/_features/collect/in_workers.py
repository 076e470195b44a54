"""The caller's side of a rollout in the workers: one task and one outcome for each."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import pickle
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from shmvec._base.source import Source
from shmvec._engine import Drive, Outcome, Pool, nameless_file
from shmvec._features.collect import packing, shared_block, worker
from shmvec._features.collect.assembly import join_positions, side_by_side
from shmvec._features.collect.recorder import Form, Position, Recorder
from shmvec._features.collect.shared_block import BlockFile
from shmvec._vector.staged import Staged

UNDER_WAY = (
    "the workers are collecting the rollout that a Collector has sent for. Call its recv() first: "
    "until then, only stats() and close() work."
)
_NAME = "collect"
_WORTH_A_MAPPING_BYTES = 1 << 20  # a process can have only 65,000, and users keep rollouts


class Errand:
    """One rollout. Making this is all that can refuse it."""

    def __init__(
        self, pool: Pool, source: Source, form: Form, start: Position, steps: int, policy: object
    ) -> None:
        self._pool, self._stack, self._form = pool, _stack(source), form
        pack = functools.partial(packing.pack, environment=pool.environment)
        self._policy = pack((policy, form.memory_kinds), "the policy")
        bare, stages = form._replace(memory_kinds={}), source.spec.stages
        for each in self._stack:
            each.catch_up()
        has_users = any(stage.runs_users_code for stage in stages)

        def stages_for(group: range) -> packing.Packed | bytes:
            shares = [stage.share(group) for stage in stages]
            return pack(shares, "a vector wrapper") if has_users else pickle.dumps(shares)

        if not (form.takes_batch or form.agents):
            start = dataclasses.replace(start, infos=[{}] * pool.num_envs)  # nothing reads them
        self._tasks = [
            worker.Task(at, bare, start.of(np.array(x)), steps, stages_for(x))
            for at, x in enumerate(pool.groups)
        ]
        self._shape, self._files = (steps + 1, pool.num_envs), contextlib.ExitStack()
        size = shared_block.file_bytes(form.observations, self._shape)
        self._descriptor = None
        if size >= _WORTH_A_MAPPING_BYTES and not has_users:  # theirs may give tensors
            self._descriptor = self._files.enter_context(nameless_file(pool.options, size))

    def send(self, noise: tuple[int, ...], is_wanted: Callable[[], bool]) -> None:
        block = None
        if (descriptor := self._descriptor) is not None:
            path = f"/proc/{os.getpid()}/fd/{descriptor}"
            block = BlockFile(path, os.fstat(descriptor).st_ino, self._shape)
        tasks, self._tasks = [x._replace(noise=noise, block=block) for x in self._tasks], []
        label = "collect, with the policy in its worker"
        self._pool.begin(
            Drive(worker.collect, tasks, self._policy, _NAME, label, UNDER_WAY, is_wanted)
        )

    def receive(self) -> tuple[list[Recorder], list[Any], Position]:
        """Return each worker's recorder, the block of observations, and where the envs stand."""
        pool, tree = self._pool, self._form.observations
        outcomes: list[worker.Outcome] = cast(Outcome, pool.finish(_NAME, None)).get()
        stores: list[Any] = [None] * len(tree.leaves)
        if self._descriptor is not None:  # private, so that it is the user's even after a fork
            stores = shared_block.stores_in(self._descriptor, tree, self._shape, private=True)
        for group, (recorder, _, reports) in zip(pool.groups, outcomes, strict=True):
            for staged, (report, latest) in zip(self._stack, reports, strict=True):
                staged.take_back(group, report, latest)
            recorder.form = self._form
            pool.policy_seconds += recorder.policy_seconds / len(outcomes)
        recorders = [each.recorder for each in outcomes]
        for at, parts in enumerate(zip(*(each.obs.stores for each in recorders), strict=True)):
            if all(part is not None for part in parts):
                stores[at] = side_by_side(parts)
                continue
            for group, part in zip(pool.groups, parts, strict=True):
                if part is not None:  # that worker could not open the file
                    stores[at][:, group.start : group.stop] = part
        return recorders, stores, join_positions([x.end for x in outcomes])

    def close(self) -> None:
        self._files.close()


def _stack(source: Source) -> list[Staged]:
    """Innermost first."""
    return [*_stack(source.beneath), source] if isinstance(source, Staged) else []
