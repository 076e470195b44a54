"""A user's wrapper that makes one row of several. Gymnasium's class beneath it is the reference."""

import dataclasses

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper

import shmvec
from shmvec import wrappers
from tests.support.compare import assert_same
from tests.support.envs import Counter


def factories(lengths=(4, 6)):
    return [lambda name=name, size=size: Counter(name, size) for name, size in enumerate(lengths)]


def pool(mode, lengths=(4, 6)):
    return shmvec.AsyncVectorEnv(factories(lengths), num_workers=0, autoreset_mode=mode)


class Twice(VectorWrapper):
    def step(self, actions):
        earlier = self.env.step(actions)[1]
        obs, rewards, *rest = self.env.step(actions)
        return obs, earlier + rewards, *rest


class ResetsItself(VectorWrapper):
    def __init__(self, envs):
        super().__init__(envs)
        self.metadata = envs.metadata | {"autoreset_mode": AutoresetMode.SAME_STEP}

    def step(self, actions):
        obs, rewards, ended, truncated, infos = self.env.step(actions)
        if ended.any():
            finals = np.fromiter(obs.copy(), object, len(obs))
            obs = self.env.reset(options={"reset_mask": ended.copy()})[0]
            infos = infos | {"final_obs": finals, "_final_obs": ended}
        return obs, rewards, ended, truncated, infos


class TwiceInFirstK(wrappers.BatchWrapper):
    """It sends each action again, and holds that env's row back meanwhile."""

    def __init__(self, envs):
        super().__init__(envs)
        self.again, self.earlier = {}, np.zeros(envs.num_envs)

    def send(self, actions, env_ids=None):
        self.again.update(zip(env_ids, actions, strict=True))
        super().send(actions, env_ids)

    def recv(self, k=None, timeout=None):
        while (env_id := (batch := super().recv(1)).env_ids[0]) in self.again:
            self.earlier[env_id] = batch.rewards[0]
            super().send([self.again.pop(env_id)], [env_id])
        rewards, self.earlier[env_id] = batch.rewards + self.earlier[env_id], 0
        return dataclasses.replace(batch, rewards=rewards)


@pytest.mark.parametrize(("wrap", "mode"), [(Twice, "SameStep"), (ResetsItself, "Disabled")])
def test_our_wrappers_above_it_miss_nothing(wrap, mode):
    def run(envs):
        with wrappers.RecordTransitions(wrappers.NormalizeReward(envs)) as top:
            top.reset()
            for _ in range(12):
                top.step(np.array([1, 3]))
            return vars(top.take())

    expected = run(wrap(SyncVectorEnv(factories(), autoreset_mode=mode)))
    assert len(expected["rewards"]) == 24
    assert_same(run(counted := wrappers.RecordEpisodeStatistics(wrap(pool(mode)))), expected)
    assert sorted(counted.return_queue) == sorted([4, 4, 4, 18, 18] * (2 if wrap is Twice else 1))


def test_an_episodes_end_that_it_hides_is_in_no_transition_and_no_return():
    counted = wrappers.RecordEpisodeStatistics(Twice(pool("SameStep", (3, 4))))
    with wrappers.RecordTransitions(counted) as envs:
        envs.reset()
        for _ in range(6):
            envs.step(np.array([1, 3]))
        steps = envs.take()
    assert (steps.next_obs - steps.obs)[:, :3].tolist() == [[0, 0, 2]] * len(steps)
    assert np.bincount(steps.env_ids).tolist() == [4, 6] and list(counted.return_queue) == [12] * 3


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_collector_above_it_in_first_k(mode):
    with wrappers.RecordEpisodeStatistics(TwiceInFirstK(pool(mode))) as envs:
        rollout = shmvec.Collector(envs, lambda obs: [1] * len(obs), batch_size=1).collect(6)
    assert rollout.obs[:, :, 2].T.tolist() == [[0, 2, 0, 2, 0, 2, 0], [0, 2, 4, 0, 2, 4, 0]]
    assert (rollout.rewards == 2).all()
    assert rollout.final_obs[:, 2].tolist() == rollout.episode_returns.tolist() == [4, 6, 4, 4, 6]
    assert sorted(envs.return_queue) == [4, 4, 4, 6, 6]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("times", [2, 3, 4])
def test_no_return_lacks_steps_that_the_row_before_its_start_hid(mode, times):
    class Skips(VectorWrapper):
        def step(self, actions):
            obs, rewards, ended, cut, infos = zip(
                *(self.env.step(actions) for _ in range(times)), strict=True
            )
            return obs[-1], sum(rewards), np.any(ended, 0), np.any(cut, 0), infos[-1]

    with wrappers.RecordEpisodeStatistics(Skips(pool(mode, (11, 12)))) as envs:
        envs.reset()
        for _ in range(150):
            envs.step(np.array([1, 100]))
    assert envs.return_queue and set(envs.return_queue) <= {11, 1200}


def test_a_step_that_is_made_of_rows_in_another_order():
    class Backwards(VectorWrapper):
        def step(self, actions):
            batches = []
            for env_id in 1, 0:
                self.env.send([actions[env_id]], [env_id])
                batches.insert(0, self.env.recv())
            names = "obs", "rewards", "terminated", "truncated"
            return *(np.concatenate([getattr(x, name) for x in batches]) for name in names), {}

    with wrappers.RecordEpisodeStatistics(Backwards(pool("NextStep"))) as envs:
        envs.reset()
        for _ in range(6):
            envs.step([1, 10])
    assert list(envs.return_queue) == [4, 60]


def test_a_row_that_spans_a_reset_counts_for_its_episode_and_is_no_transition():
    class UntilTheEnd(VectorWrapper):
        def step(self, actions):
            result = self.env.step(actions)
            if result[2].any():
                return result
            obs, rewards, *rest = self.env.step(actions)
            return obs, result[1] + rewards, *rest

    class HidesTheEnd(ResetsItself):
        def step(self, actions):
            return *super().step(actions)[:4], {}

    for wrap, mode in (UntilTheEnd, "NextStep"), (HidesTheEnd, "Disabled"):
        counted = wrappers.RecordEpisodeStatistics(wrap(pool(mode, [5])))
        with wrappers.RecordTransitions(counted) as envs:
            envs.reset()
            ends = sum(envs.step(np.array([2]))[2].sum() for _ in range(30))
            steps = envs.take()
        assert ends > 5 and list(counted.return_queue) == [10] * ends
        assert len(steps) > 20 and (steps.obs[:, 1] == steps.next_obs[:, 1]).all()


@pytest.mark.parametrize("before", range(1, 9))
def test_a_restored_stack_records_the_same_episodes(before):
    class Skips(wrappers.BatchWrapper):
        def step(self, actions):
            steps = [wrappers.BatchWrapper.step(self, actions) for _ in range(3)]
            obs, rewards, ended, cut, infos = zip(*steps, strict=True)
            return obs[-1], sum(rewards), np.any(ended, 0), np.any(cut, 0), infos[-1]

        def recv(self, k=None, timeout=None):
            raise NotImplementedError

    def run(envs, steps):
        for _ in range(steps):
            envs.step(np.array([1, 100]))
        return list(envs.return_queue)

    def build():
        return wrappers.RecordEpisodeStatistics(Skips(pool("NextStep", (10, 12))))

    with build() as envs, build() as other:
        envs.reset()
        run(envs, before)
        other.restore(envs.snapshot())
        expected = run(envs, 20)
        assert run(other, 20) == expected and set(expected) == {10, 1200}
