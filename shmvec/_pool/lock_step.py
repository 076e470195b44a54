"""Lock-step: every env takes part, and the batch is one slot of the ring."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shmvec._data.actions import PICKLED
from shmvec._data.protocol import ACTION_SHIFT, SLOT_MASK
from shmvec._data.trees import Array
from shmvec._pool.core import PoolCore, deadline_of, no_shortcut
from shmvec._pool.reader import Rows
from shmvec._transport.base import CALM, IN_LANE, OPEN, WORKING, Events, ExpressPlan, Lane

_EVERY_ROW = slice(None)


class LockStepPool(PoolCore):
    _last_express: tuple[Any, Callable[[Any], Any]] = (None, no_shortcut)  # and what it was for

    def step_all(self, actions: Any) -> tuple[Any, Array, Array, Array, dict[str, Any]]:
        """Step every env, and return what Gymnasium's `step` does. Try `express` first."""
        self.begin_step_all(actions)
        return self._finish_step()

    def _finish_step(self) -> tuple[Any, Array, Array, Array, dict[str, Any]]:
        self.express = no_shortcut
        result = self._reader.read_step(self._finish_all(None))
        lane = self._backend.lane
        if lane is not None and not self._dispatcher.restarts:
            key = (lane, self._dispatcher.order & ~SLOT_MASK, self._reader.columns.in_use)
            if key != self._last_express[0]:
                self._last_express = key, self._new_express(lane, key[1])
            self.express = self._last_express[1]
        return result

    def _new_express(self, lane: Lane, order: int) -> Callable[[Any], Any]:
        view, reader = self._actions.view(order >> ACTION_SHIFT), self._reader
        if view is None:
            return no_shortcut
        choose = self._lender.choose if self._has_spare_slots else None
        finish = functools.partial(_finish_express, weakref.ref(self))
        plain, read = reader.plain_arrays(), reader.read_step
        return lane.express(ExpressPlan(self._gate, view, order, choose, plain, read, finish))

    def begin_step_all(self, actions: Any) -> None:
        gate = self._gate
        if gate.state != CALM:
            self._prepare_step_all()
        code, lane = self._actions.write(actions, _EVERY_ROW), self._backend.lane
        order = self._lender.choose() | code << ACTION_SHIFT
        if lane is None or code == PICKLED:
            self._send(self._builder.steps(self._actions, actions, None, order), order)
        else:
            gate.state = WORKING
            self._dispatcher.order = order
            next(lane.starter(order))
            gate.state = IN_LANE

    def begin_reset_all(self, arguments: Sequence[Mapping[str, Any] | None]) -> None:
        """Discard what is in flight and reset. An entry of None repeats that env's observation."""
        pickled = self._builder.pickled_resets(arguments)
        self._enter()
        kept = {env_id for env_id, kwargs in enumerate(arguments) if kwargs is None}
        self._require_reset(kept & self._never_reset, "never been reset")
        self.discard()
        self._require_reset(kept & self._needs_reset)
        self._send_resets(range(self.num_envs), arguments, pickled, self._lender.choose())

    def wait_all(self, timeout: float | None = None) -> Rows | None:
        """Return the batch that was begun, or None at the timeout.

        After a timeout the batch can still be waited for. Any other operation discards it.
        """
        if self._gate.state != IN_LANE or timeout is not None:
            self._enter()
        self._abandoned = False
        slot = self._finish_all(deadline_of(timeout))
        return None if slot < 0 else self._reader.read(slot, None)

    def take_all(self) -> Rows:
        """`wait_all` with no timeout."""
        rows = self.wait_all()
        assert rows is not None
        return rows

    def _finish_all(self, deadline: float | None) -> int:
        """Wait for a lock-step batch and return its slot, or -1 at the deadline."""
        dispatcher, busy = self._dispatcher, self._backend.busy
        if self._gate.state == IN_LANE:
            self._gate.state = WORKING
            if self._ended_in_lane(self._lane().collect()):
                return dispatcher.order & SLOT_MASK
        self._abandoned = True  # unless it is delivered below
        if busy and not self._wait(lambda: not busy, deadline):
            return -1
        self._raise(dispatcher.failures)
        self._gate.state = WORKING
        dispatcher.ready.clear()
        self.in_flight.clear()
        self._abandoned = False
        calm = not self._needs_reset and not (self._may_warn and dispatcher.waiting_share)
        self._gate.state = CALM if calm and dispatcher.death is None else OPEN
        return dispatcher.order & SLOT_MASK

    def _ended_in_lane(self, events: Events | None) -> bool:
        """Return whether these replies finish the step. If not, it is in flight like any other."""
        if self._dispatcher.absorb_whole_step(events):
            self._gate.state = CALM
            return True
        self._adopt(events)
        return False

    def _prepare_step_all(self) -> None:
        self.require_all_idle()
        if self._abandoned or self._backend.busy:
            self.discard()
            self._require_reset(self._needs_reset)


def _finish_express(reference: Any, order: int, events: Events) -> Any:
    pool: LockStepPool = reference()
    pool._dispatcher.order = order
    if pool._ended_in_lane(events):
        return pool._reader.read_step(order & SLOT_MASK)
    return pool._finish_step()
