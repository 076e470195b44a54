"""What the engine knows travels with the rows, and each request says what it wants."""

import asyncio
import tracemalloc

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import vector as theirs

import shmvec
from shmvec import wrappers
from tests.support.compare import assert_same
from tests.support.envs import HANG, RAISE, Counter, Faulty, counters
from tests.support.rollouts import WAYS, zeros

MODES = ["NextStep", "SameStep", "Disabled"]


class Server(Faulty):
    """Its info has a key of ours."""

    self_contained = True

    def step(self, action):
        obs, reward, done, _, _ = super().step(action)
        return obs, reward, False, done, {"restarted": 7}


@pytest.mark.parametrize("way", WAYS)
def test_an_envs_own_restarted_info_voids_no_step(way):
    inner = shmvec.AsyncVectorEnv(counters(2, Server, length=3), num_workers=2)
    with wrappers.RecordEpisodeStatistics(inner) as envs:
        rollout = shmvec.Collector(envs, zeros, **WAYS[way]).collect(6)
    assert rollout.valid.all() and rollout.episode_lengths.tolist() == [3] * 4
    assert rollout.final_infos["restarted"].tolist() == [7] * 4 and envs.episode_count == 4


@pytest.mark.parametrize("mode", MODES[:2])
def test_a_real_restart_beside_such_an_env(mode):
    options = {"num_workers": 0, "on_error": "restart", "autoreset_mode": mode}
    inner = shmvec.AsyncVectorEnv(counters(2, Server, length=1), **options)
    with wrappers.RecordTransitions(inner) as envs:
        envs.reset()
        infos = envs.step([1, RAISE])[4]
        assert infos.get("final_info", infos)["restarted"].tolist() == [7, True]
        assert envs.take().env_ids.tolist() == [0]


def test_a_reset_beneath_a_pass_leaves_the_others_final_obs():
    factories = counters(2, length=2)
    with shmvec.AsyncVectorEnv(factories, autoreset_mode="SameStep", num_workers=0) as envs:
        finite = wrappers.FiniteEpisodes(envs, range(2))
        finite.reset(seed=0)
        finite.send([5], [1])
        finite.recv()
        envs.send_reset([0])
        envs.recv()
        finite.send([6], [1])
        assert finite.recv().infos["final_obs"][0].tolist() == [1, 1, 2, 6]


def test_a_pass_leaves_the_pools_own_autoresets_alone():
    factories = counters(2, length=1)
    with shmvec.AsyncVectorEnv(factories, autoreset_mode="SameStep", num_workers=0) as envs:
        wrappers.FiniteEpisodes(envs, range(2)).reset()
        envs.send([3], [0])
        batch = envs.recv()
    assert batch.obs.tolist() == [[0, 2, 0, 0]]
    assert batch.infos["final_obs"][0].tolist() == [0, 1, 1, 3]


class Levels(Faulty):
    self_contained, bonus = True, 0

    def reset(self, *, seed=None, options=None):
        obs, info = super().reset(seed=seed)
        self.started = True
        return obs + (options or {}).get("level", 0) + self.bonus, info


@pytest.mark.parametrize("setting", ["options", "attribute"])
@pytest.mark.parametrize("before", ["snapshot", "call"])
def test_a_rebuilt_env_gets_what_was_set_after_it_had_to_answer(before, setting):
    with shmvec.AsyncVectorEnv(counters(2, Levels), num_workers=0, on_error="restart") as envs:
        envs.reset()
        envs.step([RAISE, 0])
        envs.snapshot() if before == "snapshot" else envs.get_attr("started")
        envs.set_reset_options({"level": 7}) if setting == "options" else envs.set_attr("bonus", 7)
        assert envs.reset()[0][:, 3].tolist() == [7, 7]


@pytest.mark.parametrize("mode", MODES)
def test_first_survives_a_masked_reset_and_a_snapshot(mode):
    def policy(batch):
        return shmvec.Decision([0] * 4, {"first": batch.first, "steps": batch.obs[:, 2]})

    factories = [lambda length=length: Counter(0, length) for length in (1, 9, 9, 9)]
    with shmvec.AsyncVectorEnv(factories, autoreset_mode=mode, num_workers=0) as envs:
        envs.reset()
        envs.send([0, 0, 0], [0, 1, 2])
        envs.recv()
        envs.reset(options={"reset_mask": np.arange(4) == 1})
        collector = shmvec.Collector(envs, policy, policy_input="batch")
        collector.restore(envs.snapshot())
        rollout = collector.collect(1)
    assert rollout.extras["first"].tolist() == [[True, True, False, True]]
    assert rollout.extras["steps"].tolist() == [[0, 0, 1, 0]]
    assert rollout.obs[0, :, 1].tolist() == [2, 2, 1, 1]  # none was reset once more


class Pushed(Counter):
    self_contained = True
    action_space = spaces.Box(-2, 2, (), np.float64)


@pytest.mark.parametrize("mode", MODES)
def test_gymnasiums_wrappers_of_actions_and_rewards_beneath_a_collector(mode):
    def rollout(envs):
        with wrappers.RecordEpisodeStatistics(envs) as recording:
            return shmvec.Collector(recording, lambda obs: obs[:, 2] * 3 - 4).collect(8)

    def each_clipped(name):
        return gymnasium.wrappers.ClipAction(Pushed(name, 3 + name))

    factories = [lambda name=name: Pushed(name, 3 + name) for name in range(2)]
    inner = shmvec.AsyncVectorEnv(factories, autoreset_mode=mode, num_workers=0)
    found = rollout(theirs.ClipReward(theirs.ClipAction(inner), -1, 1))
    factories = [lambda name=name: each_clipped(name) for name in range(2)]
    expected = rollout(shmvec.AsyncVectorEnv(factories, num_workers=0))
    assert set(expected.rewards.ravel()) == {-2, -1, 2}
    assert_same(found.rewards, expected.rewards.clip(-1, 1))
    for name in ("obs", "actions", "final_obs", "episode_returns", "terminated"):
        assert_same(getattr(found, name), getattr(expected, name))


class Listed(wrappers.BatchWrapper):
    def process_batch(self, batch):
        return batch


def test_a_restart_beneath_infos_that_are_a_list():
    inner = shmvec.AsyncVectorEnv(counters(2, Faulty), num_workers=0, on_error="restart")
    with Listed(theirs.DictInfoToList(inner)) as envs:
        envs.reset()
        assert envs.step([1, RAISE])[4] == [{"steps": 1}, {"restarted": True}]


def test_a_same_step_pass_shows_an_episodes_end_though_the_next_reset_fails():
    def to_reset(item):
        return {"options": {"do": RAISE if item == "bad" else None}}

    inner = shmvec.AsyncVectorEnv(counters(1, Faulty, length=1), autoreset_mode="SameStep")
    samples = ["good", "bad", "good"]
    with wrappers.FiniteEpisodes(inner, samples, to_reset=to_reset, on_failure="record") as envs:
        envs.reset()
        _, rewards, terminated, _, infos = envs.step([5])
    assert (rewards.tolist(), terminated.tolist()) == ([5], [True])
    assert infos["final_obs"][0].tolist() == [0, 1, 1, 5]


@pytest.mark.filterwarnings("ignore:When the pool closed")
def test_an_async_evaluation_raises_when_its_pool_is_closed():
    async def main(envs):
        async def policy(obs):
            asyncio.get_running_loop().call_later(0.05, envs.close, True)
            return [HANG] * len(obs)

        await shmvec.evaluate_async(envs, policy, 2)

    envs = shmvec.AsyncVectorEnv(counters(2, Faulty), num_workers=2)
    with envs, pytest.raises(gymnasium.error.ClosedEnvironmentError):
        asyncio.run(main(envs))


def test_a_pass_in_first_k_keeps_one_frame_or_so_for_each_env():
    class Frames(Counter):
        self_contained = True
        observation_space = spaces.Box(0, 255, (128, 128), np.uint8)

        def observe(self, action):
            return np.full((128, 128), self.steps, np.uint8)

    size, frame = 64, 128 * 128
    factories = [lambda name=name: Frames(name, 1 + name) for name in range(size)]
    with wrappers.FiniteEpisodes(
        shmvec.AsyncVectorEnv(factories, num_workers=0), range(size)
    ) as envs:
        tracemalloc.start()
        try:
            envs.send_reset()
            while not envs.exhausted:
                batch = envs.recv()
                envs.send([0] * len(batch.env_ids), batch.env_ids)
            held = tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
        assert held < 6 * size * frame
        padding = envs.reset(options={"reset_mask": np.arange(size) == 0})[0]
    assert padding[:, 0, 0].tolist() == list(range(1, size + 1))
