"""Step an env from its thread, whether or not its methods are `async def`, or give it up."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable

from shmvec._base.envs.layers import StandIn, wrapped_by
from shmvec._engine.core.stepper import Driver
from shmvec._engine.worker.event_loops import EventLoop

_LIBRARIES = ("gymnasium.", "stable_baselines3.")


class Abandoned(BaseException):
    """Unwinds a thread that was given up, past all that would write its row."""

    def __init__(self, driver: Awaited) -> None:
        self.driver = driver


class Tether:
    """Giving-up rule: a thread can be cut loose only while it is inside the env's step or reset.

    It finds out on its way back, under the same lock, and so never touches the ring again.
    """

    def __init__(self, loop: EventLoop) -> None:
        self.loop = loop
        self._lock = threading.Lock()
        self._is_inside = self.is_cut = False

    def enter(self) -> None:
        self._is_inside = True

    def leave(self) -> bool:
        """Return whether it still holds."""
        with self._lock:
            self._is_inside = False
            return not self.is_cut

    def cut(self) -> bool:
        """Return False if the thread has come back by itself."""
        with self._lock:
            self.is_cut = self._is_inside
        if self.is_cut:
            self.loop.cancel()
        return self.is_cut


class Awaited:
    """An env's driver. The outermost `async def` of each method blocks, for plain code above it."""

    def __init__(self, env: Driver, tether: Tether) -> None:
        self._env, self._tether, self._loop = env, tether, tether.loop
        self._is_blocking = {name: self._hide(name) for name in ("reset", "step", "close")}

    def step(self, action: object) -> object:
        return self._tethered("step", functools.partial(self._env.step, action))

    def reset(self, **kwargs: object) -> object:
        return self._tethered("reset", functools.partial(self._env.reset, **kwargs))

    def close(self) -> None:
        self._loop.is_closing = True
        if hasattr(self._env, "close"):
            self._run("close", self._env.close)

    def _tethered(self, name: str, call: Callable[[], object]) -> object:
        self._tether.enter()
        try:
            return self._run(name, call)
        finally:
            if not self._tether.leave():
                raise Abandoned(self)

    def _run(self, name: str, call: Callable[[], object]) -> object:
        return self._loop.result_of(call()) if self._is_blocking[name] else self._loop.run(call)

    def _hide(self, name: str) -> bool:
        if (layer := _async_layer(self._env, name)) is not None:
            with contextlib.suppress(AttributeError):  # it has slots, so it is awaited as it is
                setattr(layer, name, StandIn(blocking, self._loop, getattr(layer, name)))
                return True
        return False


def blocking(
    loop: EventLoop, method: Callable[..., object], /, *args: object, **kwargs: object
) -> object:
    coroutine = method(*args, **kwargs)
    return coroutine if loop.is_inside() else loop.result_of(coroutine)


def refuse_coroutines(env: object) -> None:
    for name in ("reset", "step"):
        if (layer := _async_layer(env, name)) is not None:
            raise TypeError(f"{type(layer).__name__}.{name} is `async def`: pass threaded=True")


def _async_layer(env: object, name: str) -> object:
    """Look beneath libraries' wrappers only, as one of the user's may do the awaiting itself."""
    method = getattr(type(env), name, None)
    if inspect.iscoroutinefunction(method):
        return env
    is_a_librarys = str(getattr(method, "__module__", None)).startswith(_LIBRARIES)
    return _async_layer(wrapped_by(env), name) if is_a_librarys else None
