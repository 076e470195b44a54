"""One pass over a dataset: which env holds which episode, and what has finished."""

from __future__ import annotations

import math
import numbers
import traceback
from collections import Counter, deque
from collections.abc import Callable, Mapping
from typing import Any, Final, NamedTuple

import numpy as np

from shmvec._base.errors import ShmvecError, StepTimeoutError, WorkerDiedError, was_restarted
from shmvec._base.infos import Infos, row_of
from shmvec._base.leaves import alike, as_numpy
from shmvec._base.rows import Rows
from shmvec._features.episodes.result import EpisodeResult, Key

MAX_RERUNS: Final = 5


class Episode(NamedTuple):
    key: Key
    kwargs: Mapping[str, Any]  # of its reset

    @property
    def seed(self) -> int | None:
        seed = self.kwargs.get("seed")
        return int(seed) if isinstance(seed, numbers.Integral) else seed


class Pass:
    """Exactly-once rule: an episode leaves the pass only with a result. A lost one is run again.

    An env that has been handed an episode is not reset until that is started.
    """

    def __init__(
        self,
        next_for: Callable[[int], Episode | None],
        finish: Callable[[EpisodeResult], None],
        tries: dict[Key, int],
        num_envs: int,
        max_steps: int | None,
        records_failures: bool,
    ) -> None:
        self.episodes: dict[int, Episode] = {}  # by env
        self.running = np.zeros(num_envs, np.bool_)  # whether its episode has been started
        self.failure: BaseException | None = None  # why the pass cannot go on
        self._next_for = next_for  # an env; it gives None only once no episode is left for any
        self._dry = False
        self._finish = finish
        self._tries = tries  # those that came to nothing
        self._newly_lost: set[Key] = set()
        self._max_steps = max_steps
        self._records_failures = records_failures
        self._returns = np.zeros(num_envs)
        self._lengths = np.zeros(num_envs, np.int64)
        self._losses: Counter[Key] = Counter()
        self._blames = 0
        self._blames_at_start = [0] * num_envs
        self._errors: dict[int, str] = {}  # by env: why its episode is about to end for good
        # Episodes that were all at work when their worker died. They run last, and ever fewer at
        # once, until a death has only one to blame.
        self._suspects: deque[Episode] = deque()
        self._suspected: set[int] = set()
        self._suspects_at_once = math.inf

    @property
    def exhausted(self) -> bool:
        return self._dry and not self.episodes and not self._suspects

    def hand_out(self, env_ids: list[int]) -> None:
        """Give an episode to each of these envs that has none, while there are any."""
        try:
            for env_id in env_ids:
                if env_id not in self.episodes and (episode := self._next(env_id)) is not None:
                    self.episodes[env_id] = episode
        except BaseException as error:
            self.failure = error
            raise

    def start(self, env_ids: list[int]) -> None:
        for env_id in env_ids:
            if self.running[env_id]:
                self._count_try(env_id)
            self.running[env_id], self._returns[env_id], self._lengths[env_id] = True, 0.0, -1
            self._blames_at_start[env_id] = self._blames

    def account(self, batch: Rows) -> list[int]:
        """Add a batch to its episodes, truncate them at `max_steps`, and return those ended."""
        ids, rewards = batch.env_ids, batch.paid()
        if rewards.ndim != self._returns.ndim:
            self._returns, rewards = alike(self._returns, 1, rewards)
        self._returns[ids] += rewards
        self._lengths[ids] += 1  # from -1, as the first row is no step
        if self._max_steps is not None:
            (cut,) = ((self._lengths[ids] >= self._max_steps) > batch.ended()).nonzero()
            batch.truncated[cut] = True
        if not (rows := batch.ended().nonzero()[0].tolist()):
            return []
        terminated, truncated = as_numpy(batch.terminated), as_numpy(batch.truncated)
        lost, ended = batch.lost(), list(map(ids.item, rows))
        for row, env_id in zip(rows, ended, strict=True):
            self.running[env_id] = False
            if lost is not None and lost[row]:
                self._on_loss(env_id)
            else:
                info = _plain(row_of(batch.infos, row)) if batch.infos else {}
                self._end(env_id, terminated.item(row), truncated.item(row), info)
        return ended

    def blame(self, error: Exception) -> None:
        """Take note of an env's error. The rows that report its lost episodes must follow."""
        self._blames += 1
        env_ids = [env_id for env_id in vars(error)["env_ids"] if self.running[env_id]]
        if len(env_ids) > 1 and isinstance(error, WorkerDiedError | StepTimeoutError):
            self._suspected.update(env_ids)
            self._suspects_at_once = min(self._suspects_at_once, len(env_ids) // 2)
            return
        for env_id in env_ids:
            key = self.episodes[env_id].key
            self._losses[key] += 1
            if not was_restarted(error) or self._losses[key] > MAX_RERUNS:
                self.condemn(env_id, error)

    def condemn(self, env_id: int, error: Exception) -> None:
        """Have the row that reports this env's lost episode end it for good."""
        trace = "".join(traceback.format_exception(error))
        self._errors[env_id] = f"{type(error).__name__}: {error}\n\n{trace}"

    def take_lost_tries(self, with_running: bool) -> dict[Key, int]:
        """Return the count for each unfinished episode that has lost a try since the last call."""
        for env_id in self.running.nonzero()[0].tolist() if with_running else ():
            self._count_try(env_id)
        lost, self._newly_lost = self._newly_lost, set()
        return {key: self._tries[key] for key in sorted(lost) if key in self._tries}

    def _count_try(self, env_id: int) -> None:
        key = self.episodes[env_id].key
        self._tries[key] = self._tries.get(key, 0) + 1
        self._newly_lost.add(key)

    def _next(self, env_id: int) -> Episode | None:
        episode = None if self._dry else self._next_for(env_id)
        self._dry = episode is None
        if self._dry and self._suspects and len(self.episodes) < self._suspects_at_once:
            return self._suspects.popleft()
        return episode

    def _on_loss(self, env_id: int) -> None:
        self._lengths[env_id] = max(self._lengths[env_id] - 1, 0)  # that row was no step
        self._count_try(env_id)
        if env_id in self._errors:
            self._end(env_id, False, False, {}, self._errors.pop(env_id))
        elif env_id in self._suspected:
            self._suspected.remove(env_id)
            self._suspects.append(self.episodes.pop(env_id))
        elif self._blames == self._blames_at_start[env_id]:  # so it is no innocent neighbour
            key = self.episodes[env_id].key
            self._losses[key] += 1
            if self._losses[key] > MAX_RERUNS:
                self._give_up(env_id)

    def _give_up(self, env_id: int) -> None:
        index, _ = self.episodes[env_id].key
        text = (
            f"the episode of sample {index} was lost to a fault {MAX_RERUNS + 1} "
            "times. The `shmvec` logger has each cause."
        )
        if self._records_failures:
            self._end(env_id, False, False, {}, f"ShmvecError: {text}")
        elif self.failure is None:
            self.failure = ShmvecError(
                f"{text} To go on past such a sample, pass on_failure='record'."
            )

    def _end(
        self, env_id: int, terminated: bool, truncated: bool, info: Infos, error: str | None = None
    ) -> None:
        episode = self.episodes.pop(env_id)
        index, repeat = key = episode.key
        self._losses.pop(key, None)
        total, length = self._returns[env_id], self._lengths.item(env_id)
        total = total.copy() if total.ndim else total.item()
        attempts = self._tries.pop(key, 0) + (error is None)  # a failed one has been counted
        fields = index, total, length, terminated, truncated, info, repeat, error
        self._finish(EpisodeResult(*fields, attempts=attempts, seed=episode.seed, env_id=env_id))


def _plain(info: dict[str, Any]) -> dict[str, Any]:
    """Turn numpy scalars into Python's, whose types do not depend on the rest of a batch."""
    for key, value in info.items():
        if isinstance(value, np.generic) and value.dtype.char not in "MmVgG":  # Python lacks those
            info[key] = value.item()
        elif type(value) is dict:
            info[key] = _plain(dict(value))
    return info
