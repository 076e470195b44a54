"""The transitions of games that have one row each."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from shmvec._base import agents as keys
from shmvec._base import leaves
from shmvec._base.batch import Transitions
from shmvec._base.errors import BadValueError
from shmvec._base.infos import Infos
from shmvec._base.rows import Rows
from shmvec._base.stage import Plain
from shmvec._base.step_log import Logged, StepLog
from shmvec._base.store import Columns
from shmvec._base.trees import Array, Tree


class _GameLog(StepLog):
    def __init__(self, observation_space: object, action_space: object, agents: int) -> None:
        super().__init__(observation_space, action_space)
        self._agents = agents

    def _steps_in(self, rows: Rows) -> Array:
        ids = rows.env_ids
        return (rows.followed() & self.has_obs[ids] & self.has_action[ids]).nonzero()[0]


class JointLog(_GameLog):
    """A transition is a step of the whole game. Its extras tell who acted in it, and who ended."""

    def resize(self, size: int) -> None:
        super().resize(size)
        self._active = np.zeros((size, self._agents), np.bool_)

    def on_rows(self, rows: Rows) -> Rows:
        ids, at = rows.env_ids, self._steps_in(rows)
        is_new = np.ones(len(ids), np.bool_) if rows.idle is None else ~rows.idle
        none = np.zeros((len(ids), self._agents), np.bool_)  # a dataset's end has no infos
        goes_on = (is_new & ~rows.ended()).any()
        active = _column(rows.infos, keys.ACTIVE, None if goes_on else none)[is_new]
        flags = [_of_step(rows, key)[at] for key in keys.FLAGS[1:]] if len(at) else []
        self.note(rows, rows.rewards)
        if len(at):
            self._steps[-1].columns.extend([self._active[ids[at]], *flags])
        self._active[ids[is_new]] = active
        return rows

    def save_state(self) -> Plain:
        return super().save_state() | {"active": self._active}

    def load_state(self, state: Plain) -> None:
        super().load_state(state)
        self._active = state["active"]

    def _add_extras(self, found: list[Any], count: int) -> Tree:
        tree = super()._add_extras(found, count)
        if taken := [leaf.path[0] for leaf in tree.leaves if leaf.path[0] in keys.FLAGS]:
            raise ValueError(f"extras[{taken[0]!r}] is taken: each transition has the game's own")
        return tree

    def _built(self, columns: list[Any]) -> Transitions:
        if not len(columns[0]):
            flags = np.zeros((3, 0, self._agents), np.bool_)
            columns = [columns[0], np.zeros((0, self._agents)), *columns[2:], *flags]
        built = super()._built(columns[:-3])
        ours = dict(zip(keys.FLAGS, columns[-3:], strict=True))
        return dataclasses.replace(built, extras=built.extras | ours)


class TurnLog(_GameLog):
    """A move stays open, and gathers what its agent is paid, until that one's next turn or end."""

    def resize(self, size: int) -> None:
        super().resize(size)
        self._moves = Columns("the moves", (size, self._agents))  # observations, then the sent
        self._is_open = np.zeros((size, self._agents), np.bool_)
        self._earned = np.zeros((size, self._agents))

    def on_gap(self, env_ids: Array) -> None:
        super().on_gap(env_ids)
        self._is_open[env_ids] = False

    def on_sent(self, env_ids: Array) -> None:
        if not self._holds_actions():  # then they may be of another kind
            self._moves.stores = []
        super().on_sent(env_ids)

    def on_rows(self, rows: Rows) -> Rows:
        if not len(ids := rows.env_ids):
            return rows
        obs, goes_on = self.observations.flatten(rows.obs, "observation"), np.zeros_like(rows.first)
        if len(at := self._steps_in(rows)):
            self._open(ids[at], _earned_in(rows, at))
            self._close(rows, at)
            goes_on[at] = ~rows.ended()[at]
        self._is_open[ids[~goes_on if rows.idle is None else ~(goes_on | rows.idle)]] = False
        self.shown.put(ids, obs)
        self.has_obs[ids], self.has_action[ids] = True, False
        return rows

    def save_state(self) -> Plain:
        own = {"moves": self._moves.stores, "is open": self._is_open, "earned": self._earned}
        return super().save_state() | own

    def load_state(self, state: Plain) -> None:
        super().load_state(state)
        self._moves.stores, self._is_open = state["moves"], state["is open"]
        self._earned = state["earned"]

    def _holds_actions(self) -> bool:
        return super()._holds_actions() or bool(self._is_open.any())

    def _open(self, env_ids: Array, rewards: Array) -> None:
        before = self.shown.get(env_ids)
        moves = env_ids, self._movers(before)
        self._moves.put(moves, before + self.sent.get(env_ids))
        self._is_open[moves], self._earned[moves] = True, 0.0
        self._earned[env_ids] += rewards

    def _close(self, rows: Rows, at: Array) -> None:
        """First the moves of those who have ended, and then those of the next movers."""
        ids, tree = rows.env_ids[at], self.observations
        obs = tree.flatten(rows.last_obs(tree), "observation")
        ends, cuts = (_of_step(rows, key)[at] for key in keys.FLAGS[1:])
        places, agents = ended = ((ends | cuts) & self._is_open[ids]).nonzero()
        if len(places):
            views = [
                tree.flatten(_one_of_step(rows, keys.FINAL_OBS, row)[agent], "observation")
                for row, agent in zip(at[places].tolist(), agents.tolist(), strict=True)
            ]
            after = list(map(leaves.stack_like, obs, zip(*views, strict=True)))
            self._finish((ids[places], agents), after, ends[ended], cuts[ended])
        movers = self._movers(obs)[at]
        if len(places := self._is_open[ids, movers].nonzero()[0]):
            after = [leaves.copied(leaves.take_leaf(leaf, at[places])) for leaf in obs]
            cuts = rows.truncated[at[places]]  # by a wrapper, as the game itself would end it
            self._finish((ids[places], movers[places]), after, np.zeros_like(cuts), cuts)

    def _finish(
        self, moves: tuple[Array, Array], after: list[Any], ends: Array, cuts: Array
    ) -> None:
        kept, count = self._moves.get(moves), len(after)
        columns = [moves[0], self._earned[moves], ends, cuts, *after, *kept[count:]]
        self._steps.append(Logged(columns, np.zeros_like(ends), kept[:count]))
        self._is_open[moves] = False

    def _movers(self, obs: list[Array]) -> Array:
        return obs[[leaf.path for leaf in self.observations.leaves].index((keys.MOVER,))]


def _earned_in(rows: Rows, at: Array) -> Array:
    """Return these steps' rewards, without what the game paid before its first move."""
    rewards: Array = rows.rewards[at]
    if any(keys.AT_RESET in x for x in (rows.infos, (rows.finals or {}).get("final_info", ()))):
        if not np.array_equal(rows.rewards, rows.paid()):
            raise BadValueError(
                "the game pays at its reset, which cannot be told from a move's reward once a "
                "wrapper has changed the sum. Put RecordTransitions beneath that wrapper."
            )
        rewards = rewards - _of_step(rows, keys.AT_RESET, np.zeros_like(rows.rewards))[at]
    return rewards


def _of_step(rows: Rows, key: str, default: Array | None = None) -> Array:
    """Return an info as the steps gave it, before any same-step reset."""
    if rows.finals is None or (final := rows.with_final()) is None or not final.any():
        return _column(rows.infos, key, default)
    last = _column(rows.finals["final_info"], key, default)
    return np.where(final[:, None], last, _column(rows.infos, key, np.zeros_like(last)))


def _one_of_step(rows: Rows, key: str, row: int) -> tuple[object, ...]:
    finals = rows.finals
    infos = finals["final_info"] if finals and finals["_final_obs"][row] else rows.infos
    return tuple(_column(infos, key)[row])


def _column(infos: Infos, key: str, default: Array | None = None) -> Array:
    column: Array | None = infos.get(key, default) if isinstance(infos, dict) else None
    if column is None:
        raise BadValueError(
            f"a game's transitions need infos[{key!r}], which a wrapper has taken away. Put "
            "RecordTransitions beneath that wrapper."
        )
    return column
