"""Threaded envs that share an asyncio object. `Sharing` is the part that uvloop runs too."""

import asyncio
import socket
import threading
from functools import partial

import numpy as np
import pytest

import shmvec
from shmvec._engine.worker import loop_sharing
from tests.support.envs import Counter

SIZE = 3


class Shared:
    """Each method is a step that works where all envs are on one loop."""

    def __init__(self):
        self.locks = {"lock": asyncio.Lock(), "semaphore": asyncio.Semaphore(1)}
        self.all_here, self.changed = asyncio.Event(), asyncio.Condition()
        self.items, self.arrivals, self.servers = asyncio.Queue(), [], []

    async def lock(self, kind="lock"):
        asyncio.get_running_loop().call_soon(self.arrivals.append, None)  # once it has tried
        async with self.locks[kind]:
            while len(self.arrivals) < SIZE:
                await asyncio.sleep(0.001)

    async def semaphore(self):
        await self.lock("semaphore")

    async def event(self):
        """The first env waits for the others, which look at the event before they set it."""
        self.arrivals.append(me := object())
        waiting = asyncio.ensure_future(self.all_here.wait())
        if self.arrivals[0] is not me:
            await asyncio.wait([waiting], timeout=0.01)
            if not waiting.done():
                self.all_here.set()
        await waiting

    async def condition(self):
        """Each waits once, as at a barrier that the last one opens."""
        async with self.changed:
            self.arrivals.append(None)
            if len(self.arrivals) == SIZE:
                self.servers.append(asyncio.create_task(self.open()))
            await self.changed.wait()

    async def open(self):
        async with self.changed:
            self.changed.notify_all()

    async def queue(self):
        """The first env starts a task that answers all."""
        if not self.servers:
            self.servers.append(asyncio.create_task(self.serve()))
        self.items.put_nowait(answer := asyncio.get_running_loop().create_future())
        await answer

    async def serve(self):
        while True:
            (await self.items.get()).set_result(None)

    async def stream(self):
        if not self.servers:
            near, far = socket.socketpair()
            self.servers.append((far, *await asyncio.open_connection(sock=near)))
        far, reader, _ = self.servers[0]
        asyncio.get_running_loop().call_later(0.01, far.send, b"x")
        await reader.readexactly(1)


SHARED = []


class Sharer(Counter):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    async def step(self, action):
        await getattr(SHARED[0], self.kind)()
        return super().step(action)


class Apart(Counter):
    """It shares nothing, but threads wake its loop, and it outlasts the guard's patience."""

    async def step(self, action):
        loop, event = asyncio.get_running_loop(), asyncio.Event()
        threading.Timer(0.15, loop.call_soon_threadsafe, [event.set]).start()
        await asyncio.gather(event.wait(), asyncio.to_thread(int))
        return super().step(action)


class Sharing:
    @pytest.fixture(autouse=True)
    def anew(self, monkeypatch):
        monkeypatch.setattr(loop_sharing, "_PATIENCE_SECONDS", 0.05)
        yield
        SHARED.clear()

    def pool(self, factory, threaded=True, num_workers=1):
        SHARED[:] = [Shared()]
        return shmvec.AsyncVectorEnv(
            [factory] * SIZE,
            threaded=threaded,
            num_workers=num_workers,
            step_timeout=20 if num_workers else None,
        )

    @pytest.mark.parametrize("kind", ["lock", "semaphore", "event", "condition"])
    def test_envs_that_wait_for_each_other_are_told_the_cure(self, kind):
        with self.pool(partial(Sharer, kind)) as envs:
            envs.reset()
            with pytest.raises(shmvec.ShmvecError, match='Pass threaded="loop"'):
                envs.step(np.ones(SIZE, int))
        with self.pool(partial(Sharer, kind), "loop") as envs:
            envs.reset()
            assert envs.step(np.ones(SIZE, int))[1].tolist() == [1] * SIZE

    @pytest.mark.parametrize("kind", ["queue", "stream"])
    def test_so_is_one_that_waits_for_the_idle_loop_of_another(self, kind):
        with self.pool(partial(Sharer, kind)) as envs:
            envs.reset()
            envs.send([1], [0])
            envs.recv()
            envs.send([1], [1])
            with pytest.raises(shmvec.ShmvecError, match='Pass threaded="loop"'):
                envs.recv()

    def test_slow_envs_that_share_nothing_are_left_alone_after_others_did(self):
        with self.pool(partial(Sharer, "lock"), num_workers=0) as envs:
            envs.reset()
            with pytest.raises(shmvec.ShmvecError, match='Pass threaded="loop"'):
                envs.step(np.ones(SIZE, int))
        with self.pool(Apart, num_workers=0) as envs:
            envs.reset()
            assert envs.step(np.ones(SIZE, int))[1].tolist() == [1] * SIZE

    def test_a_slow_close_is_not_cancelled(self, tmp_path):
        class Closes(Sharer):
            async def close(self):
                await asyncio.sleep(0.15)
                (tmp_path / f"closed-{id(self)}").touch()

        with self.pool(partial(Closes, "stream")) as envs, pytest.raises(shmvec.ShmvecError):
            envs.reset()
            for env_id in (0, 1):
                envs.send([1], [env_id])
                envs.recv()
        assert len(list(tmp_path.glob("closed-*"))) == SIZE


class TestSharing(Sharing):
    pass
