"""Vector wrappers that serve first-k stepping too, and stack."""

import sys

from shmvec._features.episodes.finite import FiniteEpisodes
from shmvec._features.model.rollout import ModelRollout
from shmvec._features.normalize.statistics import Statistics
from shmvec._features.normalize.wrappers import NormalizeObservation, NormalizeReward
from shmvec._features.record.episode_statistics import RecordEpisodeStatistics
from shmvec._features.record.transitions import RecordTransitions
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

# Pickles of results and statistics that were made with earlier releases name these modules.
sys.modules[f"{__name__}._pass"] = sys.modules["shmvec._features.episodes.passes"]
sys.modules[f"{__name__}._moments"] = sys.modules["shmvec._features.normalize.moments"]
sys.modules[f"{__name__}._statistics"] = sys.modules["shmvec._features.normalize.statistics"]
