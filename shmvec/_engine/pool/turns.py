"""Let a pool serve one call at a time, and end it once: on request, when dropped, or at exit.

Turn rule: a call takes the turn by putting a token into an empty dict, which is atomic. It gives
it back in two places, one after the other, so that no interrupt can leave it taken.
"""

from __future__ import annotations

import atexit
import dataclasses
import functools
import os
import threading
import time
import warnings
import weakref
from collections.abc import Callable
from typing import NoReturn, Protocol, TypeVar, cast

from shmvec._base.errors import BusyError, ReentryError, name_envs
from shmvec._engine.pool.drives import Drive
from shmvec._engine.pool.line import Line
from shmvec._engine.transport.base import CutOff, Transport
from shmvec._engine.wire.messages import Grace

_Method = TypeVar("_Method", bound=Callable[..., object])
_open: weakref.WeakSet[Turns] = weakref.WeakSet()


@dataclasses.dataclass(frozen=True)
class Begun:
    """A request that awaits its `finish`."""

    name: str
    request: object  # only if it could not be sent yet
    handle: object = None  # once it has been
    timed_out: bool = False  # then it may be waited for again, or be dropped by another call
    drive: Drive | None = None


class _HasTurns(Protocol):
    turns: Turns


def operation(method: _Method, *, at_any_time: bool = False) -> _Method:
    """Run a method in its own turn, on sound bookkeeping. It takes no keywords."""

    @functools.wraps(method)
    def in_turn(pool: _HasTurns, *args: object) -> object:
        turns, token = pool.turns, [threading.get_ident()]
        turn, line = turns.holder, turns.line
        try:
            try:
                if turn.setdefault(0, token) is not token:
                    turns.refuse()
                if line.working or line.closed_because or (turns.begun and not at_any_time):
                    turns.prepare(at_any_time)
                result = method(pool, *args)
                line.working = False
                return result
            finally:
                if 0 in turn and turn[0] is token:
                    del turn[0]
        finally:
            if 0 in turn and turn[0] is token:
                del turn[0]
            if turns.is_left_to_release and not turn:
                turns.close(0.0, asked=False)

    return cast(_Method, in_turn)


def operation_at_any_time(method: _Method) -> _Method:
    """The same, but also while a request awaits its `finish`."""
    return operation(method, at_any_time=True)


class Turns:
    """`on_close` has its pool let go of the ring."""

    def __init__(self, line: Line) -> None:
        self.line = line
        self.holder: dict[int, list[int]] = {}
        self.begun: Begun | None = None
        self.is_left_to_release = False
        self.on_close: weakref.WeakMethod[Callable[[], None]] | None = None
        self._transport: Transport | None = line.transport
        self._finalizer = weakref.finalize(self, _end, line.transport)
        self._finalizer.atexit = False  # a daemon thread may be inside the pool by then
        _open.add(self)

    def refuse(self) -> NoReturn:
        if self.line.closed_because:
            self.line.start_afresh()
        here = self.holder.get(0) == [threading.get_ident()]
        other = "beneath this signal handler or callback" if here else "in another thread"
        raise ReentryError(
            f"a vector env serves one call at a time, and one is under way {other}. Only "
            "close() may be called meanwhile."
        )

    def prepare(self, at_any_time: bool) -> None:
        drive = self.begun and self.begun.drive
        if drive and not drive.is_wanted():
            self.line.working = True
        if self.line.working or self.line.closed_because:
            self.begun = None
            self.line.start_afresh()
        if self.begun and not at_any_time:
            if drive:
                raise BusyError(drive.refusal, drive.name)
            if not self.begun.timed_out:
                name = self.begun.name
                message = f"a call to `{name}_async` is pending: call `{name}_wait` first"
                raise BusyError(message, name)
            self.begun = None

    def close(self, timeout: float | None, asked: bool) -> None:
        """A call under way in another thread, or beneath this one, ends too.

        Only the holder of the turn may free what a call uses. If that cannot be us, we stop the
        workers and leave the rest to it.
        """
        line, turn, token = self.line, self.holder, [threading.get_ident()]
        grace, first = Grace.of(timeout), not line.closed_because
        line.closed_because = line.closed_because or "it was closed"
        line.sleepers.rouse()
        patience = time.monotonic() + Grace.of(None).stuck
        try:
            while (holder := turn.setdefault(0, token)) is not token:
                if not first or self._transport is None:
                    return
                self._transport.wake()
                if holder == token or time.monotonic() > patience:
                    self._transport.stop(grace)
                    self.is_left_to_release, first, asked = True, False, False
                    grace = Grace.of(0.0)
                time.sleep(0.001)
            self.is_left_to_release = False
            self._release(grace, asked)
        finally:
            if 0 in turn and turn[0] is token:
                del turn[0]

    def disown(self) -> None:
        self.line.closed_because = "it belongs to the process that this one was forked from"
        if self._transport is not None:
            self._finalizer.detach()
            self._transport.disown()
            self._transport = None

    def _release(self, grace: Grace, asked: bool) -> None:
        if self.on_close is not None and (let_go := self.on_close()) is not None:
            let_go()
        if self._transport is not None and hasattr(self.line, "transport"):
            self.line.cancel_job()
        for name in ("transport", "inbox", "history"):
            vars(self.line).pop(name, None)
        self.line.ledger.remove(None)
        if (transport := self._transport) is not None:
            cut_off = transport.close(grace)
            self._transport = None
            self._finalizer.detach()
            _warn(cut_off, asked)


def _end(transport: Transport) -> None:
    _warn(transport.close(Grace.of(None)), asked=False)


def _warn(cut_off: CutOff, asked: bool) -> None:
    """Work that is interrupted gets a warning only if the close was `asked` for."""
    interrupted, unclosed = cut_off
    parts = [f"the work of {name_envs(interrupted)} was interrupted"] * bool(interrupted and asked)
    parts += [f"{name_envs(unclosed)} did not finish closing"] * bool(unclosed)
    if parts:
        text = f"When the pool closed, {' and '.join(parts)}. close(timeout=...) gives more time."
        warnings.warn(text, RuntimeWarning, stacklevel=6)


@atexit.register
def _close_all() -> None:
    for turns in list(_open):
        turns.close(None, asked=False)


def _disown_all() -> None:
    for turns in list(_open):
        turns.disown()
    _open.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
