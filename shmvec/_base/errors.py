"""The errors that shmvec raises itself. An env's own exception keeps its own type."""

from __future__ import annotations

import contextlib
import itertools
import numbers
import signal
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from gymnasium import error as gym_error

_Error = TypeVar("_Error", bound=BaseException)


class ShmvecError(Exception):
    """Base class of every error that shmvec raises itself."""


class _EnvsLostError(ShmvecError):
    def __init__(self, message: str, env_ids: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.env_ids = tuple(env_ids)


class WorkerDiedError(_EnvsLostError, RuntimeError):
    """A worker ended unasked. `env_ids` holds the envs that lived in it."""


class StepTimeoutError(_EnvsLostError):
    """A step or reset outlasted `step_timeout`. `env_ids` holds the env that hung."""


class BadValueError(ShmvecError, ValueError):
    """A value cannot be delivered as it is, and changing it would hide a fault."""


class NotPicklableError(ShmvecError, TypeError):
    """A value cannot travel between processes."""


class FactoryNotPortableError(NotPicklableError):
    """A factory needs something that exists only in the caller's process."""


class SnapshotError(ShmvecError, ValueError):
    """Something cannot be saved, or a snapshot does not fit."""


class SharedLoopError(ShmvecError, RuntimeError):
    """Envs with event loops of their own share something that belongs to one loop."""


class ResourceError(ShmvecError, OSError):
    """The machine or cluster lacks something that the pool needs."""


class ResetNeededError(ShmvecError, gym_error.ResetNeeded):
    """An env's state is unknown to the caller until it is reset."""


class ClosedError(ShmvecError, gym_error.ClosedEnvironmentError):
    """The pool was closed, or belongs to another process."""


class BusyError(ShmvecError, gym_error.AlreadyPendingCallError, ValueError):
    """An env was given work before its last result was received."""

    def __init__(self, message: str, name: str = "send") -> None:
        gym_error.AlreadyPendingCallError.__init__(self, message, name)


class ReentryError(ShmvecError, RuntimeError):
    """A pool was called while another call to it was under way."""


class NotInFlightError(ShmvecError, gym_error.NoAsyncCallError, ValueError):
    """The caller waited for a result that was never asked for."""

    def __init__(self, message: str, name: str = "send") -> None:
        gym_error.NoAsyncCallError.__init__(self, message, name)


class RemoteTraceback(Exception):  # noqa: N818
    """The cause of a re-raised exception: its traceback in the worker, as text."""


def blame(error: _Error, env_ids: Iterable[int], lost: Iterable[int] | None = None) -> _Error:
    """Give an error its `env_ids`. `lost` are all whose rows or episodes it takes, if others."""
    vars(error)["env_ids"] = ids = tuple(env_ids)
    lose(error, ids if lost is None else lost)
    return error


def lose(error: BaseException, env_ids: Iterable[int]) -> None:
    """Say whose rows an error takes, without blaming them."""
    vars(error)["_lost_env_ids"] = tuple(env_ids)


def mark_restarted(error: BaseException) -> None:
    vars(error)["_restarted"] = True


def was_restarted(error: BaseException) -> bool:
    """Return whether the envs that an error blames have been rebuilt, so that a retry may work."""
    return "_restarted" in vars(error)


def lost_envs(error: BaseException) -> tuple[int, ...]:
    """Return the envs whose rows or episodes an error has taken. A mere refusal takes none."""
    return tuple(vars(error).get("_lost_env_ids", vars(error).get("env_ids", ())))


def from_signal_handler(error: BaseException) -> bool:
    """Return whether an error is not that of the code that it came out of, but a handler's."""
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)][1:]
    for number in signal.valid_signals() if codes else ():
        handler: Any = signal.getsignal(number)
        handler = getattr(handler, "func", handler)  # of a partial
        for function in (handler, getattr(handler, "__call__", None)):  # noqa: B004
            if getattr(function, "__code__", None) in codes:
                return True
    return False


@contextlib.contextmanager
def unless_os_refuses() -> Iterator[None]:
    """Suppress an `OSError`, but not a signal handler's, as which a `TimeoutError` would count."""
    try:
        yield
    except OSError as error:
        if from_signal_handler(error):
            raise


def name_envs(env_ids: Iterable[int]) -> str:
    """Return "env 3" or "envs 0, 1, 2" for a message, and a range where a list would be long."""
    ids = sorted(env_ids)
    if len(ids) == 1:
        return f"env {ids[0]}"
    if len(ids) > 8 and ids[-1] - ids[0] == len(ids) - 1:
        return f"envs {ids[0]} to {ids[-1]}"
    more = f" and {len(ids) - 100:,} more" if len(ids) > 100 else ""
    return "envs " + ", ".join(map(str, ids[:100])) + more


def still_in_flight(env_ids: Iterable[int]) -> BusyError:
    return BusyError(
        f"{name_envs(env_ids)}: still busy or in flight; receive the last result first"
    )


@contextlib.contextmanager
def needing_extra(extra: str, module: str) -> Iterator[None]:
    """Turn the absence of an optional package into one line that says what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != module:
            raise
        message = (
            f"{module} is not installed; it comes with the extra: pip install 'shmvec[{extra}]'"
        )
        raise ModuleNotFoundError(message, name=module) from None


def is_number(value: object) -> bool:
    """Return whether an argument is a real number, of Python's or numpy's."""
    return isinstance(value, numbers.Real)


def add_note(error: BaseException, note: str) -> None:
    """Add a note to an exception. Python 3.10 prints no notes, so there it joins the cause."""
    vars(error)["__notes__"] = [*vars(error).get("__notes__", ()), note]
    cause = error.__cause__
    if not hasattr(BaseException, "add_note") and isinstance(cause, RemoteTraceback):
        cause.args = (f"{cause}\n{note}",)


def is_interrupt(error: BaseException) -> bool:
    return not isinstance(error, Exception) or from_signal_handler(error)


def acquire(owned: list[int], function: Callable[..., int], *args: object) -> int:
    """Call a C function and append its result, with no bytecode between them for an interrupt."""
    owned.extend(itertools.starmap(function, [args]))
    return owned[-1]
