"""torch's datasets and modules in the wrappers."""

import dataclasses
import os

import numpy as np
import pytest

import shmvec
from shmvec.wrappers import (
    BatchWrapper,
    FiniteEpisodes,
    ModelRollout,
    NormalizeReward,
    RecordEpisodeStatistics,
)
from tests.adapters import require
from tests.features.test_finite import MODES, expected_results, pool, zeros
from tests.support import scripts
from tests.support.envs import counters
from tests.support.rollouts import WAYS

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


class AsTensors(BatchWrapper):
    def process_batch(self, batch):
        names = ("obs", "rewards", "terminated", "truncated")
        return dataclasses.replace(batch, **{x: torch.as_tensor(getattr(batch, x)) for x in names})

    def process_actions(self, actions, env_ids):
        return torch.as_tensor(actions).numpy()


@pytest.mark.parametrize("mode", MODES)
def test_tensors_beneath_finite_episodes_and_evaluate(mode):
    def policy(obs):
        assert isinstance(obs, torch.Tensor)
        return torch.zeros(len(obs), dtype=torch.long)

    with AsTensors(pool(autoreset_mode=mode)) as envs:
        assert shmvec.evaluate(envs, policy, range(7)) == expected_results(range(7))
        finite = FiniteEpisodes(envs, range(7))
        obs = finite.reset()[0]
        while not finite.exhausted:
            obs = finite.step(policy(obs))[0]
        assert finite.results == expected_results(range(7))


def test_a_wrapper_that_scales_tensors_must_scale_the_final_ones():
    class Halved(AsTensors):
        def process_batch(self, batch):
            batch = super().process_batch(batch)
            return dataclasses.replace(batch, obs=batch.obs / 2)

    class Narrowed(BatchWrapper):
        def process_batch(self, batch):
            return dataclasses.replace(batch, obs=torch.as_tensor(batch.obs).bfloat16())

    def run(wrap):
        with wrap(shmvec.make_vec("CartPole-v1", 2, 0, autoreset_mode="SameStep")) as envs:
            envs.reset(seed=0)
            return ["final_obs" in envs.step(np.ones(2, int))[4] for _ in range(20)]

    assert any(run(Narrowed))
    with pytest.raises(shmvec.ShmvecError, match=r"Halved.*final_obs"):
        run(Halved)


def test_a_masked_reset_through_wrappers_of_tensors():
    class AllTensors(AsTensors):
        def process_batch(self, batch):
            batch = super().process_batch(batch)
            more = {"first": torch.as_tensor(batch.first), "infos": {"x": batch.obs[:, 0]}}
            return dataclasses.replace(batch, **more)

    with AllTensors(AllTensors(shmvec.make_vec("CartPole-v1", 3, 0))) as envs:
        envs.reset(seed=0)
        before = envs.step(torch.ones(3, dtype=torch.long))[0]
        obs, infos = envs.reset(options={"reset_mask": np.arange(3) == 1})
    assert (obs == before).all(1).tolist() == [True, False, True]
    assert torch.equal(infos["x"], obs[:, 0])


def test_a_reset_mask_may_be_a_tensor():
    with shmvec.make_vec("CartPole-v1", 2, 0) as envs:
        before = envs.reset(seed=0)[0]
        after = envs.reset(options={"reset_mask": torch.tensor([True, False])})[0]
    assert (before == after).all(1).tolist() == [False, True]


def test_tensors_beneath_the_wrappers_that_count():
    def run(inner):
        with RecordEpisodeStatistics(NormalizeReward(inner)) as envs:
            envs.reset(seed=0)
            for _ in range(40):
                envs.step(np.ones(2, int))
            return list(envs.return_queue)

    plain = run(shmvec.make_vec("CartPole-v1", 2))
    assert len(plain) > 4 and run(AsTensors(shmvec.make_vec("CartPole-v1", 2))) == plain


def test_pandas_reads_an_evaluation_log():
    with pool() as envs:
        results = shmvec.evaluate(envs, zeros, range(7), seed=3, repeats=2, log="log.jsonl")
    table = require("pandas").read_json("log.jsonl", lines=True).dropna(subset="index")
    fields = ["index", "repeat", "episode_return", "length"]
    found = table.sort_values(fields)[fields].to_numpy().tolist()
    assert found == [[getattr(each, field) for field in fields] for each in results]


# The envs take nearly all the time, so that the verdict is the same on a busy machine.
TRAINER = """
import time, torch, shmvec
torch.set_num_threads(max(2, torch.get_num_threads()))
weights = torch.ones(128, 128)
with shmvec.make_vec("CartPole-v1", 256 * torch.get_num_threads()) as envs:
    envs.reset()
    actions = envs.action_space.sample()
    until = time.monotonic() + 3
    while time.monotonic() < until:
        weights @ weights
        for _ in range(20):
            envs.step(actions)
    print(envs.stats())
"""


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="with one core, nothing spins")
@pytest.mark.parametrize("policy", ["ACTIVE", "PASSIVE"])
@pytest.mark.alone
def test_spinning_threads_are_named_once(policy, monkeypatch):
    monkeypatch.setenv("OMP_WAIT_POLICY", policy)
    done = scripts.python("-c", TRAINER)
    assert done.returncode == 0, done.stderr
    counts = [text.count("OMP_WAIT_POLICY=PASSIVE") for text in (done.stdout, done.stderr)]
    assert counts == [policy == "ACTIVE"] * 2


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_a_recurrent_module_as_a_collectors_policy(way):
    cell, own = torch.nn.GRUCell(4, 3).double(), torch.Generator()

    def policy(obs, memory):
        state = cell(torch.as_tensor(obs), memory)
        noise = torch.stack([torch.rand(len(obs)), torch.rand(len(obs), generator=own)], 1)
        return shmvec.Decision(state.argmax(1), {"noise": noise}, state)

    with shmvec.AsyncVectorEnv(counters(4), num_workers=2) as envs:
        collector = shmvec.Collector(envs, policy, memory=torch.zeros(3).double(), seed=0, **way)
        rollouts = []
        for _ in range(2):
            rollouts.append(rollout := collector.collect(7))
            inputs = (
                torch.as_tensor(rollout.obs[:-1]).flatten(0, 1),
                rollout.memory[:-1].flatten(0, 1),
            )
            states = cell(*inputs).unflatten(0, (7, 4))
            assert torch.equal(rollout.actions, states.argmax(2))
            assert torch.allclose(rollout.final_memory, states[rollout.terminated])
            assert torch.allclose(
                rollout.memory[1:], states * torch.tensor(~rollout.terminated[..., None])
            )
            assert (rollout.rewards == rollout.actions.numpy()).all()
            cell.weight_ih.data.neg_()
        assert len(torch.cat([each.extras["noise"] for each in rollouts]).unique()) == 2 * 7 * 4 * 2
        if "in_workers" in way:
            cell.to("meta")
            with pytest.raises(shmvec.ShmvecError, match=r"tensor on meta.*CPU"):
                collector.collect(1)


def test_skrl_takes_shards_and_torchrl_takes_wrapped_pools():
    wrap_env = require("skrl.envs.wrappers.torch").wrap_env
    with shmvec.make_vec("CartPole-v1", 8, vectorization_mode="vector_entry_point") as envs:
        assert (wrapped := wrap_env(envs, verbose=False)).reset()[0].shape == (8, 4)
        assert wrapped.step(torch.zeros(8, 1))[1].tolist() == [[1]] * 8
    with NormalizeReward(shmvec.make_vec("CartPole-v1", 4, autoreset_mode="Disabled")) as envs:
        assert require("torchrl.envs").GymWrapper(envs).rollout(3)["observation"].shape == (4, 3, 4)


def test_a_data_frame_is_read_by_row_and_pandas_reads_the_log():
    pandas = require("pandas")
    frame = pandas.DataFrame({"number": [5, 2, 7], "weight": [0.5, 1, 2]}, index=[9, 8, 8])
    with pool(2) as envs:
        to_reset = lambda row: {"options": {"sample": row["number"]}}  # noqa: E731
        results = shmvec.evaluate(envs, zeros, frame, to_reset=to_reset, log="log.jsonl")
    lines = pandas.read_json("log.jsonl", lines=True).dropna(subset="index")
    lines = lines.drop_duplicates(["index", "repeat"], keep="last").sort_values("index")
    assert [each.episode_return for each in results] == [*lines["episode_return"]] == [10, 6, 28]
