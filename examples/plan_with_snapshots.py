"""Swing Pendulum up by MPPI: before each real step, copy its state to 64 envs and try 64 plans."""

import numpy as np

import shmvec

PLANS, HORIZON, STEPS = 64, 20, 120
rng = np.random.default_rng(0)


def returns_of(envs, plans):
    """Add up each env's rewards until its episode ends. Later ones are of another episode."""
    returns, running = np.zeros(envs.num_envs), np.ones(envs.num_envs, bool)
    for actions in plans:
        _, rewards, terminated, truncated, _ = envs.step(actions)
        returns += rewards * running
        running &= ~(terminated | truncated)
    return returns


with shmvec.make_vec("Pendulum-v1", 1) as real, shmvec.make_vec("Pendulum-v1", PLANS) as copies:
    real.reset(seed=0)
    plan, rewards = np.zeros((HORIZON, 1, 1)), []
    for _ in range(STEPS):
        copies.restore(real.snapshot())  # one state, which all of them get
        tried = (plan + rng.normal(0, 1, (HORIZON, PLANS, 1))).clip(-2, 2)
        returns = returns_of(copies, tried)
        weights = np.exp(returns - returns.max())
        plan = np.average(tried, 1, weights, keepdims=True)
        _, reward, terminated, truncated, _ = real.step(plan[0])
        rewards.append(reward.item())
        if terminated or truncated:
            break
        plan = np.concatenate([plan[1:], plan[-1:]])
print(f"40 last steps, mean reward {np.mean(rewards[-40:]):.3f}")
