"""Let tasks of an event loop wait for a pool, without blocking that loop."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from time import monotonic

from shmvec._base.errors import acquire

_SHORTEST_NAP_SECONDS = 0.001
_LONGEST_NAP_SECONDS = 0.05


class Sleepers:
    """Waking rule: a poll that takes replies rouses the sleepers, and any other arms again."""

    def __init__(self) -> None:
        self.waiting: list[Callable[[], object]] = []
        self._rows, self._quiet_since = 0, 0.0

    def rouse(self) -> None:
        """From any thread."""
        while self.waiting:
            with contextlib.suppress(RuntimeError, IndexError):  # its loop has closed, or a race
                self.waiting.pop()()

    async def sleep(self, doorbell: int | None, longest: float | None, rows: int) -> None:
        """With no doorbell, it naps for a small share of the time since `rows` last grew."""
        import asyncio

        if rows != self._rows:
            self._rows, self._quiet_since = rows, monotonic()
        loop = asyncio.get_running_loop()
        woken = loop.create_future()

        def wake() -> None:
            if not woken.done():
                woken.set_result(None)

        def rouse() -> None:
            loop.call_soon_threadsafe(wake)

        seconds = min(longest or _LONGEST_NAP_SECONDS, _LONGEST_NAP_SECONDS)
        if doorbell is None:
            seconds = min(seconds, _SHORTEST_NAP_SECONDS + (monotonic() - self._quiet_since) / 16)
        owned: list[int] = []
        timer = loop.call_later(seconds, wake)
        try:
            try:
                if doorbell is not None:
                    # A copy, as the pool may be closed meanwhile, and others may sleep too.
                    loop.add_reader(acquire(owned, os.dup, doorbell), wake)
                self.waiting.append(rouse)
                await woken
            finally:
                if owned:
                    loop.remove_reader(owned[0])
        finally:
            if owned:
                os.close(owned[0])
            timer.cancel()
            with contextlib.suppress(ValueError):
                self.waiting.remove(rouse)
