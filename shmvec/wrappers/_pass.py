"""One pass over a dataset: which env holds which sample, and what has finished."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Final

import numpy as np

from shmvec._errors import ShmvecError
from shmvec._vector.batch import Batch
from shmvec._vector.infos import row_of
from shmvec.wrappers._base import lost_rows

MAX_RERUNS: Final = 5
NO_SAMPLE: Final = -1


@dataclasses.dataclass(frozen=True)
class EpisodeResult:
    """How the episode of one sample went. `info` is that of its last step."""

    index: int
    episode_return: float
    length: int
    terminated: bool
    truncated: bool
    info: dict[str, Any]


class Pass:
    """Exactly-once rule: a sample leaves its env only with a result. A lost episode stays there.

    An env is given its next sample as soon as it finishes, so that the end is known at once. It is
    not reset until the sample is started.
    """

    def __init__(
        self,
        samples: Iterator[tuple[int, Any]],
        to_kwargs: Callable[[int, Any], Mapping[str, Any]],
        results: dict[int, EpisodeResult],
        num_envs: int,
    ) -> None:
        self.results = results
        self.index = np.full(num_envs, NO_SAMPLE)  # each env's sample
        self.running = np.zeros(num_envs, np.bool_)  # whether its episode has been started
        self.kwargs: dict[int, Mapping[str, Any]] = {}  # for each env with a sample, its reset's
        self.failure: BaseException | None = None  # why the pass cannot go on
        self._samples = samples
        self._dry = False
        self._to_kwargs = to_kwargs
        self._returns = np.zeros(num_envs)
        self._lengths = np.zeros(num_envs, np.int64)
        self._losses: Counter[int] = Counter()

    @property
    def exhausted(self) -> bool:
        return self._dry and not self.kwargs

    def hand_out(self, env_ids: list[int]) -> None:
        """Give a sample to each of these envs that has none, while there are any."""
        try:
            for env_id in env_ids:
                if env_id not in self.kwargs and not self._dry:
                    index, sample = next(self._samples, (NO_SAMPLE, None))
                    self._dry = index == NO_SAMPLE
                    if not self._dry:
                        self.kwargs[env_id] = self._to_kwargs(index, sample)
                        self.index[env_id] = index
        except BaseException as error:
            self.failure = error
            raise

    def start(self, env_ids: list[int]) -> None:
        for env_id in env_ids:
            self.running[env_id], self._returns[env_id], self._lengths[env_id] = True, 0.0, -1

    def account(self, batch: Batch) -> list[int]:
        """Add a batch to its episodes, and return the envs whose episodes it ends."""
        ids = batch.env_ids
        self._returns[ids] += batch.rewards
        self._lengths[ids] += 1  # from -1, as the first row is no step
        rows = (batch.terminated | batch.truncated).nonzero()[0].tolist()
        if not rows:
            return []
        lost, ended = lost_rows(batch), [ids.item(row) for row in rows]
        for row, env_id in zip(rows, ended, strict=True):
            index = self.index.item(env_id)
            self.running[env_id] = False
            if lost is not None and lost[row]:
                self._losses[index] += 1
                continue
            self.results[index] = EpisodeResult(
                index,
                self._returns.item(env_id),
                self._lengths.item(env_id),
                batch.terminated.item(row),
                batch.truncated.item(row),
                _plain(row_of(batch.infos, row)) if batch.infos else {},
            )
            self.index[env_id] = NO_SAMPLE
            del self.kwargs[env_id]
        if lost is not None:
            self._check_losses()
        self.hand_out(ended)
        return ended

    def _check_losses(self) -> None:
        hopeless = sorted(index for index, count in self._losses.items() if count > MAX_RERUNS)
        if hopeless:
            self.failure = ShmvecError(
                f"the episode of sample {', '.join(map(str, hopeless))} was lost to a fault "
                f"{MAX_RERUNS + 1} times. The `shmvec` logger has each cause."
            )
            raise self.failure


def _plain(info: dict[str, Any]) -> dict[str, Any]:
    """Turn numpy scalars into Python's, whose types do not depend on the rest of a batch."""
    for key, value in info.items():
        if isinstance(value, np.generic):
            info[key] = value.item()
        elif type(value) is dict:
            info[key] = _plain(dict(value))
    return info
