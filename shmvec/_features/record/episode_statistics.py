"""Returns, lengths and durations of episodes."""

from __future__ import annotations

import time
from collections import deque
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from shmvec._base.batch import Batch
from shmvec._base.leaves import alike, as_numpy
from shmvec._base.trees import Array
from shmvec._vector.wrapper import BatchWrapper, layers, own_rewards_of

_KEPT_EPISODES = 100


class RecordEpisodeStatistics(BatchWrapper, changes=("infos",)):
    """Adds `infos["episode"]`, with "r", "l" and "t", to each row that ends an episode.

    Returns are of the envs' own rewards, whatever vector wrappers lie between. An episode is left
    out if one of its steps was lost to an error.

    Attributes:
        return_queue, length_queue, time_queue: The last 100 episodes that were not lost to a fault.
        episode_count: How many such episodes there have been.
    """

    def __init__(self, envs: VectorEnv[Any, Any, Any]) -> None:
        if any(type(layer).__name__ == "RecordEpisodeStatistics" for layer in layers(envs)):
            raise ValueError("these envs already have a RecordEpisodeStatistics wrapper")
        super().__init__(envs)
        self._tracker.rewards_beneath = own_rewards_of(envs)
        self.episode_count = 0
        self.return_queue: deque[float] = deque(maxlen=_KEPT_EPISODES)
        self.length_queue: deque[int] = deque(maxlen=_KEPT_EPISODES)
        self.time_queue: deque[float] = deque(maxlen=_KEPT_EPISODES)

    def _resize(self, size: int) -> None:
        self._complete = np.ones(size, np.bool_)  # whether every step so far has passed here
        self._returns = np.zeros(size)
        self._lengths = np.zeros(size, np.int64)
        self._started = np.full(size, time.perf_counter())

    def _lose(self, env_ids: Array) -> None:
        self._complete[env_ids] = False

    def _after_load(
        self, before: dict[str, Any], seconds: float, *others: Any
    ) -> tuple[Any, dict[str, Any]]:
        self._started += seconds
        return super()._after_load(before, seconds, *others)

    def process_batch(self, batch: Batch) -> Batch:
        own = self._tracker.rewards_beneath
        return self._record(batch, as_numpy(batch.rewards) if own is None else own.of(batch))

    def _record(self, batch: Batch, own_rewards: Array) -> Batch:
        ids, now = batch.env_ids, time.perf_counter()
        stepped, over = self._stepped_rows(batch), as_numpy(batch.terminated | batch.truncated)
        self._returns, rewards = alike(self._returns, 1, own_rewards)
        self._returns[ids] += rewards
        self._lengths[ids] += stepped
        if over.any() and (ended := over & self._complete[ids]).any():
            if "episode" in batch.infos:
                raise ValueError(
                    "infos['episode'] is taken: the envs record their own episode statistics"
                )
            totals = {
                "r": self._returns[ids],
                "l": self._lengths[ids],
                "t": now - self._started[ids],
            }
            batch.infos["episode"] = {
                key: np.where(ended, each.T, 0).T for key, each in totals.items()
            }
            batch.infos["_episode"] = ended
            whole = ended & stepped
            self.episode_count += int(whole.sum())
            self.return_queue.extend(totals["r"][whole].tolist())
            self.length_queue.extend(totals["l"][whole].tolist())
            self.time_queue.extend(totals["t"][whole].tolist())
        anew = ids[over | batch.first]
        self._complete[anew] = True
        self._returns[anew], self._lengths[anew], self._started[anew] = 0.0, 0, now
        return batch
