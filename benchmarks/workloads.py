"""The workloads."""

from __future__ import annotations

import functools

import gymnasium

from benchmarks.envs import Pixels, Sleeper, Straggler, cartpole
from shmvec._bench.subjects import Workload

WORKLOADS = {
    "cartpole-8": Workload(cartpole, 8),
    "cartpole-64": Workload(cartpole, 64),
    "cheetah-16": Workload(functools.partial(gymnasium.make, "HalfCheetah-v5"), 16),
    "pong-8": Workload(functools.partial(gymnasium.make, "ale_py:ALE/Pong-v5"), 8),
    "pixels-16": Workload(Pixels, 16),
    "stragglers-32": Workload(Straggler, 32, num_workers=32, k=8),
    "waiting-256": Workload(Sleeper, 256, threaded=True),
}
