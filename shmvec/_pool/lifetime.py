"""End a back end exactly once: on request, when its pool is dropped, or when Python exits."""

from __future__ import annotations

import os
import weakref
from typing import Any

from shmvec._pool.startup import CLOSE_GRACE_SECONDS
from shmvec._transport.base import Backend

_pools: weakref.WeakSet[Any] = weakref.WeakSet()


class Lifetime:
    """Ties a back end to its pool, in the process that made them."""

    def __init__(self, pool: Any, backend: Backend) -> None:
        self._backend: Backend | None = backend
        self._finalizer = weakref.finalize(pool, self.close, CLOSE_GRACE_SECONDS)
        _pools.add(pool)

    def close(self, grace: float) -> None:
        if self._backend is not None:
            self._backend.close(grace)
            self._backend = None
            self._finalizer.detach()

    def disown(self) -> None:
        if self._backend is not None:
            self._finalizer.detach()
            self._backend.disown()
            self._backend = None


def _disown_pools() -> None:
    for pool in list(_pools):
        pool.disown()
    _pools.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_pools)
