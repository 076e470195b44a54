"""Vector wrappers that serve first-k stepping too, and stack."""

from shmvec.wrappers._episode_statistics import RecordEpisodeStatistics
from shmvec.wrappers._finite import FiniteEpisodes
from shmvec.wrappers._model import ModelRollout
from shmvec.wrappers._normalize import NormalizeObservation, NormalizeReward
from shmvec.wrappers._statistics import Statistics

__all__ = [
    "FiniteEpisodes",
    "ModelRollout",
    "NormalizeObservation",
    "NormalizeReward",
    "RecordEpisodeStatistics",
    "Statistics",
]
