"""threaded=True. `Threads` is the part that Ray runs too."""

import asyncio
import contextvars
import sqlite3
import threading
import time

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import TimeLimit

import shmvec
from tests.envs import GATE, HANG, RAISE, Counter, Faulty, Gate, counters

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
    [(Awaits, True), (lambda: Bridge(Pauses()), True), (lambda: Bridge(Pauses()), False)],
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
