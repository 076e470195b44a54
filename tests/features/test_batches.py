"""From a rollout to a trainer's batches, against plain forward sums."""

import collections
import dataclasses
import tracemalloc
import types
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import shmvec
from tests.support.envs import RAISE, Counter, Frames, Sampler, counters
from tests.support.rollouts import WAYS, FailsOnce, Uneven, by_row, forward_sums, zeros

Pair = collections.namedtuple("Pair", "late early")


@dataclasses.dataclass(frozen=True)
class Box:
    inner: object


@pytest.fixture(scope="module")
def rollout():
    with shmvec.AsyncVectorEnv(counters(5, Uneven), num_workers=0) as envs:
        collector = shmvec.Collector(envs, by_row, seed=0, memory={"sum": np.array([2, 3])})
        collector.collect(3)
        return collector.collect(24)


def made(kind, folder):
    if kind == "shards":  # their reset rows are not valid
        shard = partial(SyncVectorEnv, counters(2, Uneven))
        return shmvec.ShardedVectorEnv([shard] * 2, num_workers=0)
    if kind == "a fault":
        factories = counters(4, FailsOnce, what=RAISE, folder=folder)
        return shmvec.AsyncVectorEnv(factories, num_workers=0, on_error="restart")
    return shmvec.AsyncVectorEnv(counters(4, Uneven), num_workers=0)


@pytest.mark.parametrize("kind", ["envs", "shards", "a fault"])
@pytest.mark.parametrize(("gamma", "lam"), [(0.9, 0.7), (1, 1), (0.5, 0)])
def test_advantages_are_the_forward_sums(kind, gamma, lam, tmp_path):
    with made(kind, tmp_path) as envs:
        rollout = shmvec.Collector(envs, by_row, seed=0).collect(60)
    assert rollout.valid.all() == (kind == "envs")
    assert (rollout.terminated & rollout.truncated).any() or kind == "a fault"
    rng, ended = np.random.default_rng(0), rollout.terminated | rollout.truncated
    values, finals = rng.normal(size=(61, 4)), rng.normal(size=ended.sum())
    finals[rollout.terminated[ended]] = np.nan  # a trainer need not compute those
    advantages, returns = rollout.advantages(values, finals, gamma, lam)
    assert np.allclose(advantages, forward_sums(rollout, values, finals, gamma, lam), atol=1e-12)
    assert (returns == advantages + values[:-1]).all() and not advantages[~rollout.valid].any()


def test_each_objective_has_its_own_advantages(rollout):
    both = dataclasses.replace(rollout, rewards=np.stack([rollout.rewards, -rollout.rewards], 2))
    values, finals = both.obs[..., 2:].astype(np.float32), both.final_obs[:, 2:]
    found = both.advantages(values, finals)[0]
    assert found.dtype == np.float32
    for at in range(2):
        one = dataclasses.replace(rollout, rewards=both.rewards[..., at])
        expected = forward_sums(one, values[..., at].astype(float), finals[:, at], 0.99, 0.95)
        assert np.allclose(found[..., at], expected, atol=1e-4)


def test_wrong_shapes_say_what_was_expected(rollout):
    values, finals = np.zeros((25, 5)), np.zeros(count := len(rollout.final_obs))
    for arguments, words in [
        ((values[1:], finals), r"values has the shape \(24, 5\), but \(25, 5\)"),
        ((values[..., None], finals), r"\(25, 5, 1\), but \(25, 5\)"),
        ((values, finals[:, None]), rf"final_values .* but \({count},\) .* rollout.final_obs"),
        ((values, None), "final_values is None"),
        ((values, finals, 99), "gamma must be a number from 0 to 1"),
        ((values, finals, 0.9, float("nan")), "lam must be"),
    ]:
        with pytest.raises(ValueError, match=words):
            rollout.advantages(*arguments)
    for options, words in [
        ({"size": 0}, "size must be an integer"),
        ({"length": 5}, "must divide the rollout's 24 steps"),
        ({"weights": {"a": values.ravel()}}, r"weights\['a'\] has the shape \(125,\).*\(24, 5\)"),
        ({"weights": 1.0}, "weights is no array"),
        ({"value": values}, r"\['value'\] twice"),
        ({"length": 2, "valid": values}, r"\['valid'\] twice"),
    ]:
        with pytest.raises(ValueError, match=words):
            rollout.minibatches(**{"size": 4} | options)


def test_no_episode_need_have_ended():
    with shmvec.AsyncVectorEnv(counters(2), num_workers=0) as envs:
        rollout = shmvec.Collector(envs, lambda obs: zeros(obs) + 1).collect(2)
    assert rollout.advantages(np.zeros((3, 2)), [], 1, 1)[1].tolist() == [[2, 2], [1, 1]]
    assert rollout.scores.shape == (0,)


def test_minibatches_have_each_valid_row_once(tmp_path):
    with made("shards", tmp_path) as envs:
        rollout = shmvec.Collector(envs, by_row, seed=0).collect(20)
    place = np.stack(np.indices((21, 4)), 2)
    batches = list(rollout.minibatches(7, seed=1, place=place))
    assert {len(each["obs"]) for each in batches[:-1]} == {7} and len(batches[-1]["obs"]) <= 7
    order = np.concatenate([each["place"] for each in batches]).tolist()
    assert sorted(order) == np.argwhere(rollout.valid).tolist() != order
    for rows in batches:
        at = tuple(rows["place"].T)
        assert rows.keys() == {"obs", "actions", "value", "both", "place"}
        assert (rows["obs"] == rollout.obs[at]).all()
        assert (rows["actions"] == by_row(rows["obs"]).actions).all()
        assert (rows["both"]["head"] == rows["obs"][:, :2]).all()
    firsts = [next(rollout.minibatches(7, x, place=place))["place"].tolist() for x in (1, 2)]
    assert firsts[0] == order[:7] != firsts[1]


def test_sequences_replay_a_recurrent_policy(rollout):
    seen = []
    for rows in rollout.minibatches(4, seed=0, length=6, place=np.arange(120).reshape(24, 5)):
        memory = rows["memory"]["sum"]
        for t in range(6):
            memory = np.where(rows["first"][t, :, None], [2, 3], memory)
            decision = by_row(rows["obs"][t], {"sum": memory})
            assert (decision.actions == rows["actions"][t]).all() and rows["valid"][t].all()
            memory = decision.memory["sum"]
        assert rows["place"].shape == (6, 4) and (np.diff(rows["place"], axis=0) == 5).all()
        seen += rows["place"].ravel().tolist()
    assert sorted(seen) == list(range(120))


def test_nested_observations_and_text():
    space = spaces.Dict(text=spaces.Text(5), pair=spaces.Tuple([spaces.Discrete(3)] * 2))
    with shmvec.AsyncVectorEnv(
        [partial(Sampler, space, spaces.Discrete(3))] * 3, num_workers=0
    ) as envs:
        rollout = shmvec.Collector(envs, lambda obs: obs["pair"][1], seed=0).collect(5)
    (rows,) = rollout.minibatches(99, text=rollout.obs["text"])
    assert (rows["obs"]["pair"][1] == rows["actions"]).all() and len(rows["actions"]) == 15
    assert (rows["obs"]["text"] == rows["text"]).all()


def test_neither_copies_the_rollout():
    with shmvec.AsyncVectorEnv(counters(4, Frames), num_workers=0) as envs:
        rollout = shmvec.Collector(envs, zeros).collect(64)
    tracemalloc.start()
    returns = rollout.advantages(np.zeros((65, 4)), np.zeros(len(rollout.final_obs)))[1]
    for length in None, 2:
        assert sum(1 for _ in rollout.minibatches(4, length=length, returns=returns)) >= 32
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rollout.obs.nbytes / 10


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_first_and_scores(way, tmp_path):
    factories = counters(4, FailsOnce, what=RAISE, folder=tmp_path)
    with shmvec.AsyncVectorEnv(factories, on_error="restart", num_workers=2) as envs:
        collector = shmvec.Collector(envs, lambda obs: zeros(obs) + 2, **way)
        rollouts = [collector.collect(steps) for steps in (4, 1, 7)]
    for each in rollouts:
        assert (each.first == (each.obs[..., 2] == 0)).all()
    assert [len(each.episode_returns) for each in rollouts] == [1, 3, 4]
    assert [each.scores.tolist() for each in rollouts] == [[], [10] * 3, [10] * 4]


class Lives(gymnasium.Wrapper):
    """Each step ends an episode, and pays 1 at most."""

    is_over = True

    def reset(self, **options):
        if self.is_over:
            self.obs = self.env.reset(**options)[0]
        return self.obs, {}

    def step(self, action):
        self.obs, reward, self.is_over, _, info = self.env.step(action)
        return self.obs, min(reward, 1), True, False, info


class Reports(Counter):
    def step(self, action):
        *results, info = super().step(action)
        return *results, info | ({"episode": {"r": -1.5}} if results[2] else {})


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_scores_are_those_that_the_envs_report(way):
    def game():
        return Lives(gymnasium.wrappers.RecordEpisodeStatistics(Counter()))

    with shmvec.AsyncVectorEnv([game, Counter, Reports], num_workers=2) as envs:
        collector = shmvec.Collector(envs, lambda obs: zeros(obs) + 3, **way)
        early, late = collector.collect(3), collector.collect(3)
    assert early.episode_returns.tolist() == [1] * 3 and early.scores.tolist() == []
    assert late.scores.tolist() == [15, 15, -1.5]


def test_a_time_limit_outside_of_the_reporter():
    def scores(wrap):
        def make(length):
            env = gymnasium.wrappers.RecordEpisodeStatistics(Counter(length=length))
            return gymnasium.wrappers.TimeLimit(wrap(env), 3)

        with shmvec.AsyncVectorEnv([partial(make, 2), partial(make, 5)], num_workers=0) as envs:
            return shmvec.Collector(envs, lambda obs: zeros(obs) + 2).collect(4).scores.tolist()

    assert scores(lambda env: env) == [4, 6, 4]
    assert scores(partial(gymnasium.wrappers.FrameStackObservation, stack_size=2)) == [4, 6, 4]
    assert scores(type("Own", (gymnasium.ActionWrapper,), {"action": lambda _, x: x})) == [4, 6, 4]
    with pytest.warns(RuntimeWarning, match="Put the time limit inside") as said:
        clipped = scores(partial(gymnasium.wrappers.ClipReward, max_reward=1))
    np.testing.assert_equal(clipped, [4, np.nan, 4])
    assert said[0].filename == __file__


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_a_learned_first_memory_is_taken_as_it_is_at_each_call(way):
    def policy(obs, memory):
        return shmvec.Decision(zeros(obs), memory=memory + 1)

    lengths, learned = (2, 3, 2, 3), np.zeros(())
    factories = [partial(Counter, length=each) for each in lengths]
    with shmvec.AsyncVectorEnv(factories, num_workers=0) as envs:
        collector = shmvec.Collector(envs, policy, memory=learned, **way)
        earlier = collector.collect(2)
        learned += 10
        assert collector.collect(2).memory.T.tolist() == [[10, 11, 10], [2, 10, 11]] * 2
    assert earlier.memory.T.tolist() == [[0, 1, 0], [0, 1, 2]] * 2


def test_an_episode_that_began_unseen_has_no_score():
    with shmvec.AsyncVectorEnv(counters(2), num_workers=0, self_contained=True) as envs:
        envs.reset()
        envs.step([1, 1])
        envs.reset(options={"reset_mask": np.array([False, True])})
        collector = shmvec.Collector(envs, lambda obs: zeros(obs) + 1)
        collector.restore(envs.snapshot())
        collector.restore(collector.snapshot())
        assert collector.collect(9).scores.tolist() == [5, 5]


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_containers_keep_their_types(way):
    def nest(leaf):
        inner = collections.OrderedDict(z=[leaf, leaf + 1], a=types.SimpleNamespace(x=leaf))
        return Pair(Box(inner), None)

    def policy(obs, memory):
        leaf = memory.late.inner["z"][1] - 1
        assert type(memory) is Pair and type(memory.late.inner["z"]) is list
        extras = {"pair": Pair(leaf, Box(leaf)), "both": (leaf, leaf), "each": [*leaf]}
        return shmvec.Decision(Pair(zeros(leaf), zeros(leaf) + 1), extras, nest(leaf + 1))

    env = partial(Sampler, spaces.Discrete(2), spaces.Tuple([spaces.Discrete(2)] * 2))
    with shmvec.AsyncVectorEnv([env] * 4, num_workers=2) as envs:
        rollout = shmvec.Collector(envs, policy, memory=nest(np.int64(0)), **way).collect(2)
    (rows,) = rollout.minibatches(4, length=2)
    for memory in rollout.memory, rollout.final_memory, rows["memory"]:
        assert type(memory) is Pair and memory.early is None and list(memory.late.inner) == [*"za"]
        assert (memory.late.inner["a"].x == memory.late.inner["z"][0]).all()
    for actions, extras, first in [
        (rollout.actions, rollout.extras, rollout.first),
        (rows["actions"], rows, rows["first"]),
    ]:
        assert actions.early.all() and not actions.late.any()
        for leaf in extras["pair"].early.inner, extras["both"][1], extras["each"]:
            assert leaf.tolist() == [[0] * 4, (~first[1]).tolist()]
