"""Run an env's `async def` methods, on one event loop that lasts as long as its thread."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

from shmvec._group.building import wrapped_by

_LIBRARIES = ("gymnasium.", "stable_baselines3.")


class EventLoop:
    """The loop is made on first need, as each takes three file descriptors.

    One task awaits all of the env's coroutines, as a context that `reset` enters and `close` leaves
    may belong to its task: context variables do, and so do anyio's cancel scopes.
    """

    def __init__(self) -> None:
        self._loop: Any = None
        self._jobs: Any = None  # the task's queue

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

        outcome = self._open().create_future()
        if self._jobs is None:
            self._jobs = asyncio.Queue()
            self._task = self._loop.create_task(self._await_jobs())  # the loop holds it weakly
        self._jobs.put_nowait((value, outcome))
        result, error = self._loop.run_until_complete(outcome)
        if isinstance(error, asyncio.CancelledError):  # no `Exception`, so it would end the worker
            raise RuntimeError("the env's coroutine was cancelled") from error
        if error is not None:
            raise error
        return result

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

            if self._jobs is not None:
                self._jobs.put_nowait(None)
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

    async def _await_jobs(self) -> None:
        import asyncio

        while True:
            try:
                job = await self._jobs.get()
            except asyncio.CancelledError:
                continue
            if job is None:
                return
            try:
                job[1].set_result((await job[0], None))
            except BaseException as error:
                job[1].set_result((None, error))
            del job  # its result may be large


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
    return _async_layer(wrapped_by(env), name) if is_a_librarys else None


class Awaited:
    """Steps and resets an env, whether or not those are coroutines."""

    def __init__(self, env: Any, loop: EventLoop) -> None:
        self._env, self._result_of = env, loop.result_of

    def step(self, action: Any) -> Any:
        return self._result_of(self._env.step(action))

    def reset(self, **kwargs: Any) -> Any:
        return self._result_of(self._env.reset(**kwargs))
