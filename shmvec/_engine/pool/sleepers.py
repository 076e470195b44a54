"""Let tasks of an event loop wait for a pool, without blocking that loop."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from time import monotonic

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
        with contextlib.ExitStack() as stack:
            if doorbell is None:
                seconds = min(
                    seconds, _SHORTEST_NAP_SECONDS + (monotonic() - self._quiet_since) / 16
                )
            else:
                own = os.dup(doorbell)  # the pool may be closed meanwhile, and others may sleep too
                stack.callback(os.close, own)
                loop.add_reader(own, wake)
                stack.callback(loop.remove_reader, own)
            stack.callback(loop.call_later(seconds, wake).cancel)
            self.waiting.append(rouse)
            try:
                await woken
            finally:
                with contextlib.suppress(ValueError):
                    self.waiting.remove(rouse)
