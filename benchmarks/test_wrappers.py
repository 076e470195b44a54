"""What the wrappers cost."""

import itertools
from functools import partial

import numpy as np

import shmvec
from benchmarks.workloads import WORKLOADS
from shmvec._bench import subjects
from shmvec.wrappers import ModelRollout, NormalizeObservation, NormalizeReward, RecordTransitions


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


def recording():
    def step(actions):
        result = envs.step(actions)
        return result if next(turns) % 128 else envs.take()

    turns = itertools.count(1)
    with RecordTransitions(shmvec.AsyncVectorEnv(WORKLOADS["cheetah-16"].factories)) as envs:
        envs.reset(seed=0)
        yield subjects.holding(step, subjects.random_actions(envs.single_action_space, 16), 16)


def test_transitions(race):
    bare = partial(subjects.shmvec_subject, WORKLOADS["cheetah-16"])
    assert race({"bare": bare, "recording": recording}, 41)("bare", "recording") < 1.15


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
