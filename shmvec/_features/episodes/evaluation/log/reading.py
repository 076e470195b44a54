"""`read_log`: the results in the logs of one evaluation's ranks."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

from shmvec._base.errors import BadValueError
from shmvec._features.episodes.evaluation.log import identity, lost_tries, steps
from shmvec._features.episodes.evaluation.log.identity import Header
from shmvec._features.episodes.evaluation.log.lines import Contents, Reading
from shmvec._features.episodes.evaluation.log.samples import SAMPLE
from shmvec._features.episodes.evaluation.log.values import Reader
from shmvec._features.episodes.result import EpisodeResult

FilePath: TypeAlias = "str | os.PathLike[str]"
_logger = logging.getLogger("shmvec")


class Logs(NamedTuple):
    results: list[EpisodeResult]
    expected: int | None  # the episodes of the whole evaluation, if its dataset told its size
    missing_ranks: list[int]
    tag: object


def read_log(path: str | os.PathLike[str], *more: str | os.PathLike[str]) -> list[EpisodeResult]:
    """Return the last result of each episode in an evaluation's log, by index and then repeat.

    It changes nothing, so the evaluation may still be running.

    Args:
        path: A log.
        *more: The other ranks' logs, in any order. Logs of different evaluations are refused.
    """
    return read_logs((path, *more)).results


def read_logs(paths: Sequence[FilePath]) -> Logs:
    if not paths or not all(isinstance(each, str | os.PathLike) for each in paths):
        raise TypeError(f"read_log takes one or more paths, as in read_log(*paths), not {paths!r}")
    given = dict.fromkeys(os.fspath(each) for each in paths)
    beside = {log + end for log in given for end in (steps.SUFFIX, lost_tries.SUFFIX)}
    by_rank: dict[object, tuple[str, Header]] = {}
    results: list[EpisodeResult] = []
    samples: list[list[str]] = []  # the digests of each rank's
    for path in (each for each in given if each not in beside):  # as a shell's * gives those too
        with open(path, "rb") as file:
            found = Contents(file, Reading(path, Path(path).resolve(), Reader()))
        if found.header is not None:
            _require_another_rank(path, found.header, by_rank)
            by_rank[found.header["rank"]] = path, found.header
            samples.append([own[SAMPLE] for own in found.digests.values() if SAMPLE in own])
            results += [line.result for line in found.lines.values()]
    _warn_of_shared_samples(samples)
    results.sort(key=lambda result: (result.index, result.repeat))
    header = next((header for _, header in by_rank.values()), {})
    size, repeats, ranks = (header.get(name) for name in ("size", "repeats", "world_size"))
    expected = size * repeats if isinstance(size, int) and isinstance(repeats, int) else None
    missing = [x for x in range(ranks) if x not in by_rank] if isinstance(ranks, int) else []
    return Logs(results, expected, missing, header.get("tag"))


def _warn_of_shared_samples(by_rank: list[list[str]]) -> None:
    """A rank knows only its own samples, so this is the one sign of datasets in other orders."""
    distinct = len(set().union(*by_rank))
    if all(len(set(x)) == len(x) for x in by_rank) and (
        shared := sum(map(len, by_rank)) - distinct
    ):
        _logger.warning(
            "%d samples were run by more than one rank. Unless the dataset has them twice, the "
            "ranks had it in different orders, and as many other samples never ran.",
            shared,
        )


def _require_another_rank(
    path: str, header: Header, by_rank: dict[object, tuple[str, Header]]
) -> None:
    for other, theirs in by_rank.values():
        for name, old, new in identity.differences(theirs, header):
            if name != "rank":
                raise BadValueError(
                    f"{other} and {path} are not of one evaluation: the first has {old}, but the "
                    f"second has {new}. Read each alone."
                )
    if (rank := header["rank"]) in by_rank:
        raise BadValueError(
            f"{by_rank[rank][0]} and {path} are both of rank {rank}, and so of two evaluations. "
            "Read each alone."
        )
