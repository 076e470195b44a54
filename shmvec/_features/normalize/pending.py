"""Rows that a normaliser has seen during a rollout, and is to take in after it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import numpy as np

from shmvec._base.trees import Array, Path
from shmvec._features.normalize.moments import Moments
from shmvec._features.normalize.scaler import Scaler


@dataclasses.dataclass
class Pending:
    """Each env has sums of its own, so the order in which envs were stepped changes no bit.

    They are of deviations from the env's first value.
    """

    counts: Array
    sums: dict[Path, Array] = dataclasses.field(default_factory=dict)  # centre, sum and squares
    blanks: dict[Path, Array] = dataclasses.field(default_factory=dict)  # of the counted rows

    def add(self, rows: Array, values: dict[Path, Array], blank: Mapping[Path, Array]) -> None:
        """`blank` marks the rows in which a leaf is that of an agent who is not in play."""
        for path, own in values.items():
            at = rows
            if path in blank:
                self.blanks.setdefault(path, np.zeros_like(self.counts))
                at, own = rows[~blank[path]], own[~blank[path]]
            if path not in self.sums:
                self.sums[path] = np.zeros((3, len(self.counts), *own.shape[1:]))
            centre, total, squares = self.sums[path]
            if np.count_nonzero(is_new := self._counts_of(path)[at] == 0):
                centre[at[is_new]] = own[is_new]
            deviations = own - centre[at]
            total[at] += deviations
            squares[at] += deviations * deviations
        for path, marks in blank.items():
            self.blanks[path][rows] += marks
        self.counts[rows] += 1

    def move_into(self, scaler: Scaler, are_starts: bool) -> None:
        if self.counts.any() and not are_starts:
            scaler.only_starts = False
        for path, sums in self.sums.items():
            if not (seen := self._counts_of(path) > 0).any():
                continue
            centre, total, squares = sums[:, seen]
            counts = self._counts_of(path)[seen].reshape(-1, *[1] * (centre.ndim - 1))
            means, own = centre + total / counts, scaler.moments_of(path, centre.shape[1:])
            new = Moments(centre.shape[1:])
            new.count = int(counts.sum())
            new.mean = means[0] + ((means - means[0]) * counts).sum(0) / new.count
            within = np.maximum(squares - total * total / counts, 0)
            new.squares = (within + counts * (means - new.mean) ** 2).sum(0)
            own.merge(new)
        self.counts[:], self.sums, self.blanks = 0, {}, {}

    def part(self, rows: slice) -> Pending:
        sums = {path: x[:, rows] for path, x in self.sums.items()}
        return Pending(self.counts[rows], sums, {path: x[rows] for path, x in self.blanks.items()})

    def set_part(self, rows: slice, part: Pending) -> None:
        self.counts[rows] = part.counts
        for path, sums in part.sums.items():
            whole = self.sums.setdefault(path, np.zeros((3, len(self.counts), *sums.shape[2:])))
            whole[:, rows] = sums
        for path, blanks in part.blanks.items():
            self.blanks.setdefault(path, np.zeros_like(self.counts))[rows] = blanks

    def _counts_of(self, path: Path) -> Array:
        return self.counts - self.blanks[path] if path in self.blanks else self.counts
