"""The caller's end of the shared-memory back end."""

from __future__ import annotations

import contextlib
import selectors
import signal
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

import posix_ipc

from shmvec._data import protocol
from shmvec._data.protocol import Message
from shmvec._transport.base import Backend, Events
from shmvec._transport.shm import system
from shmvec._transport.shm.channel import Channel
from shmvec._transport.shm.home_core import Shelter
from shmvec._transport.shm.lane import ShmLane
from shmvec._transport.shm.launcher import TemplateProcess
from shmvec._transport.shm.spinner import Spinner
from shmvec._transport.shm.template import LOOK
from shmvec._transport.shm.wiring import (
    EXIT,
    PID,
    STARTED,
    WANTED,
    Block,
    LaneWords,
    Wiring,
    exit_word,
    read_exit_word,
)

_MAX_SPUN_ON = 8  # with more busy workers than this, only the selector's cost is by what is ready
_EXIT_CHECK_SECONDS = 0.1  # a spin sees no exits, so look at the selector this often anyway
_TEMPLATE = -1
_LOST_WITH_TEMPLATE = 256 + 255  # in place of an exit code, which only the template could learn


class _Link:
    """One generation of one worker."""

    def __init__(self, generation: int) -> None:
        self.generation = generation
        self.channel: Channel | None = None
        self.backlog: list[Message] | None = []  # requests that wait for the worker to start
        self.semaphores: list[Any] = []
        self.gone = False

    def disconnect(self) -> None:
        self.channel = None
        for semaphore in self.semaphores:  # posix_ipc does not unmap one that is collected
            with contextlib.suppress(posix_ipc.ExistentialError):
                semaphore.close()


class ShmBackend(Backend):
    """Worker processes forked from a template."""

    shares_memory = True

    def __init__(
        self, groups: list[range], context: str, factories: Sequence[Callable[[], Any]]
    ) -> None:
        super().__init__(groups)
        self.inherits_factories = context == "fork"
        self._context = context
        self._factories = factories if self.inherits_factories else ()
        self._wiring = Wiring(system.Features.detect())
        self._readable = self._wiring.features.semaphore_value
        self._links = [_Link(1) for _ in groups]
        self._channels: list[Channel] = []  # all of them, while every worker is connected
        self._blocks: list[Block] = []
        self._lane_words: Any = None
        self._template: TemplateProcess | None = None
        self._selector: selectors.BaseSelector | None = None
        self._spinner = Spinner(self._readable)
        self._select_due = 0.0
        self._rescan = False

    def start(self) -> None:
        wiring = self._wiring
        wiring.open(self.groups)
        control = system.reserve(wiring.control, wiring.control_bytes, wiring.features)
        self._blocks = [Block(control, wire) for wire in wiring.wires]
        self._lane_words = LaneWords(control)
        for block in self._blocks:
            block.status[WANTED] = 1
        self._start_template()

    def create_ring(self, size: int) -> Any:
        return system.reserve(self._wiring.ring, size, self._wiring.features)

    def send(self, worker: int, request: Message) -> None:
        link = self._links[worker]
        if link.gone:
            return
        self.busy.add(worker)
        if link.channel is not None:
            link.channel.put(request, link.channel.next_in)
        elif link.backlog is not None:
            link.backlog.append(request)

    def poll(self, timeout: float | None) -> Events:
        events: Events = []
        if self._rescan:
            for worker in range(len(self._links)):
                self._look_at(worker, events)
            self._rescan = False
            return events
        channels = self._channels
        if channels and len(self.busy) <= _MAX_SPUN_ON and monotonic() < self._select_due:
            self._take_posted(events)
            watched = [] if events or timeout == 0 else [channels[w].unread_in for w in self.busy]
            if watched and self._spinner.wait(watched):
                self._take_posted(events)
            if events:
                return events
        assert self._selector is not None
        for key, _ in self._selector.select(timeout):
            if key.data == _TEMPLATE:
                self._on_template_exit()
            else:
                self._wiring.wires[key.data].doorbell.silence()
                self._look_at(key.data, events)
        self._select_due = monotonic() + _EXIT_CHECK_SECONDS
        return events

    def activity(self, worker: int) -> tuple[int, float]:
        if self._links[worker].channel is None:
            return 0, 0.0  # still starting; the words are its predecessor's
        return self._blocks[worker].activity.read()

    def replace(self, worker: int) -> None:
        self._channels, self.lane = [], None
        status = self._blocks[worker].status
        self._links[worker].disconnect()
        self._links[worker] = _Link(status[WANTED] + 1)
        status[WANTED] += 1
        self.busy.discard(worker)
        if self._template is None:
            self._start_template()
        else:
            self._template.order(LOOK)

    def recover(self) -> list[int]:
        self._rescan = True  # a doorbell may have been silenced and not acted on
        self.busy.clear()
        doubtful = []
        for worker, link in enumerate(self._links):
            if link.channel is None or link.backlog is not None or link.gone:
                doubtful.append(worker)
                continue
            link.channel.recover()
            self.busy.add(worker)
            if link.channel.answered():  # but it may have a lane step
                self.send(worker, protocol.PING)
        return doubtful

    def close(self, grace: float) -> None:
        if self._template is not None:
            connected = [link.channel for link in self._links if link.channel is not None]
            for channel in connected:
                channel.recover()
                channel.put((protocol.CLOSE,), channel.next_in)
            for link in self._links:
                link.disconnect()
            self._stop_unconnected()
            self._template.end(grace if connected else 0.0)
            self._template = None
            for worker, link in enumerate(self._links):
                self._wiring.unlink_semaphores(worker, link.generation)
        self._release()

    def disown(self) -> None:
        if self._template is not None:
            self._template.disown()
            self._template = None
        self._release()

    def _release(self) -> None:
        for link in self._links:
            link.disconnect()
        # Mappings go when their last view does, so a batch that the caller keeps stays readable.
        self._links, self._channels, self._blocks, self._factories = [], [], [], ()
        self.lane = self._lane_words = None
        if self._selector is not None:
            self._selector.close()
            self._selector = None
        self._wiring.close()

    def _stop_unconnected(self) -> None:
        """A worker that cannot hear CLOSE has no envs yet, so it needs no grace."""
        for block, link in zip(self._blocks, self._links, strict=True):
            if link.backlog is not None:
                block.status[WANTED] = 0

    def _start_template(self) -> None:
        self._template = TemplateProcess()
        self._template.start(self._wiring, self._context, self._factories)
        if self._selector is None:
            self._selector = selectors.DefaultSelector()
            for worker, wire in enumerate(self._wiring.wires):
                self._selector.register(wire.doorbell.reader, selectors.EVENT_READ, worker)
        self._selector.register(self._template.socket, selectors.EVENT_READ, _TEMPLATE)

    def _on_template_exit(self) -> None:
        """Its workers die with it, so report their exits in its place."""
        assert self._template is not None and self._selector is not None
        for worker, (block, link) in enumerate(zip(self._blocks, self._links, strict=True)):
            self._wiring.unlink_semaphores(worker, link.generation)
            if read_exit_word(block.status[EXIT])[0] != link.generation:
                block.status[EXIT] = exit_word(link.generation, _LOST_WITH_TEMPLATE)
        self._rescan = True
        template, self._template = self._template, None
        self._selector.unregister(template.socket)
        template.end(0.0)

    def _take_posted(self, events: Events) -> None:
        for worker in list(self.busy):
            channel = self._channels[worker]
            if channel.unread_in.value:
                events.append((worker, channel.take_all()))
                if channel.answered():
                    self.busy.discard(worker)

    def _look_at(self, worker: int, events: Events) -> None:
        link, status = self._links[worker], self._blocks[worker].status
        if link.gone:
            return
        # Read the exit first: then every reply sent before it is taken with it.
        ended, exit_code = read_exit_word(status[EXIT])
        if link.channel is None and status[STARTED] == link.generation != ended:
            self._connect(worker, link)
        replies = []
        if link.channel is not None:
            replies = link.channel.take_all()
            if link.channel.answered():
                self.busy.discard(worker)
        if ended == link.generation:
            self._channels, self.lane = [], None
            link.gone = True
            self.busy.discard(worker)
            replies.append((protocol.EXITED, _describe_exit(exit_code), False))
        if replies:
            events.append((worker, replies))

    def _connect(self, worker: int, link: _Link) -> None:
        try:
            names = self._wiring.semaphore_names(worker, link.generation)
            link.semaphores.extend(map(posix_ipc.Semaphore, names))
        except posix_ipc.ExistentialError:
            return  # it has just died, and its exit will ring
        self._wiring.unlink_semaphores(worker, link.generation)
        block, (requests, replies, _) = self._blocks[worker], link.semaphores[-3:]
        link.channel = Channel(
            block.requests, block.replies, requests, replies, readable_value=self._readable
        )
        for request in link.backlog or ():
            link.channel.put(request, 0)
        link.backlog = None
        channels = [each.channel for each in self._links if each.channel and not each.gone]
        if self._readable and len(channels) == len(self._links):
            self._channels = channels
            dones = [each.semaphores[-1] for each in self._links]
            words = self._lane_words
            shelter = Shelter([each.status[PID] for each in self._blocks], words.away_until)
            self.lane = ShmLane(words, channels, dones, self._spinner, shelter, self.send)


def _describe_exit(exit_code: int) -> str:
    if exit_code == _LOST_WITH_TEMPLATE:
        return "was lost with the process that starts the workers, which was killed or crashed"
    if exit_code >= 0:
        return f"exited with code {exit_code}"
    try:
        name = signal.Signals(-exit_code).name
    except ValueError:
        name = "an unknown signal"
    return f"was killed by {name} (signal {-exit_code})"
