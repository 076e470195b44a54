"""The life of one worker process."""

from __future__ import annotations

import contextlib
import faulthandler
import io
import math
import mmap
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import NamedTuple

from shmvec._base.errors import ShmvecError
from shmvec._base.thread_limits import limit_this_thread
from shmvec._engine.core.words import CANCELLED
from shmvec._engine.processes import own
from shmvec._engine.processes.server import Control, Server
from shmvec._engine.transport.shm.wiring import CLOSE_BEGAN, PID, STARTED, WANTED, Block, Wiring
from shmvec._engine.wire.messages import Grace, Regroup
from shmvec._engine.worker import activity, progress
from shmvec._engine.worker.group import Group
from shmvec._engine.worker.host import Factories, Host, Threads
from shmvec._engine.worker.threads import ThreadedGroup

# How long to wait for threads. The template keeps the real clock.
_UNTIL_NUDGED, _WHEN_NUDGED = Grace(math.inf, 0.0), Grace(0.3, 0.7)


class Birth(NamedTuple):
    worker: int
    generation: int
    template_pid: int
    lifeline: int  # a pipe that is never written, and ends with the template


def prepare_process() -> None:
    """Do what is the same for every worker. A fork keeps it, so a template does it once."""
    _prepare_for_people()
    own.keep_freed_memory()
    with contextlib.suppress(Exception):  # there may be no stderr
        faulthandler.enable(sys.__stderr__ or 2)


def run_worker(
    birth: Birth, wiring: Wiring, control: Control, factories: Factories, threads: Threads | None
) -> None:
    """Serve requests until told to close."""
    worker, generation = birth.worker, birth.generation
    _follow_template(wiring, birth)
    wiring.close(keep=wiring.descriptors_of(worker))
    own.name_process(f"shmvec-w{worker}")
    with _nudged_later():  # an end inside `sem_open` would leave the C library's temporary file
        server = Server(wiring, control, worker, generation)
    block, tally = server.block, server.tally
    block.marks[:] = activity.new_marks(len(block.marks))
    block.states[:] = bytes(len(block.states))
    block.status[PID], block.status[CLOSE_BEGAN] = os.getpid(), 0
    host = Host(
        *(wiring.core, server.port.publish, block.states, {}, {}),
        is_crowded=len(wiring.wires[worker].env_ids) > 1,
        streams=True,
        map_ring=lambda: mmap.mmap(wiring.ring, os.fstat(wiring.ring).st_size),
        free_rows=wiring.free_rows[0],
        factories=factories,
        is_cancelled=lambda request_id: (
            tally.closing[0] != 0 or tally.words[CANCELLED] == request_id
        ),
        on_new_thread=limit_this_thread,
    )
    env_ids, pid = wiring.wires[worker].env_ids, os.getpid()
    group: Group | ThreadedGroup
    if threads is None:
        group = Group(env_ids, block.marks, host)
    else:
        own.allow_descriptors()  # each env may hold a connection and an event loop
        share = threads.share(worker, len(wiring.wires))
        group = ThreadedGroup(env_ids, block.marks, host, server.port.finish, _exit_now, share)
    _close_when_nudged(group, block, lambda: tally.closing[0] or block.status[WANTED] != generation)

    def serve() -> Regroup | None:
        block.status[STARTED] = generation
        wiring.status_bell.ring()
        return server.serve(group)

    try:
        if (regroup := serve()) is not None:
            assert isinstance(group, Group)
            wiring.regroup(regroup.num_workers)
            server = Server(wiring, Control(wiring), worker, generation)
            env_ids = wiring.wires[worker].env_ids
            host = host._replace(publish=server.port.publish, is_crowded=len(env_ids) > 1)
            group.grow(env_ids, host)
            block.marks[0] = activity.IDLE
            serve()
    except BaseException:
        if os.getpid() == pid:  # and not a child that an env has forked
            marks = block.marks.tobytes()
            group.close(_WHEN_NUDGED)
            block.marks.cast("B")[:] = marks  # the caller's error names what the worker was doing
        raise
    helpers = _helpers()
    block.status[CLOSE_BEGAN] = progress.this_moment()
    group.close(_UNTIL_NUDGED)
    block.marks[0] = activity.mark_of(activity.CLOSE, env_ids[0])
    # Python waits for executors, threads and children before it exits, and that is still closing.
    for kind in ("thread", "process"):
        if (executors := sys.modules.get(f"concurrent.futures.{kind}")) is not None:
            executors._python_exit()  # noqa: SLF001 - nothing public waits for them all
    if not _helpers() - helpers:
        block.marks[0] = activity.IDLE


def _helpers() -> set[object]:
    return {*threading.enumerate(), *multiprocessing.active_children()}


def _exit_now(error: BaseException) -> None:
    """End the worker from one of its threads, as `sys.exit` would from the main one."""
    code = getattr(error, "code", 1)
    if not isinstance(error, SystemExit):
        traceback.print_exception(error)
    own.flush_streams()
    os._exit(code if isinstance(code, int) else int(code is not None))


def _follow_template(wiring: Wiring, birth: Birth) -> None:
    """The template ends its workers if the caller dies. This covers the template's own death."""
    if not wiring.features.death_signal:
        own.die_with_parent(birth.template_pid, until=threading.Event())
        return
    own.die_with_writer(birth.lifeline)
    if os.getppid() != birth.template_pid:
        os._exit(1)


@contextlib.contextmanager
def _nudged_later() -> Iterator[None]:
    nudges: list[int] = []
    before = signal.signal(signal.SIGUSR2, lambda number, _: nudges.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR2, signal.SIG_DFL if before is None else before)
    if nudges:
        signal.raise_signal(signal.SIGUSR2)


def _close_when_nudged(
    group: Group | ThreadedGroup, block: Block, is_ending: Callable[[], object]
) -> None:
    """The template's SIGUSR2 closes the envs from inside whatever one of them is stuck in."""

    def on_signal(*_: object) -> None:
        if os.getpid() == pid and is_ending():
            block.status[CLOSE_BEGAN] = block.status[CLOSE_BEGAN] or progress.this_moment()
            group.close(_WHEN_NUDGED)
            has_threads = any(x.is_alive() and not x.daemon for x in threading.enumerate()[1:])
            if has_threads and not any(block.states):
                block.states[:] = bytes([activity.OPEN]) * len(block.states)  # so that it is named
            own.flush_streams()
            os._exit(0)

    pid = os.getpid()
    signal.signal(signal.SIGUSR2, on_signal)


def _prepare_for_people() -> None:
    """Show prints at once, and say why a debugger cannot work here."""
    for stream in (sys.stdout, sys.stderr):
        if type(stream) is io.TextIOWrapper and not stream.closed:
            stream.reconfigure(line_buffering=True)

    def refuse(*_: object, **__: object) -> None:
        raise ShmvecError("breakpoint() needs a terminal, and a worker has none: use num_workers=0")

    if "PYTHONBREAKPOINT" not in os.environ:
        sys.breakpointhook = refuse
