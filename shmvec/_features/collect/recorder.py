"""Fill the block of one `collect`, for all envs or for one worker's, whoever steps them."""

from __future__ import annotations

import dataclasses
import reprlib
from collections.abc import Sequence
from time import monotonic
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from shmvec._base import agents, leaves, policies
from shmvec._base import infos as batching
from shmvec._base.arguments import ActionSplitter, plain_actions
from shmvec._base.batch import Batch
from shmvec._base.containers import Kinds, closed, is_array
from shmvec._base.errors import BadValueError
from shmvec._base.infos import Infos
from shmvec._base.policies import Decision
from shmvec._base.rows import Rows
from shmvec._base.store import Columns, Latest
from shmvec._base.trees import Array, Tree

Policy: TypeAlias = policies.Policy
Steps: TypeAlias = "int | Array"  # one for all envs, or one for each row
Places: TypeAlias = "Array | None"  # among a recorder's envs; None means all


class Form(NamedTuple):
    """What stays the same from call to call."""

    observations: Tree
    split: ActionSplitter
    takes_batch: bool
    converts_actions: bool  # then a wrapper gets them as the policy gave them
    owns_obs: bool  # those of a row are arrays that nothing else reads or writes again
    memory: Tree | None
    memory_kinds: Kinds
    fresh: list[Any]  # one row of each of its leaves
    agents: int  # if a row is a whole game
    takes_turns: bool

    def as_memory(self, found: list[Any]) -> object:
        return self.memory and closed(self.memory.unflatten(found), self.memory_kinds)

    def fresh_memory(self, count: int) -> list[Any]:
        return policies.repeated(self.fresh, count)


@dataclasses.dataclass
class Position:
    """Where some envs stand between two calls. All have a row for each."""

    obs: list[Any]
    memory: list[Any]
    first: Array
    rewards: Array
    infos: list[Infos]

    def of(self, rows: Array) -> Position:
        obs, memory = ([leaves.take_leaf(x, rows) for x in y] for y in (self.obs, self.memory))
        return Position(
            obs, memory, self.first[rows], self.rewards[rows], [self.infos[x] for x in rows]
        )


class Endings(NamedTuple):
    steps: Array
    env_ids: Array
    obs: list[Any]
    memory: list[Any]
    infos: list[Infos]


class Recorder:
    """Its rows count from the env `first_id`. `obs_stores` may give it the memory for those.

    The policy may keep or change its observations, so it never gets the block's. It gets the
    arrays that they came in if the form `owns_obs`, and otherwise a copy.
    """

    def __init__(
        self,
        form: Form,
        start: Position,
        steps: int,
        first_id: int = 0,
        obs_stores: Sequence[Any] = (),
    ) -> None:
        self.form, self.steps, self.first_id = form, steps, first_id
        self.size = size = len(start.first)
        self.policy_seconds = 0.0
        self._everyone = np.arange(size)
        self.obs = Columns("the observations", (steps + 1, size), obs_stores)
        self.memory = Columns("the memory", (steps + 1, size))
        self.actions = Columns("the actions", (steps, size))
        self.extras = Columns("the extras", (steps, size))
        self.extras_tree: Tree | None = None
        self.actions_kinds: Kinds = {}
        self.extras_kinds: Kinds = {}
        self.rewards = np.zeros((steps, size, *[form.agents] * bool(form.agents)))
        self.own_rewards: Array | None = None  # if wrappers may have changed them
        self.terminated, self.truncated = np.zeros((2, steps, size), np.bool_)
        self.valid = np.ones((steps, size), np.bool_)
        self.first = np.zeros((steps + 1, size), np.bool_)
        self.agents = np.zeros((len(agents.FLAGS), steps + 1, size, form.agents), np.bool_)
        self.endings: list[Endings] = []
        self._given: tuple[Places, list[Array]] | None = None  # the latest of these envs
        self._start_rewards, self._latest = start.rewards, Latest()
        self._latest.note(None, None, infos := batching.merge(size, enumerate(start.infos)))
        self.obs.put(0, start.obs)
        self.memory.put(0, start.memory)
        self.first[0] = start.first
        if form.memory is not None and len(starts := np.flatnonzero(start.first)):
            self._forget(np.zeros_like(starts), starts)  # the last call gave them its own
        if form.agents:
            self._note_agents(0, infos, [agents.ACTIVE] if any(start.infos) else ())

    def decide(self, policy: Policy, t: Steps, places: Places) -> Decision:
        form, at = self.form, t if places is None else (t, places)
        given = form.observations.unflatten(self._take_given(places) or self.obs.get(at))
        arguments = [self._as_batch(given, t, places) if form.takes_batch else given]
        if form.memory is not None:
            arguments.append(form.as_memory(self.memory.get(at)))
        began = monotonic()
        answer = policy(*arguments)
        self.policy_seconds += monotonic() - began
        return answer if isinstance(answer, Decision) else Decision(answer)

    def note_decision(self, t: Steps, places: Places, decision: Decision) -> object:
        """Return the actions for the envs."""
        at, count = (t, self.size) if places is None else ((t, places), len(places))
        form, actions = self.form, decision.actions
        if (
            type(actions) is np.ndarray
            and actions.shape[:1] == (count,)
            and actions.dtype.kind in "biuf"
            and form.split.tree.is_leaf
        ):
            self.actions.put(at, [actions])
        else:
            actions = self._note_other_actions(at, actions, count)
        if decision.extras is not None or self.extras_tree is None or self.extras_tree.leaves:
            self.extras_tree, extras = policies.extras_leaves(
                decision.extras, count, self.extras_tree, self.extras_kinds
            )
            self.extras.put(at, extras)
        if decision.memory is not None or form.memory is not None:
            memory = policies.memory_leaves(decision.memory, count, form.memory)
            self.memory.put(t + 1 if places is None else (t + 1, places), memory)
        return actions

    def note_obs(self, t: Steps, places: Places, obs: object) -> None:
        """This comes before the rest of their rows is noted."""
        found = self.form.observations.flatten(obs, "observation")
        self.obs.put(t if places is None else (t, places), found)
        if places is not None and self._given is not None and self._given[0] is None:
            for whole, starts in zip(self._given[1], found, strict=True):
                whole[places] = starts
        elif self.form.owns_obs:
            self._given = places, found

    def note_steps(self, t: Steps, places: Places, rows: Rows) -> Array | None:
        """Take the results of step `t`, and return the envs whose episodes it ended, if any."""
        at, after = (t, t + 1) if places is None else ((t, places), (t + 1, places))
        if rows.own_rewards is not None or self.own_rewards is not None:
            own = self.rewards.copy() if self.own_rewards is None else self.own_rewards
            self.own_rewards = leaves.with_rewards(own, 2, at, rows.paid())
        self.rewards = leaves.with_rewards(self.rewards, 2, at, rows.rewards)
        if self.form.takes_batch or places is not None or t + 1 == self.steps:  # or none reads them
            self._latest.note(places, None, rows.public_infos(with_finals=False))
        if self.form.agents and np.count_nonzero(rows.stepped()):
            self._note_agents(after, rows.infos, agents.FLAGS)
        if rows.idle is not None or rows.restarted is not None or np.count_nonzero(rows.first):
            self.valid[at], self.first[after] = rows.stepped(), rows.first
            self._forget(*self._steps_and_places(t + 1, places, rows.first.nonzero()[0]))
        if not np.count_nonzero(ended := rows.ended()):
            return None
        self.terminated[at], self.truncated[at] = map(
            leaves.as_numpy, (rows.terminated, rows.truncated)
        )
        return self._note_endings(t, places, rows, ended.nonzero()[0]) + self.first_id

    def note_usual(self, t: int, obs: list[Any], rewards: Array) -> None:
        """Take a step of all envs that has nothing else to tell, from arrays that are reused."""
        for store, leaf in zip(self.obs.stores, obs, strict=True):
            store[t + 1] = leaf
        self.rewards[t] = rewards

    def note_starts(self, t: Steps, rows: Rows) -> None:
        """Take the first rows of new episodes, in the place of the final ones at `t`."""
        places = rows.env_ids - self.first_id
        self.first[t, places] = True
        self._latest.note(places, None, rows.public_infos())
        if self.form.agents:
            self._note_agents((t, places), rows.infos, [agents.ACTIVE])

    def end(self, t: int) -> Position:
        self._given = None
        rewards, infos = self._rewards_before(t, None), self._latest.each_info(range(self.size))
        return Position(self.obs.get(t), self.memory.get(t), self.first[t].copy(), rewards, infos)

    def _take_given(self, places: Places) -> list[Array] | None:
        given, self._given = self._given, None
        if given is None or places is None or given[0] is None:
            return given[1] if given and given[0] is places else None
        return given[1] if given[0].tobytes() == places.tobytes() else None

    def _note_agents(
        self, at: Steps | tuple[Steps, Array], infos: Infos, keys: Sequence[str]
    ) -> None:
        for store, key in zip(self.agents, keys, strict=False):
            if key not in infos:
                raise BadValueError(f"a wrapper has dropped the games' infos[{key!r}]")
            store[at] = leaves.as_numpy(infos[key])

    def _note_other_actions(self, at: object, given: object, count: int) -> object:
        """Return them as the envs get them. Ours keep their dtype, and tensors their device."""
        split = self.form.split
        given = policies.opened_actions(given, split.tree, self.actions_kinds)
        actions = plain_actions(split, given, count, as_given=False)
        try:
            found = split.leaves(actions, count)
        except ValueError as error:
            message = f"the policy must return its actions or a Decision, not {reprlib.repr(given)}"
            raise BadValueError(message) from error
        pairs = zip(split.tree.flatten(given, "actions"), found, strict=True)
        self.actions.put(at, [own if is_array(own) else leaf for own, leaf in pairs])
        if not self.form.converts_actions:
            return actions
        return closed(plain_actions(split, given, count, as_given=True), self.actions_kinds)

    def _note_endings(self, t: Steps, places: Places, rows: Rows, ended: Array) -> Array:
        tree, infos = self.form.observations, rows.public_infos()
        steps, own = self._steps_and_places(t, places, ended)
        last_infos = [batching.row_of(infos, at) for at in ended.tolist()]
        if rows.finals:  # a shard has reset in the same step
            last = tree.flatten(rows.last_obs(tree), "final_obs")
            finals = [leaves.take_leaf(x, ended) for x in last]
            last_infos = list(map(_last_info, last_infos))
            self.first[steps + 1, own] = True
        else:
            finals = self.obs.get((steps + 1, own))
        memory = self.memory.get((steps + 1, own))
        self.endings.append(Endings(steps, own + self.first_id, finals, memory, last_infos))
        self._forget(steps + 1, own)
        return own

    def _steps_and_places(self, t: Steps, places: Places, chosen: Array) -> tuple[Array, Array]:
        """Return those of some of a batch's rows."""
        steps = t[chosen] if isinstance(t, np.ndarray) else np.full(len(chosen), t)
        return steps, chosen if places is None else places[chosen]

    def _forget(self, steps: Array, places: Array) -> None:
        if self.form.memory is not None and len(places):
            self.memory.put((steps, places), self.form.fresh_memory(len(places)))

    def _rewards_before(self, t: Steps, places: Places) -> Array:
        places = self._everyone if places is None else places
        steps = np.broadcast_to(t, places.shape)
        at_start = steps == 0
        rewards = leaves.with_rewards(
            self.rewards[steps - 1, places], 1, at_start, self._start_rewards[places[at_start]]
        )
        rewards[self.first[steps, places]] = 0
        return rewards

    def _as_batch(self, obs: object, t: Steps, places: Places) -> Batch:
        ids = self._everyone if places is None else places
        terminated, truncated = np.zeros((2, len(ids)), np.bool_)
        rewards, first = self._rewards_before(t, places), self.first[t, ids]
        infos = self._latest.infos(places, self.size)
        return Batch(ids + self.first_id, obs, rewards, terminated, truncated, first, infos)


def _last_info(info: Infos) -> Infos:
    info.pop("final_obs", None)
    if "final_info" not in info:
        return info
    return {**info["final_info"], **{key: info[key] for key in ("episode",) if key in info}}
