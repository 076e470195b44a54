"""The pool: per-env send and receive, lock-step on top of that, and calls.

Interrupt rule: the state is WORKING from the first change that an operation makes until its last.
If the next operation finds it so, an interrupt tore the bookkeeping, and `_enter` has it rebuilt.
A pool serves one thread at a time.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from time import monotonic
from typing import Any

from shmvec._engine.backends.base import (
    CALM,
    CLOSED,
    IN_LANE,
    OPEN,
    WORKING,
    Events,
    ExpressPlan,
    Gate,
    Lane,
)
from shmvec._engine.data import protocol
from shmvec._engine.data.actions import PICKLED, ActionRing
from shmvec._engine.data.failures import Failure, combine
from shmvec._engine.data.protocol import ACTION_SHIFT, HOLD_RESET, SLOT_MASK, STREAM
from shmvec._engine.data.ring import HOME_SLOT, Layout, Ring, ring_bytes
from shmvec._engine.data.trees import Array, Tree
from shmvec._engine.pool import reports, startup
from shmvec._engine.pool.hangs import HangWatch
from shmvec._engine.pool.lending import Lender, slot_count
from shmvec._engine.pool.lifetime import Lifetime
from shmvec._engine.pool.options import PoolOptions, check_env_ids
from shmvec._engine.pool.reader import Reader, Rows
from shmvec._engine.pool.requests import Call, RequestBuilder, Requests
from shmvec._errors import (
    BusyError,
    ClosedError,
    NotInFlightError,
    ResetNeededError,
    StepTimeoutError,
    WorkerDiedError,
    name_envs,
)

_EVERY_ROW = slice(None)
_LOOK_SECONDS = 0.1  # a caller that always finds rows ready must still learn of a death


class Pool:
    """Envs in workers. The constructor builds them; `attach` makes them ready to step."""

    def __init__(self, factories: Sequence[Callable[[], Any]], options: PoolOptions) -> None:
        started = monotonic()
        self._dispatcher, self.descriptions = startup.start(factories, options)
        self._backend = backend = self._dispatcher.backend
        self._lifetime = Lifetime(self, backend)
        self._build_seconds = monotonic() - started
        self.options = options
        self.num_envs = len(factories)
        self.num_workers = 0 if backend.in_process else len(backend.groups)
        self.in_flight: set[int] = set()  # sent, and not yet delivered
        self._builder = RequestBuilder(backend)
        self._gate = Gate()
        self.express: Callable[[Any], Any] = _no_shortcut  # see `Lane.express`
        self._closed_because = "it was closed"
        self._never_reset = set(range(self.num_envs))
        self._needs_reset: set[int] = set()
        self._abandoned = False  # whether work in flight is to be discarded
        self._may_warn = self.num_workers > 0 and options.max_concurrency is None
        self._look_due = 0.0
        # For a caller that wants only throughput: no streaming, and `recv` gives all it has.
        self.in_bulk = False

    def attach(
        self,
        observation_space: Any,
        action_space: Any,
        autoreset: str,
        *,
        copy: bool = True,
        shared: bool = True,
        checked: bool = True,
    ) -> None:
        """Size the ring. Unless `checked`, only a plain array that fits its space uses it."""
        dispatcher, backend = self._dispatcher, self._backend
        if not checked and not Tree(observation_space).is_leaf:
            observation_space = None
        observations, timeout = Tree(observation_space), self.options.step_timeout
        shared = shared and backend.shares_memory
        slots = slot_count(observations, self.num_envs, copy)
        layout = Layout(
            *(self.num_envs, observations, Tree(action_space), slots, autoreset),
            shared=shared,
            checked=checked,
            timed=timeout is not None,
        )
        ring = Ring(layout, backend.create_ring(ring_bytes(layout)) if shared else None)
        self._has_spare_slots = slots > 1
        self._actions = ActionRing(ring)
        self._lender = Lender(ring, copy, shared and not backend.in_process)
        self._reader = Reader(ring, self._lender, observation_space)
        dispatcher.ring, dispatcher.reader = ring, self._reader
        for worker in range(len(backend.groups)):
            backend.send(worker, (protocol.ATTACH, layout))
        self.settle()
        dispatcher.restarts = self.options.on_error == "restart"
        if timeout is not None:
            dispatcher.watch = HangWatch(backend, timeout, self._build_seconds)

    # Lock-step: every env takes part, and the batch is one slot of the ring.

    def step_all(self, actions: Any) -> tuple[Any, Array, Array, Array, dict[str, Any]]:
        """Step every env, and return what Gymnasium's `step` does. Try `express` first."""
        self.begin_step_all(actions)
        return self._finish_step()

    def _finish_step(self) -> tuple[Any, Array, Array, Array, dict[str, Any]]:
        self.express = _no_shortcut
        reader, dispatcher, lane = self._reader, self._dispatcher, self._backend.lane
        result = reader.read_step(self._finish_all(None))
        order = dispatcher.order & ~SLOT_MASK
        view = self._actions.view(order >> ACTION_SHIFT)
        if (
            view is not None
            and not dispatcher.restarts
            and lane is not None
            and lane is self._backend.lane
        ):
            choose = self._lender.choose if self._has_spare_slots else None
            finish = functools.partial(_finish_express, weakref.ref(self))
            plan = ExpressPlan(
                self._gate, view, order, choose, reader.plain_arrays(), reader.read_step, finish
            )
            self.express = lane.express(plan)
        return result

    def begin_step_all(self, actions: Any) -> None:
        gate = self._gate
        if gate.state != CALM:
            self._prepare_step_all()
        code, lane = self._actions.write(actions, _EVERY_ROW), self._backend.lane
        order = self._lender.choose() | code << ACTION_SHIFT
        if lane is None or code == PICKLED:
            self._send(self._builder.steps(self._actions, actions, None, order), order)
        else:
            gate.state = WORKING
            self._dispatcher.order = order
            next(lane.starter(order))
            gate.state = IN_LANE

    def begin_reset_all(self, arguments: Sequence[Mapping[str, Any] | None]) -> None:
        """Discard what is in flight and reset. An entry of None repeats that env's observation."""
        pickled = self._builder.pickled_resets(arguments)
        self._enter()
        kept = {env_id for env_id, kwargs in enumerate(arguments) if kwargs is None}
        self._require_reset(kept & self._never_reset, "never been reset")
        self.discard()
        self._require_reset(kept & self._needs_reset)
        self._send_resets(range(self.num_envs), arguments, pickled, self._lender.choose())

    def wait_all(self, timeout: float | None = None) -> Rows | None:
        """Return the batch that was begun, or None at the timeout.

        After a timeout the batch can still be waited for. Any other operation discards it.
        """
        if self._gate.state != IN_LANE or timeout is not None:
            self._enter()
        self._abandoned = False
        slot = self._finish_all(_deadline(timeout))
        return None if slot < 0 else self._reader.read(slot, None)

    def take_all(self) -> Rows:
        """`wait_all` with no timeout."""
        rows = self.wait_all()
        assert rows is not None
        return rows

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
            self._wait(lambda: len(ready) >= count or bool(dispatcher.failures), _deadline(timeout))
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
        if not self._wait(lambda: not dispatcher.asked, _deadline(timeout)):
            return None
        call = self._call
        del self._call  # its arguments may be large
        return call.results(dispatcher.answers, dispatcher.history)

    # The pool as a whole.

    def note_seeds(self, seeds: Sequence[Any]) -> None:
        """Tell of seeds that a call gave the envs, so that a rebuilt env's derives from them."""
        for env_id, seed in enumerate(seeds):
            self._dispatcher.history.note_seed(env_id, seed)

    def require_all_idle(self) -> None:
        self._enter()
        self._require_reset(self._needs_reset)
        if self.in_flight and not self._abandoned:
            raise BusyError(f"cannot step every env with {name_envs(self.in_flight)} in flight")

    def is_behind(self, *, discarding: bool) -> bool:
        """Return whether a call, or a lock-step that is `discarding`, must wait for others."""
        self._enter()
        return bool(self._backend.busy if discarding else self._dispatcher.asked)

    def settle(self, timeout: float | None = None) -> bool:
        """Wait until no worker is busy, and return False if the timeout comes first."""
        self._enter()
        return self._wait(lambda: not self._backend.busy, _deadline(timeout))

    def discard(self) -> None:
        """Let what is in flight finish, and deliver none of it."""
        self._enter()
        self._abandoned = True
        self.settle()
        self._gate.state = WORKING
        dispatcher = self._dispatcher
        self._needs_reset.update(each.env_id for each in dispatcher.failures if not each.env_intact)
        dispatcher.forget_work()
        self.in_flight.clear()
        self._abandoned = False
        self._gate.state = OPEN

    def abandon(self) -> None:
        """`discard` without waiting. The next operation does that."""
        self._abandoned = True
        self.in_flight.clear()

    @contextlib.contextmanager
    def closed_on_error(self) -> Iterator[None]:
        """For the rest of a front end's constructor."""
        try:
            yield
        except BaseException:
            self.close()
            raise

    def close(self, grace: float | None = None) -> None:
        self._gate.state = CLOSED
        self._lifetime.close(startup.CLOSE_GRACE_SECONDS if grace is None else grace)
        self._drop_resources()

    def disown(self) -> None:
        self._gate.state = CLOSED
        self._closed_because = "it belongs to the process that this one was forked from"
        self._lifetime.disown()

    def _drop_resources(self) -> None:
        for name in ("_dispatcher", "_backend", "_actions", "_lender", "_reader", "_call"):
            vars(self).pop(name, None)
        self.descriptions, self.express = [], _no_shortcut

    def _enter(self) -> None:
        self.express = _no_shortcut
        if self._gate.state == CLOSED:
            raise ClosedError(f"this vector env cannot be used: {self._closed_because}")
        dispatcher = self._dispatcher
        death = dispatcher.death
        if death is not None:
            raise WorkerDiedError(f"{death} The pool can only be closed now.", death.env_ids)
        if self._gate.state == IN_LANE:
            self._gate.state = WORKING
            self._adopt(self._lane().leave())
        elif self._gate.state == WORKING:
            self._needs_reset.update(range(self.num_envs))
            self._abandoned = True
            dispatcher.recover()
        self._gate.state = OPEN
        if self._may_warn and dispatcher.waiting_share is not None:
            self._may_warn = False
            text = reports.waiting(dispatcher.waiting_share, self.num_envs, self.num_workers)
            warnings.warn(text, RuntimeWarning, stacklevel=2)

    def _wait(self, done: Callable[[], bool], deadline: float | None) -> bool:
        dispatcher = self._dispatcher
        self._gate.state = WORKING
        while not (finished := done()) and not (dispatcher.death or dispatcher.timeout):
            dispatcher.pump(deadline)
            if deadline is not None and monotonic() >= deadline:
                finished = done()
                break
        error = dispatcher.death or dispatcher.timeout
        if error is not None:
            self._needs_reset |= dispatcher.dropped
            self.in_flight -= dispatcher.dropped.difference(dispatcher.ready)
            dispatcher.dropped.clear()
            dispatcher.timeout = None
        self._gate.state = OPEN
        if error is not None:
            raise error
        return finished

    def _finish_all(self, deadline: float | None) -> int:
        """Wait for a lock-step batch and return its slot, or -1 at the deadline."""
        dispatcher, busy = self._dispatcher, self._backend.busy
        if self._gate.state == IN_LANE:
            self._gate.state = WORKING
            events = self._lane().collect()
            if events is None and not dispatcher.restarts:  # which must record every row
                self._gate.state = CALM
                return dispatcher.order & SLOT_MASK
            self._adopt(events)
        self._abandoned = True  # unless it is delivered below
        if busy and not self._wait(lambda: not busy, deadline):
            return -1
        self._raise(dispatcher.failures)
        self._gate.state = WORKING
        dispatcher.ready.clear()
        self.in_flight.clear()
        self._abandoned = False
        calm = not self._needs_reset and not (self._may_warn and dispatcher.waiting_share)
        self._gate.state = CALM if calm and dispatcher.death is None else OPEN
        return dispatcher.order & SLOT_MASK

    def _lane(self) -> Lane:
        assert self._backend.lane is not None
        return self._backend.lane

    def _adopt(self, events: Events | None) -> None:
        """Take up the bookkeeping for a lock-step that began in the lane."""
        self.in_flight.update(range(self.num_envs))
        self._dispatcher.adopt_step(events)
        self._gate.state = OPEN

    def _raise(self, failures: list[Failure]) -> None:
        if failures:
            self._gate.state = WORKING
            dispatcher = self._dispatcher
            dispatcher.failures = [each for each in dispatcher.failures if each not in failures]
            self._needs_reset.update(each.env_id for each in failures if not each.env_intact)
            self.in_flight.difference_update(each.env_id for each in failures)
            self._gate.state = OPEN
            raise combine(failures)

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

    def _prepare_step_all(self) -> None:
        self.require_all_idle()
        if self._abandoned or self._backend.busy:
            self.discard()
            self._require_reset(self._needs_reset)

    def _prepare_send(self, env_ids: list[int]) -> None:
        self._enter()
        if self._abandoned:
            self.discard()
        check_env_ids(env_ids, self.num_envs)
        if not self.in_flight.isdisjoint(env_ids):
            busy = name_envs(self.in_flight.intersection(env_ids))
            raise BusyError(f"{busy}: still busy or in flight; receive the last result first")

    def _require_reset(self, env_ids: set[int], why: str = "had an error or interrupt") -> None:
        if env_ids:
            raise ResetNeededError(f"call reset() first: {name_envs(env_ids)} {why}")

    def _send_resets(
        self,
        env_ids: Sequence[int],
        arguments: Sequence[Mapping[str, Any] | None],
        pickled: list[bytes | None],
        order: int,
    ) -> None:
        self._gate.state = WORKING
        dispatcher = self._dispatcher
        for env_id, kwargs, data in zip(env_ids, arguments, pickled, strict=True):
            dispatcher.resetting[env_id] = data
            if kwargs is not None:
                dispatcher.history.note_seed(env_id, kwargs.get("seed"))
                self._needs_reset.discard(env_id)
                self._never_reset.discard(env_id)
        self._send(self._builder.resets(env_ids, pickled, order), order)

    def _send(self, requests: Requests, order: int) -> None:
        self._gate.state = WORKING
        self._dispatcher.order = order
        for worker, ids, request in requests:
            self.in_flight.update(ids)
            self._dispatcher.send_rows(worker, ids, request)
        self._gate.state = OPEN


def _deadline(timeout: float | None) -> float | None:
    return None if timeout is None else monotonic() + timeout


def _no_shortcut(actions: Any) -> None:
    return None


def _finish_express(reference: Any, order: int, events: Events) -> Any:
    pool: Pool = reference()
    pool._dispatcher.order = order
    pool._adopt(events)
    return pool._finish_step()
