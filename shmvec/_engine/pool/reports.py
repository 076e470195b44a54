"""The wording of what goes wrong with envs and workers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from shmvec._base.errors import (
    StepTimeoutError,
    WorkerDiedError,
    add_note,
    blame,
    lost_envs,
    mark_restarted,
    name_envs,
    was_restarted,
)
from shmvec._engine.wire.failures import Failure, combine
from shmvec._engine.worker import activity
from shmvec._engine.worker.building import ONE_PER_PROCESS_HINT

_MEMORY_HINT = "SIGKILL often means that memory ran out: check `dmesg` and the job's limit."


def _doing(marks: list[int]) -> str:
    """Return text such as "step of env 3"."""
    by_operation: dict[int, list[int]] = {}
    for operation, env_id in map(activity.read_mark, marks):
        by_operation.setdefault(operation, []).append(env_id)
    parts = [f"{activity.NAMES[each]} of {name_envs(ids)}" for each, ids in by_operation.items()]
    return " and the ".join(parts)


def death(
    worker: int, group: range, cause: str, marks: list[int], awaited: str | None
) -> WorkerDiedError:
    operation, env_id = activity.read_mark(marks[0] if marks else activity.IDLE)
    if marks:
        when = f"during the {_doing(marks)}"
    else:
        when = "while idle" if awaited is None else f"while idle or with a {awaited} pending"
    message = f"Worker {worker}, with {name_envs(group)}, {cause} {when}."
    if "SIGKILL" in cause:
        message += f" {_MEMORY_HINT}"
    elif operation == activity.BUILD and env_id != group[0]:
        message += f" {ONE_PER_PROCESS_HINT}"
    return WorkerDiedError(message, group)


def deaths(errors: Sequence[WorkerDiedError]) -> WorkerDiedError:
    message = " ".join([*map(str, errors), "The pool can only be closed now."])
    error = WorkerDiedError(message, sorted(each for one in errors for each in one.env_ids))
    for note in {note for one in errors for note in vars(one).get("__notes__", ())}:
        add_note(error, note)
    return error


def hang(worker: int, group: range, marks: list[int], step_timeout: float) -> StepTimeoutError:
    what = f"The {_doing(marks)}" if marks else "A worker"
    error = StepTimeoutError(
        f"{what} gave no answer within step_timeout={step_timeout:g} s. "
        f"Worker {worker}, with {name_envs(group)}, is being replaced."
    )
    return blame(error, [activity.read_mark(mark)[1] for mark in marks] or group, lost=group)


def faults(
    found: Iterable[Failure | StepTimeoutError | WorkerDiedError], lost: Iterable[int]
) -> Exception:
    """Return one error that names every env that failed or hung. A hang decides its type."""
    distinct = list(dict.fromkeys(found))
    failures = [each for each in distinct if isinstance(each, Failure)]
    hangs = [each for each in distinct if not isinstance(each, Failure)]
    env_ids = {failure.env_id for failure in failures}.union(*(each.env_ids for each in hangs))
    if hangs:
        error: Exception = type(hangs[0])(" ".join(map(str, hangs)))
        notes = [note for each in hangs for note in vars(each).get("__notes__", ())]
        for note in (*notes, *(failure.as_note() for failure in failures)):
            add_note(error, note)
    else:
        error = combine(failures)
    if all(each.restarted for each in failures) and all(map(was_restarted, hangs)):
        mark_restarted(error)
    return blame(error, sorted(env_ids), lost=set(lost).union(*map(lost_envs, hangs)))


def lost_calls(labels: Sequence[str]) -> str:
    """Return a sentence to add to a warning, if there are any."""
    if not labels:
        return ""
    return (
        f"\nThe effects of {' and '.join(labels)} are lost. A rebuilt env keeps only what its "
        "factory, set_attr and set_reset_options give it."
    )


def waiting(share: float, num_envs: int, num_workers: int) -> str:
    return (
        f"These envs spend {share:.0%} of a step waiting instead of computing, and with "
        f"{num_workers} workers they wait in turn. Pass threaded=True, or num_workers={num_envs}, "
        "to let them all wait at once."
    )
