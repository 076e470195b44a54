"""The pool: lock-step, first-k and calls, over any transport.

Interrupt rule: `_working` is true from an operation's first change until its last. If the next
operation finds it so, an exception tore the bookkeeping. Then the ledger forgets everything, so
that no old reply can count, and every env needs a reset.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from time import monotonic
from typing import Any, NoReturn, TypeAlias, TypeVar, cast

import numpy as np

from shmvec._base.checks import check_env_ids, check_timeout, deadline_of
from shmvec._base.errors import (
    BusyError,
    ClosedError,
    NotInFlightError,
    ReentryError,
    ResetNeededError,
    blame,
    lost_envs,
    name_envs,
    still_in_flight,
)
from shmvec._base.trees import Array, Ids, Tree
from shmvec._engine.core.words import ENCODING_SHIFT, HOLD_RESET, SLOT_SHIFT
from shmvec._engine.pool import reports, startup
from shmvec._engine.pool.hangs import HangWatch
from shmvec._engine.pool.history import History
from shmvec._engine.pool.ledger import as_ids
from shmvec._engine.pool.lending import Lender, slot_count
from shmvec._engine.pool.lifetime import Lifetime
from shmvec._engine.pool.options import PoolOptions
from shmvec._engine.pool.reader import Reader, Rows
from shmvec._engine.pool.requests import EnvCall, Splitter, in_order
from shmvec._engine.pool.sleepers import Sleepers
from shmvec._engine.pool.stats import Facts, Stats, Timekeeper, summarise
from shmvec._engine.wire.actions import NOT_IN_RING, ActionRing
from shmvec._engine.wire.failures import Failure
from shmvec._engine.wire.messages import (
    RESTORED,
    Attach,
    Grace,
    Query,
    Reset,
    Result,
    RunOnGroup,
    Step,
)
from shmvec._engine.wire.ring import HOME_SLOT, Layout, Ring, ring_bytes
from shmvec._engine.worker import group

_log = logging.getLogger("shmvec")
_Method = TypeVar("_Method", bound=Callable[..., Any])
_Result = TypeVar("_Result")
# Refuses actions that are not one for each of so many envs, or returns them in the pool's form.
ActionCheck: TypeAlias = Callable[[Any, int], object]
ResetArguments: TypeAlias = Sequence[Mapping[str, Any] | None]

_LOOK_SECONDS = 0.05  # a caller that always finds rows ready must still learn of a death or hang
_LONGEST_POLL_SECONDS = 3600.0
_CLOSED = "it was closed"
_RESOURCES = ("_transport", "_inbox", "_history", "_actions", "_lender", "_reader", "_splitter")


def _operation(method: _Method) -> _Method:
    """Run a method of `Pool` in its own turn, on sound bookkeeping. It takes no keywords.

    Turn rule: a call takes the turn by putting a token into an empty dict, which is atomic. It
    gives it back in two places, one after the other, so that no interrupt can leave it taken.
    """

    @functools.wraps(method)
    def in_turn(self: Pool, *args: Any) -> Any:
        turn, token = self._turn, [threading.get_ident()]
        try:
            try:
                if turn.setdefault(0, token) is not token:
                    self._refuse_turn()
                if self._working or self._closed_because:
                    self._start_afresh()
                result = method(self, *args)
                self._working = False
                return result
            finally:
                if 0 in turn and turn[0] is token:
                    del turn[0]
        finally:
            if 0 in turn and turn[0] is token:
                del turn[0]
            if self._left_to_release and not turn:
                self.close(0.0, asked=False)

    return cast(_Method, in_turn)


def as_they_are(rows: Rows) -> Rows:
    return rows


class Pool:
    """Envs in workers. The constructor builds them; `attach` makes them ready to step."""

    def __init__(self, factories: Sequence[Callable[[], Any]], options: PoolOptions) -> None:
        self._turn: dict[int, list[int]] = {}
        self._working = self._left_to_release = False
        self._closed_because = ""
        self._look_due = 0.0
        self._hold_reset = 0
        self.holds_resets = False  # while true, no step makes a same-step autoreset
        self._long_request = 0
        self.sleepers = Sleepers()
        began = monotonic()
        started = startup.start(factories, options)
        self._transport, self._ledger, self._history, self._inbox = started[:4]
        self.descriptions, self._doubt = started.descriptions, started.doubt
        self._lifetime = Lifetime(self, self._transport)
        self._build_seconds = monotonic() - began
        self._splitter = Splitter(
            self._ledger.worker_of, self._transport.in_process, self._transport.known
        )
        self._table, self._core = self._ledger.table, self._transport.core
        self._is_guarded = False  # whether each poll needs the inbox, even if it brings no message
        self._longest_poll: float | None = None
        self.row_numbers = self._ledger.numbers  # see `Table`; only to be read
        self.options, self.groups = options, self._ledger.groups
        self.num_envs = len(factories)
        self.num_workers = 0 if self._transport.in_process else len(self._transport.groups)
        self._may_warn = self.num_workers > 0 and not (options.max_concurrency or options.threaded)
        self._clock = Timekeeper(self.num_workers)

    def attach(
        self,
        observation_space: object,
        action_space: object,
        autoreset: str,
        *,
        copy: bool = True,
        shared: bool = True,
        checked: bool = True,
        detailed: bool = True,
    ) -> None:
        """Size the ring. Unless `checked`, only a plain array that fits its space uses it.

        Unless `detailed`, rows lack `reward_types`.
        """
        transport, ledger, inbox = self._transport, self._ledger, self._inbox
        if not checked and not Tree(observation_space).is_leaf:
            observation_space = None
        observations = Tree(observation_space)
        slots = slot_count(observations, self.num_envs, copy)
        layout = Layout(
            *(self.num_envs, observations, Tree(action_space), slots, autoreset),
            shared=shared and transport.shares_memory,
            checked=checked,
            restarts=self.options.on_error == "restart",
        )
        ring = Ring(layout, transport.create_ring(ring_bytes(layout)) if layout.shared else None)
        self._actions = ActionRing(self._core, ring)
        self._lender = Lender(ring, copy, layout.shared and not transport.in_process)
        self._lends = slots > 1
        self._reader = Reader(self._core, ring, self._lender, observation_space, detailed)
        self._history.ring, inbox.columns = ring, self._reader.columns
        self._ask(dict.fromkeys(range(len(transport.groups)), Attach(ledger.new_id(), layout)))
        self._wait(lambda: len(ledger.asked))
        self._working = False
        self._clock.restart()
        inbox.recovery.restarts = self._is_guarded = layout.restarts
        if self.options.step_timeout is not None:
            timeout = self.options.step_timeout
            inbox.watch = HangWatch(transport, ledger, ring.meters, timeout, self._build_seconds)
            inbox.recovery.has_threads = bool(self.options.threaded)
            self._is_guarded, self._longest_poll = True, inbox.watch.interval

    # Lock-step: every env takes part, and the batch is one slot of the ring.

    @_operation
    def step_all(self, actions: object, check: ActionCheck | None = None) -> Rows:
        """Step every env. Without a `check`, `actions` is known to have a row for each."""
        self._post_steps(actions, None, check)
        return self._finish_lock_step(None)  # type: ignore[return-value]

    @_operation
    def reset_all(self, arguments: ResetArguments, in_part: Iterable[int] = ()) -> Rows:
        """Discard what is in flight and reset. An entry of None repeats that env's observation.

        An env that is reset only `in_part`, as a shard can be, must be in a known state.
        """
        self._post_reset_all(arguments, in_part)
        return self._finish_lock_step(None)  # type: ignore[return-value]

    @_operation
    def begin_step_all(self, actions: object, check: ActionCheck | None = None) -> int:
        """Begin a `step_all`, and return its command for `wait_all`."""
        self._post_steps(actions, None, check)
        return self._ledger.lock_step

    @_operation
    def begin_reset_all(self, arguments: ResetArguments, in_part: Iterable[int] = ()) -> int:
        self._post_reset_all(arguments, in_part)
        return self._ledger.lock_step

    @_operation
    def wait_all(self, command: int, timeout: float | None = None) -> Rows | None:
        """Return the batch that was begun, or None at the timeout.

        After a timeout it can still be waited for. Any other step or reset discards it.
        """
        if command != self._ledger.lock_step:
            self._require_reset(self._ledger.needs_reset)
            raise NotInFlightError("the batch that was begun has been delivered or discarded")
        return self._finish_lock_step(deadline_of(timeout))

    def _post_reset_all(self, arguments: ResetArguments, in_part: Iterable[int]) -> None:
        ledger, pickled = self._ledger, self._splitter.pickled_resets(arguments)
        kept = {env_id for env_id, kwargs in enumerate(arguments) if kwargs is None}
        self._require_reset(kept & ledger.never_reset, "never been reset")
        self._discard()
        self._require_reset(kept.union(in_part) & ledger.needs_reset)
        self._hold_reset, self._inbox.recovery.reports_faults = 0, False
        self._post_resets(None, arguments, pickled, self._lender.choose() << SLOT_SHIFT)

    def _finish_lock_step(self, deadline: float | None) -> Rows | None:
        ledger, table = self._ledger, self._table
        while table.owed:
            wanted = len(ledger.groups) if table.owed == self.num_envs else ledger.replies_owed()
            if not self._poll(wanted, deadline, True) and table.owed:
                return None
        if ledger.faults:
            self._fail(None)
        return self._deliver(None, as_they_are, True)

    # First-k: envs are sent and received one by one, and rows are gathered from the home slot.

    @_operation
    def send_steps(
        self, actions: object, env_ids: Sequence[int] | Array, check: ActionCheck | None = None
    ) -> None:
        """Start a step in each of these envs. `check` is as for `step_all`."""
        self._post_steps(actions, self._idle(env_ids), check)

    @_operation
    def send_resets(
        self,
        env_ids: Sequence[int],
        arguments: Sequence[Mapping[str, Any]],
        hold_reset: bool = False,
        reports_faults: bool = False,
    ) -> None:
        """Start `env.reset(**kwargs)` in each env.

        The flags last until the next reset. With `hold_reset`, `send_steps` makes no same-step
        autoreset. For `reports_faults`, see `Recovery`.
        """
        pickled, index = self._splitter.pickled_resets(arguments), self._idle(env_ids)
        self._hold_reset = HOLD_RESET * hold_reset
        self._inbox.recovery.reports_faults = reports_faults
        self._post_resets(index, arguments, pickled, self._hold_reset)

    @_operation
    def recv(
        self,
        k: int | None,
        timeout: float | None,
        build: Callable[[Rows], _Result],
        or_more: bool = False,
    ) -> _Result:
        """Return the `k` oldest rows, by default all in flight, or fewer at the timeout.

        If `build` blames some envs in an error, the other rows stay for the next call.
        """
        ledger, table = self._ledger, self._table
        if ledger.lock_step:
            self._discard()
        count = table.in_flight if k is None else k
        if count > table.in_flight or not table.in_flight:
            self._require_in_flight(count)
        if table.ready < count:
            deadline, eager = timeout and monotonic() + timeout, count == table.in_flight
            while table.ready < count and not ledger.faults:
                if not self._poll(count - table.ready, deadline, eager):
                    break
        elif or_more or monotonic() > self._look_due:
            self._look_due = monotonic() + _LOOK_SECONDS
            self._poll(1, 0.0, False)
        if ledger.faults:
            first, apart = next(iter(ledger.faults.values())), self._inbox.recovery.reports_faults
            self._fail(as_ids(x for x, own in ledger.faults.items() if own is first or not apart))
        return self._deliver(table.oldest(table.ready if or_more else count), build, False)

    @_operation
    def is_ready(self, k: int) -> bool:
        """Return at once whether `recv` has `k` rows, or an error to raise."""
        ledger, table = self._ledger, self._table
        if table.ready < k and not ledger.faults:
            self._poll(1, 0.0, False)
        return table.ready >= k or bool(ledger.faults)

    async def news(self) -> None:
        """Return once there may be more rows, or another task has used the pool."""
        if not self.is_ready(self._table.ready + 1):  # that also silences a stale doorbell
            await self.sleepers.sleep(self._doorbell(), self._longest_poll, self.row_numbers.sum())

    @_operation
    def _doorbell(self) -> int | None:
        return self._transport.doorbell()

    @_operation
    def end_episodes(self, needs_reset: bool) -> None:
        """Drop the flags of `send_resets`."""
        self._hold_reset, self._inbox.recovery.reports_faults = 0, False
        self._ledger.need_reset(self._ledger.everyone if needs_reset else ())

    @_operation
    def recv_envs(self, env_ids: Sequence[int]) -> Rows:
        """Return the rows of these envs, in this order. As in a lock-step, it is all or none."""
        ledger = self._ledger
        if ledger.lock_step or not set(ledger.in_flight().tolist()).issuperset(env_ids):
            raise NotInFlightError(f"the results of {name_envs(env_ids)} were lost to an error")
        self._wait(lambda: len(ledger.owed(env_ids)), eager=True)
        if not ledger.faults.keys().isdisjoint(env_ids):  # another's waits for whoever asks for it
            self._fail(as_ids(env_ids))
        return self._deliver(as_ids(env_ids), as_they_are, True)

    @_operation
    def in_flight(self) -> Array:
        """Return the envs that were sent and not yet received, in order."""
        return self._ledger.in_flight()

    @_operation
    def discard(self) -> None:
        """Let what is in flight finish, and deliver none of it."""
        self._discard()

    def _idle(self, env_ids: Sequence[int] | Array) -> Array:
        """Return ids in the core's form, or refuse them."""
        if self._ledger.lock_step or self._ledger.unsettled:
            self._discard()
        if type(env_ids) is np.ndarray and self._table.are_idle(env_ids):
            return env_ids
        ids = env_ids.tolist() if isinstance(env_ids, np.ndarray) else list(env_ids)
        check_env_ids(ids, self.num_envs)
        if not self._table.are_idle(index := as_ids(ids)):
            raise still_in_flight(set(self._ledger.in_flight().tolist()).intersection(ids))
        return index

    def _require_in_flight(self, count: int) -> None:
        if not self._table.in_flight:
            self._require_reset(self._ledger.needs_reset)
        if count > self._table.in_flight:
            raise NotInFlightError(
                f"cannot wait for {count} rows: only {self._table.in_flight} envs are in flight"
            )

    # The one way of every step and reset, out and back. No ids means a lock-step.

    def _post_steps(self, actions: object, env_ids: Ids, check: ActionCheck | None) -> None:
        ledger, flags = self._ledger, self._hold_reset
        if env_ids is None:
            if self._table.in_flight or ledger.needs_reset:
                self._require_all_idle()
                self._discard()
                self._require_reset(ledger.needs_reset)
            flags = self._lender.choose() << SLOT_SHIFT if self._lends else HOME_SLOT
        elif ledger.needs_reset:
            self._require_reset(ledger.needs_reset.intersection(env_ids.tolist()))
        if self.holds_resets:
            flags |= HOLD_RESET
        if self._inbox.must_warn_of_waiting:
            self._warn_of_waiting()
        encoding = self._actions.write(actions, env_ids)
        if encoding == NOT_IN_RING and check is not None:
            actions = check(actions, self.num_envs if env_ids is None else len(env_ids))
            encoding = self._actions.write(actions, env_ids)
        if encoding != NOT_IN_RING:
            self._working = True
            command = ledger.enter(env_ids, flags | encoding << ENCODING_SHIFT)
            self._transport.send_steps(command, env_ids)
            return
        ids = ledger.everyone if env_ids is None else env_ids.tolist()
        shares = self._splitter.pickled_steps(self._actions, actions, ids)
        self._working = True
        command = ledger.enter(env_ids, flags)
        for worker, own, packed in shares:
            self._transport.send(worker, Step(command, None if env_ids is None else own, packed))

    def _post_resets(
        self, env_ids: Ids, arguments: ResetArguments, pickled: list[bytes | None], flags: int
    ) -> None:
        ledger, self._working = self._ledger, True
        ids = ledger.everyone if env_ids is None else env_ids.tolist()
        anew = not ledger.needs_reset.isdisjoint(ids)
        ledger.note_resets(ids, pickled)
        for env_id, kwargs in zip(ids, arguments, strict=True):
            self._history.note_seed(env_id, kwargs and kwargs.get("seed"))
        command = ledger.enter(env_ids, flags)
        for worker, own, each in self._splitter.resets(ids, pickled):
            self._transport.send(
                worker, Reset(command, None if env_ids is None else own, each, anew)
            )

    def _deliver(
        self, env_ids: Ids, build: Callable[[Rows], _Result], all_or_none: bool
    ) -> _Result:
        ledger, self._working = self._ledger, True
        slot = ledger.slot if self._lends else HOME_SLOT
        try:
            result = build(self._reader.read(env_ids, slot, ledger.extras))
        except Exception as error:
            if not (bad := lost_envs(error)):
                raise
            lost = env_ids if all_or_none else as_ids(bad)
            ledger.remove(lost)
            self._raise(blame(error, bad, lost=ledger.everyone if lost is None else lost.tolist()))
        ledger.remove(env_ids)
        return result

    def _fail(self, env_ids: Ids) -> NoReturn:
        ledger = self._ledger
        ids = ledger.everyone if env_ids is None else env_ids.tolist()
        error = reports.faults([ledger.faults[x] for x in ids if x in ledger.faults], lost=ids)
        self._working = True
        ledger.remove(env_ids)
        self._raise(error)

    # Calls.

    @_operation
    def call(
        self,
        function: Callable[..., Any],
        env_ids: Sequence[int],
        arguments: Sequence[tuple[Any, ...]],
        label: str,
        setting: str | None = None,
    ) -> list[Any]:
        """Make a `EnvCall`, and return a result for each id."""
        call = self._post_call(
            EnvCall(self._splitter, function, env_ids, arguments, label, setting)
        )
        return self._finish_call(call, None) or []

    @_operation
    def begin_call(
        self,
        function: Callable[..., Any],
        env_ids: Sequence[int],
        arguments: Sequence[tuple[Any, ...]],
        label: str,
    ) -> EnvCall:
        return self._post_call(EnvCall(self._splitter, function, env_ids, arguments, label, None))

    @_operation
    def wait_call(self, call: EnvCall, timeout: float | None = None) -> list[Any] | None:
        """Return the results of the call that was begun, or None at the timeout."""
        if call.id != self._ledger.awaited_id:
            raise NotInFlightError("the call's results were lost to an interrupt or a later call")
        return self._finish_call(call, deadline_of(timeout))

    def _post_call(self, call: EnvCall) -> EnvCall:
        ledger = self._ledger
        self._wait(lambda: self._workers_behind(call.positions, discarding=False))
        self._working = True
        call.note_setting(self._history)
        call.id = ledger.new_id()
        self._ask({worker: call.request(worker) for worker in call.positions})
        return call

    def _ask(self, requests: Mapping[int, Query]) -> None:
        self._ledger.ask(requests)
        for worker, request in requests.items():
            self._transport.send(worker, request)

    def _finish_call(self, call: EnvCall, deadline: float | None) -> list[Any] | None:
        ledger = self._ledger
        if not self._wait(lambda: len(call.positions) - len(ledger.answers), deadline, eager=True):
            return None
        answers, self._working = ledger.take_answers(), False
        return call.results(answers, self._history)

    @_operation
    def run_on_groups(
        self,
        function: Callable[..., list[Result]],
        env_ids: Sequence[int],
        arguments: Sequence[object],
        shared_by: Callable[[list[int]], object],
    ) -> list[Any]:
        """Make a `RunOnGroup` in these envs' workers. Return each env's bytes, or its fault."""
        ledger, positions = self._ledger, self._splitter.positions(env_ids)
        self._wait(lambda: self._workers_behind(positions, discarding=False))
        request_id, requests = ledger.new_id(), {}
        for worker, own in positions.items():
            ids, each = [env_ids[at] for at in own], [arguments[at] for at in own]
            requests[worker] = RunOnGroup(request_id, ids, function, each, shared_by(ids))
        self._working = True
        self._ask(requests)
        self._wait(lambda: len(positions) - len(ledger.answers), eager=True)
        return in_order(positions, ledger.take_answers())

    def set_reset_options(
        self, env_ids: list[int], options: Sequence[Mapping[str, Any] | None]
    ) -> None:
        self.require_open()
        distinct = {id(each): each for each in options}
        pickled = {key: self._pickled_options(each) for key, each in distinct.items()}
        each_env = [pickled[id(each)] for each in options]
        self._history.reset_options.update(zip(env_ids, each_env, strict=True))
        results = self.run_on_groups(group.set_reset_options, env_ids, each_env, lambda _: None)
        if faults := [each for each in results if not isinstance(each, bytes)]:
            raise reports.faults(faults, lost=())

    def _pickled_options(self, options: Mapping[str, Any] | None) -> bytes | None:
        return self._splitter.dumps(dict(options), "the reset options") if options else None

    # For rollouts in the workers.

    @_operation
    def run_rollouts(
        self, function: Callable[..., list[Result]], tasks: Mapping[int, object]
    ) -> dict[int, bytes]:
        """Return each of these workers' first result. The first fault ends them all."""
        ledger, groups = self._ledger, self.groups
        self._require_all_idle()
        self._wait(lambda: self._workers_behind(tasks, discarding=False))
        self._working, self._long_request = True, ledger.new_id()
        ledger.note_unseen_rows()

        def faults() -> list[Any]:
            answers = [x if type(x) is list else [x] for x in ledger.answers.values()]
            return [each for answer in answers for each in answer if not isinstance(each, bytes)]

        try:
            self._ask(
                {
                    worker: RunOnGroup(
                        self._long_request, [*groups[worker]], function, (), task, True
                    )
                    for worker, task in tasks.items()
                }
            )
            self._wait(lambda: int(len(ledger.answers) < len(tasks) and not faults()))
        finally:
            if len(ledger.answers) < len(tasks):
                self._transport.cancel(self._long_request)
        if found := faults():
            ledger.take_answers()
            ledger.need_reset(ledger.everyone)
            ledger.unsettle()
            self._raise(reports.faults(found, lost=ledger.everyone))
        return {worker: own[0] for worker, own in ledger.take_answers().items()}  # type: ignore[index,misc]

    @_operation
    def after_rollout(
        self, worker: int, meters: Array | None, made_progress: list[int], crashes: list[Failure]
    ) -> None:
        """Take note of a worker's rollout, and rebuild the envs that crashed in it."""
        self._working = True
        if meters is not None:
            self._history.ring.add_meters(as_ids(self.groups[worker]), meters)
        self._history.note_progress(worker, made_progress)
        for failure in crashes:
            if not self._inbox.recovery.rebuild(worker, failure):
                self._ledger.need_reset(self._ledger.everyone)
                self._raise(reports.faults([failure], lost=self._ledger.everyone))

    def note_policy_time(self, seconds: float) -> None:
        self._clock.in_policy += seconds

    # For snapshots.

    @property
    def history(self) -> History:
        return self._history

    @_operation
    def require_open(self) -> None:
        """Every operation does."""

    @_operation
    def require_at_rest(self, env_ids: list[int], in_known_state: bool = True) -> None:
        self._idle(env_ids)
        if in_known_state:
            self._require_reset(self._ledger.never_reset.intersection(env_ids), "never been reset")
            self._require_reset(self._ledger.needs_reset.intersection(env_ids))

    @_operation
    def spoil(self, env_ids: list[int]) -> set[int]:
        """Have these envs need a reset from now on, and return those that did already."""
        before = (self._ledger.needs_reset | self._ledger.never_reset).intersection(env_ids)
        self._ledger.need_reset(env_ids)
        return before

    def show_restored(self, env_ids: list[int]) -> Rows:
        self._send_restored(env_ids)
        return self.recv_envs(env_ids)

    @_operation
    def _send_restored(self, env_ids: list[int]) -> None:
        self._hold_reset, self._inbox.recovery.reports_faults = 0, False
        count = len(env_ids)
        self._post_resets(self._idle(env_ids), [None] * count, [RESTORED] * count, HOME_SLOT)

    def adopt_history(
        self, env_id: int, record: dict[str, Any], settings: Any, options: Any
    ) -> None:
        dumps = functools.partial(self._splitter.dumps, what="an attribute")
        calls = {
            name: (dumps(function), dumps(arguments)) for name, function, arguments in settings
        }
        self._history.adopt(env_id, record, calls)
        self._history.reset_options[env_id] = self._pickled_options(options)

    @_operation
    def note_seeds(self, seeds: Sequence[object]) -> None:
        """Tell of seeds that a call gave the envs, so that a rebuilt env's derives from them."""
        for env_id, seed in enumerate(seeds):
            self._history.note_seed(env_id, seed)

    @_operation
    def stats(self, reset: bool, noun: str = "env") -> Stats:
        """This reads what the workers have written, and waits for none of them."""
        history, inbox = self._history, self._inbox
        facts = Facts(
            *self._clock.read(history.ring.meters, history.restarts, reset),
            worker_of=np.array(self._ledger.worker_of),
            pids=np.array(inbox.pids),
            envs_wait=inbox.waiting_share,
            threaded=bool(self.options.threaded),
            in_process=self._transport.in_process,
            compiled=self._core.compiled,
            noun=noun,
            doubt=self._doubt,
        )
        return summarise(facts)

    # Waiting.

    @_operation
    def catch_up(self, timeout: float | None, discarding: bool) -> bool:
        """Wait until a call, or a lock-step that is `discarding`, can begin without waiting."""
        workers = range(len(self._ledger.groups))
        return self._wait(lambda: self._workers_behind(workers, discarding), deadline_of(timeout))

    @_operation
    def require_all_idle(self) -> None:
        self._require_all_idle()

    def _workers_behind(self, workers: Iterable[int], discarding: bool) -> int:
        """The mailboxes have room for one step or reset of each env, and for one call."""
        ledger = self._ledger
        if ledger.unsettled:
            ledger.settle(self._transport.busy)
        if discarding:
            return ledger.replies_owed() or len(ledger.unsettled)
        return len((ledger.unsettled | ledger.asked.keys()).intersection(workers))

    def _discard(self) -> None:
        ledger = self._ledger
        self._wait(lambda: self._workers_behind((), discarding=True))
        self._working = True
        if ledger.faults:
            error = reports.faults(ledger.faults.values(), lost=())
            _log.warning("A discarded result of %s: %s", name_envs(ledger.faults), repr(error))
        ledger.remove(None)
        self._working = False

    def _wait(
        self, missing: Callable[[], int], deadline: float | None = None, *, eager: bool = False
    ) -> bool:
        """Take replies until none is `missing`, and return False if the deadline comes first."""
        in_time = True
        while (count := missing()) > 0 and in_time:
            in_time = self._poll(count, deadline, eager)
        return count <= 0

    def _poll(self, wanted: int, deadline: float | None, eager: bool) -> bool:
        """Wait for some replies, or less long, and return False once the deadline has passed."""
        self._working = True
        table, timeout, began = self._table, self._longest_poll, monotonic()
        if deadline is not None:
            timeout = min(max(deadline - began, 0), timeout or _LONGEST_POLL_SECONDS)
        ready_before = table.ready
        events = self._transport.poll(table, timeout, wanted, eager)
        now = self._clock.note_wait(began)
        if self._closed_because:
            self._start_afresh()
        if self.sleepers.waiting:
            self._after_disarming(bool(events) or table.ready > ready_before)
        if events or self._is_guarded:
            self._inbox.absorb(events, ready_before)
            if self._ledger.deaths:
                raise reports.deaths(self._ledger.deaths)
        return deadline is None or now < deadline

    def _after_disarming(self, has_news: bool) -> None:
        """To rouse the sleepers for no news would have them rouse each other for ever."""
        if has_news:
            self.sleepers.rouse()
        else:
            self._transport.doorbell()

    def _warn_of_waiting(self) -> None:
        """Before an operation changes anything, as a warning may be made an error."""
        share, self._inbox.must_warn_of_waiting = self._inbox.waiting_share, False
        if share and self._may_warn:
            self._may_warn = False
            text = reports.waiting(share, self.num_envs, self.num_workers)
            warnings.warn(text, RuntimeWarning, stacklevel=6)

    def _require_all_idle(self) -> None:
        self._require_reset(self._ledger.needs_reset)
        if self._table.in_flight and not self._ledger.lock_step:
            busy = name_envs(self._ledger.in_flight().tolist())
            raise BusyError(f"cannot step every env with {busy} in flight")

    def _require_reset(
        self, env_ids: set[int], why: str = "had an error, an interrupt or an evaluation"
    ) -> None:
        if env_ids:
            raise ResetNeededError(f"call reset() first: {name_envs(env_ids)} {why}")

    def _raise(self, error: Exception) -> NoReturn:
        """Raise an error that leaves the bookkeeping sound."""
        self._working = False
        raise error

    # Turns, interrupts and the end.

    def _refuse_turn(self) -> NoReturn:
        if self._closed_because:
            self._start_afresh()
        here = self._turn.get(0) == [threading.get_ident()]
        other = "beneath this signal handler or callback" if here else "in another thread"
        raise ReentryError(
            f"a vector env serves one call at a time, and one is under way {other}. Only "
            "close() may be called meanwhile."
        )

    def _start_afresh(self) -> None:
        """Keep the interrupt rule, or say why the pool cannot go on."""
        if self._closed_because:
            raise ClosedError(f"this vector env cannot be used: {self._closed_because}")
        if self._ledger.deaths:
            raise reports.deaths(self._ledger.deaths)
        self._ledger.forget_all()
        self._inbox.recovery.after_interrupt()
        self._working = False

    @contextlib.contextmanager
    def closed_on_error(self) -> Iterator[None]:
        """For the rest of a front end's constructor."""
        try:
            yield
        except BaseException:
            self.close()
            raise

    def close(self, timeout: float | None = None, *, asked: bool = True) -> None:
        """End the workers. A call under way in another thread, or beneath this one, ends too.

        Only the holder of the turn may free what a call uses. If that cannot be us, we stop the
        workers and leave the rest to it.
        """
        check_timeout(timeout)
        grace = Grace.of(timeout)
        first, self._closed_because = not self._closed_because, self._closed_because or _CLOSED
        self.sleepers.rouse()
        turn, token = self._turn, [threading.get_ident()]
        patience = monotonic() + Grace.of(None).stuck
        try:
            while (holder := turn.setdefault(0, token)) is not token:
                if not first:
                    return
                self._transport.wake()
                if holder == token or monotonic() > patience:
                    self._transport.stop(grace)
                    self._left_to_release, first, grace, asked = True, False, Grace.of(0.0), False
                time.sleep(0.001)
            self._left_to_release = False
            for name in _RESOURCES:
                vars(self).pop(name, None)
            self.descriptions = []
            self._ledger.remove(None)
            self._lifetime.close(grace, asked)
        finally:
            if 0 in turn and turn[0] is token:
                del turn[0]

    def disown(self) -> None:
        self._closed_because = "it belongs to the process that this one was forked from"
        self._lifetime.disown()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a shmvec vector env cannot be copied or pickled, as its envs live in worker "
            "processes. Build another from the same factories."
        )
