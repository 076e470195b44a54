"""Run reinforcement-learning environments in parallel, through shared memory."""

from shmvec import wrappers
from shmvec._base.batch import Batch, Transitions
from shmvec._base.errors import ShmvecError, SnapshotError, StepTimeoutError, WorkerDiedError
from shmvec._base.policies import Decision
from shmvec._engine import RayBackend, Stats
from shmvec._features.check.check import check
from shmvec._features.collect.collector import Collector
from shmvec._features.collect.rollout import Rollout
from shmvec._features.episodes.evaluation.evaluate import evaluate, evaluate_async
from shmvec._features.episodes.evaluation.log.reading import read_log
from shmvec._features.episodes.evaluation.summary import summarize
from shmvec._features.episodes.result import EpisodeResult
from shmvec._snapshot import earlier as _earlier
from shmvec._snapshot import names as _names
from shmvec._vector.env import AsyncVectorEnv
from shmvec._vector.make import make_vec
from shmvec._vector.sharded import ShardedVectorEnv
from shmvec.adapters._atari.make import make_atari

__version__ = "0.4.0"

__all__ = [
    "AsyncVectorEnv",
    "Batch",
    "Collector",
    "Decision",
    "EpisodeResult",
    "RayBackend",
    "Rollout",
    "ShardedVectorEnv",
    "ShmvecError",
    "SnapshotError",
    "Stats",
    "StepTimeoutError",
    "Transitions",
    "WorkerDiedError",
    "check",
    "evaluate",
    "evaluate_async",
    "make_atari",
    "make_vec",
    "read_log",
    "summarize",
    "wrappers",
]


_names.make_public(globals())
_earlier.let_pickle_find()
