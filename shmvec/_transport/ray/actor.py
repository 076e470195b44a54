"""The actor: one group of envs, behind pickled messages."""

from __future__ import annotations

import pickle
import sys

from shmvec._data.messages import Reply
from shmvec._group import activity
from shmvec._group.group import Group
from shmvec._group.registry import install_registrations


class GroupActor:
    def __init__(self, env_ids: range, path: list[str], registrations: bytes) -> None:
        sys.path += [entry for entry in path if entry not in sys.path]
        install_registrations(pickle.loads(registrations))
        self._env_ids = env_ids
        self._mark = activity.new_mark()
        self._replies: list[Reply] = []
        self._group = Group(env_ids, self._mark, self._replies.append)

    def hello(self) -> None:
        """Answers once the actor has been placed and started."""

    def handle(self, request: bytes) -> bytes:
        # Ray passes bytes through untouched, and its own pickling is several times slower.
        self._mark[0] = activity.mark_of(activity.TRANSFER, self._env_ids[0])
        last = self._group.handle(pickle.loads(request))
        self._mark[0] = activity.mark_of(activity.TRANSFER, self._env_ids[0])
        replies = pickle.dumps([*self._replies, last], pickle.HIGHEST_PROTOCOL)
        self._replies.clear()
        return replies

    def activity(self) -> int:
        return self._mark[0]

    def close(self) -> None:
        self._group.close()
