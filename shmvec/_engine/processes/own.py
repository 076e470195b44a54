"""What a template or a worker does to its own process."""

from __future__ import annotations

import contextlib
import fcntl
import io
import os
import resource
import signal
import sys
import threading
from typing import Final

PARENT_CHECK_SECONDS: Final = 0.2


def die_with_parent(pid: int, until: threading.Event) -> threading.Thread:
    """Start a thread that kills this whole process group if its parent ends."""

    def watch() -> None:
        while not until.wait(PARENT_CHECK_SECONDS):
            if os.getppid() != pid:
                os.killpg(0, signal.SIGKILL)

    watcher = threading.Thread(target=watch, name="shmvec-orphan-check", daemon=True)
    watcher.start()
    return watcher


def die_with_writer(pipe: int) -> None:
    """Have Linux kill this whole process group as soon as a pipe has no writer left."""
    own = os.open(f"/proc/self/fd/{pipe}", os.O_RDONLY | os.O_NONBLOCK)  # an owner of its own
    fcntl.fcntl(own, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(own, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(own, fcntl.F_SETFL, os.O_ASYNC)


def name_process(name: str) -> None:
    """For `top`, which shows 15 characters."""
    with contextlib.suppress(OSError), io.FileIO("/proc/self/comm", "w") as file:
        file.write(name.encode())


def keep_freed_memory() -> None:
    """Spare an env the page faults of temporary arrays that go back to the system after each step.

    glibc keeps up to twice the size of the largest block that it has seen freed. This one's pages
    are never touched.
    """
    bytes(8 << 20)


def forget_lookups() -> None:
    """Before forks. Python caches the attributes of classes, and a new entry releases the name in
    the one that it replaces. So it writes to a page that the fork would never touch otherwise.
    """
    getattr(sys, "_clear_internal_caches" if sys.version_info >= (3, 13) else "_clear_type_cache")()


def allow_descriptors(count: int | None = None) -> None:
    """By default, as many as the hard limit does."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (count or hard, hard))


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
