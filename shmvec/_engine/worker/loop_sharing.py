"""Turn envs' use of each other's event loops, on which asyncio would wait for ever, into an error.

Sharing rule: another env's thread may wake a loop, but may leave no work on it. After any sign of
sharing, each env's current or next call is cancelled if it lasts, as it may be waiting for an env
that was refused, or for a task on a loop that is not running.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from shmvec._base.errors import SharedLoopError

if TYPE_CHECKING:
    import asyncio

_CURE = (
    "These envs share an asyncio object, such as a module's client or semaphore, but with "
    'threaded=True each has an event loop of its own. Pass threaded="loop".'
)
_SIGNS_OF_SHARING = ("different event loop", "different loop", "should be used inside a task")
_LEAVE_WORK = ("create_future", "create_task", "call_at", "call_later", "add_reader", "add_writer")
_LEAVE_WORK_PRIVATELY = ("_add_reader", "_add_writer")  # for the transports of asyncio's own loop
_PATIENCE_SECONDS = 1.0
_this_thread = threading.local()


class Guard:
    """Of one env's loop, whichever library's that is."""

    latest: SharedLoopError | None = None  # in the process, as what is shared is a module's

    def __init__(self) -> None:
        self._known = Guard.latest

    def install(self, loop: asyncio.AbstractEventLoop) -> None:
        """On the env's thread."""
        call_soon: Callable[..., object] = loop.call_soon
        wake: Callable[..., object] = loop.call_soon_threadsafe
        _this_thread.loop = loop

        def from_anywhere(*args: object, **kwargs: object) -> object:
            if (own := getattr(_this_thread, "loop", None)) is loop:
                return call_soon(*args, **kwargs)
            if own is not None:
                _note("one env woke a task of another")
            return wake(*args, **kwargs)

        def only_own(method: Callable[..., object]) -> Callable[..., object]:
            def checked(*args: object, **kwargs: object) -> object:
                if getattr(_this_thread, "loop", loop) is not loop:
                    raise _note("one env used the event loop of another")
                return method(*args, **kwargs)

            return checked

        names = [*_LEAVE_WORK, *(name for name in _LEAVE_WORK_PRIVATELY if hasattr(loop, name))]
        vars(loop).update({name: only_own(getattr(loop, name)) for name in names})
        vars(loop)["call_soon"] = from_anywhere

    @contextlib.contextmanager
    def watching(
        self, loop: asyncio.AbstractEventLoop, cancel: Callable[[], None] | None
    ) -> Iterator[None]:
        """Around one call of the env's. With no `cancel`, it may take as long as it likes."""
        cancelled_for = None
        timer: asyncio.TimerHandle

        def look() -> None:
            nonlocal cancelled_for, timer
            timer = loop.call_later(_PATIENCE_SECONDS, look)
            if cancel is not None and Guard.latest is not self._known:
                cancelled_for = Guard.latest
                cancel()

        timer = loop.call_later(_PATIENCE_SECONDS, look)
        try:
            yield
        except RuntimeError as error:
            if any(sign in str(error) for sign in _SIGNS_OF_SHARING):
                raise _note(str(error)) from error
            raise
        finally:
            timer.cancel()
            self._known = Guard.latest
            if cancelled_for is not None:  # also if the env made a result of being cancelled
                raise SharedLoopError(*cancelled_for.args)


def _note(sign: str) -> SharedLoopError:
    Guard.latest = SharedLoopError(f"{sign}. {_CURE}")
    return SharedLoopError(f"{sign}. {_CURE}")  # another, or its traceback would keep the env
