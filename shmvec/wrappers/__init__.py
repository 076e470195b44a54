"""Vector wrappers that serve first-k stepping too, and stack."""

from shmvec.wrappers._base import BatchWrapper
from shmvec.wrappers._episode_statistics import RecordEpisodeStatistics
from shmvec.wrappers._finite import FiniteEpisodes
from shmvec.wrappers._model import ModelRollout
from shmvec.wrappers._normalize import NormalizeObservation, NormalizeReward
from shmvec.wrappers._statistics import Statistics
from shmvec.wrappers._transitions import RecordTransitions

__all__ = [
    "BatchWrapper",
    "FiniteEpisodes",
    "ModelRollout",
    "NormalizeObservation",
    "NormalizeReward",
    "RecordEpisodeStatistics",
    "RecordTransitions",
    "Statistics",
]
