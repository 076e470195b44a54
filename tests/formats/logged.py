"""The evaluation whose log is samples/log-v3.jsonl. Its names and its numbers must stay."""

import enum

import gymnasium
import numpy as np
from gymnasium import spaces

import shmvec

End = enum.Enum("End", ["WON"])


class Task:
    def __init__(self, level):
        self.level, self.tools = level, {"saw", "axe"}


class Arm(gymnasium.Env):
    observation_space = spaces.Dict(view=spaces.Box(0, 255, (12, 12), np.uint8), say=spaces.Text(9))
    action_space = spaces.Discrete(5)

    def reset(self, *, seed=None, options=None):
        self.left = options["level"]
        return self.observe(), {}

    def step(self, action):
        self.left -= 1
        info = {
            "hits": np.int16([1, 2]),
            "by": {3: (np.inf, End.WON)},
            "map": np.eye(17, dtype="?"),
        }
        return self.observe(), 0.5 * action, not self.left, False, info

    def observe(self):
        return {"view": np.full((12, 12), self.left, np.uint8), "say": f"left{self.left}"}


def policy(obs):
    return shmvec.Decision(
        obs["view"][:, 0, 0].astype(int), {"logp": np.float32([-1] * len(obs["say"]))}
    )


def run(log, policy=policy):
    options = {"seed": 4, "keep_steps": True, "tag": {"step": 7}, "log": log}
    options["to_reset"] = lambda task: {"options": {"level": task.level}}
    factory = lambda: gymnasium.wrappers.TimeLimit(Arm(), 9)  # noqa: E731
    with shmvec.AsyncVectorEnv([factory], num_workers=0) as envs:
        return shmvec.evaluate(envs, policy, [Task(2), Task(3)], **options)
