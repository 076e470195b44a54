"""`ModelRollout(once=True)`: a row that has ended is padding, which nothing above counts."""

import asyncio
import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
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
from tests.support.compare import assert_same

MODES = ["NextStep", "SameStep", "Disabled"]
HORIZON, FUSES = 5, [3, 1, 9, 5, 2, 4, 9]
LENGTHS = [min(fuse, HORIZON) for fuse in FUSES]
STARTS = np.array([[row, fuse, 0] for row, fuse in enumerate(FUSES)], float)
STEPS = [[row, FUSES[row], t] for row, length in enumerate(LENGTHS) for t in range(length)]


class Fuse(gymnasium.Env):
    """Shows a name, the length of its episode, and its steps so far."""

    observation_space, action_space = spaces.Box(0, 99, (3,), float), spaces.Discrete(2)
    self_contained = True

    def __init__(self, row=0):
        self.row, self.resets = row, 0

    def reset(self, *, seed=None, options=None):
        self.resets += 1
        return STARTS[(options or {}).get("sample", self.row)].copy(), {}

    def reward(self, obs, action, next_obs):
        assert obs[2] < min(obs[1], HORIZON)
        return 1.0 + obs[0]

    def done(self, next_obs):
        assert next_obs[2] <= min(next_obs[1], HORIZON)
        return next_obs[2] == next_obs[1]


def burn(obs, actions):
    assert len(obs) and (obs[:, 2] < np.minimum(obs[:, 1], HORIZON)).all()
    return obs + np.array([0, 0, 1])


def imagined(mode="NextStep", size=7, model=burn, once=True, **options):
    real = shmvec.AsyncVectorEnv(
        [functools.partial(Fuse, row) for row in range(size)], autoreset_mode=mode, num_workers=0
    )
    return ModelRollout(real, model, horizon=HORIZON, once=once, **options)


def shard(size, mode):
    real = SyncVectorEnv([functools.partial(Fuse, x) for x in range(size)], autoreset_mode=mode)
    return ModelRollout(real, burn, horizon=HORIZON, once=True)


def zeros(obs):
    return np.zeros(len(obs), int)


def in_lock_step(envs, options):
    envs.reset(seed=0, options=options)
    for _ in range(HORIZON + 2):
        envs.step(zeros(STARTS))


def by_first_k(envs, options):
    envs.send_reset(seed=0, options=options)
    while len(envs.in_flight):
        batch = envs.recv(3)
        envs.send(zeros(batch.obs), batch.env_ids)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("play", [in_lock_step, by_first_k])
@pytest.mark.parametrize("model", [burn, [burn] * 3], ids=["one", "ensemble"])
@pytest.mark.parametrize("options", [None, {"start_obs": STARTS}], ids=["real", "given"])
def test_each_imagined_step_counts_once(mode, play, model, options):
    inner = imagined(mode, 2 if options else 7, model)
    recorder = RecordTransitions(inner)
    totals = RecordEpisodeStatistics(recorder)
    scaled = NormalizeObservation(totals)
    with NormalizeReward(scaled, gamma=0.0) as envs:
        for turn in (1, 2):
            play(envs, options)
            assert inner.exhausted
            taken = recorder.take()
            assert sorted(taken.obs.tolist()) == STEPS
            assert (taken.next_obs - taken.obs == [0, 0, 1]).all()
            assert (taken.terminated == (taken.next_obs[:, 2] == taken.obs[:, 1])).all()
            assert (taken.truncated == (taken.next_obs[:, 2] == HORIZON)).all()
            assert sorted(totals.length_queue) == sorted(LENGTHS * turn)
        seen = np.concatenate([STARTS, taken.next_obs])
        assert_allclose(scaled.statistics.mean, seen.mean(0), atol=1e-4)
        assert_allclose(envs.statistics.var, np.var(taken.rewards), atol=1e-3)
        assert set(envs.get_attr("resets")) == {0 if options else 2}


@pytest.mark.parametrize("mode", MODES)
def test_its_padding_is_that_of_finite_episodes(mode):
    with imagined(mode) as ours, FiniteEpisodes(imagined(mode, once=False), range(7)) as theirs:
        assert not ours.exhausted
        assert ours.reset()[1]["active"].all() and theirs.reset()[1]["active"].all()
        for t in range(HORIZON + 2):
            one, other = ours.step(zeros(STARTS)), theirs.step(zeros(STARTS))
            assert_same(one[:4], other[:4])
            assert one[4]["active"].tolist() == [t < length for length in LENGTHS]
            for key in ("active", "_active", "final_obs", "_final_obs"):
                assert_same(one[4].get(key), other[4].get(key))
            assert ours.exhausted == theirs.exhausted == (t + 1 >= HORIZON)


@pytest.mark.parametrize("mode", MODES)
def test_only_a_reset_starts_a_row_again_and_its_actions_are_not_read(mode):
    inner = imagined(mode, 2, one_hot=True)
    with RecordTransitions(inner) as envs:
        envs.reset(options={"start_obs": STARTS[[1, 1, 0]]})
        envs.step([0, 0, 0])
        envs.step([99, np.nan, 0])
        with pytest.raises(ValueError, match="2 actions for 3"):
            inner.step([0, 0])
        mask = np.array([True, False, False])
        obs, infos = envs.reset(options={"reset_mask": mask, "start_obs": STARTS[[4, 4, 4]]})
        assert obs.tolist() == [[4, 2, 0], [1, 1, 1], [0, 3, 2]]
        assert infos["active"].tolist() == [True, False, True]
        while not inner.exhausted:
            envs.step([0, 0, 0])
        assert envs.take().env_ids.tolist() == [0, 1, 2, 2, 0, 2, 0]
        envs.send_reset([0])
        assert envs.recv().obs.tolist() == [[4, 2, 0]] and not inner.exhausted


def test_first_k_gives_fewer_rows_and_then_none():
    async def main(envs):
        sizes = []
        envs.send_reset([0, 1, 4])
        while not envs.exhausted:
            await envs.ready(3)
            batch = envs.recv(3)
            sizes.append(np.count_nonzero(batch.infos["active"]))
            envs.send(zeros(batch.obs), batch.env_ids)
        await envs.ready(3)
        return [*sizes, len(envs.recv(3).env_ids)]

    with imagined() as envs:
        assert asyncio.run(main(envs)) == [3, 3, 2, 1, 0]


@pytest.mark.parametrize("mode", MODES)
def test_a_dataset_above_it_starts_rows_again(mode):
    with imagined(mode, 3) as envs:
        in_order = [(length, length * (1.0 + row)) for row, length in enumerate(LENGTHS)]
        results = shmvec.evaluate(envs, zeros, range(7))
        assert [(x.length, x.episode_return) for x in results] == in_order
        finite = FiniteEpisodes(envs, range(7))
        recorder = RecordTransitions(finite)
        recorder.reset()
        while not finite.exhausted:
            recorder.step([0, 0, 0])
        assert [(x.length, x.episode_return) for x in finite.results] == in_order
        assert sorted(recorder.take().obs.tolist()) == STEPS


@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize("batch_size", [None, 7])
def test_shards_stay_ended_under_a_collector_and_through_a_snapshot(mode, batch_size):
    def pool():
        factories = [functools.partial(shard, 7, mode)] * 2
        return shmvec.ShardedVectorEnv(factories, context="fork", self_contained=True)

    with pool() as envs, pool() as others:
        collector = shmvec.Collector(envs, zeros, batch_size=batch_size)
        first, state = collector.collect(2), collector.snapshot()
        resumed = shmvec.Collector(others, zeros, batch_size=batch_size)
        resumed.restore(state)
        for rest in (collector.collect(6), resumed.collect(6)):
            assert (first.valid.sum(0) + rest.valid.sum(0)).tolist() == LENGTHS * 2
            scores = [length * (1.0 + row) for row, length in enumerate(LENGTHS)]
            assert sorted([*first.scores, *rest.scores]) == sorted(scores * 2)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("once", [False, True])
def test_a_prediction_that_is_not_finite_is_no_transition(mode, once):
    def model(obs, actions):
        return np.where(actions[:, None] == 1, np.nan, burn(obs, actions))

    totals = RecordEpisodeStatistics(imagined(mode, model=model, once=once))
    with RecordTransitions(totals) as envs:
        envs.reset(options={"start_obs": STARTS[[2, 3]]})
        envs.step(np.array([0, 0]))
        assert envs.step(np.array([0, 1]))[3].tolist() == [False, True]
        assert envs.take().next_obs.tolist() == [[2, 9, 1], [3, 5, 1], [2, 9, 2]]
        assert totals.episode_count == 0


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("once", [False, True])
def test_a_prediction_that_is_not_finite_gives_no_score(mode, once):
    def model(obs, actions):
        is_bad = np.isin(obs[:, :1], (2, 3)) & (obs[:, 2:] == 1)
        return np.where(is_bad, np.nan, burn(obs, actions))

    with NormalizeObservation(imagined(mode, 4, model, once)) as envs:
        with pytest.raises(ValueError, match="not finite"):
            shmvec.evaluate(envs, zeros, range(7))
        results = shmvec.evaluate(envs, zeros, range(7), on_failure="record")
        finite = FiniteEpisodes(envs, range(7), on_failure="record")
        finite.reset()
        while not finite.exhausted:
            finite.step([0] * 4)
    for each in results, finite.results:
        assert [x.index for x in each if "not finite" in (x.error or "")] == [2, 3]
        assert [x.length for x in each] == [3, 1, 1, 1, 2, 4, 5]


def test_the_envs_own_active_is_not_overwritten():
    class Claims(Fuse):
        def reset(self, *, seed=None, options=None):
            return super().reset()[0], {"active": False}

    envs = ModelRollout(SyncVectorEnv([Claims]), burn, once=True)
    with pytest.raises(ValueError, match="is taken"):
        envs.reset()
