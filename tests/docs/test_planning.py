"""The planning examples score a plan by one episode, also where that ends before the plan does."""

import ast

import gymnasium
import numpy as np
import pytest

import shmvec
from tests.support import scripts


@pytest.mark.parametrize("name", ["plan_with_a_model", "plan_with_snapshots"])
def test_a_plans_return_stops_with_its_episode(name):
    code = ast.parse((scripts.ROOT / "examples" / f"{name}.py").read_text())
    code.body = [each for each in code.body if not isinstance(each, ast.With | ast.Expr)]
    exec(compile(code, name, "exec"), example := {})
    plans = np.random.default_rng(0).integers(2, size=(60, 6))
    with shmvec.make_vec("CartPole-v1", 6, num_workers=0, max_episode_steps=20) as envs:
        envs.reset(seed=0)
        returns = example["returns_of"](envs, plans)
    env, expected = gymnasium.make("CartPole-v1", max_episode_steps=20), []
    for seed, plan in enumerate(plans.T):
        env.reset(seed=seed)
        expected.append(next(n for n, action in enumerate(plan, 1) if any(env.step(action)[2:4])))
    assert returns.tolist() == expected and min(expected) < max(expected) == 20
