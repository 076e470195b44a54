"""The DI-engine adapter, against its BaseEnvManager and under its collector and evaluator."""

import contextlib
import functools

import gymnasium
import numpy as np
import pytest

from tests.adapters import Impostor, require
from tests.support import snippets
from tests.support.compare import assert_same
from tests.support.envs import RAISE, misbehave
from tools import reference

require("ding")
import gym
from ding.envs import BaseEnv, BaseEnvManager, BaseEnvTimestep, create_env_manager
from ding.model import DQN
from ding.policy import DQNPolicy
from ding.worker import InteractionSerialEvaluator, SampleSerialCollector
from easydict import EasyDict

from shmvec.adapters.ding import PoolEnvManager


class Walk(BaseEnv):
    observation_space = gym.spaces.Box(-99, 99, (4,), np.float32)
    action_space = gym.spaces.Discrete(2)
    reward_space = gym.spaces.Box(0, 1, (1,), np.float32)

    def __init__(self, length):
        self.length, self.seeded = length, (0, None)

    def seed(self, seed, dynamic_seed=True):
        self.seeded = (seed, dynamic_seed)

    def reset(self, start=0):
        self.steps, self.start = 0, start
        return self.observe()

    def observe(self):
        return np.array([self.steps, self.start, self.seeded[0], self.length], np.float32)

    def step(self, action):
        misbehave(action.item())
        self.steps += 1
        done = self.steps == self.length
        info = {"eval_episode_return": 10.0 * self.length} if done else {}
        return BaseEnvTimestep(self.observe(), np.array([action.item()], np.float32), done, info)

    def close(self):
        pass

    def __repr__(self):
        return "Walk"


WALKS = [functools.partial(Walk, length) for length in (2, 3, 4)]


def manager(env_fn=None, **config):
    selected = EasyDict(type="shmvec", import_names=["shmvec.adapters.ding"], context="fork")
    return create_env_manager(
        EasyDict({**PoolEnvManager.default_config(), **selected, **config}), env_fn
    )


def test_results_equal_the_base_managers():
    def run(envs):
        with contextlib.closing(envs):
            seen = [envs.env_num, envs.observation_space.shape, envs.closed]
            envs.seed(5, dynamic_seed=False)
            envs.launch({env_id: {"start": env_id} for env_id in range(3)})
            seen += [envs.seeded]
            envs.seed({1: 50})
            envs.reset({1: {"start": 9}})
            while not envs.done:
                seen.append(envs.ready_obs)
                timesteps = envs.step({env_id: np.array([env_id % 2]) for env_id in envs.ready_obs})
                for env_id, timestep in timesteps.items():
                    assert timestep.info.pop("env_id", env_id) == env_id
                seen.append(timesteps)
        return [*seen, envs.closed]

    theirs = BaseEnvManager(WALKS, EasyDict({**BaseEnvManager.default_config(), "episode_num": 2}))
    ours = manager(WALKS, episode_num=2, context=None)
    expected = run(theirs)
    assert_same(run(ours), expected)
    assert_same(run(ours), expected)  # launched again


@pytest.mark.parametrize("batch_size", [5, 2])
def test_a_gymnasium_id_has_no_false_transition(batch_size):
    references = [gymnasium.make("CartPole-v1") for _ in range(5)]
    expected = [env.reset(seed=7 + at)[0] for at, env in enumerate(references)]
    lengths, episodes = [0] * 5, 0
    with contextlib.closing(
        PoolEnvManager(EasyDict(env_id="CartPole-v1", env_num=5, batch_size=batch_size))
    ) as envs:
        envs.seed(7)
        envs.launch()
        while episodes < 12:
            for env_id, obs in envs.ready_obs.items():
                assert_same(obs, expected[env_id])
            timesteps = envs.step({env_id: np.array([1]) for env_id in envs.ready_obs})
            assert len(timesteps) == batch_size
            for env_id, timestep in timesteps.items():
                obs, _, done, _, _ = references[env_id].step(1)
                lengths[env_id] += 1
                assert_same(timestep[:3], (obs, np.ones(1, np.float32), done))
                assert timestep.info["env_id"] == env_id
                expected[env_id] = references[env_id].reset()[0] if done else obs
                if done:
                    assert timestep.info["eval_episode_return"].tolist() == [lengths[env_id]]
                    lengths[env_id], episodes = 0, episodes + 1
        envs.reset()
        assert len(envs.ready_obs) == 5 and all(
            abs(obs).max() < 0.05 for obs in envs.ready_obs.values()
        )


def test_atari_returns_are_unclipped_and_cover_whole_games():
    with contextlib.closing(
        manager(env_id="MsPacman-v5", env_num=1, episodic_life=True, reward_clip=True)
    ) as envs:
        envs.seed(0)
        envs.launch()
        points, clipped, ends = 0.0, 0.0, []
        while len(ends) < 3:
            timestep = envs.step({0: np.array([3])})[0]
            points, clipped = points + timestep.info["reward"], clipped + timestep.reward[0]
            if timestep.done:
                ends.append(timestep.info["terminated"])
                assert timestep.info["eval_episode_return"].tolist() == [points]
    assert ends == [0, 0, 1] and points >= 10 * clipped > 0
    assert (timestep.obs.dtype, timestep.obs.shape) == (np.uint8, (4, 84, 84))


def test_continuous_actions_and_a_lost_episode():
    with contextlib.closing(manager(env_id="Pendulum-v1", env_num=2)) as envs:
        envs.launch()
        assert envs.step(envs.random_action())[1].obs.shape == (3,)
    with contextlib.closing(manager(WALKS, on_error="restart")) as envs:
        envs.launch()
        assert envs.step({1: np.array([RAISE])})[1].info["abnormal"]
        assert envs.ready_obs[1][0] == 0


@pytest.mark.parametrize(
    "config",
    [
        {"env_fn": WALKS},
        {"env_id": "CartPole-v1", "env_num": 3},
        {"env_id": "CartPole-v1", "env_num": 3, "batch_size": 2},
    ],
    ids=["factories", "id", "async"],
)
def test_the_real_collector_and_evaluator(config):
    settings = DQNPolicy.default_config()
    settings.update(cuda=False, on_policy=False)
    policy = DQNPolicy(settings, DQN(4, 2, [8]), ["collect", "eval"])
    collector = SampleSerialCollector(
        SampleSerialCollector.default_config(), manager(**config), policy.collect_mode
    )
    evaluation = EasyDict(
        {**InteractionSerialEvaluator.default_config(), "n_episode": 3, "stop_value": 1e9}
    )
    evaluator = InteractionSerialEvaluator(evaluation, manager(**config), policy.eval_mode)
    with contextlib.closing(collector), contextlib.closing(evaluator):
        samples = collector.collect(60, policy_kwargs={"eps": 0.5})
        returns = [evaluator.eval()[1]["eval_episode_return"] for _ in range(2)][-1]
    for logger in (collector._logger, evaluator._logger):
        for handler in list(logger.handlers):
            handler.close()
            logger.removeHandler(handler)
    assert len(samples) >= 60
    if "env_fn" in config:
        assert sorted(returns) == [20, 30, 40]
        assert all(each["next_obs"][0] == each["obs"][0] + 1 for each in samples)
    else:
        assert len(returns) == 3 and np.min(returns) >= 8
        # The cart moves by its speed times the time step, which a false transition would break.
        assert all(
            abs(each["next_obs"][0] - each["obs"][0] - 0.02 * each["obs"][1]) < 1e-6
            for each in samples
        )


@pytest.mark.parametrize("code", snippets.snippets({"ding"}))
def test_snippet(code):
    snippets.check(code)


def test_the_reference():
    reference.check("shmvec.adapters.ding")


class Odd(Walk):
    def step(self, action):
        if action == 1:
            return BaseEnvTimestep(None, None, None, {"abnormal": True})
        infos = [{"eval_episode_return": 1.0}, {"eval_episode_return": -1.0}]
        return BaseEnvTimestep(self.observe(), np.ones((2, 1)), True, infos)


def test_seeded_action_spaces_and_the_infos_of_two_players():
    seen = []
    for cls in (PoolEnvManager, BaseEnvManager):
        with contextlib.closing(cls([lambda: Odd(2)] * 2, cls.default_config())) as envs:
            envs.seed(7)
            draws = [envs.action_space.sample() for _ in range(40)]
            envs.launch()
            seen.append((draws, envs.step({0: 0, 1: 0})[1].info, envs._episode_num))
    assert seen[0] == seen[1]


def test_an_envs_own_abnormal_step_waits_for_a_reset():
    config = PoolEnvManager.default_config()
    with contextlib.closing(PoolEnvManager([lambda: Odd(2)] * 2, config)) as envs:
        envs.launch()
        assert envs.step({0: 0, 1: 1})[1].info["abnormal"] and list(envs.ready_obs) == [0]
        envs.reset({1: {}})
        assert sorted(envs.ready_obs) == [0, 1]


def test_an_envs_own_info_is_not_taken_for_the_engines():
    config = {"env_id": lambda: Impostor(length=2), "env_num": 1, "episode_num": 1}
    with contextlib.closing(PoolEnvManager(config)) as envs:
        envs.launch()
        info = [envs.step({0: 3}) for _ in range(2)][1][0].info
        assert envs.done and "abnormal" not in info
        assert info["eval_episode_return"].tolist() == [6]


def test_rebuild_every_gives_a_new_env_a_new_seed_between_episodes():
    manager = PoolEnvManager(WALKS[:1], rebuild_every=2)
    manager.seed(5)
    manager.launch()
    with contextlib.closing(manager):
        steps = [manager.step({0: np.array([1])})[0] for _ in range(6)]
    assert [each.done for each in steps] == [False, True] * 3
    assert [each.obs[2] == 5 for each in steps] == [True] * 4 + [False] * 2
    assert not any(each.info.get("abnormal") for each in steps)
