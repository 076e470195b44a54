"""What the wrappers cost."""

import time
from functools import partial

import numpy as np

import shmvec
from benchmarks.workloads import cartpole
from shmvec._bench import subjects
from shmvec.wrappers import ModelRollout, NormalizeObservation, NormalizeReward


def wrapped(*wrappers):
    envs = shmvec.make_vec("CartPole-v1", 64)
    for wrapper in wrappers:
        envs = wrapper(envs)
    return subjects.lock_step(envs)


def test_normalisation(race):
    both = partial(wrapped, NormalizeObservation, NormalizeReward)
    ratio = race(
        {"bare": wrapped, "observations": partial(wrapped, NormalizeObservation), "both": both}, 41
    )
    ratio("bare", "both")
    assert ratio("bare", "observations") < 1.15


def policy(obs):
    return (obs[:, 2] > 0).astype(int)  # its episodes last from 25 to 70 steps


def evaluating():
    def run(seconds):
        started = time.perf_counter()
        results = shmvec.evaluate(envs, policy, int(3000 * seconds))
        return sum(1 + each.length for each in results) / (time.perf_counter() - started)

    with shmvec.make_vec("CartPole-v1", 64) as envs:
        yield run


def with_policy():
    def step(_):
        nonlocal obs
        obs = envs.step(policy(obs))[0]

    with shmvec.make_vec("CartPole-v1", 64) as envs:
        obs = envs.reset(seed=0)[0]
        yield subjects.holding(step, iter(int, 1), 64)


def test_evaluate(race):
    """A reset counts as a step on both sides, as it does in a bare pool."""
    first_k = partial(subjects.shmvec_subject, subjects.Workload(cartpole, 64, k=32))
    ratio = race({"evaluate": evaluating, "lock-step": with_policy, "first-k": first_k}, turn=0.4)
    ratio("first-k", "lock-step")
    assert min(ratio("evaluate", "first-k"), ratio("evaluate", "lock-step")) > 0.7


def network():
    rng = np.random.default_rng(0)
    first, second, last = (
        rng.normal(0, 0.1, shape).astype(np.float32) for shape in [(4, 64), (64, 64), (64, 4)]
    )

    def model(obs, actions):
        output = np.tanh(np.tanh(np.hstack([obs, actions]) @ first) @ second) @ last
        return output[:, :3], output[:, 3]

    return model


def model_loop(through_shmvec):
    model, obs = network(), np.zeros((4096, 3), np.float32)

    def bare(actions):
        nonlocal obs
        obs, _ = model(obs, actions)

    with ModelRollout(shmvec.make_vec("Pendulum-v1", 2), model) as envs:
        envs.reset(options={"start_obs": obs})
        actions = subjects.random_actions(envs.single_action_space, 4096)
        yield subjects.holding(envs.step if through_shmvec else bare, actions, 4096)


def test_model_rollout(race):
    ratio = race({"rollout": partial(model_loop, True), "bare": partial(model_loop, False)})
    assert ratio("rollout", "bare") > 0.8
