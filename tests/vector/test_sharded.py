"""Several rows from one env."""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import shmvec
from shmvec.wrappers import (
    FiniteEpisodes,
    NormalizeObservation,
    RecordEpisodeStatistics,
    RecordTransitions,
)
from tests.support.compare import assert_same, assert_same_run
from tests.support.envs import KILL, RAISE, Counter, Faulty, Sampler, counters

MODES = ["NextStep", "SameStep", "Disabled"]
SIZES = (2, 3, 1)


def in_shards(factories, mode="NextStep", **options):
    parts = [factories[:2], factories[2:5], factories[5:]]
    shards = [functools.partial(SyncVectorEnv, each, autoreset_mode=mode) for each in parts]
    return shmvec.ShardedVectorEnv(shards, **options)


def mixed():
    text = spaces.Text(5, charset="a")
    space = spaces.Dict(text=text, pair=spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (2,))]))
    return Sampler(space, spaces.Dict(a=spaces.Box(0, 1, (2,)), b=spaces.Discrete(2)))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "options", [{"num_workers": 2}, {"threaded": True, "num_workers": 0}], ids=str
)
def test_results_equal_one_plain_loop(mode, options):
    for factories in (
        [functools.partial(Counter, at, length=2 + at) for at in range(6)],
        [mixed] * 6,
    ):
        with in_shards(factories, mode, **options) as envs:
            assert assert_same_run(envs, SyncVectorEnv(factories, autoreset_mode=mode), 15) > 5


def assert_equals_its_shards_alone(ours, alone, steps):
    def joined(results):
        *arrays, infos = zip(*results, strict=True)
        merged = {key: np.concatenate([each[key] for each in infos]) for key in infos[0]}
        if "env_id" in merged:  # ale-py's, which counts the rows of the whole pool
            merged["env_id"] = np.arange(ours.num_envs, dtype=np.int32)
        return *map(np.concatenate, arrays), merged

    starts = np.cumsum([0] + [each.num_envs for each in alone]).tolist()
    resets = [each.reset(seed=3 + start) for each, start in zip(alone, starts, strict=False)]
    assert_same(ours.reset(seed=3), joined(resets))
    ours.action_space.seed(0)
    for _ in range(steps):
        actions = ours.action_space.sample()
        obs, rewards, *rest = joined(
            [x.step(own) for x, own in zip(alone, np.split(actions, starts[1:-1]), strict=True)]
        )
        assert_same(ours.step(actions), (obs, rewards.astype(float), *rest))


def test_large_shards_that_give_their_state_transposed():
    shards = [functools.partial(gymnasium.make_vec, "CartPole-v1", size) for size in (2048, 2048)]
    with shmvec.ShardedVectorEnv(shards) as envs:
        assert_equals_its_shards_alone(envs, [make() for make in shards], 20)


def test_nested_infos_equal_those_of_one_vector_env():
    def recorded(own):
        return gymnasium.wrappers.vector.RecordEpisodeStatistics(SyncVectorEnv(own))

    factories = [functools.partial(Counter, at, length=1 + at) for at in range(4)]
    shards = [functools.partial(recorded, own) for own in (factories[:2], factories[2:])]
    with shmvec.ShardedVectorEnv(shards) as envs:
        both = envs, recorded(factories)
        ours, theirs = [(each.reset(), each.step(np.ones(4, int)))[1][4] for each in both]
    assert ours.keys() == theirs.keys() and ours["episode"].keys() == theirs["episode"].keys()
    assert_same(
        (ours["_episode"], ours["episode"]["r"]), (theirs["_episode"], theirs["episode"]["r"])
    )


def test_a_shard_with_a_list_of_infos_is_told_where_the_wrapper_goes():
    shard = lambda: gymnasium.wrappers.vector.DictInfoToList(SyncVectorEnv(counters(2)))  # noqa: E731
    with (
        shmvec.ShardedVectorEnv([shard]) as envs,
        pytest.raises(ValueError, match="DictInfoToList"),
    ):
        envs.reset()


def test_gymnasiums_numpy_cartpole():
    with shmvec.make_vec("CartPole-v1", 101, 3, vectorization_mode="vector_entry_point") as envs:
        alone = [gymnasium.make_vec("CartPole-v1", size) for size in (34, 34, 33)]
        assert_equals_its_shards_alone(envs, alone, 60)
        assert envs.get_attr("gravity", [100, 0]) == (9.8, 9.8)
        assert envs.stats().steps.tolist() == [60] * 101
        with pytest.raises(ValueError, match="ignores options"):
            envs.reset(options={"reset_mask": np.arange(101) == 0})
        with pytest.raises(TypeError, match="single envs"):
            FiniteEpisodes(envs, [1])


@pytest.mark.slow
def test_ale_pys_vector_env():
    from ale_py.vector_env import AtariVectorEnv

    shards = [functools.partial(AtariVectorEnv, "breakout", size, num_threads=1) for size in (2, 1)]
    with shmvec.ShardedVectorEnv(shards) as envs:
        assert_equals_its_shards_alone(envs, [make() for make in shards], 200)


@pytest.mark.slow
def test_wrappers_read_ale_pys_final_observations():
    """It gives no mask for them, and a row for every env as soon as one has ended."""
    from ale_py.vector_env import AtariVectorEnv

    make = functools.partial(AtariVectorEnv, "breakout", 2, autoreset_mode="SameStep")
    alone, expected = make(), []
    recorder = RecordTransitions(shmvec.ShardedVectorEnv([make] * 2))
    with NormalizeObservation(recorder) as envs:
        envs.reset(seed=0), alone.reset(seed=0)
        for _ in range(150):
            envs.step(np.array([1, 0, 0, 0]))
            obs, _, ended, _, infos = alone.step(np.array([1, 0]))
            expected += [(infos["final_obs"] if ended[at] else obs)[at].copy() for at in range(2)]
        steps = recorder.take()
    assert steps.terminated.any() and not steps.terminated[steps.env_ids == 1].any()
    assert np.array_equal(steps.next_obs[steps.env_ids < 2], expected)


@pytest.mark.slow
def test_ale_pys_seeds_and_mask_of_final_observations():
    from ale_py.vector_env import AtariVectorEnv

    make = functools.partial(
        AtariVectorEnv, "breakout", autoreset_mode="SameStep", episodic_life=True
    )
    alone, seeds, ends = make(4), np.array([7, 3, 9, 1]), 0
    with shmvec.ShardedVectorEnv([functools.partial(make, 2)] * 2) as envs:
        assert_same(envs.reset(seed=seeds), alone.reset(seed=seeds))
        for actions in np.random.default_rng(0).integers(0, 4, (80, 4)):
            *_, ended, _, infos = envs.step(actions)
            theirs, ends = alone.step(actions)[4], ends + ended.sum()
            if ended.any():
                assert (infos["_final_obs"] == ended).all()
                assert (infos["final_obs"][ended] == theirs["final_obs"][ended]).all()
    assert ends


def test_first_k_and_calls_in_whole_shards():
    with RecordTransitions(in_shards(counters(6, length=2))) as envs:
        envs.send_reset()
        for _ in range(20):
            batch = envs.recv(2)
            assert len(batch.env_ids) >= 2 and (batch.first == (batch.obs[:, 2] == 0)).all()
            ids = batch.env_ids[::-1]
            envs.send(10 + ids, ids)
        envs.recv()
        steps = envs.take()
        assert len(steps) > 20 and (steps.next_obs[:, 3] == 10 + steps.env_ids).all()
        assert (steps.next_obs[:, 2] == steps.obs[:, 2] + 1).all()
        with pytest.raises(ValueError, match=r"split shard 1.*env 4"):
            envs.send([0, 0], [2, 3])
        envs.set_attr("length", [7, 8], [1, 0])
        assert envs.call_on([5, 1, 0], "run", lambda env: env.length) == (2, 7, 8)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("fault", [RAISE, KILL])
def test_a_lost_shard_loses_its_rows(mode, fault):
    lost = np.repeat([False, True, False], SIZES)
    inner = in_shards(counters(6, Faulty), mode, num_workers=3, on_error="restart")
    with RecordEpisodeStatistics(inner) as envs:
        envs.reset()
        last = envs.step(np.ones(6, int))[0]
        obs, rewards, _, truncated, infos = envs.step(np.where(np.arange(6) == 3, fault, 1))
        assert (
            truncated.tolist() == infos["restarted"].tolist() == (rewards == 0).tolist() == [*lost]
        )
        assert_same(
            np.stack(infos["final_obs"][lost]) if mode == "SameStep" else obs[lost], last[lost]
        )
        if mode == "NextStep":
            obs = envs.step(np.ones(6, int))[0]
        if mode == "Disabled":
            obs = envs.reset(options={"reset_mask": lost})[0]
        assert obs[lost, 2].tolist() == [0] * 3 and envs.episode_count == 0


def test_an_error_names_the_shards_rows():
    with in_shards(counters(6, Faulty)) as envs:
        envs.reset()
        with pytest.raises(ZeroDivisionError) as caught:
            envs.step(np.where(np.arange(6) == 3, RAISE, 1))
        assert caught.value.env_ids == (2, 3, 4)


def test_the_wrong_class_is_named():
    shard = functools.partial(SyncVectorEnv, counters(2))
    with pytest.raises(TypeError, match="ShardedVectorEnv"):
        shmvec.AsyncVectorEnv([shard])
    with pytest.raises(TypeError, match="AsyncVectorEnv"):
        shmvec.ShardedVectorEnv(counters(1))
    with pytest.raises(ValueError, match="modes must agree"):
        shmvec.ShardedVectorEnv([shard, functools.partial(shard, autoreset_mode="SameStep")])
