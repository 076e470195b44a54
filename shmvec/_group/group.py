"""A group of envs that answers the pool's requests."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any

from shmvec._data import pickling, protocol
from shmvec._data.failures import Failure, add_note
from shmvec._data.protocol import Message
from shmvec._data.ring import Layout
from shmvec._errors import NotPicklableError
from shmvec._group import building
from shmvec._group.activity import Activity
from shmvec._group.seat import LostEpisode, Revival, Seat, Unbuilt
from shmvec._group.stepper import Stepper
from shmvec._group.wait_probe import WaitProbe

_log = logging.getLogger("shmvec")
_SUIT_INTERVAL = 256


class Group:
    """The envs of one worker.

    `map_ring` returns the buffer of a shared ring. `publish` sends a reply before the request is
    finished; a back end that cannot do so passes None. `factories` are those of the whole pool,
    for a worker that has inherited them.
    """

    def __init__(
        self,
        env_ids: range,
        activity: Activity,
        *,
        map_ring: Callable[[], Any] = lambda: None,
        publish: Callable[[Message], None] | None = None,
        factories: Sequence[Callable[[], Any]] = (),
    ) -> None:
        self._seats = {env_id: Seat(env_id) for env_id in env_ids}
        self._activity = activity
        self._mark = activity.mark
        self._map_ring = map_ring
        self._publish = publish
        self._factories = factories
        self._stepper: Stepper
        self.step_all: Callable[[int], Message]  # `handle` for a bare order, minus its probes
        self._probe = WaitProbe()
        self._handled_steps = 0
        self._until_probe = 0 if len(env_ids) > 1 else -1  # counts down; negative is never
        self._handlers: dict[int, Callable[..., Message]] = {
            protocol.CALL: self._call,
            protocol.BUILD: self._build,
            protocol.ATTACH: self._attach,
            protocol.REVIVE: self._revive,
        }

    def handle(self, request: Any) -> Message:
        """Run one request and return its last reply."""
        if type(request) is not int and request[0] != protocol.STEP:
            reply = self._handlers[request[0]](*request[1:])
            self._mark[0] = 0
            return reply
        probed = self._until_probe == 0
        if probed:
            self._probe.start()
        reply = self.step_all(request) if type(request) is int else self._stepper.step(*request[1:])
        self._until_probe -= 1
        if self._handled_steps % _SUIT_INTERVAL == 0:
            self._stepper.suit_targets()
        self._handled_steps += 1
        if probed:
            self._until_probe, waiting = self._probe.stop()
            if waiting is not None:
                self._stepper.notes[protocol.WAITING, 0] = waiting  # leaves with the next reply
        return reply

    def recover(self) -> None:
        """Forget a request that was interrupted halfway, as only an in-process one can be."""
        self._stepper.notes.clear()
        for seat in self._seats.values():
            seat.forget_row()

    def close(self) -> None:
        """Close each env once. This may interrupt a stuck env, or another `close`."""
        mark = self._mark[0]
        stuck = protocol.read_mark(mark)[1] if mark else None
        for seat in sorted(self._seats.values(), key=lambda seat: seat.env_id == stuck):
            self._close(seat)

    def _build(self, factories: list[bytes | None]) -> Message:
        answers: list[bytes | Failure] = []
        distinct: dict[bytes, bytes] = {}  # equal descriptions then pickle as one
        # Unpickling a class resets its attributes, so do all of it before any env exists.
        makers = []
        for env_id, factory in zip(self._seats, factories, strict=True):
            try:
                makers.append(self._load_factory(env_id, factory))
            except Exception as error:
                return protocol.ANSWER, [Failure(env_id, "construction", error)]
        for seat, make in zip(self._seats.values(), makers, strict=True):
            try:
                self._build_env(seat, make)
                described = building.describe(seat.env)
                data = pickling.dumps(described, "its spaces or metadata", to_caller=True)
            except Exception as error:
                if answers and not isinstance(error, NotPicklableError):
                    add_note(error, building.ONE_PER_PROCESS_HINT)
                answers.append(Failure(seat.env_id, "construction", error))
                break
            answers.append(distinct.setdefault(data, data))
        return protocol.ANSWER, answers

    def _load_factory(self, env_id: int, pickled: bytes | None) -> Any:
        self._activity.begin(protocol.BUILD, env_id)
        return self._factories[env_id] if pickled is None else building.load_factory(pickled)

    def _build_env(self, seat: Seat, make: Callable[[], Any]) -> None:
        self._activity.begin(protocol.BUILD, seat.env_id)
        neighbours = (other.env for other in self._seats.values() if other.env is not None)
        seat.env = seat.driver = building.build(make, neighbours)

    def _attach(self, layout: Layout) -> Message:
        buffer = self._map_ring() if layout.shared else None
        seats = list(self._seats.values())
        self._stepper = Stepper(seats, layout, buffer, self._activity, self._publish)
        self.step_all = self._stepper.step_all
        self._handlers[protocol.RESET] = self._stepper.reset
        return protocol.ROWS, [], {}

    def _revive(self, revivals: list[Revival]) -> Message:
        for revival in revivals:
            seat = self._seats[revival.env_id]
            self._close(seat)
            try:
                seat.obs = None if revival.last_obs is None else pickling.loads(revival.last_obs)
                self._build_env(seat, self._load_factory(seat.env_id, revival.factory))
                for function, arguments in revival.settings:
                    pickling.loads(function)(seat.env, *pickling.loads(arguments))
                seat.driver = LostEpisode(seat, revival.seed)
                seat.reset_due = revival.episode_over
            except Exception as error:
                self._close(seat)
                seat.env = seat.driver = Unbuilt(error)
        return protocol.ROWS, [], {}

    def _call(
        self, env_ids: list[int], pickled_function: bytes, arguments: list[bytes], label: str
    ) -> Message:
        answers: list[bytes | Failure] = []
        function = pickling.loads(pickled_function)
        for env_id, pickled in zip(env_ids, arguments, strict=True):
            self._activity.begin(protocol.CALL, env_id)
            try:
                result = function(self._seats[env_id].env, *pickling.loads(pickled))
                answers.append(pickling.dumps(result, f"the result of {label}", to_caller=True))
            except Exception as error:
                answers.append(Failure(env_id, label, error))
        return protocol.ANSWER, answers

    def _close(self, seat: Seat) -> None:
        env, seat.env = seat.env, None
        if hasattr(env, "close"):
            self._activity.begin(protocol.CLOSE, seat.env_id)
            try:
                env.close()
            except Exception:
                _log.warning("env %d raised while closing", seat.env_id, exc_info=True)
