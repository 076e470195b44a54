"""The mean of scores that come in independent clusters, and its 95% interval."""

from __future__ import annotations

import functools
import math

import numpy as np

from shmvec._base.trees import Array

_LEVEL = 0.95
_Z = 1.959963984540054  # the normal distribution's quantile for it


def mean_and_interval(scores: Array, clusters: Array, is_rate: bool) -> tuple[float, float, float]:
    """`clusters` has each score's cluster, numbered from 0 without gaps."""
    if not np.isfinite(scores).all():
        return sum(scores[~np.isfinite(scores)].tolist()), math.nan, math.nan
    unit = 2.0 ** (math.frexp(np.abs(scores).max())[1] - 1)  # so that no sum or square overflows
    scores, count, sizes = scores / unit, len(scores), np.bincount(clusters)
    mean = float(np.clip(math.fsum(scores) / count, scores.min(), scores.max()))
    if len(sizes) == 1:
        return mean * unit, *(_wilson(mean, 1) if is_rate else (-math.inf, math.inf))

    # With clusters of one size, these two are the number of clusters and their means' squared
    # standard error. Uneven clusters are worth fewer, and a large one pulls the mean to itself.
    worth = count**2 / float(sizes @ sizes)
    deviations = scores - mean
    totals = np.bincount(clusters, deviations - deviations.mean())
    variance = math.fsum(totals**2 / (1 - sizes / count)) / count**2
    if is_rate:
        return mean, *_wilson(mean, min(_trials(mean, variance, worth), count))
    margin = _student(max(worth - 1, 1)) * math.sqrt(variance)
    return mean * unit, (mean - margin) * unit, (mean + margin) * unit


def _trials(rate: float, variance: float, clusters: float) -> float:
    """Return how many independent episodes the clusters are worth.

    That is more than one each only as far as scores vary within them. A few clusters easily miss
    a kind that always fails or always succeeds, so one of each is imagined among them.
    """
    within = clusters * max(rate * (1 - rate) - clusters * variance, 0)
    widened = (clusters * rate + 1) / (clusters + 2)
    return clusters / (1 - within / ((clusters + 2) * widened * (1 - widened)))


def _wilson(rate: float, trials: float) -> tuple[float, float]:
    def low(share: float) -> float:
        """The usual root, in a form that is exact at 0."""
        pull = _Z**2 / (2 * trials)
        return share**2 / (share + pull + math.sqrt(pull * (2 * share * (1 - share) + pull)))

    return low(rate), 1 - low(1 - rate)


@functools.lru_cache(maxsize=256)
def _student(freedom: float) -> float:
    """Return the two-sided quantile of Student's t, by Newton's method.

    With t = sqrt(freedom) * tan(angle), the density is a power of the angle's cosine.
    """
    nodes, weights = np.polynomial.legendre.leggauss(48)
    peak = 2 * math.exp(math.lgamma((freedom + 1) / 2) - math.lgamma(freedom / 2)) / math.pi**0.5
    angle = 0.0
    for _ in range(12):
        covered = peak * angle / 2 * (weights @ np.cos(angle * (nodes + 1) / 2) ** (freedom - 1))
        angle += (_LEVEL - covered) / (peak * math.cos(angle) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(angle)
