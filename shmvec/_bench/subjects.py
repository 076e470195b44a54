"""What `shmvec bench` compares: shmvec, Gymnasium's two classes, and the limit."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import multiprocessing
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Final, NamedTuple, TypeVar, cast

import gymnasium
import numpy as np
from gymnasium.vector.utils import batch_space, iterate

from shmvec._base.envs.self_contained import Doubt
from shmvec._base.machine import split_evenly, usable_cores
from shmvec._base.thread_limits import limit_loaded_libraries
from shmvec._base.trees import Array, Tree
from shmvec._bench.measure import Run, Subject, serve, timed
from shmvec._bench.target import Factory
from shmvec._features.check.doubts import doubts_about
from shmvec._vector.env import AsyncVectorEnv
from shmvec._vector.members import Members, members_of

SHMVEC: Final = "shmvec"
FIRST_K: Final = "shmvec, first-k"
GYM_ASYNC: Final = "gymnasium.AsyncVectorEnv"
GYM_SYNC: Final = "gymnasium.SyncVectorEnv"
LIMIT: Final = "limit"

_Actions = TypeVar("_Actions")
_ACTION_BATCHES = 61  # sampled beforehand; a prime, so that it falls out of step with episodes


@dataclasses.dataclass(frozen=True)
class Workload:
    factory: Factory
    num_envs: int
    num_workers: int | None = None
    k: int | None = None  # for subjects that have a first-k mode
    threaded: bool = False

    @property
    def factories(self) -> list[Factory]:
        return [self.factory] * self.num_envs


def standard_subjects(workload: Workload) -> dict[str, Subject]:
    subjects = {SHMVEC: shmvec_subject, GYM_ASYNC: gym_async, GYM_SYNC: gym_sync, LIMIT: limit}
    return {name: functools.partial(subject, workload) for name, subject in subjects.items()}


def random_actions(space: gymnasium.Space[_Actions], count: int) -> Iterator[_Actions]:
    """Return an endless supply of batches of `count` actions."""
    batched = batch_space(space, count)
    batched.seed(0)
    return itertools.cycle([batched.sample() for _ in range(_ACTION_BATCHES)])


def holding(step: Callable[[_Actions], object], actions: Iterator[_Actions], count: int) -> Run:
    """Time `step`, holding each result while asking for the next, as a trainer does."""
    held: list[object] = [None]

    def step_once() -> int:
        held[0] = step(next(actions))
        return count

    return timed(step_once)


def lock_step(envs: gymnasium.vector.VectorEnv[Any, Any, Any]) -> Iterator[Run]:
    with contextlib.closing(envs):
        envs.reset(seed=0)
        actions = random_actions(envs.single_action_space, envs.num_envs)
        yield holding(envs.step, actions, envs.num_envs)


def first_k(envs: AsyncVectorEnv, k: int) -> Iterator[Run]:
    def step(actions: object) -> object:
        batch = envs.recv(k)
        envs.send(actions, batch.env_ids)
        return batch

    def run(seconds: float) -> float:
        envs.send(next(everyone))
        rate = stepping(seconds)
        envs.recv()  # nothing may run during another subject's turn
        return rate

    with contextlib.closing(envs):
        envs.reset(seed=0)
        everyone = random_actions(envs.single_action_space, envs.num_envs)
        stepping = holding(step, random_actions(envs.single_action_space, k), k)
        yield run


def shmvec_subject(workload: Workload, **options: object) -> Iterator[Run]:
    chosen: dict[str, Any] = {"num_workers": workload.num_workers, "threaded": workload.threaded}
    chosen.update(options)
    envs = AsyncVectorEnv(workload.factories, **chosen)
    return lock_step(envs) if workload.k is None else first_k(envs, workload.k)


class Trial(NamedTuple):
    num_workers: int
    verdict: str  # of `stats`, as is the next
    compiled: bool
    doubts: list[Doubt]  # of the layers that are not known to be self-contained


def try_out(factories: list[Factory], workers: int | None) -> Trial:
    """Return what a pool says of itself after a second of lock-step."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the verdict says it all
        envs = AsyncVectorEnv(factories, num_workers=workers)
        with contextlib.contextmanager(lock_step)(envs) as run:
            envs.stats(reset=True)
            run(1.0)
            stats = envs.stats()
            members = cast(Members, members_of(envs))
            (doubts,) = members.each(doubts_about, [0], "a look at its layers")
            return Trial(envs.num_workers, stats.verdict, stats.compiled, doubts)


def gym_async(workload: Workload) -> Iterator[Run]:
    try:
        envs = gymnasium.vector.AsyncVectorEnv(workload.factories, context="fork")
    except (TypeError, ValueError):  # a space that it cannot put in shared memory
        envs = gymnasium.vector.AsyncVectorEnv(workload.factories, False, context="fork")
    return lock_step(envs)


def gym_sync(workload: Workload) -> Iterator[Run]:
    return lock_step(gymnasium.vector.SyncVectorEnv(workload.factories))


def limit(workload: Workload) -> Iterator[Run]:
    """The same envs in bare loops that store each observation once and never communicate.

    There is one loop for each core, or for each worker if the workload asks for more.
    """
    count = min(workload.num_envs, max(usable_cores(), workload.num_workers or 0))
    groups = split_evenly(workload.num_envs, count)
    loops: list[Subject] = [
        functools.partial(_bare_loop, workload.factory, group) for group in groups
    ]
    if hasattr(os, "sched_getaffinity") and count == len(cores := sorted(os.sched_getaffinity(0))):
        # The kernel may leave two loops on one core for a whole turn, which would flatter the rest.
        loops = [functools.partial(on_core, *each) for each in zip(cores, loops, strict=True)]
    return at_once(loops)


def on_core(core: int, subject: Subject) -> Iterator[Run]:
    os.sched_setaffinity(0, {core})
    return subject()


def at_once(subjects: list[Subject]) -> Iterator[Run]:
    """Run subjects at the same time, each in a process of its own, and sum their rates."""
    context = multiprocessing.get_context("fork")
    pipes = []
    for subject in subjects:
        pipe, far_end = context.Pipe()
        context.Process(target=serve, args=(subject, far_end)).start()
        far_end.close()
        pipes.append(pipe)

    def run(seconds: float) -> float:
        for pipe in pipes:
            pipe.send(seconds)
        answers = [pipe.recv() for pipe in pipes]
        for answer in answers:
            if isinstance(answer, str):
                raise RuntimeError(answer)
        return float(sum(answers))

    yield run
    for pipe in pipes:
        pipe.send(None)
    for process in multiprocessing.active_children():
        process.join()


def _bare_loop(factory: Factory, group: range) -> Iterator[Run]:
    limit_loaded_libraries()
    envs = [factory() for _ in group]
    for seed, env in zip(group, envs, strict=True):
        env.reset(seed=seed)
    stores = [_store(Tree(env.observation_space)) for env in envs]
    space, done = envs[0].action_space, [False] * len(envs)
    batches = itertools.islice(random_actions(space, len(envs)), _ACTION_BATCHES)
    actions = itertools.cycle(
        [list(iterate(batch_space(space, len(envs)), each)) for each in batches]
    )

    def step() -> int:
        for index, action in enumerate(next(actions)):
            if done[index]:  # a reset takes a step's place, as in Gymnasium's default mode
                obs, done[index] = envs[index].reset()[0], False
            else:
                obs, _, terminated, truncated, _ = envs[index].step(action)
                done[index] = terminated or truncated
            stores[index][...] = obs
        return len(envs)

    yield timed(step)
    for env in envs:
        env.close()


class _NestedStore:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._places = [
            None if leaf.dtype is None else np.zeros(leaf.shape, leaf.dtype) for leaf in tree.leaves
        ]

    def __setitem__(self, _: object, obs: object) -> None:
        for place, value in zip(self._places, self._tree.flatten(obs, "observation"), strict=True):
            if place is not None:
                place[...] = value


def _store(tree: Tree) -> Array | _NestedStore:
    if tree.is_leaf and tree.leaves[0].dtype is not None:
        return np.zeros(tree.leaves[0].shape, tree.leaves[0].dtype)
    return _NestedStore(tree)
