"""`summarize`: an evaluation's score, and how far to trust it."""

from __future__ import annotations

import dataclasses
import math
import reprlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, TypeAlias, TypeVar, overload

import numpy as np

from shmvec._base.errors import add_note, is_number
from shmvec._base.trees import Array
from shmvec._features.episodes.evaluation.intervals import mean_and_interval
from shmvec._features.episodes.result import EpisodeResult

_Group = TypeVar("_Group", bound=Hashable)
_Score: TypeAlias = Callable[[EpisodeResult], object]


@dataclasses.dataclass(frozen=True)
class Summary:
    """The mean score of some episodes. Where scores are arrays, so are the first three.

    Attributes:
        mean: Over the episodes that did not fail. NaN if there are none.
        low: The lower end of its 95% interval.
        high: The upper end.
        count: The episodes in the mean.
        failed: The episodes that failed, and are not in it.
    """

    mean: float
    low: float
    high: float
    count: int
    failed: int

    def __str__(self) -> str:
        parts = "; ".join(f"{mean} (95%: {interval})" for mean, interval in in_words(self))
        episodes = f"{self.count} episode{'s' * (self.count != 1)}"
        score = f"{parts} over {episodes}" if self.count else "no score"
        return score + f", leaving out {self.failed} that failed" * bool(self.failed)


class _Episode(NamedTuple):
    sample: int
    repeat: int
    seed: int | None
    score: Array


@overload
def summarize(
    results: Iterable[EpisodeResult], score: _Score | None = None, by: None = None
) -> Summary: ...


@overload
def summarize(
    results: Iterable[EpisodeResult],
    score: _Score | None = None,
    by: Callable[[EpisodeResult], _Group] = ...,
) -> dict[_Group | None, Summary]: ...


def summarize(
    results: Iterable[EpisodeResult],
    score: _Score | None = None,
    by: Callable[[EpisodeResult], Hashable] | None = None,
) -> Summary | dict[Any, Summary]:
    """Return a summary: the `mean` score, with its 95% interval from `low` to `high`.

    `count` episodes are in the mean, and `failed` more are left out. The interval is Wilson's if
    every score is true or false, or 0 or 1, and else Student's. Results with the same `index` count
    as one cluster in it.

    Args:
        results: From `evaluate` or `read_log`. Each one counts, also in several lists joined.
        score: Maps a result that did not fail to a boolean, a number or an array of them. By
            default it is the return. Arrays are summarised element by element.
        by: Maps a result to its group. The outcome is then a dict with each group's summary. A
            failed episode has no `info`; where `by` raises on one, its group is None.
            An array, a tensor or a list counts by its values, and every NaN is `math.nan`.
    """
    for name, function in {"score": score, "by": by}.items():
        if function is not None and not callable(function):
            raise TypeError(f"`{name}` must be a function of a result, not {function!r}")
    scored: list[_Episode] = []
    groups: dict[Hashable, list[_Episode | None]] = defaultdict(list)  # None for a failed one
    for result in results:
        if not isinstance(result, EpisodeResult):
            raise TypeError(f"summarize takes EpisodeResults, not a {type(result).__name__}")
        try:
            group = groups[_group_of(result, by)]
            if result.error is None:
                value = score(result) if score else result.episode_return
                numbers = _as_numbers(value, scored[0].score.shape if scored else None)
                scored.append(_Episode(result.index, result.repeat, result.seed, numbers))
            group.append(scored[-1] if result.error is None else None)
        except Exception as error:
            add_note(error, f"in the result of sample {result.index}, repeat {result.repeat}")
            raise
    summary_of = _Method(scored).summary_of
    return {key: summary_of(own) for key, own in groups.items()} if by else summary_of(groups[None])


def in_words(summary: Summary) -> list[tuple[str, str]]:
    """Return each element's mean and interval, with enough digits to tell the ends apart."""
    words = []
    for mean, low, high in np.reshape(
        [summary.mean, summary.low, summary.high], (3, -1)
    ).T.tolist():
        if 0 < (width := high - low) < math.inf:
            decimals = max(2 - math.floor(math.log10(width)), 0)
            form = f".{decimals}f" if decimals < 15 and abs(high) < 1e16 else ""
            words.append((f"{mean:{form}}", f"{low:{form}} to {high:{form}}"))
        else:
            words.append((f"{mean:.10g}", "no spread seen" if width == 0 else "unknown"))
    return words


class _Method:
    """What is decided once for all groups, as a small group can look like anything."""

    def __init__(self, scored: list[_Episode]) -> None:
        scores = np.array([each.score for each in scored])
        self._shape = scores.shape[1:]
        self._is_rate = np.isin(scores, (0, 1)).all(axis=0).ravel().tolist()
        # Evaluations with seeds 0 and 1 give nearly the same seeds to other samples, and so may
        # have played the same episodes. A seed that one evaluation gives to many is no such sign.
        evaluations = max(Counter((x.sample, x.repeat) for x in scored).values(), default=0)
        uses_of_a_seed = max(Counter(x.seed for x in scored).values(), default=0)
        self._shares_seeds = 1 < uses_of_a_seed <= evaluations

    def summary_of(self, group: list[_Episode | None]) -> Summary:
        scored = [each for each in group if each is not None]
        figures = np.full((3, len(self._is_rate)), math.nan)
        if scored:
            clusterings = [_numbered(each.sample for each in scored)]
            if self._shares_seeds:
                clusterings.append(_numbered(each.seed for each in scored))
            columns = np.array([each.score.ravel() for each in scored]).T
            for at, (column, is_rate) in enumerate(zip(columns, self._is_rate, strict=True)):
                found = [mean_and_interval(column, each, is_rate) for each in clusterings]
                figures[:, at] = max(found, key=lambda own: own[2] - own[1])
        mean, low, high = (
            figures.reshape(3, *self._shape) if self._shape else figures[:, 0].tolist()
        )
        return Summary(mean, low, high, len(scored), len(group) - len(scored))


def _group_of(result: EpisodeResult, by: Callable[[EpisodeResult], Hashable] | None) -> Hashable:
    try:
        group = by(result) if by else None
    except Exception:
        if result.error is None:
            raise
        return None
    return _by_value(group)


def _by_value(group: Hashable) -> Hashable:
    """In a dict, no tensor is the same key as another, and no NaN either."""
    if hasattr(group, "tolist") and not isinstance(group, np.generic | type):
        group = group.tolist()
    if isinstance(group, list | tuple):
        return getattr(group, "_make", tuple)(map(_by_value, group))  # a named tuple stays one
    return math.nan if isinstance(group, float | np.floating) and math.isnan(group) else group


def _as_numbers(score: object, shape: tuple[int, ...] | None) -> Array:
    numbers = np.asarray(score, np.float64 if is_number(score) else None)
    if numbers.dtype.kind not in "biuf":
        raise TypeError(
            f"a score must be a boolean, a number or an array of them, not {reprlib.repr(score)}"
        )
    if shape not in (None, numbers.shape):
        raise ValueError(f"a score has the shape {numbers.shape}, but the first one had {shape}")
    return numbers.astype(np.float64)


def _numbered(labels: Iterable[Hashable]) -> Array:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(each, len(numbers)) for each in labels])
