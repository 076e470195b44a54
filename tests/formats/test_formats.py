"""What a release saved opens in a new pool, and goes on as it did in that release."""

import pytest

from tests import scripts
from tests.formats import scenarios, stored
from tests.formats.scenarios import SCENARIOS

SLOW = ("atari", "mujoco", "frozen-lake")


def assert_goes_on(file):
    scenario, expected = SCENARIOS[file.stem], stored.results_of(file)
    results = stored.plain(scenarios.resume(scenario, file.read_bytes()))
    stored.assert_alike(results, expected, scenario.is_exact)


@pytest.mark.parametrize(
    "file", stored.samples(x for x in SCENARIOS if not SCENARIOS[x].needs and x not in SLOW)
)
def test_a_sample(file):
    assert_goes_on(file)


@pytest.mark.slow
@pytest.mark.parametrize("file", stored.samples(SLOW))
def test_a_sample_of_a_simulator(file):
    assert_goes_on(file)


@pytest.mark.parametrize("file", stored.samples([stored.SCRIPT]))
def test_a_sample_of_a_scripts_classes(file):
    expected = stored.results_of(file)
    stored.assert_alike(stored.run_script("resume", file, scripts.environment()), expected, True)


def test_each_scenario_has_a_sample():
    names = {file.stem for file in stored.FOLDER.glob("v*/*.snapshot")}
    assert names == {*SCENARIOS, stored.SCRIPT}
