"""Which returns to report. An env that reports its own may know better, as with Atari's lives."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from shmvec._base.infos import Infos
from shmvec._base.trees import Array
from shmvec._engine import Description

_UNTOLD = (
    "an episode was truncated by a wrapper outside of the one that reports info['episode'], so "
    "rollout.scores lacks it. Put the time limit inside that wrapper."
)


class Ended(NamedTuple):
    """Each has an entry for each episode that has ended."""

    env_ids: Array
    infos: list[Infos]
    returns: Array
    is_whole: Array  # it was seen from its start
    is_real: Array  # no fault ended it
    terminated: Array


class Scorer:
    """What it learns of an env, it takes for all with the same layers."""

    def __init__(self, envs: Sequence[Description], size: int) -> None:
        numbers = {layers: at for at, layers in enumerate({each.layers: 0 for each in envs})}
        are_rows = len(envs) == size  # and not shards
        self._kinds = np.array([numbers[x.layers] for x in envs] if are_rows else [0] * size)
        # For each env: whether it reports, and whether that may be other than its returns.
        self.known = np.zeros((2, size), np.bool_)
        self._learn(0, [at for at, each in enumerate(envs) if each.reports_scores])
        self._learn(1, [at for at, each in enumerate(envs) if "AtariGame" in each.layers])

    def scores(self, ended: Ended) -> Array:
        ids, returns, told = ended.env_ids, ended.returns, {}
        if not len(ids):
            return returns
        for at in np.flatnonzero(ended.is_real).tolist():
            if isinstance(report := ended.infos[at].get("episode"), Mapping) and "r" in report:
                told[at] = report["r"]
        self._learn(0, ids[list(told)])
        is_untold = ended.is_real & ~np.isin(np.arange(len(ids)), list(told))
        whole = [at for at in told if ended.is_whole[at] and not self.known[1, ids[at]]]
        self._learn(1, ids[[x for x in whole if not _agree(told[x], returns[x])]])
        self._learn(1, ids[is_untold & ended.terminated & self.known[0, ids]])  # as at a lost life
        is_other = self.known[:, ids].all(0)
        if (is_untold & is_other & ~ended.terminated).any():
            warnings.warn(_UNTOLD, RuntimeWarning, stacklevel=6)
        own = np.flatnonzero(is_untold & ended.is_whole & ~is_other).tolist()
        found = [each for _, each in sorted((told | {x: returns[x] for x in own}).items())]
        return np.array(found, np.float64) if found else returns[:0]

    def _learn(self, what: int, env_ids: Array | list[int]) -> None:
        if not self.known[what, env_ids].all():
            self.known[what] |= np.isin(self._kinds, self._kinds[env_ids])


def _agree(told: Array, summed: Array) -> bool:
    """SB3 rounds its report, and an env may add in float32."""
    return np.shape(told) == summed.shape and np.allclose(told, summed, rtol=1e-4, atol=1e-4)
