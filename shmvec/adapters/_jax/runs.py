"""Make a compiled function that steps envs behave as a Python loop does.

Left alone, JAX may return while the steps go on, so that a `reset` lands among them. It turns an
error or a Ctrl-C into text, and fails every later call with it. And it takes steps on any thread.

Run rule: the function runs on a thread of ours, and its caller waits until it is over. The first
error or interrupt ends it: no step follows, the caller raises that very exception, and envs whose
results it has lost need a reset.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import gc
import os
import queue
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Protocol

import jax
from jax._src import config
from jax._src.api_util import InternalFloatingPointError
from jax._src.interpreters.pxla import ExecuteReplicated

from shmvec._base.errors import ClosedError, ReentryError
from shmvec._base.trees import Array
from shmvec.adapters._jax.host import Host

_PATIENCE_SECONDS = 2.0  # of an interrupted caller, for a step that may hang
_SETTINGS = (config.enable_x64, config.debug_nans, config.debug_infs)  # that a launch reads
_runs: dict[Host, _Run] = {}


class _Executable(Protocol):
    keepalive: Sequence[object]  # where the lowering leaves each `Host`
    ordered_effects: Sequence[object]


class _StoppedError(Exception):
    """Ends the compiled function. The caller raises the reason in its place."""


class _Run:
    def __init__(self, hosts: list[Host], execute: Callable[[], object]) -> None:
        self.is_stopped, self.over = False, threading.Event()
        self._hosts, self._caller = hosts, threading.get_ident()
        self._moved: set[Host] = set()  # their envs have results that only this run knows
        self._execute, self._settings = execute, [each(each.value) for each in _SETTINGS]
        self._results: list[object] = []
        self._errors: list[BaseException] = []
        self._asked: queue.SimpleQueue[Callable[[], list[Array]] | None] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[list[Array] | None] = queue.SimpleQueue()

    def stop(self, reason: BaseException | None = None) -> None:
        if not self.is_stopped and reason is not None:
            self._errors.append(reason)
        self.is_stopped = True
        self._answers.put(None)

    def _require_resets(self) -> None:
        self._moved -= {host for host in tuple(self._moved) if host.require_reset()}

    def _call(self, host: Host, arguments: list[Array]) -> list[Array]:
        values = host.values(arguments)
        self._moved.add(host)
        return host.as_arrays(values)

    # On the caller's thread.

    def until_over(self) -> object:
        thread = threading.Thread(target=self._main, name="shmvec-jax", daemon=True)
        try:
            thread.start()
            while (work := self._asked.get()) is not None:
                self._answers.put(work())
            thread.join()  # or the next pool would not dare to fork
            if self._errors:
                raise self._errors.pop()
            return self._results.pop()
        except BaseException:
            self.stop()
            if self.over.wait(_PATIENCE_SECONDS):
                thread.join()
            self._require_resets()
            raise

    # On our thread.

    def _main(self) -> None:
        try:
            for host in self._hosts:
                self._claim(host)
            # JAX keeps its settings and its tokens by thread, so a failure poisons only this one.
            with contextlib.ExitStack() as stack:
                for setting in self._settings:
                    stack.enter_context(setting)
                self._results.append(jax.block_until_ready(self._execute()))
                jax.effects_barrier()
        except InternalFloatingPointError as error:  # JAX would run it again, to find the place
            self.stop(FloatingPointError(f"invalid value ({error.ty}) encountered in {error.name}"))
        except BaseException as error:
            self.stop(error)
        finally:
            self._finish()

    def _claim(self, host: Host) -> None:
        while (other := _runs.setdefault(host, self)) is not self:
            if not other.is_stopped:
                raise ReentryError("this function is already stepping these envs, in another call")
            other.over.wait()

    def _finish(self) -> None:
        try:
            if self.is_stopped:
                self._require_resets()  # the caller may have left during the last step
        finally:
            for host in self._hosts:
                if _runs.get(host) is self:
                    del _runs[host]
            self.over.set()
            self._asked.put(None)

    # On any of XLA's threads, one at a time.

    def call(self, host: Host, arguments: list[Array]) -> list[Array]:
        if not self.is_stopped:
            try:
                if host.is_free_of_threads and self._is_caller_waiting():
                    return self._call(host, arguments)
                self._asked.put(functools.partial(self._call, host, arguments))
                if (answer := self._answers.get()) is not None:
                    return answer
            except BaseException as error:
                self.stop(error)
        raise _StoppedError

    def _is_caller_waiting(self) -> bool:
        """It may be in a signal handler, which must not have steps go on beside its snapshot."""
        if self._caller != threading.main_thread().ident:
            return True
        if collects := gc.isenabled():
            gc.disable()  # a collection inside the next call can deadlock Python 3.11
        frame = sys._current_frames().get(self._caller)  # noqa: SLF001
        if collects:
            gc.enable()
        return frame is not None and frame.f_code is _Run.until_over.__code__


def call_from_xla(host: Host, arguments: list[Array]) -> list[Array]:
    if (run := _runs.get(host)) is None:
        raise RuntimeError(
            f"shmvec cannot follow how JAX {jax.__version__} runs this function, so it could not "
            "keep the steps in order. Use jax.jit, and a version that shmvec's `jax` extra allows."
        )
    return run.call(host, arguments)


def _execute(executable: _Executable, *args: object) -> object:
    """JAX has no hook for this. All that has an ordered effect comes here, and not its C++ way."""
    if not (hosts := [each for each in executable.keepalive or () if isinstance(each, Host)]):
        return _as_jax_does(executable, *args)
    if len(executable.ordered_effects) > 1:  # the user's own, whose tokens are this thread's
        jax.effects_barrier()
    return _Run(hosts, functools.partial(_as_jax_does, executable, *args)).until_over()


_as_jax_does, ExecuteReplicated.__call__ = ExecuteReplicated.__call__, _execute


@atexit.register
def _end_runs() -> None:
    """XLA aborts the process if it calls an interpreter that is gone."""
    for host, run in list(_runs.items()):
        run.stop(ClosedError("this vector env cannot be used: the interpreter is exiting"))
        with contextlib.suppress(Exception):
            host.close()  # which ends a step that hangs
        run.over.wait()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_runs.clear)
