"""Join the recorders of consecutive groups of envs into one `Rollout`."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from shmvec._base import infos
from shmvec._base.containers import closed
from shmvec._base.errors import BadValueError
from shmvec._base.infos import Infos
from shmvec._base.leaves import join_leaves, join_rewards
from shmvec._base.store import Columns
from shmvec._base.trees import Array, Tree, is_tensor
from shmvec._features.collect.recorder import Endings, Position, Recorder
from shmvec._features.collect.rollout import Rollout
from shmvec._features.collect.scores import Ended, Scorer


@dataclasses.dataclass
class Totals:
    """Of each env's running episode."""

    returns: Array
    lengths: Array
    is_whole: Array  # whether it was seen from its start

    def add(self, rewards: Array, valid: Array, ended: Array) -> tuple[Array, Array, Array]:
        """Add a block's steps in order, and return all three for the episodes that ended."""
        if rewards.ndim - 1 > self.returns.ndim:
            self.returns = np.zeros(rewards.shape[1:])  # no step has paid yet
        found = [(self.returns[:0], self.lengths[:0], self.is_whole[:0])]
        rewards = rewards.reshape(*rewards.shape, *[1] * (self.returns.ndim + 1 - rewards.ndim))
        for t, has_ends in enumerate(np.count_nonzero(ended, 1).tolist()):
            self.returns += rewards[t]
            self.lengths += valid[t]
            if has_ends:
                at = ended[t]
                found.append((self.returns[at], self.lengths[at], self.is_whole[at]))
                self.returns[at], self.lengths[at], self.is_whole[at] = 0, 0, True
        returns, lengths, is_whole = map(np.concatenate, zip(*found, strict=True))
        return returns, lengths, is_whole


def assemble(parts: Sequence[Recorder], obs: list[Any], totals: Totals, scorer: Scorer) -> Rollout:
    """`obs` has their observations, joined already."""
    form, trees = parts[0].form, [each.extras_tree or Tree.of({}) for each in parts]
    if any(each.outline != trees[0].outline for each in trees):
        raise BadValueError("the policy's extras have other keys in one worker than in another")
    terminated, truncated, valid, first = (
        np.concatenate([getattr(each, name) for each in parts], 1)
        for name in ("terminated", "truncated", "valid", "first")
    )
    own = [each.rewards if each.own_rewards is None else each.own_rewards for each in parts]
    memory, ended = _joined([each.memory for each in parts]), terminated | truncated
    endings = [ending for each in parts for ending in each.endings]
    final_obs, final_memory, last_infos = _finals(endings, obs, memory)
    extras: Any = trees[0].unflatten(_joined([each.extras for each in parts]))
    actions = form.split.tree.unflatten(_joined([each.actions for each in parts]))
    returns, lengths, is_whole = totals.add(join_rewards(own, 1), valid, ended)
    ends = Ended(ended.nonzero()[1], last_infos, returns, is_whole, valid[ended], terminated[ended])
    rollout = Rollout(
        form.observations.unflatten(obs),
        closed(actions, parts[0].actions_kinds),
        cast("dict[str, Any]", closed(extras, parts[0].extras_kinds)),
        *(join_rewards([each.rewards for each in parts], 1), terminated, truncated, valid),
        form.as_memory(memory),
        form.observations.unflatten(final_obs),
        form.as_memory(final_memory),
        infos.merge(len(last_infos), enumerate(last_infos)),
        *(returns, lengths, first),
        scorer.scores(ends),
        takes_turns=form.takes_turns,
    )
    if not form.agents:
        return rollout
    active, *flags = np.concatenate([each.agents for each in parts], 2)
    return dataclasses.replace(
        rollout, active=active, agent_terminated=flags[0][1:], agent_truncated=flags[1][1:]
    )


def join_positions(parts: Sequence[Position]) -> Position:
    obs, memory = (
        [join_leaves(leaves) for leaves in zip(*each, strict=True)]
        for each in ([x.obs for x in parts], [x.memory for x in parts])
    )
    first, rewards = join_leaves([x.first for x in parts]), join_rewards([x.rewards for x in parts])
    return Position(obs, memory, first, rewards, [info for each in parts for info in each.infos])


def side_by_side(stores: Sequence[Array]) -> object:
    """Join some groups' stores of one leaf along the axis of envs."""
    join = sys.modules["torch"].cat if is_tensor(stores[0]) else np.concatenate
    return stores[0] if len(stores) == 1 else join(stores, 1)


def _joined(parts: Sequence[Columns]) -> list[Any]:
    return [side_by_side(stores) for stores in zip(*(x.stores for x in parts), strict=True)]


def _finals(
    endings: list[Endings], obs: list[Any], memory: list[Any]
) -> tuple[list[Any], list[Any], list[Infos]]:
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
    return final_obs.stores, final_memory.stores, [last_infos[at] for at in order.tolist()]
