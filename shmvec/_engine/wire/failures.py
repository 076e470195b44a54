"""Carry an env's exception to the caller with its type, message and traceback."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Sequence
from typing import Any

from gymnasium.error import UnregisteredEnv

from shmvec._base.errors import (
    BadValueError,
    NotPicklableError,
    RemoteTraceback,
    SharedLoopError,
    SnapshotError,
    add_note,
    blame,
    from_signal_handler,
)
from shmvec._base.objects import pickling

suggest_fork = False  # true in a worker that was started clean only because a fork was unsafe
_MISSING_SETUP = (LookupError, NameError, AttributeError, ImportError, OSError, UnregisteredEnv)


class SpentError(Exception):
    """An env has had its episodes, so this reset is for a new process. Its argument is the seed."""


class Failure:
    """An exception that an env raised, in a form that always pickles."""

    def __init__(self, env_id: int, operation: str, error: Exception) -> None:
        self.env_id = env_id
        self.operation = operation
        self.message = _safe_str(error)
        self.summary = f"{type(error).__name__}: {self.message}"
        self.traceback = "".join(traceback.format_exception(error))
        # A value that we refuse is no crash: rebuilding the env would only hide it.
        refusals = BadValueError | NotPicklableError | SnapshotError | SharedLoopError
        self.crashed = not isinstance(error, refusals)
        self.env_intact = isinstance(error, NotPicklableError)
        self.remark: str | None = None
        self.hint = _hint(operation, error)
        self.restarted = False
        self.env_is_gone = False  # with a hung thread
        self.is_spent = isinstance(error, SpentError)  # then it is no fault
        self.seed = error.args[0] if self.is_spent else None
        self._error: Exception | None = error
        self._whole: bytes | None = None
        self._classes: list[bytes | None] = []
        self._args: bytes | None = None
        self._attributes: dict[str, bytes | None] = {}

    def __getstate__(self) -> dict[str, Any]:
        error = self._error
        if error is None:
            return self.__dict__
        classes = [cls for cls in type(error).__mro__ if issubclass(cls, Exception)]
        return self.__dict__ | {
            "_error": None,
            "_whole": _try_dumps(error),
            "_classes": [_try_dumps(cls) for cls in classes],
            "_args": _try_dumps(error.args),
            "_attributes": {name: _try_dumps(value) for name, value in vars(error).items()},
        }

    def is_the_callers(self) -> bool:
        """Return whether, in the caller's own process, one of its signal handlers raised this."""
        return self._error is not None and from_signal_handler(self._error)

    def exception(self) -> Exception:
        """Return the exception to raise in the caller."""
        where = f"Raised by env {self.env_id} during {self.operation}"
        error = self._error  # in-process, the original keeps its frames for a debugger
        if error is None:
            error = self._rebuild()
            error.__cause__ = RemoteTraceback(f"{where}:\n\n{self.traceback}")
        add_note(error, f"{where}.")
        for note in filter(None, (self.remark, self.hint)):
            add_note(error, note)
        return error

    def as_note(self) -> str:
        return f"Env {self.env_id} also raised during {self.operation}: {self.summary}"

    def _rebuild(self) -> Exception:
        # Unpickling calls the class with `args`, which many constructors refuse or misread.
        whole = _try_loads(self._whole)
        if isinstance(whole, Exception) and _safe_str(whole) == self.message:
            return whole
        for data in self._classes:
            with contextlib.suppress(Exception):
                return self._without_constructor(_try_loads(data))
        return Exception(self.message)

    def _without_constructor(self, cls: type[Exception]) -> Exception:
        error = self._instance(cls)
        if _safe_str(error) == self.message:
            return error
        # Its `__str__` needs something that stayed behind.
        message = self.message
        members = {"__str__": lambda _: message, "__module__": cls.__module__}
        return self._instance(type(cls.__name__, (cls,), members))

    def _instance(self, cls: type[Exception]) -> Exception:
        error = cls.__new__(cls)
        error.args = _try_loads(self._args) or (self.message,)
        vars(error).update({name: _try_loads(data) for name, data in self._attributes.items()})
        return error


def combine(failures: Sequence[Failure]) -> Exception:
    """Return the lowest env's exception, with the others as notes."""
    first, *others = sorted(failures, key=lambda failure: failure.env_id)
    error = first.exception()
    for other in others:
        add_note(error, other.as_note())
    return blame(error, [first.env_id, *(other.env_id for other in others)])


def _hint(operation: str, error: Exception) -> str | None:
    if type(error).__name__ == "BdbQuit":
        return "A worker has no terminal. To debug an env, pass num_workers=0."
    missing = isinstance(error, _MISSING_SETUP) or "NoneType" in _safe_str(error)
    if suggest_fork and missing and operation in ("construction", "reset", "step"):
        return (
            "This worker did not inherit what your process has set up, such as patched modules or "
            'open files. If the env needs that, pass context="fork".'
        )
    return None


def _safe_str(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<the exception's __str__ failed>"


def _try_dumps(value: object) -> bytes | None:
    try:
        return pickling.dumps(value, "", to_caller=True)
    except NotPicklableError:
        return None


def _try_loads(data: bytes | None) -> Any:  # noqa: ANN401 - as `pickle.loads`
    try:
        return None if data is None else pickling.loads(data)
    except Exception:
        return None
