"""Split work for some envs among their workers. All that can fail on bad input happens here."""

from __future__ import annotations

import functools
import types
from collections.abc import Mapping, Sequence
from typing import Any, Final, TypeAlias

from shmvec._base.objects import pickling
from shmvec._engine.wire.actions import ActionRing
from shmvec._engine.wire.messages import RESTORED

# A worker, its envs among those concerned, and what goes with them.
Shares: TypeAlias = "list[tuple[int, list[int], Any]]"
# In the place of a reset's arguments: show the row that a job has just given the env's seat.
SHOW_ROW: Final[Mapping[str, object]] = types.MappingProxyType({})


class Splitter:
    def __init__(
        self, worker_of: list[int], in_process: bool, known: pickling.Known | None
    ) -> None:
        self._worker_of = worker_of
        # In this process a value needs no class sent along, just as on the way back.
        self.dumps = functools.partial(pickling.dumps, to_caller=in_process, known=known)

    def pickled_steps(self, ring: ActionRing, actions: object, env_ids: Sequence[int]) -> Shares:
        return [
            (worker, [env_ids[at] for at in own], ring.pack(actions, own, self.dumps))
            for worker, own in self.positions(env_ids).items()
        ]

    def pickled_resets(self, arguments: Sequence[Mapping[str, Any] | None]) -> list[bytes | None]:
        what = "an argument of reset"
        return [
            None if own is None else RESTORED if own is SHOW_ROW else self.dumps(dict(own), what)
            for own in arguments
        ]

    def each_once(self, values: Sequence[object], what: str) -> list[bytes]:
        """Pickle values, of which many may be one object."""
        pickled = {key: self.dumps(x, what) for key, x in {id(x): x for x in values}.items()}
        return [pickled[id(each)] for each in values]

    def resets(self, env_ids: Sequence[int], pickled: list[bytes | None]) -> Shares:
        return [
            (worker, [env_ids[at] for at in own], [pickled[at] for at in own])
            for worker, own in self.positions(env_ids).items()
        ]

    def positions(self, env_ids: Sequence[int]) -> dict[int, list[int]]:
        """Return, for each worker, the positions of its envs in `env_ids`."""
        shares: dict[int, list[int]] = {}
        for position, env_id in enumerate(env_ids):
            shares.setdefault(self._worker_of[env_id], []).append(position)
        return shares
