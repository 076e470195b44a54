"""The wording of what goes wrong with a worker."""

from __future__ import annotations

from shmvec._data import protocol
from shmvec._errors import StepTimeoutError, WorkerDiedError, name_envs
from shmvec._group.building import ONE_PER_PROCESS_HINT

_MEMORY_HINT = "SIGKILL often means that memory ran out: check `dmesg` and the job's limit."


def death(worker: int, group: range, how: str, mark: int, awaited: str | None) -> WorkerDiedError:
    operation, env_id = protocol.read_mark(mark)
    if mark:
        when = f"during the {protocol.OPERATION_NAMES[operation]} of env {env_id}"
    else:
        when = "while idle" if awaited is None else f"while idle or with a {awaited} pending"
    message = f"Worker {worker}, with {name_envs(group)}, {how} {when}."
    if "SIGKILL" in how:
        message += f" {_MEMORY_HINT}"
    elif operation == protocol.BUILD and env_id != group[0]:
        message += f" {ONE_PER_PROCESS_HINT}"
    return WorkerDiedError(message, group)


def hang(worker: int, group: range, mark: int, step_timeout: float) -> StepTimeoutError:
    operation, env_id = protocol.read_mark(mark)
    what = f"The {protocol.OPERATION_NAMES[operation]} of env {env_id}" if mark else "A worker"
    return StepTimeoutError(
        f"{what} gave no answer within step_timeout={step_timeout:g} s. "
        f"Worker {worker}, with {name_envs(group)}, is being replaced.",
        [env_id] if mark else group,
    )


def waiting(share: float, num_envs: int, num_workers: int) -> str:
    return (
        f"These envs spend {share:.0%} of a step waiting instead of computing, and with "
        f"{num_workers} workers they wait in turn. Pass num_workers={num_envs} to let them all "
        "wait at once."
    )
