"""The template process: it imports the envs' packages once, forks the workers and outlives them.

It builds no env, so it can always act. It reports each exit, ends what a worker's envs left
running, and ends everything when the caller closes the pool or dies.
"""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import math
import mmap
import multiprocessing
import os
import pickle
import selectors
import signal
import struct
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from typing import Any, Final

from shmvec._data.messages import Grace
from shmvec._inherit import forking
from shmvec._inherit.inheritance import Inheritance
from shmvec._processes import own
from shmvec._processes.relay import Routes
from shmvec._processes.signals import Shield
from shmvec._processes.worker import run_worker
from shmvec._transport.base import Threads
from shmvec._transport.shm.wiring import (
    EXIT,
    UNSAFE_TO_FORK,
    WANTED,
    Block,
    Tally,
    Wiring,
    exit_word,
    read_exit_word,
)

# One order from the caller: a `Grace` with which to close, or LOOK to read the WANTED words.
ORDER: Final = struct.Struct("dd")
LOOK: Final = Grace(-1.0, 0.0)
AT_ONCE: Final = Grace(0.0, 0.0)
# After the grace: seconds for the envs to close when nudged, then for SIGTERM to work.
NUDGE_SECONDS: Final = 0.8
TERMINATE_SECONDS: Final = 0.4

_CALLER_CHECK_SECONDS = 0.2


@dataclasses.dataclass
class Setup:
    """What a template starts from."""

    wiring: Wiring
    orders: int  # a socket to the caller; each side sees the other's end as end-of-file
    command: list[str]  # starts a clean interpreter at `main`
    spawn: bool  # whether each worker is a clean interpreter too
    inheritance: Inheritance
    threads: Threads | None
    handled_signals: list[int]  # by the caller, which so decides what they mean for the pool
    routes: Routes | None  # for a clean start


def main(descriptor: int, *worker: int) -> None:
    """Enter a clean interpreter: as the template, or as a worker if its numbers are given."""
    with open(descriptor, "rb", closefd=False) as file, mmap.mmap(file.fileno(), 0) as content:
        setup: Setup = pickle.loads(content)
    assert setup.inheritance.surroundings is not None
    for inherited in (descriptor, *setup.wiring.passed_on()):
        os.set_inheritable(inherited, False)
    setup.inheritance.surroundings.install_before_imports()
    if worker:
        index, generation, template_pid, lifeline = worker
        os.set_inheritable(lifeline, False)
        Shield(setup.handled_signals, setup.wiring.caller_pid).lower_in_forks()
        _open_inheritance(setup, setup.wiring.wires[index].env_ids)
        run_worker(
            setup.wiring,
            index,
            generation,
            template_pid,
            lifeline,
            setup.inheritance,
            setup.threads,
        )
    else:
        run_template(setup, descriptor)
        os._exit(0)


def run_template(setup: Setup, setup_file: int) -> None:
    # A group of its own keeps the terminal's Ctrl-C, which is meant for the caller, away from it.
    os.setpgid(0, 0)
    shield = Shield(setup.handled_signals, setup.wiring.caller_pid)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # printing from a background group is fine
    signal.signal(signal.SIGTTIN, signal.SIG_IGN)  # reading the terminal fails, and stops nobody
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    own.name_process("shmvec-template")
    multiprocessing.current_process().daemon = False  # envs may start processes
    for name in [name for name in os.environ if name.startswith(("OMPI_", "PMI_"))]:
        del os.environ[name]  # or an env that uses MPI would pose as the caller's rank
    may_start = True
    if not setup.spawn:
        loaded = len(sys.modules)
        with _ending_with(setup.wiring.caller_pid):
            _open_inheritance(setup, None)
        # Rule 1 again, as the imports may have started threads.
        if (
            sys.platform == "linux"
            and len(sys.modules) > loaded
            and setup.inheritance.preloads
            and forking.hazard()
        ):
            setup.spawn = may_start = (
                setup_file >= 0
            )  # a fork has nothing to start a clean one from
    warnings.filterwarnings(
        "ignore", ".*(use of fork|os.fork.. was called)", module="multiprocessing"
    )
    gc.freeze()  # a collection would touch, and so copy, the pages that workers share
    _Template(setup, setup_file, shield, may_start).run()


def _open_inheritance(setup: Setup, env_ids: range | None) -> None:
    setup.inheritance.open(env_ids)
    if setup.routes is not None:
        setup.routes.install(setup.wiring.relay)


@contextlib.contextmanager
def _ending_with(caller_pid: int) -> Iterator[None]:
    """Notice the caller's death meanwhile."""

    def watch() -> None:
        while not done.wait(_CALLER_CHECK_SECONDS):
            if os.getppid() != caller_pid:
                os.killpg(0, signal.SIGKILL)

    done, watcher = threading.Event(), threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


@dataclasses.dataclass
class _Child:
    process: Any
    generation: int
    nudge_at: float = math.inf
    signals: list[tuple[float, int]] = dataclasses.field(default_factory=list)  # when, and which
    closing: Any = None  # the marks of the envs that were last seen closing

    def stop(self, seconds: float) -> None:
        nudge = time.monotonic() + seconds
        if nudge < self.nudge_at:
            self.nudge_at = nudge
            self.signals = [
                (nudge, signal.SIGUSR2),
                (nudge + NUDGE_SECONDS, signal.SIGTERM),
                (nudge + NUDGE_SECONDS + TERMINATE_SECONDS, signal.SIGKILL),
            ]

    def allow_for(self, closing: list[int], grace: Grace, stuck_at: float) -> None:
        """Start the clock again as each env begins to close, and once the last is done."""
        if closing != (self.closing or []):
            self.closing, self.nudge_at = closing, math.inf
            self.stop(grace.closing if closing else max(stuck_at - time.monotonic(), NUDGE_SECONDS))


class _Template:
    def __init__(self, setup: Setup, file: int, shield: Shield, may_start: bool) -> None:
        self._may_start = may_start
        self._setup = setup
        self._shield = shield
        self._wiring = wiring = setup.wiring
        self._setup_file = file
        control = mmap.mmap(wiring.control, wiring.control_bytes)
        self._tally = Tally(control, len(wiring.wires))
        self._blocks = [Block(control, wire) for wire in wiring.wires]
        self._status = [block.status for block in self._blocks]
        self._grace, self._stuck_at = AT_ONCE, 0.0
        # Generations that ended under an earlier template are not started again.
        self._started = [read_exit_word(status[EXIT])[0] for status in self._status]
        self._children: dict[int, _Child] = {}
        self._closing = False
        self._wakeup = os.pipe()
        self._lifeline = os.pipe()  # never written: its end tells the workers of ours
        os.set_blocking(self._wakeup[1], False)
        signal.set_wakeup_fd(self._wakeup[1], warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._selector = selectors.PollSelector()  # it has no descriptor for workers to inherit
        self._selector.register(self._wakeup[0], selectors.EVENT_READ)
        self._selector.register(setup.orders, selectors.EVENT_READ)

    def run(self) -> None:
        timeout = 0.0
        while self._children or not self._closing:
            self._listen(timeout)
            self._reap()
            # One start for each turn, so that a long start-up cannot hide the caller's death.
            timeout = 0.0 if self._start_one() else self._send_signals()

    def _listen(self, timeout: float) -> None:
        for key, _ in self._selector.select(timeout):
            try:
                data = os.read(key.fd, ORDER.size * 512)
            except ConnectionError:
                data = b""
            if key.fd == self._wakeup[0]:
                continue
            if not data:
                self._selector.unregister(key.fd)
                self._close(AT_ONCE)
            for grace in map(Grace._make, ORDER.iter_unpack(data)):
                if grace != LOOK:
                    self._close(grace)
        # A process that the caller forked from C may still hold its end of the socket.
        if os.getppid() != self._wiring.caller_pid:
            self._close(AT_ONCE)

    def _close(self, grace: Grace) -> None:
        self._closing, self._grace, self._tally.closing[0] = True, grace, 1
        self._stuck_at = time.monotonic() + grace.stuck
        for child in self._children.values():
            child.stop(grace.stuck)

    def _reap(self) -> None:
        for worker, child in list(self._children.items()):
            exit_code = child.process.exitcode
            if exit_code is None:
                if child.generation != self._status[worker][WANTED]:
                    child.stop(0.0)
                continue
            with contextlib.suppress(OSError):
                os.killpg(child.process.pid, signal.SIGKILL)  # whatever its envs left running
            child.process.close()
            del self._children[worker]
            self._wiring.unlink_semaphore(worker, child.generation)
            self._report_exit(worker, child.generation, exit_code)

    def _report_exit(self, worker: int, generation: int, exit_code: int) -> None:
        self._status[worker][EXIT] = exit_word(generation, exit_code)
        self._wiring.status_bell.ring()

    def _start_one(self) -> bool:
        """Start a wanted worker. A replacement waits until the old one can write no more."""
        for worker, status in enumerate(self._status):
            generation = status[WANTED]
            if self._closing or worker in self._children or generation <= self._started[worker]:
                continue
            self._started[worker] = generation
            if not self._may_start:
                self._report_exit(worker, generation, UNSAFE_TO_FORK)
                return True
            process = multiprocessing.get_context("fork").Process(
                target=self._become_worker,
                args=(worker, generation, os.getpid()),
                name=f"shmvec-worker-{worker}",
            )
            try:
                process.start()
            except OSError as error:
                print(f"shmvec could not start worker {worker}: {error}", file=sys.stderr)
                self._report_exit(worker, generation, 1)
            else:
                self._children[worker] = _Child(process, generation)
            return True
        return False

    def _send_signals(self) -> float:
        """Send the signals that are due, and return how long there is nothing to do."""
        now, timeout = time.monotonic(), _CALLER_CHECK_SECONDS
        for worker, child in self._children.items():
            if self._grace.closing:
                child.allow_for(self._blocks[worker].closing(), self._grace, self._stuck_at)
            if child.signals and child.signals[0][0] <= now:
                os.kill(child.process.pid, child.signals.pop(0)[1])  # unreaped, so still ours
            if child.signals:
                timeout = min(timeout, max(child.signals[0][0] - now, 0.0))
        return timeout

    def _become_worker(self, worker: int, generation: int, template_pid: int) -> None:
        os.setpgid(0, 0)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._shield.lower_in_forks()
        for descriptor in (*self._wakeup, self._lifeline[1], self._setup.orders):
            os.close(descriptor)
        lifeline = self._lifeline[0]
        if self._setup.spawn:
            for descriptor in (self._setup_file, lifeline, *self._wiring.passed_on()):
                os.set_inheritable(descriptor, True)
            numbers = map(str, (self._setup_file, worker, generation, template_pid, lifeline))
            os.execv(self._setup.command[0], [*self._setup.command, *numbers])
        run_worker(
            self._wiring,
            worker,
            generation,
            template_pid,
            lifeline,
            self._setup.inheritance,
            self._setup.threads,
        )
