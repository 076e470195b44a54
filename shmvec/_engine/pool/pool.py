"""The pool: a source of rows that also runs jobs, over any transport. It names no feature."""

from __future__ import annotations

import contextlib
import copy
import multiprocessing
import os
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from time import monotonic
from typing import NamedTuple, NoReturn, cast

import numpy as np
from gymnasium.vector import AutoresetMode

from shmvec._base.checks import check_env_ids, check_timeout, deadline_of
from shmvec._base.errors import NotInFlightError, blame, lost_envs, name_envs, still_in_flight
from shmvec._base.rows import Rows
from shmvec._base.source import USUAL, IdList, Keywords, Resets, Spec, Steps, Terms
from shmvec._base.trees import Array, Ids, Tree
from shmvec._engine.core.words import ENCODING_SHIFT, HOLD_RESET, REPORT_FAULTS, SLOT_SHIFT
from shmvec._engine.pool import reports, startup
from shmvec._engine.pool.drives import Drive, Driving
from shmvec._engine.pool.frames import FrameQueue, is_worth_it
from shmvec._engine.pool.hangs import HangWatch
from shmvec._engine.pool.history import Record
from shmvec._engine.pool.jobs import Call, Jobs, Outcome, Posted, Work
from shmvec._engine.pool.ledger import as_ids
from shmvec._engine.pool.lending import Lender, slot_count
from shmvec._engine.pool.line import AFTER_ERROR, NEVER_RESET, Line, require_reset
from shmvec._engine.pool.options import PoolOptions
from shmvec._engine.pool.parcel import Packer
from shmvec._engine.pool.rebuilding import Check, Rebuilding
from shmvec._engine.pool.requests import Splitter
from shmvec._engine.pool.stats import Facts, Stats, summarise
from shmvec._engine.pool.turns import Begun, Turns, operation, operation_at_any_time
from shmvec._engine.wire.actions import NOT_IN_RING, ActionRing
from shmvec._engine.wire.messages import Attach, Reset, Step
from shmvec._engine.wire.reader import Reader
from shmvec._engine.wire.ring import HOME_SLOT, Layout, Ring, ring_bytes
from shmvec._engine.worker.building import Description, Factory

_LOOK_SECONDS = 0.05  # a caller that always finds rows ready must still learn of a death or hang
_NAMES = {Steps: "step", Resets: "reset", Call: "call"}
_STEPPING = Begun("step", None, True)


class Form(NamedTuple):
    """What a pool's rows are to be like."""

    observation_space: object
    action_space: object
    autoreset: AutoresetMode
    # Refuses actions that are not one for each of so many envs, or returns them in the pool's form.
    check_actions: Callable[[object, int], object] = lambda actions, _count: actions
    batched: bool = True  # if not, rows are `unbatched`
    checked: bool = True  # if not, only a plain array that fits its space uses the ring
    copy: bool = True
    shared: bool = True
    noun: str = "env"  # what one of its envs is to the user


class Pool:
    """Envs in workers. `choose_form` is called once they have been built, and may refuse them.

    A collector or an evaluation adds its policy's time to `policy_seconds`.
    """

    def __init__(
        self,
        factories: Sequence[Callable[[], object]],
        options: PoolOptions,
        choose_form: Callable[[list[Description]], Form],
    ) -> None:
        began, options = monotonic(), options.for_envs(len(factories))
        started = startup.start(factories, options)
        transport, ledger = started.transport, started.ledger
        self.num_envs, self.groups, self.options = len(factories), ledger.groups, options
        self.num_workers = 0 if transport.in_process else len(transport.groups)
        self._line = line = Line(started, self.num_workers)
        self.turns = Turns(line)
        self.turns.on_close = weakref.WeakMethod(self._let_go)
        self.environment = os.environ.copy()  # as the workers got it
        started.history.descriptions, self._doubt = started.descriptions, started.doubt
        self.row_counts, self.policy_seconds = ledger.numbers, 0.0
        self._ledger, self._table, self._look_due = ledger, ledger.table, 0.0
        self._splitter = Splitter(ledger.worker_of, transport.in_process, transport.known)
        self._jobs = Jobs(line, self._splitter)
        self._rebuilding = Rebuilding(line, self._splitter, options, Packer(self.environment))
        self._may_warn = self.num_workers > 0 and not (options.max_concurrency or options.threaded)
        with closed_on_error(self):
            self._attach(choose_form(self.descriptions), monotonic() - began)

    @property
    def descriptions(self) -> list[Description]:
        """Of the envs as they are now. It is another list after a `rebuild`."""
        return self._line.history.descriptions if hasattr(self._line, "history") else []

    def _attach(self, form: Form, build_seconds: float) -> None:
        """Size the ring, and have the workers map it."""
        line, ledger, options = self._line, self._ledger, self.options
        transport, inbox, space = line.transport, line.inbox, form.observation_space
        self.spec = Spec(form.autoreset)
        self._check_actions, self._noun = form.check_actions, form.noun
        observations = Tree(space := space if form.checked or Tree(space).is_leaf else None)
        slots = slot_count(observations, self.num_envs, form.copy)
        shared = form.shared and transport.shares_memory
        layout = Layout(
            *(self.num_envs, observations, Tree(form.action_space), slots, form.autoreset.value),
            shared=shared,
            checked=form.checked,
            restarts=options.on_error == "restart",
            rebuild_every=options.rebuild_every and int(options.rebuild_every),
            queues=bool(shared and form.copy and transport.free_rows)
            and is_worth_it(observations, slots),
            trusts_classes=options.self_contained is not False,
        )
        ring = Ring(layout, transport.create_ring(ring_bytes(layout)) if layout.shared else None)
        self._actions, self._lends = ActionRing(transport.core, ring), slots > 1
        self._lender = Lender(ring, form.copy, layout.shared and not transport.in_process)
        self._queue = FrameQueue(line, ring, self._lender) if layout.queues else None
        self._reader = Reader(transport.core, ring, space, form.batched)
        line.history.ring, line.history.columns = ring, self._reader.columns
        line.ask(dict.fromkeys(range(len(self.groups)), Attach(ledger.new_id(), layout)))
        line.wait(lambda: len(ledger.asked))
        line.clock.restart()
        inbox.recovery.restarts, line.may_be_spent = layout.restarts, bool(layout.rebuild_every)
        inbox.keeps_rows = line.is_guarded = layout.keeps
        if (timeout := options.step_timeout) is not None:
            inbox.watch = HangWatch(transport, ledger, ring.meters, timeout, build_seconds)
            inbox.recovery.has_threads = bool(options.threaded)
            line.is_guarded, line.longest_poll = True, inbox.watch.interval

    # Lock-step: every env takes part, and the batch is one slot of the ring.

    @operation
    def step(self, actions: object, terms: Terms = USUAL) -> Rows:
        self._post_steps(actions, None, terms, True)
        return self._finish_lock_step(None)  # type: ignore[return-value]

    @operation
    def reset(self, resets: Resets) -> Rows:
        return cast(Rows, self._finish(self._post(resets), None))

    @operation
    def begin(self, request: Steps | Resets | Call | Drive) -> None:
        """Send it now, or in `finish` if earlier work may be stuck: only that has a timeout."""
        if type(request) is Steps and not (self._table.owed or self._ledger.unsettled):
            self._post_steps(request.actions, None, request.terms)
            self.turns.begun = _STEPPING
            return
        if isinstance(request, Drive):
            driving = Driving(self._line, self._splitter, request)
            self.turns.begun = Begun(
                request.name, None, driving, drive=request._replace(tasks=(), shared=None)
            )
            return
        name = _NAMES[type(request)]
        if self._has_caught_up(name, 0.0):
            self.turns.begun = Begun(name, None, self._post(request))
            return
        if isinstance(request, Steps):
            self._line.require_all_idle()
            request = Steps(self._check_actions(request.actions, self.num_envs), request.terms)
        self.turns.begun = Begun(name, copy.deepcopy(request))

    @operation_at_any_time
    def finish(self, name: str, timeout: float | None) -> Rows | Outcome:
        """After a timeout it can be waited for again. Any other request then discards it."""
        if (begun := self.turns.begun) is _STEPPING and name == "step" and timeout is None:
            self.turns.begun = None
            return self._finish_lock_step(None)  # type: ignore[return-value]
        deadline = deadline_of(check_timeout(timeout))
        if begun is None or begun.name != name:
            self._refuse_during_a_drive()
            raise NotInFlightError(f"`{name}_wait` needs a call to `{name}_async` first", name)
        self._line.working, self.turns.begun = begun.drive is not None, None
        if (handle := begun.handle) is None and self._has_caught_up(name, deadline):
            handle = self._post(cast(Steps | Resets | Call, begun.request))
        if handle is None or (result := self._finish(handle, deadline)) is None:
            self.turns.begun = Begun(name, begun.request, handle, timed_out=True)
            self._line.fail(
                multiprocessing.TimeoutError(f"`{name}_wait` timed out after {timeout} s")
            )
        return result

    def _refuse_during_a_drive(self) -> None:
        if self.turns.begun and self.turns.begun.drive:
            self.turns.prepare(at_any_time=False)

    def _has_caught_up(self, name: str, deadline: float | None) -> bool:
        line = self._line
        if name == "call":
            return line.wait(lambda: line.behind_with_jobs(range(len(self.groups))), deadline)
        return line.wait(line.behind_with_rows, deadline)

    def _post(self, request: Steps | Resets | Call) -> object:
        """Return what `_finish` needs."""
        if isinstance(request, Call):
            return self._jobs.post(request)
        if isinstance(request, Steps):
            self._post_steps(request.actions, None, request.terms)
            return True
        ledger, arguments = self._ledger, request.for_envs(self._ledger.everyone)
        pickled = self._splitter.pickled_resets(arguments)
        kept = {env_id for env_id, own in enumerate(arguments) if own is None}
        require_reset(kept & ledger.never_reset, NEVER_RESET)
        self._line.discard()
        require_reset(kept.union(request.in_part) & ledger.needs_reset)
        self._post_resets(None, arguments, pickled, 0)
        return True if request.mask is None else request.mask.copy()

    def _finish(self, handle: object, deadline: float | None) -> Rows | Outcome | None:
        if type(handle) is Driving:
            return handle.finish()
        if type(handle) is Posted:
            return self._jobs.finish(handle, deadline)
        rows = self._finish_lock_step(deadline)
        if rows is not None and type(handle) is np.ndarray:
            rows.first, rows.idle = handle, ~handle
            rows.clear_step()
        return rows

    def _finish_lock_step(self, deadline: float | None) -> Rows | None:
        ledger, table = self._ledger, self._table
        while owed := table.owed:
            wanted = len(self.groups) if owed == self.num_envs else ledger.replies_owed()
            if not self._line.poll(wanted, deadline, True) and table.owed:
                return None
        if ledger.faults:
            self._fail(None)
        return self._deliver(None, True)

    # First-k: envs are sent and received one by one, and rows are gathered, or lent if large.

    @operation
    def send(self, actions: object, env_ids: IdList, terms: Terms = USUAL) -> None:
        self._post_steps(actions, self._idle(env_ids), terms)

    @operation
    def send_reset(self, resets: Resets, env_ids: IdList | None, terms: Terms = USUAL) -> None:
        index = self._idle(self._ledger.everyone if env_ids is None else env_ids)
        arguments = resets.for_envs(index.tolist())
        pickled = self._splitter.pickled_resets(arguments)
        self._post_resets(index, arguments, pickled, _flags(terms))

    @operation
    def take(
        self, wanted: int | Sequence[int] | None, timeout: float | None, or_more: bool = False
    ) -> Rows:
        """Return the oldest rows; see `Source`. Or those of some envs, in order: all or none."""
        line, ledger, table = self._line, self._ledger, self._table
        if type(wanted) is not int:
            if isinstance(wanted, Sequence):
                return self._take_these(wanted)
            wanted = None if wanted is None else int(wanted)
        if ledger.lock_step:
            line.discard()
        count = table.in_flight if wanted is None else wanted
        if count > table.in_flight or not table.in_flight:
            self._require_in_flight(count)
        if table.ready < count:
            deadline = timeout and monotonic() + timeout
            eager = timeout is None or count == table.in_flight
            while table.ready < count and not ledger.faults:
                if not line.poll(count - table.ready, deadline, eager):
                    break
        elif or_more or monotonic() > self._look_due:
            self._look_due = monotonic() + _LOOK_SECONDS
            line.poll(1, 0.0, False)
        env_ids = table.oldest(table.ready if or_more else count)
        if self._queue and not ledger.faults:
            env_ids = self._queue.without_gap(env_ids, timeout)
        if ledger.faults:
            env_id, first = next(iter(ledger.faults.items()))
            alone = ledger.reports_faults(env_id)
            self._fail(as_ids(x for x, own in ledger.faults.items() if own is first or not alone))
        return self._deliver(env_ids, False)

    @operation_at_any_time
    def in_flight(self) -> Array:
        return self._ledger.in_flight()

    @operation
    def is_ready(self, count: int) -> bool:
        ledger, table = self._ledger, self._table
        if table.ready < count and not ledger.faults:
            self._line.poll(1, 0.0, False)
        return table.ready >= count or bool(ledger.faults)

    async def changed(self) -> None:
        line = self._line
        if not self.is_ready(self._table.ready + 1):  # that also silences a stale doorbell
            await line.sleepers.sleep(self._doorbell(), line.longest_poll, self.row_counts.sum())

    @operation_at_any_time
    def discard(self) -> None:
        """Let what is in flight finish, and deliver none of it."""
        self._refuse_during_a_drive()
        self.turns.begun = None
        self._line.discard()

    @operation
    def _doorbell(self) -> int | None:
        return self._line.transport.doorbell()

    def _take_these(self, env_ids: Sequence[int]) -> Rows:
        ledger = self._ledger
        if ledger.lock_step or not set(ledger.in_flight().tolist()).issuperset(env_ids):
            raise NotInFlightError(f"the results of {name_envs(env_ids)} were lost to an error")
        self._line.wait(lambda: len(ledger.owed(env_ids)), eager=True)
        if not ledger.faults.keys().isdisjoint(env_ids):  # another's waits for whoever asks for it
            self._fail(as_ids(env_ids))
        return self._deliver(as_ids(env_ids), True)

    def _idle(self, env_ids: IdList) -> Array:
        """Return ids in the core's form, or refuse them."""
        if self._ledger.lock_step or self._ledger.unsettled:
            self._line.discard()
        if type(env_ids) is np.ndarray and self._table.are_idle(env_ids):
            return env_ids
        ids = env_ids.tolist() if isinstance(env_ids, np.ndarray) else list(env_ids)
        check_env_ids(ids, self.num_envs)
        if not self._table.are_idle(index := as_ids(ids)):
            raise still_in_flight(set(self._ledger.in_flight().tolist()).intersection(ids))
        return index

    def _require_in_flight(self, count: int) -> None:
        if not self._table.in_flight:
            require_reset(self._ledger.needs_reset)
        if count > self._table.in_flight:
            raise NotInFlightError(
                f"cannot wait for {count} rows: only {self._table.in_flight} envs are in flight"
            )

    # The one way of every step and reset, out and back. No ids means a lock-step.

    def _slot_for(self, env_ids: Ids) -> int:
        """Just before a request is entered, return the flags of where its observations go."""
        if self._queue is not None:
            return self._queue.slot_for(env_ids) << SLOT_SHIFT
        return self._lender.choose() << SLOT_SHIFT if env_ids is None else HOME_SLOT

    def _post_steps(self, actions: object, env_ids: Ids, terms: Terms, waits: bool = False) -> None:
        line, ledger, flags = self._line, self._ledger, 0 if terms is USUAL else _flags(terms)
        if env_ids is None:
            if self._table.in_flight or ledger.needs_reset:
                line.require_all_idle()
                line.discard()
                require_reset(ledger.needs_reset)
        elif ledger.needs_reset:
            require_reset(ledger.needs_reset.intersection(env_ids.tolist()))
        if line.inbox.must_warn_of_waiting:
            self._warn_of_waiting()
        encoding = self._actions.write(actions, env_ids)
        if encoding == NOT_IN_RING:
            actions = self._check_actions(
                actions, len(ledger.everyone if env_ids is None else env_ids)
            )
            encoding = self._actions.write(actions, env_ids)
        if encoding != NOT_IN_RING:
            line.working = True
            if self._lends:
                flags |= self._slot_for(env_ids)
            command = ledger.enter(env_ids, flags | encoding << ENCODING_SHIFT)
            if waits and line.parking.teams:
                line.poll(len(ledger.groups), None, True, command)
            else:
                line.transport.send_steps(command, env_ids)
            return
        ids = ledger.everyone if env_ids is None else env_ids.tolist()
        shares = self._splitter.pickled_steps(self._actions, actions, ids)
        line.working = True
        command = ledger.enter(env_ids, flags | self._slot_for(env_ids))
        for worker, own, packed in shares:
            line.transport.send(worker, Step(command, None if env_ids is None else own, packed))

    def _post_resets(
        self,
        env_ids: Ids,
        arguments: Sequence[Keywords | None],
        pickled: list[bytes | None],
        flags: int,
    ) -> None:
        line, ledger = self._line, self._ledger
        line.working = True
        ids = ledger.everyone if env_ids is None else env_ids.tolist()
        anew = not ledger.needs_reset.isdisjoint(ids)
        ledger.note_resets(ids, pickled)
        for env_id, kwargs in zip(ids, arguments, strict=True):
            line.history.note_seed(env_id, kwargs and kwargs.get("seed"))
        command = ledger.enter(env_ids, flags | self._slot_for(env_ids))
        for worker, own, each in self._splitter.resets(ids, pickled):
            line.transport.send(
                worker, Reset(command, None if env_ids is None else own, each, anew)
            )

    def _deliver(self, env_ids: Ids, all_or_none: bool) -> Rows:
        """If some rows cannot be read, the others stay for the next call, unless `all_or_none`."""
        ledger, self._line.working = self._ledger, True
        try:
            lent = self._lent(env_ids, not all_or_none) if self._lends else None
            rows = self._reader.read(env_ids, lent, ledger.extras)
        except Exception as error:
            if not (bad := lost_envs(error)):
                raise
            lost = env_ids if all_or_none else as_ids(bad)
            ledger.remove(lost)
            self._line.fail(blame(error, bad, ledger.everyone if lost is None else lost.tolist()))
        ledger.remove(env_ids)
        return rows

    def _lent(self, env_ids: Ids, may_sort: bool) -> list[Array | None] | None:
        """Return the observations' leaves, unless they are to be gathered from the home slot."""
        if env_ids is not None:
            return self._queue.hand_over(env_ids, may_sort) if self._queue else None
        if self._queue:
            self._queue.take_back()
        slot = self._ledger.slot
        return None if slot == HOME_SLOT else self._lender.hand_over(slot)

    def _fail(self, env_ids: Ids) -> NoReturn:
        ledger = self._ledger
        ids = ledger.everyone if env_ids is None else env_ids.tolist()
        error = reports.faults([ledger.faults[x] for x in ids if x in ledger.faults], lost=ids)
        self._line.working = True
        ledger.remove(env_ids)
        self._line.fail(error)

    def _warn_of_waiting(self) -> None:
        """Before an operation changes anything, as a warning may be made an error."""
        inbox = self._line.inbox
        share, inbox.must_warn_of_waiting = inbox.waiting_share, False
        if share and self._may_warn:
            self._may_warn = False
            text = reports.waiting(share, self.num_envs, self.num_workers)
            warnings.warn(text, RuntimeWarning, stacklevel=6)

    # Beside the rows.

    @operation
    def run(self, work: Work) -> Outcome:
        return cast(Outcome, self._jobs.finish(self._jobs.post(work), None))

    @operation
    def rebuild(
        self, env_ids: Sequence[int], factories: Sequence[Factory] | None, check: Check
    ) -> None:
        """Replace some idle envs by new ones, which need a reset."""
        startup.require_factories(factories or ())
        self._rebuilding.run(self._idle(env_ids).tolist(), factories, check)

    @operation
    def records(self, env_ids: Sequence[int]) -> list[Record]:
        """Return what the pool knows of some idle envs."""
        ledger, found = self._ledger, []
        for env_id in self._idle(env_ids).tolist():
            why = NEVER_RESET * (env_id in ledger.never_reset)
            found.append(record := self._line.history.record_of(env_id))
            record["needs_reset"] = why or AFTER_ERROR * (env_id in ledger.needs_reset)
        return found

    @operation
    def adopt(self, env_ids: Sequence[int], records: Sequence[Record]) -> None:
        """Take over whatever these records have."""
        for env_id, record in zip(env_ids, records, strict=True):
            self._line.history.adopt(env_id, self._jobs.pickled(record))
            self._ledger.need_reset([env_id] if record.get("needs_reset") else ())

    @operation_at_any_time
    def stats(self, reset: bool) -> Stats:
        """This reads what the workers have written, and waits for none of them."""
        line = self._line
        line.clock.in_policy = self.policy_seconds
        facts = Facts(
            *line.clock.read(line.history.ring.meters, line.history.restarts, reset),
            worker_of=np.array(self._ledger.worker_of),
            pids=np.array(line.inbox.pids),
            envs_wait=line.inbox.waiting_share,
            threaded=bool(self.options.threaded),
            in_process=line.transport.in_process,
            compiled=line.transport.core.compiled,
            noun=self._noun,
            doubt=self._doubt,
        )
        return summarise(facts)

    def close(self, timeout: float | None = None) -> str | None:
        """End the workers. Return the name of a request that was begun, and is now lost."""
        begun = self.turns.begun
        self.turns.close(check_timeout(timeout), asked=True)
        self.turns.begun = None
        return begun.name if begun and not (begun.timed_out or begun.drive) else None

    def _let_go(self) -> None:
        for name in ("actions", "lender", "queue", "reader", "splitter", "jobs", "rebuilding"):
            vars(self).pop(f"_{name}", None)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a shmvec vector env cannot be copied or pickled, as its envs live in worker "
            "processes. Build another from the same factories."
        )


def _flags(terms: Terms) -> int:
    return HOLD_RESET * (not terms.autoreset) | REPORT_FAULTS * (not terms.restart)


@contextlib.contextmanager
def closed_on_error(pool: Pool) -> Iterator[None]:
    """For the rest of a front end's constructor."""
    try:
        yield
    except BaseException:
        pool.close()
        raise
