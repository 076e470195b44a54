"""SB3 reports the envs' own rewards, also through shmvec's normaliser."""

import numpy as np

import shmvec
from shmvec.wrappers import NormalizeReward, RecordEpisodeStatistics
from tests.adapters import require
from tests.support.envs import counters


class Model:
    def predict(self, obs, **_):
        return np.full(len(obs), 4), None


def test_evaluate_policy():
    evaluate_policy = require("stable_baselines3.common.evaluation").evaluate_policy
    from shmvec.adapters.sb3 import as_vec_env

    pool = shmvec.AsyncVectorEnv(counters(2), num_workers=0, autoreset_mode="SameStep")
    with NormalizeReward(RecordEpisodeStatistics(pool)) as envs:
        assert evaluate_policy(Model(), as_vec_env(envs), 4) == (20, 0)


def test_evaluate_policy_with_a_monitor_inside_the_envs():
    evaluate_policy = require("stable_baselines3.common.evaluation").evaluate_policy
    from stable_baselines3.common.monitor import Monitor

    from shmvec.adapters.sb3 import as_vec_env

    factories = [lambda make=make: Monitor(make()) for make in counters(2)]
    pool = shmvec.AsyncVectorEnv(factories, num_workers=0, autoreset_mode="SameStep")
    with NormalizeReward(pool) as envs:
        assert evaluate_policy(Model(), as_vec_env(envs), 4) == (20, 0)
