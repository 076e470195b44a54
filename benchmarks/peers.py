"""Other libraries as subjects, each with its best settings. They import their library lazily."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import numpy as np

import shmvec
from shmvec._base.machine import usable_cores
from shmvec._bench.measure import Run, Subject, timed
from shmvec._bench.subjects import Workload, holding, lock_step, random_actions

ENVPOOL_TASKS: dict[str, tuple[str, dict[str, Any]]] = {
    "cartpole": ("CartPole-v1", {}),
    "cheetah": ("HalfCheetah-v5", {}),
    # As close to the raw game as its options go: one full-size colour frame for every four.
    "pong": ("Pong-v5", {"stack_num": 1, "gray_scale": False, "img_height": 210, "img_width": 160}),
}


SHARDED, UNSHARDED = "shmvec, sharded", "Gymnasium CartPoleVectorEnv"


def numpy_cartpoles(size: int) -> dict[str, Subject]:
    def batched(make_vec: Any) -> Iterator[Run]:
        return lock_step(make_vec("CartPole-v1", size, vectorization_mode="vector_entry_point"))

    makers = {SHARDED: shmvec.make_vec, UNSHARDED: gymnasium.make_vec}
    return {name: functools.partial(batched, make) for name, make in makers.items()}


def sb3(workload: Workload, name: str) -> Iterator[Run]:
    with contextlib.closing(sb3_class(name)(workload.factories)) as envs:
        envs.seed(0)
        envs.reset()
        yield holding(envs.step, random_actions(envs.action_space, envs.num_envs), envs.num_envs)


def sb3_class(name: str) -> Callable[..., Any]:
    from stable_baselines3.common import vec_env

    if name == "shmvec":
        from shmvec.adapters.sb3 import SubprocVecEnv

        return SubprocVecEnv
    forked = functools.partial(vec_env.SubprocVecEnv, start_method="fork")
    return {"SubprocVecEnv": forked, "DummyVecEnv": vec_env.DummyVecEnv}[name]


def tianshou(workload: Workload, name: str, ours: bool = False) -> Iterator[Run]:
    """Step as its collectors do: by id, and with a separate reset for the envs that finished."""
    if ours:
        from shmvec.adapters import tianshou as module
    else:
        from tianshou import env as module
    size = workload.num_envs
    envs = getattr(module, name)(workload.factories, wait_num=workload.k)
    envs.seed(0)
    envs.reset()
    actions, ids, held = random_actions(envs.action_space[0], size), np.arange(size), None

    def step() -> int:
        nonlocal ids, held
        held = envs.step(next(actions)[: len(ids)], ids)
        if envs.is_async:
            ids = np.array([info["env_id"] for info in held[4]])
        done = held[2] | held[3]
        if done.any():
            envs.reset(ids[done])
        return len(ids)

    def run(seconds: float) -> float:
        nonlocal ids
        rate = timed(step)(seconds)
        while envs.waiting_id:
            envs.step(None)
        ids = np.arange(size)
        return rate

    with contextlib.closing(envs):
        yield run


def _torchrl_env(factory: Callable[[], Any]) -> Any:
    from torchrl.envs import GymWrapper

    return GymWrapper(factory(), categorical_action_encoding=True, from_pixels=False)


def torchrl(workload: Workload, name: str) -> Iterator[Run]:
    import multiprocessing

    import torch
    from torchrl import envs as module

    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)
    size, make = workload.num_envs, functools.partial(_torchrl_env, workload.factory)
    if name == "ParallelEnv":
        envs = module.ParallelEnv(size, make, mp_start_method="fork")
    else:
        group = 1 if workload.k else -(-size // usable_cores())
        envs = module.AsyncEnvPool(
            [make] * size, backend="multiprocessing", exchange="shm", envs_per_worker=group
        )
    samples = random_actions(workload.factory().action_space, size)
    actions = itertools.cycle([torch.as_tensor(next(samples)) for _ in range(61)])
    state = envs.reset()

    def step() -> int:
        nonlocal state
        state["action"] = next(actions)
        state = envs.step_and_maybe_reset(state)[1]
        return size

    def step_first_k() -> int:
        ready = envs.async_step_and_maybe_reset_recv(min_get=workload.k)[1]
        ready["action"] = next(actions)[: len(ready)]
        envs.async_step_and_maybe_reset_send(ready)
        return len(ready)

    def run_first_k(seconds: float) -> float:
        nonlocal state
        state["action"] = next(actions)
        envs.async_step_and_maybe_reset_send(state)
        rate = timed(step_first_k)(seconds)
        state = envs.async_step_and_maybe_reset_recv(min_get=size)[1]
        return rate

    with contextlib.closing(envs):
        yield run_first_k if workload.k and name != "ParallelEnv" else timed(step)


def envpool(workload: Workload, family: str, batch_size: int) -> Iterator[Run]:
    import envpool as module

    task, options = ENVPOOL_TASKS[family]
    envs = module.make_gymnasium(task, num_envs=workload.num_envs, batch_size=batch_size, **options)
    envs.async_reset()

    def step(actions: Any) -> Any:
        result = envs.recv()
        envs.send(actions, result[4]["env_id"])
        return result

    yield holding(step, random_actions(envs.action_space, batch_size), batch_size)
