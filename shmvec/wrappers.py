"""Vector wrappers that serve first-k stepping too, and stack."""

from shmvec._features.episodes.finite import FiniteEpisodes
from shmvec._features.model.rollout import ModelRollout
from shmvec._features.normalize.statistics import Statistics
from shmvec._features.normalize.wrappers import NormalizeObservation, NormalizeReward
from shmvec._features.record.episode_statistics import RecordEpisodeStatistics
from shmvec._features.record.transitions import RecordTransitions
from shmvec._snapshot import names as _names
from shmvec._snapshot.replayable import Replayable
from shmvec._vector.wrapper import BatchWrapper

__all__ = [
    "BatchWrapper",
    "FiniteEpisodes",
    "ModelRollout",
    "NormalizeObservation",
    "NormalizeReward",
    "RecordEpisodeStatistics",
    "RecordTransitions",
    "Replayable",
    "Statistics",
]

_names.make_public(globals())
