"""Await an env's coroutines from its thread: on a loop of its own, or on its worker's one loop.

One task awaits all of an env's coroutines, as a context that `reset` enters and `close` leaves may
belong to its task: context variables do, and so do anyio's cancel scopes. asyncio is imported late,
so that other workers never import it.
"""

from __future__ import annotations

import abc
import contextlib
import inspect
import queue
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

from shmvec._engine.worker.loop_sharing import Guard

if TYPE_CHECKING:
    import asyncio

_Outcome: TypeAlias = tuple[object, BaseException | None]
_Job: TypeAlias = tuple[Callable[[], object], Callable[[_Outcome], None]]


class EventLoop(abc.ABC):
    """One env's task, as seen from the env's thread."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._jobs: asyncio.Queue[_Job | None] | None = None
        self._task: asyncio.Task[None] | None = None  # the loop holds it weakly
        self.is_closing = False

    @abc.abstractmethod
    def run(self, function: Callable[[], object]) -> object:
        """Run some of the env's code, and await what it returns if that can be awaited."""

    @abc.abstractmethod
    def is_inside(self) -> bool:
        """Return whether the caller is itself running on the loop."""

    def build(self, make: Callable[[], object]) -> object:
        return self.run(make)

    def result_of(self, value: object) -> object:
        if type(value) is tuple or not inspect.isawaitable(value):
            return value
        return self.run(lambda: value)

    def cancel(self) -> None:
        """From any thread."""
        if self._loop is not None and self._task is not None:
            with contextlib.suppress(RuntimeError):  # it has been closed
                self._loop.call_soon_threadsafe(self._task.cancel)

    @abc.abstractmethod
    def close(self) -> None: ...

    def _enqueue(self, job: _Job | None) -> None:
        import asyncio

        assert self._loop is not None
        if self._jobs is None:
            self._jobs = asyncio.Queue()
            self._task = self._loop.create_task(_await_jobs(self._jobs))
        self._jobs.put_nowait(job)


class OwnLoop(EventLoop):
    """It runs on the env's thread, and is made on first need, as it takes three descriptors."""

    def __init__(self) -> None:
        super().__init__()
        self._guard = Guard()

    def run(self, function: Callable[[], object]) -> object:
        value = function()
        if type(value) is tuple or not inspect.isawaitable(value):
            return value
        loop = self._open()
        outcome = loop.create_future()
        self._enqueue((lambda: value, outcome.set_result))
        with self._guard.watching(loop, None if self.is_closing else self.cancel):
            return _unwrapped(loop.run_until_complete(outcome))

    def is_inside(self) -> bool:
        return self._loop is not None and self._loop.is_running()

    def build(self, make: Callable[[], object]) -> object:
        try:
            return self.run(make)
        except RuntimeError as error:
            if self._loop is not None or "no current event loop" not in str(error):
                raise
        self._open()
        return self.run(make)

    def close(self) -> None:
        if self._loop is not None:
            self._enqueue(None)
            _shut(self._loop)

    def _open(self) -> asyncio.AbstractEventLoop:
        if self._loop is None:
            import asyncio

            self._loop = asyncio.new_event_loop()
            asyncio.set_event_loop(self._loop)
            self._guard.install(self._loop)
        return self._loop


class WorkersLoop:
    """The one loop of a worker. It has a thread, so that tasks go on between steps."""

    def __init__(self, on_new_thread: Callable[[], None]) -> None:
        import asyncio

        self.loop = asyncio.new_event_loop()
        self.thread = threading.Thread(
            target=self._run, args=(on_new_thread,), name="shmvec-loop", daemon=True
        )

    def answers(self, seconds: float) -> bool:
        """Return False if something is blocking it."""
        answered = threading.Event()
        self.loop.call_soon_threadsafe(answered.set)
        return answered.wait(seconds)

    def close(self) -> None:
        if self.thread.is_alive():
            with contextlib.suppress(RuntimeError):  # by a second close
                self.loop.call_soon_threadsafe(self.loop.stop)
            self.thread.join(2)
        elif not self.loop.is_closed():
            self.loop.close()

    def _run(self, on_new_thread: Callable[[], None]) -> None:
        import asyncio

        on_new_thread()
        asyncio.set_event_loop(self.loop)
        self.loop.run_forever()
        _shut(self.loop)


class SharedLoop(EventLoop):
    """The env's plain code runs on the worker's loop too, where its coroutines' objects live."""

    _loop: asyncio.AbstractEventLoop

    def __init__(self, shared: WorkersLoop) -> None:
        super().__init__()
        self._loop, self._thread = shared.loop, shared.thread
        self._outcomes: queue.SimpleQueue[_Outcome] = queue.SimpleQueue()

    def run(self, function: Callable[[], object]) -> object:
        self._loop.call_soon_threadsafe(self._enqueue, (function, self._outcomes.put))
        return _unwrapped(self._outcomes.get())

    def is_inside(self) -> bool:
        return threading.current_thread() is self._thread

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):  # it has been closed
            self._loop.call_soon_threadsafe(self._enqueue, None)


async def _await_jobs(jobs: asyncio.Queue[_Job | None]) -> None:
    import asyncio

    while True:
        try:
            job = await jobs.get()
        except asyncio.CancelledError:
            continue
        if job is None:
            return
        try:
            value = job[0]()
            job[1]((await value if inspect.isawaitable(value) else value, None))
        except GeneratorExit:
            raise
        except BaseException as error:
            job[1]((None, error))
        job = value = None  # they may be large


def _unwrapped(outcome: _Outcome) -> object:
    import asyncio

    result, error = outcome
    if isinstance(error, asyncio.CancelledError):  # no `Exception`, so it would end the worker
        raise RuntimeError("the env's coroutine was cancelled") from error
    if error is not None:
        raise error
    return result


def _shut(loop: asyncio.AbstractEventLoop) -> None:
    import asyncio

    tasks = asyncio.all_tasks(loop)
    for task in tasks:
        task.cancel()
    if tasks:
        loop.run_until_complete(asyncio.wait(tasks, timeout=1))
    loop.run_until_complete(loop.shutdown_asyncgens())
    loop.close()
