"""Remember each env's latest row as a wrapper gave it, for a snapshot to give it again."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from shmvec._base import infos
from shmvec._base import leaves as batch_rows
from shmvec._base.batch import Batch
from shmvec._base.trees import Array, Tree, is_tensor
from shmvec._engine.wire.ring import LEND_BYTES


class _Given(NamedTuple):
    env_ids: Array
    obs: Any
    infos: dict[str, Any]


class LatestRows:
    """It holds whole batches. Small observations are copied, as the user may change them."""

    def __init__(self, size: int) -> None:
        self._of_all: _Given | None = None
        self._of_each: dict[int, _Given] = {}  # newer than `_of_all`
        self._size = size

    def note(self, batch: Batch, is_of_all: bool, keeps_obs: bool) -> None:
        obs = _kept(batch.obs) if keeps_obs else None
        if is_of_all:
            self._of_all, self._of_each = _Given(batch.env_ids, obs, {**batch.infos}), {}
        else:
            given = _Given(batch.env_ids.copy(), obs, {**batch.infos})
            self._of_each.update(dict.fromkeys(batch.env_ids.tolist(), given))

    def rows(self, tree: Tree, keeps_obs: bool) -> tuple[Any, dict[str, Any]] | None:
        """Return the observations and infos of all envs, or None if one has had no row."""
        if not self._of_each:
            return None if self._of_all is None else self._of_all[1:]
        observations, each_env = [], []
        for env_id in range(self._size):
            if (given := self._of_each.get(env_id, self._of_all)) is None:
                return None
            rows = np.flatnonzero(given.env_ids == env_id)
            each_env.append(infos.row_of(given.infos, rows.item()))
            observations.append(batch_rows.take_obs(tree, given.obs, rows) if keeps_obs else None)
        obs = batch_rows.join_obs(tree, observations) if keeps_obs else None
        return obs, infos.merge(self._size, enumerate(each_env))


def _kept(obs: Any) -> Any:
    if type(obs) is np.ndarray:
        return obs.copy() if obs.nbytes < LEND_BYTES else obs
    if isinstance(obs, dict):
        return {key: _kept(each) for key, each in obs.items()}
    if type(obs) is tuple:
        return tuple(map(_kept, obs))
    return batch_rows.copy_leaf(obs) if is_tensor(obs) and obs.nbytes < LEND_BYTES else obs
