"""Time and memory grow no faster than the job needs."""

import itertools
import os
import secrets
import tracemalloc

import numpy as np
import psutil
import pytest

import shmvec
from tests.support.envs import KILL, Counter, Faulty, counters


def test_building_a_group_looks_at_each_env_a_few_times():
    looks = itertools.count()

    class Watched(Counter):
        @property
        def unwrapped(self):
            next(looks)
            return self

    with shmvec.AsyncVectorEnv([Watched] * 300, num_workers=0):
        assert next(looks) < 10 * 300


def test_too_many_envs_are_refused_at_once():
    with pytest.raises(ValueError, match="1,000,000 envs"):
        shmvec.make_vec("CartPole-v1", 10**9)
    with pytest.raises(ValueError, match="1,000,000 envs"):
        shmvec.AsyncVectorEnv(itertools.repeat(Counter))
    with pytest.raises(ValueError, match="num_envs"):
        shmvec.make_vec("CartPole-v1", None)


def test_optional_info_keys_cost_little():
    class Events(Counter):
        def step(self, action):
            info = {f"event{bit}": 1 for bit in range(8) if self.steps >> bit & 1}
            return *super().step(action)[:4], dict.fromkeys("abcdefghijklmnopqrst", 1.0) | info

    with shmvec.AsyncVectorEnv(counters(32, Events, length=999), num_workers=1) as envs:
        envs.reset()
        worker = psutil.Process(envs.call("pid")[0])
        before = worker.memory_info().rss
        for _ in range(256):
            envs.step(np.zeros(32, int))
        assert worker.memory_info().rss - before < 10e6


@pytest.mark.slow
def test_info_layouts_do_not_pile_up_across_restarts():
    class Inventive(Faulty):
        def step(self, action):
            return *super().step(action)[:4], {secrets.token_hex(4): action}

    def live(generations):
        for _ in range(generations):
            for step in range(260):
                infos = envs.step(np.array([step]))[4]
                assert step == 0 or next(iter(infos.values()))[0] == step
            envs.step(np.array([KILL]))
        return tracemalloc.get_traced_memory()[0]

    with shmvec.AsyncVectorEnv(counters(1, Inventive, length=999), on_error="restart") as envs:
        envs.reset()
        tracemalloc.start()
        early, late = live(3), live(12)
        tracemalloc.stop()
    assert late < 2 * early


@pytest.mark.parametrize("direction", ["to the worker", "from it"])
def test_a_large_message_gives_its_memory_back(direction):
    def held():
        paths = [f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd")]
        ours = [path for path in paths if "memfd:shmvec" in os.path.realpath(path)]
        return sum(os.stat(path).st_blocks * 512 for path in ours)

    with shmvec.AsyncVectorEnv([Counter]) as envs:
        envs.reset()
        before = held()
        if direction == "from it":
            envs.call("run", lambda _: bytes(20_000_000))
        else:
            envs.reset(options={"map": bytes(20_000_000)})
        for _ in range(3):
            envs.step(np.zeros(1, int))
        assert held() - before < 2e6
