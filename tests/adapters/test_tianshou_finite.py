"""Tianshou's own collectors and trainer, over envs that own uneven shards of a dataset."""

import contextlib
import functools
import os
import signal
import threading
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import shmvec
from tests.adapters import require

tianshou = require("tianshou")
import tqdm
from tianshou.algorithm import DQN
from tianshou.algorithm.algorithm_base import Policy
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import AsyncCollector, Batch, Collector, VectorReplayBuffer
from tianshou.data.collector import EpisodeRolloutHookMCReturn
from tianshou.trainer import OffPolicyTrainerParams
from tianshou.utils.net.common import Net

from shmvec.adapters.tianshou import FiniteVectorEnv, VectorEnvNormObs

pytestmark = pytest.mark.filterwarnings(
    "ignore:Using async setting", "ignore:n_step=", "ignore:n_episode="
)
both_collectors = pytest.mark.parametrize("wait_num", [None, 2], ids=["sync", "async"])


def length(sample):
    return 1 + sample * 5 % 7


class Shard(gymnasium.Env):
    """Shows its sample and its steps so far. A file named for a place makes it fail there."""

    observation_space, action_space = spaces.Box(0, 999, (2,)), spaces.Discrete(2)
    self_contained = True

    def __init__(self, samples):
        self.samples, self.at = list(samples), 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.at == len(self.samples):
            self.at = 0
            return None, {}
        self.sample, self.steps, self.at = self.samples[self.at], 0, self.at + 1
        return self.look(), {}

    def step(self, action):
        self.steps += 1
        is_last = self.steps == length(self.sample)
        return self.look(), self.sample + 1.0 if is_last else 0.0, is_last, False, {}

    def look(self):
        if (path := Path(f"{self.sample}-{self.steps}")).exists():
            if (fault := path.read_text()) != "always":
                path.unlink()
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise ValueError("broken")
        return np.array([self.sample, self.steps], np.float32)


class Noisy(Shard):
    def look(self):
        return super().look() + np.float32([0, self.np_random.random()])


class Counting(Policy):
    """Its state is the number of steps that it has seen of an episode."""

    def __init__(self):
        super().__init__(action_space=spaces.Discrete(2))

    def forward(self, batch, state=None, **kwargs):
        state = np.zeros((len(batch.obs), 1)) if state is None else state
        return Batch(act=np.zeros(len(batch.obs), int), state=state + 1)


def dealt(samples, size=4):
    return [list(samples)[at::size] for at in range(size)]


@contextlib.contextmanager
def collecting(shards, wait_num=None, env=Shard, wrapper=lambda envs: envs, **options):
    options |= {"context": "fork"} if wait_num or options else {"num_workers": 0}
    factories = [functools.partial(env, each) for each in shards]
    with contextlib.closing(FiniteVectorEnv(factories, wait_num, **options)) as envs:
        # Each env's part of the buffer has room for little more than its own shard.
        room = 8 + max(sum(map(length, each)) for each in shards)
        buffer = VectorReplayBuffer(room * len(shards), len(shards))
        yield (AsyncCollector if wait_num else Collector)(Counting(), wrapper(envs), buffer)


def episodes(*stats):
    assert all(each.n_collected_episodes == len(each.lens) for each in stats)
    return sorted(pair for x in stats for pair in zip(x.returns - 1, x.lens, strict=True))


def expected(samples):
    return sorted((sample, length(sample)) for sample in samples)


def assert_buffer_holds(collector, shards):
    for buffer, shard in zip(collector.buffer.buffers, shards, strict=True):
        steps = [[sample, t] for sample in shard for t in range(length(sample))]
        assert len(buffer) == len(steps)
        if steps:
            rows = buffer[np.arange(len(steps))]
            assert rows.obs.tolist() == steps and (rows.obs_next - rows.obs == [0, 1]).all()
            assert (rows.policy.hidden_state == rows.obs_next[:, 1:]).all()


@both_collectors
@pytest.mark.parametrize(
    "shards",
    [
        dealt(range(23)),
        dealt(range(2)),
        [[], [4], [], list(range(5, 14))],
        dealt(list(range(11))[1::3] * 3),
    ],
    ids=["uneven", "fewer than envs", "lopsided", "a rank's, repeated"],
)
def test_n_episode_is_one_pass(shards, wait_num):
    samples = [sample for shard in shards for sample in shard]
    with collecting(shards, wait_num) as collector:
        for resets in (2, 1, 0):
            collector.reset_buffer()
            for _ in range(resets):
                collector.reset()
            before = collector.collect_step
            stats = collector.collect(n_episode=len(samples))
            assert episodes(stats) == expected(samples) and collector.env.exhausted
            assert stats.returns_stat.mean == pytest.approx(np.mean(samples) + 1)
            assert stats.n_collected_steps == collector.collect_step - before == sum(stats.lens)
            assert_buffer_holds(collector, shards)


@both_collectors
@pytest.mark.parametrize("size", [0, 9])
def test_too_many_episodes_end_with_the_pass(size, wait_num):
    with collecting(dealt(range(size)), wait_num) as collector:
        with pytest.warns(RuntimeWarning, match=f"only {size} left"):
            stats = collector.collect(n_episode=20, reset_before_collect=True)
        assert episodes(stats) == expected(range(size))


@both_collectors
def test_a_pass_in_parts(wait_num):
    with collecting(shards := [[], [0], [1, 2, 3], list(range(4, 16))], wait_num) as collector:
        collector.reset()
        parts = [collector.collect(n_episode=1), collector.collect(n_step=9)]
        parts += [collector.collect(n_step=1) for _ in range(12)]
        parts.append(collector.collect(n_episode=3))
        parts.append(collector.collect(n_episode=16 - len(episodes(*parts))))
        assert episodes(*parts) == expected(range(16))
        assert_buffer_holds(collector, shards)
        collector.reset_buffer()
        with pytest.raises(StopIteration):
            collector.collect(n_step=10**9)
        assert_buffer_holds(collector, shards)


@pytest.mark.parametrize("wait_num", [None, 1, 4])
@pytest.mark.parametrize("resets", [False, True])
def test_fewer_episodes_are_just_those(wait_num, resets):
    with collecting(shards := dealt(range(12)), wait_num) as collector:
        collector.reset()
        counts = [2, 1, 5, 2, 2]
        parts = [collector.collect(n_episode=x, reset_before_collect=resets) for x in counts]
        assert [len(each.lens) for each in parts] == counts
        assert episodes(*parts) == expected(range(12))
        assert_buffer_holds(collector, shards)


@both_collectors
def test_an_abandoned_episode_is_no_part_of_the_next(wait_num):
    with collecting([[1, 2], [4, 3], [8, 5]], wait_num) as collector:
        collector.reset()
        collector.collect(n_step=6)
        stats = collector.collect(n_episode=3, reset_before_collect=True)
        assert episodes(stats) == expected([2, 3, 5])
        rows = collector.buffer[collector.buffer.sample_indices(0)]
        assert rows.done.sum() == (rows.obs[:, 1] == 0).sum() == 3 + rows.truncated.sum() > 3


@both_collectors
def test_fewer_episodes_than_are_under_way_lose_no_sample(wait_num):
    with collecting(dealt(range(1, 21)), wait_num) as collector:
        collector.reset()
        parts = [collector.collect(n_step=4), collector.collect(n_episode=1)]
        parts.append(collector.collect(n_episode=20 - len(episodes(*parts))))
        assert episodes(*parts) == expected(range(1, 21))


def test_the_last_episode_asked_for_is_lost():
    Path("4-5").write_text("raise")
    with collecting([[0, 3], [4, 6]], on_error="restart") as collector:
        stats = collector.collect(n_episode=2, reset_before_collect=True)
        assert episodes(stats) == expected([0, 4])
        assert episodes(collector.collect(n_episode=2)) == expected([3, 6])


def test_an_async_collector_that_waits_for_all_gets_no_padding():
    with collecting(shards := dealt(range(9)), wait_num=4) as collector:
        stats = collector.collect(n_episode=9, reset_before_collect=True)
        assert stats.n_collected_steps == sum(map(length, range(9)))
        assert_buffer_holds(collector, shards)


def test_rebuild_every_is_refused():
    with pytest.raises(ValueError, match="its shard again"):
        FiniteVectorEnv([lambda: Shard([0])], rebuild_every=2)


def test_hooks_and_normalisers_see_no_padding():
    with collecting(dealt(range(9)), wrapper=VectorEnvNormObs) as collector:
        seen = []
        collector.set_on_step_hook(lambda _, rows: seen.append(len(rows)))
        collector.set_on_episode_done_hook(EpisodeRolloutHookMCReturn(1.0))
        collector.reset()
        stats = collector.collect(n_episode=9, reset_before_collect=True, random=True)
        rows = collector.buffer[collector.buffer.sample_indices(0)]
        assert sorted(rows.mc_return_to_go - 1) == [x for x in range(9) for _ in range(length(x))]
        assert sum(seen) == sum(stats.lens) == collector.env.obs_rms.count - 9


def test_seeding_spends_no_sample():
    with collecting(dealt(range(9)), env=Noisy) as collector:
        collector.env.seed(3)
        noise = collector.reset()[0][:, 1].tolist()
        assert noise == [np.float32(np.random.default_rng(3 + x).random()) for x in range(4)]
        assert episodes(collector.collect(n_episode=9)) == expected(range(9))


@both_collectors
@pytest.mark.parametrize("fault", ["raise", "kill"])
def test_a_rebuilt_env_goes_on_where_it_was(fault, wait_num):
    factories = [functools.partial(Shard, each) for each in dealt(range(19))]
    options = {"context": "fork", "num_workers": 2, "on_error": "restart"}
    with contextlib.closing(FiniteVectorEnv(factories, wait_num, **options)) as envs:
        collector = (AsyncCollector if wait_num else Collector)(Counting(), envs)
        for places in (["1-2", "14-0"], ["8-3", "15-1", "18-0"]):
            collector.reset()
            for place in places:
                Path(place).write_text(fault)
            assert episodes(collector.collect(n_episode=19)) == expected(range(19))
            assert collector.collect_episode == 19 and not any(map(os.path.exists, places))
            rows = collector.buffer[collector.buffer.sample_indices(0)]
            assert sorted(rows.obs[rows.terminated, 0]) == list(range(19))


@pytest.mark.parametrize(
    ("env", "fault", "complaint"),
    [(Noisy, "raise", "no longer give"), (Shard, "always", "10 times")],
)
def test_an_env_that_cannot_go_on_is_an_error(env, fault, complaint):
    Path("5-2").write_text(fault)
    with collecting(dealt(range(9)), env=env, on_error="restart") as collector:
        with pytest.raises(shmvec.ShmvecError, match=f"env 1 .*{complaint}"):
            collector.collect(n_episode=9, reset_before_collect=True)
        assert isinstance(collector.env, FiniteVectorEnv)


def test_each_test_step_of_a_trainer_is_one_pass():
    tqdm.tqdm.set_lock(threading.RLock())  # its own is a semaphore that would count as a leak
    net = Net(state_shape=(2,), action_shape=2)
    policy = DiscreteQLearningPolicy(model=net, action_space=Shard.action_space)
    algorithm, means = DQN(policy=policy, optim=AdamOptimizerFactory()), []
    training = tianshou.env.DummyVectorEnv([lambda: Shard(range(99))])
    with collecting(dealt(range(10))) as unused:
        tester = Collector(algorithm, unused.env)
        params = OffPolicyTrainerParams(
            training_collector=Collector(algorithm, training),
            test_collector=tester,
            max_epochs=2,
            epoch_num_steps=4,
            collection_step_num_env_steps=4,
            update_step_num_gradient_steps_per_sample=0.25,
            test_step_num_episodes=10,
            compute_score_fn=lambda stats: means.append(episodes(stats)) or 0.0,
            show_progress=False,
            verbose=False,
        )
        algorithm.run_training(params)
    assert means == [expected(range(10))] * 3
