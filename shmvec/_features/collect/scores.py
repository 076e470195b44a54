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
    "an env that reports info['episode'] was truncated without it, so that episode's score is "
    "NaN. Put the time limit inside the wrapper that reports."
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
    """Once an env has reported, so do all with the same layers."""

    def __init__(self, envs: Sequence[Description], size: int) -> None:
        numbers = {layers: at for at, layers in enumerate({each.layers: 0 for each in envs})}
        are_rows = len(envs) == size  # and not shards
        self._kinds = np.array([numbers[x.layers] for x in envs] if are_rows else [0] * size)
        self._is_as_paid = np.array(
            [x.scores_as_paid for x in envs] if are_rows else [False] * size
        )
        self.reports = np.zeros(size, np.bool_)
        self._learn([at for at, each in enumerate(envs) if each.reports_scores])

    def scores(self, ended: Ended) -> Array:
        ids, returns, told = ended.env_ids, ended.returns, {}
        if not len(ids):
            return returns
        for at in np.flatnonzero(ended.is_real).tolist():
            if isinstance(report := ended.infos[at].get("episode"), Mapping) and "r" in report:
                told[at] = report["r"]
        self._learn(ids[list(told)])
        is_untold = ended.is_real & ~np.isin(np.arange(len(ids)), list(told))
        may_differ = self.reports[ids] & ~self._is_as_paid[ids]
        # To leave these out would bias the mean, as they are the longest.
        if unknown := np.flatnonzero(is_untold & may_differ & ~ended.terminated).tolist():
            told |= {at: returns[at] * np.nan for at in unknown}
            warnings.warn(_UNTOLD, RuntimeWarning, stacklevel=6)
        own = np.flatnonzero(is_untold & ended.is_whole & ~may_differ).tolist()
        found = [each for _, each in sorted((told | {x: returns[x] for x in own}).items())]
        return np.array(found, np.float64) if found else returns[:0]

    def _learn(self, env_ids: Array | list[int]) -> None:
        if not self.reports[env_ids].all():
            self.reports |= np.isin(self._kinds, self._kinds[env_ids])
