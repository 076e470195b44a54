"""Run jobs beside the envs: calls, reset options and snapshots all go this way."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from shmvec._base.errors import NotPicklableError, blame, from_signal_handler
from shmvec._base.objects import pickling
from shmvec._engine.pool import reports
from shmvec._engine.pool.history import Record
from shmvec._engine.pool.ledger import Fault
from shmvec._engine.pool.line import Line
from shmvec._engine.pool.requests import Splitter
from shmvec._engine.wire.failures import Failure
from shmvec._engine.wire.messages import Result, Run
from shmvec._engine.worker import seat
from shmvec._engine.worker.effects import Method


class Job(NamedTuple):
    """`function(seats, arguments, shared)` in each worker, with its share of these envs."""

    function: Callable[..., list[Result]]  # one of ours
    env_ids: Sequence[int]
    arguments: Sequence[object]  # one for each env; they must pickle
    label: str
    shared: Callable[[list[int]], object] = lambda _env_ids: None


class Call(NamedTuple):
    """`function(env, *arguments)` for each of these envs."""

    function: Callable[..., object]
    env_ids: Sequence[int]
    arguments: Sequence[tuple[object, ...]]
    label: str
    setting: str | None = None  # under this name it is made again on an env that is rebuilt
    method: Method | None = None  # if the user chose what it runs, whose effects a rebuild loses


class ResetOptions(NamedTuple):
    """Give every later reset of these envs some options."""

    env_ids: Sequence[int]
    options: Sequence[Mapping[str, Any] | None]


Work: TypeAlias = Job | Call | ResetOptions


@dataclasses.dataclass
class Outcome:
    """A value for each env, or for each worker of a `Drive`. One that failed has None."""

    values: list[Any]
    errors: list[Exception] = dataclasses.field(default_factory=list)  # one at most

    def get(self) -> list[Any]:
        if self.errors:
            raise self.errors.pop()  # to keep it would tie the caller's frames in a cycle
        return self.values


class Posted(NamedTuple):
    job: Job
    positions: dict[int, list[int]]  # by worker, where its envs are in the job's
    setting: str | None
    replaced: list[tuple[bytes, bytes] | None]  # each env's earlier setting of that name


class Jobs:
    def __init__(self, line: Line, splitter: Splitter) -> None:
        self._line, self._splitter = line, splitter

    def post(self, work: Work) -> Posted:
        """What a rebuilt env needs is noted first, as a worker may answer and then die."""
        line, history, setting = self._line, self._line.history, None
        if isinstance(work, Call):
            function, setting = self._splitter.dumps(work.function, work.label), work.setting
            pickled = self._splitter.each_once(work.arguments, f"an argument of {work.label}")
            method = work.method and (work.method.name, work.method.has_arguments)
            shared: seat.Calling = function, work.label, setting is not None, method
            job = Job(seat.call_envs, work.env_ids, pickled, work.label, lambda _: shared)
        elif isinstance(work, ResetOptions):
            options = self._pickled_options(work.options)
            job = Job(seat.set_options, work.env_ids, options, "set_reset_options")
        else:
            job = work
        positions = self._splitter.positions(job.env_ids)
        line.wait(lambda: line.behind_with_jobs(positions))
        request_id, requests, replaced = line.ledger.new_id(), {}, []
        for worker, own in positions.items():
            ids, each = [job.env_ids[at] for at in own], [job.arguments[at] for at in own]
            requests[worker] = Run(request_id, ids, job.function, each, job.shared(ids))
        line.working = True
        for at, env_id in enumerate(job.env_ids):
            if setting is not None:
                replaced.append(history.swap_setting(env_id, setting, (function, pickled[at])))
            elif isinstance(work, ResetOptions):
                history.adopt(env_id, {"options": options[at]})
        line.ask(requests)
        return Posted(job, positions, setting, replaced)

    def finish(self, posted: Posted, deadline: float | None) -> Outcome | None:
        """Return None at the deadline."""
        line, (job, positions, setting, replaced) = self._line, posted
        if not line.wait(lambda: len(positions) - len(line.ledger.answers), deadline, eager=True):
            return None
        answers, results = line.ledger.take_answers(), dict[int, Any]()
        for worker, own in positions.items():
            answer = answers[worker]  # or the one error that takes its place
            results.update(zip(own, answer if type(answer) is list else itertools.repeat(answer)))  # noqa: B905
        values, faults = [None] * len(results), list[Fault]()
        for at, result in results.items():
            if setting is not None and isinstance(result, Failure):
                line.history.swap_setting(job.env_ids[at], setting, replaced[at])
        line.working = False
        for at, result in sorted(results.items()):
            if type(result) is bytes:
                values[at] = _load(result, job.env_ids[at], job.label)
            else:
                faults.append(result)
        return Outcome(values, [reports.faults(faults, lost=())] if faults else [])

    def pickled(self, record: Record) -> Record:
        if "given" not in record:
            return record
        (settings, options), dumps = record["given"], self._splitter.dumps
        calls = {name: (dumps(x, name), dumps(y, name)) for name, x, y in settings}
        return record | {"settings": calls, "options": self._pickled_options([options])[0]}

    def _pickled_options(self, options: Sequence[Mapping[str, Any] | None]) -> list[bytes | None]:
        plain = {id(each): dict(each or {}) for each in options}
        pickled = self._splitter.each_once([plain[id(x)] for x in options], "the reset options")
        return [data if each else None for data, each in zip(pickled, options, strict=True)]


def _load(result: bytes, env_id: int, label: str) -> Any:  # noqa: ANN401 - as `pickle.loads`
    try:
        return pickling.loads(result)
    except Exception as error:
        if from_signal_handler(error):
            raise
        message = f"env {env_id}: the result of {label} cannot be unpickled: {error!r}"
        raise blame(NotPicklableError(message), [env_id], lost=()) from error
