"""Returns, lengths and durations of episodes."""

from __future__ import annotations

import copy
import itertools
import time
import types
from collections import deque
from typing import Any

import numpy as np

from shmvec._base.leaves import alike, with_rewards
from shmvec._base.rows import Rows
from shmvec._base.stage import Handle, Plain, Stage
from shmvec._base.store import index_of
from shmvec._base.trees import Array
from shmvec._vector.face import Envs, layers
from shmvec._vector.members import members_of
from shmvec._vector.wrapper import BatchWrapper, use_stage

_KEPT_EPISODES = 100
_QUEUES = {"r": "return_queue", "l": "length_queue", "t": "time_queue"}


class RecordEpisodeStatistics(BatchWrapper):
    """Adds `infos["episode"]`, with "r", "l" and "t", to each row that ends an episode.

    Returns are of the envs' own rewards, whatever vector wrappers lie between. An episode is left
    out if one of its steps was lost to an error. Over `make_atari`, it has whole games, unclipped.

    Attributes:
        return_queue, length_queue, time_queue: The last 100 episodes that were not lost to a fault.
        episode_count: How many such episodes there have been.
    """

    def __init__(self, envs: Envs) -> None:
        if any(type(layer).__name__ == "RecordEpisodeStatistics" for layer in layers(envs)):
            raise ValueError("these envs already have a RecordEpisodeStatistics wrapper")
        super().__init__(envs)
        if (name := self.__shmvec__.own.spec.reward_obstacle) is not None:
            raise TypeError(
                f"returns are of the envs' own rewards, which {name} may change. Put "
                "RecordEpisodeStatistics beneath it."
            )
        self.episode_count = 0
        self.return_queue: deque[float] = deque(maxlen=_KEPT_EPISODES)
        self.length_queue: deque[int] = deque(maxlen=_KEPT_EPISODES)
        self.time_queue: deque[float] = deque(maxlen=_KEPT_EPISODES)
        members = members_of(envs)
        is_atari = members and all("AtariGame" in x.layers for x in members.pool.descriptions)
        is_real = not any(type(layer).__name__ == "ModelRollout" for layer in layers(envs))
        use_stage(self, (_Games if is_atari and is_real else _Totals)(self))


class _Totals(Stage):
    changes, ending_keys = ("infos",), ("episode",)

    def __init__(self, wrapper: RecordEpisodeStatistics) -> None:
        self.wrapper = Handle[Any](wrapper)  # for the count and the queues

    def resize(self, size: int) -> None:
        self._complete = np.ones(size, np.bool_)  # whether every step so far has passed here
        self._returns, self._lengths = np.zeros(size), np.zeros(size, np.int64)
        self._started = np.full(size, time.perf_counter())

    def on_gap(self, env_ids: Array) -> None:
        self._complete[env_ids] = False

    def on_rows(self, rows: Rows) -> Rows:
        now, stepped, over = time.perf_counter(), rows.stepped(), rows.ended()
        envs = index_of(rows.env_ids, len(self._lengths))
        self._returns, rewards = alike(self._returns, 1, rows.paid())
        self._returns[envs] += rewards
        self._lengths[envs] += stepped
        if len(anew := rows.env_ids[over | rows.first]):
            if np.count_nonzero(ended := over & self._complete[envs]):
                self._report(rows, ended, ended & stepped, now)
            self._complete[anew] = True
            self._returns[anew], self._lengths[anew], self._started[anew] = 0.0, 0, now
        return rows

    def _report(self, rows: Rows, ended: Array, whole: Array, now: float) -> None:
        """Tell of the episodes that have `ended`, and keep those that are `whole`."""
        if "episode" in rows.infos:
            raise ValueError(
                "infos['episode'] is taken: the envs record their own episode statistics"
            )
        (at,), wrapper, episode = ended.nonzero(), self.wrapper.get(), {}
        ids, is_whole = rows.env_ids[at], whole[at].tolist()
        totals = {"r": self._returns[ids], "l": self._lengths[ids], "t": now - self._started[ids]}
        for key, values in totals.items():
            episode[key] = np.zeros((len(ended), *values.shape[1:]), values.dtype)
            episode[key][at] = values
            getattr(wrapper, _QUEUES[key]).extend(itertools.compress(values.tolist(), is_whole))
        wrapper.episode_count += sum(is_whole)
        rows.infos["episode"], rows.infos["_episode"] = episode, ended

    def save_state(self) -> Plain:
        """Another process may have another clock, so times are kept as ages."""
        totals = {"complete": self._complete, "returns": self._returns, "lengths": self._lengths}
        return totals | {"ages": time.perf_counter() - self._started}

    def load_state(self, state: Plain) -> None:
        self._complete, self._returns = state["complete"], state["returns"]
        self._lengths, self._started = state["lengths"], time.perf_counter() - state["ages"]

    def __getstate__(self) -> Plain:
        return self.save_state() | {"wrapper": self.wrapper}

    def __setstate__(self, state: Plain) -> None:
        self.wrapper = state["wrapper"]
        self.load_state(state)

    def share(self, group: range) -> Stage:
        own = copy.copy(self)
        queues = {name: deque[object]() for name in _QUEUES.values()}
        own.wrapper = Handle(types.SimpleNamespace(episode_count=0, **queues), keeps=True)
        return own

    def report(self, group: range) -> Plain:
        state = {name: x[group.start : group.stop] for name, x in self.save_state().items()}
        return {"state": state, "public": vars(self.wrapper.get())}

    def take_back(self, report: Plain, group: range) -> None:
        rows, own = slice(group.start, group.stop), report["state"]
        self.load_state({x: with_rewards(y, 1, rows, own[x]) for x, y in self.save_state().items()})
        self.wrapper.get().episode_count += report["public"]["episode_count"]
        for name in _QUEUES.values():
            getattr(self.wrapper.get(), name).extend(report["public"][name])


class _Games(_Totals):
    """An Atari game tells its own score and length, which span its lives."""

    def on_rows(self, rows: Rows) -> Rows:
        now, infos = time.perf_counter(), rows.infos
        last = rows.finals["final_info"] if rows.finals else infos
        if "episode" in last:
            ended = last["_episode"].copy()
            ids, told = rows.env_ids[ended], last["episode"]
            self._returns[ids], self._lengths[ids] = told["r"][ended], told["l"][ended]
            infos.pop("episode", None)
            self._report(rows, ended, ended & rows.stepped(), now)
        if "elapsed_step" in infos:
            self._started[rows.env_ids[infos["_elapsed_step"] & (infos["elapsed_step"] == 0)]] = now
        return rows
