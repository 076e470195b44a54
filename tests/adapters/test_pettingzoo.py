"""PettingZoo's games, and SB3 on any vector env."""

import asyncio
import functools
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import shmvec
from shmvec.wrappers import NormalizeObservation, RecordEpisodeStatistics, RecordTransitions
from tests.adapters import require
from tests.support.compare import assert_same
from tests.support.envs import Counter, counters
from tools import reference

pettingzoo, _, _ = require("pettingzoo"), require("mpe2"), require("stable_baselines3")
from mpe2 import simple_adversary_v3, simple_spread_v4
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecMonitor

from shmvec.adapters.pettingzoo import JointVectorEnv, ParallelVectorEnv
from shmvec.adapters.sb3 import as_vec_env


class Relay(pettingzoo.ParallelEnv):
    """Each agent plays for some turns: "b" is done early, and "c" joins late."""

    possible_agents = ("a", "b", "c")
    metadata = {}  # noqa: RUF012

    def observation_space(self, agent):
        return spaces.Box(0, 99, (2,))

    def action_space(self, agent):
        return spaces.Discrete(9)

    def seen(self, agents):
        return {each: np.float32([self.turn, ord(each) - 97]) for each in agents}

    def reset(self, seed=None, options=None):
        self.turn, self.agents, self.last = (
            0,
            ["a", "b"],
            {"a": 4, "b": 1 + seed % 2 if seed else 1, "c": 3},
        )
        return self.seen(self.agents), {
            each: {"action_mask": np.ones(9, np.int8)} for each in self.agents
        }

    def step(self, actions):
        assert set(actions) == set(self.agents)
        self.turn += 1
        present = self.agents + ["c"] * (self.turn == 2)
        done = {each: self.turn == self.last[each] for each in present}
        self.agents = [each for each in present if not done[each]]
        rewards = {each: float(actions.get(each, 0)) for each in present}
        return self.seen(present), rewards, done, dict.fromkeys(present, False), {}


def knights():
    from pettingzoo.butterfly import knights_archers_zombies_v11 as game

    return game.parallel_env(spawn_delay=3, max_cycles=150)


@pytest.mark.parametrize("factory", [simple_spread_v4.parallel_env, Relay, knights])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_rows_equal_plain_games(factory, mode):
    games = [factory() for _ in range(2)]
    agents = list(games[0].possible_agents)
    with ParallelVectorEnv([factory] * 2, autoreset_mode=mode) as envs:
        assert (envs.possible_agents, envs.num_envs) == (agents, 2 * len(agents))
        envs.reset(seed=4)
        envs.action_space.seed(0)
        for at, game in enumerate(games):
            game.reset(seed=4 + at)
        for _ in range(170 if factory is knights else 60):
            actions = envs.action_space.sample().reshape(2, -1)
            obs, rewards, terminated, truncated, infos = envs.step(actions.ravel())
            for at, game in enumerate(games):
                own = {each: actions[at, agents.index(each)] for each in game.agents}
                seen, paid, ends, cuts, _ = (
                    game.step(own) if own else (game.reset()[0], {}, {}, {}, {})
                )
                starts = game.reset()[0] if mode == "SameStep" and not game.agents else {}
                for row, agent in enumerate(agents, at * len(agents)):
                    assert infos["active"][row] == (agent in seen or agent in starts)
                    expected = (paid.get(agent, 0), ends.get(agent, False), cuts.get(agent, False))
                    assert (rewards[row], terminated[row], truncated[row]) == expected
                    if infos["active"][row]:
                        assert np.array_equal(obs[row], (seen | starts)[agent].astype(obs.dtype))
                    if mode == "SameStep" and any(expected[1:]):
                        assert np.array_equal(
                            infos["final_obs"][row], seen[agent].astype(obs.dtype)
                        )


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("first_k", [False, True])
def test_wrappers_skip_agents_that_are_not_playing(mode, first_k):
    recorder = RecordEpisodeStatistics(ParallelVectorEnv([Relay], autoreset_mode=mode))
    with NormalizeObservation(transitions := RecordTransitions(recorder)) as envs:
        assert envs.reset()[1]["_action_mask"].tolist() == [True, True, False]
        for _ in range(9 if mode == "NextStep" else 8):
            (envs.send([1, 2, 3]), envs.recv(3)) if first_k else envs.step([1, 2, 3])
        assert (
            list(zip(recorder.return_queue, recorder.length_queue, strict=True))
            == [(2, 1), (3, 1), (4, 4)] * 2
        )
        steps = transitions.take()
        assert len(steps) == 12 and (steps.next_obs[:, 0] == steps.obs[:, 0] + 1).all()
        assert envs.statistics.count == 18


class Dropped(Relay):
    def step(self, actions):
        if actions["a"] == 8:
            raise RuntimeError("dropped")
        return super().step(actions)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_rebuilt_game_truncates_its_own_rows(mode):
    with ParallelVectorEnv([Dropped] * 2, mode, on_error="restart") as envs:
        envs.reset()
        obs, rewards, terminated, truncated, infos = envs.step([1, 2, 0, 8, 2, 0])
    assert infos["restarted"].tolist() == [False] * 3 + [True] * 3
    assert truncated.tolist() == [False] * 3 + [True, True, False]  # "c" had not joined
    assert rewards.tolist() == [1, 2, 0, 0, 0, 0] and terminated.nonzero()[0].tolist() == [1]
    assert infos["active"].tolist() == [True, True, False] * 2
    assert not infos["first"].any() and obs[:, 0].tolist() == [1, 1, 0, 0, 0, 0]


class Loose(Relay):
    """It ends for all when "b" is done, and pays what it is given."""

    def __init__(self, reward):
        self.reward = reward

    def step(self, actions):
        obs, _, *rest = super().step(actions)
        self.agents = []
        return obs, dict.fromkeys(obs, self.reward), *rest


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_an_agent_that_leaves_with_no_flag_is_truncated(mode):
    with RecordTransitions(ParallelVectorEnv([lambda: Loose(np.array([0.5]))], mode)) as envs:
        envs.reset()
        envs.step([1, 1, 1])
        steps = envs.take()
    assert (steps.terminated.tolist(), steps.truncated.tolist()) == ([False, True], [True, False])
    assert steps.next_obs.tolist() == [[1, 0], [1, 1]] and steps.rewards.tolist() == [0.5, 0.5]


@pytest.mark.parametrize("reward", [None, "1", np.ones(2), 1j], ids=repr)
def test_a_reward_that_is_no_number_names_its_agent(reward):
    with ParallelVectorEnv([lambda: Loose(reward)]) as envs:
        envs.reset()
        with pytest.raises(ValueError, match="the reward of a is"):
            envs.step([1, 1, 1])


def test_state_render_and_first_k_by_game():
    factory = functools.partial(simple_spread_v4.parallel_env, render_mode="rgb_array")
    with ParallelVectorEnv([factory] * 3) as envs:
        envs.send_reset(seed=0)
        batch = envs.recv(3)
        assert batch.env_ids.tolist() == [batch.env_ids[0] + at for at in range(3)]
        with pytest.raises(ValueError, match="split game"):
            envs.send([0], batch.env_ids[:1])
        (game := factory()).reset(seed=2)
        assert np.array_equal(envs.state()[2], game.state())
        frames = envs.render()
        assert len(frames) == 9 and frames[6] is frames[8] is not frames[5]


def test_what_cannot_work_names_the_cure():
    for cls, factory, cure in [
        (ParallelVectorEnv, simple_adversary_v3.parallel_env, r"adversary_0.*pad_observations"),
        (ParallelVectorEnv, simple_spread_v4.env, "parallel_env"),
        (shmvec.AsyncVectorEnv, simple_spread_v4.parallel_env, "ParallelVectorEnv"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cure):
            cls([factory])
    with pytest.raises(ValueError, match="autoreset_mode"):
        as_vec_env(gymnasium.vector.SyncVectorEnv(counters(1)))


def test_sb3_is_given_no_padding():
    def pool(cls, factory):
        return cls([factory], autoreset_mode="SameStep", num_workers=0)

    with pool(ParallelVectorEnv, Relay) as games:
        (envs := as_vec_env(games)).reset()
        with pytest.raises(shmvec.ShmvecError, match=r"c of game 0.*black_death"):
            envs.step(np.zeros(3, int))
    with pool(ParallelVectorEnv, lambda: require("supersuit").black_death_v3(knights())) as games:
        (envs := as_vec_env(games)).reset()
        assert sum(envs.step(np.zeros(4, int))[2].all() for _ in range(150))
    with pool(JointVectorEnv, Relay) as games, pytest.raises(TypeError, match="ParallelVectorEnv"):
        as_vec_env(games)


def test_as_vec_env_equals_sb3s_own_class():
    from stable_baselines3.common.vec_env import DummyVecEnv

    factories = [functools.partial(gymnasium.make, "CartPole-v1", max_episode_steps=15)] * 3
    ours = as_vec_env(gymnasium.vector.SyncVectorEnv(factories, autoreset_mode="SameStep"))
    theirs, rng, cuts = DummyVecEnv(factories), np.random.default_rng(0), set()
    assert ours.seed(3) == theirs.seed(3) and np.array_equal(ours.reset(), theirs.reset())
    for actions in rng.integers(2, size=(90, 3)):
        mine, other = ours.step(actions), theirs.step(actions)
        np.testing.assert_equal(mine, other)
        cuts.update(info["TimeLimit.truncated"] for info in np.array(mine[3])[mine[2]])
    assert cuts == {True, False}


@pytest.mark.timeout(400)
def test_ppo_improves_on_simple_spread():
    import torch

    torch.set_num_threads(1)
    factory = functools.partial(simple_spread_v4.parallel_env, N=2)
    envs = VecMonitor(as_vec_env(ParallelVectorEnv([factory] * 16, autoreset_mode="SameStep")))
    model = PPO(
        "MlpPolicy",
        envs,
        n_steps=100,
        batch_size=400,
        learning_rate=2e-3,
        gamma=0.9,
        seed=0,
        stats_window_size=250,
    )
    means = []
    for steps in (9600, 90_000):
        model.learn(steps, reset_num_timesteps=False)
        means.append(np.mean([each["r"] for each in model.ep_info_buffer]))
    envs.close()
    assert means[1] > means[0] + 3


@pytest.mark.parametrize("batch_size", [None, 3])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_rollout_marks_agents_that_are_not_playing(mode, batch_size):
    with ParallelVectorEnv([Relay] * 2, autoreset_mode=mode) as envs:
        collector = shmvec.Collector(envs, lambda obs: np.full(len(obs), 2), batch_size=batch_size)
        rollout = collector.collect(10)
    period = 4 + (mode == "NextStep")
    turns = np.arange(10) % period
    acts = np.stack([turns < 4, turns < 1, turns == 2] * 2, 1)
    assert (rollout.valid == acts).all() and (rollout.rewards == 2 * acts).all()
    lengths = np.array([4, 1, 1] * 2)[rollout.terminated.nonzero()[1]]
    assert (rollout.episode_lengths == lengths).all()
    assert (rollout.episode_returns == 2 * lengths).all()
    assert (
        rollout.final_obs[:, 0] == np.array([4, 1, 3] * 2)[rollout.terminated.nonzero()[1]]
    ).all()


class Debate(Relay):
    def state(self):
        return np.array([self.turn])

    def step(self, actions):
        *result, _ = super().step(actions)
        return *result, {"active": "the game's own"}


class AsyncDebate(Debate):
    async def reset(self, **kwargs):
        return await asyncio.sleep(0, super().reset(**kwargs))

    async def step(self, actions):
        return await asyncio.sleep(0, super().step(actions))


@pytest.mark.parametrize("threaded", [True, "loop"])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_an_async_game_with_a_state_and_an_info_called_active(mode, threaded):
    plain = ParallelVectorEnv([Debate], autoreset_mode=mode)
    with plain, ParallelVectorEnv([AsyncDebate], autoreset_mode=mode, threaded=threaded) as envs:
        assert_same(envs.reset(), plain.reset())
        steps = [envs.step([1, 2, 3]) for _ in range(6)]
        assert_same(steps, [plain.step([1, 2, 3]) for _ in range(6)])
    infos = steps[1][4]
    assert infos["env_active"][0] == "the game's own" and infos["active"].tolist() == [1, 0, 1]
    if mode == "SameStep":
        infos = steps[3][4]
        assert infos["_final_state"].tolist() == [1, 0, 0] and infos["final_state"][0] == [4]


def test_a_step_compares_no_agent_with_every_other():
    class Name(str):
        __hash__, compared = str.__hash__, 0

        def __eq__(self, other):
            Name.compared += 1
            return str.__eq__(self, other)

    class Crowd(Relay):
        possible_agents = tuple(map(Name, range(400)))

        def reset(self, seed=None, options=None):
            self.agents = list(self.possible_agents)
            return dict.fromkeys(self.agents, np.zeros(2, np.float32)), {}

        def step(self, actions):
            self.agents = self.agents[::2]
            return {}, {}, {}, {}, {}

    with ParallelVectorEnv([Crowd], autoreset_mode="SameStep", num_workers=0) as envs:
        envs.reset()
        assert envs.step([0] * 400)[3].sum() == 200 and Name.compared < 4000


def test_gymnasium_records_a_video_of_games():
    factory = functools.partial(simple_spread_v4.parallel_env, render_mode="rgb_array")
    games = ParallelVectorEnv([factory] * 2)
    envs = gymnasium.wrappers.vector.RecordVideo(games, "films", record_first_only=True)
    envs.reset()
    envs.step([0] * 6)
    assert len(games.render()) == 6
    envs.close()
    assert len(list(Path("films").glob("*.mp4"))) == 1


class MaskedGame(Relay):
    """All its agents play to the end, as SB3 needs."""

    def __init__(self, where):
        self.where, self.masks = where, dict(zip("abc", np.eye(9, dtype=np.int8), strict=False))
        if where != "infos":
            self.action_masks = lambda: self.masks if where == "dict" else [*self.masks.values()]

    def infos(self):
        return {x: {"action_mask": self.masks[x]} for x in self.agents if self.where == "infos"}

    def reset(self, **kwargs):
        self.turn, self.agents = 0, list("abc")
        return self.seen(self.agents), self.infos()

    def step(self, actions):
        assert all(self.masks[agent][action] for agent, action in actions.items())
        self.turn += 1
        self.agents *= self.turn < 4
        return self.seen(actions), {}, dict.fromkeys(actions, not self.agents), {}, self.infos()


@pytest.mark.parametrize("where", ["rows", "dict", "infos"])
def test_maskable_ppo_takes_no_forbidden_action(where):
    factory = functools.partial(MaskedGame, where)
    with ParallelVectorEnv([factory] * 2, autoreset_mode="SameStep") as envs:
        model = require("sb3_contrib").MaskablePPO("MlpPolicy", as_vec_env(envs), n_steps=32)
        assert model.learn(192).rollout_buffer.action_masks.reshape(6, 32, 9)[0].sum() == 32


class Levels(Counter):
    def level_up(self):
        self.length += 1


@pytest.mark.parametrize("kind", ["pool", "shards", "sync", "async"])
def test_as_vec_env_reads_attributes_without_calling_them(kind):
    make = functools.partial(gymnasium.vector.SyncVectorEnv, [Levels], autoreset_mode="SameStep")
    classes = {"pool": shmvec, "async": gymnasium.vector}
    if kind in classes:
        envs = as_vec_env(classes[kind].AsyncVectorEnv([Levels], False, autoreset_mode="SameStep"))
    else:
        envs = as_vec_env(make() if kind == "sync" else shmvec.ShardedVectorEnv([make]))
    assert envs.has_attr("level_up") and not envs.has_attr("level_down")
    assert callable(envs.get_attr("level_up")[0]) and envs.get_attr("length", [0]) == [5]
    envs.close()


def test_as_vec_env_asks_only_the_envs_that_are_named():
    with shmvec.AsyncVectorEnv([Levels, Counter], autoreset_mode="SameStep") as envs:
        assert callable(as_vec_env(envs).get_attr("level_up", [0])[0])


def test_the_reference():
    reference.check("shmvec.adapters.pettingzoo")
