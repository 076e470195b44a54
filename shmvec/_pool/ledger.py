"""The ledger: it alone knows each env's status, and which requests are outstanding."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from shmvec._data.failures import Failure
from shmvec._data.messages import ID_STEP, LOW_BITS, WHOLE_GROUP, Extras
from shmvec._errors import StepTimeoutError, WorkerDiedError


class Ledger:
    """An env in flight is owed by its worker, or `ready`, or in `faults`.

    Ledger rule: a request is entered before it is sent, and an env has one step or reset entered
    at most. Ids only grow, and a reply counts only if it names a request that was not forgotten. A
    row leaves by `remove` or `forget_rows`, once the caller has it or an error that names its env.

    A lock-step is one entry for all envs. Only one that has to be run again gets its own.
    """

    def __init__(self, groups: list[range]) -> None:
        self.groups = groups
        self.everyone = range(groups[-1].stop)
        self.ids = frozenset(self.everyone)
        self.worker_of = [worker for worker, group in enumerate(groups) for _ in group]
        self.command = 0  # of the latest step or reset
        self.lock_step = 0  # the id of the one in flight, if any
        self.answered: set[int] = set()  # the workers that are done with it
        self.again: set[int] = set()  # the envs that are being run again within it
        self.sent: set[int] = set()  # the envs in flight, outside a lock-step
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
        self._oldest_id = 0  # that has not been forgotten

    def new_id(self) -> int:
        self._last_id += ID_STEP
        return self._last_id

    def enter_lock_step(self, how: int) -> int:
        """Return the command. `how` is its low bits."""
        self.lock_step = self.new_id()
        self.command = self.lock_step | how
        return self.command

    def enter(self, env_ids: Iterable[int], how: int) -> int:
        (self.again if self.lock_step else self.sent).update(env_ids)
        self.command = self.new_id() | how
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
        if self.lock_step:
            return len(self.groups) - len(self.answered) + len(self.again)
        return len(self.sent) - len(self.ready) - len(self.faults)

    def owed(self, env_ids: Iterable[int]) -> list[int]:
        """Return those of these envs whose workers have yet to answer for them."""
        if self.lock_step:
            answered, worker_of = self.answered, self.worker_of
            return [
                each for each in env_ids if each in self.again or worker_of[each] not in answered
            ]
        return sorted(self.sent.intersection(env_ids).difference(self.ready, self.faults))

    def counts(self, request: int) -> bool:
        return request >= self._oldest_id

    def accept_tickets(self, worker: int, tickets: Sequence[int]) -> None:
        if not self.lock_step:
            oldest = self._oldest_id
            self.ready += [ticket & LOW_BITS for ticket in tickets if ticket >= oldest]
            return
        for ticket in tickets:
            env_id = ticket & LOW_BITS
            self.ready += self.accept(worker, ticket, None if env_id == WHOLE_GROUP else [env_id])

    def accept(self, worker: int, request: int, env_ids: Sequence[int] | None) -> Sequence[int]:
        """Return the envs that a reply answers for, or none if it is stale."""
        if not self.counts(request):
            return ()
        if env_ids is None:
            self.answered.add(worker)
            return self.groups[worker]
        self.again.difference_update(env_ids)
        return env_ids

    def accept_answer(self, worker: int, request: int, results: Any) -> None:
        if worker in self.asked and self.asked[worker].id == request:
            del self.asked[worker]
            if request == self.question:
                self.answers[worker] = results

    def write_off(self, worker: int) -> list[int]:
        """Return what a lost worker owes, which it will now never answer."""
        owed = self.owed(self.groups[worker])
        self.again.difference_update(owed)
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
            for env_id in belongings and belongings.keys() & env_ids:
                del belongings[env_id]

    def forget_rows(self) -> None:
        """Let go of every row, as at the end of a lock-step."""
        self.lock_step, self._oldest_id = 0, self._last_id + ID_STEP
        self.answered, self.again, self.sent, self.ready = set(), set(), set(), []
        self.faults, self.resets, self.last_steps, self.extras = {}, {}, {}, {}

    def forget_all(self) -> None:
        """Start afresh after an interrupt, which may have left any entry half made."""
        self.needs_reset.update(self.everyone)
        self.unsettled.update(range(len(self.groups)))
        self.forget_rows()
        self.asked, self.question, self.answers = {}, 0, {}
