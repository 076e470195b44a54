"""The conformance suite on every source of rows. adapters/test_ray.py runs it on Ray."""

import dataclasses
import functools

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

import shmvec
from shmvec import wrappers
from shmvec.adapters.pettingzoo import ParallelVectorEnv
from tests.support.conformance import (
    HORIZON,
    Conformance,
    ConformanceWithWorkers,
    Promises,
    Source,
    has_ended,
)
from tests.support.envs import KILL


def pool(factories, mode):
    return shmvec.AsyncVectorEnv(factories, autoreset_mode=mode, num_workers=2)


def in_pairs(build, factories):
    return [functools.partial(build, factories[at : at + 2]) for at in range(0, len(factories), 2)]


def shards(factories, mode):
    shard = functools.partial(SyncVectorEnv, autoreset_mode=mode)
    return shmvec.ShardedVectorEnv(in_pairs(shard, factories), num_workers=2)


class Game:
    """Each of its two agents plays an env of its own."""

    possible_agents = (0, 1)

    def __init__(self, factories):
        self.envs = [factory() for factory in factories]

    def observation_space(self, agent):
        return self.envs[agent].observation_space

    def action_space(self, agent):
        return self.envs[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = [0, 1]
        results = [env.reset() for env in self.envs]
        return tuple(dict(enumerate(column)) for column in zip(*results, strict=True))

    def step(self, actions):
        results = {agent: self.envs[agent].step(action) for agent, action in actions.items()}
        self.agents = [agent for agent, each in results.items() if not any(each[2:4])]
        return tuple({agent: each[at] for agent, each in results.items()} for at in range(5))

    def close(self):
        for env in self.envs:
            env.close()


def games(factories, mode):
    return ParallelVectorEnv(in_pairs(Game, factories), mode, num_workers=2)


def stack(factories, mode):
    """Empty statistics that stand still change no value."""
    envs = wrappers.RecordEpisodeStatistics(pool(factories, mode))
    for normalizer in (wrappers.NormalizeObservation, wrappers.NormalizeReward):
        envs = normalizer(envs, clip=None, epsilon=1e-300)
        envs.frozen = True
    return wrappers.RecordTransitions(envs)


class Doubled(wrappers.BatchWrapper):
    def process_batch(self, batch):
        return dataclasses.replace(batch, rewards=2 * batch.rewards)


class Overrides(wrappers.BatchWrapper):
    """It doubles the rewards too, and counts on each row passing through just one method."""

    def step(self, actions):
        obs, rewards, *others = super().step(np.array(actions))
        return obs, 2 * rewards, *others

    def send(self, actions, env_ids=None):
        super().send(np.array(actions), env_ids)

    def recv(self, k=None, timeout=None):
        batch = super().recv(k, timeout)
        return dataclasses.replace(batch, rewards=2 * batch.rewards)


def over_gymnasiums_wrapper(factories, mode):
    tripled = gymnasium.wrappers.vector.TransformReward(pool(factories, mode), lambda x: 3 * x)
    return Doubled(tripled)


def exact_model(obs, actions):
    after = np.stack([obs[:, 0], obs[:, 1], obs[:, 2] + 1, actions], 1)
    return np.tile(after, obs.shape[1] // 4), actions, has_ended(after[:, 0], after[:, 2])


def imagined(factories, mode):
    return wrappers.ModelRollout(pool(factories, mode), exact_model, horizon=HORIZON)


def finite(factories, mode):
    """The samples outlast each test, so no row is padding."""
    return wrappers.FiniteEpisodes(pool(factories, mode), range(1000))


SOURCES = {
    "shards": Source(shards, unit=2),
    "games": Source(games, unit=2, mask_unit=2, labels=("active", "first")),
    "our wrappers": Source(stack, labels=("episode",), obs_type=np.float32),
    "a user's send, recv and step": Source(lambda *x: Overrides(pool(*x)), reward_scale=2),
    "over Gymnasium's class": Source(
        lambda factories, mode: Doubled(SyncVectorEnv(factories, autoreset_mode=mode)),
        first_k=False,
        reward_scale=2,
        steps_when_closed=True,
    ),
    "over Gymnasium's wrapper": Source(over_gymnasiums_wrapper, first_k=False, reward_scale=6),
    "a model": Source(imagined, steps_envs=False, steps_when_closed=True),
    "finite episodes": Source(
        finite,
        labels=("active", "sample_index", "sample_repeat"),
        limits_k=True,
    ),
}


class TestSources(Promises):
    @pytest.fixture(params=SOURCES)
    def source(self, request):
        return SOURCES[request.param]


class TestInProcess(Conformance):
    @pytest.fixture
    def options(self):
        return {"num_workers": 0}


class TestSharedMemory(ConformanceWithWorkers):
    @pytest.fixture
    def options(self):
        return {"num_workers": 2}


class TestThreadsInProcess(Conformance):
    @pytest.fixture
    def options(self):
        return {"num_workers": 0, "threaded": True}


class TestThreads(ConformanceWithWorkers):
    @pytest.fixture
    def options(self):
        return {"num_workers": 2, "threaded": True}


@pytest.mark.slow
class TestCleanStart(ConformanceWithWorkers):
    @pytest.fixture
    def options(self, another_thread):
        return {"num_workers": 2}


@pytest.mark.slow
class TestOneLoop(ConformanceWithWorkers):
    """The suite's hang blocks the loop, and so the neighbours too. test_threads.py has that."""

    def test_a_death_or_hang_is_named(self, options):
        super().test_a_death_or_hang_is_named(options, KILL, shmvec.WorkerDiedError, (2, 3))

    def test_a_lost_worker_is_replaced(self, options):
        super().test_a_lost_worker_is_replaced(options, KILL)

    @pytest.fixture
    def options(self):
        return {"num_workers": 2, "threaded": "loop"}
