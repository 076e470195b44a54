"""`Rows`: the one batch inside the package.

Row rule: what the engine knows of a row travels here, and never in the envs' infos. Keys such as
"restarted" and "final_obs" are written by the views below, for users and for users' wrappers.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np

from shmvec._base import infos as batching
from shmvec._base import leaves
from shmvec._base.batch import Batch
from shmvec._base.errors import BadValueError, still_in_flight
from shmvec._base.infos import Infos, row_of
from shmvec._base.leaves import as_numpy
from shmvec._base.trees import Array, Tree

StepResult: TypeAlias = tuple[Any, Array, Array, Array, Infos]
ResetResult: TypeAlias = tuple[Any, Infos]
_FINAL_KEYS = ("final_obs", "_final_obs", "final_info", "_final_info")
_MASKS = ("restarted", "idle", "stopped", "spans_reset")  # `_tell` names each again, for speed


class Unbatched(NamedTuple):
    """What each env gave, in its own types, for the frameworks that do not batch it."""

    infos: list[Any]
    finals: dict[int, tuple[Any, Any]]  # by row, the last observation and info before a reset
    rewards: Array | list[Any]  # an array if all were floats
    flags: dict[int, tuple[Any, Any]]  # by row, where they are not one bool each


@dataclasses.dataclass(slots=True, eq=False)
class Rows:
    """One row for each of some envs. They belong to whoever got them, who may change any field.

    A mask that is None is false throughout.
    """

    env_ids: Array
    obs: object
    rewards: Array
    terminated: Array
    truncated: Array
    first: Array  # the row only starts an episode
    infos: Infos  # the envs' own, and what wrappers add
    finals: Infos | None = None  # the ends of episodes that a same-step reset has replaced
    own_rewards: Array | None = None  # as the envs paid, if a wrapper may have changed that
    restarted: Array | None = None  # the env was rebuilt, and its episode is lost
    idle: Array | None = None  # padding, or a row that a masked reset repeats
    stopped: Array | None = None  # the env awaits a reset, where its flags do not tell
    spans_reset: Array | None = None  # a wrapper has made one row of a step and a reset
    unbatched: Unbatched | None = None  # in the place of `infos` and `finals`

    @classmethod
    def of_reset(
        cls, env_ids: Array, obs: object, infos: Infos, first: Array | None = None
    ) -> Rows:
        """Without `first`, every row starts an episode. Otherwise the others are repeats."""
        terminated, truncated = np.zeros((2, len(env_ids)), np.bool_)
        rows = cls(env_ids, obs, np.zeros(len(env_ids)), terminated, truncated, ~truncated, infos)
        if first is not None:
            rows.first, rows.idle = first, ~first
        return rows

    # What follows from the fields.

    def paid(self) -> Array:
        return as_numpy(self.rewards) if self.own_rewards is None else self.own_rewards

    def ended(self) -> Array:
        return as_numpy(self.terminated | self.truncated)

    def lost(self) -> Array | None:
        """Return which rows only end an episode that a fault has taken."""
        return None if self.restarted is None else self.restarted & as_numpy(self.truncated)

    def stepped(self) -> Array:
        """Return the rows in which an action was applied."""
        void = self.first if self.idle is None else self.first | self.idle
        return ~(void if (lost := self.lost()) is None else void | lost)

    def with_final(self) -> Array | None:
        """Return the rows that both end an episode and show the next one's start."""
        return self.ended() & as_numpy(self.finals["_final_obs"]) if self.finals else None

    def followed(self) -> Array:
        """Return the steps that show where an action led from the env's row before."""
        if self.spans_reset is None:
            return self.stepped()
        final = self.with_final()
        return self.stepped() & (~self.spans_reset if final is None else ~self.spans_reset | final)

    def are_plain(self) -> bool:
        """Return whether every row is a step that shows just where its action led."""
        has_no_masks = self.idle is self.restarted is self.spans_reset is None
        return has_no_masks and not self.finals and not np.count_nonzero(self.first)

    def last_obs(self, tree: Tree) -> object:
        """Return the observations that the actions led to, before any same-step reset."""
        if not self.finals or not len(rows := np.flatnonzero(self.with_final())):  # type: ignore[arg-type]
            return self.obs
        singles = self.finals["final_obs"]
        finals = tree.map(
            lambda like, *items: leaves.stack_like(like, items),
            self.obs,
            *(singles[x] for x in rows),
        )
        return leaves.overwritten(tree, self.obs, rows, finals)

    def clear_step(self) -> None:
        """For a masked reset, whose repeats still have the results of their last steps."""
        self.rewards, self.own_rewards = np.zeros(len(self.env_ids)), None
        self.terminated, self.truncated = np.zeros((2, len(self.env_ids)), np.bool_)

    def end_with(self, tree: Tree, rows: Array, last_infos: Infos) -> None:
        """Keep the ends of these rows' episodes, before a same-step reset replaces them."""
        size, ended = len(self.env_ids), np.ones(len(rows), np.bool_)
        singles = leaves.one_by_one(tree, leaves.take_obs(tree, self.obs, rows), len(rows))
        parts = singles, ended, batching.take(last_infos, rows), ended
        self.finals = leaves.spread(dict(zip(_FINAL_KEYS, parts, strict=True)), rows, size)

    def take(self, tree: Tree, at: Array) -> Rows:
        obs, infos = leaves.take_obs(tree, self.obs, at), batching.take(self.infos, at)
        flags = self.terminated[at], self.truncated[at], self.first[at]
        return self._tell(Rows(self.env_ids[at], obs, self.rewards[at], *flags, infos), at)

    # The views for users, and the way back from one.

    def public_infos(self, with_finals: bool = True) -> Infos:
        infos, finals = self.infos, self.finals if with_finals else None
        if not isinstance(cast(object, infos), dict):  # such as a list, from DictInfoToList
            return infos
        if self.restarted is not None and self.restarted.any():
            infos = _marked(infos, self.restarted)
            if finals and "final_info" in finals:
                marks = self.restarted & finals["_final_info"]
                finals = finals | {"final_info": _marked(finals["final_info"], marks)}
        if not finals:
            return infos
        return finals | batching.overlay(infos, finals) if infos else dict(finals)

    def as_step(self) -> StepResult:
        infos = self.public_infos() if self.finals or self.restarted is not None else self.infos
        return self.obs, self.rewards, self.terminated, self.truncated, infos

    def as_batch(self) -> Batch:
        infos = self.public_infos() if self.finals or self.restarted is not None else self.infos
        return Batch(
            self.env_ids, self.obs, self.rewards, self.terminated, self.truncated, self.first, infos
        )

    def as_unbatched(self) -> Unbatched:
        if (own := self.unbatched) is None:
            infos, final = self.public_infos(), self.with_final()
            each = [row_of(infos, row) for row in range(len(self.env_ids))]
            ends = {
                # ale-py gives one info for both episodes.
                row: (each[row].pop("final_obs"), each[row].pop("final_info", dict(each[row])))
                for row in (() if final is None else np.flatnonzero(final).tolist())
            }
            return Unbatched(each, ends, np.array(as_numpy(self.rewards), np.float64), {})
        for row in () if self.restarted is None else np.flatnonzero(self.restarted).tolist():
            for info in own.infos[row], *own.finals.get(row, ())[1:]:
                info["restarted"] = True
        return own

    def with_values(self, batch: Batch, has_finals: bool) -> Rows:
        """Return what a user's code has made of these rows. It may have chosen among them."""
        ids, at = batch.env_ids, None
        if not same_ids(ids, self.env_ids):
            places = {env_id: at for at, env_id in enumerate(self.env_ids.tolist())}
            if unknown := set(ids.tolist()) - places.keys():
                raise BadValueError(f"a wrapper gave rows of {sorted(unknown)}, which had none")
            at = np.array([places[env_id] for env_id in ids.tolist()], np.intp)
        rows = Rows(
            ids,
            batch.obs,
            batch.rewards,
            batch.terminated,
            batch.truncated,
            batch.first,
            batch.infos,
        )
        self._tell(rows, at)
        if has_finals:
            rows.split_finals()
        return rows

    def split_finals(self) -> None:
        """For infos that follow Gymnasium's same-step convention."""
        if "final_obs" in self.infos and ("_final_obs" in self.infos or self.ended().any()):
            self.infos = dict(self.infos)
            finals = {key: self.infos.pop(key) for key in _FINAL_KEYS if key in self.infos}
            mask = finals["_final_obs"] if "_final_obs" in finals else self.ended()  # as for ale-py
            self.finals = {"_final_obs": mask} | finals

    def _tell(self, rows: Rows, at: Array | None) -> Rows:
        """Give other rows what is known of these, or of those at some places."""
        rows.finals, rows.own_rewards, rows.idle = self.finals, self.own_rewards, self.idle
        rows.restarted, rows.stopped = self.restarted, self.stopped
        rows.spans_reset = self.spans_reset
        if at is not None:
            rows.finals = self.finals and batching.take(self.finals, at)
            for name in ("own_rewards", *_MASKS):
                if (known := getattr(self, name)) is not None:
                    setattr(rows, name, known[at])
        return rows


def same_ids(one: Array, other: Array) -> bool:
    return one is other or bool(np.asarray(one).tolist() == other.tolist())


def _marked(infos: Infos, marks: Array) -> Infos:
    return batching.overlay(infos, {"restarted": marks.copy(), "_restarted": marks.copy()})


def join(tree: Tree, parts: Sequence[Rows]) -> Rows:
    if len(parts := [each for each in parts if len(each.env_ids)] or parts[:1]) == 1:
        return parts[0]
    sizes = [len(each.env_ids) for each in parts]
    ids, *flags = (
        leaves.join_leaves([getattr(each, name) for each in parts])
        for name in ("env_ids", "terminated", "truncated", "first")
    )
    obs = leaves.join_obs(tree, [each.obs for each in parts])
    infos = batching.concatenate([each.infos for each in parts], sizes)
    rewards = leaves.join_rewards([each.rewards for each in parts])
    rows = Rows(ids, obs, rewards, flags[0], flags[1], flags[2], infos)
    if any(each.finals for each in parts):
        rows.finals = batching.concatenate([each.finals or {} for each in parts], sizes)
    if any(each.own_rewards is not None for each in parts):
        rows.own_rewards = leaves.join_rewards([each.paid() for each in parts])
    for name in _MASKS:
        masks = [getattr(each, name) for each in parts]
        if any(each is not None for each in masks):
            pairs = zip(masks, sizes, strict=True)
            filled = [np.zeros(size, np.bool_) if x is None else x for x, size in pairs]
            setattr(rows, name, np.concatenate(filled))
    return rows


class RowQueue:
    """Rows that are ready, oldest first. To their sender they are still in flight."""

    def __init__(self, tree: Tree) -> None:
        self.parts: list[Rows] = []
        self._tree = tree

    def __len__(self) -> int:
        return sum(len(each.env_ids) for each in self.parts)

    def env_ids(self) -> Array:
        return np.concatenate([np.arange(0), *(each.env_ids for each in self.parts)])

    def require_idle(self, env_ids: Array | Sequence[int]) -> None:
        if self.parts and (busy := np.intersect1d(self.env_ids(), env_ids).tolist()):
            raise still_in_flight(busy)

    def take(self, count: int | None) -> Rows:
        """Return up to so many. There must be a part, if only an empty one."""
        whole = join(self._tree, self.parts)
        if count is None or count >= len(whole.env_ids):
            self.parts = []
            return whole
        now, later = np.split(np.arange(len(whole.env_ids)), [count])
        self.parts = [whole.take(self._tree, later)]
        return whole.take(self._tree, now)
