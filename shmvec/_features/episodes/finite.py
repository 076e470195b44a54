"""`FiniteEpisodes`: the face of a schedule, with labels, padding and same-step resets."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import Any, Final, cast

import numpy as np
from gymnasium.vector import AutoresetMode

from shmvec._base import leaves
from shmvec._base.arguments import Options, Seed
from shmvec._base.checks import deadline_of
from shmvec._base.errors import BadValueError
from shmvec._base.infos import Infos
from shmvec._base.rows import Rows, join
from shmvec._base.source import USUAL, Resets, Terms
from shmvec._base.trees import Array
from shmvec._features.episodes.passes import NO_SAMPLE, EpisodeResult
from shmvec._features.episodes.schedule import Rules, Schedule
from shmvec._vector.face import Envs, Inside
from shmvec._vector.wrapper import Wrapper

LABELS: Final = ("sample_index", "sample_repeat", "active")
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
    _newer: list[tuple[Array, object]]  # the ids and observations of first-k, since `_shown`
    _newer_count: int  # of their rows

    def reset(self, resets: Resets) -> Rows:
        if resets.mask is None or self.ongoing is None:
            self._begin_pass(resets.seed, resets.options)
        ids = self._idle(None)
        self._start(ids if resets.mask is None else resets.mask.nonzero()[0].tolist())
        rows, current = self._padded(), self._current()
        rows.idle = ~rows.first
        rows.clear_step()
        if resets.mask is not None:
            rows.infos["active"] = current.running.copy()
            rows.infos["sample_index"] = np.where(current.running, current.index, NO_SAMPLE)
            rows.infos["sample_repeat"] = current.repeat * current.running
        return rows

    def step(self, actions: object, terms: Terms = USUAL) -> Rows:
        self.send(actions, range(len(self._counts)))
        return self._padded()

    def take(self, count: int | None, timeout: float | None) -> Rows:
        rows = super().take(count, timeout)
        if len(rows.env_ids):
            self._newer.append((rows.env_ids.copy(), leaves.copied(rows.obs)))
            self._newer_count += len(rows.env_ids)
        if self._newer_count > 3 * len(self._counts):
            self._newer, self._newer_count = [self._newest()], len(self._counts)
        return rows

    def _begin_pass(self, seed: Seed, options: Options) -> None:
        super()._begin_pass(seed, options)
        self._held: dict[int, Rows] = {}  # same-step mode: last rows that wait for their reset
        self._shown: object = None  # in lock-step, each env's latest observation
        self._newer, self._newer_count = [], 0

    def _newest(self) -> tuple[Array, object]:
        ids, batches = zip(*self._newer, strict=True)
        backwards = np.concatenate(ids)[::-1]
        env_ids, at = np.unique(backwards, return_index=True)
        whole = leaves.join_obs(self.tree, batches)
        return env_ids, leaves.take_obs(self.tree, whole, len(backwards) - 1 - at)

    def _label(self, rows: Rows) -> None:
        label(rows.infos, *self.keys[:, rows.env_ids])

    def _rows(self, count: int, timeout: float | None) -> Rows:
        if self.spec.autoreset is not AutoresetMode.SAME_STEP:
            return super()._rows(count, timeout)
        deadline, parts = deadline_of(timeout), list[Rows]()
        while True:
            left = None if deadline is None else max(deadline - time.monotonic(), 0.0)
            rows, ended = self._receive(count, left)
            ids = rows.env_ids.tolist()
            special = np.isin(ids, [*ended, *self._held])
            done = [rows.take(self.tree, (~special).nonzero()[0]) if special.any() else rows]
            restarted = self._start(ended)
            for at in special.nonzero()[0]:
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
        keys = [*LABELS, *(key for stage in self.spec.stages for key in stage.inner.ending_keys)]
        kept = {key: x for key, x in last.infos.items() if str(key).removeprefix("_") in keys}
        last.obs, last.infos = (
            (last.obs, kept) if first is None else (first.obs, first.infos | kept)
        )
        return last

    def _padded(self) -> Rows:
        """Return all that is in flight, in a batch with a row for each env."""
        rows, size, tree = super().take(None, None), len(self._counts), self.tree
        ids, everyone = rows.env_ids, np.arange(size)
        self._counts += 1  # padding is a row too
        self._counts[ids] -= 1
        shown = leaves.blank_obs(self._space, size) if self._shown is None else self._shown
        if self._newer:
            shown = leaves.overwritten(tree, shown, *self._newest())
        self._shown = leaves.overwritten(tree, shown, ids, rows.obs)
        self._newer, self._newer_count = [], 0
        rows.env_ids, rows.obs = everyone, leaves.take_obs(tree, self._shown, everyone)
        rows.idle = ~leaves.spread(np.ones(len(ids), np.bool_), ids, size)
        for name in _COLUMNS:
            if (values := getattr(rows, name)) is not None:
                setattr(rows, name, leaves.spread(values, ids, size))
        index, repeat = (rows.infos.pop(key, np.zeros(size, np.int64)) for key in LABELS[:2])
        label(rows.infos, np.where(rows.idle, NO_SAMPLE, index), repeat)
        return rows


def label(infos: Infos, index: Array, repeat: Array) -> None:
    everyone = index >= NO_SAMPLE
    for key, ours in zip(LABELS, (index, repeat, index != NO_SAMPLE), strict=True):
        if key in infos and not _agrees(infos, key, ours):
            raise BadValueError(
                f"infos[{key!r}] is taken: FiniteEpisodes sets it, but the envs give their own"
            )
        infos[key], infos["_" + key] = ours, everyone.copy()


def _agrees(infos: Infos, key: str, ours: Array) -> bool:
    given = infos.get("_" + key, slice(None))
    return type(infos[key]) is np.ndarray and infos[key][given].tolist() == ours[given].tolist()
