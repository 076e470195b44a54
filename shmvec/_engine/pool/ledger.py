"""The ledger: it alone knows each env's status, and which requests are outstanding."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from shmvec._base.errors import StepTimeoutError, WorkerDiedError
from shmvec._base.trees import Array, Ids
from shmvec._engine.core import Core
from shmvec._engine.core.words import (
    HOLD_RESET,
    ID_STEP,
    LAST_ID,
    OWED,
    READY,
    REPORT_FAULTS,
    SLOT_SHIFT,
    WHOLE_GROUP,
    slot_of,
)
from shmvec._engine.wire.failures import Failure
from shmvec._engine.wire.messages import Done, Extras, Query, Result, Run

Fault: TypeAlias = Failure | StepTimeoutError | WorkerDiedError


def as_ids(env_ids: Iterable[int]) -> Array:
    return np.fromiter(env_ids, np.int64)


class Ledger:
    """An env in flight is owed by its worker, or ready, or has failed. Others only read this.

    Ledger rule: a request is entered before it is sent, and an env has one step or reset entered
    at most. A reply counts only if it names the request that its env is owed for. A row leaves by
    `remove`, once the caller has it or an error that names its env.
    """

    def __init__(self, core: Core, groups: list[range]) -> None:
        self.groups = groups
        self.everyone = range(size := groups[-1].stop)
        self.worker_of = [worker for worker, group in enumerate(groups) for _ in group]
        self._starts = as_ids([*(group.start for group in groups), size])
        self.commands, self.numbers = np.zeros(size, np.int64), np.zeros(size, np.int64)
        self._states = np.zeros(size, np.uint8)
        self.table = core.Table(self._starts, self.commands, self.numbers, self._states)
        self.lock_step = 0  # its command, if all envs were sent as one batch
        # What belongs to a row in flight.
        self.faults: dict[int, Fault] = {}
        self.resets: dict[int, bytes | None] = {}  # the arguments, if it is a reset's
        self.last_steps: dict[int, bytes] = {}  # from an `Ended`
        self.extras: dict[int, Extras] = {}
        # Each worker's unanswered request that writes no rows, and the answers that are awaited.
        self.asked: dict[int, Query] = {}
        self.awaited_id = 0
        self.answers: dict[int, list[Result] | Fault] = {}
        self.unsettled: set[int] = set()  # workers that may be busy with forgotten requests
        self.needs_reset: set[int] = set()
        self.never_reset = set(self.everyone)
        self.deaths: list[WorkerDiedError] = []  # for good: the pool can only be closed
        self._attempts: dict[int, int] = {}  # at the awaited request, by worker
        self._last_id = 0

    def new_id(self) -> int:
        """Ids begin again after 2**34 requests, by when no reply to an old one is on its way."""
        self._last_id = self._last_id % LAST_ID + ID_STEP
        return self._last_id

    # Steps and resets.

    def enter(self, env_ids: Ids, flags: int) -> int:
        """Enter a request for some idle envs, or a lock-step, and return its command."""
        command = self.new_id() | flags
        self.table.enter(command, env_ids)
        if env_ids is None:
            self.lock_step = command
        return command

    def enter_again(self, env_id: int) -> int:
        """Ask anew for an env's row, in the same place. Its action is not used again."""
        flags = self.commands.item(env_id) & (7 << SLOT_SHIFT | HOLD_RESET | REPORT_FAULTS)
        return self.enter(as_ids([env_id]), flags)

    def reports_faults(self, env_id: int) -> bool:
        """Return whether the env's latest request wants its faults, even in restart mode."""
        return bool(self.commands.item(env_id) & REPORT_FAULTS)

    def note_resets(self, env_ids: Sequence[int], arguments: Sequence[bytes | None]) -> None:
        self.resets.update(zip(env_ids, arguments, strict=True))
        if self.needs_reset or self.never_reset:
            fresh = [env_id for env_id in env_ids if self.resets[env_id] is not None]
            self.needs_reset.difference_update(fresh)
            self.never_reset.difference_update(fresh)

    def note_last_step(self, command: int, env_id: int, step: bytes) -> None:
        if self._awaits(command, env_id):
            self.last_steps[env_id] = step

    def drop_last_steps(self, env_ids: Array) -> None:
        for env_id in self.last_steps.keys() & env_ids.tolist() if self.last_steps else ():
            del self.last_steps[env_id]

    def note_unseen_rows(self, env_ids: Ids) -> None:
        """These envs have moved on in a way that no request stands for."""
        self.enter(env_ids, 0)
        self.remove(env_ids)

    def need_reset(self, env_ids: Iterable[int]) -> None:
        self.needs_reset.update(env_ids)

    @property
    def slot(self) -> int:
        return slot_of(self.lock_step)

    def in_flight(self) -> Array:
        return self._states.nonzero()[0]

    def replies_owed(self) -> int:
        """Return how many replies it takes at least to end all steps and resets."""
        if not (self.lock_step and self.table.owed):
            return self.table.owed
        return int(np.count_nonzero(np.add.reduceat(self._states == OWED, self._starts[:-1])))

    def owed(self, env_ids: Iterable[int]) -> list[int]:
        """Return those of these envs whose workers have yet to answer for them."""
        ids = as_ids(env_ids)
        return ids[self._states[ids] == OWED].tolist()  # type: ignore[no-any-return]

    def are_ready(self, env_ids: Iterable[int]) -> bool:
        return bool((self._states[as_ids(env_ids)] == READY).all())

    def accept_done(self, worker: int, done: Done) -> bool:
        """Make its rows ready, but for the failed ones. Return False if it is stale."""
        if not self._awaits(done.command, (done.env_ids or self.groups[worker])[0]):
            return False
        self.extras.update(done.extras)
        if done.failures:
            self.table.fail(as_ids(failure.env_id for failure in done.failures))
        for env_id in done.env_ids or [WHOLE_GROUP]:
            self.table.accept(worker, done.command | env_id)
        return True

    def fail(self, env_ids: Sequence[int], fault: Fault) -> None:
        """These envs give an error in place of their rows."""
        self.table.fail(as_ids(env_ids))
        self.faults.update(dict.fromkeys(env_ids, fault))

    def remove(self, env_ids: Ids) -> None:
        """Let go of rows that are ready or have failed, or of all."""
        self.table.remove(env_ids)
        if env_ids is None:
            self.lock_step = 0
        if self.faults or self.resets or self.last_steps or self.extras:
            gone = set(self.everyone if env_ids is None else env_ids.tolist())
            for belongings in (self.faults, self.resets, self.last_steps, self.extras):
                for env_id in belongings.keys() & gone:
                    del belongings[env_id]

    def _awaits(self, command: int, env_id: int) -> bool:
        return bool(self._states.item(env_id) == OWED and self.commands.item(env_id) == command)

    # Requests that write no rows.

    def ask(self, requests: Mapping[int, Query]) -> None:
        """Enter one request's part for each of some workers. Earlier answers no longer count."""
        self.answers, self._attempts = {}, {}
        self.asked.update(requests)
        self.awaited_id = next((request.id for request in requests.values()), 0)

    def accept_answer(self, worker: int, request: int, results: list[Result] | Fault) -> None:
        if worker in self.asked and self.asked[worker].id == request:
            del self.asked[worker]
            if request == self.awaited_id:
                self.answers[worker] = results

    def to_ask_again(self, worker: int) -> Query | None:
        """Return what a replaced worker must be sent again, and drop what nobody awaits."""
        if worker in self.asked and self.asked[worker].id != self.awaited_id:
            del self.asked[worker]
        request = self.asked.get(worker)
        if type(request) is not Run:
            return request
        self._attempts[worker] = self._attempts.get(worker, 0) + 1
        return request._replace(attempt=self._attempts[worker])

    def take_answers(self) -> dict[int, list[Result] | Fault]:
        answers, self.answers, self.awaited_id = self.answers, {}, 0
        return answers

    # Deaths and interrupts.

    def unsettle(self) -> None:
        self.unsettled.update(range(len(self.groups)))

    def settle(self, is_busy: Callable[[int], bool]) -> None:
        self.unsettled = set(filter(is_busy, self.unsettled))

    def forget_all(self) -> None:
        """Start afresh after an interrupt, which may have left any entry half made."""
        self.needs_reset.update(self.everyone)
        self.unsettle()
        self.remove(None)
        self.asked, self.awaited_id, self.answers = {}, 0, {}
