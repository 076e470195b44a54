"""Rows that a normaliser has seen during a rollout, and is to take in after it."""

from __future__ import annotations

import dataclasses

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

    def add(self, rows: Array, values: dict[Path, Array]) -> None:
        new = rows[self.counts[rows] == 0]
        for path, own in values.items():
            if path not in self.sums:
                self.sums[path] = np.zeros((3, len(self.counts), *own.shape[1:]))
            centre, total, squares = self.sums[path]
            if len(new):
                centre[new] = own[self.counts[rows] == 0]
            deviations = own - centre[rows]
            total[rows] += deviations
            squares[rows] += deviations * deviations
        self.counts[rows] += 1

    def move_into(self, scaler: Scaler, are_starts: bool) -> None:
        seen = self.counts > 0
        if seen.any() and not are_starts:
            scaler.only_starts = False
        for path, sums in self.sums.items() if seen.any() else ():
            centre, total, squares = sums[:, seen]
            counts = self.counts[seen].reshape(-1, *[1] * (centre.ndim - 1))
            means, own = centre + total / counts, scaler.moments_of(path, centre.shape[1:])
            new = Moments(centre.shape[1:])
            new.count = int(counts.sum())
            new.mean = means[0] + ((means - means[0]) * counts).sum(0) / new.count
            within = np.maximum(squares - total * total / counts, 0)
            new.squares = (within + counts * (means - new.mean) ** 2).sum(0)
            own.merge(new)
        self.counts[:], self.sums = 0, {}

    def part(self, rows: slice) -> Pending:
        return Pending(self.counts[rows], {path: x[:, rows] for path, x in self.sums.items()})

    def set_part(self, rows: slice, part: Pending) -> None:
        self.counts[rows] = part.counts
        for path, sums in part.sums.items():
            whole = self.sums.setdefault(path, np.zeros((3, len(self.counts), *sums.shape[2:])))
            whole[:, rows] = sums
