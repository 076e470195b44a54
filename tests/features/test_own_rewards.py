"""Every reported return is of the envs' own rewards, whatever the wrappers make of them."""

import asyncio
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers.vector import ClipReward, TransformObservation

import shmvec
from shmvec.wrappers import (
    BatchWrapper,
    FiniteEpisodes,
    ModelRollout,
    NormalizeReward,
    RecordEpisodeStatistics,
)
from tests.features.test_normalize import MODES, drive
from tests.support.envs import RAISE, Counter, Faulty, counters
from tests.support.rollouts import WAYS


class Pays(Counter):
    """Env i pays i + 1 for each step, times that step's number: 6 * (i + 1) in an episode."""

    self_contained = True

    def __init__(self, name):
        super().__init__(name, length=3)

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, (self.name + 1.0) * self.steps, *rest


class Negated(BatchWrapper):
    def process_batch(self, batch):
        batch.rewards[...] *= -1  # in place
        return batch


def pool(**options):
    return shmvec.AsyncVectorEnv(counters(3, Pays), **{"num_workers": 0} | options)


def ones(obs):
    return np.ones(len(obs), int)


BETWEEN = {
    "ours": lambda mode: NormalizeReward(Negated(pool(autoreset_mode=mode))),
    "Gymnasium's": lambda mode: ClipReward(pool(autoreset_mode=mode), 0, 1),
    "shards": lambda mode: Negated(
        shmvec.ShardedVectorEnv([partial(SyncVectorEnv, counters(3, Pays), autoreset_mode=mode)])
    ),
    "no pool": lambda mode: NormalizeReward(
        Negated(SyncVectorEnv(counters(3, Pays), autoreset_mode=mode))
    ),
    "samples": lambda mode: Negated(
        FiniteEpisodes(NormalizeReward(pool(autoreset_mode=mode)), range(10))
    ),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("between", "style"),
    [*[(each, "lock-step") for each in BETWEEN], ("ours", "first-k"), ("samples", "first-k")],
)
def test_episode_statistics(between, style, mode):
    with RecordEpisodeStatistics(BETWEEN[between](mode)) as envs:
        infos = drive(envs, mode, style, steps=14)
    returns = [each["episode"]["r"] for each in infos if "episode" in each]
    assert set(returns) == set(envs.return_queue) == {6, 12, 18}


def test_a_masked_reset_pays_nobody_again():
    with RecordEpisodeStatistics(Negated(pool(autoreset_mode="Disabled"))) as envs:
        envs.reset()
        envs.step([0] * 3)
        envs.reset(options={"reset_mask": np.array([True, False, False])})
        envs.step([0] * 3)
        envs.step([0] * 3)
    assert list(envs.return_queue) == [12, 18]


def test_rows_that_an_error_holds_back_keep_their_rewards():
    class Refuses(Negated):
        def process_batch(self, batch):
            if (batch.obs[:, 0] * batch.obs[:, 2] == 6).any():
                error = ValueError("not that one")
                error.env_ids = error.lost_env_ids = [2]
                raise error
            return super().process_batch(batch)

    with RecordEpisodeStatistics(Refuses(pool())) as envs:
        envs.reset()
        envs.step([0] * 3)
        envs.step([0] * 3)
        envs.send([0] * 3)
        with pytest.raises(ValueError, match="not that one"):
            envs.recv()
        envs.send_reset([2])
        envs.recv()
    assert list(envs.return_queue) == [6, 12]


def test_rewards_that_cannot_be_known_are_refused():
    envs = SyncVectorEnv(counters(2))
    RecordEpisodeStatistics(TransformObservation(envs, lambda obs: obs))
    with pytest.raises(TypeError, match=r"ClipReward.*beneath"):
        RecordEpisodeStatistics(Negated(ClipReward(envs, 0, 1)))


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_a_collector(way):
    with RecordEpisodeStatistics(NormalizeReward(pool(num_workers=2))) as envs:
        collector = shmvec.Collector(envs, ones, **way)
        collector.collect(4)
        collector.restore(collector.snapshot())
        rollout = collector.collect(2)
    assert rollout.rewards.max() < 3
    assert rollout.episode_returns.tolist() == [6, 12, 18]
    assert rollout.final_infos["episode"]["r"].tolist() == [6, 12, 18]


@pytest.mark.parametrize("mode", MODES)
def test_an_evaluation_its_steps_and_its_log(mode):
    seen = []

    def policy(batch):
        seen.extend(batch.rewards.tolist())
        return ones(batch.obs)

    with Negated(pool(autoreset_mode=mode)) as envs:
        results = shmvec.evaluate(envs, policy, 5, policy_input="batch", keep_steps=True, log="log")
        others = asyncio.run(shmvec.evaluate_async(envs, ones, 3))
    assert max(seen) == 0 > min(seen)
    for each in [*results, *shmvec.read_log("log")]:
        pay = each.steps.env_ids[0] + 1
        assert each.steps.rewards.tolist() == [pay, 2 * pay, 3 * pay]
        assert each.episode_return == 6 * pay
    assert [each.episode_return for each in others] == [6, 12, 18]


def test_a_failed_episode_has_its_own_rewards_so_far():
    with Negated(shmvec.AsyncVectorEnv(counters(1, Faulty), num_workers=0)) as envs:
        (result,) = shmvec.evaluate(
            envs, lambda obs: np.where(obs[:, 2] == 2, RAISE, 7), 1, on_failure="record"
        )
    assert result.error and (result.episode_return, result.length) == (14, 2)


def test_beneath_a_model_the_models_rewards_count():
    real = shmvec.AsyncVectorEnv([partial(gymnasium.make, "CartPole-v1")] * 2, num_workers=0)
    imagined = ModelRollout(real, lambda obs, _: (obs, np.full(len(obs), 2.0)), horizon=3)
    with RecordEpisodeStatistics(Negated(imagined)) as envs:
        envs.reset(options={"start_obs": np.zeros((5, 4), np.float32)})
        for _ in range(3):
            envs.step([0] * 5)
        assert list(envs.return_queue) == [6] * 5
        envs.reset()
        assert [each.episode_return for each in shmvec.evaluate(envs, ones, 3)] == [6] * 3
