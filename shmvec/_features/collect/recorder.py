"""Fill the block of one `collect`, for all envs or for one worker's, whoever steps them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from time import monotonic
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from shmvec._base import infos
from shmvec._base import leaves as batch_rows
from shmvec._base.arguments import ActionSplitter
from shmvec._base.batch import Batch
from shmvec._base.errors import BadValueError
from shmvec._base.trees import Array, Outline, Tree, is_tensor
from shmvec._engine.wire.actions import LeafBatches
from shmvec._features.collect.columns import Columns, joined, side_by_side, split
from shmvec._features.collect.rollout import Decision, Rollout

Policy: TypeAlias = Callable[..., Any]
Steps: TypeAlias = "int | Array"  # one for all envs, or one for each id
Rows: TypeAlias = "Array | None"  # None means all
_TREES = (tuple, list)


class Form(NamedTuple):
    """What stays the same from call to call."""

    observations: Tree
    actions: Tree
    split_actions: ActionSplitter
    takes_batch: bool
    memory: tuple[Outline, list[Any]] | None  # its outline, and one row of each leaf
    has_own_resets: bool  # as shards and games do
    is_padded: bool


@dataclasses.dataclass
class Position:
    """Where some envs stand between two calls. All have a row for each."""

    obs: list[Any]
    memory: list[Any]
    first: Array
    rewards: Array
    infos: list[dict[str, Any]]

    def of(self, rows: Array) -> Position:
        obs, memory = ([batch_rows.take_leaf(x, rows) for x in y] for y in (self.obs, self.memory))
        return Position(
            obs, memory, self.first[rows], self.rewards[rows], [self.infos[x] for x in rows]
        )


class _Endings(NamedTuple):
    steps: Array
    env_ids: Array
    obs: list[Any]
    memory: list[Any]
    infos: list[dict[str, Any]]


class Recorder:
    """Its rows count from the env `first_id`. `obs_stores` may give it the memory for those."""

    def __init__(
        self,
        form: Form,
        start: Position,
        steps: int,
        first_id: int = 0,
        obs_stores: Sequence[Any] = (),
    ) -> None:
        self.form, self.steps, self._first_id = form, steps, first_id
        self.size = size = len(start.first)
        self.policy_seconds = 0.0
        self._everyone = np.arange(size)
        self.obs = Columns("the observations", (steps + 1, size), obs_stores)
        self.memory = Columns("the memory", (steps + 1, size))
        self.actions = Columns("the actions", (steps, size))
        self.extras = Columns("the extras", (steps, size))
        self.extras_outline: Outline = None
        self.rewards = np.zeros((steps, size))
        self.own_rewards: Array | None = None  # if wrappers may have changed them
        self.terminated, self.truncated = np.zeros((2, steps, size), np.bool_)
        self.valid = np.ones((steps, size), np.bool_)
        self.first = np.zeros((steps + 1, size), np.bool_)
        self.endings: list[_Endings] = []
        self._start_rewards = start.rewards
        self._infos = _LatestInfos(start.infos)
        self.obs.put(0, start.obs)
        self.memory.put(0, start.memory)
        self.first[0] = start.first

    def decide(self, policy: Policy, t: Steps, rows: Rows) -> Decision:
        form, at = self.form, t if rows is None else (t, rows)
        given = form.observations.unflatten(self.obs.get(at))
        arguments = [self._as_batch(given, t, rows) if form.takes_batch else given]
        if form.memory is not None:
            arguments.append(joined(form.memory[0], self.memory.get(at)))
        began = monotonic()
        answer = policy(*arguments)
        self.policy_seconds += monotonic() - began
        return answer if isinstance(answer, Decision) else Decision(answer)

    def note_decision(self, t: Steps, rows: Rows, decision: Decision) -> Any:
        """Return the actions as arrays, for the envs."""
        at, count = (t, self.size) if rows is None else ((t, rows), len(rows))
        actions = decision.actions
        if (
            type(actions) is np.ndarray
            and actions.shape[:1] == (count,)
            and self.form.actions.is_leaf
        ):
            self.actions.put(at, [actions])
        else:
            actions = self._note_other_actions(at, actions, count)
        if decision.extras or self.extras_outline:
            self._note_extras(at, decision.extras, count)
        else:
            self.extras_outline = {}
        if (decision.memory is None) != (self.form.memory is None):
            raise BadValueError(
                "a policy returns Decision(actions, memory=...) if, and only if, the collector has "
                "a `memory`"
            )
        if self.form.memory is not None:
            outline, leaves = split(decision.memory, _TREES)
            if outline != self.form.memory[0]:
                raise BadValueError(
                    "the policy's memory is not nested like the collector's `memory`"
                )
            self.memory.put(
                t + 1 if rows is None else (t + 1, rows), _counted("memory", leaves, count)
            )
        return actions

    def note_steps(
        self, t: Steps, rows: Rows, batch: Batch, own_rewards: Array | None
    ) -> Array | None:
        """Take the results of step `t`, and return the rows whose episodes it ended, if any."""
        at, after = (t, t + 1) if rows is None else ((t, rows), (t + 1, rows))
        leaves = self.form.observations.flatten(batch.obs, "observation")
        self.obs.put(after, leaves)
        self.rewards = batch_rows.with_rewards(self.rewards, 2, at, batch.rewards)
        if own_rewards is not None:
            own = (
                np.zeros((self.steps, self.size)) if self.own_rewards is None else self.own_rewards
            )
            self.own_rewards = batch_rows.with_rewards(own, 2, at, own_rewards)
        self._infos.note(rows, batch.infos)
        terminated, truncated = map(batch_rows.as_numpy, (batch.terminated, batch.truncated))
        if self.form.has_own_resets:
            active = batch.infos["active"] if self.form.is_padded else True
            self.valid[at], self.first[after] = active & ~batch.first, batch.first
            self._forget(*self._places(t + 1, rows, batch.first.nonzero()[0]))
        if not (np.count_nonzero(terminated) or np.count_nonzero(truncated)):
            return None
        self.terminated[at], self.truncated[at] = terminated, truncated
        if (lost := batch_rows.lost_rows(batch)) is not None:
            self.valid[at] &= ~lost
        return self._note_endings(t, rows, batch, leaves, (terminated | truncated).nonzero()[0])

    def note_usual_step(self, t: int, obs: list[Any], rewards: Array) -> None:
        """A short `note_steps`, for single envs whose episodes go on, and whose infos go unread."""
        for store, leaf in zip(self.obs.stores, obs, strict=True):
            store[t + 1] = leaf
        self.rewards[t] = rewards

    def note_starts(self, t: Steps, rows: Array, batch: Batch) -> None:
        """Take the first rows of new episodes, in the place of the final ones at `t`."""
        self.obs.put((t, rows), self.form.observations.flatten(batch.obs, "observation"))
        self.first[t, rows] = True
        self._infos.note(rows, batch.infos)

    def end(self, t: int | None = None) -> Position:
        t = self.steps if t is None else t
        rewards = self._rewards_before(t, None)
        each_env = self._infos.of_each(self._everyone)
        return Position(
            self.obs.get(t), self.memory.get(t), self.first[t].copy(), rewards, each_env
        )

    def _note_other_actions(self, at: Any, actions: Any, count: int) -> Any:
        form = self.form
        try:
            given = form.actions.flatten(actions, "actions")
            plain = form.actions.unflatten(
                [batch_rows.as_numpy(x) if is_tensor(x) else x for x in given]
            )
            checked = form.split_actions(plain, count)
        except (TypeError, ValueError) as error:
            message = f"the policy must return one action for each of its {count} rows: {error}"
            raise type(error)(message) from None
        leaves = checked.leaves if type(checked) is LeafBatches else [checked]
        kept = [
            own if is_tensor(own) else np.asarray(leaf) if fixed else tuple(leaf)
            for own, leaf, fixed in zip(given, leaves, form.split_actions.fixed, strict=True)
        ]
        self.actions.put(at, kept)
        return plain

    def _note_extras(self, at: Any, extras: Any, count: int) -> None:
        if extras is not None and not isinstance(extras, Mapping):
            raise TypeError(f"extras must be a dict with a row for each action, not {extras!r}")
        outline, leaves = split(extras or {})
        if self.extras_outline is not None and outline != self.extras_outline:
            raise BadValueError(
                f"the policy's extras had the keys {self.extras_outline}, and now have {outline}"
            )
        self.extras_outline = outline
        self.extras.put(at, _counted("extras", leaves, count))

    def _note_endings(
        self, t: Steps, rows: Rows, batch: Batch, leaves: list[Any], ended: Array
    ) -> Array:
        steps, own_rows = self._places(t, rows, ended)
        last_infos = [infos.row_of(batch.infos, row) for row in ended.tolist()]
        finals = [batch_rows.take_leaf(leaf, ended) for leaf in leaves]
        if batch_rows.final_rows(batch) is not None:  # a shard has reset in the same step
            each = [
                self.form.observations.flatten(x.pop("final_obs"), "final_obs") for x in last_infos
            ]
            finals = [
                batch_rows.stack_like(*pair)
                for pair in zip(leaves, zip(*each, strict=True), strict=True)
            ]
            last_infos = [_last_info(each) for each in last_infos]
            self.first[steps + 1, own_rows] = True
        memory = self.memory.get((steps + 1, own_rows))
        self.endings.append(_Endings(steps, own_rows + self._first_id, finals, memory, last_infos))
        self._forget(steps + 1, own_rows)
        return own_rows

    def _places(self, t: Steps, rows: Rows, chosen: Array) -> tuple[Array, Array]:
        """Return the steps and rows of some of a batch's rows."""
        steps = t[chosen] if isinstance(t, np.ndarray) else np.full(len(chosen), t)
        return steps, chosen if rows is None else rows[chosen]

    def _forget(self, steps: Array, rows: Array) -> None:
        if self.form.memory is not None and len(rows):
            self.memory.put((steps, rows), fresh_memory(self.form, len(rows)))

    def _rewards_before(self, t: Steps, rows: Rows) -> Array:
        rows = self._everyone if rows is None else rows
        steps = np.broadcast_to(t, rows.shape)
        at_start = steps == 0
        rewards = batch_rows.with_rewards(
            self.rewards[steps - 1, rows], 1, at_start, self._start_rewards[rows[at_start]]
        )
        rewards[self.first[steps, rows]] = 0
        return rewards

    def _as_batch(self, obs: Any, t: Steps, rows: Rows) -> Batch:
        ids = self._everyone if rows is None else rows
        terminated, truncated = np.zeros((2, len(ids)), np.bool_)
        rewards, first = self._rewards_before(t, rows), self.first[t, ids]
        batched = self._infos.batched(ids)
        return Batch(ids + self._first_id, obs, rewards, terminated, truncated, first, batched)


class _LatestInfos:
    """Each env's latest info: a batch's, until someone asks for one row."""

    def __init__(self, each_env: list[dict[str, Any]]) -> None:
        self._of_all: dict[str, Any] | None = None
        self._of_each: dict[int, tuple[dict[str, Any], int | None]] = {
            row: (info, None) for row, info in enumerate(each_env)
        }

    def note(self, rows: Rows, batched: dict[str, Any]) -> None:
        if rows is None:
            self._of_all, self._of_each = batched, {}
        else:
            self._of_each.update({row: (batched, at) for at, row in enumerate(rows.tolist())})

    def of_each(self, rows: Array) -> list[dict[str, Any]]:
        found = [self._of_each.get(row, (self._of_all or {}, row)) for row in rows.tolist()]
        each_env = [source if at is None else infos.row_of(source, at) for source, at in found]
        return [
            {k: v for k, v in x.items() if k not in ("final_obs", "final_info")} for x in each_env
        ]

    def batched(self, rows: Array) -> dict[str, Any]:
        if not self._of_each and self._of_all is not None and "final_obs" not in self._of_all:
            return self._of_all
        return infos.merge(len(rows), enumerate(self.of_each(rows)))


def _last_info(info: dict[str, Any]) -> dict[str, Any]:
    if "final_info" not in info:
        return info
    return info["final_info"] | {key: info[key] for key in ("episode",) if key in info}  # type: ignore[no-any-return]


def _counted(name: str, leaves: list[Any], count: int) -> list[Any]:
    for leaf in leaves:
        if batch_rows.row_count(leaf) != count:
            raise BadValueError(f"the policy's {name} must have a row for each of its {count} rows")
    return [leaf if hasattr(leaf, "shape") else batch_rows.as_rows(leaf) for leaf in leaves]


def fresh_memory(form: Form, count: int) -> list[Any]:
    rows = form.memory[1] if form.memory else []
    return [
        x.expand(count, *x.shape) if is_tensor(x) else np.broadcast_to(x, (count, *x.shape))
        for x in rows
    ]


@dataclasses.dataclass
class Totals:
    """Of each env's running episode."""

    returns: Array
    lengths: Array

    def add(self, rewards: Array, valid: Array, ended: Array) -> tuple[Array, Array]:
        """Add a block's steps in order, and return the totals of the episodes that ended."""
        if rewards.ndim - 1 > self.returns.ndim:
            self.returns = np.zeros(rewards.shape[1:])  # no step has paid yet
        returns, lengths = [self.returns[:0]], [self.lengths[:0]]
        rewards = rewards.reshape(*rewards.shape, *[1] * (self.returns.ndim + 1 - rewards.ndim))
        for t, has_ends in enumerate(np.count_nonzero(ended, 1).tolist()):
            self.returns += rewards[t]
            self.lengths += valid[t]
            if has_ends:
                returns.append(self.returns[ended[t]])
                lengths.append(self.lengths[ended[t]])
                self.returns[ended[t]], self.lengths[ended[t]] = 0, 0
        return np.concatenate(returns), np.concatenate(lengths)


def assemble(parts: Sequence[Recorder], obs: list[Any], totals: Totals) -> Rollout:
    """Join the recorders of consecutive groups. `obs` has their observations, joined already."""
    form = parts[0].form
    if any(each.extras_outline != parts[0].extras_outline for each in parts):
        raise BadValueError("the policy's extras have other keys in one worker than in another")
    terminated, truncated, valid = (
        np.concatenate([getattr(each, name) for each in parts], 1)
        for name in ("terminated", "truncated", "valid")
    )
    rewards = _joined_rewards([each.rewards for each in parts])
    own = [each.rewards if each.own_rewards is None else each.own_rewards for each in parts]
    memory = side_by_side([each.memory for each in parts])
    final_obs, final_memory, final_infos = _finals(
        [x for y in parts for x in y.endings], obs, memory
    )
    return Rollout(
        form.observations.unflatten(obs),
        form.actions.unflatten(side_by_side([each.actions for each in parts])),
        joined(parts[0].extras_outline or {}, side_by_side([each.extras for each in parts])),
        *(rewards, terminated, truncated, valid),
        form.memory and joined(form.memory[0], memory),
        form.observations.unflatten(final_obs),
        form.memory and joined(form.memory[0], final_memory),
        final_infos,
        *totals.add(_joined_rewards(own), valid, terminated | truncated),
    )


def _joined_rewards(parts: list[Array]) -> Array:
    """A group that took no real step has not learnt the shape of a reward."""
    shape = max((each.shape[2:] for each in parts), key=len)
    wide = [x if x.shape[2:] == shape else np.zeros((*x.shape[:2], *shape)) for x in parts]
    return np.concatenate(wide, 1)


def _finals(
    endings: list[_Endings], obs: list[Any], memory: list[Any]
) -> tuple[list[Any], list[Any], dict[str, Any]]:
    steps, ids = (np.concatenate([np.arange(0), *(x[at] for x in endings)]) for at in (0, 1))
    order = np.lexsort((ids, steps))
    places, count, start = np.argsort(order), len(order), 0
    nowhere = np.zeros(count, np.intp)  # only to make stores of the same kinds
    final_obs = Columns("the final observations", (count,), [x[nowhere, nowhere] for x in obs])
    final_memory = Columns("the memory", (count,), [x[nowhere, nowhere] for x in memory])
    for each in endings:
        at, start = places[start : start + len(each.steps)], start + len(each.steps)
        final_obs.put(at, each.obs)
        final_memory.put(at, each.memory)
    last_infos = [info for each in endings for info in each.infos]
    merged = infos.merge(count, enumerate(last_infos[at] for at in order.tolist()))
    return final_obs.stores, final_memory.stores, merged
