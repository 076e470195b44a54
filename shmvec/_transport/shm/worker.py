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
import posix_ipc

from shmvec._group.group import Group
from shmvec._transport.shm import system
from shmvec._transport.shm.channel import Channel
from shmvec._transport.shm.home_core import HomeCore
from shmvec._transport.shm.server import Server
from shmvec._transport.shm.spinner import Spinner
from shmvec._transport.shm.wiring import PID, STARTED, Block, LaneWords, Wiring

_ORPHAN_CHECK_SECONDS = 0.25


def run_worker(
    wiring: Wiring,
    worker: int,
    generation: int,
    template_pid: int,
    factories: Sequence[Callable[[], Any]],
) -> None:
    """Serve requests until told to close."""
    _follow_template(wiring, template_pid)
    _reseed_globals()
    with contextlib.suppress(Exception):  # there may be no stderr
        faulthandler.enable(sys.__stderr__ or 2)
    wire = wiring.wires[worker]
    wiring.close(keep=wire.descriptors | {wiring.control, wiring.ring})
    control = mmap.mmap(wiring.control, wiring.control_bytes)
    block = Block(control, wire)
    block.requests.words[-1] = block.replies.words[-1] = block.activity.mark[0] = 0
    names = wiring.semaphore_names(worker, generation)
    requests, replies, done = (posix_ipc.Semaphore(name, posix_ipc.O_CREX) for name in names)
    readable = wiring.features.semaphore_value
    channel = Channel(block.replies, block.requests, replies, requests, readable_value=readable)
    lane = LaneWords(control)
    home = HomeCore(worker, len(wiring.wires), lane.away_until)
    server = Server(channel, requests, done, lane, wire.doorbell, Spinner(readable), home)
    group = Group(
        wire.env_ids,
        block.activity,
        map_ring=lambda: mmap.mmap(wiring.ring, os.fstat(wiring.ring).st_size),
        publish=server.publish,
        factories=factories,
    )
    _close_when_nudged(group)
    block.status[PID] = os.getpid()
    block.status[STARTED] = generation
    wire.doorbell.ring()
    try:
        server.serve(group)
    except SystemExit:
        mark = block.activity.mark[0]
        group.close()
        block.activity.mark[0] = mark  # the caller's error names what the worker was doing
        raise
    group.close()


def _follow_template(wiring: Wiring, template_pid: int) -> None:
    """The template ends its workers if the caller dies. This covers the template's own death."""
    if wiring.features.death_signal:
        system.die_with_parent()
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
