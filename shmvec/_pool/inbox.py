"""Take the workers' replies, and enter them in the ledger."""

from __future__ import annotations

from collections.abc import Sequence
from time import monotonic

from shmvec._data.failures import Failure
from shmvec._data.messages import SLOT_MASK, Answer, Done, Ended, Exited, Message, Waiting
from shmvec._pool.hangs import HangWatch
from shmvec._pool.history import History
from shmvec._pool.info_columns import InfoColumns
from shmvec._pool.ledger import Ledger
from shmvec._pool.recovery import Recovery
from shmvec._transport.base import Events, Transport

_LONGEST_POLL_SECONDS = 3600


class Inbox:
    columns: InfoColumns  # once there is a ring

    def __init__(self, transport: Transport, ledger: Ledger, history: History) -> None:
        self.recovery = Recovery(transport, ledger, history)
        self.watch: HangWatch | None = None
        self.waiting_share: float | None = None  # of the envs' steps, once it is large
        self.has_news_of_waiting = False
        self.pids = [0] * len(transport.groups)
        self._transport = transport
        self._ledger = ledger
        self._history = history

    def poll(self, deadline: float | None, wanted: int, eager: bool) -> Events:
        """Wait for `wanted` replies, until `deadline` or the next look for hangs at most."""
        timeout = None if self.watch is None else self.watch.interval
        if deadline is not None:
            timeout = min(max(deadline - monotonic(), 0), timeout or _LONGEST_POLL_SECONDS)
        return self._transport.poll(timeout, wanted, eager)

    def absorb(self, events: Events) -> None:
        ledger, recovery = self._ledger, self.recovery
        already = len(ledger.ready)
        faults: list[tuple[int, Failure | Exited]] = []
        in_order = len(events) == 1
        for worker, tickets, messages in events:
            for message in messages:
                in_order = False
                faults += [(worker, fault) for fault in self._on_message(worker, message)]
            ledger.accept_tickets(worker, tickets)
        if len(ledger.ready) > already:
            self._on_rows(already, in_order)
        # Only now: rebuilding an env needs its last row on record.
        for worker, fault in faults:
            if isinstance(fault, Exited):
                recovery.on_exit(worker, fault)
            else:
                recovery.on_failure(worker, fault)
        if self.watch is not None and not ledger.deaths:
            for worker, marks in self.watch.find():
                recovery.on_hang(worker, marks, self.watch.step_timeout)

    def _on_message(self, worker: int, message: Message) -> Sequence[Failure | Exited]:
        match message:
            case Done():
                return self._on_done(worker, message)
            case Answer(request, results, pid):
                self.pids[worker] = pid
                self._ledger.accept_answer(worker, request, results)
            case Ended(request, env_id, step) if self._ledger.counts(request):
                self._ledger.last_steps[env_id] = step
            case Exited():
                return [message]
            case Waiting(share):
                self.waiting_share = share
                self.has_news_of_waiting |= len(self._ledger.groups[worker]) > 1
        return ()

    def _on_done(self, worker: int, done: Done) -> list[Failure]:
        ledger, ring = self._ledger, self._history.ring
        assert ring is not None
        if done.schemas:
            self.columns.learn(worker, done.schemas)
        env_ids = ledger.accept(worker, done.request, done.env_ids)
        if not env_ids:
            return []
        for ids, copies in done.copies:
            ring.copy_in(ledger.command & SLOT_MASK, ids, copies)
        ledger.extras.update(done.extras)
        failed = {failure.env_id for failure in done.failures}
        if failed and self.watch is not None:
            self.watch.note_progress(env_ids)
        ledger.ready += [each for each in env_ids if each not in failed] if failed else env_ids
        return done.failures

    def _on_rows(self, already: int, in_order: bool) -> None:
        ledger, ring = self._ledger, self._history.ring
        assert ring is not None
        arrived = ledger.ready[already:]
        if not (in_order or ledger.lock_step) and ring.layout.shared:
            ledger.ready[already:] = sorted(arrived, key=ring.finished_at.data.__getitem__)
        if self.watch is not None:
            self.watch.note_progress(arrived)
        if self.recovery.restarts:
            self._history.record(ledger, arrived)
