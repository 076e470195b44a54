"""Evaluate a policy on 1,000 tasks, each exactly once.

A task is a CartPole with a pole length and a push strength of its own.
"""

import gymnasium
import numpy as np

import shmvec


class CartPoleTasks(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1", max_episode_steps=200))

    def reset(self, *, seed=None, options=None):
        task, cart = options["sample"], self.unwrapped
        cart.length, cart.force_mag = task["length"], task["force"]
        cart.polemass_length = cart.masspole * cart.length
        return self.env.reset(seed=seed)


def policy(obs):
    """Push towards the side that the pole is falling to."""
    return (obs[:, 2] + 0.01 * obs[:, 3] > 0).astype(int)


rng = np.random.default_rng(0)
tasks = [{"length": rng.uniform(0.1, 2), "force": rng.uniform(1, 15)} for _ in range(1000)]

with shmvec.AsyncVectorEnv([CartPoleTasks] * 64) as envs:
    results = shmvec.evaluate(envs, policy, tasks, seed=0)

hardest = min(results, key=lambda result: result.episode_return)
print(f"hardest task: {tasks[hardest.index]}, with {hardest.length} steps")
print(f"{len(results)} tasks, mean return {np.mean([r.episode_return for r in results]):.1f}")
