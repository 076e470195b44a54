"""Collect Pendulum data, fit a dynamics model, and plan through it on the real env."""

import numpy as np

import shmvec
from shmvec.wrappers import ModelRollout

HORIZON, PLANS, ELITES, ROUNDS = 25, 64, 8, 2
rng = np.random.default_rng(0)


def collect(envs, steps):
    """Return (obs, actions, next_obs) of random play. 200 steps are one episode."""
    obs, rows = envs.reset(seed=1000)[0], []
    for _ in range(steps):
        actions = rng.uniform(-2, 2, (envs.num_envs, 1))
        rows.append((obs, actions, obs := envs.step(actions)[0]))
    return [np.concatenate(column) for column in zip(*rows, strict=True)]


def features(obs, actions):
    cos, sin, speed = obs.T
    drivers = np.stack([np.ones_like(cos), sin, speed, speed**2, actions[:, 0]], 1)
    return np.hstack([drivers, drivers * cos[:, None], drivers * sin[:, None]])


def fit(obs, actions, next_obs):
    """Least squares on a few products of the inputs."""
    weights = np.linalg.lstsq(features(obs, actions), next_obs, rcond=None)[0]
    return lambda obs, actions: features(obs, actions) @ weights


def reward(obs, actions, next_obs):
    angle = np.arctan2(obs[:, 1], obs[:, 0])
    return -(angle**2 + 0.1 * obs[:, 2] ** 2 + 0.001 * actions[:, 0] ** 2)


def returns_of(envs, plans):
    """Add up each env's rewards until its episode ends. Later ones are of another episode."""
    returns, running = np.zeros(envs.num_envs), np.ones(envs.num_envs, bool)
    for actions in plans:
        _, rewards, terminated, truncated, _ = envs.step(actions)
        returns += rewards * running
        running &= ~(terminated | truncated)
    return returns


def plan(imagined, obs, mean):
    """Improve each env's plan by the cross-entropy method. All plans step as one batch."""
    spread = np.full_like(mean, 1.5)
    for _ in range(ROUNDS):
        plans = np.clip(rng.normal(mean, spread, (HORIZON, len(obs), PLANS)), -2, 2)
        imagined.reset(options={"start_obs": obs.repeat(PLANS, 0)})
        returns = returns_of(imagined, plans.reshape(HORIZON, -1, 1))
        best = np.argsort(-returns.reshape(len(obs), PLANS))[None, :, :ELITES]
        elites = np.take_along_axis(plans, best, 2)
        mean, spread = elites.mean(2, keepdims=True), elites.std(2, keepdims=True)
    return mean


with shmvec.make_vec("Pendulum-v1", 10) as envs:
    imagined = ModelRollout(envs, fit(*collect(envs, 200)), reward_fn=reward, clip=True)
    obs, returns = envs.reset(seed=0)[0], np.zeros(10)
    plans, running = np.zeros((HORIZON, 10, 1)), np.ones(10, bool)
    while running.any():
        plans = plan(imagined, obs, plans)
        obs, rewards, terminated, truncated, _ = envs.step(plans[0])
        returns += rewards * running
        running &= ~(terminated | truncated)
        plans = np.concatenate([plans[1:], np.zeros((1, 10, 1))])

print(f"10 episodes, mean return {returns.mean():.1f}")
