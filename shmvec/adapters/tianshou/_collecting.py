"""Let Tianshou's own collectors go through a finite dataset.

Their loop wants a row from every env at each step, and an episode from each of the last ones, so
no answer of an env's can keep padding out of the buffer and the statistics. Over a finite env,
that loop is therefore run one step at a time, on a view of just the envs that have a sample. Over
any other env it is left alone.
"""

# ruff: noqa: SLF001 - a collector has no public way to go on with fewer envs

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from tianshou.data import AsyncCollector, Batch, Collector, CollectStats, ReplayBuffer
from tianshou.env import BaseVectorEnv

from shmvec._base.source import Keywords
from shmvec._base.trees import Array
from shmvec.adapters.tianshou._envs import Step, objects

if TYPE_CHECKING:
    from shmvec.adapters.tianshou._finite import FiniteVectorEnv

_Collect: TypeAlias = Callable[..., CollectStats]
_ENDLESS = 2**62
_BY_ENV = ("_pre_collect_obs_RO", "_pre_collect_info_R", "_pre_collect_hidden_state_RH")


@functools.cache
def teach_collectors(finite_class: type[FiniteVectorEnv]) -> None:
    """Wrap the methods of Tianshou's collectors, once."""

    def finite_env(collector: Collector) -> FiniteVectorEnv | None:
        env = collector.env
        while hasattr(env, "venv"):
            env = env.venv
        return env if isinstance(env, finite_class) else None

    def collecting(theirs: _Collect) -> _Collect:
        @functools.wraps(theirs)
        def collect(collector: Collector, *args: object, **kwargs: object) -> CollectStats:
            if (finite := finite_env(collector)) is None:
                return theirs(collector, *args, **kwargs)
            ours: _Collect = _Collection(collector, finite, theirs).run
            return ours(*args, **kwargs)

        return collect

    @functools.wraps(their_reset := Collector.reset_env)
    def reset_env(collector: Collector, *args: object, **kwargs: object) -> object:
        if finite_env(collector) is None:
            return their_reset(collector, *args, **kwargs)
        _cut_off_episodes(collector.buffer)
        try:
            return their_reset(collector, *args, **kwargs)
        except StopIteration:
            return objects([]), objects([])  # `collect` then tells that there is no data

    Collector.reset_env = reset_env
    for cls in (Collector, AsyncCollector):
        cls._collect = collecting(cls._collect)


def _cut_off_episodes(buffer: ReplayBuffer) -> None:
    """Or the steps of one that a reset abandons would count as part of its env's next."""
    for own in getattr(buffer, "buffers", [buffer]):
        if own._ep_len and len(own):
            own.truncated[own.last_index] = own.done[own.last_index] = True
        own._ep_return, own._ep_len, own._ep_start_idx = 0.0, 0, own._insertion_idx


class _Collection:
    """One call of `collect`."""

    def __init__(self, collector: Collector, finite: FiniteVectorEnv, theirs: _Collect) -> None:
        self._collector, self._finite, self._theirs = collector, finite, theirs
        self._is_async = isinstance(collector, AsyncCollector)
        self._view = _View(collector.env, finite)
        self._stats = collector.collect_stats_class()

    def run(
        self,
        n_step: int | None = None,
        n_episode: int | None = None,
        random: bool = False,
        render: float | None = None,
        gym_reset_kwargs: Keywords | None = None,
    ) -> CollectStats:
        collector, finite, stats = self._collector, self._finite, self._stats
        if finite.exhausted:
            collector.reset(False, False, gym_reset_kwargs)
        episodes = n_episode or _ENDLESS
        while not finite.exhausted and stats.n_collected_steps < (n_step or _ENDLESS):
            wanted = episodes - stats.n_collected_episodes
            # A reset would lose the sample of an episode that is under way.
            if wanted <= 0 and not finite._with_samples(self._view.ids, 0).any():
                break
            if self._is_async:
                self._hold_back(wanted)
            else:
                self._narrow(wanted)
            # With `n_step` it keeps its place. Only with `n_episode` may a hook add to episodes.
            self._step(1, n_episode and _ENDLESS, random, render, gym_reset_kwargs)
        if finite.exhausted and not n_episode:
            raise StopIteration("every env's data is spent; the next collect() starts a new pass")
        if finite.exhausted and stats.n_collected_episodes < episodes:
            warnings.warn(
                f"n_episode is {n_episode}, but this pass over the data had only "
                f"{stats.n_collected_episodes} left. The statistics are of those.",
                RuntimeWarning,
                stacklevel=4,
            )
        if not len(collector.buffer):  # Tianshou's search fails on a buffer that has had no data
            collector.raise_on_nan_in_buffer = False
        if not (finite.exhausted or self._is_async):
            if n_episode:  # as Tianshou does
                collector.reset_env(gym_reset_kwargs)
            else:
                self._narrow(_ENDLESS)
        return stats

    def _narrow(self, wanted: int) -> None:
        """Leave out the envs that are spent, or whose next episode would be one too many."""
        collector, finite, ids = self._collector, self._finite, self._view.ids
        if (obs := collector._pre_collect_obs_RO) is not None and len(obs) != len(ids):
            # An earlier `collect` has left out the spent ones.
            ids = self._view.ids = ids[finite._with_samples(ids, _ENDLESS)]
        if len(at := np.flatnonzero(finite._with_samples(ids, wanted))) < len(ids):
            self._view.ids = ids[at]
            for name in _BY_ENV:
                if (value := getattr(collector, name)) is not None:
                    setattr(collector, name, value[at])

    def _hold_back(self, wanted: int) -> None:
        """An `AsyncCollector` forgets an env that gives no row, so hand it back in its turn."""
        collector, finite, view = self._collector, self._finite, self._view
        view.may_step = finite._with_samples(view.ids, wanted)
        ready = collector._ready_env_ids_R
        if due := sorted(x for x in finite._unplayed.keys() - ready.tolist() if view.may_step[x]):
            collector._ready_env_ids_R = np.concatenate([ready, due])
            # The policy has seen their first observations already.
            hidden = collector._current_hidden_state_in_all_envs_EH
            collector._reset_hidden_state_based_on_type(np.array(due), hidden)

    def _step(self, *arguments: object) -> None:
        collector, stats, view = self._collector, self._stats, self._view
        spaces = collector._action_space
        with _replaced(
            collector,
            env=view,
            buffer=_Buffer(collector.buffer, view.ids),
            collect_stats_class=lambda: stats,
            raise_on_nan_in_buffer=False,  # `collect` looks once, at its end
            _action_space=[spaces[x] for x in view.ids] if isinstance(spaces, list) else spaces,
        ):
            try:
                new = self._theirs(collector, *arguments)
            except BaseException:
                collector._pre_collect_obs_RO = None  # it has lost its place, and needs a reset
                raise
        if new is not stats:  # an `AsyncCollector` makes its own
            stats.n_collected_steps += new.n_collected_steps
            if new.n_collected_episodes:
                stats.n_collected_episodes += int(new.n_collected_episodes)
                stats.returns = np.concatenate([x.returns for x in (stats, new) if len(x.returns)])
                stats.lens = np.concatenate([stats.lens, new.lens])
        if len(lost := np.flatnonzero(view.were_lost) - len(view.were_lost)):
            # Their samples are run again.
            stats.returns, stats.lens = (np.delete(x, lost, 0) for x in (stats.returns, stats.lens))
            stats.n_collected_episodes -= len(lost)
            collector.collect_episode -= len(lost)


class _View:
    """Some of the envs, numbered from 0."""

    def __init__(self, env: BaseVectorEnv, finite: FiniteVectorEnv) -> None:
        self._env, self._finite, self.ids = env, finite, np.arange(len(env))
        self.may_step = np.ones(len(env), np.bool_)  # by env
        self.were_lost = np.zeros(0, np.bool_)  # for each episode that the latest step has ended

    def __len__(self) -> int:
        return len(self.ids)

    def __getattr__(self, name: str) -> object:
        return getattr(self._env, name)

    def step(self, action: Array, id: Array) -> Step:
        # An `AsyncCollector` names spent envs too, and without `wait_num` they would be padded.
        is_live = self.may_step[self.ids[id]]
        result: Step = self._env.step(action[is_live], self.ids[id][is_live])
        obs, _, terminated, truncated, infos = result
        ended = np.logical_or(terminated, truncated).nonzero()[0]
        self.were_lost = self._finite.is_filler[[info["env_id"] for info in infos[ended]]]
        self._ends = obs[ended], infos[ended]
        return result

    def reset(self, env_id: Array, **kwargs: object) -> tuple[Array, Array]:
        try:
            starts: tuple[Array, Array] = self._env.reset(self.ids[env_id], **kwargs)
        except StopIteration:
            return self._ends  # which no policy will see
        return starts


class _Buffer:
    """Puts the rows of a view where those of their envs belong."""

    def __init__(self, buffer: ReplayBuffer, ids: Array) -> None:
        self._buffer, self._ids = buffer, ids

    def __len__(self) -> int:
        return len(self._buffer)

    def __getattr__(self, name: str) -> object:
        return getattr(self._buffer, name)

    def __getitem__(self, index: Array) -> Batch:
        return self._buffer[index]

    def add(self, batch: Batch, buffer_ids: Sequence[int]) -> object:
        return self._buffer.add(batch, buffer_ids=self._ids[buffer_ids])


@contextlib.contextmanager
def _replaced(target: object, **attributes: object) -> Iterator[None]:
    before = {name: getattr(target, name) for name in attributes}
    try:
        vars(target).update(attributes)
        yield
    finally:
        vars(target).update(before)
