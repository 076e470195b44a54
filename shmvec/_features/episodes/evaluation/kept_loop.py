"""The event loop on which `evaluate` awaits. It is kept, as a policy's client binds itself to one.

Loop rule: each thread has its own, or takes over that of one that has ended. A loop is kept only
once its evaluation has ended, so that none can go on during a later one. The tasks that a client
has started stay on it until the exit. It is never made a thread's current loop.
"""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import ctypes
import os
import signal
import threading
from collections.abc import Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

_CANCEL_SECONDS = 10.0  # for an evaluation to end
_TIDY_SECONDS = 1.0


class _Idle(NamedTuple):
    loop: asyncio.AbstractEventLoop
    tasks: set[asyncio.Task[object]]  # Python 3.14 lists none in a child, and not all once it runs


_idle: dict[threading.Thread, _Idle] = {}


def run(evaluation: Coroutine[object, object, None]) -> None:
    loop = _take()
    task = loop.create_task(evaluation)
    try:
        with _own_threads(loop), _cancelled_by_ctrl_c(task):
            try:
                _run_until_done(task)
            finally:
                if task.cancel():  # a second Ctrl-C, or a handler's error, has stopped the loop
                    _run_until_done(loop.create_task(asyncio.wait([task], timeout=_CANCEL_SECONDS)))
        task.result()
    finally:
        if task.done():
            _ = task.cancelled() or task.exception()  # or asyncio would log it after an interrupt
            _idle[threading.current_thread()] = _Idle(loop, asyncio.all_tasks(loop))
        else:
            loop.close()


@atexit.register
def close_all() -> None:
    while _idle:
        loop, tasks = _idle.popitem()[1]
        if not loop.is_closed():
            with contextlib.closing(loop):
                _run_until_done(loop.create_task(_end_tasks(tasks)))


def _take() -> asyncio.AbstractEventLoop:
    ended = [thread for thread in list(_idle) if not thread.is_alive()]
    for thread in (threading.current_thread(), *reversed(ended)):
        if (idle := _idle.pop(thread, None)) is not None and not idle.loop.is_closed():
            return idle.loop
    return asyncio.new_event_loop()


def _run_until_done(task: asyncio.Task[object]) -> None:
    """Unlike `run_until_complete`, it passes over a `stop` that an interrupt has left behind."""
    loop = task.get_loop()
    task.add_done_callback(lambda _: loop.stop())
    while not task.done():
        loop.run_forever()


@contextlib.contextmanager
def _own_threads(loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    """End those of `to_thread` afterwards, or later pools could not fork. Busy ones end later."""
    loop.set_default_executor(executor := ThreadPoolExecutor(thread_name_prefix="asyncio"))
    try:
        yield
    finally:
        (ending := threading.Thread(target=executor.shutdown, daemon=True)).start()
        ending.join(_TIDY_SECONDS)


@contextlib.contextmanager
def _cancelled_by_ctrl_c(task: asyncio.Task[None]) -> Iterator[None]:
    """To raise in the midst of the loop could tear a client. Only a second Ctrl-C does that."""
    is_main = threading.current_thread() is threading.main_thread()
    if not (is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler):
        yield
        return
    was_pressed = False

    def cancel(*_: object) -> None:
        nonlocal was_pressed
        if was_pressed:
            raise KeyboardInterrupt
        was_pressed = True
        task.get_loop().call_soon_threadsafe(task.cancel)

    try:
        signal.signal(signal.SIGINT, cancel)
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is cancel:
            signal.signal(signal.SIGINT, signal.default_int_handler)
    if was_pressed:
        raise KeyboardInterrupt


async def _end_tasks(tasks: set[asyncio.Task[object]]) -> None:
    for task in tasks:
        task.cancel()
    if tasks:
        await asyncio.wait(tasks, timeout=_TIDY_SECONDS)
    await asyncio.get_running_loop().shutdown_asyncgens()


def _disown_in_child() -> None:
    """Never collect them or their tasks here: to close either would change the parent's epoll."""
    while _idle:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(_idle.popitem()[1]))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_in_child)
