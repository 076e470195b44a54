"""The adapters, and shmvec with a trainer in the loop."""

import contextlib
import importlib
import statistics
import sys
import time
from functools import partial

import gymnasium
import pytest

import shmvec
from benchmarks import peers
from benchmarks.envs import cartpole
from benchmarks.test_releases import checkout, imported
from benchmarks.workloads import WORKLOADS
from shmvec._base.machine import usable_cores
from shmvec._bench import subjects
from shmvec._bench.measure import timed
from tests.adapters import require

torch = require("torch")
CARTPOLE_64 = WORKLOADS["cartpole-64"]
SB3_CLASSES = ("shmvec", "SubprocVecEnv", "DummyVecEnv")


def test_sb3_adapter(race):
    ratio = race({name: partial(peers.sb3, CARTPOLE_64, name) for name in SB3_CLASSES})
    assert ratio("shmvec", "DummyVecEnv") > 1
    assert ratio("shmvec", "SubprocVecEnv") >= 8


def test_sb3_adapter_against_our_own_class(race):
    own = partial(subjects.shmvec_subject, CARTPOLE_64)
    ratio = race({"adapter": partial(peers.sb3, CARTPOLE_64, "shmvec"), "class": own})
    assert ratio("adapter", "class") >= 0.85


def test_tianshou_adapter(race):
    entrants = {
        name: partial(peers.tianshou, CARTPOLE_64, name)
        for name in ("SubprocVectorEnv", "DummyVectorEnv")
    }
    ratio = race(
        entrants | {"shmvec": partial(peers.tianshou, CARTPOLE_64, "SubprocVectorEnv", True)}
    )
    assert ratio("shmvec", "DummyVectorEnv") > 1
    assert ratio("shmvec", "SubprocVectorEnv") >= 8


THREADS = pytest.mark.parametrize("threads", [None, 1], ids=["default threads", "one thread"])
CHEETAH_16 = WORKLOADS["cheetah-16"]
OURS_AND_SYNC = shmvec.AsyncVectorEnv, gymnasium.vector.SyncVectorEnv


def with_threads(threads, subject):
    if threads is not None:
        torch.set_num_threads(threads)
    return subject()


def mlp(inputs, width, outputs):
    linear, tanh = torch.nn.Linear, torch.nn.Tanh
    layers = linear(inputs, width), tanh(), linear(width, width), tanh(), linear(width, outputs)
    return torch.nn.Sequential(*layers)


def with_torch_policy(cls, workload, width=64, samples=False):
    with contextlib.closing(cls(workload.factories)) as envs:
        obs, outputs = envs.reset(seed=0)[0], envs.single_action_space.shape
        network = mlp(obs.shape[1], width, max((2, *outputs)))

        def choose(output):
            if not samples:
                return output if outputs else output.argmax(1)
            if outputs:
                return torch.distributions.Normal(output, 0.5).sample()
            return torch.distributions.Categorical(logits=output).sample()

        @torch.no_grad()
        def step(_):
            nonlocal obs
            obs = envs.step(choose(network(torch.as_tensor(obs, dtype=torch.float32))).numpy())[0]

        yield subjects.holding(step, iter(int, 1), envs.num_envs)


def test_a_wide_policy_on_default_threads(race):
    ours, sync = (partial(with_torch_policy, cls, CHEETAH_16, 256, True) for cls in OURS_AND_SYNC)
    ratio = race({"shmvec": ours, "sync": sync, "one thread": partial(with_threads, 1, ours)})
    against_sync, against_one = ratio("shmvec", "sync"), ratio("shmvec", "one thread")
    assert against_sync >= 1.1 and against_one >= 0.8


def released_pool(folder, factories):
    return imported(folder).AsyncVectorEnv(factories)


def test_tiny_steps_with_a_policy_keep_their_speed(race):
    classes = {"now": shmvec.AsyncVectorEnv, "0.3.0": partial(released_pool, checkout("0.3.0"))}
    loop = partial(with_torch_policy, workload=WORKLOADS["cartpole-8"], samples=True)
    assert race({name: partial(loop, cls) for name, cls in classes.items()})("now", "0.3.0") >= 1


def learning_after_steps(cls):
    """Only the learning is timed. Its many small operations would show threads that sleep."""
    network, batch = mlp(17, 256, 6), torch.ones(64, 17)
    optimizer = torch.optim.Adam(network.parameters())

    def learn():
        optimizer.zero_grad()
        network(batch).sin().mean().backward()
        optimizer.step()
        return 1

    def run(seconds):
        turns = [(act(seconds / 40), timed(learn)(seconds / 10)) for _ in range(10)]
        return statistics.harmonic_mean(rate for _, rate in turns)

    with contextlib.contextmanager(with_torch_policy)(cls, CHEETAH_16, 256, True) as act:
        yield run


def test_learning_keeps_its_speed(race):
    ours, sync = (partial(learning_after_steps, cls) for cls in OURS_AND_SYNC)
    assert race({"shmvec": ours, "sync": sync})("shmvec", "sync") >= 0.95


@pytest.mark.parametrize("name", ["cartpole-8", "cartpole-64", "cheetah-16"])
@THREADS
def test_a_torch_policy_in_the_loop(name, threads, race):
    classes = {
        "shmvec": shmvec.AsyncVectorEnv,
        "sync": gymnasium.vector.SyncVectorEnv,
        "async": partial(gymnasium.vector.AsyncVectorEnv, context="fork"),
    }
    ratio = race(
        {
            each: partial(with_threads, threads, partial(with_torch_policy, cls, WORKLOADS[name]))
            for each, cls in classes.items()
        }
    )
    is_too_short = threads is None and name == "cartpole-8"  # to pay for parking torch's threads
    assert (ratio("shmvec", "sync") >= 1 or is_too_short) and ratio("shmvec", "async") >= 1


def ppo(name, size):
    from stable_baselines3 import PPO

    def run(_):
        started = time.perf_counter()
        model.learn(2048, reset_num_timesteps=False)
        return 2048 / (time.perf_counter() - started)

    with contextlib.closing(peers.sb3_class(name)([cartpole] * size)) as envs:
        model = PPO("MlpPolicy", envs, n_steps=2048 // size, batch_size=256, n_epochs=4, seed=0)
        yield run


@pytest.mark.parametrize("size", [8, 64])
@THREADS
def test_sb3_ppo_end_to_end(size, threads, race):
    ratio = race(
        {name: partial(with_threads, threads, partial(ppo, name, size)) for name in SB3_CLASSES}
    )
    ratio("shmvec", "DummyVecEnv")  # nearly all of either's time is PPO's own
    assert ratio("shmvec", "SubprocVecEnv") >= 1


def ppo_as_tuned(name, task):
    """One rollout and its learning in each turn, in the proportions of SB3's own settings."""
    from stable_baselines3 import PPO
    from stable_baselines3.common import env_util, vec_env

    cls = peers.sb3_class(name)
    if task == "Pong":
        envs = env_util.make_atari_env("ale_py:PongNoFrameskip-v4", 8, 0, vec_env_cls=cls)
        envs, policy, steps, batch = vec_env.VecFrameStack(envs, 4), "CnnPolicy", 16, 128
    else:
        envs = env_util.make_vec_env("LunarLander-v3", 16, 0, vec_env_cls=cls)
        policy, steps, batch = "MlpPolicy", 64, 64

    def iterate():
        model.learn(steps * envs.num_envs, reset_num_timesteps=False)
        return steps * envs.num_envs

    with contextlib.closing(envs):
        assert name != "shmvec" or len(envs.unwrapped.stats().pids) <= usable_cores()
        model = PPO(policy, envs, n_steps=steps, batch_size=batch, n_epochs=4, seed=0)
        yield timed(iterate)


@pytest.mark.parametrize(("task", "rounds", "bar"), [("LunarLander", 15, 1.0), ("Pong", 9, 1.05)])
def test_sb3_ppo_on_default_threads(task, rounds, bar, race):
    entrants = {name: partial(ppo_as_tuned, name, task) for name in ("shmvec", "DummyVecEnv")}
    assert race(entrants, rounds)("shmvec", "DummyVecEnv") >= bar
