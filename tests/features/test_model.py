"""Model-based stepping."""

import asyncio

import gymnasium
import numpy as np
import pytest
from gymnasium import error, spaces
from gymnasium.vector import SyncVectorEnv
from numpy.testing import assert_allclose

import shmvec
from shmvec.wrappers import (
    FiniteEpisodes,
    ModelRollout,
    NormalizeObservation,
    NormalizeReward,
    RecordEpisodeStatistics,
    RecordTransitions,
)
from tests.support.envs import Counter, Sampler, counters

MODES = ["NextStep", "SameStep", "Disabled"]


def true_dynamics(env_id):
    env = gymnasium.make(env_id).unwrapped
    env.reset()

    def model(obs, actions):
        rows = []
        for row, action in zip(obs.astype(float), actions, strict=True):
            env.state = row if len(row) == 4 else np.array([np.arctan2(row[1], row[0]), row[2]])
            env.steps_beyond_terminated = None
            rows.append(env.step(action)[:3])
        return tuple(map(np.array, zip(*rows, strict=True)))

    return model


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.parametrize("inner", [SyncVectorEnv, shmvec.AsyncVectorEnv])
def test_the_true_dynamics_reproduce_the_env(env_id, mode, inner):
    factories = [lambda: gymnasium.make(env_id, max_episode_steps=18)] * 3
    real = SyncVectorEnv(factories, autoreset_mode=mode)
    options = {} if inner is SyncVectorEnv else {"context": "fork"}
    with ModelRollout(
        inner(factories, autoreset_mode=mode, **options), true_dynamics(env_id)
    ) as envs:
        assert_allclose(envs.reset(seed=4)[0], real.reset(seed=4)[0])
        real.action_space.seed(0)
        ends = 0
        for _ in range(70):
            actions = real.action_space.sample()
            ours, theirs = envs.step(actions), real.step(actions)
            for one, other in zip(ours[:4], theirs[:4], strict=True):
                assert_allclose(one, other, atol=1e-3)
                assert one.dtype == other.dtype
            done = theirs[2] | theirs[3]
            ends += done.sum()
            if done.any() and mode == "SameStep":
                assert_allclose(
                    *(np.stack(each[4]["final_obs"][done]) for each in (ours, theirs)), atol=1e-3
                )
            if done.any() and mode == "Disabled":
                assert_allclose(
                    *(each.reset(options={"reset_mask": done})[0] for each in (envs, real)),
                    atol=1e-3,
                )
        assert ends >= 9
        assert envs.get_attr("_elapsed_steps") == (0, 0, 0)


def add_one(obs, actions):
    obs += 1
    return obs, np.ones(len(obs))


def rollout(model=add_one, size=2, env=Counter, **options):
    return ModelRollout(shmvec.AsyncVectorEnv(counters(size, env), num_workers=0), model, **options)


def test_branched_rollouts_under_other_wrappers():
    calls = []
    inner = rollout(lambda obs, actions: calls.append(len(obs)) or add_one(obs, actions), horizon=2)
    starts = np.arange(4096 * 4.0).reshape(-1, 4)
    with RecordEpisodeStatistics(NormalizeReward(NormalizeObservation(inner))) as envs:
        assert envs.reset(options={"start_obs": starts})[0] in envs.observation_space
        envs.step(envs.action_space.sample())
        _, _, terminated, truncated, infos = envs.step(envs.action_space.sample())
        assert truncated.all() and not terminated.any() and (infos["episode"]["l"] == 2).all()
        assert (inner.step(envs.action_space.sample())[0] == starts).all()
        assert (calls, envs.get_attr("episode")) == ([4096] * 3, (0, 0))
        assert envs.reset()[0].shape == envs.observation_space.shape == (2, 4)


def test_returned_rows_never_alias_the_state_or_the_models_buffer():
    buffer, starts = np.zeros((2, 4)), np.zeros((2, 4))

    def model(obs, actions):
        return np.add(obs, 1, out=buffer), buffer[:, 0]

    with rollout(model) as envs:
        envs.reset(options={"start_obs": starts})[0][...] = starts[...] = 50
        first, rewards, *_ = envs.step([0, 0])
        envs.step([0, 0])[0][...] = 50
        assert (first == 1).all() and (rewards == 1).all() and (envs.step([0, 0])[0] == 3).all()


def test_ensembles_are_seeded_and_models_can_be_swapped():
    members = [lambda obs, _, step=step: (obs + step, obs[:, 0]) for step in range(3)]
    with rollout(members) as envs:

        def draw(seed):
            envs.reset(seed=seed, options={"start_obs": np.arange(300.0).repeat(4).reshape(-1, 4)})
            obs, rewards, *_, infos = envs.step([0] * 300)
            assert (obs[:, 0] - rewards == infos["member"]).all() and (rewards == range(300)).all()
            return infos["member"].tolist()

        assert draw(1) == draw(1) != draw(2)
        assert set(draw(1)) == {0, 1, 2}
        envs.model = lambda obs, _: (obs * 0, obs[:, 0])
        assert not envs.step([0] * 300)[0].any()
        with pytest.raises(TypeError, match="model"):
            envs.model = []


class RowRules(Counter):
    def reward(self, obs, action, next_obs):
        return 100 * self.name + action + next_obs[2] - obs[2]

    def done(self, next_obs):
        return next_obs[0] > 2


class BatchRules(Counter):
    def reward(self, obs, action, next_obs):
        return 100 * self.name + action + next_obs[:, 2] - obs[:, 2]

    def done(self, next_obs):
        return next_obs[:, 0] > 2


@pytest.mark.parametrize("rules", [RowRules, BatchRules])
@pytest.mark.parametrize(
    "inner", [SyncVectorEnv, gymnasium.vector.AsyncVectorEnv, shmvec.AsyncVectorEnv]
)
def test_each_envs_own_rules_are_found_through_its_wrappers(rules, inner):
    def make(name):
        return gymnasium.wrappers.TimeLimit(
            gymnasium.wrappers.ClipReward(rules(name), 0, 1), 1 + name
        )

    factories = [lambda name=name: make(name) for name in range(2)]
    options = {} if inner is SyncVectorEnv else {"context": "fork", "shared_memory": False}
    with ModelRollout(inner(factories, **options), lambda obs, _: obs + 1) as envs:
        envs.reset(options={"start_obs": np.arange(8.0).repeat(4).reshape(-1, 4)})
        _, rewards, terminated, truncated, _ = envs.step(np.arange(8))
        assert rewards.tolist() == [1, 102, 3, 104, 5, 106, 7, 108]
        assert terminated.tolist() == [False] * 2 + [True] * 6
        assert truncated.tolist() == [True, False] * 4


def test_start_obs_passes_through_a_wrapper_in_first_k():
    starts = np.arange(5.0).repeat(4).reshape(-1, 4)
    with RecordTransitions(rollout()) as envs:
        envs.send_reset(options={"start_obs": starts})
        assert envs.recv().obs.tolist() == starts.tolist()
        envs.send_reset([3], options={"start_obs": starts[:1] + 10})
        envs.recv()
        envs.send([0, 0], [4, 3])
        envs.recv()
        steps = envs.take()
    assert (steps.obs[:, 0].tolist(), steps.next_obs[:, 0].tolist()) == ([4, 10], [5, 11])


def test_given_functions_come_first_then_the_model():
    rules = {
        "reward_fn": lambda obs, _, after: (after - obs).sum(1),
        "termination_fn": lambda obs: obs[:, 0] < 2,
    }
    for options, expected in [(rules, ([4, 4], [True, False])), ({}, ([1, 1], [False, False]))]:
        with rollout(env=RowRules, **options) as envs:
            envs.reset()
            _, rewards, terminated, *_ = envs.step([5, 5])
            assert (rewards.tolist(), terminated.tolist()) == expected


def test_one_hot_and_clip():
    seen = []

    def model(obs, actions):
        seen.append(actions)
        return obs + 1e12, np.zeros(2)

    for clip, top in [(True, 1e9), (5, 5), ((0, np.full(4, 7)), 7)]:
        with rollout(model, one_hot=True, clip=clip) as envs:
            envs.reset()
            assert (envs.step([0, 2])[0] == top).all()
            with pytest.raises(ValueError, match="one_hot"):
                envs.step([0, 1000])
    assert seen[0].tolist() == np.eye(1000)[[0, 2]].tolist()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("where", [0, 1], ids=["obs", "reward"])
def test_a_non_finite_prediction_ends_only_its_row(bad, where):
    def model(obs, actions):
        output = add_one(obs, actions)
        output[where][actions == 1] = bad
        return output

    with rollout(model, clip=True) as envs:
        start = envs.reset()[0]
        obs, rewards, terminated, truncated, infos = envs.step([0, 1])
        assert obs.tolist() == [(start[0] + 1).tolist(), start[1].tolist()]
        assert infos["non_finite"].tolist() == truncated.tolist() == [False, True]
        assert (rewards.tolist(), terminated.any()) == ([1, 0], False)
        obs, *_, infos = envs.step([0, 1])
        assert obs[1].tolist() == [1, 2, 0, 0] and "non_finite" not in infos


@pytest.mark.parametrize(
    ("model", "complaint"),
    [
        (lambda obs, _: obs, "no source of reward"),
        (lambda obs, _: (obs[0], obs[:, 0]), r"shape \(4,\).*\(2, 4\)"),
        (lambda obs, _: (obs, obs), "rewards"),
        (lambda obs, _: None, "prediction"),
    ],
)
def test_bad_predictions_change_nothing(model, complaint):
    with rollout(model) as envs:
        with pytest.raises(error.ResetNeeded):
            envs.step([0, 0])
        start = envs.reset()[0]
        with pytest.raises(ValueError, match=complaint):
            envs.step([0, 0])
        with pytest.raises(ValueError, match="start_obs"):
            envs.reset(options={"start_obs": np.zeros(4)})
        envs.model = add_one
        assert (envs.step([0, 0])[0] == start + 1).all()


def test_nested_observations():
    space = spaces.Tuple([spaces.Box(0, 9, (2,)), spaces.Dict(level=spaces.Discrete(9))])

    def model(obs, actions):
        return (obs[0] * 0, {"level": actions.astype(float)}), actions

    with ModelRollout(SyncVectorEnv([lambda: Sampler(space)] * 2), model) as envs:
        envs.reset()
        obs = envs.step([1, 0])[0]
        assert obs in envs.observation_space and obs[1]["level"].tolist() == [1, 0]


def test_first_k_and_evaluate():
    with rollout(size=3, horizon=2) as envs:
        envs.send_reset([2, 0], seed=5)
        assert envs.recv(1).env_ids.tolist() == [2]
        envs.send([0], [2])
        with pytest.raises(ValueError, match="in flight"):
            envs.send([0], [2])
        batch = envs.recv()
        assert (batch.env_ids.tolist(), batch.first.tolist()) == ([0, 2], [True, False])
        assert batch.obs[:, [0, 2]].tolist() == [[0, 0], [3, 1]]
        assert [
            each.episode_return for each in shmvec.evaluate(envs, lambda obs: [0] * len(obs), 7)
        ] == [2] * 7


def test_stacks_that_cannot_work_are_refused():
    with shmvec.AsyncVectorEnv(counters(2, RowRules), num_workers=0) as inner:
        for wrapped in (
            NormalizeReward(inner),
            FiniteEpisodes(inner, [1]),
            NormalizeObservation(inner),
        ):
            with pytest.raises(ValueError, match="on top"):
                ModelRollout(wrapped, add_one)


class Goals(RowRules):
    scale = 1

    def reset(self, *, seed=None, options=None):
        self.goal = seed
        return super().reset(seed=seed)

    def reward(self, obs, action, next_obs):
        return self.scale * self.goal / int(action)


@pytest.mark.parametrize(
    "inner", [SyncVectorEnv, gymnasium.vector.AsyncVectorEnv, shmvec.AsyncVectorEnv]
)
def test_the_real_envs_answer_with_their_present_state(inner):
    options = {} if inner is SyncVectorEnv else {"context": "fork", "shared_memory": False}
    with ModelRollout(real := inner(counters(2, Goals), **options), lambda obs, _: obs) as envs:
        envs.reset(seed=3)
        envs.set_attr("scale", [10, 100])
        assert envs.step(np.array([1, 1]))[1].tolist() == [30, 400]
        with pytest.raises(ZeroDivisionError):
            envs.step(np.array([1, 0]))
        real.set_attr("scale", 2)
        assert envs.step(np.array([1, 1]))[1].tolist() == [6, 8]


def test_a_model_over_gymnasiums_envs_serves_first_k_and_ready():
    async def main(envs):
        waiting = asyncio.create_task(envs.ready(1))
        await asyncio.sleep(0.01)
        envs.send([1], [1])
        await waiting
        return envs.recv()

    real = gymnasium.make_vec("CartPole-v1", 2, vectorization_mode="sync")
    with ModelRollout(real, true_dynamics("CartPole-v1")) as envs:
        envs.reset(seed=0)
        batch = asyncio.run(main(envs))
        real.reset(seed=0)
        assert batch.env_ids.tolist() == [1]
        assert_allclose(batch.obs[0], real.step([1, 1])[0][1], atol=1e-6)


def test_an_evaluation_of_an_ensemble_repeats_for_a_seed():
    def returns(seed, size=3):
        members = [lambda obs, _, pay=pay: (obs, np.full(len(obs), pay)) for pay in (0.0, 1.0)]
        with ModelRollout(shmvec.make_vec("CartPole-v1", size), members, horizon=40) as envs:
            results = shmvec.evaluate(envs, lambda obs: np.zeros(len(obs), int), 8, seed=seed)
        return [each.episode_return for each in results]

    assert returns(0) == returns(0, 5) != returns(100)
