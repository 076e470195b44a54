"""Split work for some envs into one request for each worker."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from shmvec._data import pickling, protocol
from shmvec._data.actions import PICKLED, ActionRing
from shmvec._data.failures import Failure, combine
from shmvec._data.protocol import ACTION_SHIFT, Message
from shmvec._errors import NotPicklableError
from shmvec._pool.history import History
from shmvec._transport.base import Backend

# A worker, the envs concerned, and the request.
Requests: TypeAlias = "list[tuple[int, Sequence[int], Message]]"


class RequestBuilder:
    """Everything that can fail on bad input happens here, before anything is sent."""

    def __init__(self, backend: Backend) -> None:
        self._groups = backend.groups
        self.worker_of = [worker for worker, group in enumerate(self._groups) for _ in group]
        # In this process a value needs no class sent along, just as on the way back.
        self.dumps = functools.partial(pickling.dumps, to_caller=backend.in_process)

    def steps(
        self, ring: ActionRing, actions: Any, env_ids: list[int] | None, order: int
    ) -> Requests:
        """Step some envs, or all. Their actions are pickled if the order says so."""
        requests: Requests = []
        if order >> ACTION_SHIFT == PICKLED:
            chosen = range(len(self.worker_of)) if env_ids is None else env_ids
            for worker, positions in self.positions(chosen).items():
                ids = [chosen[at] for at in positions]
                packed = ring.pack(actions, positions, self.dumps)
                requests.append((worker, ids, (protocol.STEP, ids, order, packed)))
        elif env_ids is None:
            requests = [(worker, group, order) for worker, group in enumerate(self._groups)]
        else:
            worker_of = self.worker_of.__getitem__
            for worker, run in itertools.groupby(sorted(env_ids, key=worker_of), worker_of):
                ids = list(run)
                whole = len(ids) == len(self._groups[worker])
                requests.append(
                    (worker, ids, order if whole else (protocol.STEP, ids, order, None))
                )
        return requests

    def pickled_resets(self, arguments: Sequence[Mapping[str, Any] | None]) -> list[bytes | None]:
        what = "an argument of reset"
        return [None if kwargs is None else self.dumps(dict(kwargs), what) for kwargs in arguments]

    def resets(self, env_ids: Sequence[int], pickled: list[bytes | None], order: int) -> Requests:
        requests: Requests = []
        for worker, positions in self.positions(env_ids).items():
            ids, own = [env_ids[at] for at in positions], [pickled[at] for at in positions]
            requests.append((worker, ids, (protocol.RESET, ids, order, own)))
        return requests

    def positions(self, env_ids: Sequence[int]) -> dict[int, list[int]]:
        """Return, for each worker, the positions of its envs in `env_ids`."""
        shares: dict[int, list[int]] = {}
        for position, env_id in enumerate(env_ids):
            shares.setdefault(self.worker_of[env_id], []).append(position)
        return shares


class Call:
    """`function(env, *arguments)` for some envs, with one round trip for each worker.

    A call with a `setting` is made again on an env that is rebuilt.
    """

    def __init__(
        self,
        builder: RequestBuilder,
        function: Callable[..., Any],
        env_ids: Sequence[int],
        arguments: Sequence[tuple[Any, ...]],
        label: str,
        setting: str | None,
    ) -> None:
        self._env_ids, self._label, self._setting = env_ids, label, setting
        self._function = builder.dumps(function, label)
        distinct = {id(each): each for each in arguments}
        what = f"an argument of {label}"
        pickled = {key: builder.dumps(each, what) for key, each in distinct.items()}
        self._arguments = [pickled[id(each)] for each in arguments]
        self._positions = builder.positions(env_ids)

    def note_setting(self, history: History) -> None:
        """Before the call is sent: a worker may answer, die and be rebuilt while others work."""
        if self._setting is not None:
            self._replaced = [
                history.swap_setting(env_id, self._setting, (self._function, arguments))
                for env_id, arguments in zip(self._env_ids, self._arguments, strict=True)
            ]

    def requests(self) -> dict[int, tuple[Any, ...]]:
        return {
            worker: (
                protocol.CALL,
                [self._env_ids[at] for at in positions],
                self._function,
                [self._arguments[at] for at in positions],
                self._label,
            )
            for worker, positions in self._positions.items()
        }

    def results(self, answers: dict[int, list[Any]], history: History) -> list[Any]:
        """Take this call's answers, and return a result for each id."""
        results: list[Any] = [None] * len(self._env_ids)
        for worker, positions in self._positions.items():
            for at, answer in zip(positions, answers.pop(worker), strict=True):
                results[at] = answer
                if self._setting is not None and isinstance(answer, Failure):
                    history.swap_setting(self._env_ids[at], self._setting, self._replaced[at])
        if failures := [each for each in results if isinstance(each, Failure)]:
            raise combine(failures)
        try:
            return [pickling.loads(each) for each in results]
        except Exception as error:
            message = f"the result of {self._label} cannot be unpickled: {error!r}"
            raise NotPicklableError(message) from error
