"""Run an env's `async def` methods, on one event loop that lasts as long as its thread."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import gymnasium

_LIBRARIES = ("gymnasium.", "stable_baselines3.")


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
        import asyncio

        try:
            return self._open().run_until_complete(value)
        except asyncio.CancelledError as error:  # it is no `Exception`, so it would end the worker
            raise RuntimeError("the env's coroutine was cancelled") from error

    def hide_coroutines(self, env: Any) -> None:
        """Make the outermost `async def` of each method block, for the plain code above it."""
        for name in ("reset", "step", "close"):
            if (layer := _async_layer(env, name)) is not None:
                with contextlib.suppress(AttributeError):  # it has slots, and `Awaited` will do
                    setattr(layer, name, functools.partial(self._run, getattr(layer, name)))

    def _run(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        coroutine = method(*args, **kwargs)
        by_the_env = self._loop is not None and self._loop.is_running()
        return coroutine if by_the_env else self.result_of(coroutine)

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


def refuse_coroutines(env: Any) -> None:
    for name in ("reset", "step"):
        if (layer := _async_layer(env, name)) is not None:
            raise TypeError(f"{type(layer).__name__}.{name} is `async def`: pass threaded=True")


def _async_layer(env: Any, name: str) -> Any:
    """Look beneath libraries' wrappers only, as one of the user's may do the awaiting itself."""
    method = getattr(type(env), name, None)
    if inspect.iscoroutinefunction(method):
        return env
    is_a_librarys = str(getattr(method, "__module__", None)).startswith(_LIBRARIES)
    if is_a_librarys and isinstance(env, gymnasium.Wrapper):
        return _async_layer(vars(env).get("env"), name)
    return None


class Awaited:
    """Steps and resets an env, whether or not those are coroutines."""

    def __init__(self, env: Any, loop: EventLoop) -> None:
        self._env, self._result_of = env, loop.result_of

    def step(self, action: Any) -> Any:
        return self._result_of(self._env.step(action))

    def reset(self, **kwargs: Any) -> Any:
        return self._result_of(self._env.reset(**kwargs))
