"""threaded=True. `Threads` is the part that Ray runs too."""

import asyncio
import contextvars
import os
import socket
import sqlite3
import threading
import time

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import TimeLimit

import shmvec
from tests.support.envs import GATE, HANG, RAISE, Counter, Faulty, Gate, counters

A_LOCK = threading.Lock()
EVERYONE = threading.Barrier(8, timeout=30)


def after_all_have_begun():
    EVERYONE.wait()
    return Counter()


class Bound(Counter):
    """SQLite refuses any thread but the one that connected."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.database = sqlite3.connect(":memory:")

    def observe(self, action):
        self.database.execute("select 1")
        return super().observe(action)

    def close(self):
        self.database.close()
        super().close()


SESSION = contextvars.ContextVar("session")


class Awaits(Counter):
    async def reset(self, **kwargs):
        self.loop, self.task = asyncio.get_running_loop(), asyncio.current_task()
        self.token = SESSION.set(self)
        return super().reset(**kwargs)

    async def step(self, action):
        await asyncio.sleep(0)
        assert asyncio.get_running_loop() is self.loop and SESSION.get() is self
        return super().step(action)

    async def close(self):
        assert asyncio.current_task() is self.task
        SESSION.reset(self.token)
        super().close()


class Threads:
    @pytest.mark.parametrize("cls", [Bound, Awaits])
    def test_an_env_keeps_its_thread_and_its_loop(self, options, cls, tmp_path):
        factories = counters(3, cls, length=2, closed_folder=tmp_path)
        with shmvec.AsyncVectorEnv(factories, autoreset_mode="SameStep", **options) as envs:
            envs.reset()
            assert [envs.step(np.arange(3))[0][0, 2] for _ in range(3)] == [1, 0, 1]
            assert (
                len(set(envs.call("run", lambda env: (env.observe(0), threading.get_ident())[1])))
                == 3
            )
        assert len(list(tmp_path.glob("closed-*"))) == 3

    def test_a_slow_env_holds_up_no_neighbour(self, options, tmp_path):
        gate = Gate(tmp_path)
        with shmvec.AsyncVectorEnv(counters(3, Faulty, gate=gate.path), **options) as envs:
            envs.reset()
            envs.send(np.array([GATE, 1, 1]))
            for _ in range(3):
                ids = envs.recv(2).env_ids
                assert sorted(ids) == [1, 2]
                assert envs.get_attr("name", [2]) == (2,)
                envs.send(np.ones(2, int), ids)
            gate.open()
            assert len(envs.recv().env_ids) == 3


class TestLocally(Threads):
    @pytest.fixture(params=[0, 1])
    def options(self, request):
        return {"num_workers": request.param, "threaded": True}

    def test_builds_overlap(self, options):
        with shmvec.AsyncVectorEnv([after_all_have_begun] * 8, **options) as envs:
            assert envs.num_envs == 8

    def test_close_is_bounded_and_names_the_stuck_env(self, options, tmp_path):
        gate = Gate(tmp_path)
        factories = counters(3, Faulty, gate=gate.path, closed_folder=tmp_path)
        envs = shmvec.AsyncVectorEnv(factories, **options)
        envs.send([1, GATE, 1])
        with gate.hold(), pytest.warns(RuntimeWarning, match="env 1 did not finish"):
            envs.close(timeout=0.2)
            assert {path.name for path in tmp_path.glob("closed-*")} == {"closed-0", "closed-2"}
        for thread in set(threading.enumerate()) - {threading.current_thread()}:
            thread.join()


@pytest.mark.parametrize(("workers", "limit"), [(0, 2), (2, 3), (3, 2)])
def test_max_concurrency(workers, limit):
    class Timed(Counter):
        def step(self, action):
            start = time.monotonic()
            time.sleep(0.01)
            return *super().step(action)[:4], {"start": start, "stop": time.monotonic()}

    options = {"num_workers": workers, "max_concurrency": limit, "threaded": True}
    with shmvec.AsyncVectorEnv(counters(9, Timed), **options) as envs:
        infos = envs.step(np.zeros(9, int))[4]
    start, stop = infos["start"][:, None], infos["stop"]
    assert 1 < ((start >= start.T) & (start < stop)).sum(1).max() <= limit


def test_threads_that_hang_together_are_all_named():
    with shmvec.AsyncVectorEnv(
        counters(3, Faulty), num_workers=1, threaded=True, step_timeout=0.3
    ) as envs:
        envs.reset()
        with pytest.raises(shmvec.StepTimeoutError) as caught:
            envs.step(np.array([HANG, 1, HANG]))
        assert caught.value.env_ids == (0, 2)


class Bridge(gymnasium.Wrapper):
    def step(self, action):
        return asyncio.run(self.env.step(action))


class Pauses(Counter):
    async def step(self, action):
        if action == RAISE:
            asyncio.current_task().cancel()
            await asyncio.sleep(0)
        return super().step(action)


def test_an_async_env_without_threads_names_the_argument():
    with pytest.raises(TypeError, match=r"Pauses.step .* threaded=True"):
        shmvec.AsyncVectorEnv([lambda: TimeLimit(Pauses(), 2)], num_workers=0)


@pytest.mark.parametrize(
    ("inner", "threaded"),
    [
        (Awaits, True),
        (Awaits, "loop"),
        (lambda: Bridge(Pauses()), True),
        (lambda: Bridge(Pauses()), False),
    ],
)
def test_an_async_env_works_beneath_plain_wrappers(inner, threaded):
    with shmvec.AsyncVectorEnv([lambda: TimeLimit(inner(), 2)], threaded=threaded) as envs:
        envs.reset()
        assert [envs.step([1])[3].item() for _ in range(3)] == [False, True, False]


def test_a_cancelled_coroutine_is_its_envs_error():
    with shmvec.AsyncVectorEnv([Pauses] * 2, threaded=True, num_workers=1) as envs:
        envs.reset()
        with pytest.raises(RuntimeError, match="cancelled") as caught:
            envs.step([0, RAISE])
        assert caught.value.env_ids == (1,) and len(envs.reset()[0]) == 2
        assert envs.step([0, 0])[0][:, 2].tolist() == [1, 1]


LIMIT = asyncio.Semaphore(2)
CONNECTIONS = []


class Limited(Bound):
    """Its plain methods and its coroutine share a thread, and all envs share a limit."""

    async def step(self, action):
        async with LIMIT:
            await asyncio.sleep(1000 if action == HANG else 0.002)
        if action == GATE:
            time.sleep(1000)
        return super().step(action)


class Connected(Counter):
    """All envs share one connection, whose far end answers a little later."""

    async def step(self, action):
        if not CONNECTIONS:
            near, far = socket.socketpair()
            CONNECTIONS.append((far, *await asyncio.open_connection(sock=near)))
        far, reader, _ = CONNECTIONS[0]
        threading.Timer(0.01, far.send, [b"x"]).start()
        await reader.readexactly(1)
        return super().step(action)


def test_envs_on_one_loop_share_a_limit_and_a_connection():
    factories = [lambda: TimeLimit(Limited(), 2)] * 8
    with shmvec.AsyncVectorEnv(factories, threaded="loop", num_workers=1) as envs:
        envs.reset()
        assert [envs.step(np.ones(8, int))[3].sum() for _ in range(3)] == [0, 8, 0]
        loops = envs.call("run", lambda _: id(asyncio.get_running_loop()))
        assert len(set(loops)) == 1
    with shmvec.AsyncVectorEnv([Connected] * 2, threaded="loop", num_workers=1) as envs:
        for env_id in (0, 1):
            envs.send([1], [env_id])
            assert envs.recv().rewards == 1


def test_such_sharing_between_loops_is_an_error_that_names_the_cure():
    options = {"threaded": True, "num_workers": 1, "on_error": "restart"}
    with shmvec.AsyncVectorEnv([Limited] * 8, **options) as envs:
        envs.reset()
        with pytest.raises(RuntimeError, match=r'Semaphore.*threaded="loop"'):
            while True:
                envs.step(np.ones(8, int))
    with shmvec.AsyncVectorEnv([Connected] * 2, **options) as envs:
        envs.send([1], [0])
        envs.recv()
        envs.send([1], [1])
        with pytest.raises(RuntimeError, match='threaded="loop"'):
            envs.recv()


class HungThreads:
    @pytest.mark.parametrize("on_error", ["raise", "restart"])
    def test_a_hung_thread_costs_only_its_own_episode(self, options, on_error, tmp_path):
        gate = Gate(tmp_path)
        factories = counters(3, Faulty, gate=gate.path, length=99, closed_folder=tmp_path)
        options |= {"num_workers": 1, "step_timeout": 0.5, "on_error": on_error}
        with shmvec.AsyncVectorEnv(factories, **options) as envs:
            pids = envs.call("pid")
            envs.reset()
            if on_error == "restart":
                assert envs.step([1, GATE, 1])[3].tolist() == [False, True, False]
            else:
                with pytest.raises(shmvec.StepTimeoutError, match="step of env 1") as caught:
                    envs.step([1, GATE, 1])
                assert caught.value.env_ids == (1,)
            envs.reset(options={"reset_mask": np.array([False, True, False])})
            os.mkfifo(closed := tmp_path / "closed-1")
            envs.send([2], [1])
            gate.open()
            assert closed.read_text() == "x"  # so the old env has come back, and been closed
            closed.unlink()
            assert envs.recv().obs.tolist() == [[1, 1, 1, 2]]
            assert envs.get_attr("steps") == (1, 1, 1) and envs.call("pid") == pids


class TestHungThreads(HungThreads):
    @pytest.fixture
    def options(self):
        return {"threaded": True}

    @pytest.mark.slow
    def test_when_too_many_pile_up_the_worker_is_replaced(self, options):
        options |= {"num_workers": 1, "step_timeout": 0.2, "on_error": "restart"}
        with shmvec.AsyncVectorEnv(counters(5, Faulty, length=99), **options) as envs:
            envs.reset()
            lost = []
            for _ in range(3):
                lost.append(envs.step([1, *[HANG] * 4])[3].sum())
                envs.step([1] * 5), envs.step([1] * 5)
        assert lost == [4, 4, 5]

    @pytest.mark.slow
    def test_a_hung_task_is_cancelled_but_one_that_blocks_the_loop_costs_the_worker(self):
        options = {"threaded": "loop", "num_workers": 1, "step_timeout": 0.3}
        with shmvec.AsyncVectorEnv([Limited] * 2, on_error="restart", **options) as envs:
            envs.reset()
            for action, lost in [(HANG, False), (HANG, False), (GATE, True)]:
                pids = envs.call("pid")
                envs.send([action], [0])
                assert envs.recv().truncated and (envs.call("pid") != pids) == lost
                envs.reset()

    def test_a_thread_that_hangs_with_a_lock_fails_no_other_sample(self, options):
        class Locks(Counter):
            def reset(self, *, seed=None, options=None):
                self.name = options["sample"]
                return super().reset()

            def step(self, action):
                with A_LOCK:
                    time.sleep(1000 if self.name == 0 else 0.01)
                return super().step(action)

        with shmvec.AsyncVectorEnv([Locks] * 4, num_workers=1, step_timeout=0.4, **options) as envs:
            results = shmvec.evaluate(
                envs, lambda obs: np.ones(len(obs), int), range(4), on_failure="record"
            )
        assert [each.error is None for each in results] == [False, True, True, True]

    @pytest.mark.slow
    def test_a_task_that_blocks_the_loop_fails_no_other_sample(self):
        class Blocks(Counter):
            def reset(self, *, seed=None, options=None):
                self.name = options["sample"]
                return super().reset()

            async def step(self, action):
                await asyncio.sleep(0.25 if self.name == 0 else 0.07)
                time.sleep(1000 * (self.name == 1 and self.steps == 2))
                return super().step(action)

        options = {"threaded": "loop", "num_workers": 1, "step_timeout": 0.5}
        with shmvec.AsyncVectorEnv([Blocks] * 2, **options) as envs:
            results = shmvec.evaluate(
                envs, lambda obs: np.ones(len(obs), int), range(2), on_failure="record"
            )
        assert [each.error is None for each in results] == [True, False]
