"""A user's own `BatchWrapper`: its names, its final observations, and its copies in the workers."""

import dataclasses
import gc
import threading
from collections import deque

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import shmvec
from shmvec import wrappers
from shmvec.wrappers import BatchWrapper
from tests.support import leaks
from tests.support.compare import assert_same
from tests.support.envs import KILL, RAISE, Counter, counters
from tests.support.rollouts import WAYS, FailsOnce, fields, zeros


def pool(mode="NextStep", count=4, **options):
    factories = [lambda name=name: Counter(name, 2 + name) for name in range(count)]
    return shmvec.AsyncVectorEnv(factories, autoreset_mode=mode, **{"num_workers": 2} | options)


def private_names(obj):
    return {name for name in dir(obj) if name.startswith("_") and not name.endswith("__")}


class Scaled(BatchWrapper):
    def process_batch(self, batch):
        return dataclasses.replace(batch, obs=batch.obs * 10)


class ScaledInPlace(BatchWrapper):
    def process_batch(self, batch):
        batch.obs[:] *= 10
        return batch


class ScaledWithFinals(Scaled):
    def process_batch(self, batch):
        for row in np.flatnonzero(batch.infos.get("_final_obs", ())):
            batch.infos["final_obs"][row] = batch.infos["final_obs"][row] * 10
        return super().process_batch(batch)


class Summed(BatchWrapper):
    """Shows the sum of an episode's observations. It leaves the final ones alone."""

    def __init__(self, envs):
        super().__init__(envs)
        self.total, self.lock = np.zeros((envs.num_envs, 4)), threading.Lock()

    def process_batch(self, batch):
        is_final = "final_obs" not in batch.infos
        self.total[batch.env_ids[batch.first | (batch.terminated & (not is_final))]] = 0
        self.total[batch.env_ids] += batch.obs
        return dataclasses.replace(batch, obs=self.total[batch.env_ids])


def test_our_wrappers_leave_every_private_name_to_their_subclasses():
    with pool(num_workers=0) as envs:
        theirs = private_names(plain := gymnasium.vector.VectorWrapper(envs))
        for wrapper in (
            Scaled(envs),
            wrappers.NormalizeObservation(envs),
            wrappers.NormalizeReward(envs),
            wrappers.RecordEpisodeStatistics(envs),
            wrappers.RecordTransitions(envs),
        ):
            wrapper.reset()
            wrapper.step([0] * 4)
            spaces_of_theirs = {"_observation_space", "_single_observation_space"}
            assert private_names(wrapper) <= theirs | spaces_of_theirs
    del plain


def test_a_wrapper_keeps_its_own_private_names_through_a_snapshot():
    class Mine(BatchWrapper):
        def __init__(self, envs):
            super().__init__(envs)
            self._repeats, self._latest = 3, 0

        def _resize(self, frames):
            return frames[:, ::2]

        def process_batch(self, batch):
            self._latest += self._repeats
            return dataclasses.replace(batch, obs=self._resize(batch.obs))

    with Mine(pool(num_workers=0)) as envs:
        assert envs.reset()[0].shape == (4, 2)
        state = envs.snapshot()
        envs.reset(options={"reset_mask": np.array([True, False, False, False])})
        assert (envs._repeats, envs._latest) == (3, 6)
        envs.restore(state)
        assert (envs._repeats, envs._latest) == (3, 3)


def test_dropping_a_wrapper_ends_its_pool_without_the_garbage_collector():
    before = leaks.descriptors()
    gc.disable()
    try:
        Scaled(wrappers.RecordEpisodeStatistics(wrappers.NormalizeObservation(pool()))).reset()
        assert leaks.descriptors() <= before
    finally:
        gc.enable()


def transitions(wrap, mode):
    with wrappers.RecordTransitions(wrap(pool(mode, num_workers=0))) as envs:
        envs.reset()
        for _ in range(24):
            envs.step([1] * 4)
        steps = envs.take()
    return [steps.next_obs[steps.env_ids == env_id][:10] for env_id in range(4)]


@pytest.mark.parametrize("wrap", [Scaled, ScaledInPlace, ScaledWithFinals])
def test_final_observations_are_changed_once(wrap):
    plain = transitions(lambda envs: envs, "NextStep")
    assert_same(transitions(wrap, "SameStep"), [each * 10 for each in plain])


def test_a_wrapper_with_state_changes_final_observations_as_it_was_before_them():
    assert_same(transitions(Summed, "SameStep"), transitions(Summed, "NextStep"))


def test_a_subclass_of_a_normaliser_changes_the_normalised_final_observations():
    class Tenfold(wrappers.NormalizeObservation):
        def process_batch(self, batch):
            batch = super().process_batch(batch)
            return dataclasses.replace(batch, obs=batch.obs * 10)

    plain = transitions(wrappers.NormalizeObservation, "SameStep")
    assert_same(transitions(Tenfold, "SameStep"), [each * 10 for each in plain])


def test_a_wrapper_that_begins_to_change_observations_late():
    class Late(BatchWrapper):
        calls = 0

        def process_batch(self, batch):
            return dataclasses.replace(batch, obs=batch.obs * np.where(batch.obs[:, 1:2] > 8, 2, 1))

    class Counting(Late):
        def process_batch(self, batch):
            self.calls += 1
            return super().process_batch(batch)

    with Late(pool("SameStep", 1, num_workers=0)) as envs:
        envs.reset()
        finals = [envs.step([0])[4].get("final_obs") for _ in range(20)][1::2]
    assert [each[0][1] for each in finals] == [1, 2, 3, 4, 5, 6, 7, 8, 18, 20]
    with Counting(pool("SameStep", 1, num_workers=0)) as envs:
        envs.reset()
        with pytest.raises(shmvec.ShmvecError, match=r"Counting.*final_obs.*`calls`"):
            for _ in range(20):
                envs.step([0])


class Frames(Counter):
    self_contained = True
    observation_space = spaces.Box(0, 255, (84, 84), np.float32)

    def observe(self, action):
        return np.full((84, 84), 200, np.float32)


@pytest.mark.parametrize("wrap", [lambda envs: envs, Scaled, wrappers.RecordEpisodeStatistics])
def test_a_batch_that_was_changed_in_place_is_restored_as_it_was_given(wrap):
    with wrap(shmvec.AsyncVectorEnv(counters(4, Frames), num_workers=2)) as envs:
        envs.reset()
        obs, *_, infos = envs.step([0] * 4)
        given = obs.copy(), {key: each.copy() for key, each in infos.items()}
        obs /= 255
        infos["steps"] += 5
        assert_same(envs.restore(envs.snapshot()), given)


class ForEachEnv(BatchWrapper):
    """Keeps an entry for each env, in each form that comes back from a worker."""

    def __init__(self, envs):
        super().__init__(envs)
        self.paid, self.seen = np.zeros(envs.num_envs), {}
        self.actions = [deque(maxlen=2) for _ in range(envs.num_envs)]

    def process_actions(self, actions, env_ids):
        for env_id, action in zip(env_ids, actions, strict=True):
            self.actions[env_id].append(int(action))
        return actions + 1

    def process_batch(self, batch):
        self.paid[batch.env_ids] += batch.rewards
        for env_id in batch.env_ids.tolist():
            self.seen[env_id] = self.seen.get(env_id, 0) + 1
        obs = batch.obs + self.paid[batch.env_ids, None] / self.num_envs
        return dataclasses.replace(batch, obs=obs, rewards=-batch.rewards)


class Clipped(wrappers.NormalizeObservation):
    def __init__(self, envs):
        super().__init__(envs, clip=5.0)


def twos(obs):
    return np.full(len(obs), 2)


def test_wrappers_give_the_same_rollouts_and_keep_the_same_state_in_the_workers():
    def run(way):
        with wrappers.RecordEpisodeStatistics(Clipped(mine := ForEachEnv(pool()))) as envs:
            collector = shmvec.Collector(envs, twos, **way)
            rollouts = [collector.collect(6) for _ in range(2)]
            collector.restore(envs.snapshot())
            rollouts.append(collector.collect(3))
            state = mine.paid, sorted(mine.seen.items()), list(map(list, mine.actions))
            return [(x.obs, x.rewards, x.episode_returns) for x in rollouts], state

    expected = run({})
    assert expected[1][0].tolist() == [45] * 4
    assert_same(run({"in_workers": True}), expected)


@pytest.mark.parametrize("fault", [RAISE, KILL])
def test_a_wrappers_noise_in_the_workers_is_what_the_policy_saw_after_a_restart(fault, tmp_path):
    class Noisy(BatchWrapper):
        def process_batch(self, batch):
            return dataclasses.replace(batch, obs=batch.obs + np.random.random(batch.obs.shape))

    def policy(obs):
        return shmvec.Decision(
            zeros(obs), {"seen": obs.copy(), "noise": np.random.random(len(obs))}
        )

    factories = [lambda: FailsOnce(1, fault, tmp_path), lambda: Counter(0)]
    with Noisy(shmvec.AsyncVectorEnv(factories, num_workers=1, on_error="restart")) as envs:
        rollout = shmvec.Collector(envs, policy, in_workers=True).collect(9)
    assert not rollout.valid.all()
    assert_same(rollout.extras["seen"], rollout.obs[:-1])
    assert len(np.unique(rollout.obs % 1)) == rollout.obs.size


def test_what_cannot_run_in_the_workers_is_refused_by_name():
    class Counts(BatchWrapper):
        rows = 0

        def process_batch(self, batch):
            self.rows += len(batch.env_ids)
            return batch

    class Reaches(BatchWrapper):
        def process_actions(self, actions, env_ids):
            return actions + self.env.get_attr("name")[0]

    class Sends(BatchWrapper):
        def send(self, actions, env_ids=None):
            super().send(actions, env_ids)

    with pool() as envs:
        for wrap, error, words in [
            (Counts, TypeError, "Counts cannot run in the workers, as it changes its `rows`"),
            (Reaches, AttributeError, "cannot reach `get_attr`"),
            (Sends, TypeError, "Sends cannot run in the workers"),
            (wrappers.RecordTransitions, TypeError, "RecordTransitions cannot run in the workers"),
        ]:
            with pytest.raises(error, match=words):
                shmvec.Collector(wrap(envs), zeros, in_workers=True).collect(2)


@pytest.mark.parametrize("way", ["lock-step", "first-k"])
def test_a_wrappers_own_methods_are_called_and_cost_no_fact(way):
    class Own(BatchWrapper):
        def step(self, actions):
            obs, rewards, *rest = super().step(actions)
            return obs, np.negative(rewards, out=rewards), *rest

        def recv(self, k=None, timeout=None):
            batch = super().recv(k, timeout)
            return dataclasses.replace(batch, rewards=np.negative(batch.rewards, out=batch.rewards))

    with pool("SameStep") as envs, pool("SameStep") as others:
        expected = fields(shmvec.Collector(others, twos).collect(9))
        found = fields(shmvec.Collector(Own(envs), twos, **WAYS[way]).collect(9))
    assert_same(found, expected | {"rewards": -expected["rewards"]})
