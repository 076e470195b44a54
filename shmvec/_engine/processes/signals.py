"""A scheduler may signal the whole job. If the caller handles that signal, the pool must go on."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from pathlib import Path

from shmvec._base.objects.script import TIMER_SIGNALS

# Scripts often set handlers for these only once they have their envs.
_FROM_SCHEDULERS = {signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP}


def with_handlers() -> list[int]:
    return [int(each) for each in signal.valid_signals() if callable(signal.getsignal(each))]


class Shield:
    """It sets handlers, as SIG_IGN would pass to the programs that envs start."""

    def __init__(self, handled: list[int], caller_pid: int) -> None:
        self._handled, self._caller_pid = {*handled, *with_handlers(), signal.SIGINT}, caller_pid
        fatal = {each for each in _FROM_SCHEDULERS if signal.getsignal(each) == signal.SIG_DFL}
        # A timer is meant for the process that set it, so an inherited handler stays.
        timers = {each for each in TIMER_SIGNALS if callable(signal.getsignal(each))}
        self._before = {
            number: signal.signal(number, self._on_signal)
            for number in (self._handled | fatal) - timers
        }
        self._forking = threading.local()

    def lower_in_forks(self) -> None:
        """In a worker: an env must be able to end a child of its own by a signal."""
        os.register_at_fork(
            before=self._block, after_in_parent=self._unblock, after_in_child=self._lower
        )

    def _on_signal(self, number: int, _: object) -> None:
        if number not in self._handled and not _catches(self._caller_pid, number):
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)

    def _block(self) -> None:
        """Python forgets a signal that reaches its handler while the child is starting."""
        self._forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._before)

    def _unblock(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._forking.mask)

    def _lower(self) -> None:
        for number, handler in self._before.items():
            if signal.getsignal(number) == self._on_signal:
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
        self._unblock()


def _catches(pid: int, number: int) -> bool:
    with contextlib.suppress(OSError, IndexError):  # only Linux tells
        caught = Path(f"/proc/{pid}/status").read_bytes().split(b"\nSigCgt:")[1].split()[0]
        return bool(int(caught, 16) >> (number - 1) & 1)
    return False
