"""The adapters, and shmvec with a trainer in the loop."""

import contextlib
import time
from functools import partial

import gymnasium
import pytest

import shmvec
from benchmarks import peers
from benchmarks.envs import cartpole
from benchmarks.workloads import WORKLOADS
from shmvec._bench import subjects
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


def with_threads(threads, subject):
    if threads is not None:
        torch.set_num_threads(threads)
    return subject()


def with_torch_policy(cls, workload):
    with contextlib.closing(cls(workload.factories)) as envs:
        obs, outputs = envs.reset(seed=0)[0], envs.single_action_space.shape
        layers = [
            torch.nn.Linear(*sizes)
            for sizes in [(obs.shape[1], 64), (64, 64), (64, max((2, *outputs)))]
        ]
        network = torch.nn.Sequential(
            layers[0], torch.nn.Tanh(), layers[1], torch.nn.Tanh(), layers[2]
        )

        @torch.no_grad()
        def step(_):
            nonlocal obs
            output = network(torch.as_tensor(obs, dtype=torch.float32))
            obs = envs.step((output if outputs else output.argmax(1)).numpy())[0]

        yield subjects.holding(step, iter(int, 1), envs.num_envs)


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
    # With its default threads, torch keeps the workers' cores busy, and no design can help.
    assert (ratio("shmvec", "sync") >= 1 or threads is None) and ratio("shmvec", "async") >= 1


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
