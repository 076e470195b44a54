"""`RecordTransitions`: (s, a, r, s') with no book-keeping."""

from __future__ import annotations

from collections.abc import Mapping
from typing import cast

from shmvec._base.arguments import EnvIds
from shmvec._base.batch import Transitions
from shmvec._base.rows import StepResult
from shmvec._base.step_log import StepLog
from shmvec._vector.face import Envs
from shmvec._vector.wrapper import BatchWrapper, stage_of, use_stage


class RecordTransitions(BatchWrapper):
    """Records each real step: never a reset row, padding, or the row that ends a lost episode.

    Put it on top of other wrappers, as it records what passes here. It works in first-k, and in
    lock-step over any Gymnasium vector env. What it has recorded stays in memory until `take`.
    """

    def __init__(self, envs: Envs) -> None:
        super().__init__(envs)
        use_stage(self, StepLog(envs.single_observation_space, envs.single_action_space))

    def step(self, actions: object, extras: Mapping[str, object] | None = None) -> StepResult:
        """As usual. `extras` holds a row for each action, and comes back with its transition."""
        log = cast(StepLog, stage_of(self))
        try:
            log.extras = extras
            return super().step(actions)
        finally:
            log.extras = None

    def send(
        self, actions: object, env_ids: EnvIds = None, extras: Mapping[str, object] | None = None
    ) -> None:
        """As usual. `extras` holds a row for each action, and comes back with its transition."""
        log = cast(StepLog, stage_of(self))
        try:
            log.extras = extras
            super().send(actions, env_ids)
        finally:
            log.extras = None

    def take(self) -> Transitions:
        """Return the transitions that were completed since the last `take`."""
        return cast(StepLog, stage_of(self)).take()
