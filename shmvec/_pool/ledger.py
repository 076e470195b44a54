"""The ledger: it alone knows each env's status, and which requests are outstanding."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from shmvec._data.failures import Failure
from shmvec._data.messages import ID_STEP, LOW_BITS, WHOLE_GROUP, Extras
from shmvec._errors import StepTimeoutError, WorkerDiedError


class Ledger:
    """An env in flight is owed by its worker, or `ready`, or in `faults`.

    Ledger rule: a request is entered before it is sent, and a reply counts only if it names the
    request that is entered for its env. A row leaves by `remove` or `forget_rows`, once the caller
    has it or is given an error that names its env.

    A lock-step is one entry for all envs. Only one that has to be run again gets its own.
    """

    def __init__(self, groups: list[range]) -> None:
        self.groups = groups
        self.everyone = range(groups[-1].stop)
        self.worker_of = [worker for worker, group in enumerate(groups) for _ in group]
        self.command = 0  # of the latest step or reset
        self.lock_step = 0  # the id of the one in flight, if any
        self.answered: set[int] = set()  # the workers that are done with it
        self.sent: set[int] = set()  # the envs in flight, outside a lock-step
        self.running: dict[int, int] = {}  # the request that each of them has yet to answer
        self.ready: list[int] = []  # oldest first
        self.faults: dict[int, Failure | StepTimeoutError | WorkerDiedError] = {}
        # What belongs to a row that is owed or ready.
        self.resets: dict[int, bytes | None] = {}  # the arguments, if it is a reset's
        self.last_steps: dict[int, bytes] = {}  # from an `Ended`
        self.extras: dict[int, Extras] = {}
        # Each worker's unanswered request of another kind, and the answers that are awaited.
        self.asked: dict[int, Any] = {}
        self.question = 0
        self.answers: dict[int, list[Any] | StepTimeoutError] = {}
        self.unsettled: set[int] = set()  # workers that may be busy with forgotten requests
        self.needs_reset: set[int] = set()
        self.never_reset = set(self.everyone)
        self.deaths: list[WorkerDiedError] = []  # for good: the pool can only be closed
        self._last_id = 0

    def new_id(self) -> int:
        self._last_id += ID_STEP
        return self._last_id

    def enter_lock_step(self, how: int) -> int:
        """Return the command. `how` is its low bits."""
        self.lock_step = self._last_id = self._last_id + ID_STEP
        self.command = command = self._last_id | how
        return command

    def enter(self, env_ids: Sequence[int], how: int) -> int:
        request = self.new_id()
        self.running.update(dict.fromkeys(env_ids, request))
        if not self.lock_step:
            self.sent.update(env_ids)
        self.command = request | how
        return self.command

    def enter_resets(self, env_ids: Sequence[int], arguments: Sequence[bytes | None]) -> None:
        self.resets.update(zip(env_ids, arguments, strict=True))
        fresh = [env_id for env_id in env_ids if self.resets[env_id] is not None]
        self.needs_reset.difference_update(fresh)
        self.never_reset.difference_update(fresh)

    def in_flight(self) -> Sequence[int] | set[int]:
        return self.everyone if self.lock_step else self.sent

    def replies_owed(self) -> int:
        """Return how many replies would end all steps and resets, if each env has its own."""
        workers = len(self.groups) - len(self.answered) if self.lock_step else 0
        return workers + len(self.running)

    def owed_by(self, worker: int) -> list[int]:
        whole = self.lock_step and worker not in self.answered
        return [env_id for env_id in self.groups[worker] if whole or env_id in self.running]

    def request_for(self, env_id: int) -> int:
        """Return the id of the step or reset that this env may be at, or 0."""
        return self.running.get(env_id, self.lock_step)

    def accept_ticket(self, worker: int, ticket: int) -> None:
        env_id = ticket & LOW_BITS
        if self.running.get(env_id) == ticket - env_id:
            del self.running[env_id]
            self.ready.append(env_id)
        elif env_id == WHOLE_GROUP:
            self.ready += self.accept(worker, ticket - env_id, None)

    def accept(self, worker: int, request: int, env_ids: Sequence[int] | None) -> Sequence[int]:
        """Strike what a reply answers off what is owed. Return its envs, or none if it is stale."""
        if env_ids is None:
            if request != self.lock_step:
                return ()
            self.answered.add(worker)
            return self.groups[worker]
        if self.running.get(env_ids[0]) != request:
            return ()
        for env_id in env_ids:
            del self.running[env_id]
        return env_ids

    def accept_answer(self, worker: int, request: int, results: Any) -> None:
        if worker in self.asked and self.asked[worker].id == request:
            del self.asked[worker]
            if request == self.question:
                self.answers[worker] = results

    def write_off(self, worker: int) -> list[int]:
        """Return what a lost worker owes, which it will now never answer."""
        owed = self.owed_by(worker)
        for env_id in owed:
            self.running.pop(env_id, None)
        if self.lock_step:
            self.answered.add(worker)
        return owed

    def remove(self, env_ids: list[int]) -> None:
        """Let go of rows that are ready or have failed, outside a lock-step."""
        self.sent.difference_update(env_ids)
        if self.ready[: len(env_ids)] == env_ids:
            del self.ready[: len(env_ids)]
        else:
            self.ready[:] = filter(self.sent.__contains__, self.ready)
        for belongings in (self.faults, self.resets, self.last_steps, self.extras):
            if belongings:
                _drop(belongings, env_ids)

    def forget_rows(self) -> None:
        """Let go of every row, as at the end of a lock-step."""
        self.lock_step = 0
        self.answered, self.sent, self.running, self.ready = set(), set(), {}, []
        self.faults, self.resets, self.last_steps, self.extras = {}, {}, {}, {}

    def forget_all(self) -> None:
        """Start afresh after an interrupt, which may have left any entry half made."""
        self.needs_reset.update(self.everyone)
        self.unsettled.update(range(len(self.groups)))
        self.forget_rows()
        self.asked, self.question, self.answers = {}, 0, {}


def _drop(belongings: dict[int, Any], env_ids: Iterable[int]) -> None:
    for env_id in belongings.keys() & env_ids:
        del belongings[env_id]
