"""Rebuild envs, after a fault or as planned. It enters errors; the pool raises them."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping, Sequence

from shmvec._base.errors import (
    StepTimeoutError,
    WorkerDiedError,
    add_note,
    blame,
    mark_restarted,
    name_envs,
)
from shmvec._engine.core.words import HOLD_RESET
from shmvec._engine.pool import reports
from shmvec._engine.pool.hangs import Hang
from shmvec._engine.pool.history import MAX_RESTARTS_WITHOUT_PROGRESS, History
from shmvec._engine.pool.ledger import Fault, Ledger
from shmvec._engine.transport.base import Transport
from shmvec._engine.wire.failures import Failure
from shmvec._engine.wire.messages import (
    Abandon,
    Attach,
    Build,
    Exited,
    Maker,
    Reset,
    Revive,
    Run,
    Step,
    runs_envs,
)
from shmvec._engine.worker import activity, seat

_log = logging.getLogger("shmvec")
_GAVE_UP = f"shmvec gave up after {MAX_RESTARTS_WITHOUT_PROGRESS} restarts without a good step."
_NEVER_ENDED = (
    f"shmvec gave up after {MAX_RESTARTS_WITHOUT_PROGRESS} restarts, each of which lost all of "
    "that worker's steps in this call. Ask for fewer steps at a time, or step from the caller."
)


class Recovery:
    """If it `restarts`, it rebuilds what was lost and asks again for the rows that were owed.

    An env whose request wants its faults reported is rebuilt too, but gives its error in place of
    its row. Whoever asked for that decides whether to try again, and when to give up.

    Retiring rule: a worker that is replaced as planned first closes its env, as a job. It gets no
    other request, as its env is owed or it counts as busy. Its answer or its loss ends that.
    """

    def __init__(self, transport: Transport, ledger: Ledger, history: History) -> None:
        self.restarts = False  # not before the envs have been built
        self.has_threads = False
        self._transport = transport
        self._ledger = ledger
        self._history = history
        self._groups = transport.groups
        self._being_rebuilt: set[int] = set()  # workers that an interrupt would leave half made
        self.retiring: dict[int, object] = {}  # each with the seed of the reset that it refused
        self._closing: dict[int, int] = {}  # those whose job has been sent, with its id
        self.swapped: dict[int, list[int]] = {}  # by worker, the envs of a `rebuild` under way
        self.accidents: list[Fault] = []  # workers that its factories have cost
        self._calls_told: set[str] = set()

    def is_alone(self, env_id: int) -> bool:
        group = self._groups[self._ledger.worker_of[env_id]]
        return len(group) == 1 and not self._transport.in_process

    def swap(self, shares: dict[int, list[int]], makers: Mapping[int, Maker]) -> None:
        """Rebuild some idle envs. They are `swapped` until whoever asks for it clears that."""
        self.swapped, self.accidents, self._history.on_trial = dict(shares), [], dict(makers)
        for worker, env_ids in shares.items():
            if self.is_alone(env_ids[0]):
                self._retire(worker, None)
            else:
                self._revive(worker, env_ids, is_fault=False)

    def warn_of_calls(self, env_ids: Sequence[int]) -> None:
        """Before a planned rebuild: name each call whose effects it loses, once for the pool."""
        if calls := [x for x in self._history.calls_of(env_ids) if x not in self._calls_told]:
            self._calls_told.update(calls)
            _log.warning("Rebuilding %s as asked.%s", name_envs(env_ids), reports.lost_calls(calls))

    def on_spent(self, worker: int, failure: Failure) -> None:
        self.warn_of_calls([failure.env_id])
        self._retire(worker, failure.seed)

    def on_answer(self, worker: int, request: int) -> None:
        if self._closing.get(worker) == request:
            self._renew(worker)

    def on_failure(self, worker: int, failure: Failure) -> None:
        env_id = failure.env_id
        if failure.is_spent:
            self._ledger.enter_again(env_id)
            self._history.note_ending(env_id)
            return self.on_spent(worker, failure)
        crashed = self.restarts and failure.crashed and not failure.is_the_callers()
        if crashed and self._can_replay([env_id]) and self.rebuild(worker, failure):
            if not self._ledger.reports_faults(env_id):
                return self._replay(worker, [env_id])
            failure.restarted = True
        elif failure.env_is_gone:
            self._revive(worker, [env_id])
        self._ledger.fail([env_id], failure)
        if not failure.env_intact:
            self._ledger.need_reset([env_id])
        return None

    def rebuild(self, worker: int, failure: Failure) -> bool:
        """Return False if the env has crashed too often for that."""
        is_reported = self._ledger.reports_faults(failure.env_id)
        if not (is_reported or self._history.allows_restart(worker, failure.env_id)):
            failure.remark = _GAVE_UP
            return False
        _log.warning(
            "Rebuilding env %d, which raised during %s:\n%s%s",
            *(failure.env_id, failure.operation, failure.traceback.rstrip()),
            reports.lost_calls(self._history.calls_of([failure.env_id])),
        )
        self._revive(worker, [failure.env_id])
        return True

    def on_exit(self, worker: int, exited: Exited) -> None:
        ledger, marks = self._ledger, self._transport.activity(worker) or []
        owed = ledger.owed(self._groups[worker])
        awaited = None
        if worker in ledger.asked:
            awaited = "construction" if type(ledger.asked[worker]) is Build else "call"
        elif owed:
            awaited = "step" if ledger.resets.keys().isdisjoint(owed) else "reset"
        error = reports.death(worker, self._groups[worker], exited.cause, marks, awaited)
        if exited.hopeless or not self._restarted(worker, marks, error):
            ledger.deaths.append(error)

    def abandon_threads(self, hang: Hang, step_timeout: float) -> bool:
        """Give up hung threads alone, if that can save a neighbour's episode.

        If it cannot, a new worker costs nothing, and also frees whatever they are holding.
        """
        operations = {activity.read_mark(mark)[0] for mark in hang.marks}
        is_in_envs = operations and operations <= {activity.STEP, activity.RESET}
        if not (self.has_threads and is_in_envs) or hang.is_repeat:
            return False
        ledger, ring = self._ledger, self._history.ring
        others = set(self._groups[hang.worker]).difference(
            activity.read_mark(x)[1] for x in hang.stuck
        )
        playing = others - ledger.needs_reset - ledger.never_reset
        is_over = ring.terminated | ring.truncated
        if ring.layout.autoreset == "SameStep":
            is_over &= (ledger.commands & HOLD_RESET).astype(bool)
        if not ledger.owed(others) and is_over[list(playing)].all():
            return False
        env_ids = [activity.read_mark(mark)[1] for mark in hang.marks]
        self._transport.send(hang.worker, Abandon(ledger.new_id(), env_ids, step_timeout))
        return True

    def on_hang(self, hang: Hang, step_timeout: float) -> None:
        """Whoever handles the faults gets all suspects, as the first to hang may be a victim."""
        ledger, worker = self._ledger, hang.worker
        suspects = [x for x in hang.stuck if ledger.reports_faults(activity.read_mark(x)[1])]
        marks = sorted({*hang.marks, *suspects})
        error = reports.hang(worker, self._groups[worker], marks, step_timeout)
        if not self._restarted(worker, marks, error):
            self._fail_and_replace(worker, error)

    def _fail_and_replace(self, worker: int, error: WorkerDiedError | StepTimeoutError) -> None:
        ledger = self._ledger
        if calls := self._history.calls_of(self._groups[worker]):
            add_note(error, reports.lost_calls(calls).strip())
        ledger.need_reset(self._groups[worker])
        owed = ledger.owed(self._groups[worker])
        if owed:
            ledger.fail(owed, error)
        elif worker in ledger.asked:
            ledger.accept_answer(worker, ledger.asked[worker].id, error)
        else:
            _log.warning("%s", str(error))
        self._replace(worker)

    def after_interrupt(self) -> None:
        """Make the workers sound again. What was in flight is not replayed."""
        self._history.on_trial = {}
        planned = {*self.retiring, *(x for x, ids in self.swapped.items() if self.is_alone(ids[0]))}
        torn, busy = self._being_rebuilt, self._transport.busy
        torn.update(self._transport.recover())
        # A `close` that is under way goes on, as its answer is yet to come.
        self._closing = {x: job for x, job in self._closing.items() if x not in torn and busy(x)}
        torn.update(planned.difference(self._closing))
        self.retiring = {worker: self.retiring[worker] for worker in self._closing}
        for worker, env_ids in self.swapped.items():
            if worker not in planned | torn:
                self._revive(worker, env_ids, is_fault=False)
        for worker in sorted(torn):
            self._replace(worker, is_fault=worker not in planned)
        self.swapped.clear()

    def _retire(self, worker: int, seed: object) -> None:
        job = Run(self._ledger.new_id(), [*self._groups[worker]], seat.close, [None], None)
        self.retiring[worker] = seed
        self._transport.send(worker, job)
        self._closing[worker] = job.id

    def _renew(self, worker: int) -> None:
        self._closing.pop(worker, None)
        self._replace(worker, is_fault=False)
        self._history.note_seed(self._groups[worker][0], self.retiring.pop(worker))
        self._replay(worker, self._ledger.owed(self._groups[worker]))

    def _was_lost_in_a_rebuild(
        self, worker: int, marks: list[int], error: WorkerDiedError | StepTimeoutError
    ) -> bool:
        """Deal with a worker that was lost in a planned rebuild, unless it must be restarted."""
        if worker in self.retiring:
            if marks:
                _log.warning("%s", str(error))
            self._renew(worker)
            return True
        on_trial, env_ids = self._history.on_trial, self.swapped.get(worker, [])
        if not env_ids or env_ids[0] not in on_trial:
            return False
        is_building = any(activity.read_mark(mark)[0] == activity.BUILD for mark in marks)
        is_unseen = not self._transport.shares_memory and not marks
        if not (is_building or is_unseen or self.is_alone(env_ids[0])):
            return False
        self.accidents.append(error)
        for env_id in env_ids:
            del on_trial[env_id]
        if self.is_alone(env_ids[0]):
            self._replace(worker, is_fault=False)
        elif self.restarts:
            return False
        else:
            self._fail_and_replace(worker, error)
        return True

    def _restarted(
        self, worker: int, marks: list[int], error: WorkerDiedError | StepTimeoutError
    ) -> bool:
        if self._was_lost_in_a_rebuild(worker, marks, error):
            return True
        if not (self.restarts and self._can_replay(self._ledger.owed(self._groups[worker]))):
            return False
        at_work = {env_id: operation for operation, env_id in map(activity.read_mark, marks)}
        in_episodes = [each for each in at_work if at_work[each] in (activity.STEP, activity.RESET)]
        reported = self._ledger.owed(filter(self._ledger.reports_faults, in_episodes))
        in_job = worker in self._ledger.asked and runs_envs(self._ledger.asked[worker])
        culprit = next(iter(at_work)) if len(at_work) == 1 and not in_job else None
        if not (reported or self._history.allows_restart(worker, culprit)):
            add_note(error, _NEVER_ENDED if in_job else _GAVE_UP)
            return False
        calls = reports.lost_calls(self._history.calls_of(self._groups[worker]))
        _log.warning("Restarting worker %d: %s%s", worker, str(error), calls)
        owed = self._ledger.owed(self._groups[worker])
        self._replace(worker)
        self._replay(worker, [each for each in owed if each not in reported])
        if reported:
            mark_restarted(blame(error, reported))
            self._ledger.fail(reported, error)
            self._ledger.need_reset(reported)
        return True

    def _can_replay(self, env_ids: Iterable[int]) -> bool:
        """A step of an env that was never reset has no episode to report as lost."""
        return all(each in self._ledger.resets or self._history.has_row(each) for each in env_ids)

    def _replace(self, worker: int, is_fault: bool = True) -> None:
        ledger, transport, ring = self._ledger, self._transport, self._history.ring
        self._being_rebuilt.add(worker)
        transport.replace(worker)
        transport.send(worker, Attach(ledger.new_id(), ring.layout))
        self._revive(worker, self._groups[worker], is_fault)
        if (request := ledger.to_ask_again(worker)) is not None:
            transport.send(worker, request)

    def _revive(self, worker: int, env_ids: Sequence[int], is_fault: bool = True) -> None:
        ledger = self._ledger
        self._being_rebuilt.add(worker)
        self._history.restarts.update(env_ids if is_fault else ())
        revivals = [self._history.revival(each, ledger.last_steps.get(each)) for each in env_ids]
        self._transport.send(worker, Revive(ledger.new_id(), revivals, self._history.entropy))
        self._being_rebuilt.discard(worker)

    def _replay(self, worker: int, env_ids: list[int]) -> None:
        """Ask rebuilt envs again for their rows. A stand-in takes a step; see `LostEpisode`."""
        ledger = self._ledger
        for env_id in env_ids:
            command = ledger.enter_again(env_id)
            if env_id in ledger.resets:
                self._transport.send(
                    worker, Reset(command, [env_id], [ledger.resets[env_id]], True)
                )
            else:
                self._transport.send(worker, Step(command, [env_id], [None]))
