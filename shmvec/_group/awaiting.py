"""Run an env's `async def` methods, on one event loop that lasts as long as its thread."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any


class EventLoop:
    """The loop is made on first need, as each takes three file descriptors."""

    def __init__(self) -> None:
        self._loop: Any = None

    def build(self, make: Callable[[], Any]) -> Any:
        try:
            return self.result_of(make())
        except RuntimeError as error:
            if self._loop is not None or "no current event loop" not in str(error):
                raise
        self._open()
        return self.result_of(make())

    def result_of(self, value: Any) -> Any:
        if type(value) is tuple or not inspect.isawaitable(value):
            return value
        return self._open().run_until_complete(value)

    def close(self) -> None:
        if self._loop is not None:
            import asyncio

            tasks = asyncio.all_tasks(self._loop)
            for task in tasks:
                task.cancel()
            if tasks:
                self._loop.run_until_complete(asyncio.wait(tasks, timeout=1))
            self._loop.run_until_complete(self._loop.shutdown_asyncgens())
            self._loop.close()

    def _open(self) -> Any:
        if self._loop is None:
            import asyncio  # here, so that other workers never import it

            self._loop = asyncio.new_event_loop()
            asyncio.set_event_loop(self._loop)
        return self._loop


class Awaited:
    """Steps and resets an env, whether or not those are coroutines."""

    def __init__(self, env: Any, loop: EventLoop) -> None:
        self._env, self._result_of = env, loop.result_of

    def step(self, action: Any) -> Any:
        return self._result_of(self._env.step(action))

    def reset(self, **kwargs: Any) -> Any:
        return self._result_of(self._env.reset(**kwargs))
