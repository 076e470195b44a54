"""The wrappers beneath a collector: hold their statistics still, and lend them to the workers."""

from __future__ import annotations

import contextlib
import copy
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from shmvec._base import infos
from shmvec._base import leaves as batch_rows
from shmvec._base.batch import Batch
from shmvec._base.trees import Array
from shmvec._features.normalize.pending import Pending
from shmvec._features.normalize.wrappers import NormalizeObservation, Normalizer, NormalizeReward
from shmvec._features.record.episode_statistics import RecordEpisodeStatistics
from shmvec._vector.wrapper import BatchWrapper, first_k_obstacle, layers

# The wrappers that can run in a worker: their arrays with a row for each env, and their settings.
_TRAVELLERS: dict[type, tuple[tuple[str, ...], tuple[str, ...]]] = {
    NormalizeObservation: ((), ("statistics", "frozen")),
    NormalizeReward: (("_returns",), ("statistics", "frozen", "_gamma")),
    RecordEpisodeStatistics: (("_returns", "_lengths", "_complete", "_started"), ()),
}
_QUEUES = ("return_queue", "length_queue", "time_queue")


class Stack:
    def __init__(self, envs: Any, in_workers: bool, counts_endings: bool) -> None:
        if (obstacle := first_k_obstacle(envs)) is not None:
            raise TypeError(
                f"a Collector cannot pass through {obstacle}: it needs a shmvec vector env with "
                "only shmvec wrappers on top"
            )
        self.wrappers: list[Any] = list(layers(envs))[-2::-1]  # innermost first
        for wrapper in self.wrappers:
            name = type(wrapper).__name__
            if not isinstance(wrapper, BatchWrapper):
                raise TypeError(
                    f"a Collector starts episodes and steps itself, so {name} cannot be beneath it"
                )
            if in_workers and type(wrapper) not in _TRAVELLERS:
                raise TypeError(
                    f"{name} cannot run in the workers, where only NormalizeObservation, "
                    "NormalizeReward and RecordEpisodeStatistics can. Wrap each env instead, or "
                    "leave in_workers off."
                )
        self._size, self._counts_endings = envs.num_envs, counts_endings
        self._normalizers = [each for each in self.wrappers if isinstance(each, Normalizer)]
        self.pending: list[Pending] = []  # for each normaliser
        self.start_anew()

    def start_anew(self) -> None:
        self.pending = [Pending(self._size, self._counts_endings) for _ in self._normalizers]

    def after_restore(self) -> None:
        """For a state of the envs alone: begin from the rows that the normalisers were shown."""
        self.start_anew()
        for wrapper, pending in zip(self._normalizers, self.pending, strict=True):
            if isinstance(wrapper, NormalizeObservation):
                pending.note_raw(wrapper._inner_tree, np.arange(self._size), wrapper._restored_obs)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Meanwhile the normalisers only note what they are to take in."""
        try:
            for wrapper, pending in zip(self._normalizers, self.pending, strict=True):
                wrapper._pending = pending
            yield
        finally:
            for wrapper in self._normalizers:
                wrapper._pending = None

    def take_in(self, are_starts: bool = False) -> None:
        """A reset's rows wait for the rollout's, unless there is no mean yet to centre that by."""
        for wrapper, pending in zip(self._normalizers, self.pending, strict=True):
            if not (are_starts and wrapper.statistics.count):
                pending.move_into(wrapper.statistics, are_starts)

    def normalized_anew(self) -> Any:
        """Return the latest observations by today's statistics, or None if that cannot be known."""
        obs, pending = None, dict(zip(map(id, self._normalizers), self.pending, strict=True))
        for wrapper in self.wrappers:
            if type(wrapper).process_batch is NormalizeObservation.process_batch:
                obs = wrapper.normalize(
                    pending[id(wrapper)].raw(wrapper._inner_tree) if obs is None else obs
                )
            elif "obs" in wrapper._changes:
                obs = None
        return obs

    def share(self, group: range) -> Travelling:
        copies: list[Any] = []
        pending = dict(zip(map(id, self._normalizers), self.pending, strict=True))
        for wrapper in self.wrappers:
            own = object.__new__(type(wrapper))
            arrays, settings = _TRAVELLERS[type(wrapper)]
            vars(own).update({name: getattr(wrapper, name) for name in (*settings, "_inner_tree")})
            vars(own).update({name: getattr(wrapper, name).copy() for name in arrays})
            own._padded, own._repeats = False, None
            if isinstance(wrapper, Normalizer):
                own._pending = pending[id(wrapper)].share(group)
            else:
                vars(own).update({name: deque(maxlen=100) for name in _QUEUES}, episode_count=0)
            copies.append(own)
        travelling = Travelling(copies)
        travelling.leave()
        return travelling

    def take_back(self, travelling: Travelling, group: range) -> None:
        travelling = travelling.arrived()
        rows = slice(group.start, group.stop)
        pending = dict(zip(map(id, self._normalizers), self.pending, strict=True))
        for wrapper, own in zip(self.wrappers, travelling.stack, strict=True):
            for name in _TRAVELLERS[type(wrapper)][0]:
                merged = batch_rows.with_rewards(
                    getattr(wrapper, name), 1, rows, getattr(own, name)[rows]
                )
                setattr(wrapper, name, merged)
            if isinstance(wrapper, Normalizer):
                pending[id(wrapper)].take_back(own._pending, group)
            else:
                wrapper.episode_count += own.episode_count
                for name in _QUEUES:
                    getattr(wrapper, name).extend(getattr(own, name))

    def note_rows_of_workers(self, obs: Any, each_env: list[dict[str, Any]]) -> None:
        """Tell the wrappers of the latest rows, which did not pass through them."""
        no, ids = np.zeros(self._size, np.bool_), np.arange(self._size)
        for wrapper in self.wrappers:
            wrapper._tracker.resize(self._size)
            batch = Batch(
                ids,
                obs,
                np.zeros(self._size),
                no,
                no,
                no,
                infos.merge(self._size, enumerate(each_env)),
            )
            wrapper._latest.note(batch, True, "obs" in wrapper._changes)


class Travelling:
    """One worker's copies of the wrappers, innermost first, with no envs beneath them."""

    def __init__(self, stack: list[Any]) -> None:
        self.stack = stack

    def process(self, batch: Batch) -> Batch:
        own_rewards = batch.rewards
        for wrapper in self.stack:
            if isinstance(wrapper, RecordEpisodeStatistics):
                batch = wrapper._record(batch, own_rewards)
            else:
                batch = wrapper.process_batch(batch)
        return batch

    def raw_leaves(self, rows: Array) -> list[Any]:
        for wrapper in self.stack:
            if isinstance(wrapper, NormalizeObservation) and wrapper._pending is not None:
                return [batch_rows.take_leaf(leaf, rows) for leaf in wrapper._pending.leaves]
        return []

    def leave(self) -> None:
        """Another machine has another clock, so times travel as ages."""
        self._move_clocks(-time.perf_counter())

    def arrived(self) -> Travelling:
        """Return a copy, as a worker may be this very process, and get the same task again."""
        own = Travelling(copy.deepcopy(self.stack))
        own._move_clocks(time.perf_counter())
        return own

    def _move_clocks(self, seconds: float) -> None:
        for wrapper in self.stack:
            if isinstance(wrapper, RecordEpisodeStatistics):
                wrapper._started += seconds
