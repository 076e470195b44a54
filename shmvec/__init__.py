"""Run reinforcement-learning environments in parallel, through shared memory."""

from shmvec import wrappers
from shmvec._errors import ShmvecError, StepTimeoutError, WorkerDiedError
from shmvec._pool.stats import Stats
from shmvec._transport.ray_options import RayBackend
from shmvec._vector.batch import Batch
from shmvec._vector.env import AsyncVectorEnv
from shmvec._vector.make import make_vec
from shmvec._vector.sharded import ShardedVectorEnv
from shmvec.wrappers._evaluate import evaluate
from shmvec.wrappers._pass import EpisodeResult
from shmvec.wrappers._transitions import Transitions

__version__ = "0.2.0"

__all__ = [
    "AsyncVectorEnv",
    "Batch",
    "EpisodeResult",
    "RayBackend",
    "ShardedVectorEnv",
    "ShmvecError",
    "Stats",
    "StepTimeoutError",
    "Transitions",
    "WorkerDiedError",
    "evaluate",
    "make_vec",
    "wrappers",
]
