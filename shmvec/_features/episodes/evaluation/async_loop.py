"""Drive an evaluation from an event loop, where each env's calls of the policy go on alone."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
from collections import deque
from time import monotonic

import numpy as np

from shmvec._base.leaves import copied
from shmvec._base.rows import Rows
from shmvec._features.episodes.evaluation.plain_loop import act, is_async
from shmvec._features.episodes.evaluation.run import Run
from shmvec._vector.face import until_ready

_CANCEL_SECONDS = 5.0  # for the policy's calls to end


class AsyncLoop:
    """The policy's tasks only answer. This alone sends and receives, so a cancel tears nothing."""

    def __init__(self, run: Run) -> None:
        self._run, self._is_async = run, is_async(run.player.policy)
        self._thinking: dict[asyncio.Task[object], int] = {}  # with the env's id
        self._answered: deque[asyncio.Task[object]] = deque()
        self._woken = asyncio.Event()  # by an answer, or by the source
        self._watch: asyncio.Task[None] | None = None

    async def drain(self) -> None:
        run = self._run
        while len(run.schedule.beneath.in_flight()):  # such as after a cancel
            await until_ready(run.schedule.beneath, 1)
            run.schedule.discard_ready(0.0)

    async def from_the_start(self) -> None:
        await self.drain()
        self._run.begin()
        await self.to_the_end(None)

    async def to_the_end(self, unanswered: Rows | None) -> None:
        run, schedule = self._run, self._run.schedule
        try:
            if unanswered is not None:
                self._is_async = True
                self._ask(unanswered)
            while self._thinking or schedule.count_in_flight() or run.book.to_await:
                self._send_answers()
                rows, over = run.take(schedule.count_in_flight(), 0.0)
                if over:
                    run.start(over)
                has_asked = self._ask(run.follow_chunks(rows))
                while run.book.to_await:
                    await run.book.to_await.popleft()
                is_idle = not (over or len(rows.env_ids) or has_asked or self._answered)
                await (self._news() if is_idle else asyncio.sleep(0))
        except asyncio.CancelledError:
            with contextlib.suppress(Exception):  # for the episodes that have just finished
                run.take(schedule.count_in_flight(), 0.0)
            while run.book.to_await:
                await run.book.to_await.popleft()
            raise
        finally:
            tasks = [*self._thinking, *filter(None, [self._watch])]
            for task in tasks:
                task.cancel()
            if tasks:
                await asyncio.wait(tasks, timeout=_CANCEL_SECONDS)

    async def _news(self) -> None:
        """Wait for an answer or for rows, or raise what has become of the pool."""
        self._woken.clear()
        if self._watch is None or self._watch.done():
            self._watch = asyncio.create_task(self._run.schedule.beneath.changed())
            self._watch.add_done_callback(self._wake)
        await self._woken.wait()
        if self._watch.done():
            self._watch.result()

    def _wake(self, task: asyncio.Task[object]) -> None:
        if not task.cancelled():
            task.exception()  # or asyncio would log those that an earlier error leaves unread
        self._woken.set()

    def _ask(self, rows: Rows) -> bool:
        """Return whether it has asked. A plain policy's rows may wait for a full batch."""
        player = self._run.player
        if not self._is_async:
            if (batch := player.gathered(rows)) is None:
                return False
            if act(self._run, batch) is not None:
                return True
            self._is_async, rows = True, batch
        for row, env_id in enumerate(rows.env_ids.tolist()):
            task = asyncio.create_task(self._answer(player.rows_of(rows, np.array([row]))))
            task.add_done_callback(self._on_answer)
            self._thinking[task] = env_id
        return len(rows.env_ids) > 0

    async def _answer(self, row: Rows) -> object:
        run, began = self._run, monotonic()
        try:
            answer = run.player.ask(row)
            answer = await answer if inspect.isawaitable(answer) else answer
            run.pool.policy_seconds += (monotonic() - began) / run.size
            return copied(run.note_answer(answer, row.env_ids))  # other calls run before the send
        except (KeyboardInterrupt, SystemExit):
            for task in self._thinking:  # these stop the loop, and a second would cut its clean-up
                task.cancel()
            raise

    def _on_answer(self, task: asyncio.Task[object]) -> None:
        self._answered.append(task)
        self._wake(task)

    def _send_answers(self) -> None:
        while self._answered:
            task = self._answered.popleft()
            env_id = self._thinking.pop(task)
            error = (
                RuntimeError("the policy was cancelled") if task.cancelled() else task.exception()
            )
            if error is None:
                self._run.send(task.result(), np.array([env_id]))
            elif self._run.records and isinstance(error, Exception):
                self._run.schedule.fail_episode(env_id, error)
            else:
                raise error
