"""Each sample exactly once."""

import itertools
import json
import os
import signal
import time
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import error, spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import shmvec
from shmvec.wrappers import FiniteEpisodes, NormalizeObservation, RecordEpisodeStatistics
from tests.support import scripts
from tests.support.envs import KILL, RAISE, Sampler, misbehave

MODES = ["NextStep", "SameStep", "Disabled"]


class Task(gymnasium.Env):
    """Sample s takes 1 + s % 4 steps and pays s for each. It refuses to run without a sample."""

    observation_space = spaces.Box(0, 1e9, (2,), np.float64)
    action_space = spaces.Discrete(1000)

    def __init__(self):
        self.left, self.started = 0, []

    def reset(self, *, seed=None, options=None):
        self.sample, self.given_seed = options["sample"], seed
        self.left = 1 + self.sample % 4
        self.started.append(self.sample)
        return np.array([self.sample, self.left], float), {}

    def step(self, action):
        if self.left == 0:
            raise shmvec._base.errors.BadValueError("stepped with no episode")  # never restarted
        misbehave(action)
        self.left -= 1
        info = {"seed": self.given_seed}
        return np.array([self.sample, self.left], float), self.sample, not self.left, False, info

    def pid(self):
        return os.getpid()


def pool(size=3, **options):
    return shmvec.AsyncVectorEnv([Task] * size, **{"context": "fork"} | options)


def expected_results(samples, seed=None):
    return [
        shmvec.EpisodeResult(
            index,
            each * (1.0 + each % 4),
            1 + each % 4,
            True,
            False,
            {"seed": seed and seed + index},
        )
        for index, each in enumerate(samples)
    ]


def zeros(obs):
    return np.zeros(len(obs), int)


def turns(envs, k, seed):
    """Run a pass, and yield after each batch."""
    manual = envs.metadata["autoreset_mode"].value == "Disabled"
    if k is None:
        envs.reset(seed=seed)
    else:
        envs.send_reset(seed=seed)
    while not envs.exhausted:
        if k is None:
            obs, _, terminated, truncated, _ = envs.step([0] * envs.num_envs)
            assert len(obs) == envs.num_envs
            if manual and (terminated | truncated).any():
                envs.reset(options={"reset_mask": terminated | truncated})
        else:
            batch = envs.recv(k)
            assert 0 < len(batch.env_ids) <= k
            done = (batch.terminated | batch.truncated) & manual
            envs.send(zeros(batch.obs[~done]), batch.env_ids[~done])
            envs.send_reset(batch.env_ids[done])
        yield


@settings(max_examples=70)
@given(
    size=st.integers(0, 25),
    shape=st.tuples(st.integers(1, 6), st.integers(0, 3)),
    k=st.none() | st.integers(1, 7),
    world_size=st.integers(1, 3),
    mode=st.sampled_from(MODES),
    form=st.sampled_from([list, iter]),
    events=st.dictionaries(st.integers(0, 20), st.sampled_from(["kill", "interrupt"]), max_size=3),
)
def test_exactly_once(size, shape, k, world_size, mode, form, events):
    samples, results = [7 * index % 11 for index in range(size)], []
    with pool(shape[0], num_workers=shape[1], autoreset_mode=mode, on_error="restart") as inner:
        clock = itertools.count()
        for rank in range(world_size):
            state, envs = None, None
            while envs is None or not envs.exhausted:
                envs = FiniteEpisodes(inner, form(samples), rank=rank, world_size=world_size)
                if state is not None:
                    envs.load_state_dict(json.loads(state))
                for _ in turns(envs, k, 100):
                    event = events.get(turn := next(clock))
                    if event == "kill" and shape[1]:
                        os.kill(inner.call("pid")[turn % shape[0]], signal.SIGKILL)
                    if event == "interrupt":
                        state = json.dumps(envs.state_dict())
                        break
            results += envs.results
        started = [sample for own in inner.get_attr("started") for sample in own]
    assert sorted(results, key=lambda each: each.index) == expected_results(samples, 100)
    assert events or sorted(started) == sorted(samples)


@pytest.mark.parametrize("mode", MODES)
def test_lock_step_rows(mode):
    with FiniteEpisodes(pool(2, autoreset_mode=mode), [1, 4, 8]) as envs:
        obs, infos = envs.reset()
        assert (obs.tolist(), infos["sample_index"].tolist()) == ([[1, 2], [4, 1]], [0, 1])
        obs, rewards, terminated, _, infos = envs.step([0, 0])
        assert (rewards.tolist(), terminated.tolist()) == ([1, 4], [False, True])
        assert infos["sample_index"].tolist() == [0, 1]
        if mode == "SameStep":
            assert (obs[1].tolist(), infos["final_obs"][1].tolist()) == ([8, 1], [4, 0])
            assert infos["final_info"]["sample_index"][1] == 1
        else:
            obs, rewards, _, _, infos = envs.step([0, 0])
            assert (obs[1].tolist(), rewards[1], infos["sample_index"][1]) == ([8, 1], 0, 2)
        assert not envs.exhausted
        envs.step([0, 0])
        assert envs.exhausted
        obs, rewards, terminated, _, infos = envs.step([0, 0])
        assert not (infos["active"].any() or rewards.any() or terminated.any())
        assert (obs.shape, infos["sample_index"].tolist()) == ((2, 2), [-1, -1])
        assert envs.results == expected_results([1, 4, 8])
        envs.reset()
        assert (envs.exhausted, envs.results) == (False, [])


def test_spaces_without_a_fixed_shape_are_padded():
    space = spaces.Dict(text=spaces.Text(4), box=spaces.Box(0, 1, (2,)))
    inner = shmvec.AsyncVectorEnv(
        [lambda: Sampler(space, space)] * 3, num_workers=0, autoreset_mode="SameStep"
    )
    with FiniteEpisodes(inner, range(5)) as envs:
        envs.reset(seed=0)
        while not envs.exhausted:
            assert envs.step(envs.action_space.sample())[0] in envs.observation_space
        assert [result.index for result in envs.results] == [0, 1, 2, 3, 4]


class MapStyle:
    def __init__(self):
        self.read = []

    def __len__(self):
        return 1_000_000

    def __getitem__(self, index):
        self.read.append(index)
        return index


def test_datasets_are_read_lazily_and_iterators_are_spent():
    with pool() as inner:
        dataset = MapStyle()
        FiniteEpisodes(inner, dataset, rank=1, world_size=4).reset()
        assert dataset.read == [1, 5, 9]
        endless = itertools.count()
        envs = FiniteEpisodes(inner, endless)
        with pytest.raises(error.ResetNeeded):
            envs.step([0] * 3)
        envs.reset()
        with pytest.raises(shmvec.ShmvecError, match="spent"):
            envs.reset()
        assert next(endless) == 3


def test_refusals():
    with pool(num_workers=0) as inner:
        for wrong in (
            gymnasium.vector.SyncVectorEnv([Task]),
            gymnasium.wrappers.vector.ClipReward(inner, 0, 1),
        ):
            with pytest.raises(TypeError, match="single envs"):
                FiniteEpisodes(wrong, [1])
        with pytest.raises(ValueError, match="already"):
            FiniteEpisodes(FiniteEpisodes(inner, [1]), [1])
        with pytest.raises(ValueError, match="rank"):
            FiniteEpisodes(inner, [1], rank=2, world_size=2)
        with pytest.raises(TypeError, match="dataset"):
            FiniteEpisodes(inner, 1.5)
        state = FiniteEpisodes(inner, [1, 2]).state_dict()
        for change, complaint in [
            ({"size": 3}, "size"),
            ({"version": 3}, "newer"),
            ({"results": [{}]}, "not a state"),
        ]:
            with pytest.raises(ValueError, match=complaint):
                FiniteEpisodes(inner, [1, 2]).load_state_dict(state | change)


def test_a_state_of_format_version_1_still_resumes():
    state = json.loads((Path(__file__).parents[1] / "formats/samples/finite-v1.json").read_text())
    with FiniteEpisodes(pool(1, num_workers=0), [5, 6, 7]) as envs:
        envs.load_state_dict(state)
        for _ in turns(envs, None, None):
            pass
        assert envs.get_attr("started") == ([5, 7],)
        assert envs.results == expected_results([5, 6, 7], 100)


def balance(obs):
    return (obs[:, 2] > 0).astype(int)


def test_evaluate_does_not_depend_on_the_pool():
    env, expected = gymnasium.make("CartPole-v1"), []
    for seed in range(3, 33):
        obs, length, done = env.reset(seed=seed)[0], 0, False
        while not done:
            obs, _, done, _, _ = env.step(balance(obs[None])[0])
            length += 1
        expected.append(shmvec.EpisodeResult(seed - 3, length, length, True, False, {}))
    for size, workers, mode in [(1, 0, "NextStep"), (7, 3, "SameStep"), (40, 2, "Disabled")]:
        options = {"autoreset_mode": mode, "context": "fork"}
        with shmvec.make_vec("CartPole-v1", size, workers, options) as envs:
            assert shmvec.evaluate(envs, balance, 30, seed=3) == expected
            assert shmvec.evaluate(envs, balance, []) == []
            assert envs.reset()[0].shape == (size, 4)


@pytest.mark.parametrize("plain_calls", [3, 10**9], ids=["turns async", "plain"])
def test_envs_that_wait_to_be_reset_together_are_all_reset(plain_calls):
    async def later(obs):
        return zeros(obs)

    def policy(obs):
        return zeros(obs) if next(calls) < plain_calls else later(obs)

    calls, samples = itertools.count(), [3 if each % 24 else 0 for each in range(200)]
    with pool(48, num_workers=2) as envs:
        assert shmvec.evaluate(envs, policy, samples, seed=5) == expected_results(samples, 5)


def test_a_stuck_step_keeps_no_other_env_from_its_next_sample(tmp_path):
    class Gated(Task):
        def reset(self, *, seed=None, options=None):
            if options["sample"] == 4:
                (tmp_path / "begun").touch()
            return super().reset(seed=seed, options=options)

        def step(self, action):
            patience = time.monotonic() + 10
            while (self.sample, self.left) == (3, 1) and not (tmp_path / "begun").exists():
                assert time.monotonic() < patience
                time.sleep(0.005)
            return super().step(action)

    samples = [2, *[3] * 15, 4]
    with shmvec.AsyncVectorEnv([Gated] * 16, context="fork", num_workers=16) as envs:
        assert shmvec.evaluate(envs, zeros, samples) == expected_results(samples)


def test_evaluate_through_wrappers_leaves_the_statistics_alone():
    with RecordEpisodeStatistics(NormalizeObservation(pool())) as envs:
        results = shmvec.evaluate(
            envs, zeros, "abc", seed=1, to_reset=lambda item: {"options": {"sample": ord(item)}}
        )
        assert [(each.info["episode"]["l"], each.info["seed"]) for each in results] == [
            (2, 1),
            (3, 2),
            (4, 3),
        ]
        assert (envs.env.statistics.count, envs.env.frozen) == (0, False)


def test_evaluate_keeps_finished_results_when_something_raises():
    def dataset():
        yield from range(5)
        raise OSError("the disk is gone")

    with pool(1) as envs:
        with pytest.raises(OSError, match="disk") as caught:
            shmvec.evaluate(envs, zeros, dataset())
        assert "sample 5" in caught.value.__notes__[0]
        assert caught.value.results == expected_results(range(5))
        with pytest.raises(ValueError, match=r"policy.*2 actions") as caught:
            shmvec.evaluate(envs, lambda obs: [0] * (1 + int(obs[0, 0] == 3)), range(9))
        assert caught.value.results == expected_results(range(3))


@pytest.mark.parametrize("fault", [RAISE, KILL])
def test_a_sample_that_always_crashes_is_given_up(fault):
    def policy(obs):
        return np.where((obs == [3, 1]).all(1), fault, 0)

    with (
        pool(1, on_error="restart") as envs,
        pytest.raises(shmvec.ShmvecError, match="sample 3") as caught,
    ):
        shmvec.evaluate(envs, policy, range(9))
    assert caught.value.results == expected_results(range(3))


def test_progress_shows_only_on_a_terminal():
    code = "import shmvec; envs = shmvec.make_vec('CartPole-v1', 2, 0); "
    code += "shmvec.evaluate(envs, lambda o: [0] * len(o), 5)"
    assert scripts.python("-c", code).stderr == ""
    on_terminal = (
        f"import pty, sys; pty.spawn([sys.executable, '-c', {code!r}], stdin_read=lambda _: b'')"
    )
    assert "5/5" in scripts.python("-c", on_terminal, TERM="xterm").stdout
