"""An async policy that waits on a server, against the same episodes under bare asyncio."""

import asyncio
import random
import statistics
import time

import shmvec
from benchmarks.envs import cartpole

ENVS, EPISODES, STEPS = 64, 256, 8


async def ask(obs):
    """It takes about 0.1 s, unevenly, and the same for the same observation."""
    await asyncio.sleep(0.1 * random.Random(obs.tobytes()).lognormvariate(-0.32, 0.8))
    return [int(obs[0, 2] > 0)]


async def bare():
    async def episodes(env):
        for index in indices:
            obs, _ = env.reset(seed=index)
            for _ in range(STEPS):
                obs, _, terminated, *_ = env.step((await ask(obs[None]))[0])
                if terminated:
                    break

    indices = iter(range(EPISODES))
    await asyncio.gather(*(episodes(cartpole()) for _ in range(ENVS)))


def seconds(coroutine):
    began = time.perf_counter()
    asyncio.run(coroutine)
    return time.perf_counter() - began


def test_an_async_policy(benchmark, record):
    def ratio():
        ours = shmvec.evaluate_async(envs, ask, EPISODES, max_steps=STEPS)
        return seconds(bare()) / seconds(ours)

    with shmvec.AsyncVectorEnv([cartpole] * ENVS) as envs:
        ratios = benchmark.pedantic(lambda: [ratio() for _ in range(3)], rounds=1)
    assert record("evaluate_async / bare asyncio", statistics.median(ratios)) >= 0.9
