"""Tell whether a dataset's samples, and their reset arguments, are those of a log."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Final

from shmvec._base.errors import BadValueError
from shmvec._base.source import Keywords
from shmvec._features.episodes.dataset import Shard
from shmvec._features.episodes.evaluation.log import earlier
from shmvec._features.episodes.evaluation.log.digests import Digests
from shmvec._features.episodes.schedule import as_they_are

SAMPLE: Final = "sample"
_RESET: Final = "reset"  # of what `to_reset` gave; a line lacks it if there was none


class CheckedPass:
    """Stands in for a shard, for one pass. It has read ahead to the last sample of the log."""

    def __init__(
        self,
        shard: Shard,
        to_reset: Callable[[object], Keywords] | None,
        finished: set[int],
        logged: Mapping[int, Mapping[str, str]],
        path: str,
        is_grouped: bool,
    ) -> None:
        self.digests: dict[int, dict[str, str]] = {}  # by index, for the lines to come
        self.rank, self.world_size = shard.rank, shard.world_size
        self.dataset_size, self.makes_samples = shard.dataset_size, shard.makes_samples
        self._to_reset, self._path, self._digests = to_reset, path, Digests()
        self._rest = self._digested(shard.begin(finished - logged.keys()))
        self._ahead: list[tuple[int, object]] = []
        self._arguments: dict[int, Keywords] = {}  # of those
        last, index = max(logged, default=-1), -1
        while index < last:
            if (found := next(self._rest, None)) is None:
                raise self._another_dataset(min(each for each in logged if each > index))
            index, sample = found
            # For each sample in order, as in the first run: `to_reset` may count or draw. Groups
            # have no such order, and leave so many gaps that their arguments could fill the memory.
            is_asked = to_reset is not None and (index in logged or not is_grouped)
            arguments = self.arguments_of(index, sample) if is_asked else None
            self._compare(index, sample, logged.get(index, {}))
            if index in finished:
                del self.digests[index]
            else:
                self._ahead.append((index, sample))
                if arguments is not None and not is_grouped:
                    self._arguments[index] = as_they_are(arguments)

    def begin(self, skip: Container[int]) -> Iterator[tuple[int, object]]:
        return itertools.chain(self._ahead, self._rest)

    def arguments_of(self, index: int, sample: object) -> Keywords:
        if index in self._arguments or self._to_reset is None:
            return self._arguments.pop(index)
        arguments = self._to_reset(sample)
        self.digests[index][_RESET] = self._digests.of(arguments)
        return arguments

    def _digested(self, samples: Iterator[tuple[int, object]]) -> Iterator[tuple[int, object]]:
        for index, sample in samples:
            self.digests[index] = {SAMPLE: self._digests.of(sample)}
            yield index, sample

    def _compare(self, index: int, sample: object, logged: Mapping[str, str]) -> None:
        own = self.digests[index]
        of_data = earlier.digest_of(sample) if earlier.DATA in logged else None
        if of_data is not None and of_data.hex() != logged[earlier.DATA]:
            raise self._another_dataset(index)
        if logged.get(SAMPLE, own[SAMPLE]) != own[SAMPLE]:
            raise self._another_dataset(index)
        if SAMPLE in logged and logged.get(_RESET) != own.get(_RESET):
            raise BadValueError(
                f"{self._path} is the log of another evaluation: the reset arguments of sample "
                f"{index} have changed. Give the same `to_reset`, or another log."
            )

    def _another_dataset(self, index: int) -> BadValueError:
        return BadValueError(
            f"{self._path} is the log of another dataset: sample {index} has changed. Give the "
            "same samples in the same order, or another log."
        )
