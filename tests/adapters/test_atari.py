"""`make_atari`, against the real EnvPool and against ALE itself."""

import asyncio
import functools
import os
import pickle
import signal

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import RecordEpisodeStatistics, TimeLimit

import shmvec
from shmvec.adapters import envpool as adapter
from tests.adapters import require
from tests.support import listed, scripts
from tests.support.compare import assert_same

envpool, ale_py = require("envpool"), require("ale_py")
TRAINING = {"episodic_life": True, "reward_clip": True}
FIXED = {"noop_max": 1, **TRAINING}  # with no draws, EnvPool plays the same game
ALONE = {"num_workers": 0}


def play(envs, steps, seed=0):
    size = steps, envs.num_envs
    actions = np.random.default_rng(seed).integers(envs.single_action_space.n, size=size)
    return list(map(envs.step, actions))


def lose_a_life(envs):
    while not (result := envs.step([0]))[2][0]:
        pass
    return result


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("Breakout-v5", FIXED),
        ("MsPacman-v5", FIXED | {"frame_skip": 9, "max_episode_steps": 150}),
        ("Qbert-v5", {"noop_max": 1, "frame_skip": 1, "gray_scale": False, "img_width": 30}),
        ("Skiing-v5", {"noop_max": 1, "full_action_space": True, "max_episode_steps": 120}),
    ],
)
def test_every_value_equals_envpools(task, options):
    theirs = envpool.make_gymnasium(task, **options)
    with shmvec.make_atari(task, **options, **ALONE) as ours:
        assert ours.single_observation_space == theirs.observation_space
        assert np.array_equal(ours.reset()[0], theirs.reset()[0])
        for mine, expected in zip(play(ours, 220), play(theirs, 220), strict=True):
            assert all(map(np.array_equal, mine[:4], expected[:4]))
            for key in ("lives", "reward", "terminated", "ram", "elapsed_step"):
                assert_same(mine[4][key], expected[4][key], key)
            ends_the_game = expected[4]["terminated"][0] or expected[3][0]
            assert ("episode" in mine[4]) == ends_the_game


def test_a_score_has_the_points_between_lives_and_no_game_ends_untold():
    ale = ale_py.ALEInterface()
    ale.loadROM(str(ale_py.roms.get_rom_path("ms_pacman")))
    ale.reset_game()
    score = sum(ale.act(0) for _ in range(3000))  # the same, however the no-ops are divided
    assert ale.game_over() and score > 0
    with shmvec.make_atari("MsPacman-v5", noop_max=1200, frame_skip=20, **TRAINING) as envs:
        envs.reset(seed=1)
        lives_left, length = [], 0
        while len(lives_left) < 3:
            *_, terminated, _, info = envs.step([0])
            assert info["elapsed_step"][0] >= length
            length = info["elapsed_step"][0]
            if "episode" in info:
                assert terminated[0] and info["terminated"][0]
                assert (info["episode"]["r"][0], info["episode"]["l"][0]) == (score, length)
                lives_left.append(info["lives"][0])
                length = 0
    assert max(lives_left) > 0, "no game ended between two lives"


@functools.cache
def envpools_game():
    """Breakout's steps, without the rows that only start a life, under `by_the_screen`."""
    envs, steps = envpool.make_gymnasium("Breakout-v5", **FIXED), []
    obs, games, score = envs.reset()[0], [], 0
    while len(steps) < 200:
        after, reward, done, _, info = envs.step(by_the_screen(obs))
        steps.append((obs[0], reward[0], done[0]))
        score += info["reward"][0]
        if info["terminated"][0]:
            games, score = [*games, score], 0
        obs = envs.step(np.zeros(1, int))[0] if done[0] else after
    assert games
    return *map(np.array, zip(*steps, strict=True)), games


def by_the_screen(obs):
    return obs.reshape(len(obs), -1).sum(1, int) % 4


@pytest.mark.parametrize(
    ("mode", "way"),
    [("NextStep", {}), ("SameStep", {"batch_size": 1}), ("Disabled", {"in_workers": True})],
)
def test_the_collector_goes_on_after_a_lost_life(mode, way):
    obs, rewards, ends, games = envpools_game()
    with shmvec.make_atari("Breakout-v5", 2, autoreset_mode=mode, **FIXED) as envs:
        collector = shmvec.Collector(envs, by_the_screen, **way)
        rollout = collector.collect(200)
        for env in range(2):
            assert np.array_equal(rollout.obs[:-1, env], obs)
            assert np.array_equal(rollout.rewards[:, env], rewards)
            assert np.array_equal(rollout.terminated[:, env], ends)
        assert sorted(rollout.scores) == sorted(games * 2)
        collector.reset()
        assert np.array_equal(collector.collect(1).obs[0, 0], obs[0])


@pytest.mark.parametrize("in_workers", [False, True])
def test_episode_statistics_are_of_whole_games(in_workers):
    mode, games = "NextStep" if in_workers else "SameStep", envpools_game()[3]
    pool = shmvec.make_atari("Breakout-v5", autoreset_mode=mode, **FIXED)
    with shmvec.wrappers.RecordEpisodeStatistics(pool) as envs:
        if in_workers:
            scores = shmvec.Collector(envs, by_the_screen, in_workers=True).collect(200).scores
        else:
            obs, scores = envs.reset()[0], []
            for _ in range(200):
                obs, *_, infos = envs.step(by_the_screen(obs))
                scores += infos["episode"]["r"].tolist() if "episode" in infos else []
        assert list(envs.return_queue) == list(scores) == games
        envs.restore(envs.snapshot())


def test_only_a_reset_of_all_starts_new_games():
    def in_halves():
        envs.reset_async()
        return envs.reset_wait()[1]

    def by_first_k(*ids):
        envs.send_reset(*ids)
        return envs.recv().infos

    with shmvec.make_atari("Breakout-v5", episodic_life=True, **ALONE) as envs:
        envs.reset()
        for reset, lives in [
            (lambda: envs.reset(options={"reset_mask": np.ones(1, bool)})[1], 4),
            (lambda: by_first_k([0]), 3),
            (lambda: envs.reset()[1], 5),
            (in_halves, 5),
            (by_first_k, 5),
            (lambda: by_first_k([0], 3), 5),
            (lambda: shmvec.wrappers.NormalizeReward(envs).reset()[1], 5),
        ]:
            lose_a_life(envs)
            assert reset()["lives"].tolist() == [lives]


def test_seeds_repeat_as_in_the_adapter_and_across_a_crash():
    options = {"repeat_action_probability": 0.25, "seed": 5, **TRAINING}
    with listed.on_cores(1):
        envs = shmvec.make_atari("Breakout-v5", 2, on_error="restart", **options)
    with envs, adapter.make_gymnasium("Breakout-v5", num_envs=2, **options) as other:
        assert listed.processes_of(envs) == 1
        runs = []
        for seed in (None, 5):
            runs.append([envs.reset(seed=seed), *play(envs, 40)])
            os.kill(envs.stats().pids[0], signal.SIGKILL)
            runs[-1] += play(envs, 20)
        assert_same(*runs)
        assert runs[0][41][4]["restarted"].all() and "episode" not in runs[0][41][4]
        for mine, theirs in zip(runs[0], [other.reset(), *play(other, 40)], strict=False):
            assert np.array_equal(mine[0], theirs[0])


def test_actions_stick_as_often_as_asked():
    def heights(chance):
        options = {"frame_skip": 1, "noop_max": 0, "repeat_action_probability": chance}
        with shmvec.make_atari("Freeway-v5", seed=0, **options, **ALONE) as envs:
            envs.reset()
            return [envs.step([1])[4]["ram"][0, 14] for _ in range(40)]  # the chicken's height

    free, stuck, slow = map(heights, (0, 1, 0.9))
    assert len(set(stuck)) == 1 and stuck[-1] < slow[-1] < free[-1]


RESTORE = """
    import pickle, numpy as np, shmvec
    options, state, actions = pickle.load(open("saved.pickle", "rb"))
    with shmvec.make_atari("Breakout-v5", 2, num_workers=1, **options) as envs:
        envs.restore(state)
        pickle.dump([envs.render(), *map(envs.step, actions)], open("future.pickle", "wb"))
"""


def test_a_snapshot_between_two_lives_resumes_in_a_new_process(tmp_path):
    options = {"repeat_action_probability": 0.5, "render_mode": "rgb_array", **TRAINING}
    actions = np.random.default_rng(1).integers(4, size=(220, 2))
    with shmvec.make_atari("Breakout-v5", 2, seed=0, **options) as envs:
        envs.reset()
        while not envs.step([2, 3])[2].any():
            pass
        (tmp_path / "saved.pickle").write_bytes(pickle.dumps((options, envs.snapshot(), actions)))
        future = [envs.render(), *map(envs.step, actions)]
    scripts.output_of(RESTORE)
    assert_same(pickle.loads((tmp_path / "future.pickle").read_bytes()), future)
    assert any("episode" in each[4] for each in future[1:])


@pytest.mark.parametrize("task", ["Qbert-v5", "Tetris-v5", "MiniatureGolf-v5"])
def test_games_that_ales_own_state_does_not_bring_back(task):
    with shmvec.make_atari(task, noop_max=0, use_fire_reset=False, **ALONE) as envs:
        envs.reset()
        states, futures = [], []
        for seed in range(2):
            states.append(envs.snapshot())
            futures.append(play(envs, 40, seed))
        for seed in (1, 0):
            if seed:
                envs.reset()
            envs.restore(states[seed])
            assert_same(play(envs, 40, seed), futures[seed])


def test_copies_part_by_a_seed_and_another_game_is_refused():
    options = {"repeat_action_probability": 0.5, "full_action_space": True, **ALONE}
    with shmvec.make_atari("Breakout-v5", 2, **options) as envs:
        envs.reset(seed=0)
        state = envs.snapshot([0])
        for seed in (None, 1):
            envs.restore(state, seed=seed)
            frames = np.array([envs.step([3 + step % 2] * 2)[0] for step in range(20)])
            assert np.array_equal(frames[:, 0], frames[:, 1]) == (seed is None)
    refusal = pytest.raises(shmvec.SnapshotError, match=r"'breakout'.*'pong'")
    with shmvec.make_atari("Pong-v5", **options) as envs, refusal:
        envs.restore(state)


@pytest.mark.parametrize(
    ("task", "options", "text"),
    [
        ("ALE/Pong-v5", {}, "Did you mean 'Pong-v5'"),
        ("SpaceInvadersNoFrameskip-v4", {}, "Did you mean 'SpaceInvaders-v5'"),
        ("CartPole-v1", {}, "make_vec"),
        ("Pong-v5", {"stack_nun": 2}, "stack_nun.*num_workers.*stack_num"),
        ("Pong-v5", {"batch_size": 2}, r"recv\(2\)"),
        ("Pong-v5", {"num_threads": 2, "num_workers": 1}, "only one"),
        ("Pong-v5", {"reward_clip": "no"}, "reward_clip"),
        ("Pong-v5", {"max_episode_steps": None}, "max_episode_steps"),
        ("Pong-v5", {"repeat_action_probability": 25}, "from 0 to 1"),
        ("Pong-v5", {"seed": [1, 2]}, "2 seeds for 4"),
        ("Pong-v5", {"wrappers": [lambda env: TimeLimit(env, 9)], **ALONE}, "max_episode_steps"),
        ("Pong-v5", {"wrappers": [RecordEpisodeStatistics], **ALONE}, "Leave it out"),
        ("Pong-v5", {"mode": 99, **ALONE}, r"no mode=99, only \[0"),
    ],
)
def test_bad_arguments(task, options, text):
    with pytest.raises((TypeError, ValueError), match=text):
        shmvec.make_atari(task, 4, **options)


def test_the_extra_is_imported_late_and_named():
    code = """
        import sys, shmvec
        assert not {"ale_py", "cv2"} & sys.modules.keys()
        for name in ("cv2", "ale_py"):
            sys.modules[name] = None
            try:
                shmvec.make_atari("Pong-v5")
            except ImportError as error:
                print(error.name, "shmvec[atari]" in str(error))
    """
    assert scripts.output_of(code).split() == ["cv2", "True", "ale_py", "True"]


def test_evaluate_gives_whole_games_and_refuses_a_training_pool(tmp_path):
    with shmvec.make_atari("Breakout-v5", noop_max=1) as envs:
        (result,) = shmvec.evaluate(envs, by_the_screen, 1)
    assert result.info["episode"] == {"r": result.episode_return, "l": result.length}
    assert result.info["lives"] == 0
    with shmvec.make_atari("Breakout-v5", **TRAINING) as envs:
        envs.send_reset()  # work in flight is no obstacle
        for attempt in (
            lambda: shmvec.evaluate(envs, by_the_screen, 1, log=tmp_path / "log"),
            lambda: asyncio.run(shmvec.evaluate_async(envs, by_the_screen, 1)),
            lambda: shmvec.evaluate(shmvec.wrappers.NormalizeReward(envs), by_the_screen, 1),
            lambda: shmvec.wrappers.FiniteEpisodes(envs, range(1)),
        ):
            with pytest.raises(ValueError, match="episodic_life=False and reward_clip=False"):
                attempt()
        assert not (tmp_path / "log").exists() and len(envs.recv().env_ids) == 1


class EpisodicLifeEnv(gymnasium.Wrapper):
    """As a script has its own copy of SB3's."""


class ClipRewardEnv(gymnasium.Wrapper):
    pass


def by_lives(env):
    return gymnasium.wrappers.AtariPreprocessing(env, frame_skip=1, terminal_on_life_loss=True)


@pytest.mark.parametrize(
    ("wrappers", "cure"),
    [
        ([by_lives, shmvec.wrappers.Replayable], "with terminal_on_life_loss=False"),
        ([EpisodicLifeEnv, ClipRewardEnv], "no ClipRewardEnv .* no EpisodicLifeEnv"),
        ([lambda env: gymnasium.wrappers.ClipReward(env, -1, 1)], "no ClipReward"),
    ],
)
def test_evaluate_refuses_others_wrappers_for_training(wrappers, cure):
    envs = shmvec.make_vec("ALE/Breakout-v5", wrappers=wrappers, **ALONE)
    with envs, pytest.raises(ValueError, match=cure):
        shmvec.evaluate(envs, by_the_screen, 1)


def test_outside_atari_a_clipped_reward_is_the_users_choice():
    with shmvec.make_vec("CartPole-v1", wrappers=[ClipRewardEnv], **ALONE) as envs:
        assert len(shmvec.evaluate(envs, lambda obs: [0] * len(obs), 1)) == 1
