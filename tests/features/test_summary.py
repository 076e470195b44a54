"""`summarize`. tests/adapters/test_intervals.py compares it with scipy."""

import dataclasses
import math
from fractions import Fraction

import numpy as np
import pytest

import shmvec
from shmvec import summarize
from tests.features.test_coverage import results_of

T_2 = 4.302652729749464  # Student's quantile for two degrees of freedom, from a table


def singles(*scores):
    return results_of([each] for each in scores)


def failure(index, repeat=0):
    return shmvec.EpisodeResult(index, 1e6, 1, False, False, {}, repeat, "OSError: lost")


def ends(summary):
    return [summary.mean, summary.low, summary.high]


@pytest.mark.parametrize("kind", [bool, np.bool_, float, int, np.float32, np.array])
def test_a_rate_gets_wilsons_interval(kind):
    summary = summarize(singles(*[1.0] * 7, *[0.0] * 3), lambda x: kind(x.episode_return))
    assert ends(summary) == pytest.approx([0.7, 0.39677814746114526, 0.892208732593699])
    assert {type(each) for each in ends(summary)} == {float}
    assert str(summary) == "0.700 (95%: 0.397 to 0.892) over 10 episodes"


class Tensor:
    """Hashed by its identity, as torch's is."""

    def __init__(self, value):
        self.tolist = lambda: value


@pytest.mark.parametrize(
    ("by", "keys"),
    [
        (Tensor, [0, 1]),
        (lambda x: ("a", Tensor([x])), [("a", (0,)), ("a", (1,))]),
        (lambda x: np.array([x, np.nan]), [(0, math.nan), (1, math.nan)]),
        (lambda x: np.float32(x or "nan"), [math.nan, 1]),
    ],
)
def test_groups_count_by_their_values(by, keys):
    groups = summarize(singles(1, 2, 3, 4), by=lambda x: by(x.index % 2))
    assert {key: each.mean for key, each in groups.items()} == {keys[0]: 2, keys[1]: 3}


def test_no_success_and_no_miss_claim_no_certainty():
    assert ends(summarize(singles(*[0.0] * 20))) == [0, 0, pytest.approx(0.16112515805)]
    assert ends(summarize(singles(*[True] * 20))) == [1, pytest.approx(0.83887484195), 1]


@pytest.mark.parametrize(("offset", "unit"), [(0, 1), (1e12, 1), (0, 1e300), (0, 1e-300)])
def test_numbers_get_students_at_any_scale(offset, unit):
    summary = summarize(iter(singles(*[offset + unit * x for x in (2.0, 3.0, 7.0)])))
    margin = T_2 * math.sqrt(7 / 3)
    found = [(each - offset) / unit for each in ends(summary)]
    assert found == pytest.approx([4, 4 - margin, 4 + margin], abs=1e-3 if offset else 1e-9)


def test_the_mean_loses_nothing():
    assert summarize(singles(1e16, 3.0, -1e16)).mean == 1
    assert summarize(singles(1e308, 1.5e308)).mean == 1.25e308
    assert summarize(singles(Fraction(1, 2), 10**30)).mean == 5e29
    equal = summarize(singles(0.1, 0.1, 0.1))
    assert ends(equal) == [0.1] * 3 and str(equal) == "0.1 (95%: no spread seen) over 3 episodes"
    assert str(summarize(singles(1e9, 1e9 + 2))).startswith("1000000001.0 (95%: 999999988.3 to 1")


def test_repeats_are_one_cluster():
    repeated = summarize(results_of([[1, 3], [3, 3], [10, 4]]))
    assert ends(repeated) == pytest.approx(ends(summarize(singles(2, 3, 7))))
    assert repeated.count == 6
    alike = summarize(results_of([[True] * 9, [False] * 9, [True] * 9]))
    assert ends(alike) == pytest.approx(ends(summarize(singles(True, False, True))))


def test_repeats_that_vary_narrow_a_rate_but_less_than_new_samples():
    scores = [[True, False, True, False]] * 30
    repeated, apart = summarize(results_of(scores)), summarize(singles(*[True, False] * 60))
    assert summarize(singles(*[True, False] * 15)).low < repeated.low <= apart.low
    almost = summarize(results_of([[True] * 20] * 9 + [[True] * 19 + [False]]))
    assert almost.low == pytest.approx(summarize(results_of([[True] * 20] * 10)).low, abs=0.01)


def test_uneven_repeats_give_the_mean_of_the_episodes():
    summary = summarize(results_of([[2.0] * 98, [52.0], [52.0]]))
    assert summary.mean == 3 and summary.low < 2 and summary.high > 52


def test_one_sample_says_little():
    for repeats in (1, 50):
        assert ends(summarize(results_of([[5.0] * repeats]))) == [5, -math.inf, math.inf]
        assert summarize(results_of([[True] * repeats])).low == pytest.approx(0.20654931)
    assert str(summarize(singles(5.0))) == "5 (95%: unknown) over 1 episode"


def test_failed_episodes_are_counted_and_not_scored():
    def score(result):
        assert result.error is None
        return result.episode_return

    summary = summarize([failure(9), *singles(2, 3, 7), failure(0, 1)], score)
    assert summary == dataclasses.replace(summarize(singles(2, 3, 7)), failed=2)
    assert str(summary).endswith("over 3 episodes, leaving out 2 that failed")
    for results in ([], [failure(0)]):
        summary = summarize(results, score)
        assert np.isnan(ends(summary)).all() and str(summary).startswith("no score")
        assert (summary.count, summary.failed) == (0, len(results))
    assert summarize([], by=score) == {}


def test_groups_lose_no_failed_episode():
    results = [
        dataclasses.replace(x, info={"task": "ab"[x.index % 2]}) for x in singles(2, 1, 4, 1)
    ]
    results.append(failure(4))
    groups = summarize(iter(results), by=lambda result: result.info["task"])
    counts = {key: (each.count, each.failed) for key, each in groups.items()}
    assert counts == {"a": (2, 0), "b": (2, 0), None: (0, 1)}
    assert groups["a"] == summarize(singles(2, 4))
    assert ends(groups["b"]) == [1, 1, 1]  # no rate, as the other group shows
    assert summarize(results, by=lambda result: result.index % 2)[0].failed == 1
    with pytest.raises(KeyError) as caught:
        summarize(results, by=lambda result: result.info["level"])
    assert caught.value.__notes__ == ["in the result of sample 0, repeat 0"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("scores", "mean"),
    [([math.nan], math.nan), ([math.inf], math.inf), ([math.inf, -math.inf], math.nan)],
)
def test_a_score_that_is_not_finite_shows(scores, mean):
    summary = summarize(singles(1.0, 2.0, *scores))
    np.testing.assert_equal(ends(summary), [mean, math.nan, math.nan])
    assert summary.count == 2 + len(scores)


def test_arrays_are_summarised_by_element():
    columns = [(2, 3, 7), (1, 0, 1)]
    results = singles(*np.array(columns, float).T)
    expected = np.transpose([ends(summarize(singles(*each))) for each in columns])
    np.testing.assert_equal(np.array(ends(summarize(results))), expected)
    assert str(summarize(results)).count("95%") == 2
    assert summarize([*results, failure(3)], by=lambda x: x.index)[3].mean.shape == (2,)
    with pytest.raises(ValueError, match=r"shape \(\), but the first one had \(2,\)"):
        summarize([*results, *singles(1.0)])


@pytest.mark.parametrize("score", [None, "1.5", {"a": 1}, 1j, [1, None]])
def test_a_score_that_is_no_number_is_refused(score):
    with pytest.raises(TypeError, match="a score must be"):
        summarize(singles(1.0), lambda _: score)


def test_wrong_arguments_are_named():
    with pytest.raises(TypeError, match="EpisodeResults, not a list"):
        summarize([singles(1.0)])
    with pytest.raises(TypeError, match="`by` must be a function"):
        summarize([failure(0)], by="task")


def test_the_same_episodes_again_narrow_nothing():
    def lean(obs):
        return (obs[:, 2] > 0).astype(int)

    with shmvec.make_vec("CartPole-v1", 4, num_workers=0) as envs:
        runs = [shmvec.evaluate(envs, lean, 30, seed=seed) for seed in (0, 1, 2, 100)]

    def width(*chosen):
        summary = summarize(each for at in chosen for each in runs[at])
        assert summary.count == 30 * len(chosen)
        return summary.high - summary.low

    assert width(0, 0) == pytest.approx(width(0))
    assert width(0, 1, 2) > 0.9 * width(0)  # 32 episodes, most of them three times
    assert width(0, 3) < 0.9 * width(0)
    fixed = [dataclasses.replace(each, seed=7) for each in runs[0]]
    assert summarize(fixed * 2).low == pytest.approx(summarize(runs[0]).low)
