"""What every way of stepping shares: a pool's life, its state, and its waits.

Interrupt rule: the state is WORKING from the first change that an operation makes until its last.
If the next operation finds it so, an interrupt tore the bookkeeping, and `_enter` has it rebuilt.
A pool serves one thread at a time.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from time import monotonic
from typing import Any

from shmvec._data import protocol
from shmvec._data.actions import ActionRing
from shmvec._data.failures import Failure, combine
from shmvec._data.ring import Layout, Ring, ring_bytes
from shmvec._data.trees import Tree
from shmvec._errors import BusyError, ClosedError, ResetNeededError, WorkerDiedError, name_envs
from shmvec._pool import reports, startup
from shmvec._pool.hangs import HangWatch
from shmvec._pool.lending import Lender, slot_count
from shmvec._pool.lifetime import Lifetime
from shmvec._pool.options import PoolOptions
from shmvec._pool.reader import Reader
from shmvec._pool.requests import RequestBuilder, Requests
from shmvec._transport.base import CLOSED, IN_LANE, OPEN, WORKING, Events, Gate, Lane

_RESOURCES = ("_dispatcher", "_backend", "_actions", "_lender", "_reader", "_call", "_last_express")


class PoolCore:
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
        self.express: Callable[[Any], Any] = no_shortcut  # see `Lane.express`
        self._closed_because = "it was closed"
        self._never_reset = set(range(self.num_envs))
        self._needs_reset: set[int] = set()
        self._abandoned = False  # whether work in flight is to be discarded
        self._may_warn = self.num_workers > 0 and options.max_concurrency is None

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
        return self._wait(lambda: not self._backend.busy, deadline_of(timeout))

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
        for name in _RESOURCES:
            vars(self).pop(name, None)
        self.descriptions, self.express = [], no_shortcut

    def _enter(self) -> None:
        self.express = no_shortcut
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


def deadline_of(timeout: float | None) -> float | None:
    return None if timeout is None else monotonic() + timeout


def no_shortcut(actions: Any) -> None:
    return None
