"""What users pickled themselves with a release opens whole, and today's pickles will too."""

import dataclasses
import json
import pickle
import pickletools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import shmvec
from shmvec import wrappers
from tests.formats import objects, stored
from tests.formats.objects import CLIP, EPSILON, GAMMA, OBJECTS, PICKLES, described
from tests.support import scripts

RELEASES = sorted(each.name for each in PICKLES.iterdir())
CLASSES = {
    name: value
    for module in (shmvec, wrappers)
    for name in module.__all__
    if isinstance(value := getattr(module, name), type)
}


def samples(name):
    files = sorted(PICKLES.glob(f"*/{name}.pickle"))
    assert files
    return [pytest.param(file, id=f"{file.parent.name}-{file.stem}") for file in files]


def load(file):
    with open(file, "rb") as opened:
        return pickle.load(opened)


def with_defaults(value):
    """A field that a release did not have must read as its default."""
    if isinstance(value, list):
        return [with_defaults(each) for each in value]
    if not isinstance(value, dict):
        return value
    kind = CLASSES.get(value.get("<class>"))
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    defaults = {x.name: described(x.default) for x in fields if x.name not in value}
    return defaults | {key: with_defaults(each) for key, each in value.items()}


def check(file, value):
    expected = with_defaults(json.loads(file.with_suffix(".json").read_text()))
    stored.assert_alike(described(value), expected, is_exact=True)


@pytest.mark.parametrize("file", samples("*"))
def test_every_field_comes_back(file):
    check(file, value := load(file))
    check(file, pickle.loads(pickle.dumps(value)))
    for each in value if isinstance(value, list) else [value]:
        assert type(each) is CLASSES.get(type(each).__name__, type(each)) and repr(each)
        if file.stem in ("other-errors", "bad-value"):
            assert isinstance(each, shmvec.ShmvecError)


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_each_opens_before_shmvec_is_imported(release):
    code = """
    import os, pickle, sys
    from pathlib import Path
    import gymnasium, pytest  # once for all the forks

    for file in sorted(Path(sys.argv[1]).glob("*.pickle")):
        if not os.fork():
            assert "shmvec" not in sys.modules
            value = pickle.loads(file.read_bytes())
            from tests.formats import test_pickles
            test_pickles.check(file, value)
            print(file.stem, flush=True)
            os._exit(0)
        assert os.wait()[1] == 0, file"""
    opened = scripts.output_of(code, PICKLES / release, OPENBLAS_NUM_THREADS="1").split()
    assert opened == [file.stem for file in sorted(PICKLES.glob(f"{release}/*.pickle"))]


def test_each_object_has_a_sample():
    assert {file.stem for file in PICKLES.glob("*/*.pickle")} == OBJECTS.keys()


def rows_seen(steps):
    """Return the float leaves of all observations, and the running returns, from plain envs."""
    with objects.pool() as envs:
        observations, paid = objects.play(envs, steps)
    returns, running = [], 0
    for rewards, ended in paid:
        returns.extend(running := running * GAMMA + rewards)
        running = running * ~ended
    angles = np.concatenate([each["angles"] for each in observations])
    force = np.concatenate([each["grip"]["force"] for each in observations])
    return angles, force, np.array(returns)


def scaled(value, rows, centre):
    return ((value - centre) / np.sqrt(rows.var(0) + EPSILON)).clip(-CLIP, CLIP)


@pytest.mark.parametrize("file", samples("observation-statistics"))
def test_statistics_of_observations_normalise_merge_and_save(file):
    def assert_is_of(statistics, angles, force):
        value = {"angles": np.array([[1.0, 99.0]]), "grip": {"force": np.ones((1, 1))}, "tool": [2]}
        ours = statistics.normalize(value)
        assert statistics.count == len(angles) and ours["tool"] == [2]
        assert_allclose(ours["angles"], scaled(value["angles"], angles, angles.mean(0)), 1e-6)
        assert_allclose(ours["grip"]["force"][0], scaled(1, force, force.mean(0)), 1e-6)

    old, (angles, force, _), more = load(file), rows_seen(objects.STEPS), rows_seen(1)
    assert_is_of(old, angles, force)
    old.save("saved")
    assert_is_of(wrappers.Statistics.load("saved"), angles, force)
    new = objects.statistics(steps=1)
    new.merge(load(file))
    old.merge(objects.statistics(steps=1))
    for each in (old, new):
        assert_is_of(each, np.concatenate([angles, more[0]]), np.concatenate([force, more[1]]))


@pytest.mark.parametrize("file", samples("reward-statistics"))
def test_statistics_of_rewards_normalise_and_merge(file):
    old, returns, rewards = load(file), rows_seen(objects.STEPS)[2], np.array([0.5, -99])
    assert_allclose(old.normalize(rewards), scaled(rewards, returns, 0))
    old.merge(objects.statistics(wrappers.NormalizeReward, 2, gamma=GAMMA))
    returns = np.concatenate([returns, rows_seen(2)[2]])
    assert old.count == len(returns)
    assert_allclose(old.normalize(rewards), scaled(rewards, returns, 0))


@pytest.mark.parametrize("file", samples("pass-state"))
def test_a_pass_resumes(file):
    with objects.finite_episodes() as envs:
        envs.load_state_dict(load(file))
        envs.reset()
        while not envs.exhausted:
            envs.step(np.array([2]))
        assert [each.episode_return for each in envs.results] == [9, 12, 12]


@pytest.mark.parametrize("file", samples("repeated-pass-state"))
def test_a_pass_with_repeats_and_a_failure_resumes(file):
    with objects.repeated_episodes() as envs:
        envs.load_state_dict(json.loads(json.dumps(load(file))))
        envs.reset()
        while not envs.exhausted:
            envs.step(np.array([2]))
        returns = [None if each.error else each.episode_return for each in envs.results]
    assert returns == [5, 5, None, None, 7, 7]


@pytest.mark.parametrize("file", samples("*-file"))
def test_a_file_of_statistics_has_what_was_saved(file):
    load(file).tofile("saved")
    pickled = file.with_name(file.name.replace("file", "statistics"))
    check(pickled, wrappers.Statistics.load("saved"))


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_statistics_and_a_result_of_cartpole(release):
    statistics, (result,) = load(stored.SAMPLES / f"objects-{release}.pickle")
    assert statistics.count == 2 and statistics.normalize(statistics.mean).tolist() == [0] * 4
    assert (result.index, result.episode_return, result.error) == (0, 11, None)


def places_in(value):
    """Return the modules of ours that a pickle names. Protocol 2 keeps each beside its class."""
    found = [x for op, x, _ in pickletools.genops(pickle.dumps(value, 2)) if op.name == "GLOBAL"]
    return {each.split()[0] for each in found if each.startswith("shmvec")}


@pytest.mark.parametrize("name", CLASSES)
def test_a_public_class_pickles_under_its_public_name(name):
    assert places_in(CLASSES[name]) == {"shmvec" if name in shmvec.__all__ else "shmvec.wrappers"}
    assert pickle.loads(pickle.dumps(CLASSES[name])) is CLASSES[name]


@pytest.mark.parametrize(
    "name",
    [
        name
        for name in OBJECTS
        # These are like the others, or are errors with no public name.
        if name not in ("reward-statistics", "step-timeout", "bad-value", "other-errors")
    ],
)
def test_a_new_pickle_names_no_private_module(name):
    assert places_in(OBJECTS[name][0]()) <= {"shmvec", "shmvec.wrappers"}
