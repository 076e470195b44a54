"""The logic of the two normalisers."""

from __future__ import annotations

import contextlib
import copy
import types
from collections.abc import Iterator, Mapping
from typing import Any, Protocol, cast

import numpy as np
from gymnasium.vector.utils import batch_space

from shmvec._base.agents import FINAL_OBS, FLAGS
from shmvec._base.infos import Infos
from shmvec._base.leaves import alike, as_numpy, with_rewards
from shmvec._base.rows import Rows
from shmvec._base.stage import Handle, Plain, Stage
from shmvec._base.store import Columns, index_of
from shmvec._base.trees import Array, Path, Tree
from shmvec._features.normalize.moments import require_finite
from shmvec._features.normalize.pending import Pending
from shmvec._features.normalize.statistics import Statistics


class _Public(Protocol):
    """The attributes that users read and set."""

    statistics: Statistics
    frozen: bool


class _Scaling(Stage):
    """In a worker it has the entries of only that worker's envs, from `first_id`."""

    def __init__(self, wrapper: _Public) -> None:
        self.wrapper = Handle(wrapper)
        self.is_held, self.counts_endings, self.first_id = False, False, 0

    @property
    def public(self) -> _Public:
        return self.wrapper.get()

    def resize(self, size: int) -> None:
        self.pending = Pending(np.zeros(size, np.int64))

    def on_restore(self, before: Mapping[str, object], obs: object) -> None:
        """Others may hold the statistics, so the object stays."""
        statistics = cast(Statistics, before["statistics"])
        statistics.__shmvec__ = self.public.statistics.__shmvec__
        self.public.statistics = statistics

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        was_frozen = self.public.frozen
        try:
            self.public.frozen = True
            yield
        finally:
            self.public.frozen = was_frozen and self.public.frozen

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        try:
            self.is_held = True
            yield
        finally:
            self.is_held = False

    def start_holding(self, counts_endings: bool) -> None:
        self.pending = Pending(np.zeros_like(self.pending.counts))
        self.counts_endings = counts_endings

    def learn_held(self, are_starts: bool) -> None:
        """A reset's rows wait for the rollout's, unless there is no mean yet to centre that by."""
        if not (are_starts and self.public.statistics.count):
            self.pending.move_into(self.public.statistics.__shmvec__, are_starts)

    def save_held(self) -> Plain:
        return dict(vars(self.pending))

    def load_held(self, state: Plain) -> None:
        self.pending = Pending(state["counts"], state["sums"], state.get("blanks", {}))

    def share(self, group: range) -> Stage:
        own = copy.copy(self)
        public = types.SimpleNamespace(statistics=self.public.statistics, frozen=self.public.frozen)
        own.wrapper, own.is_held, own.first_id = Handle(public, keeps=True), True, group.start
        own.pending = self.pending.part(slice(group.start, group.stop))
        return own

    def report(self, group: range) -> Plain:
        return self.save_held()

    def take_back(self, report: Plain, group: range) -> None:
        part = Pending(**{name: report[name] for name in vars(self.pending)})
        self.pending.set_part(slice(group.start, group.stop), part)


class ScaleObservations(_Scaling):
    changes = ("obs", "infos")

    def __init__(
        self, wrapper: _Public, space_beneath: object, takes_turns: bool, owners: Mapping[Path, int]
    ) -> None:
        """In a game whose agents move at once, `owners` has the agent of each leaf."""
        super().__init__(wrapper)
        self._tree, self._takes_turns, self._owners = Tree(space_beneath), takes_turns, owners

    def resize(self, size: int) -> None:
        super().resize(size)
        self.raw = Columns("the observations", (size,))  # each env's latest, during rollouts
        wrapper: Any = self.public
        wrapper.observation_space = batch_space(wrapper.single_observation_space, size)

    def on_rows(self, rows: Rows) -> Rows:
        public = self.wrapper.get()
        scaler, ids = public.statistics.__shmvec__, rows.env_ids
        counted: Array | bool = True if rows.idle is None else ~rows.idle
        lost, final = rows.lost(), rows.with_final()
        if lost is not None:  # such a row repeats an observation, unless a reset came with it
            counted = counted & ~(lost if final is None else lost & ~final)
        ends = () if final is None else np.flatnonzero(final)
        finals = {at: cast(Plain, rows.finals)["final_obs"][at] for at in ends}
        for at, obs in finals.items():
            for path in scaler.moments:
                require_finite(scaler.leaf(obs, path)[None], [ids[at]], "final observation", path)
        is_still = public.frozen or self.is_held
        blank = self._blank_leaves(rows.infos) if self._owners else {}
        obs = scaler.observe(rows.obs, ids, False if is_still else counted, blank)
        if scaler.only_starts and not is_still:
            scaler.only_starts = not rows.stepped().any()
        if self.is_held:
            self._put_off(rows, counted, final, blank)
        if rows.finals and finals:
            scaled = np.empty(len(ids), object)
            for at, last in finals.items():
                scaled[at] = scaler.normalize(last)
            rows.finals = rows.finals | {"final_obs": scaled, "_final_obs": final}
        if self._takes_turns:
            rows.infos = self._with_last_views(rows.infos)
            if rows.finals and (last_infos := rows.finals.get("final_info")):
                rows.finals = rows.finals | {"final_info": self._with_last_views(last_infos)}
        rows.obs = obs
        return rows

    def _blank_leaves(self, infos: Infos) -> dict[Path, Array]:
        if not all(key in infos for key in FLAGS):  # as for padding
            return {}
        is_away = ~np.logical_or.reduce([as_numpy(infos[key]) for key in FLAGS])
        return {path: is_away[:, agent] for path, agent in self._owners.items()}

    def _with_last_views(self, infos: Infos) -> Infos:
        """In a game of turns, the infos hold each agent's last observation."""
        if FINAL_OBS not in infos:
            return infos
        normalize, column = self.public.statistics.normalize, infos[FINAL_OBS].copy()
        for at in np.flatnonzero(infos[f"_{FINAL_OBS}"]):
            column[at] = tuple(view and normalize(view) for view in column[at])
        return infos | {FINAL_OBS: column}

    def on_restore(self, before: Mapping[str, object], obs: object) -> None:
        super().on_restore(before, obs)
        self.raw.put(slice(None), self._tree.flatten(obs, "observation"))

    def save_held(self) -> Plain:
        return super().save_held() | {"leaves": self.raw.stores}

    def load_held(self, state: Plain) -> None:
        super().load_held(state)
        self.raw.stores = state["leaves"]

    def show_again(self, obs: object | None) -> object | None:
        raw = self._tree.unflatten(self.raw.get(slice(None))) if obs is None else obs
        return self.public.statistics.__shmvec__.normalize(raw)

    def share(self, group: range) -> Stage:
        own = cast(ScaleObservations, super().share(group))
        stores = [each[group.start : group.stop] for each in self.raw.stores]
        own.raw = Columns("the observations", (len(group),), stores)
        return own

    def take_back(self, report: Plain, group: range) -> None:
        super().take_back(report, group)
        self.raw.put(slice(group.start, group.stop), report["leaves"])

    def _put_off(
        self, rows: Rows, counted: Array | bool, final: Array | None, blank: Mapping[Path, Array]
    ) -> None:
        """An observation that ends an episode is no row of a rollout, unless it counts endings."""
        scaler, at = self.public.statistics.__shmvec__, rows.env_ids - self.first_id
        envs = index_of(at, len(self.pending.counts))
        self.raw.put(envs, self._tree.flatten(rows.obs, "observation"))
        if not self.public.frozen:
            goes_on = ~rows.ended() | self.counts_endings
            chosen = counted & (goes_on if final is None else goes_on | final)
            values = {x: scaler.leaf(rows.obs, x)[chosen] for x in scaler.moments}
            self.pending.add(at[chosen], values, {x: y[chosen] for x, y in blank.items()})


class ScaleRewards(_Scaling):
    def __init__(self, wrapper: _Public, gamma: float) -> None:
        super().__init__(wrapper)
        self._gamma = gamma

    def resize(self, size: int) -> None:
        super().resize(size)
        self._returns = np.zeros(size)

    def on_gap(self, env_ids: Array) -> None:
        self._returns[env_ids] = 0.0  # the episode may have ended unseen

    def on_rows(self, rows: Rows) -> Rows:
        ids, rewards = rows.env_ids, as_numpy(rows.rewards)
        require_finite(rewards, ids, "reward")
        self._returns, wide = alike(self._returns, 1, rewards)
        public, envs = self.public, index_of(ids, len(self._returns))
        returns, stepped = self._returns[envs] * self._gamma + wide, rows.stepped()
        counted = None if public.frozen else returns[stepped]
        if counted is not None and self.is_held:
            if len(counted):
                self.pending.add(ids[stepped] - self.first_id, {(): counted}, {})
            counted = None
        scaled = public.statistics.__shmvec__.scale_rewards(wide, counted)
        if rows.idle is not None:
            returns[rows.idle] = self._returns[ids[rows.idle]]
        returns[rows.ended() | rows.first] = 0.0
        self._returns[envs] = returns
        rows.own_rewards, rows.rewards = rows.paid(), scaled
        return rows

    def save_state(self) -> Plain:
        return {"gamma": self._gamma, "returns": self._returns}

    def load_state(self, state: Plain) -> None:
        self._gamma, self._returns = state["gamma"], state["returns"]

    def report(self, group: range) -> Plain:
        return super().report(group) | {"returns": self._returns[group.start : group.stop]}

    def take_back(self, report: Plain, group: range) -> None:
        super().take_back(report, group)
        rows = slice(group.start, group.stop)
        self._returns = with_rewards(self._returns, 1, rows, report["returns"])
