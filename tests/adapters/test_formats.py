"""The samples of released snapshots that need a framework."""

import pytest

from tests.adapters import require
from tests.formats import stored
from tests.formats.scenarios import SCENARIOS
from tests.formats.test_formats import assert_goes_on


@pytest.mark.parametrize("file", stored.samples(x for x in SCENARIOS if SCENARIOS[x].needs))
def test_a_sample(file):
    for module in SCENARIOS[file.stem].needs:
        require(module)
    assert_goes_on(file)
