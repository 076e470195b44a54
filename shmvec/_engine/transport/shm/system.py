"""Nameless memory, files and doorbells. Every Linux-only call is behind a check here."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import mmap
import os
import secrets
import sys
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

import posix_ipc

from shmvec._base.errors import ResourceError, acquire
from shmvec._base.machine import memory_ceiling
from shmvec._base.objects.faithful import Segment

_ONE = (1).to_bytes(8, sys.byteorder)
_LIBC = ctypes.CDLL(None, use_errno=True)
_MFD_CLOEXEC = 1
_TRIFLING_BYTES = 1 << 20  # to ask how much is free takes a millisecond
_SEMAPHORE_FOLDER = "/dev/shm"


class Features(NamedTuple):
    """What the platform offers. macOS has none of these."""

    memfd: bool
    eventfd: bool
    death_signal: bool
    fallocate: bool
    nameless_semaphores: bool

    @classmethod
    def detect(cls) -> Features:
        """Look at the platform. SHMVEC_PORTABLE=1 switches everything off, to test that way."""
        if os.environ.get("SHMVEC_PORTABLE") == "1":
            return cls(False, False, False, False, False)
        return cls(
            hasattr(_LIBC, "memfd_create"),
            hasattr(os, "eventfd"),
            sys.platform == "linux" and os.path.isdir("/proc/self/fd"),
            hasattr(os, "posix_fallocate"),
            sys.platform == "linux",
        )


def unique_name() -> str:
    """Return a stem for POSIX names that leaves room under macOS's limit of 31 characters."""
    return f"/shmvec{secrets.token_hex(5)}"


def open_memfd(owned: list[int]) -> int:
    """Through libc, as conda's and uv's builds of Python lack `os.memfd_create`."""
    if acquire(owned, _LIBC.memfd_create, b"shmvec", _MFD_CLOEXEC) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return owned[-1]


def new_segment(features: Features) -> int:
    """Return the descriptor of an empty shared-memory segment with no name."""
    if features.memfd:
        return open_memfd([])
    segment = posix_ipc.SharedMemory(unique_name(), posix_ipc.O_CREX)
    segment.unlink()
    return int(segment.fd)


def new_file(features: Features) -> int:
    """Return the descriptor of an empty file with no name, which can grow."""
    if features.memfd:
        return open_memfd([])
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def new_pipe() -> tuple[int, int]:
    """Neither end blocks."""
    ends = os.pipe()
    for end in ends:
        os.set_blocking(end, False)
    return ends


def reserve(descriptor: int, size: int, features: Features) -> mmap.mmap:
    """Size a segment and map it. Its pages are claimed now, so that no later write gets SIGBUS."""
    room = memory_ceiling() if size > _TRIFLING_BYTES else size
    if not features.memfd:
        room = min(room, _free_bytes(descriptor))
    try:
        if size > room:
            raise OSError(errno.ENOMEM, f"only {_megabytes(room)} can be had")
        os.ftruncate(descriptor, size)
        if features.fallocate:
            os.posix_fallocate(descriptor, 0, size)
        return Segment(descriptor, size)
    except OSError as error:
        raise ResourceError(
            f"shmvec needs {_megabytes(size)} ({size} bytes) of shared memory: {error.strerror}. "
            "Use fewer envs or smaller observations, or raise the limit."
        ) from None


def check_semaphore_room(count: int) -> None:
    """Refuse a pool whose semaphores do not fit. On Linux each takes a page of /dev/shm."""
    if sys.platform == "linux":
        needed, free = count * mmap.PAGESIZE, _free_bytes(_SEMAPHORE_FOLDER)
        if needed > free or not os.access(_SEMAPHORE_FOLDER, os.W_OK):
            raise ResourceError(
                f"shmvec needs {needed} bytes of writable shared memory in {_SEMAPHORE_FOLDER} "
                f"for its semaphores, and {free:.0f} are free. A smaller num_workers needs fewer."
            )


def make_descriptor_room(needed: int) -> None:
    """Raise the soft limit if so many more would pass it. The hard limit gets a refusal."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        in_use = len(os.listdir("/dev/fd"))
    except OSError as error:
        in_use = soft if error.errno == errno.EMFILE else 0
    if soft == resource.RLIM_INFINITY or in_use + needed <= soft:
        return
    # The program keeps the room that it had.
    raised = soft + needed if hard == resource.RLIM_INFINITY else min(soft + needed, hard)
    with contextlib.suppress(OSError, ValueError):  # macOS has a limit beneath the hard one
        if in_use + needed <= raised:
            resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
            return
    raise ResourceError(
        f"shmvec needs {needed} more file descriptors, but {in_use} of the {raised} allowed are "
        f"open. Pass a smaller num_workers, or raise the limit with `ulimit -n {in_use + needed}`."
    )


class Doorbell(NamedTuple):
    """Something that a selector can watch, as it cannot watch a semaphore. Neither end blocks."""

    reader: int
    writer: int

    @classmethod
    def new(cls, features: Features) -> Doorbell:
        if features.eventfd:
            descriptor = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
            return cls(descriptor, descriptor)
        return cls(*new_pipe())

    def ring(self) -> None:
        try:  # noqa: SIM105 - `suppress` would double the cost
            os.write(self.writer, _ONE)
        except BlockingIOError:
            pass  # a full pipe is ringing already

    def silence(self) -> None:
        try:  # noqa: SIM105
            os.read(self.reader, 4096)
        except BlockingIOError:
            pass


@contextlib.contextmanager
def standard_streams_taken() -> Iterator[None]:
    """Fill closed standard streams meanwhile, so that no env ever prints into a file of ours."""
    fillers = []
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
        fillers.append(descriptor)
    os.close(descriptor)
    try:
        yield
    finally:
        for descriptor in fillers:
            os.close(descriptor)


def _free_bytes(place: int | str) -> float:
    try:
        stats = os.statvfs(place)
    except OSError:
        return float("inf")
    return stats.f_bavail * stats.f_frsize if stats.f_blocks else float("inf")


def _megabytes(size: float) -> str:
    return f"{size / 1e6:,.1f} MB"
