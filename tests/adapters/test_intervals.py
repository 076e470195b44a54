"""`summarize` against scipy."""

import numpy as np
import pytest

from tests.adapters import require

stats = require("scipy.stats")

import shmvec
from tests.features.test_coverage import results_of


@pytest.mark.parametrize("count", [2, 3, 4, 7, 30, 101, 5000])
def test_the_intervals_are_scipys(count):
    scores = np.random.default_rng(count).normal(5, 3, (count, 3))
    for repeats in (1, 3):
        found = shmvec.summarize(results_of(scores[:, :repeats]))
        expected = stats.ttest_1samp(scores[:, :repeats].mean(1), 0).confidence_interval()
        assert (found.low, found.high) == pytest.approx(expected, rel=1e-9)
    for wins in (0, 1, count // 3, count):
        found = shmvec.summarize(results_of([at < wins] for at in range(count)))
        expected = stats.binomtest(wins, count).proportion_ci(method="wilson")
        assert (found.low, found.high) == pytest.approx(expected, rel=1e-9)
