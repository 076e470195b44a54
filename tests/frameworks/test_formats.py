"""The samples of released snapshots that need a framework."""

import pytest

from tests.formats import stored
from tests.formats.scenarios import SCENARIOS
from tests.formats.test_formats import assert_goes_on
from tests.frameworks import require


@pytest.mark.parametrize("file", stored.samples(x for x in SCENARIOS if SCENARIOS[x].needs))
def test_a_sample(file):
    for module in SCENARIOS[file.stem].needs:
        require(module)
    assert_goes_on(file)
