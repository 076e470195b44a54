"""Whole rollouts, on this machine."""

import dataclasses
import os
import signal
import threading
import time
import tracemalloc
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import error
from gymnasium.vector import SyncVectorEnv

import shmvec
from shmvec import wrappers
from tests.support.compare import assert_same
from tests.support.envs import GATE, NAP, Counter, Faulty, Frames, Gate, counters
from tests.support.rollouts import (
    WAYS,
    Rollouts,
    Uneven,
    assert_is_part_of,
    by_row,
    fields,
    plain_loop,
    zeros,
)


@pytest.fixture(params=WAYS.values(), ids=WAYS)
def way(request):
    return request.param


class TestRollouts(Rollouts):
    @pytest.fixture
    def options(self):
        return {"num_workers": 2}


@pytest.mark.parametrize(
    ("options", "way"),
    [
        *[({"num_workers": 0}, way) for way in WAYS],
        *[({"shared_memory": False}, way) for way in WAYS],
        *[({"max_concurrency": 1}, way) for way in WAYS],
        *[({"threaded": True}, way) for way in ("lock-step", "first-k")],
        ({"copy": False, "context": "forkserver"}, "in-workers"),
        ({"copy": False}, "lock-step"),
    ],
    ids=str,
)
def test_on_other_pools(options, way):
    factories = counters(3, Counter if options.keys() & {"threaded", "num_workers"} else Uneven)
    with shmvec.AsyncVectorEnv(factories, **options) as envs:
        collector = shmvec.Collector(envs, by_row, seed=0, **WAYS[way])
        first, second = collector.collect(7), collector.collect(5)
    expected = plain_loop(factories, by_row, 12, 0)
    assert_is_part_of(second, expected, assert_is_part_of(first, expected, 0))


@pytest.mark.parametrize("batch_size", [None, 2])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_shards(mode, batch_size):
    lengths = [[2, 3], [4, 2]]
    groups = [[partial(Counter, length=each) for each in group] for group in lengths]
    shards = [partial(SyncVectorEnv, group, autoreset_mode=mode) for group in groups]
    with shmvec.ShardedVectorEnv(shards) as envs:
        collector = shmvec.Collector(envs, lambda obs: zeros(obs) + 1, batch_size=batch_size)
        collector.collect(2)
        collector.restore(collector.snapshot())
        rollout = collector.collect(9)
    for row, length in enumerate(np.ravel(lengths)):
        steps = np.arange(2, 12) % (length + (mode == "NextStep"))
        assert (rollout.obs[:, row, 2] == steps).all()
        assert (rollout.valid[:, row] == (steps[:-1] < length)).all()
        assert (rollout.terminated[:, row] == (steps[:-1] == length - 1)).all()
    expected = np.ravel(lengths)[rollout.terminated.nonzero()[1]]
    for got in (rollout.final_obs[:, 2], rollout.episode_lengths, rollout.episode_returns):
        assert (got == expected).all()
    assert (rollout.final_infos["steps"] == expected).all()


class TwoObjectives(Counter):
    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, np.array([1.0, -self.name]), *rest


def test_reward_arrays(way):
    envs = shmvec.AsyncVectorEnv(counters(3, TwoObjectives))
    with wrappers.RecordEpisodeStatistics(envs) as envs:
        collector = shmvec.Collector(envs, zeros, **way)
        collector.collect(3)
        rollout = collector.collect(3)
    assert rollout.rewards.tolist() == [[[1, 0], [1, -1], [1, -2]]] * 3
    assert rollout.episode_returns.tolist() == [[5, 0], [5, -5], [5, -10]]
    assert (rollout.final_infos["episode"]["r"] == rollout.episode_returns).all()


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_a_batch_marks_each_first_observation(way, mode):
    def policy(batch):
        number = batch.infos.get("episode_number", 0) * batch.infos.get("_episode_number", False)
        seen = {"first": batch.first, "id": batch.env_ids, "number": number + zeros(batch.first)}
        return shmvec.Decision(batch.env_ids + 1, seen | {"reward": batch.rewards})

    with shmvec.AsyncVectorEnv(counters(3, length=3), autoreset_mode=mode) as envs:
        collector = shmvec.Collector(envs, policy, policy_input="batch", **way)
        for rollout in [collector.collect(steps) for steps in (3, 2, 5)]:
            obs, seen = rollout.obs[:-1], rollout.extras
            assert (seen["first"] == (obs[..., 2] == 0)).all() and (seen["id"] == obs[..., 0]).all()
            assert (seen["number"] == obs[..., 1] * seen["first"]).all()
            assert (seen["reward"] == obs[..., 3]).all()


def test_fast_envs_go_on_without_a_slow_one_and_stop_at_the_end(tmp_path):
    gate, calls = Gate(tmp_path), []

    def policy(obs):
        calls.extend(obs[:, 0].tolist())
        if calls.count(1) == 6 and calls[-1] == 1:
            gate.open()
        return np.where(obs[:, 0] + obs[:, 2] == 0, GATE, 0)

    factories = counters(2, Faulty, gate=gate.path, length=99)
    with shmvec.AsyncVectorEnv(factories, num_workers=2) as envs:
        rollout = shmvec.Collector(envs, policy, batch_size=1).collect(6)
        assert envs.get_attr("steps") == (6, 6)
    assert calls == [0, *[1] * 6, *[0] * 5] and (np.arange(7) == rollout.obs[..., 2].T).all()


class OneBuffer(wrappers.BatchWrapper):
    def process_batch(self, batch):
        own = vars(self).setdefault("buffer", np.zeros((4, 128, 128, 3), np.uint8))
        own[: len(batch.obs)] = batch.obs
        return dataclasses.replace(batch, obs=own[: len(batch.obs)])


@pytest.mark.parametrize("batch_size", [None, 2])
@pytest.mark.parametrize("beneath", ["a pool", "views", "a wrapper's buffer"])
def test_a_policy_may_keep_its_observations(beneath, batch_size):
    def keeps(batch):
        for env_id, frame in zip(batch.env_ids, batch.obs, strict=True):
            kept[env_id].append(frame)
        return zeros(batch.obs)

    lengths, kept = [2, 3, 5, 7], [[], [], [], []]
    factories = [partial(Frames, length=each) for each in lengths]
    with shmvec.AsyncVectorEnv(factories, copy=beneath != "views") as envs:
        top = OneBuffer(envs) if beneath == "a wrapper's buffer" else envs
        collector = shmvec.Collector(top, keeps, policy_input="batch", batch_size=batch_size)
        rollout = collector.collect(12)
    for env_id, length in enumerate(lengths):
        assert (np.arange(12) % length == np.array(kept[env_id]).T).all()
        assert (np.arange(13) % length == rollout.obs[:, env_id].T).all()
    assert (np.take(lengths, rollout.terminated.nonzero()[1]) == rollout.final_obs.T).all()


def test_a_rollout_is_the_users_and_takes_little_else(way):
    def spoils_its_input(obs):
        obs[...] = 99
        return zeros(obs)

    with shmvec.AsyncVectorEnv(counters(4, Frames)) as envs:
        collector = shmvec.Collector(envs, spoils_its_input, **way)
        first = collector.collect(4)
        tracemalloc.start()
        second = collector.collect(90)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 1.2 * second.obs.nbytes
        second.obs[...] = 0
        assert (collector.collect(1).obs[0] == 94).all()
        with pytest.raises(shmvec.ShmvecError, match=r"19,6\d\d.\d GB"):
            collector.collect(100_000_000)
        assert (collector.collect(1).obs[0] == 95).all()
    assert (np.arange(5) == first.obs.T).all()


def test_ctrl_c_and_close_end_a_long_rollout(way, tmp_path):
    gate = Gate(tmp_path)

    def interrupt(action):
        gate.open()
        action()

    def policy(obs):
        return np.where(obs[:, 0] + obs[:, 2] == 0, GATE, NAP)

    with shmvec.AsyncVectorEnv(counters(2, Faulty, gate=gate.path, length=10**9)) as envs:
        collector = shmvec.Collector(envs, policy, **way)
        ctrl_c = partial(os.kill, os.getpid(), signal.SIGINT)
        for action, kind in [
            (ctrl_c, KeyboardInterrupt),
            (envs.close, error.ClosedEnvironmentError),
        ]:
            collector.policy, thread = policy, threading.Thread(target=interrupt, args=[action])
            collector.reset()
            with pytest.raises(kind):
                thread.start()
                collector.collect(100_000)
            thread.join()
            if kind is KeyboardInterrupt:
                collector.policy = zeros
                collector.reset()
                assert (collector.collect(2).obs[..., 2].T == [0, 1, 2]).all()


def test_it_notices_what_happens_behind_its_back(way):
    with shmvec.AsyncVectorEnv(counters(2)) as envs:
        collector, other = (
            shmvec.Collector(envs, zeros, **way),
            shmvec.Collector(envs, zeros, **way),
        )
        for meddle in (envs.reset, partial(envs.step, [0, 0]), partial(other.collect, 1)):
            collector.reset()
            collector.collect(1)
            assert envs.get_attr("steps") == (1, 1)
            collector.collect(1)
            meddle()
            with pytest.raises(error.ResetNeeded, match="stepped, reset or restored"):
                collector.collect(1)


class SlowToStart(Counter):
    def reset(self, *, seed=None, options=None):
        if self.name == 1 and not self.seeds:
            self.seeds.append("failed")
            raise ConnectionError("not up yet")
        return super().reset(seed=seed)


def test_a_seed_is_spent_by_the_reset_that_succeeds_or_by_a_restore():
    with shmvec.AsyncVectorEnv(counters(2, SlowToStart), num_workers=0) as envs:
        collector = shmvec.Collector(envs, zeros, seed=3)
        with pytest.raises(ConnectionError):
            collector.collect(1)
        collector.reset()
        collector.reset()
        collector.reset(3)
        other = shmvec.Collector(envs, lambda obs: 1 / 0, seed=8)
        other.restore(collector.snapshot(check=False))
        for _ in range(2):
            with pytest.raises(ZeroDivisionError):
                other.collect(1)
        assert envs.get_attr("seeds")[1] == ["failed", 4, None, 4, None]


@pytest.mark.parametrize("fails", [False, True])
def test_training_goes_on_with_new_episodes_after_each_evaluation(fails):
    def train():
        with shmvec.make_vec("CartPole-v1", 1, num_workers=0) as envs:
            collector, starts = shmvec.Collector(envs, zeros, seed=0), []
            for _ in range(3):
                starts.append(collector.collect(2).obs[0].tobytes())
                if fails:
                    collector.policy = lambda _: 1 / 0
                    with pytest.raises(ZeroDivisionError):
                        collector.collect(1)
                    collector.policy = zeros
                shmvec.evaluate(envs, zeros, 1)
                collector.reset()
        return starts

    starts = train()
    assert len(set(starts)) == 3 and train() == starts


@pytest.mark.filterwarnings("ignore:this run will not go on exactly")
@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_it_goes_on_from_a_state_of_the_bare_pool(way, mode):
    with shmvec.AsyncVectorEnv(counters(2, length=2), autoreset_mode=mode) as envs:
        envs.reset()
        states = [envs.step([1, 1]) and envs.snapshot() for _ in range(2)]
        collector = shmvec.Collector(envs, zeros, **way)
        for state, expected in zip(states, [[[1, 1], [2, 0]], [[2, 0], [2, 1]]], strict=True):
            collector.restore(state)
            assert collector.collect(1).obs[:, 0, 1:3].tolist() == expected


def test_stats_tell_the_policy_from_the_envs(way):
    with shmvec.AsyncVectorEnv(counters(2, length=99)) as envs:
        collector = shmvec.Collector(envs, lambda obs: time.sleep(0.02) or zeros(obs), **way)
        collector.reset()
        envs.stats(reset=True)
        collector.collect(15)
        stats = envs.stats()
    assert stats.steps.tolist() == [15, 15] and "policy is the bottleneck" in stats.verdict


class Doubled(wrappers.BatchWrapper):
    def process_actions(self, actions, env_ids):
        return actions * 2


def test_a_wrapper_of_the_users():
    with Doubled(shmvec.AsyncVectorEnv(counters(3))) as envs:
        found = [
            shmvec.Collector(envs, lambda obs: zeros(obs) + 3, **way).collect(7)
            for way in ({}, {"batch_size": 1}, {"in_workers": True})
        ]
    assert (found[0].actions == 3).all() and (found[0].rewards == 6).all()
    for other in found[1:]:
        assert_same(fields(found[0])["rewards"], fields(other)["rewards"])


def test_what_cannot_work_names_the_cause():
    stream = (each for each in range(9))
    with shmvec.AsyncVectorEnv(counters(2)) as envs:
        clipped = gymnasium.wrappers.vector.ClipReward(envs, 0, 1)  # in 1.1, its end closes them
        for way in ({"batch_size": 1}, {"in_workers": True}):
            with pytest.raises(TypeError, match="ClipReward"):
                shmvec.Collector(clipped, zeros, **way)
        with pytest.raises(TypeError, match="FiniteEpisodes"):
            shmvec.Collector(wrappers.FiniteEpisodes(envs, [1, 2]), zeros)
        with pytest.raises(ValueError, match="batch_size is 3"):
            shmvec.Collector(envs, zeros, batch_size=3)
        for steps in (0, 1.5, None):
            with pytest.raises((TypeError, ValueError), match="steps"):
                shmvec.Collector(envs, zeros).collect(steps)
        with pytest.raises(shmvec.ShmvecError, match=r"generator.*batch_size"):
            shmvec.Collector(envs, lambda obs: stream and zeros(obs), in_workers=True).collect(1)
        for way in WAYS.values():
            for policy, words in [
                (lambda obs: np.zeros(7, int), "one action for each"),
                (lambda obs: shmvec.Decision(zeros(obs), {"value": 1.0}), "a row for each"),
                (lambda obs: shmvec.Decision(zeros(obs), memory=obs), "only if"),
            ]:
                with pytest.raises(ValueError, match=words):
                    shmvec.Collector(envs, policy, **way).collect(2)


def test_a_policy_that_imports_a_users_module_as_it_runs_is_refused():
    def policy(obs):
        from tests.support import rollouts

        return rollouts.zeros(obs)

    with shmvec.AsyncVectorEnv(counters(2), num_workers=1) as envs:
        collector = shmvec.Collector(envs, policy, in_workers=True)
        with pytest.raises(shmvec.ShmvecError, match=r"imports tests\.support as it runs"):
            collector.collect(2)
