"""Swing Pendulum up by MPPI: before each real step, copy its state to 64 envs and try 64 plans."""

import numpy as np

import shmvec

PLANS, HORIZON, STEPS = 64, 20, 120
rng = np.random.default_rng(0)

with shmvec.make_vec("Pendulum-v1", 1) as real, shmvec.make_vec("Pendulum-v1", PLANS) as copies:
    real.reset(seed=0)
    plan, rewards = np.zeros((HORIZON, 1, 1)), []
    for _ in range(STEPS):
        copies.restore(real.snapshot())  # one state, which all of them get
        tried = (plan + rng.normal(0, 1, (HORIZON, PLANS, 1))).clip(-2, 2)
        returns = sum(copies.step(actions)[1] for actions in tried)
        weights = np.exp(returns - returns.max())
        plan = np.average(tried, 1, weights, keepdims=True)
        rewards.append(real.step(plan[0])[1].item())
        plan = np.concatenate([plan[1:], plan[-1:]])
print(f"40 last steps, mean reward {np.mean(rewards[-40:]):.3f}")
