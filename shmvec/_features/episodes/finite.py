"""`FiniteEpisodes`: the face of a schedule, with labels, padding and same-step resets."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Final, cast

import numpy as np
from gymnasium.vector import AutoresetMode

from shmvec._base import leaves
from shmvec._base.agents import FLAGS
from shmvec._base.arguments import Options, Seed, known_ids
from shmvec._base.checks import deadline_of
from shmvec._base.errors import BadValueError, still_in_flight
from shmvec._base.infos import Infos
from shmvec._base.rows import RowQueue, Rows, join
from shmvec._base.source import USUAL, IdList, Resets, Terms
from shmvec._base.store import Columns
from shmvec._base.trees import Array
from shmvec._features.episodes.result import EpisodeResult
from shmvec._features.episodes.schedule import Rules, Schedule
from shmvec._vector.face import Envs, Inside
from shmvec._vector.wrapper import Wrapper

LABELS: Final = ("sample_index", "sample_repeat", "active")
NO_SAMPLE: Final = -1
_COLUMNS = (
    "rewards",
    "terminated",
    "truncated",
    "first",
    "infos",
    "finals",
    "own_rewards",
    "restarted",
    "spans_reset",
)


class FiniteEpisodes(Wrapper):
    """Runs each sample of a dataset exactly once, on whichever env is free.

    Each episode starts with `env.reset(seed=seed + index, options={"sample": item})`. Rows carry
    `infos["sample_index"]`, `infos["sample_repeat"]` and `infos["active"]`, which is false for the
    padding of a lock-step batch.

    `reset` and `send_reset` start a pass. With a `reset_mask` or `env_ids`, once a pass is on, they
    start those envs' next samples instead. So does an action for an env that has finished, and one
    for an env that has no sample is ignored. `recv(k)` gives fewer rows once fewer envs have work.

    Args:
        envs: A shmvec vector env, in any autoreset mode.
        dataset: Any sequence or iterable. It is read lazily.
        to_reset: Maps an item to the keyword arguments of `reset`, in place of the above. If they
            hold no seed, `seed + index` is still added.
        rank: This process's shard: the indices that leave `rank` when divided by `world_size`.
        world_size: The number of shards.
        repeats: Episodes for each sample. Those after the first get seeds of their own.
        max_steps: A longer episode ends as truncated.
        on_failure: "raise", or "record" to give a sample that fails a result with `error`.
        on_result: Called with each `EpisodeResult` as it finishes.
    """

    def __init__(
        self,
        envs: Envs,
        dataset: object,
        *,
        to_reset: Callable[[Any], Mapping[str, Any]] | None = None,
        rank: int = 0,
        world_size: int = 1,
        repeats: int = 1,
        max_steps: int | None = None,
        on_failure: str = "raise",
        on_result: Callable[[EpisodeResult], None] | None = None,
    ) -> None:
        super().__init__(envs)
        rules = Rules(to_reset, rank, world_size, repeats, max_steps, on_failure, on_result)
        self.__shmvec__ = Inside(_Labelled(envs, dataset, rules))

    @property
    def exhausted(self) -> bool:
        """Whether every sample of this pass has finished."""
        return cast(Schedule, self.__shmvec__.own).is_exhausted

    @property
    def results(self) -> list[EpisodeResult]:
        """The finished episodes of this pass, in dataset order."""
        return cast(Schedule, self.__shmvec__.own).results()

    def state_dict(self) -> dict[str, Any]:
        """Return what it takes to resume this pass. Unfinished episodes will start again."""
        return cast(Schedule, self.__shmvec__.own).state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `reset` or `send_reset` resume a pass over the same dataset."""
        cast(Schedule, self.__shmvec__.own).load_state_dict(state)


class _Labelled(Schedule):
    """A schedule as a source, which checks what it is asked."""

    def __init__(self, envs: Envs, dataset: object, rules: Rules) -> None:
        super().__init__(envs, dataset, rules)
        self.spec = self.spec._replace(gives_fewer=True, worker_obstacle="FiniteEpisodes")
        self._counts = np.zeros(envs.num_envs, np.int64)
        # A game's own "active" is by agent, and is false throughout in padding.
        self._labels = LABELS[:2] if self.spec.agents else LABELS
        self._early = RowQueue(self.tree)  # what `is_ready` has received

    @property
    def row_counts(self) -> Array:
        return self._counts

    def reset(self, resets: Resets) -> Rows:
        if resets.mask is None or self.ongoing is None:
            self.begin_pass(resets.seed, resets.options)
        ids = self._idle(None)
        self.start(ids if resets.mask is None else resets.mask.nonzero()[0].tolist())
        rows, current = self._padded(), self._current()
        rows.idle = ~rows.first
        rows.clear_step()
        if resets.mask is not None:
            if not self.spec.agents:
                rows.infos["active"] = current.running.copy()
            rows.infos["sample_index"] = np.where(current.running, self.keys[0], NO_SAMPLE)
            rows.infos["sample_repeat"] = self.keys[1] * current.running
        return rows

    def step(self, actions: object, terms: Terms = USUAL) -> Rows:
        self.send(actions, range(len(self._counts)))  # so that what is beneath gets a copy
        return self._padded()

    def send_reset(self, resets: Resets, env_ids: IdList | None, terms: Terms = USUAL) -> None:
        """Start a pass. With ids, once a pass is on, start their next samples instead."""
        ids = self._idle(env_ids)
        if env_ids is None or self.ongoing is None:
            self.begin_pass(resets.seed, resets.options)
        self.start(list(range(len(self._counts))) if env_ids is None else ids)

    def send(self, actions: object, env_ids: IdList, terms: Terms = USUAL) -> None:
        """An env that has finished starts its next sample, or else stays idle."""
        running = self._current().running
        if type(env_ids) is np.ndarray and not self._broken:
            # The usual case. The envs beneath refuse whatever else is wrong with these ids.
            can_step = (running > self._in_flight).take(env_ids, mode="clip")
            if np.count_nonzero(can_step) == len(env_ids):
                self.advance(actions, env_ids)
                return
        ids = self._idle(env_ids)
        (at,) = running[index := np.array(ids, np.int64)].nonzero()
        self.advance(self.split.take(actions, len(ids), at), index[at])
        self.start([x for x in ids if not running.item(x)])

    def take(self, count: int | None, timeout: float | None) -> Rows:
        wanted = self.count_in_flight() if count is None else min(count, self.count_in_flight())
        if not self._early.parts:
            rows = self._rows(wanted, timeout)
        else:
            if (missing := wanted - len(self._early)) > 0:
                self._early.parts.append(self._rows(missing, timeout))
            rows = self._early.take(wanted)
        if len(ids := rows.env_ids):
            self._in_flight[ids] = False
            self._counts[ids] += 1
            self._shown.put(ids, self.tree.flatten(rows.obs, "observation"))
            self._has_shown[ids] = True
        return rows

    def in_flight(self) -> Array:
        return self._in_flight.nonzero()[0]

    def is_ready(self, count: int) -> bool:
        """A row beneath may not be one here, so they are received now."""
        in_flight = self.count_in_flight()
        missing = min(count, in_flight) - len(self._early)
        if missing > 0 and len((rows := self._rows(missing, 0.0)).env_ids):
            self._early.parts.append(rows)
            missing -= len(rows.env_ids)
        return missing <= 0 and (in_flight > 0 or count == 0 or self.is_exhausted)

    async def changed(self) -> None:
        await self.beneath.changed()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._early.parts = []

    def begin_pass(self, seed: Seed, options: Options) -> None:
        super().begin_pass(seed, options)
        self._counts = np.resize(self._counts, len(self._in_flight)) + 1  # rows may be dropped
        self._early.parts = []
        self._held: dict[int, Rows] = {}  # same-step mode: last rows that wait for their reset
        self._shown = Columns("the observations", self._counts.shape)  # each env's latest
        self._has_shown = np.zeros(len(self._counts), np.bool_)

    def _idle(self, env_ids: Iterable[int] | None) -> list[int]:
        ids, in_flight = known_ids(env_ids, len(self.beneath.row_counts)), self._in_flight
        if busy := [x for x in ids if x < len(in_flight) and in_flight.item(x)]:
            raise still_in_flight(sorted(busy))
        return ids

    def _on_rows(self, rows: Rows, ended: list[int]) -> None:
        self._current().hand_out(ended)  # so that the end of the pass is known at once
        keys = self.keys.take(rows.env_ids, 1)
        label(rows.infos, keys[0], keys[1], self._labels)

    def _rows(self, count: int, timeout: float | None) -> Rows:
        if self.spec.autoreset is not AutoresetMode.SAME_STEP:
            return self._receive(count, timeout)[0]
        deadline, parts = deadline_of(timeout), list[Rows]()
        while True:
            left = None if deadline is None else max(deadline - time.monotonic(), 0.0)
            rows, ended = self._receive(count, left)
            ids = rows.env_ids.tolist()
            special = {*ended, *self._held}.intersection(ids)
            others = np.array([at for at, x in enumerate(ids) if x not in special], np.intp)
            done = [rows.take(self.tree, others) if special else rows]
            restarted = self.start(ended)
            for at in [at for at, x in enumerate(ids) if x in special]:
                single = rows.take(self.tree, np.array([at]))
                if ids[at] in restarted:
                    self._held.setdefault(ids[at], single)  # one whose reset failed was never shown
                elif ids[at] in ended:
                    done.append(self._with_reset(self._held.pop(ids[at], single), None))
                else:
                    done.append(self._with_reset(self._held.pop(ids[at]), single))
            parts += done
            count -= sum(len(part.env_ids) for part in done)
            if count == 0 or left == 0.0:
                return join(self.tree, parts)

    def _with_reset(self, last: Rows, first: Rows | None) -> Rows:
        """Return an episode's last row with the next one's observation, if there is a next."""
        last.end_with(self.tree, np.arange(1), last.infos)
        keys = [*self._labels, *(key for x in self.spec.stages for key in x.inner.ending_keys)]
        kept = {key: x for key, x in last.infos.items() if str(key).removeprefix("_") in keys}
        last.obs = last.obs if first is None else first.obs
        last.infos = kept if first is None else first.infos | kept
        return last

    def _padded(self) -> Rows:
        """Return all that is in flight, in a batch with a row for each env."""
        rows, size = self.take(None, None), len(self._counts)
        ids, rows.env_ids, rows.obs = rows.env_ids, np.arange(size), self._latest()
        index, repeat = np.full(size, NO_SAMPLE), np.zeros(size, np.int64)
        if len(ids):
            index[ids], repeat[ids] = rows.infos["sample_index"], rows.infos["sample_repeat"]
        for key in self._labels:
            rows.infos.pop(key, None)
            rows.infos.pop("_" + key, None)
        for name in _COLUMNS:
            if (values := getattr(rows, name)) is not None:
                setattr(rows, name, leaves.spread(values, ids, size))
        rows.idle = index == NO_SAMPLE
        self._counts += rows.idle  # padding is a row too
        label(rows.infos, index, repeat, self._labels)
        for key in FLAGS if self.spec.agents else ():
            rows.infos.setdefault(key, np.zeros((size, self.spec.agents), np.bool_))
            rows.infos[f"_{key}"] = np.ones(size, np.bool_)
        return rows

    def _latest(self) -> object:
        """Return each env's latest observation, or a blank one."""
        (unseen,) = (~self._has_shown).nonzero()
        if len(unseen) == len(self._has_shown):
            return leaves.blank_obs(self._space, len(unseen))
        obs = self.tree.unflatten(self._shown.get(...))
        if not len(unseen):
            return obs
        blanks = leaves.blank_obs(self._space, len(unseen))
        return leaves.overwritten(self.tree, obs, unseen, blanks)


def label(infos: Infos, index: Array, repeat: Array, keys: tuple[str, ...] = LABELS) -> None:
    everyone = index >= NO_SAMPLE
    for key, ours in zip(keys, (index, repeat, index != NO_SAMPLE), strict=False):
        if key in infos and not _agrees(infos, key, ours):
            raise BadValueError(
                f"infos[{key!r}] is taken: FiniteEpisodes sets it, but the envs give their own"
            )
        infos[key], infos["_" + key] = ours, everyone.copy()


def _agrees(infos: Infos, key: str, ours: Array) -> bool:
    given = infos.get("_" + key, slice(None))
    return type(infos[key]) is np.ndarray and infos[key][given].tolist() == ours[given].tolist()
