"""The pool: lock-step, and beside it per-env send and receive, and calls."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from time import monotonic
from typing import Any

from shmvec._data.protocol import ACTION_SHIFT, HOLD_RESET, STREAM
from shmvec._data.ring import HOME_SLOT
from shmvec._errors import NotInFlightError, StepTimeoutError, name_envs, still_in_flight
from shmvec._pool.core import deadline_of
from shmvec._pool.lock_step import LockStepPool
from shmvec._pool.options import check_env_ids
from shmvec._pool.reader import Rows
from shmvec._pool.requests import Call
from shmvec._transport.base import OPEN, WORKING

_LOOK_SECONDS = 0.1  # a caller that always finds rows ready must still learn of a death


class Pool(LockStepPool):
    """Envs in workers. The constructor builds them; `attach` makes them ready to step."""

    # For a caller that wants only throughput: no streaming, and `recv` gives all it has.
    in_bulk = False
    _look_due = 0.0

    # Per env: rows are gathered from the home slot.

    def send_steps(
        self, actions: Any, env_ids: list[int], *, stream: bool = True, hold_reset: bool = False
    ) -> None:
        """Start a step in each env. `actions` has a row for each id."""
        self._prepare_send(env_ids)
        if self._needs_reset:
            self._require_reset(self._needs_reset.intersection(env_ids))
        stream = stream and not self.in_bulk
        order = HOME_SLOT | STREAM * stream | HOLD_RESET * hold_reset
        order |= self._actions.write(actions, env_ids) << ACTION_SHIFT
        self._send(self._builder.steps(self._actions, actions, env_ids, order), order)

    def send_resets(
        self, env_ids: list[int], arguments: Sequence[Mapping[str, Any]], *, stream: bool = True
    ) -> None:
        """Start `env.reset(**kwargs)` in each env."""
        pickled = self._builder.pickled_resets(arguments)
        self._prepare_send(env_ids)
        stream = stream and not self.in_bulk
        order = HOME_SLOT | STREAM * stream | self._dispatcher.order & HOLD_RESET
        self._send_resets(env_ids, arguments, pickled, order)

    def recv(self, k: int | None, timeout: float | None = None, *, or_more: bool = False) -> Rows:
        """Return the `k` oldest rows, by default all in flight, or fewer at the timeout."""
        self._enter()
        if self._abandoned:
            self.discard()
        count = len(self.in_flight) if k is None else k
        if not self.in_flight:
            self._require_reset(self._needs_reset)
        if count > len(self.in_flight):
            raise NotInFlightError(
                f"cannot wait for {count} rows: only {len(self.in_flight)} envs are in flight"
            )
        dispatcher, ready = self._dispatcher, self._dispatcher.ready
        if or_more or monotonic() > self._look_due:
            self._look_due = monotonic() + _LOOK_SECONDS
            self._wait(lambda: False, 0.0)
        if len(ready) < count:
            self._wait(
                lambda: len(ready) >= count or bool(dispatcher.failures), deadline_of(timeout)
            )
        self._raise(dispatcher.failures)
        return self._deliver(ready[: None if or_more or self.in_bulk else count])

    def recv_envs(self, env_ids: list[int]) -> Rows:
        """Return the rows of these envs, which are in flight, in this order."""
        self._enter()
        wanted, dispatcher = set(env_ids), self._dispatcher
        if self._abandoned or not wanted <= self.in_flight:
            raise NotInFlightError(f"the results of {name_envs(wanted)} were lost to an error")
        owed = [dispatcher.owed[worker] for worker in self._builder.positions(env_ids)]
        try:
            self._wait(lambda: all(wanted.isdisjoint(each) for each in owed), None)
        except StepTimeoutError:
            self.abandon()
            raise
        # Another env's failure waits for whoever asks for that env.
        failures = [each for each in dispatcher.failures if each.env_id in wanted]
        if failures:
            self._deliver([each for each in dispatcher.ready if each in wanted])  # to nobody
            self._raise(failures)
        return self._deliver(env_ids)

    # Calls.

    def call(
        self,
        function: Callable[..., Any],
        env_ids: Sequence[int],
        arguments: Sequence[tuple[Any, ...]],
        label: str,
        *,
        setting: str | None = None,
        wait: bool = True,
    ) -> list[Any]:
        """Make a `Call`, and return a result for each id. Without `wait`, `wait_call` does that."""
        self._enter()
        dispatcher = self._dispatcher
        call = Call(self._builder, function, env_ids, arguments, label, setting)
        self._wait(lambda: not dispatcher.asked, None)  # one that timed out must not answer this
        self._gate.state = WORKING
        self._call = call
        call.note_setting(dispatcher.history)
        for worker, request in call.requests().items():
            dispatcher.ask(worker, request)
        self._gate.state = OPEN
        return (self.wait_call() if wait else None) or []

    def wait_call(self, timeout: float | None = None) -> list[Any] | None:
        """Return the results of the call that was begun, or None at the timeout."""
        self._enter()
        dispatcher = self._dispatcher
        if not self._wait(lambda: not dispatcher.asked, deadline_of(timeout)):
            return None
        call = self._call
        del self._call  # its arguments may be large
        return call.results(dispatcher.answers, dispatcher.history)

    def _deliver(self, env_ids: list[int]) -> Rows:
        self._gate.state = WORKING
        ready = self._dispatcher.ready
        if ready[: len(env_ids)] == env_ids:
            del ready[: len(env_ids)]
        else:
            taken = set(env_ids)
            ready[:] = [env_id for env_id in ready if env_id not in taken]
        self.in_flight.difference_update(env_ids)
        self._gate.state = OPEN
        return self._reader.read(HOME_SLOT, env_ids)

    def _prepare_send(self, env_ids: list[int]) -> None:
        self._enter()
        if self._abandoned:
            self.discard()
        check_env_ids(env_ids, self.num_envs)
        if not self.in_flight.isdisjoint(env_ids):
            raise still_in_flight(self.in_flight.intersection(env_ids))
