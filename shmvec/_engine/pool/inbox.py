"""Take the workers' replies, and enter them in the ledger."""

from __future__ import annotations

from collections.abc import Sequence

from shmvec._engine.pool.hangs import HangWatch
from shmvec._engine.pool.history import History
from shmvec._engine.pool.ledger import Ledger
from shmvec._engine.pool.recovery import Recovery
from shmvec._engine.transport.base import Events, Transport
from shmvec._engine.wire.failures import Failure
from shmvec._engine.wire.messages import Answer, Done, Ended, Exited, Message, Report, Waiting


class Inbox:
    def __init__(self, transport: Transport, ledger: Ledger, history: History) -> None:
        self.recovery = Recovery(transport, ledger, history)
        self.watch: HangWatch | None = None
        self.waiting_share: float | None = None  # of the envs' steps, once it is large
        self.must_warn_of_waiting = False
        self.keeps_rows = False
        self.pids = [0] * len(transport.groups)
        self._ledger = ledger
        self._history = history

    def absorb(self, events: Events, ready_before: int) -> None:
        """`ready_before` is how many rows were ready before the poll that gave these events."""
        ledger, table, recovery = self._ledger, self._ledger.table, self.recovery
        faults: list[tuple[int, Failure | Exited]] = []
        for worker, reply in events:
            if isinstance(reply, int):
                table.accept(worker, reply)
            else:
                faults += [(worker, fault) for fault in self._on_message(worker, reply)]
        if self.keeps_rows and table.ready > ready_before:
            self._history.record(ledger, table.oldest(table.ready)[ready_before:])
        # Only now: rebuilding an env needs its last row on record.
        for worker, fault in faults:
            if isinstance(fault, Exited):
                recovery.on_exit(worker, fault)
            else:
                recovery.on_failure(worker, fault)
        for worker, reply in events if recovery.retiring else ():
            if type(reply) is Answer:
                recovery.on_answer(worker, reply.request)
        if self.watch is not None and not ledger.deaths:
            for hang in self.watch.find():
                if not recovery.abandon_threads(hang, self.watch.step_timeout):
                    self.watch.forget(hang.worker)
                    recovery.on_hang(hang, self.watch.step_timeout)

    def _on_message(self, worker: int, message: Message) -> Sequence[Failure | Exited]:
        match message:
            case Done():
                return self._on_done(worker, message)
            case Answer(request, results, pid, effects):
                self.pids[worker] = pid
                for env_id, label in effects:
                    self._history.note_effect(env_id, label)
                self._ledger.accept_answer(worker, request, results)
                if results and type(results[0]) is Report:  # now, as its worker may die next
                    self._history.note_report(worker, self._ledger.groups[worker], results[0])
            case Ended(command, env_id, step):
                self._ledger.note_last_step(command, env_id, step)
            case Exited():
                return [message]
            case Waiting(share):
                self.waiting_share = share
                self.must_warn_of_waiting |= len(self._ledger.groups[worker]) > 1
        return ()

    def _on_done(self, worker: int, done: Done) -> list[Failure]:
        if done.schemas:
            self._history.columns.learn(worker, done.schemas)
        if not self._ledger.accept_done(worker, done):
            return []
        for ids, copies in done.copies:
            self._history.ring.copy_in(self._ledger.slot, ids, copies)
        return done.failures
