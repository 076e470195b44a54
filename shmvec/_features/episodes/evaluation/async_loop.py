"""Drive an evaluation from an event loop, where each env's calls of the policy go on alone."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
from collections import deque
from time import monotonic

import numpy as np

from shmvec._base.batch import Batch
from shmvec._features.episodes.evaluation.plain_loop import act, is_async
from shmvec._features.episodes.evaluation.run import Run

_CANCEL_SECONDS = 5.0  # for the policy's calls to end


class AsyncLoop:
    """The policy's tasks only answer. This alone sends and receives, so a cancel tears nothing."""

    def __init__(self, run: Run) -> None:
        self._run, self._is_async = run, is_async(run.policy)
        self._thinking: dict[asyncio.Task[object], int] = {}  # with the env's id
        self._answered: deque[asyncio.Task[object]] = deque()

    async def from_the_start(self) -> None:
        run = self._run
        while len(run.finite.env.in_flight):  # such as after a cancel
            await run.finite.env.ready(1)
            run.finite._discard_ready()
        run.begin()
        await self.to_the_end(None)

    async def to_the_end(self, unanswered: Batch | None) -> None:
        run, envs = self._run, self._run.envs
        try:
            if unanswered is not None:
                self._is_async = True
                self._ask(unanswered)
            while self._thinking or len(envs.in_flight) or run.book.to_await:
                self._send_answers()
                batch, over = run.take(envs.recv(None, 0.0))
                if len(over):
                    envs.send_reset(over)
                if len(batch.env_ids):
                    self._ask(batch)
                while run.book.to_await:
                    await run.book.to_await.popleft()
                is_idle = not (len(over) or len(batch.env_ids) or self._answered)
                await (run.pool.news() if is_idle else asyncio.sleep(0))
        except asyncio.CancelledError:
            with contextlib.suppress(Exception):  # for the episodes that have just finished
                run.take(envs.recv(None, 0.0))
            while run.book.to_await:
                await run.book.to_await.popleft()
            raise
        finally:
            for task in self._thinking:
                task.cancel()
            if self._thinking:
                await asyncio.wait(self._thinking, timeout=_CANCEL_SECONDS)

    def _ask(self, batch: Batch) -> None:
        if not self._is_async:
            self._is_async = act(self._run, batch) is None
        if self._is_async:
            for row, env_id in enumerate(batch.env_ids.tolist()):
                task = asyncio.create_task(self._answer(self._run.rows_of(batch, np.array([row]))))
                task.add_done_callback(self._on_answer)
                self._thinking[task] = env_id

    async def _answer(self, row: Batch) -> object:
        run, began = self._run, monotonic()
        actions = run.policy(run.for_policy(row))
        actions = await actions if inspect.isawaitable(actions) else actions
        run.pool.note_policy_time((monotonic() - began) / run.envs.num_envs)
        run.check_actions(actions, 1)
        return actions

    def _on_answer(self, task: asyncio.Task[object]) -> None:
        if not task.cancelled():
            task.exception()  # or asyncio would log those that an earlier error leaves unread
        self._answered.append(task)
        self._run.pool.sleepers.rouse()

    def _send_answers(self) -> None:
        while self._answered:
            task = self._answered.popleft()
            env_id = self._thinking.pop(task)
            error = (
                RuntimeError("the policy was cancelled") if task.cancelled() else task.exception()
            )
            if error is None:
                self._run.envs.send(task.result(), np.array([env_id]))
            elif self._run.records and isinstance(error, Exception):
                self._run.finite._fail_episode(env_id, error)
            else:
                raise error
