"""The pool's line to its workers: wait for replies, and keep the books sound meanwhile.

Interrupt rule: `working` is true from an operation's first change until its last. If the next
operation finds it so, an exception tore the bookkeeping. Then the ledger forgets everything, so
that no old reply can count, and every env needs a reset.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Mapping
from functools import partial
from time import monotonic
from typing import NoReturn

from shmvec._base.errors import BusyError, ClosedError, ResetNeededError, name_envs
from shmvec._engine.pool import reports
from shmvec._engine.pool.construction import Started
from shmvec._engine.pool.parking import Parking
from shmvec._engine.pool.sleepers import Sleepers
from shmvec._engine.pool.stats import Timekeeper
from shmvec._engine.transport.base import Events
from shmvec._engine.wire.messages import Query, runs_envs

_log = logging.getLogger("shmvec")
_LONGEST_POLL_SECONDS = 3600.0
AFTER_ERROR = "had an error, an interrupt, an evaluation or a rebuild"
NEVER_RESET = "never been reset"


class Line:
    def __init__(self, started: Started, num_workers: int) -> None:
        self.transport, self.ledger, self.history, self.inbox = started[:4]
        self.working = False
        self.closed_because = ""
        self.is_guarded = False  # whether each poll needs the inbox, even if it brings no message
        self.may_be_spent = False  # whether any reset may end its worker, which has one env
        self.longest_poll: float | None = None
        self.sleepers, self.clock = Sleepers(), Timekeeper(num_workers)
        self.parking = Parking(num_workers if self.transport.shares_memory else 0)
        self._table = self.ledger.table

    def ask(self, requests: Mapping[int, Query]) -> None:
        self.ledger.ask(requests)
        for worker, request in requests.items():
            self.transport.send(worker, request)

    def poll(self, wanted: int, deadline: float | None, eager: bool, unsent: int = 0) -> bool:
        """Wait for some replies, or less long, and return False once the deadline has passed.

        `unsent` is the command of a lock-step, to be sent once the caller's threads are parked: a
        worker that it wakes may take our core, and leave them to spin.
        """
        self.working = True
        table, timeout, began = self._table, self.longest_poll, monotonic()
        if deadline is not None:
            timeout = min(max(deadline - began, 0), timeout or _LONGEST_POLL_SECONDS)
        ready_before = table.ready
        if unsent or (eager and began > self.parking.due and self._is_for_all(wanted)):
            events = self.parking.wait(partial(self._send_and_poll, unsent, timeout, wanted))
        else:
            events = self.transport.poll(table, timeout, wanted, eager)
        now = self.clock.note_wait(began)
        if self.closed_because:
            self.start_afresh()
        if self.sleepers.waiting:
            self._after_disarming(bool(events) or table.ready > ready_before)
        if events or self.is_guarded:
            self.inbox.absorb(events, ready_before)
            if self.ledger.deaths:
                raise reports.deaths(self.ledger.deaths)
        return deadline is None or now < deadline

    def wait(
        self, missing: Callable[[], int], deadline: float | None = None, *, eager: bool = False
    ) -> bool:
        """Take replies until none is `missing`, and return False if the deadline comes first."""
        in_time, was_working = True, self.working
        while (count := missing()) > 0 and in_time:
            in_time = self.poll(count, deadline, eager)
        self.working = was_working
        return count <= 0

    def behind_with_rows(self) -> int:
        """Return how many replies must come before a lock-step can begin."""
        ledger = self.ledger
        if ledger.unsettled:
            ledger.settle(self._is_busy)
        return ledger.replies_owed() or len(ledger.unsettled)

    def behind_with_jobs(self, workers: Collection[int]) -> int:
        """The mailboxes have room for one step or reset of each env, and for one job.

        No job is sent behind a reset that is yet to be made again, or it would overtake that.
        """
        ledger = self.ledger
        if ledger.unsettled:
            ledger.settle(self._is_busy)
        behind = ledger.unsettled.union(ledger.asked, self.inbox.recovery.retiring)
        if self.may_be_spent:
            behind.update(ledger.owed(workers))
        return len(behind.intersection(workers))

    def discard(self) -> None:
        ledger = self.ledger
        self.wait(self.behind_with_rows)
        self.working = True
        if ledger.faults:
            error = reports.faults(ledger.faults.values(), lost=())
            _log.warning("A discarded result of %s: %s", name_envs(ledger.faults), repr(error))
        ledger.remove(None)
        self.working = False

    def require_all_idle(self) -> None:
        require_reset(self.ledger.needs_reset)
        if self._table.in_flight and not self.ledger.lock_step:
            busy = name_envs(self.ledger.in_flight().tolist())
            raise BusyError(f"cannot step every env with {busy} in flight")

    def fail(self, error: Exception) -> NoReturn:
        """Raise an error that leaves the bookkeeping sound."""
        self.working = False
        raise error

    def start_afresh(self) -> None:
        """Keep the interrupt rule, or say why the pool cannot go on."""
        if self.closed_because:
            raise ClosedError(f"this vector env cannot be used: {self.closed_because}")
        if self.ledger.deaths:
            raise reports.deaths(self.ledger.deaths)
        self.cancel_job()
        self.ledger.forget_all()
        self.inbox.recovery.after_interrupt()
        self.working = False

    def cancel_job(self) -> None:
        """One that steps the envs stops at its next step."""
        if any(map(runs_envs, self.ledger.asked.values())):
            self.transport.cancel(self.ledger.awaited_id)

    def _is_busy(self, worker: int) -> bool:
        return worker in self.inbox.recovery.retiring or self.transport.busy(worker)

    def _is_for_all(self, wanted: int) -> bool:
        """Otherwise envs step while the caller computes, and parking costs more than it saves."""
        return bool(self.ledger.lock_step) or wanted >= self._table.owed

    def _send_and_poll(self, unsent: int, timeout: float | None, wanted: int) -> Events:
        if unsent:
            self.transport.send_steps(unsent, None)
        return self.transport.poll(self._table, timeout, wanted, True)

    def _after_disarming(self, has_news: bool) -> None:
        """To rouse the sleepers for no news would have them rouse each other for ever."""
        if has_news:
            self.sleepers.rouse()
        else:
            self.transport.doorbell()


def require_reset(env_ids: set[int], why: str = AFTER_ERROR) -> None:
    if env_ids:
        raise ResetNeededError(f"call reset() first: {name_envs(env_ids)} {why}")
