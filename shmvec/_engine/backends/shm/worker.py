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
from os import sched_yield
from typing import Any

import numpy as np
import posix_ipc

from shmvec._engine.backends.shm import system
from shmvec._engine.backends.shm.channel import (
    ACK_SHIFT,
    CODE_MASK,
    CODE_OFFSET,
    WHOLE_GROUP_CODE,
    Channel,
)
from shmvec._engine.backends.shm.home_core import HomeCore
from shmvec._engine.backends.shm.spinner import Spinner
from shmvec._engine.backends.shm.system import Doorbell
from shmvec._engine.backends.shm.wiring import STARTED, Block, Wiring
from shmvec._engine.data import protocol
from shmvec._engine.data.protocol import QUIET, WHOLE_GROUP, Message
from shmvec._engine.group.group import Group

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
    block = Block(mmap.mmap(wiring.control, wiring.control_bytes), wire)
    block.requests.words[-1] = block.replies.words[-1] = block.activity.mark[0] = 0
    names = wiring.semaphore_names(worker, generation)
    requests, replies = (posix_ipc.Semaphore(name, posix_ipc.O_CREX) for name in names)
    readable = wiring.features.semaphore_value
    channel = Channel(
        block.replies, block.requests, replies, requests, readable_value=readable, blocking=True
    )
    server = _Server(channel, wire.doorbell, Spinner(readable))
    group = Group(
        wire.env_ids,
        block.activity,
        map_ring=lambda: mmap.mmap(wiring.ring, os.fstat(wiring.ring).st_size),
        publish=server.publish,
        factories=factories,
    )
    _close_when_nudged(group)
    block.status[STARTED] = generation
    wire.doorbell.ring()
    try:
        server.serve(group, HomeCore(worker, len(wiring.wires)))
    except SystemExit:
        mark = block.activity.mark[0]
        group.close()
        block.activity.mark[0] = mark  # the caller's error names what the worker was doing
        raise
    group.close()


class _Server:
    """Wake-up rule: post, then ring unless an earlier reply is still unread.

    The caller silences the doorbell first, then takes replies until it sees none. If an earlier
    reply is unread after our post, the caller has yet to take it, and so will see ours too.
    A QUIET order is not rung for at all: the caller is spinning, and sends PING before it sleeps.
    """

    def __init__(self, channel: Channel, doorbell: Doorbell, spinner: Spinner) -> None:
        self._channel = channel
        self._ring = doorbell.ring
        self._spinner = spinner
        self._finished = 0

    def publish(self, reply: Message) -> None:
        channel = self._channel
        if type(reply) is int:
            channel.out_words[channel.next_out] = self._finished << ACK_SHIFT | reply + CODE_OFFSET
            channel.next_out = next(channel.posts)[1]
        else:
            channel.put(reply, self._finished)
        if channel.unread_out.value <= 1:
            self._ring()

    def serve(self, group: Group, home: HomeCore) -> None:
        # `Channel.take` and `put` are written out for the lock-step path, for express.py's reason.
        channel, handle, spinner = self._channel, group.handle, self._spinner
        unread, in_words, out_words = channel.unread_in, channel.in_words, channel.out_words
        acquires, posts, watched = channel.acquires, channel.posts, (unread,)
        while True:
            cell = channel.next_in
            if cell & 7:
                yields = spinner.untimed
                while yields and not unread.value:
                    yields -= 1
                    sched_yield()
            elif not spinner.crowded:
                home.go_back()
            if not unread.value:
                spinner.wait(watched)
            try:
                channel.next_in = following = next(acquires)[1]
            except posix_ipc.SignalError:  # a handler that an env installed has run
                continue
            request = (in_words[cell] & CODE_MASK) - CODE_OFFSET
            if request > 0 and request & QUIET:
                reply = group.step_all(request ^ QUIET) if cell & 7 else handle(request ^ QUIET)
                self._finished = following
                if reply == WHOLE_GROUP:
                    out_words[channel.next_out] = following << ACK_SHIFT | WHOLE_GROUP_CODE
                    channel.next_out = next(posts)[1]
                else:
                    channel.put(reply, following)
            elif request == protocol.PING:
                self._finished = following
                channel.put(request, following)
                self._ring()
            else:
                message: Any = request if request >= 0 else channel.read_body(cell)
                if request < 0 and message[0] == protocol.CLOSE:
                    return
                reply = handle(message)
                self._finished = following
                self.publish(reply)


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
