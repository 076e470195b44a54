"""Vector wrappers that serve first-k stepping too, and stack."""

import sys

from shmvec._statistics.statistics import Statistics
from shmvec.wrappers._base import BatchWrapper
from shmvec.wrappers._episode_statistics import RecordEpisodeStatistics
from shmvec.wrappers._finite import FiniteEpisodes
from shmvec.wrappers._model import ModelRollout
from shmvec.wrappers._normalize import NormalizeObservation, NormalizeReward
from shmvec.wrappers._replayable import Replayable
from shmvec.wrappers._transitions import RecordTransitions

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
sys.modules[f"{__name__}._pass"] = sys.modules["shmvec._episodes.passes"]
sys.modules[f"{__name__}._moments"] = sys.modules["shmvec._statistics.moments"]
sys.modules[f"{__name__}._statistics"] = sys.modules["shmvec._statistics.statistics"]
