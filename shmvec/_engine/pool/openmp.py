"""Put the calling thread's team of GNU OpenMP threads to sleep for the length of one call.

After each parallel region, libgomp's threads spin for milliseconds, and no function tells them to
stop. So they get a region of ours, in which each waits on a semaphore. They stay the same threads,
with the same settings, and are awake again for the caller's next region.

Team rule: a region of ours is for a whole team that is there already, and ends within the call that
began it. A new team would make a later fork hang, and one of another size would replace threads.
"""

from __future__ import annotations

import contextlib
import ctypes
import operator
import os
import re
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence, Set
from functools import partial
from pathlib import Path
from typing import TypeVar

from shmvec._base.errors import unless_os_refuses
from shmvec._base.machine import is_a_fork, process_ceiling

_Result = TypeVar("_Result")
_Calls = Sequence[Callable[[], object]]
_CALL = operator.methodcaller("__call__")
_COPY = re.compile(rb"/.*/libgomp[-.][^/\n]*$", re.MULTILINE)  # many wheels bring their own
_SOFT_PAUSE = 1


class Team:
    """The calling thread's, in one copy of libgomp. `size` counts that thread too."""

    def __init__(self, path: str) -> None:
        # Only the end of a region has to wait, so only that lets go of the GIL.
        self._gomp = gomp = ctypes.PyDLL(path, os.RTLD_NOLOAD)
        self._end = partial(ctypes.CDLL(path, os.RTLD_NOLOAD).GOMP_parallel_end)
        self._dismiss = partial(gomp.omp_pause_resource_all, _SOFT_PAUSE)  # since GCC 9
        self._leader, self._members = threading.get_native_id(), set[int]()
        self.size: int = gomp.omp_get_max_threads()
        libc, semaphore = ctypes.PyDLL(None), (ctypes.c_int64 * 8)()
        self._core = libc.sched_getcpu
        self._to_sleep = (
            partial(libc.sem_init, semaphore, 0, 0),  # a signal may have left a post unused
            partial(gomp.GOMP_parallel_start, libc.sem_wait, semaphore, self.size),
        )
        self._to_wake = (*[partial(libc.sem_post, semaphore)] * (self.size - 1), self._end)

    def asleep_during(self, call: Callable[[], _Result]) -> _Result:
        if not (self._is_at_hand() and self._is_alive()):
            return call()
        return _between(self._to_sleep, partial(self._and_back, call), self._to_wake)

    def is_among(self, threads: Set[int]) -> bool:
        """Only a region can tell. Any thread that it had to start is ended again."""
        gomp = self._gomp
        if not (self._is_at_hand() and 0 < self.size - 1 <= len(threads)):
            return False
        if gomp.omp_get_dynamic() or gomp.omp_get_proc_bind():  # a region may resize, or pin
            return False
        existing, members = set(thread_ids()), self._members
        if not _has_room(self.size + len(existing)):  # libgomp exits if it cannot start a thread
            return False
        try:
            self._run(lambda: members.add(threading.get_native_id()), self.size)
        finally:
            if not members <= existing:
                kept = len(members & existing)
                self._run(int, kept + 1) if kept else self._dismiss()
        return bool(members) and members <= threads

    def _and_back(self, call: Callable[[], _Result]) -> _Result:
        """Return to the core that we had. On a teammate's, the two would spin in turn."""
        core, result = self._core(), call()
        if self._core() != core and core in (allowed := os.sched_getaffinity(0)):
            with unless_os_refuses():  # one C call, so the pin is always lifted
                deque(map(os.sched_setaffinity, (0, 0), ({core}, allowed)), 0)
        return result

    def _is_at_hand(self) -> bool:
        gomp = self._gomp
        return (
            threading.get_native_id() == self._leader
            and gomp.omp_get_max_threads() == self.size
            and not gomp.omp_get_level()
        )

    def _is_alive(self) -> bool:
        """The user may have ended threads, as before a fork, and a region would start new ones."""
        try:
            deque(map(os.sched_getscheduler, self._members), 0)
        except ProcessLookupError:
            return False
        return True

    def _run(self, work: Callable[[], object], size: int) -> None:
        """On every thread but the caller's, where a callback would swallow a Ctrl-C."""
        callback = ctypes.CFUNCTYPE(None)(work)
        _between([partial(self._gomp.GOMP_parallel_start, callback, None, size)], int, [self._end])


def teams() -> Iterator[Team]:
    """Yield one for each copy that is loaded. It may turn out to have no threads."""
    if is_a_fork():
        return  # a region would wait for ever on the threads that the parent had
    maps = Path("/proc/self/maps").read_bytes().splitlines()
    for path in set(_COPY.findall(b"\n".join(line for line in maps if b"libgomp" in line))):
        with unless_os_refuses(), contextlib.suppress(AttributeError):  # deleted, or too old
            yield Team(os.fsdecode(path))


def _has_room(threads: int) -> bool:
    """The ceiling does not know what other programs use, so this leaves a wide margin."""
    import resource

    is_unlimited = resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY
    return is_unlimited and 4 * threads < process_ceiling()


def thread_ids() -> list[int]:
    return list(map(int, os.listdir("/proc/self/task")))


def _between(first: _Calls, call: Callable[[], _Result], last: _Calls) -> _Result:
    """`first` and `last` are each one C call, which no interrupt can split.

    The second `finally` serves if one lands in the first. A signal handler's fork ends nothing.
    """
    begun_in: list[int] = []
    beginning = (*first, partial(begun_in.append, os.getpid()))
    ending = map(_CALL, last)
    try:
        try:
            deque(map(_CALL, beginning), 0)
            return call()
        finally:
            if os.getpid() in begun_in:
                deque(ending, 0)
    finally:
        if os.getpid() in begun_in:
            deque(ending, 0)
