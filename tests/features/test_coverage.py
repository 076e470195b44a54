"""How often `summarize`'s interval holds the true mean. docs/scores.md has these figures.

`python -m tests.features.test_coverage` prints them, from more runs.
"""

import math

import numpy as np
import pytest

import shmvec


def results_of(samples):
    """Each sample is a list of its repeats' scores."""
    return [
        shmvec.EpisodeResult(index, score, 1, True, False, {}, repeat)
        for index, scores in enumerate(samples)
        for repeat, score in enumerate(scores)
    ]


def coverage_of_rates(count, rates):
    """Exact, as there are only count + 1 outcomes."""
    covered = np.zeros(len(rates))
    for wins in range(count + 1):
        found = shmvec.summarize(results_of([at < wins] for at in range(count)))
        chance = math.comb(count, wins) * rates**wins * (1 - rates) ** (count - wins)
        covered += chance * ((found.low <= rates) & (rates <= found.high))
    return covered


def returns(draw, count):
    return lambda rng: draw(rng, (count, 1))


def repeated_returns(sizes, spread):
    return lambda rng: [rng.normal(rng.normal(0, spread), 1, size) for size in sizes]


def repeated_successes(sizes, a, b):
    """Each sample has its own chance, from a beta distribution."""
    return lambda rng: [rng.random(size) < rng.beta(a, b) for size in sizes]


def normal(rng, shape):
    return rng.normal(size=shape)


def exponential(rng, shape):
    return rng.exponential(size=shape)


def lognormal(rng, shape):
    return rng.lognormal(size=shape)


def rare_falls(rng, shape):
    return np.where(rng.random(shape) < 0.05, 100.0, 500.0)


def some_never_succeed(rng):
    return [rng.random(20) < 0.95 * (rng.random() < 0.9) for _ in range(10)]


UNEVEN = [1, 1, 2, 2, 3, 3, 5, 5, 8, 20]
CASES = {  # how to draw the scores, their true mean, and the documented coverage
    "normal, 3": (returns(normal, 3), 0, 0.95),
    "normal, 20": (returns(normal, 20), 0, 0.95),
    "exponential, 10": (returns(exponential, 10), 1, 0.90),
    "exponential, 100": (returns(exponential, 100), 1, 0.94),
    "lognormal, 10": (returns(lognormal, 10), math.exp(0.5), 0.84),
    "lognormal, 100": (returns(lognormal, 100), math.exp(0.5), 0.92),
    "rare falls, 10": (returns(rare_falls, 10), 480, 0.40),
    "rare falls, 100": (returns(rare_falls, 100), 480, 0.88),
    "returns, 10 x 5": (repeated_returns([5] * 10, 2), 0, 0.95),
    "returns, uneven": (repeated_returns(UNEVEN, 2), 0, 0.95),
    "successes, alike, 10 x 5": (repeated_successes([5] * 10, 50, 50), 0.5, 0.99),
    "successes, apart, 10 x 5": (repeated_successes([5] * 10, 0.5, 0.5), 0.5, 0.96),
    "successes, apart, 3 x 10": (repeated_successes([10] * 3, 0.5, 0.5), 0.5, 1.0),
    "successes, near 1, 10 x 5": (repeated_successes([5] * 10, 0.95, 0.05), 0.95, 0.97),
    "successes, near 0, 20 x 5": (repeated_successes([5] * 20, 0.1, 0.9), 0.1, 0.97),
    "successes, some never, 10 x 20": (some_never_succeed, 0.855, 0.98),
    "successes, uneven": (repeated_successes(UNEVEN, 0.8, 0.2), 0.8, 0.97),
}


def coverage(name, runs):
    (draw, truth, _), rng = CASES[name], np.random.default_rng(0)
    found = (shmvec.summarize(results_of(draw(rng))) for _ in range(runs))
    return np.mean([each.low <= truth <= each.high for each in found])


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_coverage_is_the_documented_one(name):
    runs, documented = 300, CASES[name][2]
    noise = math.sqrt(documented * (1 - documented) / runs)
    assert abs(coverage(name, runs) - documented) < 3 * noise + 0.005


@pytest.mark.parametrize("count", [1, 5, 20, 100])
def test_the_coverage_of_rates_also_near_0_and_1(count):
    covered = coverage_of_rates(count, np.linspace(0.001, 0.999, 999))
    assert 0.95 <= covered.mean() <= 0.96 and covered.min() >= (0.83 if count > 1 else 0.79)


if __name__ == "__main__":
    for count in (1, 5, 20, 100):
        covered = coverage_of_rates(count, rates := np.linspace(0.001, 0.999, 999))
        print(
            count, f"mean {covered.mean():.3f}, least {covered.min():.3f}", rates[covered.argmin()]
        )
    for name in CASES:
        print(name, f"{coverage(name, 10_000):.3f}")
