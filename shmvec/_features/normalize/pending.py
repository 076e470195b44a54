"""Rows that a normaliser has seen during a rollout, and is to take in after it."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from shmvec._base.trees import Array, Path, Tree
from shmvec._features.normalize.statistics import Statistics, moments_of


class Pending:
    """Each env has sums of its own, so the order in which envs were stepped changes no bit.

    They are of deviations from the env's first value. `leaves` has the latest raw observations.
    An observation that ends an episode is no row of a rollout, unless it `counts_endings`.
    """

    def __init__(self, size: int, counts_endings: bool) -> None:
        self.counts_endings = counts_endings
        self.leaves: list[Array] = []
        self._first_id = 0
        self._counts = np.zeros(size, np.int64)
        self._sums: dict[Path, Array] = {}  # by path: the centre, the sum and the squares

    def note_raw(self, tree: Tree, env_ids: Array, obs: object) -> None:
        for at, leaf in enumerate(tree.flatten(obs, "observation")):
            rows = np.fromiter(leaf, object) if isinstance(leaf, tuple) else np.asarray(leaf)
            if at == len(self.leaves):
                self.leaves.append(np.zeros((len(self._counts), *rows.shape[1:]), rows.dtype))
            self.leaves[at][env_ids - self._first_id] = rows

    def raw(self, tree: Tree) -> Any:
        return tree.unflatten([tuple(x) if x.dtype.hasobject else x.copy() for x in self.leaves])

    def add(self, env_ids: Array, values: dict[Path, Array]) -> None:
        rows = env_ids - self._first_id
        new = rows[self._counts[rows] == 0]
        for path, own in values.items():
            if path not in self._sums:
                self._sums[path] = np.zeros((3, len(self._counts), *own.shape[1:]))
            centre, total, squares = self._sums[path]
            if len(new):
                centre[new] = own[self._counts[rows] == 0]
            deviations = own - centre[rows]
            total[rows] += deviations
            squares[rows] += deviations * deviations
        self._counts[rows] += 1

    def move_into(self, statistics: Statistics, are_starts: bool) -> None:
        seen = self._counts > 0
        if seen.any() and not are_starts:
            statistics._only_starts = False
        for path, sums in self._sums.items() if seen.any() else ():
            centre, total, squares = sums[:, seen]
            counts = self._counts[seen].reshape(-1, *[1] * (centre.ndim - 1))
            means, own = centre + total / counts, moments_of(statistics, path, centre.shape[1:])
            new = type(own)(centre.shape[1:])
            new.count = int(counts.sum())
            new.mean = means[0] + ((means - means[0]) * counts).sum(0) / new.count
            within = np.maximum(squares - total * total / counts, 0)
            new.squares = (within + counts * (means - new.mean) ** 2).sum(0)
            own.merge(new)
        self._counts[:], self._sums = 0, {}

    def share(self, group: range) -> Pending:
        own, rows = copy.copy(self), slice(group.start, group.stop)
        own._first_id, own._counts = group.start, self._counts[rows]
        own.leaves = [leaf[rows] for leaf in self.leaves]
        own._sums = {path: sums[:, rows] for path, sums in self._sums.items()}
        return own

    def take_back(self, own: Pending, group: range) -> None:
        rows = slice(group.start, group.stop)
        self._counts[rows] = own._counts
        for leaf, new in zip(self.leaves, own.leaves, strict=True):
            leaf[rows] = new
        for path, sums in own._sums.items():
            whole = self._sums.setdefault(path, np.zeros((3, len(self._counts), *sums.shape[2:])))
            whole[:, rows] = sums
