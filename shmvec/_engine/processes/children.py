"""In the template: see that each worker ends in time, and with it all that its envs started.

Closing rule: an env inside its own `close`, and any job that this starts, are left alone for as
long as they make progress. A worker at anything else is nudged, terminated and killed.
"""

from __future__ import annotations

import contextlib
import math
import os
import signal
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Final

from shmvec._engine.transport.shm.wiring import CLOSE_BEGAN, Block
from shmvec._engine.wire.messages import Grace
from shmvec._engine.worker import activity
from shmvec._engine.worker.progress import Patience, Processes

# After the grace: seconds for the envs to close when nudged, then for SIGTERM to work.
NUDGE_SECONDS: Final = 0.8
TERMINATE_SECONDS: Final = 0.4


class Child:
    """A worker, and once that has exited, the jobs that its envs' `close` left at work."""

    def __init__(self, process: BaseProcess, generation: int, block: Block) -> None:
        assert process.pid is not None
        self.process, self.pid, self.generation = process, process.pid, generation
        self._block = block
        self._nudge_at = math.inf
        self._signals: list[tuple[float, int]] = []  # when, and which
        self._closing: list[int] = []  # the marks of the envs that were last seen closing
        self._patience = Patience(0.0)
        self._has_exited = False

    def stop(self, seconds: float) -> None:
        nudge = time.monotonic() + seconds
        if nudge < self._nudge_at:
            self._nudge_at = nudge
            self._signals = [
                (nudge, signal.SIGUSR2),
                (nudge + NUDGE_SECONDS, signal.SIGTERM),
                (nudge + NUDGE_SECONDS + TERMINATE_SECONDS, signal.SIGKILL),
            ]

    def allow_for_work(self, grace: Grace, stuck_at: float, now: Callable[[], Processes]) -> None:
        """Start the clock again at progress, as each env begins to close, and after the last."""
        if self._has_exited:
            return
        closing, moment = self._block.closing(), time.monotonic()
        if closing != self._closing:
            self._closing, self._patience = closing, Patience(grace.closing if closing else 0.0)
            self._restart(max(stuck_at - moment, NUDGE_SECONDS))
        elif self._patience.lasts(lambda: now().family_of(self.pid)):
            self._restart(NUDGE_SECONDS)
        elif not closing and moment < self._nudge_at < stuck_at:
            self._restart(stuck_at - moment)

    @property
    def has_time(self) -> bool:
        """False once it has been killed."""
        return self._has_exited or bool(self._signals)

    def send_signal(self) -> float:
        """Send one if it is due, and return the seconds until the next."""
        if self._has_exited or not self._signals:
            return math.inf
        if self._signals[0][0] <= time.monotonic():
            os.kill(self.pid, self._signals.pop(0)[1])  # unreaped, so still ours
        return max(self._signals[0][0] - time.monotonic(), 0.0) if self._signals else math.inf

    def awaits_jobs(self, grace: Grace, now: Callable[[], Processes]) -> bool:
        """After its exit: return whether the processes that its envs left may go on."""
        began = self._block.status[CLOSE_BEGAN]
        if not (began and self.process.exitcode == 0 and self._signal_group(0)):
            return False
        if not self._has_exited and grace.closing:
            self._patience = Patience(grace.closing)
            self._restart(grace.stuck)
        self._has_exited, is_in_time = True, time.monotonic() < self._nudge_at
        if not (jobs := now().jobs_of(self.pid, self.pid, began)):
            return is_in_time and bool(now().family_of(self.pid))  # as an encoder, now at its end
        if self._patience.lasts(lambda: jobs) if grace.closing else is_in_time:
            return True
        self._block.states[:] = bytes([activity.OPEN]) * len(self._block.states)
        return False

    def release(self) -> None:
        self._signal_group(signal.SIGKILL)  # whatever its envs left running
        self.process.close()

    def _restart(self, seconds: float) -> None:
        self._nudge_at = math.inf
        self.stop(seconds)

    def _signal_group(self, number: int) -> bool:
        with contextlib.suppress(OSError):
            os.killpg(self.pid, number)
            return True
        return False
