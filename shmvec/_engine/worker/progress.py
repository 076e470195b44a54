"""Tell an env that is at work in its `close` from one that is stuck, and find the jobs it starts.

It reads /proc. Without that no work is seen, so patience is a plain time limit.
"""

from __future__ import annotations

import contextlib
import logging
import math
import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures.thread import _threads_queues
from pathlib import Path
from typing import NamedTuple

_log = logging.getLogger("shmvec")
_LOOK_SECONDS = 1.0
_JOB_SECONDS = 0.05
# What counts as progress. A loop that sleeps and looks at a file again stays below both.
_WORK_SECONDS = 0.5
_READ_BYTES = 1 << 20
_PID_BITS = 22
_PIDS = 1 << _PID_BITS
_MOST_LISTINGS = 8


class Process(NamedTuple):
    """Or one thread."""

    pid: int
    parent: int
    group: int
    birth: int  # to compare with `this_moment`
    seconds: float  # on a core or waiting for one, with its children that have ended
    read: int  # bytes
    written: int


def this_moment() -> int:
    """Return a number between the births of all earlier processes and of all later ones.

    A birth is a tick of the clock, and within that a process id.
    """
    if sys.platform != "linux":
        return 0
    ticks = int(time.clock_gettime(time.CLOCK_BOOTTIME) * os.sysconf("SC_CLK_TCK"))
    return ticks << _PID_BITS | int(_words(Path("/proc/loadavg"), 5)[4])


def threads(native_ids: Iterable[int | None]) -> list[Process]:
    return _alive(Path(f"/proc/self/task/{each}") for each in native_ids)


class Processes:
    """All that are alive now."""

    def __init__(self) -> None:
        self._by_pid: dict[int, Process] = {}
        listed: set[Path] = set()
        for _ in range(_MOST_LISTINGS):  # one may have forked and ended before it was read
            new = set(Path("/proc").glob("[0-9]*")) - listed
            self._by_pid |= {each.pid: each for each in _alive(new)}
            listed |= new
            if not new:
                break
        self._children: dict[int, list[Process]] = defaultdict(list)
        self._groups: dict[int, list[Process]] = defaultdict(list)
        for each in self._by_pid.values():
            self._children[each.parent].append(each)
            self._groups[each.group].append(each)

    def family_of(self, pid: int) -> list[Process]:
        """Return a process, the group that it leads, and all their descendants."""
        return self._with_descendants([*self._groups[pid], *filter(None, [self._by_pid.get(pid)])])

    def jobs_of(self, pid: int, group: int, since: int) -> list[Process]:
        """Return what a process has started in its group since a moment, even if it has ended."""
        others = {each.pid for each in self._groups[group]} - {pid}
        jobs = [x for x in self._groups[group] if x.birth > since and x.parent not in others]
        return self._with_descendants(jobs)

    def _with_descendants(self, processes: list[Process]) -> list[Process]:
        found = {each.pid: each for each in processes}
        waiting = list(found)
        while waiting:
            new = {x.pid: x for x in self._children[waiting.pop()] if x.pid not in found}
            found |= new
            waiting += new
        return list(found.values())


class Patience:
    """It lasts until so many seconds pass with no writing, and next to no reading or computing."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._since = seconds, time.monotonic()
        self._look_due = self._since + _LOOK_SECONDS
        self._computed, self._read, self._written = 0.0, 0, 0

    def lasts(self, look: Callable[[], list[Process]]) -> bool:
        """`look` returns those who should be at work. It is called now and then."""
        now = time.monotonic()
        if now > self._look_due and self._seconds:
            self._look_due, found = now + _LOOK_SECONDS, look()
            computed, read = sum(x.seconds for x in found), sum(x.read for x in found)
            written = sum(x.written for x in found)
            if (
                written != self._written
                or abs(read - self._read) > _READ_BYTES
                or abs(computed - self._computed) > _WORK_SECONDS
            ):
                self._computed, self._read, self._written = computed, read, written
                self._since = now
        return now < self._since + self._seconds


class LongWait:
    """Tells of a long close. What looks like progress may be a simulator beside a stuck env."""

    def __init__(self, patience: float) -> None:
        self._seconds = 2 * patience or math.inf
        self._due = time.monotonic() + self._seconds

    def tell(self) -> None:
        if time.monotonic() > self._due:
            self._due = math.inf
            _log.warning(
                "close has waited %g s for envs whose processes are still at work, and waits for "
                "as long as they are. Ctrl-C ends that, and close(timeout=...) sets a bound.",
                self._seconds,
            )


def start_no_daemons(thread: threading.Thread) -> None:
    """Before it closes an env: a thread that `close` starts takes after it, and must be awaited."""
    # `daemon` refuses a change once the thread runs.
    thread._daemonic = False  # type: ignore[attr-defined]  # noqa: SLF001


@contextlib.contextmanager
def awaiting_jobs(seconds: float) -> Iterator[None]:
    """Around the `close` of a process that is then killed: wait for what that has started.

    Not for an executor's threads, such as Ray's own, which stay until Python exits.
    """
    with contextlib.suppress(PermissionError):  # it leads a session, and so a group, already
        os.setpgid(0, 0)  # so that even a job's orphan is known to be ours
    pid, began, earlier = os.getpid(), this_moment(), set(threading.enumerate())
    start_no_daemons(threading.current_thread())
    yield

    def new_threads() -> list[int | None]:
        new = set(threading.enumerate()).difference(earlier, _threads_queues)
        return [each.native_id for each in new if not each.daemon]

    def jobs() -> list[Process]:
        if this_moment() % _PIDS == began % _PIDS != 0:  # none was born, and a listing is slow
            return []
        return Processes().jobs_of(pid, pid, began)

    patience = Patience(seconds)
    while (new_threads() or jobs()) and patience.lasts(lambda: threads(new_threads()) + jobs()):
        time.sleep(_JOB_SECONDS)


def show() -> None:
    """Let whoever watches this process see progress."""
    with contextlib.suppress(OSError):
        Path(os.devnull).write_bytes(b".")


def _alive(folders: Iterable[Path]) -> list[Process]:
    found = []
    for folder in folders:
        with contextlib.suppress(OSError, IndexError):  # it has just ended
            stat = (folder / "stat").read_bytes().rpartition(b")")[2].split()
            pid, birth = int(folder.name), int(stat[19]) << _PID_BITS
            seconds = sum(map(int, stat[11:15])) / os.sysconf("SC_CLK_TCK")
            seconds += int(_words(folder / "schedstat", 2)[1]) / 1e9
            _, read, _, written = _words(folder / "io", 4)
            if stat[0] != b"Z":
                numbers = int(stat[1]), int(stat[2]), birth | pid
                found.append(Process(pid, *numbers, seconds, int(read), int(written)))
    return found


def _words(path: Path, count: int) -> list[bytes]:
    """Zeros stand for a file that this kernel lacks, or that is another user's."""
    try:
        return path.read_bytes().split()[:count]
    except OSError:
        return [b"0"] * count
