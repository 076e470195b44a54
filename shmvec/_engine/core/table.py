"""The table of requests: for each env its latest step or reset, and how far that has come."""

from __future__ import annotations

import itertools

import numpy as np

from shmvec._base.trees import Array, Ids
from shmvec._engine.core.words import FAILED, IDLE, OWED, READY, WHOLE_GROUP


class Table:
    """It keeps three arrays, which others may only read. `starts` has the groups' bounds.

    `commands` holds each env's request: its id, slot and flags. `numbers` counts the env's
    requests, so a gap in it shows that a row went astray. `states` is IDLE, OWED, READY or FAILED.
    """

    def __init__(self, starts: Array, commands: Array, numbers: Array, states: Array) -> None:
        self._groups = [range(*bounds) for bounds in itertools.pairwise(starts.tolist())]
        self._commands, self._numbers, self._states = commands, numbers, states
        self._ready: dict[int, None] = {}  # oldest first

    @property
    def in_flight(self) -> int:
        return len(self._states) - self._states.tobytes().count(IDLE)

    @property
    def owed(self) -> int:
        return self._states.tobytes().count(OWED)

    @property
    def ready(self) -> int:
        return len(self._ready)

    def are_idle(self, env_ids: object) -> bool:
        """Return whether these are `Ids` of different envs, all of them idle."""
        if env_ids is None:
            return not self.in_flight
        if type(env_ids) is not np.ndarray or env_ids.ndim != 1 or env_ids.dtype != np.int64:
            return False
        ids = set(env_ids.tolist())
        if ids and (min(ids) < 0 or max(ids) >= len(self._states)):
            return False
        is_plain = env_ids.flags.c_contiguous and env_ids.flags.aligned
        return is_plain and len(ids) == len(env_ids) and not np.count_nonzero(self._states[env_ids])

    def enter(self, command: int, env_ids: Ids) -> None:
        """An env that is in flight already is being asked again for the same row."""
        rows = ... if env_ids is None else env_ids
        self._numbers[rows] += self._states[rows] == IDLE
        self._commands[rows] = command
        self._set_states(env_ids, OWED)

    def accept(self, worker: int, ticket: int) -> None:
        """Make the ticket's rows ready, if they are owed for its request."""
        env_id, command = ticket & WHOLE_GROUP, ticket & ~WHOLE_GROUP
        for each in self._groups[worker] if env_id == WHOLE_GROUP else (env_id,):
            if self._states.item(each) == OWED and self._commands.item(each) == command:
                self._states[each], self._ready[each] = READY, None

    def fail(self, env_ids: Ids) -> None:
        self._set_states(env_ids, FAILED)

    def remove(self, env_ids: Ids) -> None:
        self._set_states(env_ids, IDLE)

    def oldest(self, count: int) -> Array:
        """Return up to `count` envs that are ready."""
        return np.fromiter(itertools.islice(self._ready, count), np.int64)

    def _set_states(self, env_ids: Ids, state: int) -> None:
        self._states[... if env_ids is None else env_ids] = state
        for env_id in list(self._ready) if env_ids is None else env_ids.tolist():
            self._ready.pop(env_id, None)
