"""A running mean and variance."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from shmvec._engine.data.trees import Array
from shmvec._errors import BadValueError, name_envs

_LARGEST = 1e150  # its square, times any count, still fits a float64


class Moments:
    """Count, mean and summed squared deviation, in float64.

    Deviations are taken from the running mean, never from zero, so a large offset costs no digits.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.count = 0
        self.mean: Any = np.zeros(shape)
        self.squares: Any = np.zeros(shape)

    @property
    def var(self) -> Any:
        """The population variance, or 1 before any data."""
        return abs(self.squares) / self.count if self.count else np.ones_like(self.squares)

    def update(self, rows: Array) -> Array:
        """Take in some rows, and return their deviations from the new mean."""
        if not len(rows):
            return rows - self.mean  # type: ignore[no-any-return]
        mean = self.mean if self.count else rows[0].astype(np.float64)
        count = self.count + len(rows)
        rows = rows.astype(np.float64)
        before = rows - mean
        mean = mean + np.add.reduce(before) / count
        rows -= mean
        before *= rows
        self.count, self.mean, self.squares = count, mean, self.squares + np.add.reduce(before)
        return rows

    def merge(self, other: Moments) -> None:
        count = self.count + other.count
        if other.count:
            gap, share = other.mean - self.mean, other.count / count
            squares = self.squares + other.squares + gap * gap * (self.count * share)
            self.count, self.mean, self.squares = count, self.mean + gap * share, squares


def require_finite(rows: Array, env_ids: Sequence[int] | Array, what: str) -> None:
    """Refuse a value that would ruin the statistics for good."""
    if rows.dtype.kind != "f" or not rows.size or float(abs(rows).max()) < _LARGEST:
        return
    bad = ~(abs(rows.astype(np.float64)) < _LARGEST)
    envs = name_envs(np.asarray(env_ids)[bad.reshape(len(rows), -1).any(1)].tolist())
    raise BadValueError(
        f"{envs}: {what} holds {rows[bad].flat[0]}, which cannot be normalised (NaN, infinite or "
        "too large). The statistics are unchanged."
    )
