"""A running mean and variance."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from shmvec._base.errors import BadValueError, blame, name_envs
from shmvec._base.trees import Array, Path, name_path

_LARGEST = 1e150  # its square, times any count, still fits a float64
_SMALL = 4096


class Moments:
    """Count, mean and summed squared deviation, in float64.

    Deviations are taken from the running mean, never from zero, so a large offset costs no digits.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.count = 0
        self.mean: Any = np.zeros(shape)
        self.squares: Any = np.zeros(shape)

    @property
    def var(self) -> Array:
        """The population variance, or 1 before any data."""
        var: Array = self.squares / float(self.count) if self.count else np.ones_like(self.squares)
        return var

    def update(self, rows: Array) -> None:
        if not len(rows):
            return
        centre = self.mean if self.count else rows[0].astype(np.float64)
        count = self.count + len(rows)
        deviations = rows - centre
        total = _column_sums(deviations)
        deviations *= deviations
        shift = total / float(count)
        squares = self.squares + _column_sums(deviations) - total * shift
        self.count, self.mean, self.squares = count, centre + shift, squares

    def standardize(self, rows: Array, low: Array, high: Array, epsilon: Array) -> Array | None:
        """Check, `update`, scale and clip a small matrix in one go, or return None to say no.

        The arithmetic is that of the separate steps, whose calls cost a third as much again.
        """
        if rows.ndim != 2 or not 0 < rows.size <= _SMALL or not self.count:
            return None
        rows = rows.astype(np.float64)
        if not np.vdot(rows, rows) < _LARGEST:
            return None
        ones, count = _ones(len(rows)), self.count + len(rows)
        size = np.array(float(count))
        deviations = rows - self.mean
        total = ones.dot(deviations)
        deviations *= deviations
        shift = total / size
        squares = self.squares + ones.dot(deviations) - total * shift
        self.count, self.mean, self.squares = count, self.mean + shift, squares
        rows -= self.mean
        rows /= np.sqrt(squares / size + epsilon)
        return np.minimum(np.maximum(rows, low), high).astype(np.float32)

    def merge(self, other: Moments) -> None:
        count = self.count + other.count
        if other.count:
            gap, share = other.mean - self.mean, other.count / count
            squares = self.squares + other.squares + gap * gap * (self.count * share)
            self.count, self.mean, self.squares = count, self.mean + gap * share, squares


@functools.lru_cache(maxsize=256)
def _ones(length: int) -> Array:
    return np.ones(length)


def _column_sums(rows: Array) -> Array:
    # A product is several times faster on a small array. On a large one it would wake BLAS's
    # threads, which then take cores from the workers.
    is_small = rows.ndim <= 2 and rows.size <= _SMALL
    sums: Array = _ones(len(rows)).dot(rows) if is_small else np.add.reduce(rows)
    return sums


def require_finite(rows: Array, env_ids: Sequence[int] | Array, what: str, path: Path = ()) -> None:
    """Refuse a value that would ruin the statistics for good."""
    if rows.dtype.kind != "f" or (rows.size <= _SMALL and float(np.vdot(rows, rows)) < _LARGEST):
        return
    if float(abs(rows).max()) < _LARGEST:
        return
    bad = ~(abs(rows.astype(np.float64)) < _LARGEST)
    blamed = np.asarray(env_ids)[bad.reshape(len(rows), -1).any(1)].tolist()
    message = (
        f"{name_envs(blamed)}: {name_path(what, path)} holds {rows[bad].flat[0]}, which cannot be "
        "normalised (NaN, infinite or too large). The statistics are unchanged."
    )
    raise blame(BadValueError(message), blamed)
