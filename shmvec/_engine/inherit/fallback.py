"""Rule 4: where a rule cannot be kept, say so before the first step, with the argument that mends
it. This chooses how to start, and what to try when that fails."""

from __future__ import annotations

import logging
import sys
import warnings
from collections.abc import Callable
from typing import TypeVar

from shmvec._base.errors import (
    FactoryNotPortableError,
    ShmvecError,
    add_note,
    from_signal_handler,
    lost_envs,
)
from shmvec._engine.inherit import forking
from shmvec._engine.inherit.inheritance import Start
from shmvec._engine.inherit.libraries import CannotTellError, LibraryChangedError

_log = logging.getLogger("shmvec")
_Started = TypeVar("_Started")
_PATIENCE_SECONDS = 20.0


class StuckForkError(ShmvecError, TimeoutError):
    def __init__(self) -> None:
        super().__init__(
            "The envs could only be built in a fork of this process, and that made no progress for "
            f"{_PATIENCE_SECONDS:g} s. A fork hangs on what another thread held at that moment, so "
            "build the pool before any thread starts. If the envs are only slow, pass "
            'context="fork".'
        )


def start_by_default(
    attempt: Callable[[Start], _Started], undo: Callable[[_Started], object]
) -> _Started:
    """Fork if that is safe, and else start clean. Only if that fails, fork all the same."""
    reason = forking.reason_to_start_clean()
    if reason is None:
        _log.info("Forking the workers from this process, which is safe now.")
        return attempt(Start("fork", chosen=False))
    _log.info("Starting the workers in a clean interpreter, because %s.", reason)
    if sys.platform != "linux":  # nor is the template forked, once it has imported the envs
        return _start_clean_or_refuse(attempt, Start("spawn", chosen=False), forking.UNSAFE_HERE)
    clean = Start("forkserver", chosen=False)
    unsafe_fork = Start("fork", chosen=False, patience=_PATIENCE_SECONDS)
    try:
        return attempt(clean)
    except CannotTellError as error:
        _log.info("Forking the workers all the same, because %s.", str(error))
        return attempt(unsafe_fork)
    except FactoryNotPortableError as error:
        if isinstance(error, LibraryChangedError) and error.against_fork:
            clean = clean._replace(carries=error.paths)
            return _start_clean_or_refuse(attempt, clean, error.against_fork)
        _warn_of_fork(str(error))
        return attempt(unsafe_fork)
    except Exception as error:
        if not lost_envs(error) or from_signal_handler(error):
            raise
        failure = error
    try:
        started = attempt(unsafe_fork)
    except Exception as error:
        if isinstance(error, StuckForkError):
            add_note(
                failure, 'A second try in a fork made no progress. context="fork" waits longer.'
            )
        raise (error if from_signal_handler(error) else failure) from failure.__cause__
    try:
        _warn_of_fork(f"a factory failed in a clean worker and works in a fork ({failure!r})")
    except BaseException:
        undo(started)
        raise
    return started


def _start_clean_or_refuse(
    attempt: Callable[[Start], _Started], clean: Start, against_fork: str
) -> _Started:
    if clean.carries:
        _log.info("Starting clean again, and sending %s.", ", ".join(map(str, clean.carries)))
    try:
        return attempt(clean)
    except FactoryNotPortableError as error:
        paths = error.paths if isinstance(error, LibraryChangedError) else ()
        if paths and set(paths).isdisjoint(clean.carries):
            clean = clean._replace(carries=clean.carries + paths)
            return _start_clean_or_refuse(attempt, clean, against_fork)
        raise FactoryNotPortableError(
            f"The workers cannot start clean, because {error}. shmvec does not fork them, because "
            f'{against_fork}. Set it up inside the factory and pass context="forkserver", or '
            'pass context="fork" to risk a fork.'
        ) from error


def _warn_of_fork(reason: str) -> None:
    warnings.warn(
        f"shmvec is forking its workers from this process, because {reason}. Forking is unsafe "
        "once threads run; pass context='fork' to choose it without this warning.",
        RuntimeWarning,
        stacklevel=6,
    )
