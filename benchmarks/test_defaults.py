"""A user's own env, with default arguments: unknown, and once it says that it is self-contained."""

import dataclasses
import functools
from functools import partial

import gymnasium
import pytest
from gymnasium.envs.registration import load_env_creator

from benchmarks.workloads import WORKLOADS
from shmvec._bench import subjects

IDS = {"cartpole-64": "CartPole-v1", "cheetah-16": "HalfCheetah-v5"}


@functools.cache
def own_spec(env_id, **body):
    """The same code in a class of the user's, beneath the same wrappers."""
    spec = gymnasium.spec(env_id)
    own = type("Own", (load_env_creator(spec.entry_point),), {"__module__": __name__, **body})
    return dataclasses.replace(spec, entry_point=own)


def make_own(env_id, body):
    return gymnasium.make(own_spec(env_id, **body))


def own(name, **body):
    return dataclasses.replace(WORKLOADS[name], factory=partial(make_own, IDS[name], body))


@pytest.mark.parametrize("name", IDS)
def test_an_unknown_env(name, race):
    kinds = {"shmvec": subjects.shmvec_subject, "Gymnasium": subjects.gym_async}
    ratio = race({kind: partial(subject, own(name)) for kind, subject in kinds.items()})
    assert ratio("shmvec", "Gymnasium") >= 2.8


@pytest.mark.parametrize("name", IDS)
def test_a_declared_env(name, race):
    kinds = {"declared": own(name, self_contained=True), "listed": WORKLOADS[name]}
    ratio = race({kind: partial(subjects.shmvec_subject, kinds[kind]) for kind in kinds}, 41)
    assert ratio("declared", "listed") >= 0.97
