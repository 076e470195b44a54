"""`EpisodeResult`: how one episode went."""

from __future__ import annotations

import dataclasses
from typing import Any, TypeAlias

import numpy as np

from shmvec._base.batch import Transitions
from shmvec._base.leaves import as_plain

Key: TypeAlias = tuple[int, int]  # a sample's index, and a repeat


@dataclasses.dataclass(frozen=True)
class EpisodeResult:
    """How one episode of one sample went.

    `==` compares arrays and steps by their values, and takes a NaN to equal a NaN.

    Attributes:
        episode_return: The sum of the env's own rewards: a number, or with reward arrays an array.
        info: That of its last step.
        error: If it failed, the error's type, message and traceback. The return and the length are
            then those so far.
        steps: Its `Transitions`, from `evaluate(keep_steps=True)`, with those same rewards.
        attempts: How often it was begun. This may depend on timing, so `==` passes over it.
        failed_step: With `keep_steps`, the observation and the action of the step that failed. The
            action is None if it was the policy that failed.
        seed: That of its reset, which runs it again. None if it had none, or if 0.3.0 logged it.
            `==` passes over this and `env_id` too.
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

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, EpisodeResult):
            return NotImplemented
        names = [each.name for each in dataclasses.fields(self) if each.compare]
        return all(_is_same(getattr(self, name), getattr(other, name)) for name in names)


def _is_same(one: Any, other: Any) -> bool:  # noqa: ANN401 - whatever an info holds
    if one is other:
        return True
    if dataclasses.is_dataclass(one) and type(one) is type(other) and not isinstance(one, type):
        names = {each.name for each in dataclasses.fields(one) if each.compare}
        names -= {"env_ids"} if isinstance(one, Transitions) else set()
        return all(_is_same(getattr(one, name), getattr(other, name)) for name in names)
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_is_same(one[x], other[x]) for x in one)
    if any(isinstance(one, kind) and isinstance(other, kind) for kind in (list, tuple)):
        return len(one) == len(other) and all(map(_is_same, one, other))
    if not (_has_cells(one) or _has_cells(other)):
        return bool(one == other or (one != one and other != other))
    one, other = (as_plain(x) if _has_cells(x) else np.array(x, object) for x in (one, other))
    if one.shape == other.shape and object in (one.dtype, other.dtype):
        return all(map(_is_same, one.ravel().tolist(), other.ravel().tolist()))
    return np.array_equal(one, other, one.dtype.kind in "fc" and other.dtype.kind in "fc")


def _has_cells(value: object) -> bool:
    return hasattr(type(value), "__array__")
