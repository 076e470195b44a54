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
from typing import Any, NoReturn, TypeVar, cast

import numpy as np
from numpy import ndarray

from shmvec._data.actions import PICKLED, ActionRing
from shmvec._data.messages import (
    ENCODING_SHIFT,
    HOLD_RESET,
    SLOT_MASK,
    WHOLE_GROUP,
    Attach,
    Grace,
    Reset,
    Step,
)
from shmvec._data.ring import HOME_SLOT, Layout, Ring, ring_bytes
from shmvec._data.trees import Array, Tree
from shmvec._errors import (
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
from shmvec._pool import reports, startup, turns
from shmvec._pool.hangs import HangWatch
from shmvec._pool.lending import Lender, slot_count
from shmvec._pool.lifetime import Lifetime
from shmvec._pool.options import PoolOptions, check_env_ids, check_timeout, deadline_of
from shmvec._pool.reader import Reader, Rows
from shmvec._pool.requests import Call, Splitter
from shmvec._pool.stats import Facts, Stats, Timekeeper, summarise

_log = logging.getLogger("shmvec")
_Method = TypeVar("_Method", bound=Callable[..., Any])
_Result = TypeVar("_Result")
_LOOK_SECONDS = 0.05  # a caller that always finds rows ready must still learn of a death or hang

_NEVER_USUAL: Any = (None,) * 4
_CLOSED = "it was closed"
_RESOURCES = ("_transport", "_inbox", "_history", "_actions", "_lender", "_reader", "_splitter")


def _operation(method: _Method) -> _Method:
    """Run a method of `Pool` in its own turn (see turns.py), on sound bookkeeping.

    It takes no keywords, as passing them on would cost a cheap step one percent.
    """

    @functools.wraps(method)
    def in_turn(self: Pool, *args: Any) -> Any:
        turn, turn_token = self._turn, object()
        try:
            if turn.setdefault(0, turn_token) is not turn_token:
                self._contend(turn_token)
            self._repeatable = False
            if self._working or self._closed_because:
                self._mend()
            result = method(self, *args)
            self._working = False
            return result
        finally:
            self._end_turn(turn_token)

    return cast(_Method, in_turn)


def as_they_are(rows: Rows) -> Rows:
    return rows


class Pool:
    """Envs in workers. The constructor builds them; `attach` makes them ready to step."""

    def __init__(self, factories: Sequence[Callable[[], Any]], options: PoolOptions) -> None:
        self._turn: dict[int, object] = {}
        self._working = self._left_to_release = False
        self._repeatable = False  # whether the last operation was a lock-step that left all well
        self._closed_because = ""
        self._look_due = 0.0
        self._hold_reset = 0
        began = monotonic()
        started = startup.start(factories, options)
        self._transport, self._ledger, self._history, self._inbox, self.descriptions = started
        self._lifetime = Lifetime(self, self._transport)
        self._build_seconds = monotonic() - began
        self._splitter = Splitter(
            self._ledger.worker_of, self._transport.in_process, self._transport.known
        )
        self._num_groups = len(self._ledger.groups)
        self.options = options
        self.num_envs = len(factories)
        self.num_workers = 0 if self._transport.in_process else len(self._transport.groups)
        self._may_warn = self.num_workers > 0 and not (options.max_concurrency or options.threaded)
        self._clock = Timekeeper(self.num_workers)

    def attach(
        self,
        observation_space: Any,
        action_space: Any,
        autoreset: str,
        *,
        copy: bool = True,
        shared: bool = True,
        checked: bool = True,
        detailed: bool = True,
    ) -> None:
        """Size the ring. Unless `checked`, only a plain array that fits its space uses it.

        Unless `detailed`, rows lack `reward_types`, and those of a lock-step `first` too.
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
        self._actions = ActionRing(ring)
        self._lender = Lender(ring, copy, layout.shared and not transport.in_process)
        self._lends = slots > 1
        self._reader = Reader(ring, self._lender, observation_space, detailed)
        self._history.ring, inbox.columns = ring, self._reader.columns
        for worker in range(len(transport.groups)):
            ledger.asked[worker] = request = Attach(ledger.new_id(), layout)
            transport.send(worker, request)
        self._wait(lambda: len(ledger.asked))
        self._working = False
        self._clock.restart()
        inbox.recovery.restarts = self._restarts = layout.restarts
        if self.options.step_timeout is not None:
            timeout = self.options.step_timeout
            inbox.watch = HangWatch(transport, ledger, timeout, self._build_seconds)

    # Lock-step: every env takes part, and the batch is one slot of the ring.

    def step_all(self, actions: Any, check: Callable[[Any], Any] | None = None) -> Rows:
        """Step every env. `actions` has a row for each, or `check` returns them in that form.

        This is `_step_all` for the usual case, a step that is like the one just before. It is
        written out because the caller shares a core with a worker, and so runs it on cold caches.
        """
        dtype, shape, view, how = self._actions.usual if self._repeatable else _NEVER_USUAL
        turn, turn_token = self._turn, object()
        if not (
            type(actions) is ndarray
            and actions.dtype is dtype
            and actions.shape == shape
            and turn.setdefault(0, turn_token) is turn_token
            and self._repeatable
        ):
            turn_token = None  # should we hold the turn, it is now up for the taking
            return self._step_all(actions if check is None else check(actions))
        ledger, self._repeatable, self._working = self._ledger, False, True
        view[...] = actions
        slot = self._lender.choose() if self._lends else HOME_SLOT
        began = monotonic()
        answered = self._transport.step_all(ledger.enter_lock_step(how | slot))
        self._clock.note_wait(began)
        if answered < self._num_groups or self._restarts:
            try:
                return self._finish_lock_step(None, answered)  # type: ignore[return-value]
            finally:
                self._end_turn(turn_token)
        rows = self._reader.read_all(slot, None)
        ledger.lock_step, self._working, self._repeatable = 0, False, True
        del turn[0]
        return rows

    @_operation
    def _step_all(self, actions: Any) -> Rows:
        self._post_step(actions)
        return self._finish_lock_step(None)  # type: ignore[return-value]

    @_operation
    def reset_all(self, arguments: Sequence[Mapping[str, Any] | None]) -> Rows:
        """Discard what is in flight and reset. An entry of None repeats that env's observation."""
        self._post_reset(arguments)
        return self._finish_lock_step(None)  # type: ignore[return-value]

    @_operation
    def begin_step_all(self, actions: Any) -> int:
        """Begin a `step_all`, and return its id for `wait_all`."""
        self._post_step(actions)
        return self._ledger.lock_step

    @_operation
    def begin_reset_all(self, arguments: Sequence[Mapping[str, Any] | None]) -> int:
        self._post_reset(arguments)
        return self._ledger.lock_step

    @_operation
    def wait_all(self, request: int, timeout: float | None = None) -> Rows | None:
        """Return the batch that was begun, or None at the timeout.

        After a timeout it can still be waited for. Any other step or reset discards it.
        """
        if request != self._ledger.lock_step:
            self._require_reset(self._ledger.needs_reset)
            raise NotInFlightError("the batch that was begun has been delivered or discarded")
        return self._finish_lock_step(deadline_of(timeout))

    def _post_step(self, actions: Any) -> None:
        ledger = self._ledger
        if ledger.lock_step or ledger.sent or ledger.needs_reset:
            self._require_all_idle()
            self._discard()
            self._require_reset(ledger.needs_reset)
        if self._inbox.has_news_of_waiting:
            self._warn_of_waiting()
        encoding = self._actions.write_all(actions)
        how = encoding << ENCODING_SHIFT | (self._lender.choose() if self._lends else HOME_SLOT)
        if encoding != PICKLED:
            self._working = True
            self._transport.send_all(ledger.enter_lock_step(how))
            return
        shares = self._splitter.pickled_steps(self._actions, actions, ledger.everyone)
        self._working = True
        command = ledger.enter_lock_step(how)
        for worker, _, packed in shares:
            self._transport.send(worker, Step(command, None, packed))

    def _post_reset(self, arguments: Sequence[Mapping[str, Any] | None]) -> None:
        ledger, pickled = self._ledger, self._splitter.pickled_resets(arguments)
        kept = {env_id for env_id, kwargs in enumerate(arguments) if kwargs is None}
        self._require_reset(kept & ledger.never_reset, "never been reset")
        self._discard()
        self._require_reset(kept & ledger.needs_reset)
        self._enter_resets(ledger.everyone, arguments, pickled)
        self._hold_reset, self._inbox.recovery.reports_faults = 0, False
        command = ledger.enter_lock_step(self._lender.choose())
        for worker, _, own in self._splitter.resets(ledger.everyone, pickled):
            self._transport.send(worker, Reset(command, None, own))

    def _finish_lock_step(self, deadline: float | None, answered: int | None = None) -> Rows | None:
        """`answered` is what the barrier returned, if it has been tried."""
        ledger = self._ledger
        self._working = True
        if answered is None and deadline is None and not (ledger.answered or ledger.resets):
            began = monotonic()
            answered = self._transport.barrier(ledger.command)
            self._clock.note_wait(began)
        if answered == self._num_groups:
            if self._restarts:
                self._history.record(ledger, ledger.everyone)
            rows = self._reader.read_all(ledger.command & SLOT_MASK, None)
            ledger.lock_step, self._working, self._repeatable = 0, False, True
            return rows
        if answered:
            ticket = ledger.lock_step | WHOLE_GROUP
            self._inbox.absorb([(worker, [ticket], ()) for worker in range(answered)])
        if not self._wait(ledger.replies_owed, deadline):
            return None
        faults, extras = ledger.faults, ledger.extras
        ledger.forget_rows()
        if faults:
            self._raise(reports.faults(faults.values(), lost=ledger.everyone))
        try:
            rows = self._reader.read_all(ledger.command & SLOT_MASK, extras)
        except Exception as error:
            if not lost_envs(error):
                raise
            self._raise(blame(error, lost_envs(error), lost=ledger.everyone))
        self._working = False
        self._repeatable = not (ledger.needs_reset or self._inbox.has_news_of_waiting)
        return rows

    # First-k: envs are sent and received one by one, and rows are gathered from the home slot.

    @_operation
    def send_steps(self, actions: Any, env_ids: list[int], index: Array | None = None) -> None:
        """Start a step in each env. `actions` has a row for each id, and `index` is the ids."""
        ledger, chosen = self._ledger, self._prepare_send(env_ids)
        if ledger.needs_reset:
            self._require_reset(ledger.needs_reset & chosen)
        encoding = self._actions.write(actions, env_ids if index is None else index)
        how = HOME_SLOT | self._hold_reset | encoding << ENCODING_SHIFT
        if encoding == PICKLED:
            shares = self._splitter.pickled_steps(self._actions, actions, env_ids)
            self._working = True
            command = ledger.enter(chosen, how)
            for worker, ids, packed in shares:
                self._transport.send(worker, Step(command, ids, packed))
        else:
            self._working = True
            self._transport.send_steps(ledger.enter(chosen, how), self._splitter.by_worker(env_ids))

    @_operation
    def send_resets(
        self,
        env_ids: list[int],
        arguments: Sequence[Mapping[str, Any]],
        hold_reset: bool = False,
        reports_faults: bool = False,
    ) -> None:
        """Start `env.reset(**kwargs)` in each env.

        The flags last until the next reset. With `hold_reset`, `send_steps` makes no same-step
        autoreset. For `reports_faults`, see `Recovery`.
        """
        ledger, pickled = self._ledger, self._splitter.pickled_resets(arguments)
        self._prepare_send(env_ids)
        self._enter_resets(env_ids, arguments, pickled)
        self._hold_reset = HOLD_RESET * hold_reset
        self._inbox.recovery.reports_faults = reports_faults
        command = ledger.enter(env_ids, HOME_SLOT | self._hold_reset)
        for worker, ids, own in self._splitter.resets(env_ids, pickled):
            self._transport.send(worker, Reset(command, ids, own))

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
        ledger = self._ledger
        if ledger.lock_step:
            self._discard()
        count = len(ledger.sent) if k is None else k
        if not ledger.sent:
            self._require_reset(ledger.needs_reset)
        if count > len(ledger.sent):
            raise NotInFlightError(
                f"cannot wait for {count} rows: only {len(ledger.sent)} envs are in flight"
            )
        if len(ledger.ready) < count:
            self._wait(
                lambda: 0 if ledger.faults else count - len(ledger.ready),
                deadline_of(timeout),
                eager=count == len(ledger.sent),
            )
        elif or_more or monotonic() > self._look_due:
            self._look_due = monotonic() + _LOOK_SECONDS
            self._wait(lambda: 1, 0.0)
        if ledger.faults:
            first, apart = next(iter(ledger.faults.values())), self._inbox.recovery.reports_faults
            self._fail([each for each, own in ledger.faults.items() if own is first or not apart])
        return self._deliver(ledger.ready[: None if or_more else count], build)

    @_operation
    def recv_envs(self, env_ids: list[int]) -> Rows:
        """Return the rows of these envs, in this order. As in a lock-step, it is all or none."""
        ledger = self._ledger
        if not ledger.sent.issuperset(env_ids):
            raise NotInFlightError(f"the results of {name_envs(env_ids)} were lost to an error")
        self._wait(lambda: len(ledger.owed(env_ids)), eager=True)
        if not ledger.faults.keys().isdisjoint(env_ids):  # another's waits for whoever asks for it
            self._fail(env_ids)
        return self._deliver(env_ids, as_they_are, all_or_none=True)

    @_operation
    def in_flight(self) -> set[int]:
        """Return the envs that were sent and not yet received."""
        return set(self._ledger.in_flight())

    @_operation
    def discard(self) -> None:
        """Let what is in flight finish, and deliver none of it."""
        self._discard()

    def _prepare_send(self, env_ids: list[int]) -> set[int]:
        ledger, chosen = self._ledger, set(env_ids)
        if len(chosen) < len(env_ids) or not chosen <= ledger.ids:
            check_env_ids(env_ids, self.num_envs)
        if ledger.lock_step or ledger.unsettled:
            self._discard()
        if not ledger.sent.isdisjoint(chosen):
            raise still_in_flight(ledger.sent & chosen)
        if self._inbox.has_news_of_waiting:
            self._warn_of_waiting()
        return chosen

    def _enter_resets(
        self,
        env_ids: Sequence[int],
        arguments: Sequence[Mapping[str, Any] | None],
        pickled: list[bytes | None],
    ) -> None:
        self._working = True
        self._ledger.enter_resets(env_ids, pickled)
        for env_id, kwargs in zip(env_ids, arguments, strict=True):
            self._history.note_seed(env_id, kwargs and kwargs.get("seed"))

    def _deliver(
        self, env_ids: list[int], build: Callable[[Rows], _Result], all_or_none: bool = False
    ) -> _Result:
        self._working = True
        try:
            result = build(self._reader.read(env_ids, self._ledger.extras))
        except Exception as error:
            if not (bad := lost_envs(error)):
                raise
            lost = env_ids if all_or_none else list(bad)
            self._ledger.remove(lost)
            self._raise(blame(error, bad, lost=lost))
        self._ledger.remove(env_ids)
        return result

    def _fail(self, env_ids: list[int]) -> NoReturn:
        faults = self._ledger.faults
        error = reports.faults([faults[each] for each in env_ids if each in faults], lost=env_ids)
        self._working = True
        self._ledger.remove(env_ids)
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
        """Make a `Call`, and return a result for each id."""
        call = self._post_call(Call(self._splitter, function, env_ids, arguments, label, setting))
        return self._finish_call(call, None) or []

    @_operation
    def begin_call(
        self,
        function: Callable[..., Any],
        env_ids: Sequence[int],
        arguments: Sequence[tuple[Any, ...]],
        label: str,
    ) -> Call:
        return self._post_call(Call(self._splitter, function, env_ids, arguments, label, None))

    @_operation
    def wait_call(self, call: Call, timeout: float | None = None) -> list[Any] | None:
        """Return the results of the call that was begun, or None at the timeout."""
        if call.id != self._ledger.question:
            raise NotInFlightError("the call's results were lost to an interrupt or a later call")
        return self._finish_call(call, deadline_of(timeout))

    def _post_call(self, call: Call) -> Call:
        ledger = self._ledger
        self._wait(lambda: self._workers_behind(call.positions, discarding=False))
        self._working = True
        call.note_setting(self._history)
        call.id = ledger.question = ledger.new_id()
        ledger.answers.clear()
        for worker in call.positions:
            ledger.asked[worker] = request = call.request(worker)
            self._transport.send(worker, request)
        return call

    def _finish_call(self, call: Call, deadline: float | None) -> list[Any] | None:
        ledger = self._ledger
        if not self._wait(lambda: len(call.positions) - len(ledger.answers), deadline, eager=True):
            return None
        answers, ledger.answers, ledger.question = ledger.answers, {}, 0
        self._working = False
        return call.results(answers, self._history)

    @_operation
    def note_seeds(self, seeds: Sequence[Any]) -> None:
        """Tell of seeds that a call gave the envs, so that a rebuilt env's derives from them."""
        for env_id, seed in enumerate(seeds):
            self._history.note_seed(env_id, seed)

    @_operation
    def stats(self, reset: bool, noun: str = "env") -> Stats:
        """This reads what the workers have written, and waits for none of them."""
        history, inbox = self._history, self._inbox
        assert history.ring is not None
        facts = Facts(
            *self._clock.read(history.ring.meters, history.restarts, reset),
            worker_of=np.array(self._ledger.worker_of),
            pids=np.array(inbox.pids),
            envs_wait=inbox.waiting_share,
            threaded=self.options.threaded,
            in_process=self._transport.in_process,
            noun=noun,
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
            ledger.unsettled = set(filter(self._transport.busy, ledger.unsettled))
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
        ledger.forget_rows()
        self._working = False

    def _wait(
        self, missing: Callable[[], int], deadline: float | None = None, *, eager: bool = False
    ) -> bool:
        """Take replies until none is `missing`, and return False if the deadline comes first."""
        inbox, ledger, expired = self._inbox, self._ledger, False
        while (count := missing()) > 0 and not expired:
            self._working = True
            began = monotonic()
            events = inbox.poll(deadline, count, eager)
            self._clock.note_wait(began)
            if self._closed_because:
                self._mend()
            inbox.absorb(events)
            if ledger.deaths:
                raise reports.deaths(ledger.deaths)
            expired = deadline is not None and monotonic() >= deadline
        return count <= 0

    def _warn_of_waiting(self) -> None:
        """Before an operation changes anything, as a warning may be made an error."""
        share, self._inbox.has_news_of_waiting = self._inbox.waiting_share, False
        if share and self._may_warn:
            self._may_warn = False
            text = reports.waiting(share, self.num_envs, self.num_workers)
            warnings.warn(text, RuntimeWarning, stacklevel=6)

    def _require_all_idle(self) -> None:
        self._require_reset(self._ledger.needs_reset)
        if self._ledger.sent:
            raise BusyError(f"cannot step every env with {name_envs(self._ledger.sent)} in flight")

    def _require_reset(self, env_ids: set[int], why: str = "had an error or interrupt") -> None:
        if env_ids:
            raise ResetNeededError(f"call reset() first: {name_envs(env_ids)} {why}")

    def _raise(self, error: Exception) -> NoReturn:
        """Raise an error that leaves the bookkeeping sound."""
        self._working = False
        raise error

    # Turns, interrupts and the end.

    def _contend(self, token: object) -> None:
        holder = turns.contend(self._turn, token)
        if holder is not None:
            if self._closed_because:
                self._mend()
            here = holder == threading.get_ident()
            other = "beneath this signal handler or callback" if here else "in another thread"
            raise ReentryError(
                f"a vector env serves one call at a time, and one is under way {other}. Only "
                "close() may be called meanwhile."
            )

    def _end_turn(self, token: object) -> None:
        if self._turn.get(0) is token:
            if self._left_to_release:
                self._release(Grace.of(0.0), False)
            del self._turn[0]

    def _mend(self) -> None:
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
        self._repeatable = False
        turn_token, patience = object(), monotonic() + Grace.of(None).stuck
        while (holder := turns.contend(self._turn, turn_token)) is not None:
            if not first:
                return
            self._transport.wake()
            if holder == threading.get_ident() or monotonic() > patience:
                self._transport.stop(grace)
                self._left_to_release = True
                return
            time.sleep(0.001)
        self._release(grace, asked)
        del self._turn[0]

    def disown(self) -> None:
        self._closed_because = "it belongs to the process that this one was forked from"
        self._repeatable = False
        self._lifetime.disown()

    def _release(self, grace: Grace, asked: bool) -> None:
        self._repeatable = False
        for name in _RESOURCES:
            vars(self).pop(name, None)
        self.descriptions = []
        self._ledger.forget_rows()
        self._lifetime.close(grace, asked)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a shmvec vector env cannot be copied or pickled, as its envs live in worker "
            "processes. Build another from the same factories."
        )
