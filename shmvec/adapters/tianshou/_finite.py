"""`FiniteVectorEnv`: envs that own a shard of a dataset, and say when it is spent."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from shmvec._base.arguments import EnvIds, as_env_ids, seeds_for
from shmvec._base.errors import ShmvecError
from shmvec._base.source import Keywords
from shmvec._base.trees import Array, Column
from shmvec.adapters import _in_worker
from shmvec.adapters.tianshou._bookmark import Bookmark
from shmvec.adapters.tianshou._collecting import teach_collectors
from shmvec.adapters.tianshou._envs import Factories, Step, SubprocVectorEnv, objects, stacked

_MAX_EMPTY_STEPS = 1000


class FiniteVectorEnv(SubprocVectorEnv):
    """Runs each sample once per pass, for envs whose `reset` gives None when their data is spent.

    A spent env is neither stepped nor reset again in that pass. Tianshou's collectors leave it out,
    so `collect(n_episode=len(dataset))` is one pass, however uneven the shards. For that, the first
    such env wraps their methods; over other envs they run as before.

    Attributes:
        exhausted: Whether a pass has just ended.
        tracker: If set, its `log(obs, reward, terminated, truncated, info)` sees each real step.
    """

    def __init__(self, env_fns: Factories, *args: Any, **kwargs: Any) -> None:  # noqa: ANN401
        if kwargs.get("rebuild_every") is not None:
            raise ValueError(
                "FiniteVectorEnv takes no rebuild_every, as a new env would begin its shard again. "
                "Hand out the samples with shmvec.evaluate."
            )
        super().__init__(env_fns, *args, **kwargs)
        self.exhausted = False
        self.tracker: Any = None
        self._spent: set[int] = set()
        self._unplayed: dict[int, tuple[Any, Any]] = {}  # resets whose sample has had no step yet
        self._bookmarks: dict[int, Bookmark] = {}  # with restarts
        self._worker_of = {x: at for at, group in enumerate(self._pool.groups) for x in group}
        self._seeds: dict[int, Keywords] = {}  # for the next resets
        self._filler: Any = None  # some real observation
        self._zero: Any = 0.0
        self._empty_steps = 0
        self._begin_pass()
        teach_collectors(FiniteVectorEnv)

    def seed(self, seed: int | list[int] | None = None) -> list[Any]:
        """Give env i `seed + i`. One that has no `seed` method gets it with its next reset."""
        seeds = seeds_for(seed, self._everyone)
        answers = self._seed(_in_worker.seed_but_for_reset, seeds)
        self._seeds = {x: {"seed": seeds[x]} for x in self._everyone if not answers[x][0]}
        return [result for _, result in answers]

    def reset(self, env_id: EnvIds = None, **kwargs: object) -> tuple[Array, Array]:
        """Start these envs' next samples. If every env is spent, raise `StopIteration`.

        The `reset` after that starts the next pass.
        """
        ids, spent, unplayed = self._idle_ids(env_id), self._spent, self._unplayed
        if self.exhausted:
            self._begin_pass()
        # Resetting an env twice in a row, as collectors do, must not skip a sample.
        asked = [each for each in ids if each not in spent and each not in unplayed]
        self.is_filler[ids] = True
        while asked:
            self._draw(asked, kwargs)
            asked = [each for each in asked if each not in spent and each not in unplayed]
        if len(spent) == self.env_num:
            self.exhausted = True
            raise StopIteration("every env's data is spent; the next reset() starts a new pass")
        rows = [
            copy.deepcopy(unplayed.get(each, (self._filler, {"active": False}))) for each in ids
        ]
        return stacked([obs for obs, _ in rows]), objects([info for _, info in rows])

    def step(self, action: Column | None, id: EnvIds = None) -> Step:
        """Step some envs. A spent one's row is padding, with `info["active"]` false."""
        ids = [] if action is None else as_env_ids(id, self.env_num)
        if action is not None and len(action) != len(ids):
            raise AssertionError(f"got {len(action)} actions for {len(ids)} envs")
        live = [row for row, each in enumerate(ids) if each not in self._spent]
        if action is not None and not live and not self.waiting_id:
            return self._only_padding(ids)
        self._empty_steps = 0
        if action is None or len(live) == len(ids):
            result = super().step(action, id)
        else:
            result = super().step([action[row] for row in live], [ids[row] for row in live])
        for each in ids:
            self._unplayed.pop(each, None)
        self._zero = np.zeros_like(result[1][0])
        for row in zip(*result, strict=True):
            row[4]["active"] = True
            if self.is_filler[env_id := row[4]["env_id"]]:
                self._bookmarks[env_id].is_unfinished = True
            elif self.tracker is not None:
                self.tracker.log(*row)
        if self.is_async or len(live) == len(ids):  # async batches simply shrink
            return result
        real = iter(zip(*result, strict=True))
        return _batched(
            [self._padding(each) if each in self._spent else next(real) for each in ids]
        )

    def _begin_pass(self) -> None:
        self.exhausted = False
        self._spent.clear()
        if self._pool.options.on_error == "restart":
            self._bookmarks = {each: Bookmark(each) for each in self._everyone}

    def _draw(self, ids: list[int], kwargs: Keywords) -> None:
        """Reset some of these envs. Each then has a sample, is spent, or is still catching up."""
        if bookmarks := self._bookmarks:
            # One of each worker, so that an env that is rebuilt meanwhile answers as the new one.
            ids = list({self._worker_of[x]: x for x in reversed(ids)}.values())
        each: list[Keywords] = [{**self._seeds.pop(x, {}), **kwargs} for x in ids]
        if bookmarks:
            self._note_builds(ids)
            each = [bookmarks[x].keywords(own) for x, own in zip(ids, each, strict=True)]
        starts, errors = self._reset(ids, each), []  # errors wait, so that no sample is dropped
        self._note_builds(ids if bookmarks else [])
        for env_id, own, obs, info in zip(ids, each, *starts, strict=True):
            self.is_filler[env_id] = _says_spent(obs)
            try:
                if bookmarks and not bookmarks[env_id].on_reset(own, obs, info):
                    continue
            except ShmvecError as error:
                errors.append(error)
                continue
            if self.is_filler[env_id]:
                self._spent.add(env_id)
            else:
                self._unplayed[env_id] = copy.deepcopy((obs, {**info, "active": True}))
                self._filler = self._unplayed[env_id][0]
        if errors:
            raise errors[0]

    def _note_builds(self, ids: list[int]) -> None:
        for env_id, record in zip(ids, self._pool.records(ids), strict=True):
            self._bookmarks[env_id].note_builds(record["counts"]["builds"])

    def _with_samples(self, ids: Array, most: int) -> Array:
        """Mark all that are in the midst of an episode, and others with a sample up to `most`."""
        is_spent = np.array([each in self._spent for each in ids.tolist()], np.bool_)
        is_new = np.array([each in self._unplayed for each in ids.tolist()], np.bool_)
        chosen: Array = ~(is_spent | is_new)
        chosen[np.flatnonzero(is_new)[: max(most - int(chosen.sum()), 0)]] = True
        return chosen

    def _only_padding(self, env_ids: list[int]) -> Step:
        self._empty_steps += 1
        if self._empty_steps > _MAX_EMPTY_STEPS:
            raise ShmvecError(
                "only spent envs are being stepped, and their episodes never end. Leave out "
                "the envs whose info['active'] is false."
            )
        return _batched([self._padding(each) for each in env_ids])

    def _padding(self, env_id: int) -> tuple[Any, ...]:
        # After the end of a pass it is truncated, so that a loop goes on to reset.
        info = {"env_id": env_id, "active": False}
        return copy.deepcopy(self._filler), self._zero, False, self.exhausted, info


def _batched(rows: list[tuple[Any, ...]]) -> Step:
    obs, rewards, terminated, truncated, infos = zip(*rows, strict=True)
    return stacked(obs), stacked(rewards), np.array(terminated), np.array(truncated), objects(infos)


def _says_spent(obs: object) -> bool:
    """Also take Qlib's sign, an array of NaN or of its dtype's maximum, but not a white image."""
    if obs is None:
        return True
    if isinstance(obs, dict):
        return bool(obs) and all(map(_says_spent, obs.values()))
    if not isinstance(obs, np.ndarray | np.generic) or not obs.size:
        return False
    array: Array = np.asarray(obs)
    if array.dtype.kind == "f":
        return bool(np.isnan(array).all())
    wide_integer = array.dtype.kind in "iu" and array.dtype.itemsize >= 4
    return wide_integer and bool((array == np.iinfo(array.dtype).max).all())
