"""`rebuild` and `rebuild_every` through the adapters."""

import functools

import numpy as np
import pytest

import shmvec
from tests.adapters import require
from tests.support.rebuilding import EPISODE, TASK, Task, assert_follows, tasks


def test_sb3(caplog):
    require("stable_baselines3")
    from shmvec.adapters.sb3 import SubprocVecEnv

    envs = SubprocVecEnv(tasks(1), rebuild_every=2)
    try:
        envs.seed(3)
        seen = [(envs.reset()[0], envs.reset_infos[0]["pid"])]
        for _ in range(10):
            obs, rewards, dones, (info,) = envs.step(np.ones(1, int))
            assert rewards[0] == 1 and "restarted" not in info
            seen += [(info["terminal_observation"], info["pid"])] if dones[0] else []
            seen.append((obs[0], (envs.reset_infos[0] if dones[0] else info)["pid"]))
        assert_follows(seen, 0, 2, 3)
        envs.rebuild([0], [functools.partial(Task, 7)])
        envs.env_method("set_level", 1)
        assert not caplog.text and [envs.reset()[0, TASK] for _ in range(3)] == [7] * 3
        assert "env_method('set_level') are lost" in caplog.text
    finally:
        envs.close()


def test_envpool():
    from shmvec.adapters import envpool

    envs = envpool.make_gymnasium(tasks(1)[0], seed=3, rebuild_every=2)
    rows = [envs.reset(), *(envs.step(np.ones(1, int)) for _ in range(14))]
    envs.close()
    assert_follows([(row[0][0], row[-1]["pid"][0]) for row in rows], 0, 2, 3)


def test_tianshou():
    require("tianshou")
    from shmvec.adapters.tianshou import SubprocVectorEnv

    envs = SubprocVectorEnv(tasks(1), rebuild_every=2)
    try:
        pids = [envs.reset()[1][0]["pid"] for _ in range(5)]
    finally:
        envs.close()
    assert [pids.index(each) for each in pids] == [0, 0, 2, 2, 4]


def test_atari_is_rebuilt_between_games_and_not_between_lives():
    require("ale_py")
    with shmvec.make_atari("Breakout-v5", 1, seed=0, episodic_life=True, rebuild_every=1) as envs:
        envs.reset()
        pid, lives = envs.stats().pids[0], 0
        while "episode" not in (row := envs.step([1]))[4]:
            lives += row[2][0]
        assert lives == 4 and envs.stats().pids[0] == pid
        envs.step([1])
        assert envs.stats().pids[0] != pid


def test_games():
    require("pettingzoo")
    from pettingzoo.classic import rps_v2, tictactoe_v3

    from shmvec.adapters.pettingzoo import JointVectorEnv, ParallelVectorEnv, TurnVectorEnv

    short = functools.partial(rps_v2.parallel_env, max_cycles=1)
    with JointVectorEnv([rps_v2.parallel_env], rebuild_every=1) as envs:
        envs.rebuild(0, [short])
        envs.reset(seed=0)
        pid, moves = envs.stats().pids[0], {"player_0": [0], "player_1": [1]}
        assert [envs.step(moves)[1].tolist() for _ in range(3)] == [[[-1, 1]], [[0, 0]], [[-1, 1]]]
        assert envs.stats().pids[0] != pid
    with ParallelVectorEnv([rps_v2.parallel_env] * 2) as envs:
        envs.rebuild([2, 3], [short])
        envs.reset(seed=0)
        assert envs.step([0] * 4)[3].tolist() == [False, False, True, True]
    with TurnVectorEnv([tictactoe_v3.env]) as envs, pytest.raises(ValueError, match="agents"):
        envs.rebuild(0, [rps_v2.env])


def test_a_torch_policy_with_memory_goes_on_in_the_next_worker():
    torch = require("torch")

    def policy(obs, memory):
        return shmvec.Decision(torch.ones(1).long(), {"noise": torch.rand(1)}, memory + 1)

    with shmvec.AsyncVectorEnv(tasks(1), rebuild_every=1) as envs:
        collector = shmvec.Collector(envs, policy, memory=torch.zeros(()), in_workers=True, seed=0)
        rollout = collector.collect(5)
    assert rollout.memory.ravel().tolist() == [0, 1] * 3 and (rollout.obs[..., EPISODE] == 1).all()
    assert len(set(rollout.extras["noise"].ravel().tolist())) == 5
