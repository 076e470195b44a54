"""The life of one worker process."""

from __future__ import annotations

import contextlib
import faulthandler
import mmap
import os
import random
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shmvec._group import activity
from shmvec._group.group import Group
from shmvec._transport.shm import system
from shmvec._transport.shm.server import Server
from shmvec._transport.shm.wiring import STARTED, Block, Tally, Wiring

_ORPHAN_CHECK_SECONDS = 0.25


def run_worker(
    wiring: Wiring,
    worker: int,
    generation: int,
    template_pid: int,
    lifeline: int,
    factories: Sequence[Callable[[], Any]],
) -> None:
    """Serve requests until told to close."""
    _follow_template(wiring, template_pid, lifeline)
    _reseed_globals()
    with contextlib.suppress(Exception):  # there may be no stderr
        faulthandler.enable(sys.__stderr__ or 2)
    wiring.close(keep=wiring.descriptors_of(worker))
    control = mmap.mmap(wiring.control, wiring.control_bytes)
    block = Block(control, wiring.wires[worker])
    block.mark[0] = activity.IDLE
    server = Server(wiring, worker, generation, block, Tally(control, len(wiring.wires)))
    group = Group(
        wiring.wires[worker].env_ids,
        block.mark,
        server.publish,
        streams=True,
        map_ring=lambda: mmap.mmap(wiring.ring, os.fstat(wiring.ring).st_size),
        factories=factories,
    )
    pid = os.getpid()
    _close_when_nudged(group)
    block.status[STARTED] = generation
    wiring.status_bell.ring()
    try:
        server.serve(group)
    except BaseException:
        if os.getpid() == pid:  # and not a child that an env has forked
            mark = block.mark[0]
            group.close()
            block.mark[0] = mark  # the caller's error names what the worker was doing
        raise
    group.close()


def _follow_template(wiring: Wiring, template_pid: int, lifeline: int) -> None:
    """The template ends its workers if the caller dies. This covers the template's own death."""
    if wiring.features.death_signal:
        system.die_with_writer(lifeline)
        if os.getppid() != template_pid:
            os._exit(1)
        return

    def watch() -> None:
        while os.getppid() == template_pid:
            time.sleep(_ORPHAN_CHECK_SECONDS)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, name="shmvec-orphan-check", daemon=True).start()


def _close_when_nudged(group: Group) -> None:
    """SIGUSR2 closes the envs from inside whatever one of them is stuck in."""

    def close_and_exit(*_: Any) -> None:
        group.close()
        system.flush_streams()
        os._exit(0)

    pid = os.getpid()
    signal.signal(signal.SIGUSR2, lambda *_: close_and_exit() if os.getpid() == pid else None)


def _reseed_globals() -> None:
    """Forked workers would otherwise all draw the same "random" numbers."""
    random.seed()
    np.random.seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
