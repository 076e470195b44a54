"""Split work for some envs among their workers. All that can fail on bad input happens here."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from shmvec._base.errors import NotPicklableError, blame, from_signal_handler
from shmvec._base.objects import pickling
from shmvec._engine.pool import reports
from shmvec._engine.pool.history import History
from shmvec._engine.wire import messages
from shmvec._engine.wire.actions import ActionRing
from shmvec._engine.wire.failures import Failure

# A worker, its envs among those concerned, and what goes with them.
Shares: TypeAlias = "list[tuple[int, list[int], Any]]"


class Splitter:
    def __init__(
        self, worker_of: list[int], in_process: bool, known: pickling.Known | None
    ) -> None:
        self._worker_of = worker_of
        # In this process a value needs no class sent along, just as on the way back.
        self.dumps = functools.partial(pickling.dumps, to_caller=in_process, known=known)

    def pickled_steps(self, ring: ActionRing, actions: Any, env_ids: Sequence[int]) -> Shares:
        return [
            (worker, [env_ids[at] for at in own], ring.pack(actions, own, self.dumps))
            for worker, own in self.positions(env_ids).items()
        ]

    def pickled_resets(self, arguments: Sequence[Mapping[str, Any] | None]) -> list[bytes | None]:
        what = "an argument of reset"
        return [None if kwargs is None else self.dumps(dict(kwargs), what) for kwargs in arguments]

    def resets(self, env_ids: Sequence[int], pickled: list[bytes | None]) -> Shares:
        return [
            (worker, [env_ids[at] for at in own], [pickled[at] for at in own])
            for worker, own in self.positions(env_ids).items()
        ]

    def positions(self, env_ids: Sequence[int]) -> dict[int, list[int]]:
        """Return, for each worker, the positions of its envs in `env_ids`."""
        shares: dict[int, list[int]] = {}
        for position, env_id in enumerate(env_ids):
            shares.setdefault(self._worker_of[env_id], []).append(position)
        return shares


class EnvCall:
    """`function(env, *arguments)` for some envs, with one round trip for each worker.

    A call with a `setting` is made again on an env that is rebuilt.
    """

    def __init__(
        self,
        splitter: Splitter,
        function: Callable[..., Any],
        env_ids: Sequence[int],
        arguments: Sequence[tuple[Any, ...]],
        label: str,
        setting: str | None,
    ) -> None:
        self.id = 0  # once it has been sent
        self.positions = splitter.positions(env_ids)
        self._env_ids, self._label, self._setting = env_ids, label, setting
        self._function = splitter.dumps(function, label)
        distinct = {id(each): each for each in arguments}
        what = f"an argument of {label}"
        pickled = {key: splitter.dumps(each, what) for key, each in distinct.items()}
        self._arguments = [pickled[id(each)] for each in arguments]

    def note_setting(self, history: History) -> None:
        """Before the call is sent: a worker may answer, die and be rebuilt while others work."""
        if self._setting is not None:
            self._replaced = [
                history.swap_setting(env_id, self._setting, (self._function, arguments))
                for env_id, arguments in zip(self._env_ids, self._arguments, strict=True)
            ]

    def request(self, worker: int) -> messages.RunFunction:
        env_ids = [self._env_ids[at] for at in self.positions[worker]]
        arguments = [self._arguments[at] for at in self.positions[worker]]
        return messages.RunFunction(self.id, env_ids, self._function, arguments, self._label)

    def results(self, answers: dict[int, Any], history: History) -> list[Any]:
        """Return a result for each id, from each worker's answer or the error in its place."""
        results = in_order(self.positions, answers)
        for at, answer in enumerate(results):
            if self._setting is not None and isinstance(answer, Failure):
                history.swap_setting(self._env_ids[at], self._setting, self._replaced[at])
        if faults := [each for each in results if type(each) is not bytes]:
            raise reports.faults(faults, lost=())
        return list(map(self._load, self._env_ids, results))

    def _load(self, env_id: int, result: bytes) -> Any:
        try:
            return pickling.loads(result)
        except Exception as error:
            if from_signal_handler(error):
                raise
            message = f"env {env_id}: the result of {self._label} cannot be unpickled: {error!r}"
            raise blame(NotPicklableError(message), [env_id], lost=()) from error


def in_order(positions: dict[int, list[int]], answers: dict[int, Any]) -> list[Any]:
    """Return a result for each position, from its worker's answer or the error in its place."""
    results: list[Any] = [None] * sum(map(len, positions.values()))
    for worker, own in positions.items():
        answer = answers[worker]
        for at, result in zip(own, answer if type(answer) is list else itertools.repeat(answer)):  # noqa: B905
            results[at] = result
    return results
