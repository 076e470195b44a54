"""Keep an env's own infos apart from the labels that `FiniteEpisodes` gives each row."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from gymnasium.vector import AutoresetMode, VectorEnv

from shmvec._base.batch import Batch
from shmvec._features.episodes.finite import LABELS
from shmvec._vector.wrapper import Wrapper

_ASIDE = {label: f"env_{label}" for label in LABELS}


class Beneath(Wrapper):
    """Has the end of an episode and the next one's start come as two rows, in any mode.

    It also moves aside an env's own infos that have the names of the labels.
    """

    def __init__(self, envs: VectorEnv[Any, Any, Any]) -> None:
        super().__init__(envs)
        self.metadata = {**envs.metadata, "autoreset_mode": AutoresetMode.DISABLED}
        self.moved: set[str] = set()

    def recv(self, k: int | None = None, timeout: float | None = None) -> Batch:
        batch: Batch = self.env.recv(k, timeout)
        for label in batch.infos and batch.infos.keys() & _ASIDE:
            self.moved.add(label)
            _rename(batch.infos, label, _ASIDE[label])
        return batch


def restore_own(infos: dict[str, Any], labels: Iterable[str]) -> None:
    for label in labels:
        _rename(infos, _ASIDE[label], label)


def _rename(infos: dict[str, Any], old: str, new: str) -> None:
    for prefix in ("", "_"):
        if prefix + old in infos:
            infos[prefix + new] = infos.pop(prefix + old)
