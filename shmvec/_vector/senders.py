"""What `ready` does while too few envs are in flight: wait, unless nothing could send more."""

from __future__ import annotations

import logging
import math
import threading
import time

from shmvec._base.errors import NotInFlightError
from shmvec._base.source import Source

_WARN_AFTER_SECONDS = 5.0


class Shortage:
    """Sender rule: any other task, callback or thread may send, as may what we cannot see."""

    def __init__(self, source: Source, k: int) -> None:
        self._source, self._k = source, k
        self._warn_at = time.monotonic() + _WARN_AFTER_SECONDS

    def check(self) -> None:
        import asyncio

        if len(asyncio.all_tasks()) > 1 or not self._complaint():
            return
        # In this order, as a thread may send, or leave a callback, just before it ends.
        if not (_has_threads() or _may_have_callbacks()) and (complaint := self._complaint()):
            raise NotInFlightError(f"{complaint}, callback or thread that could send more")
        if time.monotonic() > self._warn_at and (complaint := self._complaint()):
            self._warn_at = math.inf
            logging.getLogger("shmvec").warning(f"{complaint}. It awaits a callback or a thread.")

    def _complaint(self) -> str | None:
        coming = len(self._source.in_flight())
        if coming >= (1 if self._source.spec.gives_fewer else self._k):
            return None
        return f"ready({self._k}): only {coming} envs are in flight, and there is no other task"


def _has_threads() -> bool:
    """Those that run our own envs do not count."""
    others = (each for each in threading.enumerate() if each is not threading.current_thread())
    modules = (getattr(vars(each).get("_target"), "__module__", None) for each in others)
    return not all(str(each).startswith("shmvec._engine.") for each in modules)


def _may_have_callbacks() -> bool:
    """Only asyncio's own loop lets us see them, and only by its private names."""
    import asyncio

    if type(loop := asyncio.get_running_loop()) is not asyncio.SelectorEventLoop:
        return True
    state = vars(loop)
    has_timers = not all(each.cancelled() for each in state["_scheduled"])
    has_readers = len(state["_selector"].get_map()) > 1  # one is the loop's own
    return has_timers or has_readers or bool(state["_ready"] or state["_signal_handlers"])
