"""The actor: one group of envs, behind pickled messages."""

from __future__ import annotations

import pickle
import sys
from typing import Any

from shmvec._group.activity import Activity
from shmvec._group.group import Group
from shmvec._group.registry import install_registrations


class GroupActor:
    def __init__(self, env_ids: range, path: list[str], registrations: bytes) -> None:
        sys.path += [entry for entry in path if entry not in sys.path]
        install_registrations(pickle.loads(registrations))
        self._activity = Activity()
        self._group = Group(env_ids, self._activity)

    def hello(self) -> None:
        """Answers once the actor has been placed and started."""

    def handle(self, request: bytes) -> bytes:
        # Ray passes bytes through untouched, and its own pickling is several times slower.
        return pickle.dumps(self._group.handle(pickle.loads(request)), pickle.HIGHEST_PROTOCOL)

    def activity(self) -> Any:
        return self._activity.read()

    def close(self) -> None:
        self._group.close()
