"""The rows of a pool of whole games, each with an entry for each agent."""

from __future__ import annotations

import numpy as np

from shmvec._base import agents as keys
from shmvec._base.arguments import EnvIds
from shmvec._base.infos import Infos
from shmvec._base.rows import Rows
from shmvec._base.source import Resets, Steps
from shmvec._base.stage import Stage
from shmvec._base.trees import Array, Tree
from shmvec._engine import Call, Description, Outcome, Pool
from shmvec._snapshot.stored import Snapshot
from shmvec._vector.members import Members
from shmvec._vector.staged import Staged
from shmvec.adapters._pettingzoo.whole_game import REWARDS, WholeGame


class ByAgent(Stage):
    """Takes the rewards out of the infos, and completes the rows that no game has made."""

    def __init__(self, agents: int) -> None:
        self._agents = agents

    def on_rows(self, rows: Rows) -> Rows:
        size, last = len(rows.env_ids), rows.finals["final_info"] if rows.finals else None
        rows.rewards = self._rewards_from(rows.infos, size)
        if last is not None:
            rows.rewards += self._rewards_from(last, size)
        told = rows.infos.get(f"_{keys.ACTIVE}")
        if told is None or np.count_nonzero(told) < size:
            self._fill(rows.infos, np.ones(size, np.bool_))
        if (lost := rows.lost()) is not None:  # who was in play is lost too
            if rows.finals and last is not None:
                self._fill(last, rows.finals["_final_info"])
            (rows.infos if last is None else last)[keys.TRUNCATED][lost] = True
        return rows

    def _rewards_from(self, infos: Infos, size: int) -> Array:
        infos.pop(f"_{REWARDS}", None)
        rewards: Array = infos.pop(REWARDS) if REWARDS in infos else np.zeros((size, self._agents))
        return rewards

    def _fill(self, infos: Infos, rows: Array) -> None:
        for key in keys.FLAGS:
            infos.setdefault(key, np.zeros((len(rows), self._agents), np.bool_))
            infos[f"_{key}"] = rows.copy()


class WholeRows(Staged):
    def __init__(self, pool: Pool, tree: Tree, agents: int, takes_turns: bool) -> None:
        super().__init__(pool, ByAgent(agents), tree, "a game")
        self.pool, self.spec = pool, self.spec._replace(agents=agents, takes_turns=takes_turns)

    def reset(self, resets: Resets) -> Rows:
        return self.with_repeats_told(super().reset(resets))

    def begin(self, request: Steps | Resets | Call) -> None:
        self.pool.begin(request)

    def finish(self, name: str, timeout: float | None) -> Rows | Outcome:
        if not isinstance(result := self.pool.finish(name, timeout), Rows):
            return result
        rows = self.stage.on_rows(result)
        return self.with_repeats_told(rows) if name == "reset" else rows

    def with_repeats_told(self, rows: Rows) -> Rows:
        """A row that a masked reset repeats has no infos, so its game is asked who is active."""
        active = rows.infos[keys.ACTIVE]
        if ids := rows.env_ids[untold := ~active.any(1)].tolist():
            asking = Call(WholeGame.active, ids, [()] * len(ids), "reset")
            active[untold] = self.pool.run(asking).get()
        return rows


class WholeMembers(Members):
    def __init__(self, rows: WholeRows) -> None:
        super().__init__(rows.pool)
        self._rows = rows

    def _fixed(self, env: Description) -> dict[str, object]:
        return {"agents": env.metadata["possible_agents"]} | super()._fixed(env)

    def restore(self, snapshot: Snapshot, env_ids: EnvIds, seed: object) -> Rows:
        rows = self._rows.stage.on_rows(super().restore(snapshot, env_ids, seed))
        rows.rewards[:] = 0.0  # they were paid before the snapshot
        return self._rows.with_repeats_told(rows)
