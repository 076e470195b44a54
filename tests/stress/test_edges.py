"""Faults at the edges: the first and last requests of a rollout, a rebuild, and a refusal."""

import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import shmvec
from shmvec.wrappers import BatchWrapper
from tests.support.envs import KILL, RAISE, Counter, Faulty, counters, misbehave
from tests.support.rollouts import FailsOnce, zeros

RESTART = {"num_workers": 1, "on_error": "restart"}


def once(what):
    if not Path("failed").exists():
        Path("failed").touch()
        misbehave(what)


class DiesInItsSecondReset(Counter):
    def reset(self, **kwargs):
        if self.episode:
            once(KILL)
        return super().reset(**kwargs)


def test_a_kill_in_the_last_reset_leaves_a_neighbour_its_last_observation():
    with shmvec.AsyncVectorEnv([DiesInItsSecondReset, lambda: Counter(1, 99)], **RESTART) as envs:
        collector = shmvec.Collector(envs, zeros, in_workers=True)
        assert collector.collect(3).valid.all()
        rollout = collector.collect(2)
    assert rollout.valid.tolist() == [[False, False], [True, True]]
    assert rollout.final_obs.tolist() == rollout.obs[0].tolist() == [[0, 1, 3, 0], [1, 1, 3, 0]]


class WritesInPlace(gymnasium.Env):
    observation_space, action_space = spaces.Box(-9, 9, (20000,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.frame = np.ones(20000, np.float32)
        return self.frame, {}

    def step(self, action):
        self.frame[:] = -9
        once(RAISE)
        return self.frame, 0.0, False, False, {}


def test_a_crash_in_the_first_step_shows_no_half_written_frame():
    with shmvec.AsyncVectorEnv([WritesInPlace], **RESTART) as envs:
        rollout = shmvec.Collector(envs, zeros, in_workers=True).collect(2)
    assert rollout.final_obs.shape == (1, 20000) and (rollout.final_obs == 1).all()


def test_actions_stay_the_policys_when_a_wrapper_changes_them_in_place(tmp_path):
    class Doubles(BatchWrapper):
        def process_actions(self, actions, env_ids):
            actions *= 2
            return actions

    factories = counters(2, FailsOnce, what=RAISE, folder=tmp_path)
    with Doubles(shmvec.AsyncVectorEnv(factories, **RESTART)) as envs:
        rollout = shmvec.Collector(envs, lambda obs: zeros(obs) + 1, in_workers=True).collect(5)
    assert not rollout.valid.all()
    assert (rollout.actions == 1).all() and (rollout.rewards[rollout.valid] == 2).all()


def test_an_info_whose_class_went_with_the_worker_does_not_stop_a_rebuild(tmp_path, monkeypatch):
    (tmp_path / "hidden").mkdir()
    (tmp_path / "hidden/simulator.py").write_text("class Note: pass")

    def make():
        sys.path.insert(0, str(tmp_path / "hidden"))
        import simulator

        class Noting(Faulty):
            def step(self, action):
                return *super().step(action)[:4], {"note": simulator.Note()}

        return Noting()

    with shmvec.AsyncVectorEnv([make], **RESTART) as envs:
        monkeypatch.syspath_prepend(tmp_path / "hidden")
        envs.reset()
        steps = [envs.step([action])[0][0, 2] for action in (0, KILL, 0, 0)]
    sys.modules.pop("simulator")
    assert steps == [1, 1, 0, 1]


def test_a_refused_reset_of_shards_changes_nothing():
    shard = lambda: gymnasium.vector.SyncVectorEnv(counters(2))  # noqa: E731
    with shmvec.ShardedVectorEnv([shard] * 2, num_workers=0) as envs:
        envs.reset()
        envs.reset_async()
        with pytest.raises(gymnasium.error.AlreadyPendingCallError):
            envs.reset(options={"reset_mask": np.arange(4) == 0})
        assert "restarted" not in envs.reset_wait()[1]
