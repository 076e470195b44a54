"""A user's own env, with default arguments: unknown, and once it says that it is self-contained."""

from functools import partial

import pytest

from benchmarks.workloads import WORKLOADS, own
from shmvec._bench import subjects

NAMES = ["cartpole-64", "cheetah-16"]


@pytest.mark.parametrize("name", NAMES)
def test_an_unknown_env(name, race):
    kinds = {"shmvec": subjects.shmvec_subject, "Gymnasium": subjects.gym_async}
    ratio = race({kind: partial(subject, own(name)) for kind, subject in kinds.items()})
    assert ratio("shmvec", "Gymnasium") >= 2.8


@pytest.mark.parametrize("name", NAMES)
def test_a_declared_env(name, race):
    kinds = {"declared": own(name, self_contained=True), "listed": WORKLOADS[name]}
    ratio = race({kind: partial(subjects.shmvec_subject, kinds[kind]) for kind in kinds}, 41)
    assert ratio("declared", "listed") >= 0.97
