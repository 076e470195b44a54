"""Send requests, absorb replies, and deal with faults. It stores errors; the pool raises them."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from time import monotonic
from typing import Any

from shmvec._data import protocol
from shmvec._data.failures import Failure, add_note
from shmvec._data.protocol import SLOT_MASK, STREAM, WHOLE_GROUP, Message
from shmvec._data.ring import Ring
from shmvec._errors import StepTimeoutError, WorkerDiedError
from shmvec._pool import reports
from shmvec._pool.hangs import HangWatch
from shmvec._pool.history import MAX_RESTARTS_WITHOUT_PROGRESS, History
from shmvec._pool.reader import Reader
from shmvec._transport.base import Backend, Events

_log = logging.getLogger("shmvec")
_GAVE_UP = f"shmvec gave up after {MAX_RESTARTS_WITHOUT_PROGRESS} restarts without a good step."


class Dispatcher:
    """An env in flight is in exactly one of `owed`, `ready`, `failures` and `dropped`."""

    ring: Ring
    reader: Reader

    def __init__(self, backend: Backend, history: History) -> None:
        self.backend = backend
        self.history = history
        self.groups = backend.groups
        self.restarts = False
        self.watch: HangWatch | None = None
        self.order = 0  # of the latest step or reset; a replay uses it again
        self.owed: list[set[int]] = [set() for _ in self.groups]
        self.resetting: dict[int, bytes | None] = {}  # the arguments of owed resets
        self.ready: list[int] = []  # oldest first
        self.asked: dict[int, tuple[Any, ...]] = {}  # unanswered calls, by worker
        self.answers: dict[int, list[Any]] = {}
        self.failures: list[Failure] = []
        self.dropped: set[int] = set()  # lost with a hung worker
        self.timeout: StepTimeoutError | None = None
        self.death: WorkerDiedError | None = None  # for good: the pool can only be closed
        self.waiting_share: float | None = None
        self._being_rebuilt: set[int] = set()

    def send_rows(self, worker: int, env_ids: Iterable[int], request: Message) -> None:
        self.owed[worker].update(env_ids)
        if self.watch is not None:
            self.watch.frozen_since.pop(worker, None)
        self.backend.send(worker, request)

    def absorb_whole_step(self, events: Events | None) -> bool:
        """Absorb a lane step that needs no bookkeeping. If it does, do nothing and return False."""
        if self.restarts:  # every row must be recorded
            return False
        if events is None:
            return True
        noted = [reply[2] for _, (reply,) in events if reply != WHOLE_GROUP]
        if len(events) < len(self.groups) or any(
            max(each)[0] >= protocol.FAILURE for each in noted
        ):
            return False
        for notes in noted:
            for (note, env_id), value in notes.items():
                self.reader.notes.setdefault(env_id, {})[note] = value
        return True

    def adopt_step(self, events: Events | None) -> None:
        """Absorb what `Lane.collect` or `Lane.leave` returned."""
        if events is None:
            events = [(worker, [WHOLE_GROUP]) for worker in range(len(self.groups))]
        for owed, group in zip(self.owed, self.groups, strict=True):
            owed.update(group)
        if self.watch is not None:
            self.watch.frozen_since.clear()
        self._absorb(events)

    def ask(self, worker: int, request: tuple[Any, ...]) -> None:
        self.asked[worker] = request
        self.backend.send(worker, request)

    def pump(self, deadline: float | None) -> None:
        """Wait for something to happen, until `deadline` at most."""
        timeout = None if deadline is None else min(max(deadline - monotonic(), 0), 3600)
        watch = self.watch
        if watch is not None and (timeout is None or timeout > watch.interval):
            timeout = watch.interval
        self._absorb(self.backend.poll(timeout))
        if watch is not None and self.death is None:
            for worker, mark in watch.find():
                self._on_hang(worker, mark, watch.step_timeout)

    def forget_work(self) -> None:
        """Forget every result, once the workers are idle."""
        for owed in self.owed:
            owed.clear()
        for pending in (self.resetting, self.ready, self.asked, self.dropped, self.reader.notes):
            pending.clear()
        for failure in self.failures:
            _log.warning(
                "env %d raised during a %s whose result was discarded: %s",
                *(failure.env_id, failure.operation, failure.summary),
            )
        self.failures.clear()

    def recover(self) -> None:
        """Make the bookkeeping sound after an interrupt. What was in flight is not replayed."""
        self.forget_work()
        for worker in {*self.backend.recover(), *self._being_rebuilt}:
            self._replace(worker)

    def _absorb(self, events: Events) -> None:
        ready = self.ready
        already = len(ready)
        for worker, replies in events:
            if self.watch is not None:
                self.watch.frozen_since.pop(worker, None)
            arrived: list[int] = []
            for reply in replies:
                if type(reply) is int:
                    if reply == WHOLE_GROUP:
                        arrived += self.groups[worker]
                    elif reply >= 0:
                        arrived.append(reply)
                    continue
                # What follows may rebuild the worker's envs, which needs their rows on record.
                if arrived:
                    self._accept(worker, arrived)
                    arrived = []
                if reply[0] == protocol.ROWS:
                    self._on_rows(worker, reply[1], reply[2])
                elif reply[0] == protocol.ANSWER:
                    self.asked.pop(worker, None)
                    self.answers[worker] = reply[1]
                else:
                    self._on_exit(worker, reply[1], reply[2])
            if arrived:
                self._accept(worker, arrived)
        if len(events) > 1 and self.order & STREAM and self.ring.layout.shared:
            ready[already:] = sorted(ready[already:], key=self.ring.finished_at.data.__getitem__)

    def _accept(self, worker: int, env_ids: list[int]) -> None:
        self.ready += env_ids
        self.owed[worker].difference_update(env_ids)
        if self.resetting:
            reset = self.resetting.keys() & env_ids
            repeats = {each for each in reset if self.resetting.pop(each) is None}
            env_ids = [each for each in env_ids if each not in repeats] if repeats else env_ids
        if self.restarts and env_ids:
            slot = self.order & SLOT_MASK
            self.history.record(self.ring, slot, worker, env_ids, self.reader.notes)

    def _on_rows(self, worker: int, env_ids: list[int], notes: dict[tuple[int, int], Any]) -> None:
        failures = []
        for (note, env_id), value in notes.items():
            if note < protocol.FAILURE:
                self.reader.notes.setdefault(env_id, {})[note] = value
            elif note == protocol.FAILURE:
                failures.append(value)
            elif note == protocol.SCHEMAS:
                for schema in value:
                    self.reader.columns.learn(schema)
            elif note == protocol.COPIES:
                self.ring.copy_in(value[0], env_ids, value[1])
            elif self.waiting_share is None:
                self.waiting_share = value
        if failures:
            env_ids = [each for each in env_ids if (protocol.FAILURE, each) not in notes]
        self._accept(worker, env_ids)
        for failure in failures:
            self._on_failure(worker, failure)

    def _on_failure(self, worker: int, failure: Failure) -> None:
        env_id = failure.env_id
        if self.restarts and failure.crashed and self._can_replay(worker, [env_id]):
            if self.history.allows_restart(worker, env_id):
                _log.warning(
                    "Rebuilding env %d, which raised during %s:\n%s",
                    *(env_id, failure.operation, failure.traceback.rstrip()),
                )
                self._being_rebuilt.add(worker)
                self._revive(worker, [env_id])
                return
            failure.remark = _GAVE_UP
        self.owed[worker].discard(env_id)
        self.resetting.pop(env_id, None)
        self.failures.append(failure)

    def _on_exit(self, worker: int, how: str, hopeless: bool) -> None:
        awaited = None
        if worker in self.asked:
            awaited = protocol.OPERATION_NAMES[self.asked[worker][0]]
        elif self.owed[worker]:
            awaited = "reset" if self.owed[worker] & self.resetting.keys() else "step"
        mark = self.backend.activity(worker)[0]
        error = reports.death(worker, self.groups[worker], how, mark, awaited)
        if (hopeless or not self._restarted(worker, mark, error)) and self.death is None:
            self.death = error

    def _on_hang(self, worker: int, mark: int, step_timeout: float) -> None:
        error = reports.hang(worker, self.groups[worker], mark, step_timeout)
        if not self._restarted(worker, mark, error):
            self.timeout = self.timeout or error
            self.dropped.update(self.groups[worker])
            for env_id in self.groups[worker]:
                self.resetting.pop(env_id, None)
            self.owed[worker].clear()
            self._replace(worker)

    def _restarted(self, worker: int, mark: int, error: Exception) -> bool:
        if not (self.restarts and self._can_replay(worker, self.groups[worker])):
            return False
        if not self.history.allows_restart(worker, protocol.read_mark(mark)[1] if mark else None):
            add_note(error, _GAVE_UP)
            return False
        _log.warning("Restarting worker %d: %s", worker, error)
        self._replace(worker)
        return True

    def _can_replay(self, worker: int, env_ids: Iterable[int]) -> bool:
        """A step of an env that was never reset has no episode to report as lost."""
        stepping = self.owed[worker].intersection(env_ids) - self.resetting.keys()
        return all(self.history.has_row[env_id] for env_id in stepping)

    def _replace(self, worker: int) -> None:
        self._being_rebuilt.add(worker)
        self.backend.replace(worker)
        self.backend.send(worker, (protocol.ATTACH, self.ring.layout))
        self._revive(worker, self.groups[worker])
        if worker in self.asked:
            self.backend.send(worker, self.asked[worker])

    def _revive(self, worker: int, env_ids: Sequence[int]) -> None:
        """Rebuild envs and ask again what they owe. A stand-in answers a step; see LostEpisode."""
        revivals = [self.history.revival(self.ring, env_id) for env_id in env_ids]
        self.backend.send(worker, (protocol.REVIVE, revivals))
        self._being_rebuilt.discard(worker)
        owed = sorted(self.owed[worker].intersection(env_ids))
        resets = [env_id for env_id in owed if env_id in self.resetting]
        steps = [env_id for env_id in owed if env_id not in self.resetting]
        if resets:
            arguments = [self.resetting[env_id] for env_id in resets]
            self.send_rows(worker, resets, (protocol.RESET, resets, self.order, arguments))
        if steps:
            self.send_rows(worker, steps, (protocol.STEP, steps, self.order, [None] * len(steps)))
