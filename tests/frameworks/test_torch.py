"""torch's datasets and modules in the wrappers."""

import os

import numpy as np
import pytest

import shmvec
from shmvec.wrappers import ModelRollout
from tests import scripts
from tests.frameworks import require
from tests.wrappers.test_finite import expected_results, pool, zeros

torch = require("torch")


class Mapped(torch.utils.data.Dataset):
    def __len__(self):
        return 7

    def __getitem__(self, index):
        return index


class Streamed(torch.utils.data.IterableDataset):
    def __len__(self):
        return 7

    def __iter__(self):
        return iter(range(7))


@pytest.mark.parametrize("dataset", [Mapped, Streamed])
def test_datasets(dataset):
    with pool() as envs:
        assert shmvec.evaluate(envs, zeros, dataset()) == expected_results(range(7))


def test_a_module_as_the_model():
    network = torch.nn.Linear(4 + 2, 4 + 1)

    @torch.no_grad()
    def model(obs, actions):
        output = network(torch.cat([torch.from_numpy(obs), torch.from_numpy(actions)], 1))
        return output[:, :4], output[:, 4]

    with ModelRollout(shmvec.make_vec("CartPole-v1", 3, 0), model, one_hot=True) as envs:
        start = envs.reset(seed=0)[0]
        obs, rewards, *_ = envs.step(torch.tensor([0, 1, 1]))
    expected = model(start, np.eye(2, dtype=np.float32)[[0, 1, 1]])
    assert (obs.tolist(), rewards.tolist()) == (expected[0].tolist(), expected[1].tolist())


TRAINER = """
import time, torch, shmvec
torch.set_num_threads(max(2, torch.get_num_threads()))
weights = torch.ones(128, 128)
with shmvec.make_vec("CartPole-v1", 64 * torch.get_num_threads()) as envs:
    envs.reset()
    until = time.monotonic() + 3
    while time.monotonic() < until:
        weights @ weights
        envs.step(envs.action_space.sample())
    print(envs.stats())
"""


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="with one core, nothing spins")
@pytest.mark.parametrize("policy", ["ACTIVE", "PASSIVE"])
def test_spinning_threads_are_named_once(policy, monkeypatch):
    monkeypatch.setenv("OMP_WAIT_POLICY", policy)
    done = scripts.python("-c", TRAINER)
    assert done.returncode == 0, done.stderr
    counts = [text.count("OMP_WAIT_POLICY=PASSIVE") for text in (done.stdout, done.stderr)]
    assert counts == [policy == "ACTIVE"] * 2
