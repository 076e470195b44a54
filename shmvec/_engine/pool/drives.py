"""Jobs that step the envs themselves. A worker pauses its own while an env of its is rebuilt."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn, cast

from shmvec._base.objects import pickling
from shmvec._engine.pool import reports
from shmvec._engine.pool.jobs import Outcome
from shmvec._engine.pool.ledger import Fault, as_ids
from shmvec._engine.pool.line import Line
from shmvec._engine.pool.requests import Splitter
from shmvec._engine.wire.messages import Report, Run
from shmvec._engine.worker.crew import Order


class Drive(NamedTuple):
    """`function(crew, task, shared)` in every worker, as a generator. The first fault ends all.

    A worker that is lost begins its task again, with envs that have lost their episodes. One that
    `rebuild_every` replaces leaves its successor a bequest.
    """

    function: Callable[..., object]
    tasks: Sequence[object]  # one for each worker
    shared: object  # it holds nothing of the user's but pickles
    name: str  # for `finish`
    label: str
    refusal: str  # what other calls are told until then
    is_wanted: Callable[[], bool]  # if not, another call ends it instead


class Driving:
    """One that has been sent."""

    def __init__(self, line: Line, splitter: Splitter, drive: Drive) -> None:
        self._line, ledger = line, line.ledger
        orders = [
            Order(splitter.dumps(task, drive.label), drive.shared, drive.label)
            for task in drive.tasks
        ]
        line.require_all_idle()
        line.wait(lambda: line.behind_with_jobs(range(len(orders))))
        line.working, self._id = True, ledger.new_id()
        ledger.note_unseen_rows(None)
        self._requests = {
            worker: Run(self._id, [*group], drive.function, (), orders[worker], True)
            for worker, group in enumerate(ledger.groups)
        }
        line.ask(self._requests)

    def finish(self) -> Outcome:
        line, ledger, values = self._line, self._line.ledger, dict[int, bytes]()
        line.working = True
        try:
            while len(values) < len(self._requests):
                line.wait(lambda: int(not ledger.answers))
                answers, ledger.answers = ledger.answers, {}
                found = [x for y in answers.values() for x in (y if type(y) is list else [y])]
                if faults := [each for each in found if type(each) is not Report]:
                    self._give_up(cast(list[Fault], faults))
                for worker, report in zip(answers, cast(list[Report], found), strict=True):
                    self._go_on(worker, report)
                    values |= {} if report.value is None else {worker: report.value}
        finally:
            if len(values) < len(self._requests) and not line.closed_because:
                line.transport.cancel(self._id)
        ledger.take_answers()
        return Outcome([pickling.loads(values[worker]) for worker in self._requests])

    def _go_on(self, worker: int, report: Report) -> None:
        line = self._line
        if report.meters is not None:
            line.history.ring.add_meters(as_ids(line.ledger.groups[worker]), report.meters)
        if report.bequest is not None:
            request = self._requests[worker]
            order = cast(Order, request.shared)._replace(bequest=report.bequest)
            line.ledger.asked[worker] = self._requests[worker] = request._replace(shared=order)
            line.inbox.recovery.on_spent(worker, report.crashes[0])
            return
        for failure in report.crashes:
            if not line.inbox.recovery.rebuild(worker, failure):
                self._give_up([failure])
        if report.value is None:
            line.ledger.asked[worker] = self._requests[worker]
            line.transport.send(worker, self._requests[worker])

    def _give_up(self, faults: Sequence[Fault]) -> NoReturn:
        ledger = self._line.ledger
        ledger.take_answers()
        ledger.unsettle()
        ledger.need_reset(ledger.everyone)
        self._line.fail(reports.faults(faults, lost=ledger.everyone))
