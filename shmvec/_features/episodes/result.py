"""`EpisodeResult`: how one episode went."""

from __future__ import annotations

import dataclasses
from typing import Any, TypeAlias

from shmvec._base.batch import Transitions

Key: TypeAlias = tuple[int, int]  # a sample's index, and a repeat


@dataclasses.dataclass(frozen=True)
class EpisodeResult:
    """How one episode of one sample went.

    Attributes:
        episode_return: The sum of the env's own rewards: a number, or with reward arrays an array.
        info: That of its last step.
        error: If it failed, the error's type, message and traceback. The return and the length are
            then those so far.
        steps: Its `Transitions`, from `evaluate(keep_steps=True)`, with those same rewards.
        attempts: How often it was begun. This may depend on timing, so `==` passes over it.
        failed_step: With `keep_steps`, the observation and the action of the step that failed. The
            action is None if it was the policy that failed.
        seed: That of its reset, which runs it again. None if it was given none.
        env_id: The env that ran it, which also depends on timing.
    """

    index: int
    episode_return: float
    length: int
    terminated: bool
    truncated: bool
    info: dict[str, Any]
    repeat: int = 0
    error: str | None = None
    steps: Transitions | None = None
    attempts: int = dataclasses.field(default=1, compare=False)
    failed_step: tuple[Any, Any] | None = None
    seed: int | None = dataclasses.field(default=None, compare=False)
    env_id: int | None = dataclasses.field(default=None, compare=False)
