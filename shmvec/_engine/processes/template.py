"""The template process: it imports the envs' packages once, forks the workers and outlives them.

It builds no env, so it can always act. It reports each exit, ends what a worker's envs left
running, and ends everything when the caller closes the pool or dies.
"""

from __future__ import annotations

import dataclasses
import functools
import gc
import mmap
import multiprocessing
import os
import pickle
import selectors
import signal
import socket
import struct
import sys
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from multiprocessing.process import BaseProcess
from typing import Final

from shmvec._engine.inherit import forking
from shmvec._engine.inherit.inheritance import Inheritance
from shmvec._engine.processes import own
from shmvec._engine.processes.children import NUDGE_SECONDS, Child
from shmvec._engine.processes.relay import Routes
from shmvec._engine.processes.server import Control
from shmvec._engine.processes.signals import Shield
from shmvec._engine.processes.worker import Birth, prepare_process, run_worker
from shmvec._engine.transport.shm.wiring import WANTED, Block, Exit, Wiring
from shmvec._engine.wire.messages import Grace
from shmvec._engine.worker.host import Threads
from shmvec._engine.worker.progress import Processes

# One order from the caller: its kind and two numbers.
ORDER: Final = struct.Struct("qdd")
LOOK: Final = 0  # at the WANTED words
CLOSE: Final = 1  # with a `Grace`
REGROUP: Final = 2  # with the number of workers and the limit of descriptors
SPILLS: Final = 3  # with the next workers' spill files, which they need to start
MOST_DESCRIPTORS: Final = 250  # in one order

_MANY = 16  # workers, which together spare more pages than `forget_lookups` copies
_TURN_SECONDS = 0.25  # of forks in a row, which must not hide an exit or the caller's death
_AT_ONCE = Grace(0.0, 0.0)


@dataclasses.dataclass
class Setup:
    """What a template starts from."""

    wiring: Wiring
    inheritance: Inheritance
    threads: Threads | None
    spawn: bool  # whether each worker is a clean interpreter too
    handled_signals: list[int]  # by the caller, which so decides what they mean for the pool
    routes: Routes | None  # for a clean start
    orders: int = -1  # a socket to the caller; each side sees the other's end as end-of-file
    command: Sequence[str] = ()  # starts a clean interpreter at `main`


def main(descriptor: int, *worker: int) -> None:
    """Enter a clean interpreter: as the template, or as a worker if its numbers are given."""
    with open(descriptor, "rb", closefd=False) as file, mmap.mmap(file.fileno(), 0) as content:
        setup: Setup = pickle.loads(content)
    assert setup.inheritance.surroundings is not None
    for inherited in (descriptor, *setup.wiring.passed_on()):
        os.set_inheritable(inherited, False)
    setup.inheritance.surroundings.install_before_imports()
    if worker:
        birth, (regrouped_to, *spills) = Birth(*worker[:4]), worker[4:]
        if regrouped_to:
            setup.wiring.regroup(regrouped_to)
            setup.wiring.adopt_spills(birth.worker, spills)
        os.set_inheritable(birth.lifeline, False)
        Shield(setup.handled_signals, setup.wiring.caller_pid).lower_in_forks()
        _open_inheritance(setup, setup.wiring.wires[birth.worker].env_ids)
        run_worker(birth, setup.wiring, Control(setup.wiring), setup.inheritance, setup.threads)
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
        loaded, opened = len(sys.modules), threading.Event()
        watcher = own.die_with_parent(setup.wiring.caller_pid, until=opened)
        try:
            _open_inheritance(setup, None)
        finally:
            opened.set()
            watcher.join()
        # Rule 1 again, as the imports may have started threads.
        has_imported = len(sys.modules) > loaded and setup.inheritance.preloads
        if sys.platform == "linux" and has_imported and forking.hazard():
            # A fork of the caller has no file to start a clean interpreter from.
            setup.spawn = may_start = setup_file >= 0
    warnings.filterwarnings(
        "ignore", ".*(use of fork|os.fork.. was called)", module="multiprocessing"
    )
    gc.freeze()  # a collection would touch, and so copy, the pages that workers share
    _Template(setup, setup_file, shield, may_start).run()


def _open_inheritance(setup: Setup, env_ids: range | None) -> None:
    setup.inheritance.open(env_ids)
    if setup.routes is not None:
        setup.routes.install(setup.wiring.relay)
    prepare_process()


class _Template:
    def __init__(self, setup: Setup, file: int, shield: Shield, may_start: bool) -> None:
        self._may_start = may_start
        self._setup = setup
        self._shield = shield
        self._wiring = setup.wiring
        self._setup_file = file
        self._blocks: list[Block] = []
        self._started: list[int] = []
        self._add_workers()
        self._regrouped_to = 0
        self._orders = socket.socket(fileno=setup.orders)
        self._grace, self._stuck_at = _AT_ONCE, 0.0
        self._children: dict[int, Child] = {}
        self._closing = False
        self._wakeup = os.pipe()
        self._lifeline = os.pipe()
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
            processes = functools.cache(Processes)  # read only if needed, and once for all
            self._reap(processes)
            timeout = 0.0 if self._start_wanted() else self._send_signals(processes)
        self._orders.detach()  # it closes at our exit, which is what the caller waits for

    def _listen(self, timeout: float) -> None:
        for key, _ in self._selector.select(timeout):
            if key.fd == self._wakeup[0]:
                os.read(key.fd, 4096)
            else:
                self._take_order()
        # A process that the caller forked from C may still hold its end of the socket.
        if os.getppid() != self._wiring.caller_pid:
            self._close(_AT_ONCE)

    def _take_order(self) -> None:
        try:
            data, spills, *_ = socket.recv_fds(self._orders, ORDER.size, MOST_DESCRIPTORS)
        except ConnectionError:
            data = b""
        if not data:
            self._selector.unregister(self._orders)
            self._close(_AT_ONCE)
            return
        kind, *numbers = ORDER.unpack(data)
        if kind == CLOSE:
            self._close(Grace(*numbers))
        elif kind == REGROUP:
            self._regrouped_to = int(numbers[0])
            own.allow_descriptors(int(numbers[1]))
        wiring = self._wiring
        for pair in zip(spills[::2], spills[1::2], strict=True):
            wiring.adopt_spills(len(wiring.spills), pair)
        if kind in (REGROUP, SPILLS) and len(wiring.spills) == self._regrouped_to:
            wiring.regroup(self._regrouped_to)
            self._add_workers()

    def _add_workers(self) -> None:
        self._control = Control(self._wiring)
        self._tally = self._control.tally
        for worker in range(len(self._blocks), len(self._wiring.wires)):
            self._blocks.append(block := self._control.block(worker))
            # Generations that ended under an earlier template are not started again.
            self._started.append(block.last_exit()[0])

    def _close(self, grace: Grace) -> None:
        self._closing, self._grace, self._tally.closing[0] = True, grace, 1
        self._stuck_at = time.monotonic() + grace.stuck
        for child in self._children.values():
            child.stop(grace.stuck)

    def _reap(self, processes: Callable[[], Processes]) -> None:
        codes = {worker: child.process.exitcode for worker, child in self._children.items()}
        for worker, exit_code in codes.items():  # after all exits, so that `processes` has the jobs
            child = self._children[worker]
            if exit_code is None:
                if child.generation != self._blocks[worker].status[WANTED]:
                    child.stop(0.0)
            elif not child.awaits_jobs(self._grace, processes):
                self._children.pop(worker).release()
                self._wiring.unlink_semaphore(worker, child.generation)
                self._report_exit(worker, child.generation, exit_code)
                self._tally.pulse[0] += 1
                # While workers are still ending, the others may only be waiting for a core.
                self._stuck_at = max(self._stuck_at, time.monotonic() + NUDGE_SECONDS)

    def _report_exit(self, worker: int, generation: int, exit_code: int) -> None:
        self._blocks[worker].note_exit(generation, exit_code)
        self._wiring.status_bell.ring()

    def _start_wanted(self) -> bool:
        """Return whether there were any. A replacement waits until the old one can write no more.

        A page that is written between two forks is copied, and the earlier worker has the old one
        to itself. So all that can wait is done after the last fork.
        """
        pid, new = os.getpid(), multiprocessing.get_context("fork").Process
        births = [
            Birth(worker, generation, pid, self._lifeline[0])
            for worker, block in enumerate(self._blocks)
            if (generation := block.status[WANTED]) > self._started[worker]
            and not (self._closing or worker in self._children)
        ]
        if len(births) >= _MANY:
            own.forget_lookups()
        forked: list[tuple[Birth, BaseProcess]] = []
        until = time.monotonic() + _TURN_SECONDS
        for birth in births:
            worker, generation, _, _ = birth
            self._started[worker] = generation
            if not self._may_start:
                self._report_exit(worker, generation, Exit.UNSAFE_TO_FORK)
                continue
            process = new(target=self._become_worker, args=(birth,), name=f"shmvec-worker-{worker}")
            try:
                process.start()
            except OSError as error:
                print(f"shmvec could not start worker {worker}: {error}", file=sys.stderr)
                self._report_exit(worker, generation, Exit.NO_ROOM_TO_FORK)
                break
            forked.append((birth, process))
            # Or each start would ask after every earlier one.
            multiprocessing.process._children.clear()  # type: ignore[attr-defined]  # noqa: SLF001
            if time.monotonic() > until:
                break
        for (worker, generation, _, _), started in forked:
            self._children[worker] = Child(started, generation, self._blocks[worker])
        return bool(births)

    def _send_signals(self, processes: Callable[[], Processes]) -> float:
        """Send the signals that are due, and return how long there is nothing to do."""
        timeout = own.PARENT_CHECK_SECONDS
        for child in self._children.values():
            if self._grace.closing:
                child.allow_for_work(self._grace, self._stuck_at, processes)
            timeout = min(timeout, child.send_signal())
            if self._closing and child.has_time:
                self._tally.pulse[0] += 1
        return timeout

    def _become_worker(self, birth: Birth) -> None:
        os.setpgid(0, 0)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._shield.lower_in_forks()
        for descriptor in (*self._wakeup, self._lifeline[1], self._orders.detach()):
            os.close(descriptor)
        setup = self._setup
        if setup.spawn:
            for descriptor in (self._setup_file, birth.lifeline, *self._wiring.passed_on()):
                os.set_inheritable(descriptor, True)
            # These have come since the setup was written.
            later = self._regrouped_to, *self._wiring.spills[birth.worker]
            numbers = self._setup_file, *birth, *later
            os.execv(setup.command[0], [*setup.command, *map(str, numbers)])
        run_worker(birth, setup.wiring, self._control, setup.inheritance, setup.threads)
