"""`RecordTransitions`: (s, a, r, s') with no book-keeping."""

from __future__ import annotations

from collections.abc import Mapping
from typing import cast

from shmvec._base.arguments import EnvIds
from shmvec._base.batch import Transitions
from shmvec._base.rows import StepResult
from shmvec._base.step_log import StepLog
from shmvec._features.record.game_logs import JointLog, TurnLog
from shmvec._vector.bridge import Bridge, source_of
from shmvec._vector.face import Envs, layers
from shmvec._vector.staged import Staged
from shmvec._vector.wrapper import BatchWrapper, stage_of, use_stage


class RecordTransitions(BatchWrapper):
    """Records each real step: never a reset row, padding, or the row that ends a lost episode.

    Put it on top of other wrappers, as it records what passes here. It works in first-k, and in
    lock-step over any Gymnasium vector env. What it has recorded stays in memory until `take`.

    Over `TurnVectorEnv`, a transition leads from an agent's move to its next turn, or to its end.
    """

    def __init__(self, envs: Envs) -> None:
        super().__init__(envs)
        spec = self.__shmvec__.own.spec
        spaces = envs.single_observation_space, envs.single_action_space
        if spec.takes_turns:
            _require_same_views(envs)
        game_log = TurnLog if spec.takes_turns else JointLog
        use_stage(self, game_log(*spaces, spec.agents) if spec.agents else StepLog(*spaces))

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


def _require_same_views(envs: Envs) -> None:
    """An agent's last observation is in no row's `obs`, so only our wrappers know to change it."""
    for layer in reversed(list(layers(envs))):
        source = source_of(layer)
        if isinstance(source, Bridge) or (
            isinstance(source, Staged) and source.stage.sees_rows_once
        ):
            raise TypeError(
                f"{type(layer).__name__} may change observations, but would miss the last one of "
                "each agent in a game of turns. Put RecordTransitions beneath it, or wrap each "
                "game instead."
            )
