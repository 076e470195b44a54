"""What a `ModelRollout` is told after its construction takes effect, or is refused."""

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

import shmvec
from shmvec.wrappers import FiniteEpisodes, ModelRollout, NormalizeObservation, RecordTransitions
from tests.features.test_model_once import FUSES, LENGTHS, STARTS, Fuse, burn, imagined, zeros


def stand(obs, actions):
    return obs, np.ones(len(obs))


def cartpoles(**options):
    return ModelRollout(shmvec.make_vec("CartPole-v1", 2, num_workers=0), stand, **options)


def scores(envs, **options):
    return {(x.length, x.episode_return) for x in shmvec.evaluate(envs, zeros, 3, **options)}


@pytest.mark.parametrize("once", [False, True])
@pytest.mark.parametrize("shape", [(3,), (1, 3)])
def test_each_sample_has_its_own_start(once, shape):
    def to_reset(state):
        return {"options": {"start_obs": state.reshape(shape)}}

    with imagined(size=3, once=once) as envs:
        results = shmvec.evaluate(envs, zeros, STARTS[::-1], to_reset=to_reset)[::-1]
        assert [x.episode_return for x in results] == [(1 + x) * n for x, n in enumerate(LENGTHS)]
    with FiniteEpisodes(imagined(size=2), STARTS[4:], to_reset=to_reset) as envs:
        assert envs.reset()[0].tolist() == STARTS[4:6].tolist()


def test_a_batch_of_starts_for_one_episode_is_refused():
    with FiniteEpisodes(imagined(), FUSES) as envs, pytest.raises(ValueError, match="has 7 rows"):
        envs.reset(options={"start_obs": STARTS})


def test_assigned_settings_take_effect():
    with cartpoles(horizon=1) as envs:
        envs.horizon += 4
        assert scores(envs) == {(5, 5)}
        envs.reward_fn = lambda obs, *_: np.full(len(obs), 2)
        assert scores(envs) == {(5, 10)}
        envs.termination_fn = lambda obs: np.ones(len(obs))
        assert scores(envs) == {(1, 2)}
        envs.horizon = envs.reward_fn = envs.termination_fn = None
        assert scores(envs) == {(500, 500)}


def test_a_snapshot_keeps_the_horizon():
    def shards(horizon):
        def shard():
            return ModelRollout(SyncVectorEnv([Fuse]), burn, horizon=horizon)

        return shmvec.ShardedVectorEnv([shard], num_workers=0, self_contained=True)

    with shards(1) as envs, shards(4) as others:
        envs.reset(seed=0)
        others.restore(envs.snapshot())
        assert others.step(zeros([0]))[3].all()


def test_what_cannot_take_effect_is_refused():
    with RecordTransitions(inner := cartpoles(horizon=2)) as envs:
        for name, value in {"model": burn, "horizon": 3}.items():
            with pytest.raises(TypeError, match=rf"assign to `envs\.env\.{name}`"):
                setattr(envs, name, value)
        for name, value in {"once": True, "horizon": 0, "reward_fn": 3}.items():
            with pytest.raises((TypeError, ValueError), match=name):
                setattr(inner, name, value)
        assert inner.horizon == 2 and scores(inner) == {(2, 2)}


def test_the_envs_methods_never_get_normalised_observations():
    real = NormalizeObservation(shmvec.AsyncVectorEnv([Fuse], num_workers=0))
    envs = ModelRollout(real, burn, reward_fn=zeros, termination_fn=zeros)
    with envs, pytest.raises(ValueError, match="normalised"):
        envs.reward_fn = None


def test_rebuilt_envs_bring_their_time_limit_and_methods():
    def short():
        return gymnasium.make("CartPole-v1", max_episode_steps=5)

    def ending():
        (env := short()).done = lambda next_obs: True
        return env

    with cartpoles() as envs:
        envs.rebuild(None, [short] * 2)
        assert scores(envs) == {(5, 5)}
        envs.env.rebuild(None, [ending] * 2)
        assert scores(envs) == {(1, 1)}


def test_a_log_knows_the_horizon():
    with cartpoles(horizon=3) as envs:
        assert scores(envs, log="log") == {(3, 3)}
        envs.horizon = 9
        with pytest.raises(ValueError, match="horizon 3, but this one has 9"):
            scores(envs, log="log")
    with cartpoles(horizon=np.int64(3)) as envs:
        assert scores(envs, log="log") == {(3, 3)}
