"""The SB3 adapter, against SB3's own SubprocVecEnv."""

import contextlib
import functools
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import shmvec
from tests.adapters import Impostor, require
from tests.support.compare import assert_same
from tests.support.envs import RAISE, Counter, Faulty, Sampler, Scripted, counters
from tools import reference

sb3 = require("stable_baselines3")
from stable_baselines3.common import vec_env
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from shmvec.adapters.sb3 import SubprocVecEnv, as_vec_env

FACTORIES = {
    "cartpole": functools.partial(gymnasium.make, "CartPole-v1", max_episode_steps=14),
    "hopper": functools.partial(gymnasium.make, "Hopper-v5", max_episode_steps=14),
    "dict": lambda: Sampler(spaces.Dict(a=spaces.Box(0, 1, (2,)), b=spaces.Discrete(4))),
}


def both(factories):
    return SubprocVecEnv(factories, "fork"), vec_env.SubprocVecEnv(factories, "fork")


@pytest.mark.parametrize("name", FACTORIES)
def test_results_equal_sb3s(name):
    ours, theirs = both([FACTORIES[name]] * 3)
    with contextlib.closing(ours), contextlib.closing(theirs):
        assert ours.seed(3) == theirs.seed(3)
        assert_same(ours.reset(), theirs.reset())
        for _ in range(40):
            actions = np.stack([theirs.action_space.sample() for _ in range(3)])
            (*mine, infos), (*expected, expected_infos) = ours.step(actions), theirs.step(actions)
            assert_same([*mine, infos], [*expected, list(expected_infos)])
            assert_same(ours.reset_infos, list(theirs.reset_infos))


@pytest.mark.parametrize(("reward", "dtype"), [(np.float32(1), "float32"), (1, "float64")])
def test_rewards_are_writable_floats(reward, dtype):
    with contextlib.closing(
        SubprocVecEnv([lambda: Scripted(reward=reward)], num_workers=0)
    ) as envs:
        envs.reset()
        assert_same(envs.step([0])[1], np.ones(1, dtype))


def test_a_call_or_a_reset_may_come_between_the_halves_of_a_step():
    with contextlib.closing(SubprocVecEnv(counters(3), "fork")) as envs:
        envs.reset()
        envs.step_async(np.array([4, 5, 6]))
        assert envs.get_attr("steps") == [1, 1, 1]
        assert envs.step_wait()[1].tolist() == [4, 5, 6]
        envs.step_async(np.array([7, 8, 9]))
        assert envs.reset()[:, 1:].tolist() == [[2, 0, 0]] * 3
        assert envs.step(np.array([1, 2, 3]))[0][:, 2:].tolist() == [[1, 1], [1, 2], [1, 3]]


@pytest.mark.parametrize("half", ["step_async", "step_wait"])
def test_step_runs_a_half_that_a_user_has_replaced(half):
    def replacement(self, *args):
        calls.append(self)
        return getattr(SubprocVecEnv, half)(self, *args)

    calls, subclass = [], type("Own", (SubprocVecEnv,), {half: replacement})
    both = [cls(counters(2), num_workers=0) for cls in (subclass, SubprocVecEnv)]
    setattr(both[1], half, functools.partial(replacement, both[1]))
    for envs in both:
        with contextlib.closing(envs):
            envs.reset()
            assert envs.step(np.array([4, 5]))[1].tolist() == [4, 5]
    assert calls == both


def test_attributes_methods_and_options():
    factories = [lambda name=name: gymnasium.Wrapper(Counter(name, 1)) for name in range(3)]
    with contextlib.closing(SubprocVecEnv(factories)) as envs:
        assert isinstance(envs, vec_env.VecEnv)
        envs.seed(1)
        envs.set_options([{"a": 1}, {}, {"a": 3}])
        envs.reset()
        assert envs.get_attr("options", [2, 1, -3, 2]) == [{"a": 3}, None, {"a": 1}, {"a": 3}]
        envs.step([0, 0, 0])
        envs.reset()
        assert envs.get_attr("seeds", 1) == [[2, None, None]]
        envs.set_attr("length", [7], indices=np.array([0]))
        assert envs.get_attr("length") == [[7], 1, 1]
        assert envs.env_method("run", lambda env: env.length, indices=0) == [1]
        assert (envs.has_attr("pid"), envs.has_attr("nothing")) == (True, False)
        with pytest.raises(AttributeError):
            envs.get_attr("nothing")
        assert envs.env_is_wrapped(Monitor) == [False] * 3
        assert envs.env_is_wrapped(gymnasium.Wrapper, [1]) == [True]
    envs.close()


def test_clean_workers_do_not_import_torch():
    with contextlib.closing(SubprocVecEnv(counters(2), "forkserver")) as envs:
        assert envs.env_method("run", lambda _: "torch" in sys.modules) == [False] * 2


def test_a_lost_episode_is_a_timeout():
    with contextlib.closing(SubprocVecEnv(counters(2, Faulty), on_error="restart")) as envs:
        last = envs.reset()
        _, _, dones, infos = envs.step([0, RAISE])
        assert dones.tolist() == [False, True]
        assert infos[1]["TimeLimit.truncated"] and infos[1]["restarted"]
        assert_same(infos[1]["terminal_observation"], last[1])


def made(env_id, cls, count, **options):
    return make_vec_env(
        env_id, count, 0, vec_env_cls=cls, vec_env_kwargs={"start_method": "fork"}, **options
    )


def test_under_sb3s_wrappers():
    def run(cls):
        inner = made(
            "Pendulum-v1", cls, 2, env_kwargs={"max_episode_steps": 5, "render_mode": "rgb_array"}
        )
        with contextlib.closing(
            vec_env.VecFrameStack(vec_env.VecNormalize(vec_env.VecMonitor(inner)), 3)
        ) as envs:
            seen = [envs.reset(), envs.render()]
            for _ in range(12):
                *arrays, infos = envs.step(np.ones((2, 1), np.float32))
                seen += [
                    arrays,
                    infos[0].get("terminal_observation"),
                    infos[0].get("episode", {}).get("r"),
                ]
            return seen

    with pytest.warns(UserWarning, match="Monitor"):
        assert_same(run(SubprocVecEnv), run(vec_env.SubprocVecEnv))


def weights(model):
    return {name: value.numpy() for name, value in model.policy.state_dict().items()}


@pytest.mark.timeout(300)
def test_ppo_learns_cartpole_with_the_very_same_weights():
    def train(cls, **options):
        with contextlib.closing(
            make_vec_env("CartPole-v1", 8, 0, vec_env_cls=cls, **options)
        ) as envs:
            settings = {"n_steps": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98}
            model = sb3.PPO("MlpPolicy", envs, n_epochs=20, learning_rate=1e-3, seed=0, **settings)
            model.learn(20_000)
            return weights(model), evaluate_policy(model, envs, 8)[0]

    ours = train(SubprocVecEnv)
    assert_same(ours, train(vec_env.SubprocVecEnv, vec_env_kwargs={"start_method": "fork"}))
    assert ours[1] > 200


def test_sac_with_vec_normalize_on_pendulum():
    def train(cls):
        with contextlib.closing(vec_env.VecNormalize(made("Pendulum-v1", cls, 2))) as envs:
            model = sb3.SAC(
                "MlpPolicy", envs, seed=0, batch_size=32, policy_kwargs={"net_arch": [32]}
            )
            return weights(model.learn(600)), model.replay_buffer.next_observations[:300]

    assert_same(train(SubprocVecEnv), train(vec_env.SubprocVecEnv))


def test_a_tensor_keeps_its_batch():
    import torch

    from tests.support.envs import Frames

    with contextlib.closing(SubprocVecEnv(counters(4, Frames))) as envs:
        envs.reset()
        kept = [torch.from_numpy(envs.step([0] * 4)[0])[1:] for _ in range(12)]
    assert [each.unique().tolist() for each in kept] == [[step] for step in range(1, 13)]


def test_the_reference():
    reference.check("shmvec.adapters.sb3")


@pytest.mark.parametrize(
    ("space", "actions"),
    [
        (spaces.Tuple([spaces.Discrete(9)] * 2), [(1, 2), (3, 4)]),
        (spaces.Tuple([spaces.Discrete(9)] * 2), np.array([[1, 2], [3, 4]])),
        (spaces.Dict(a=spaces.Discrete(9)), [{"a": 1}, {"a": 2}]),
    ],
)
def test_nested_actions_come_one_for_each_env(space, actions):
    seen = []
    for cls in (SubprocVecEnv, vec_env.DummyVecEnv):
        with contextlib.closing(cls([lambda: Sampler(spaces.Discrete(2), space)] * 2)) as envs:
            envs.reset()
            seen.append([info["action"] for info in envs.step(actions)[3]])
    assert seen[0] == seen[1]


def through_gymnasium(factories):
    return as_vec_env(shmvec.AsyncVectorEnv(factories, autoreset_mode="SameStep"))


@pytest.mark.parametrize("build", [SubprocVecEnv, through_gymnasium])
def test_an_envs_own_info_is_not_taken_for_the_engines(build):
    factories, seen = [functools.partial(Impostor, length=x) for x in (2, 3)], []
    for cls in (build, vec_env.DummyVecEnv):
        with contextlib.closing(cls(factories)) as envs:
            envs.reset()
            seen.append([envs.step(np.array([1, 2])) for _ in range(7)])
    for (*ours, infos), (*theirs, expected) in zip(*seen, strict=True):
        np.testing.assert_equal([ours, infos], [theirs, expected])


def test_frames_may_come_as_one_array():
    class Drawn(gymnasium.vector.SyncVectorEnv):
        def render(self):
            return np.zeros((2, 4, 4, 3), np.uint8)

    with contextlib.closing(as_vec_env(Drawn(counters(2), autoreset_mode="SameStep"))) as envs:
        assert [each.shape for each in envs.get_images()] == [(4, 4, 3)] * 2


def test_as_vec_env_refuses_an_end_without_a_reset_and_a_later_step():
    class Cuts(gymnasium.vector.VectorWrapper):
        def step(self, actions):
            obs, rewards, terminated, truncated, infos = self.env.step(actions)
            return obs, rewards, terminated, ~truncated, infos

    with shmvec.AsyncVectorEnv(counters(2), num_workers=0, autoreset_mode="SameStep") as inner:
        envs = as_vec_env(Cuts(inner))
        envs.reset()
        with pytest.raises(shmvec.ShmvecError, match="ended without a reset"):
            envs.step(np.zeros(2, int))
        with pytest.raises(TypeError, match="cannot replace `step`"):
            inner.step = print


def test_padding_is_refused():
    def model(obs, actions):
        return obs, np.ones(len(obs)), actions

    real = gymnasium.vector.SyncVectorEnv([FACTORIES["cartpole"]] * 2, autoreset_mode="SameStep")
    with contextlib.closing(
        as_vec_env(shmvec.wrappers.ModelRollout(real, model, once=True))
    ) as envs:
        envs.reset()
        assert envs.step(np.array([0, 1]))[2].tolist() == [False, True]
        with pytest.raises(ValueError, match=r"envs \[1\] have no episode left"):
            envs.step(np.array([0, 0]))
