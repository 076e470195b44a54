"""The workloads."""

from __future__ import annotations

import dataclasses
import functools

import gymnasium
from gymnasium.envs.registration import load_env_creator

from benchmarks.envs import Pixels, Sleeper, Straggler, cartpole
from shmvec._bench.subjects import Workload
from shmvec._vector.make import find_spec

WORKLOADS = {
    "cartpole-8": Workload(cartpole, 8),
    "cartpole-64": Workload(cartpole, 64),
    "cheetah-16": Workload(functools.partial(gymnasium.make, "HalfCheetah-v5"), 16),
    "pong-8": Workload(functools.partial(gymnasium.make, "ale_py:ALE/Pong-v5"), 8),
    "pixels-16": Workload(Pixels, 16),
    "stragglers-32": Workload(Straggler, 32, num_workers=32, k=8),
    "waiting-256": Workload(Sleeper, 256, threaded=True),
}


def own(name, **body):
    """Return a workload whose env is the same code in a user's class, beneath the same wrappers."""
    (env_id,) = WORKLOADS[name].factory.args
    return dataclasses.replace(WORKLOADS[name], factory=functools.partial(_make_own, env_id, body))


def _make_own(env_id, body):
    return gymnasium.make(_own_spec(env_id, **body))


@functools.cache
def _own_spec(env_id, **body):
    spec = find_spec(env_id)
    kind = type("Own", (load_env_creator(spec.entry_point),), {"__module__": __name__, **body})
    return dataclasses.replace(spec, entry_point=kind)
