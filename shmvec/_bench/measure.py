"""Paired measurement on a machine whose speed drifts.

Every subject lives in a process group of its own and is paused outside its turn. Subjects take
short turns, round after round, and a ratio is the median of the per-round ratios.
"""

from __future__ import annotations

import contextlib
import dataclasses
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection
from typing import Final, TypeAlias

from shmvec._base.envs.registry import export_registrations, install_registrations
from shmvec._base.objects import pickling

ROUNDS: Final = 11
TURN_SECONDS: Final = 0.2
_EXIT_SECONDS = 10.0

# Runs for about the given seconds, and returns steps per second.
Run: TypeAlias = Callable[[float], float]
# Sets up, yields its Run, and cleans up.
Subject: TypeAlias = Callable[[], Iterator[Run]]


@dataclasses.dataclass
class Measurement:
    rates: dict[str, list[float]]  # steps per second in each round
    errors: dict[str, str]  # subjects that could not run, and why

    def rate(self, name: str) -> float:
        return statistics.median(self.rates[name])

    def spread(self, name: str) -> float:
        """Return the distance between the quartiles of a rate, as a share of it."""
        low, middle, high = statistics.quantiles(self.rates[name])
        return (high - low) / middle

    def ratio(self, name: str, other: str) -> float:
        pairs = zip(self.rates[name], self.rates[other], strict=True)
        return statistics.median(mine / theirs for mine, theirs in pairs)


def cores_in_use(seconds: float = 0.25) -> float:
    """Sleep, and return how many cores other programs and other guests took meanwhile."""

    def busy_ticks() -> int:
        with contextlib.suppress(OSError), open("/proc/stat") as file:
            user, nice, system, _, _, *rest = map(int, file.readline().split()[1:9])
            return user + nice + system + sum(rest)
        return 0

    before = busy_ticks()
    time.sleep(seconds)
    return (busy_ticks() - before) / os.sysconf("SC_CLK_TCK") / seconds


def timed(step: Callable[[], int]) -> Run:
    """Turn a function that makes some env steps, and says how many, into a Run."""

    def run(seconds: float) -> float:
        clock, steps = time.perf_counter, 0
        start = clock()
        while True:
            steps += step()
            elapsed = clock() - start
            if elapsed >= seconds:
                return steps / elapsed

    return run


def measure(
    subjects: Mapping[str, Subject],
    rounds: int = ROUNDS,
    turn: float = TURN_SECONDS,
    on_turn: Callable[[], None] = lambda: None,
    essential: str | None = None,
) -> Measurement:
    """Measure the subjects side by side. One that fails is left out, unless it is `essential`."""
    result = Measurement({name: [] for name in subjects}, {})
    with contextlib.ExitStack() as stack:
        hosts = {}
        for name, subject in subjects.items():
            hosts[name] = _Host(subject)
            stack.callback(hosts[name].close)
        for round_index in range(-1, rounds):  # the first round warms up, and is not counted
            names = list(result.rates)
            shift = (round_index + 1) % max(len(names), 1)  # no subject always follows the same one
            for name in names[shift:] + names[:shift]:
                answer = hosts[name].take_turn(turn / 4 if round_index < 0 else turn)
                if isinstance(answer, str):
                    if name == essential:
                        raise RuntimeError(answer)
                    result.errors[name] = answer
                    del result.rates[name]
                elif round_index >= 0:
                    result.rates[name].append(answer)
                on_turn()
    return result


class _Host:
    """The process in which one subject lives."""

    def __init__(self, subject: Subject) -> None:
        self._connection, far_end = multiprocessing.Pipe()
        code = (
            f"import os, sys; os.setpgid(0, 0); sys.path[:] = {sys.path!r}; "
            f"from {__name__} import _host; _host({far_end.fileno()})"
        )
        with far_end:
            self._process = subprocess.Popen(
                [sys.executable, "-c", code],
                pass_fds=[far_end.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
        self._subject: Subject | None = subject

    def take_turn(self, seconds: float) -> float | str:
        """Return the rate, or what went wrong. The first turn also sets the subject up."""
        try:
            if self._subject is not None:
                self._connection.send(
                    (export_registrations(), pickling.dumps_by_value(self._subject))
                )
                self._subject = None
            self._signal(signal.SIGCONT)
            self._connection.send(seconds)
            answer: float | str = self._connection.recv()
        except (EOFError, OSError):
            return "its process ended unexpectedly"
        self._signal(signal.SIGSTOP)
        return answer

    def close(self) -> None:
        self._signal(signal.SIGCONT)
        with contextlib.suppress(OSError, EOFError):
            self._connection.send(None)
            self._connection.poll(_EXIT_SECONDS)
        self._signal(signal.SIGKILL)  # not yet reaped, so the group's id is still ours
        self._process.kill()
        self._process.wait()
        self._connection.close()

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)


def _host(descriptor: int) -> None:
    connection = Connection(descriptor)
    os.set_inheritable(descriptor, False)
    registrations, pickled = connection.recv()
    install_registrations(registrations)
    serve(lambda: pickling.loads(pickled)(), connection)


def serve(subject: Subject, connection: Connection) -> None:
    """Answer each number of seconds with a rate, or once with the text of an error, until None."""
    try:
        with contextlib.contextmanager(subject)() as run:
            while (seconds := connection.recv()) is not None:
                connection.send(run(seconds))
    except Exception as error:
        connection.send(f"{type(error).__name__}: {error}")
    else:
        connection.send(None)
