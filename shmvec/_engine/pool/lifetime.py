"""End a transport exactly once: on request, when its pool is dropped, or when Python exits."""

from __future__ import annotations

import atexit
import os
import warnings
import weakref
from typing import Any

from shmvec._base.errors import name_envs
from shmvec._engine.transport.base import Transport
from shmvec._engine.wire.messages import Grace

_pools: weakref.WeakSet[Any] = weakref.WeakSet()


class Lifetime:
    """Ties a transport to its pool, in the process that made them."""

    def __init__(self, pool: Any, transport: Transport) -> None:
        self._transport: Transport | None = transport
        self._finalizer = weakref.finalize(pool, self.close, Grace.of(None), False)
        self._finalizer.atexit = False  # a daemon thread may be inside the pool by then
        _pools.add(pool)

    def close(self, grace: Grace, asked: bool) -> None:
        """Work that is interrupted gets a warning only if the close was `asked` for."""
        if self._transport is None:
            return
        interrupted, unclosed = self._transport.close(grace)
        self._transport = None
        self._finalizer.detach()
        parts = [f"the work of {name_envs(interrupted)} was interrupted"] * bool(
            interrupted and asked
        )
        parts += [f"{name_envs(unclosed)} did not finish closing"] * bool(unclosed)
        if parts:
            text = (
                f"When the pool closed, {' and '.join(parts)}. close(timeout=...) gives more time."
            )
            warnings.warn(text, RuntimeWarning, stacklevel=4)

    def disown(self) -> None:
        if self._transport is not None:
            self._finalizer.detach()
            self._transport.disown()
            self._transport = None


@atexit.register
def _close_pools() -> None:
    for pool in list(_pools):
        pool.close(asked=False)


def _disown_pools() -> None:
    for pool in list(_pools):
        pool.disown()
    _pools.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_pools)
