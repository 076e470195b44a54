"""The Ray back end. Each subject starts a Ray of its own, which is paused along with it."""

import os
from functools import partial

import numpy as np

from benchmarks import peers
from benchmarks.envs import Synthetic, cartpole
from benchmarks.workloads import WORKLOADS
from shmvec._bench import subjects
from tests.adapters import require

os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
ray = require("ray")


def on_ray(subject):
    root = os.path.dirname(os.path.dirname(__file__))
    os.environ["PYTHONPATH"] = root
    ray.init("local", include_dashboard=False, object_store_memory=10**8)
    try:
        yield from subject()
    finally:
        ray.shutdown()


def bare_pair(size):
    class Half:
        def __init__(self):
            self.envs, self.done = [cartpole() for _ in range(size // 2)], [True] * (size // 2)

        def step(self, actions):
            obs, rewards = np.empty((len(actions), 4), np.float32), np.zeros(len(actions))
            for row, (env, action) in enumerate(zip(self.envs, actions, strict=True)):
                if self.done[row]:
                    obs[row], self.done[row] = env.reset()[0], False
                else:
                    obs[row], rewards[row], terminated, truncated, _ = env.step(action)
                    self.done[row] = terminated or truncated
            return obs, rewards, np.array(self.done)

    actors = [ray.remote(Half).remote() for _ in range(2)]

    def step(actions):
        halves = zip(actors, np.split(actions, 2), strict=True)
        results = ray.get([actor.step.remote(half) for actor, half in halves])
        return [np.concatenate(column) for column in zip(*results, strict=True)]

    yield subjects.holding(step, subjects.random_actions(cartpole().action_space, size), size)


def ours(workload):
    return partial(on_ray, partial(subjects.shmvec_subject, workload, backend="ray"))


def test_against_tianshou(race):
    theirs = partial(peers.tianshou, WORKLOADS["cartpole-8"], "RayVectorEnv")
    entrants = {
        "tianshou": partial(on_ray, theirs),
        "adapter": partial(on_ray, partial(theirs, ours=True)),
    }
    ratio = race(entrants | {"shmvec": ours(WORKLOADS["cartpole-8"])})
    assert min(ratio("shmvec", "tianshou"), ratio("adapter", "tianshou")) >= 2.5


def test_against_bare_actors(race, record):
    ratio = race(
        {
            "bare": partial(on_ray, partial(bare_pair, 64)),
            "shmvec": ours(WORKLOADS["cartpole-64"]),
            "empty": ours(subjects.Workload(Synthetic, 1)),
            "two empty": ours(subjects.Workload(Synthetic, 2)),
        }
    )
    record("ms for a round trip to one actor", 1000 / ratio.result.rate("empty"))
    record("ms for a round trip to two", 2000 / ratio.result.rate("two empty"))
    assert ratio("shmvec", "bare") >= 0.8
