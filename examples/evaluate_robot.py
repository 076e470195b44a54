"""Evaluate a policy that plans eight moves at a time, on ten scenes that are slow to build."""

import time

import gymnasium
import numpy as np

import shmvec

CHUNK = 8
TASKS = [{"scene": at % 10, "goal": np.array([np.cos(at), np.sin(at)])} for at in range(200)]


class Reach(gymnasium.Env):
    """A gripper sees the way to its goal. The higher a scene's number, the more it slips."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = gymnasium.spaces.Box(-0.1, 0.1, (2,), np.float64)
    scene, builds = None, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        task = options["sample"]
        if task["scene"] != self.scene:
            time.sleep(0.05)  # as for meshes and textures
            self.scene, self.builds = task["scene"], self.builds + 1
        self.way = task["goal"]
        return self.way, {}

    def step(self, action):
        self.way = self.way - action + self.np_random.normal(0, 0.01 * self.scene, 2)
        has_arrived = bool(np.linalg.norm(self.way) < 0.05)
        return self.way, float(has_arrived), has_arrived, False, {}


def policy(obs):
    """Return [rows, CHUNK, 2]: equal moves along the way."""
    return np.clip(obs / CHUNK, -0.1, 0.1)[:, None].repeat(CHUNK, axis=1)


with shmvec.AsyncVectorEnv([Reach] * 16) as envs:
    results = shmvec.evaluate(
        envs, policy, TASKS, seed=0, max_steps=40, chunk=CHUNK, group_by=lambda task: task["scene"]
    )
    print(f"{sum(envs.get_attr('builds'))} scenes were built")

by_scene = shmvec.summarize(results, by=lambda result: TASKS[result.index]["scene"])
for scene, summary in by_scene.items():
    print(f"scene {scene}: {summary}")
print(f"{len(results)} tasks, success rate {shmvec.summarize(results).mean:.2f}")
