"""Normalisation and episode statistics, against numpy over all the rows seen."""

import copy
import functools
import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from numpy.testing import assert_allclose

import shmvec
from shmvec.wrappers import (
    FiniteEpisodes,
    NormalizeObservation,
    NormalizeReward,
    RecordEpisodeStatistics,
    Statistics,
)
from tests.support.compare import row_of
from tests.support.envs import RAISE, Faulty, Sampler, Scripted, counters

MODES = ["NextStep", "SameStep", "Disabled"]
SAMPLES = Path(__file__).parents[1] / "formats/samples"


class Noise(gymnasium.Env):
    """Keeps what it gave out, for the reference."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float64)
    action_space = spaces.Discrete(2)

    def __init__(self, offset=0.0):
        self.offset, self.episodes = offset, []

    def observe(self):
        self.episodes[-1]["obs"].append(self.offset + self.np_random.normal(size=3))
        return self.episodes[-1]["obs"][-1]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episodes.append({"obs": [], "rewards": [], "ended": False})
        return self.observe(), {}

    def step(self, action):
        episode, draw = self.episodes[-1], self.np_random.random()
        episode["rewards"].append(self.np_random.normal(1))
        episode["ended"] = draw < 0.3
        return self.observe(), episode["rewards"][-1], draw < 0.15, 0.15 <= draw < 0.3, {}


def drive(envs, mode, style, steps=40):
    """Return the infos of every row."""
    infos, size = [], envs.num_envs
    if style == "first-k":
        envs.send_reset(seed=0)
        for turn in range(steps, -1, -1):
            # All resets come first, or the order of arrival may leave the statistics too few rows.
            batch = envs.recv(2 if 0 < turn < steps else None)
            infos += [row_of(batch.infos, row) for row in range(len(batch.env_ids))]
            done = (batch.terminated | batch.truncated) & (mode == "Disabled")
            if turn:
                envs.send([0] * (~done).sum(), batch.env_ids[~done])
                envs.send_reset(batch.env_ids[done])
        return infos
    envs.reset(seed=0)
    for _ in range(steps):
        _, _, terminated, truncated, info = envs.step(np.zeros(size, int))
        infos += [row_of(info, row) for row in range(size)]
        if mode == "Disabled" and (terminated | truncated).any():
            envs.reset(options={"reset_mask": terminated | truncated})
    return infos


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("style", ["lock-step", "first-k", "over Gymnasium"])
def test_a_stack_of_all_three(mode, style):
    make = (
        SyncVectorEnv
        if style == "over Gymnasium"
        else functools.partial(shmvec.AsyncVectorEnv, context="fork")
    )
    recorded = RecordEpisodeStatistics(make([lambda: Noise(1e6)] * 4, autoreset_mode=mode))
    observed = NormalizeObservation(recorded)
    with NormalizeReward(observed, gamma=0.9) as envs:
        infos = drive(envs, mode, style)
        episodes = [episode for own in envs.get_attr("episodes") for episode in own]
    in_infos = mode == "SameStep"
    rows = [
        obs
        for each in episodes
        for obs in each["obs"][: -1 if in_infos and each["ended"] else None]
    ]
    assert observed.statistics.count == len(rows)
    assert_allclose(observed.statistics.mean, np.mean(rows, 0), rtol=1e-14)
    assert_allclose(observed.statistics.var, np.var(rows, 0), rtol=1e-8)
    returns = [
        np.polyval(each["rewards"][: step + 1], 0.9)
        for each in episodes
        for step in range(len(each["rewards"]))
    ]
    assert envs.statistics.count == len(returns)
    assert_allclose(envs.statistics.var, np.var(returns))
    expected = sorted(
        (sum(each["rewards"]), len(each["rewards"])) for each in episodes if each["ended"]
    )
    assert_allclose(
        sorted((each["episode"]["r"], each["episode"]["l"]) for each in infos if "episode" in each),
        expected,
    )
    assert_allclose(
        sorted(zip(recorded.return_queue, recorded.length_queue, strict=True)), expected
    )
    finals = [each["final_obs"] for each in infos if "final_obs" in each]
    assert len(finals) == len(expected) * in_infos
    assert all(final.dtype == np.float32 and abs(final).max() < 6 for final in finals)


def test_outputs_follow_the_formula_with_batches_of_one():
    plain, seen, returns, running = SyncVectorEnv([Noise]), [], [], 0.0
    envs = NormalizeReward(
        NormalizeObservation(SyncVectorEnv([Noise]), clip=1.5), gamma=0.5, clip=3
    )
    seen.append(plain.reset(seed=1)[0][0])
    envs.reset(seed=1)
    for _ in range(60):
        raw, reward, terminated, truncated, _ = plain.step([0])
        obs, scaled, *_ = envs.step([0])
        seen.append(raw[0])
        assert_allclose(
            obs[0],
            np.clip((raw[0] - np.mean(seen, 0)) / np.sqrt(np.var(seen, 0) + 1e-8), -1.5, 1.5),
            rtol=1e-6,
        )
        assert obs in envs.observation_space
        if reward[0]:
            returns.append(running := running * 0.5 + reward[0])
        expected = np.clip(reward / np.sqrt(np.var(returns) + 1e-8), -3, 3)
        assert_allclose(scaled, expected if len(returns) > 1 else reward)
        running *= not (terminated[0] or truncated[0])


MIXED = spaces.Dict(
    image=spaces.Box(0, 255, (2, 2), np.uint8),
    pair=spaces.Tuple([spaces.Box(5, 6, (2,), np.float64), spaces.Discrete(9)]),
    text=spaces.Text(3),
)


def mixed(**options):
    inner = shmvec.AsyncVectorEnv([lambda: Sampler(copy.deepcopy(MIXED))] * 3, num_workers=0)
    return NormalizeObservation(inner, **options)


@pytest.mark.parametrize(
    ("keys", "dtypes"),
    [
        (None, ["uint8", "float32", "int64"]),
        (["image"], ["float32", "float64", "int64"]),
        ("pair", ["uint8", "float32", "float32"]),
        ([("pair", 1)], ["uint8", "float64", "float32"]),
    ],
)
def test_keys(keys, dtypes):
    with mixed(keys=keys) as envs:
        obs = envs.reset(seed=0)[0]
        assert [leaf.dtype for leaf in (obs["image"], *obs["pair"])] == dtypes
        assert obs in envs.observation_space
        assert envs.env.single_observation_space == MIXED


@pytest.mark.parametrize(
    "options",
    [{"keys": ["nope"]}, {"keys": ["text"]}, {"keys": []}, {"clip": 0}, {"epsilon": -1}],
    ids=str,
)
def test_bad_arguments(options):
    with pytest.raises(ValueError, match=r"keys|text|clip|epsilon"):
        mixed(**options)


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e200])
@pytest.mark.parametrize("place", ["obs", "final", "reward"])
def test_a_non_finite_value_is_reported_and_changes_nothing(bad, place):
    box = spaces.Box(0, 1, (1,), np.float64)
    space, good = spaces.Dict(a=box, b=box), {"a": [0.5], "b": [0.5]}
    broken = {"reward": bad} if place == "reward" else {"obs": {"a": [0.5], "b": [bad]}}
    factories = [
        lambda: Scripted(space, good),
        lambda: Scripted(space, **{"obs": good} | broken, done=place == "final"),
    ]
    wrap = NormalizeReward if place == "reward" else NormalizeObservation
    with wrap(shmvec.AsyncVectorEnv(factories, num_workers=0, autoreset_mode="SameStep")) as envs:
        envs.reset()
        before = repr((envs.statistics.count, envs.statistics.mean, envs.statistics.var))
        envs.send([0, 0], [1, 0])
        with pytest.raises(ValueError, match=r"^env 1: "):
            envs.recv()
        assert repr((envs.statistics.count, envs.statistics.mean, envs.statistics.var)) == before


def test_padding_and_lost_rows_are_not_counted():
    inner = shmvec.AsyncVectorEnv(counters(4, Faulty, length=2), num_workers=0, on_error="restart")
    observed = NormalizeObservation(FiniteEpisodes(inner, range(2)))
    with RecordEpisodeStatistics(NormalizeReward(observed)) as envs:
        envs.reset()
        envs.step([RAISE, 1, 1, 1])
        while not observed.env.exhausted:
            envs.step([1] * 4)
    assert observed.statistics.count == 3 + 3 + 1
    assert envs.env.statistics.count == 4
    assert list(envs.length_queue) == [2, 2]


def trained(seed, offset=0.0):
    envs = NormalizeObservation(SyncVectorEnv([lambda: Noise(offset)] * 2))
    envs.reset(seed=seed)
    for _ in range(10 + seed):
        envs.step([0, 0])
    return envs, [obs for own in envs.get_attr("episodes") for each in own for obs in each["obs"]]


def test_freeze_save_load_and_deploy(tmp_path):
    (envs, rows), (other, _) = trained(0), trained(5)
    envs.frozen = True
    expected = envs.normalize(rows[0])
    envs.step([0, 0])
    envs.save(tmp_path / "stats")
    other.load(tmp_path / "stats")
    for normalize in (envs.normalize, other.normalize, Statistics.load("stats").normalize):
        assert normalize(rows[0]).tobytes() == expected.tobytes()
    assert [path.name for path in tmp_path.iterdir()] == ["stats"]
    with pytest.raises(ValueError, match="shape"):
        envs.normalize(np.zeros(1))


def test_merging_learners_and_huge_counts():
    (one, rows), (other, more) = trained(0, 1e6), trained(7, 1e6 + 3)
    one.statistics.merge(other.statistics)
    for _ in range(70):
        one.statistics.merge(copy.deepcopy(one.statistics))
    one.save("huge.npz")
    one.load("huge.npz")
    one.step([0, 0])
    assert one.statistics.count == len(rows + more) * 2**70 + 2
    assert_allclose(one.statistics.mean, np.mean(rows + more, 0), rtol=1e-14)
    assert_allclose(one.statistics.var, np.var(rows + more, 0), rtol=1e-8)


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    envs = trained(0)[0]
    envs.save("stats.npz")
    old = Path("stats.npz").read_bytes()
    monkeypatch.setattr(np, "savez", lambda file, **_: file.write(b"half") / 0)
    with pytest.raises(ZeroDivisionError):
        envs.save("stats.npz")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [old]


def test_wrong_and_damaged_files_are_refused():
    envs = trained(0)[0]
    envs.save("good.npz")
    good, mean = Path("good.npz").read_bytes(), envs.statistics.mean
    flipped = good.replace(mean.tobytes(), (mean + 1).tobytes())
    for content in (b"", b"mean,var\n", good[:200], flipped):
        Path("bad.npz").write_bytes(content)
        with pytest.raises(ValueError, match=r"bad\.npz is damaged"):
            envs.load("bad.npz")
    with np.load("good.npz") as arrays:
        header = json.dumps(json.loads(arrays["header"].item()) | {"version": 2})
        np.savez("newer.npz", **{**arrays, "header": header})
    with pytest.raises(ValueError, match="version 2"):
        envs.load("newer.npz")
    for wrong in (mixed(), NormalizeReward(SyncVectorEnv([Noise]))):
        with wrong, pytest.raises(ValueError, match="shapes"):
            wrong.load("good.npz")
    assert envs.statistics.mean.tolist() == mean.tolist()


def test_files_of_format_version_1_still_open():
    observation = Statistics.load(SAMPLES / "observation-v1.npz")
    assert (observation.count, observation.mean["arm"][0].tolist()) == (2, [2, 20])
    normalized = observation.normalize({"arm": ([4, 999], "kept")})
    assert_allclose(normalized["arm"][0], [2, 5])
    assert normalized["arm"][1] == "kept"
    assert_allclose(Statistics.load(SAMPLES / "reward-v1.npz").normalize(3.0), 1.5)


def test_first_k_through_a_foreign_layer_is_refused():
    with pytest.raises(TypeError, match="SyncVectorEnv"):
        NormalizeReward(SyncVectorEnv([Noise])).send_reset()
    with pytest.raises(ValueError, match="already"):
        RecordEpisodeStatistics(RecordEpisodeStatistics(SyncVectorEnv([Noise])))


def test_loaded_statistics_normalise_as_they_did():
    def wrapped(**settings):
        return NormalizeObservation(shmvec.make_vec("CartPole-v1", 4, num_workers=0), **settings)

    far = np.full(4, 1e6)
    with wrapped(clip=50.0, epsilon=0.5) as saved, wrapped() as loaded:
        saved.reset(seed=0)
        saved.step([0, 1, 0, 1])
        saved.save("file.npz")
        loaded.load("file.npz")
        for obs in (far, far / 1e6):
            assert loaded.normalize(obs).tolist() == saved.normalize(obs).tolist()
        assert loaded.normalize(far).tolist() == [50] * 4
        assert loaded.observation_space == saved.observation_space
