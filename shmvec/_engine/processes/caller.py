"""The caller's end of the shared-memory transport."""

from __future__ import annotations

import dataclasses
import functools
import mmap
import os
import selectors
import signal
from collections.abc import Collection, Sequence
from time import monotonic

import numpy as np

from shmvec._base import machine
from shmvec._base.trees import Ids
from shmvec._engine.core import Core
from shmvec._engine.core.handover import Hub
from shmvec._engine.core.table import Table
from shmvec._engine.core.words import CANCELLED, FINISHED, MESSAGE, SENT, WHOLE_GROUP
from shmvec._engine.inherit.inheritance import Inheritance, Start
from shmvec._engine.processes import signals
from shmvec._engine.processes.launcher import TemplateProcess
from shmvec._engine.processes.relay import Relay, Routes
from shmvec._engine.processes.template import Setup
from shmvec._engine.transport.base import CutOff, Events, Transport
from shmvec._engine.transport.shm import system
from shmvec._engine.transport.shm.cores import Cores
from shmvec._engine.transport.shm.wiring import PID, STARTED, WANTED, Block, Exit, Tally, Wiring
from shmvec._engine.wire import messages
from shmvec._engine.wire.messages import Exited, Grace, Regroup, Request, Step
from shmvec._engine.wire.ring import Buffer
from shmvec._engine.worker import activity
from shmvec._engine.worker.building import Factory
from shmvec._engine.worker.host import Threads

_EXIT_CHECK_SECONDS = 0.05  # only the selector shows an exit, so look at it this often anyway
_NAP_MILLISECONDS = 4  # the core's own sleep, which is cheaper than the selector's


@dataclasses.dataclass
class _Link:
    """One generation of one worker. Requests wait in `backlog` until it is connected."""

    generation: int
    backlog: list[Request] | None = dataclasses.field(default_factory=list)
    connected: bool = False
    gone: bool = False


class ShmTransport(Transport):
    """Worker processes forked from a template."""

    shares_memory = True
    inherits_factories = True

    def __init__(
        self,
        core: Core,
        groups: list[range],
        factories: Sequence[Factory],
        way: Start,
        threads: Threads | None,
    ) -> None:
        super().__init__(core, groups)
        self._factories, self._way, self._threads = factories, way, threads
        self._wiring = Wiring(system.Features.detect(), core)
        self._links: list[_Link] = []
        self._blocks: list[Block] = []
        self._tally: Tally
        self._hub: Hub
        self._setup: Setup | None = None  # of the first template, and of another if that is lost
        self._template: TemplateProcess | None = None
        self._relay: Relay | None = None
        self._selector: selectors.DefaultSelector
        self._select_due = 0.0
        self._asks_all = False  # the latest request is a lock-step, so an exit shows as silence
        self._untrimmed: set[int] = set()  # workers whose spill files of requests hold memory
        self._status_changed = False
        self._forking = False

    def start(self) -> None:
        self._start(first_only=False)

    def start_first(self) -> None:
        self._start(first_only=True)

    def regroup(self, groups: list[range]) -> None:
        wiring, first = self._wiring, self._blocks[0]
        each = machine.private_bytes(first.status[PID]) if len(groups[0]) == 1 else 0
        wiring.make_room(len(groups) - 1, each)
        with system.standard_streams_taken():
            wiring.regroup(len(groups))
            wiring.open_spills()
            control = system.reserve(wiring.control, wiring.control_bytes, wiring.features)
        first.status[STARTED] = 0  # it says so again once it knows the others
        self._post(0, Regroup(len(groups)))
        self._hub.connect(0, None)
        self._wire_up(control)
        if self._way.context == "fork" and len(groups) == wiring.num_envs:
            os.ftruncate(wiring.arrays, 0)  # no env will get a copy of what its factory captures
        if self._template is not None:  # or else the exits say that it was lost
            self._template.regroup(wiring)

    def create_ring(self, size: int) -> Buffer:
        with system.standard_streams_taken():
            return system.reserve(self._wiring.ring, size, self._wiring.features)

    def send(self, worker: int, request: Request) -> None:
        link, self._asks_all = self._links[worker], False
        if link.backlog is not None:
            link.backlog.append(request)
        elif not link.gone:
            self._post(worker, request)

    def send_steps(self, command: int, env_ids: Ids) -> None:
        if self.is_whole:
            self._asks_all = env_ids is None
            self._hub.post_steps(command, env_ids)
        else:
            super().send_steps(command, env_ids)

    def poll(self, table: Table, timeout: float | None, wanted: int, eager: bool) -> Events:
        hub, nap = self._hub, _NAP_MILLISECONDS
        if timeout is not None and timeout < nap / 1000:
            nap, eager = int(timeout * 1000), eager and timeout > 0.001
        if not (self.is_whole and hub.wait(wanted, eager, nap)):
            if hub.arm(wanted) and not self._status_changed:
                self._select(timeout and timeout - nap / 1000 * self.is_whole)
            hub.arm(0)
        if (self._untrimmed or not self._asks_all) and monotonic() > self._select_due:
            self._select(0)
        # Read the exits first: then every reply that was sent before one is taken with it.
        exits = self._look_at_status() if self._status_changed else []
        if not (replies := hub.take(table)):
            return exits
        return [
            (worker, word or messages.loads(self._blocks[worker].replies.read_body(number)))
            for worker, number, word in replies
        ] + exits

    def busy(self, worker: int) -> bool:
        link, line = self._links[worker], self._blocks[worker].line
        if link.backlog is not None or link.gone:
            return not link.gone
        return bool(line[FINISHED] != line[SENT])

    def activity(self, worker: int) -> list[int] | None:
        if not self._links[worker].connected:
            return None  # it is still starting, and the marks are its predecessor's
        return list(filter(None, self._blocks[worker].marks.tolist()))

    def progress(self, worker: int) -> int:
        return int(self._blocks[worker].line[FINISHED])

    def paces(self, workers: Collection[int]) -> dict[int, float]:
        running = [x for x in workers if machine.is_running(self._blocks[x].status[PID])]
        pace = machine.usable_cores() / len(running) if len(running) > 1 else 1.0
        return dict.fromkeys(running, pace) if pace < 1 else {}

    def replace(self, worker: int) -> None:
        self.is_whole = False
        block, old = self._blocks[worker], self._links[worker]
        old.gone, old.connected = True, False
        self._hub.connect(worker, None)
        self._links[worker] = _Link(block.status[WANTED] + 1)
        block.status[WANTED] += 1
        if self._template is None:
            self._start_template()
        else:
            self._template.look()

    def recover(self) -> list[int]:
        self._status_changed = True  # its doorbell may have been silenced and not acted on
        self._hub.arm(0)
        self._hub.nudge()  # a request may have been counted and not posted
        links = enumerate(self._links)
        return [worker for worker, link in links if link.gone or link.backlog is not None]

    def doorbell(self) -> int | None:
        if not self._hub.arm(1) or self._status_changed:
            self._wiring.reply_bell.ring()
        return self._selector.fileno()

    def cancel(self, request_id: int) -> None:
        self._tally.words[CANCELLED] = request_id

    def wake(self) -> None:
        self._wiring.status_bell.ring()

    def stop(self, grace: Grace) -> None:
        template, blocks = self._template, self._blocks
        if template is not None:
            self._tally.closing[0] = 1
            self._hub.nudge()
            for block, link in zip(blocks, self._links, strict=True):
                if not link.connected:  # it has no envs yet, so it needs no grace
                    block.status[WANTED] = 0
            template.end(grace, functools.partial(self._tally.pulse.__getitem__, 0))

    def close(self, grace: Grace) -> CutOff:
        cut_off = CutOff()
        if self._template is not None:
            alive = [
                (env_ids, block)
                for env_ids, block, link in zip(
                    self.groups, self._blocks, self._links, strict=False
                )
                if link.connected and not block.has_ended(link.generation)
            ]
            self.stop(grace)
            self._template.close()
            self._template = None
            for worker, link in enumerate(self._links):
                self._wiring.unlink_semaphore(worker, link.generation)
            states = [pair for ids, block in alive for pair in zip(ids, block.states, strict=False)]
            cut_off = CutOff(
                [env_id for env_id, state in states if state & activity.CUT_SHORT],
                [env_id for env_id, state in states if state & activity.OPEN],
            )
        self._release(in_fork=False)
        return cut_off

    def disown(self) -> None:
        if self._forking:  # this child is our own template, which needs the wiring
            self._forking = False
            self._wiring = Wiring(self._wiring.features, self.core)
        elif self._template is not None:
            self._template.disown()
        self._template = None
        self._release(in_fork=True)

    def _start(self, first_only: bool) -> None:
        wiring, groups = self._wiring, self.groups
        with system.standard_streams_taken():
            wiring.open(groups, self._threads is not None, first_only)
            self._selector = selectors.DefaultSelector()
            control = system.reserve(wiring.control, wiring.control_bytes, wiring.features)
        self._wire_up(control)
        self.free_rows = wiring.free_rows
        for doorbell in (wiring.reply_bell, wiring.status_bell):
            self._selector.register(doorbell.reader, selectors.EVENT_READ, doorbell)
        inheritance = Inheritance(self._factories, groups, self._way, wiring.arrays)
        self.known, context = inheritance.known, self._way.context
        routes = None if context == "fork" else Routes.of_caller()
        if routes is not None and routes.need_a_relay:
            with system.standard_streams_taken():
                self._relay = Relay()
            wiring.relay = self._relay.far_end.fileno()
        handled = signals.with_handlers()
        self._setup = Setup(wiring, inheritance, self._threads, context == "spawn", handled, routes)
        self._start_template()

    def _wire_up(self, control: mmap.mmap) -> None:
        wiring = self._wiring
        self._set_groups([wire.env_ids for wire in wiring.wires])
        tally, blocks = Tally(control), [Block(control, wiring, x) for x in range(len(self.groups))]
        lines, worker_of = tuple(x.line for x in blocks), np.array(self.worker_of, np.int64)
        on_idle = Cores(wiring.cores_in(control)).offer_own
        hub = self.core.Hub(tally.words, lines, worker_of, wiring.reply_bell.reader, on_idle)
        links = [_Link(1) for _ in blocks]
        for block in blocks:
            block.status[WANTED] = 1
        # No call from here on, so that an interrupt finds the parts fit for `close`.
        self._tally, self._blocks, self._hub = tally, blocks, hub
        self._links, self.is_whole, self._status_changed = links, False, True

    def _release(self, in_fork: bool) -> None:
        if self._relay is not None:
            self._relay.close(in_fork)
        self._factories, self._setup, self._relay = (), None, None
        for worker in range(len(self._links)):  # now, as a traceback may keep the hub alive
            self._hub.connect(worker, None)
        if hasattr(self, "_selector"):
            self._selector.close()
        # Mappings go when their last view does, so a batch that the caller keeps stays readable.
        self._links, self._blocks, self.known = [], [], None
        for name in ("_hub", "_selector", "_tally"):
            vars(self).pop(name, None)
        self._wiring.close()

    def _start_template(self) -> None:
        assert self._setup is not None
        with system.standard_streams_taken():
            self._template = template = TemplateProcess(self._setup)
            self._forking = template.forks
            try:
                template.start()
            finally:
                self._forking = False
        self._selector.register(template.socket, selectors.EVENT_READ)

    def _select(self, timeout: float | None) -> None:
        """Sleep until a doorbell rings or the template ends."""
        for key, _ in self._selector.select(timeout):
            if key.data is None:
                self._on_template_exit()
                continue
            self._status_changed |= key.data is self._wiring.status_bell
            key.data.silence()
        if monotonic() > self._select_due:
            for worker in self._untrimmed:
                self._blocks[worker].requests.trim()
            self._untrimmed = {x for x in self._untrimmed if self._blocks[x].requests.holds_memory}
            self._select_due = monotonic() + _EXIT_CHECK_SECONDS

    def _look_at_status(self) -> Events:
        exits: Events = []
        for worker, (block, link) in enumerate(zip(self._blocks, self._links, strict=True)):
            ended, exit_code = block.last_exit()
            if ended == link.generation and not link.gone:
                self.is_whole, link.gone = False, True
                exits.append((worker, Exited(_describe_exit(exit_code))))
            elif not (link.connected or link.gone) and block.status[STARTED] == link.generation:
                self._connect(worker, link)
        self.is_whole = all(link.backlog is None and not link.gone for link in self._links)
        self._status_changed = False
        return exits

    def _connect(self, worker: int, link: _Link) -> None:
        try:
            self._hub.connect(worker, self._wiring.semaphore_name(worker, link.generation))
        except FileNotFoundError:
            return  # it has just died, and its exit will ring
        link.connected = True
        for request in link.backlog or ():
            self._post(worker, request)
        link.backlog = None
        self._wiring.unlink_semaphore(worker, link.generation)

    def _post(self, worker: int, request: Request | Regroup) -> None:
        if type(request) is Step and request.actions is None:
            for env_id in request.env_ids or [WHOLE_GROUP]:
                self._hub.post(worker, request.command | env_id)
            return
        block, data = self._blocks[worker], messages.dumps(request)
        block.requests.write_body(block.line.item(SENT), data)
        self._hub.post(worker, MESSAGE)
        if block.requests.holds_memory:
            self._untrimmed.add(worker)
            block.requests.trim(len(data))

    def _on_template_exit(self) -> None:
        """Its workers die with it, so report their exits in its place."""
        assert self._template is not None
        self._status_changed = True
        for worker, (block, link) in enumerate(zip(self._blocks, self._links, strict=True)):
            self._wiring.unlink_semaphore(worker, link.generation)
            if not block.has_ended(link.generation):
                block.note_exit(link.generation, Exit.LOST_WITH_TEMPLATE)
        template, self._template = self._template, None
        self._selector.unregister(template.socket)
        template.end(Grace.of(0.0))
        template.close()


def _describe_exit(exit_code: int) -> str:
    if exit_code == Exit.UNSAFE_TO_FORK:
        return messages.NOT_FORKED
    if exit_code == Exit.NO_ROOM_TO_FORK:
        return "could not be started for lack of room (a smaller num_workers needs less)"
    if exit_code == Exit.LOST_WITH_TEMPLATE:
        return "was lost with the process that starts the workers, which was killed or crashed"
    if exit_code >= 0:
        return f"exited with code {exit_code}"
    names = {each.value: each.name for each in signal.Signals}
    return f"was killed by {names.get(-exit_code, 'an unknown signal')} (signal {-exit_code})"
