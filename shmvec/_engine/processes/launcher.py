"""Start a template process, give it orders and wait for its end, from the caller's side."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import functools
import os
import pickle
import resource
import selectors
import signal
import socket
import subprocess
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from multiprocessing import spawn
from pathlib import Path
from typing import NoReturn

from shmvec._base.thread_limits import limit_loaded_libraries, loaded_libraries, thread_limits
from shmvec._engine.inherit import forking
from shmvec._engine.processes import own, template
from shmvec._engine.processes.children import NUDGE_SECONDS, TERMINATE_SECONDS
from shmvec._engine.transport.shm import system
from shmvec._engine.transport.shm.wiring import Wiring
from shmvec._engine.wire.messages import Grace
from shmvec._engine.worker.progress import LongWait

_REAP_MARGIN_SECONDS = 0.6


class TemplateProcess:
    """`socket` becomes readable when the template has ended."""

    def __init__(self, setup: template.Setup) -> None:
        self.forks = setup.routes is None
        self._setup = setup
        self.socket, self._far_end = socket.socketpair()
        self.socket.setblocking(False)
        self._popen: subprocess.Popen[bytes] | None = None
        self._pid: int | None = None

    def start(self) -> None:
        setup = dataclasses.replace(self._setup, orders=self._far_end.fileno(), command=_command())
        # The child inherits the mask, which covers it until it has left our process group.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            if self.forks:
                self._fork(setup)
            else:
                self._execute(setup)
        finally:
            self._far_end.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def look(self) -> None:
        """Have it read which generation of each worker is wanted."""
        self._order(template.LOOK)

    def regroup(self, wiring: Wiring) -> None:
        """Have it start the workers after the first."""
        spills = [each for worker in range(1, len(wiring.wires)) for each in wiring.spills[worker]]
        most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._order(template.REGROUP, len(wiring.wires), most_descriptors)
        order = template.ORDER.pack(template.SPILLS, 0, 0)
        while spills:
            try:
                socket.send_fds(self.socket, [order], spills[: template.MOST_DESCRIPTORS])
            except ConnectionError:
                return  # it has ended, which the socket will show
            except OSError as error:
                # The second is a limit on those under way in all of this user's processes.
                if error.errno not in (errno.EAGAIN, errno.ETOOMANYREFS):
                    raise
                time.sleep(0.01)
            else:
                del spills[: template.MOST_DESCRIPTORS]

    def _order(self, kind: int, one: float = 0.0, other: float = 0.0) -> None:
        order = template.ORDER.pack(kind, one, other)
        with contextlib.suppress(OSError):  # it has ended, which the socket will show
            self.socket.send(order, getattr(socket, "MSG_NOSIGNAL", 0))

    def end(self, grace: Grace, pulse: Callable[[], int] = int) -> None:
        """Have the template end its workers and itself, and kill it if it does not.

        It keeps the workers' clocks, so it gets longer for as long as its `pulse` changes.
        """
        if self._pid is not None:
            self._order(template.CLOSE, *grace)
            margin = 2 * NUDGE_SECONDS + TERMINATE_SECONDS + _REAP_MARGIN_SECONDS
            patience, seen, since = grace.stuck + margin, pulse(), time.monotonic()
            long_wait = LongWait(grace.closing)
            with selectors.PollSelector() as selector:
                selector.register(self.socket, selectors.EVENT_READ)
                while not selector.select(0.1):
                    long_wait.tell()
                    if pulse() != seen:
                        seen, since = pulse(), time.monotonic()
                    elif time.monotonic() > since + patience:
                        os.kill(self._pid, signal.SIGKILL)
                        break
            if self._popen is not None:
                self._popen.wait()
            else:
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(self._pid, 0)
            self._pid = None

    def close(self) -> None:
        self._far_end.close()
        self.socket.close()

    def disown(self) -> None:
        """Let go in a forked child, whose own exit must not touch the template."""
        self._pid = None
        if self._popen is not None:
            self._popen.returncode = 0
        self.socket.close()

    def _execute(self, setup: template.Setup) -> None:
        with open(system.new_file(setup.wiring.features), "w+b") as file:
            pickle.dump(setup, file)
            file.flush()
            self._popen = subprocess.Popen(
                [*setup.command, str(file.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[file.fileno(), setup.orders, *setup.wiring.passed_on()],
                env=os.environ | thread_limits(),
            )
            self._pid = self._popen.pid

    def _fork(self, setup: template.Setup) -> None:
        own.flush_streams()
        libraries = loaded_libraries()
        forking.end_idle_pools(libraries)  # the user may have chosen to fork, or packing woken one
        with warnings.catch_warnings():  # it counts native threads too, which are idle pools
            warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)
            pid = os.fork()
        if pid == 0:
            self.socket.close()
            _run_forked(setup, functools.partial(limit_loaded_libraries, libraries))
        self._pid = pid


def _run_forked(setup: template.Setup, limit_threads: Callable[[], None]) -> NoReturn:
    try:
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        limit_threads()
        template.run_template(setup, -1)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)  # never return into the caller's code


def _command() -> list[str]:
    """Return a command that starts like this interpreter did, but does not run `__main__`."""
    path = [entry for entry in sys.path if isinstance(entry, str)]
    path.append(str(Path(__file__).parents[3]))  # in case the working folder has changed since
    code = (
        f"import sys; sys.path[:] = {path!r}; from {template.__name__} import main; "
        "main(*map(int, sys.argv[1:]))"
    )
    flags = spawn.get_command_line()[1:-3]  # between the interpreter and its own `-c`
    return [sys.executable, *flags, "-c", code]
