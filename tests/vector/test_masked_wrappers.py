"""A masked reset through a user's wrapper, which gets only the new rows."""

import dataclasses
import tracemalloc

import numpy as np
import pytest
from gymnasium import spaces

import shmvec
from shmvec import wrappers
from shmvec.wrappers import BatchWrapper
from tests.support.compare import assert_same
from tests.support.envs import Counter


def pool(mode="NextStep"):
    factories = [lambda name=name: Counter(name, 2 + name) for name in range(4)]
    return shmvec.AsyncVectorEnv(factories, autoreset_mode=mode, num_workers=0)


class Describes(BatchWrapper):
    """Its infos follow from each row alone, so a whole batch is the reference."""

    def process_batch(self, batch):
        return dataclasses.replace(batch, infos=batch.infos | self.describe(batch.obs))

    @staticmethod
    def describe(obs):
        names = [f"env {name:.0f}" for name in obs[:, 0]]
        nested = {"version": 1, "steps": obs[:, 2].copy()}
        return {"legal": obs[:, 1:3] > 1, "names": names, "nested": nested, "scale": np.r_[7, 8]}


class Copies(BatchWrapper):
    def process_batch(self, batch):
        return dataclasses.replace(batch, obs=batch.obs.reshape(len(batch.obs), -1).copy())


def test_a_masked_reset_gives_a_wrapper_no_row_twice():
    class LastTwo(BatchWrapper):
        def __init__(self, envs):
            super().__init__(envs)
            self.steps = np.zeros((4, 2))
            self.single_observation_space = spaces.Box(0, 9, (2,))

        def process_batch(self, batch):
            ids = batch.env_ids
            self.steps[ids] = np.c_[self.steps[ids, 1] * ~batch.first, batch.obs[:, 2]]
            return dataclasses.replace(batch, obs=self.steps[ids], infos=batch.infos | {"size": 2})

    with LastTwo(inner := pool("Disabled")) as envs:
        envs.reset()
        for _ in range(2):
            envs.step([0] * 4)
        inner.send([0], [3])  # this row is new to the wrapper
        inner.recv()
        obs, infos = envs.reset(options={"reset_mask": np.arange(4) == 0})
        assert obs.tolist() == [[0, 0], [1, 2], [1, 2], [2, 3]]
        assert (infos["episode_number"].tolist(), infos["size"]) == ([2, 0, 0, 0], 2)
        assert envs.step([0] * 4)[0].tolist() == [[0, 1], [2, 3], [2, 3], [3, 4]]


@pytest.mark.parametrize("above", [lambda envs: envs, Copies])
@pytest.mark.parametrize("chosen", [[2], [2, 3], [0, 1, 3]])
def test_the_other_rows_keep_the_infos_that_a_wrapper_gave_them(chosen, above):
    mask = np.isin(range(4), chosen)
    with above(Describes(pool("Disabled"))) as envs:
        envs.reset()
        envs.step([0] * 4)
        envs.send([0], [1])
        envs.recv()
        obs, infos = envs.reset(options={"reset_mask": mask})
        assert obs[:, 2].tolist() == np.where(mask, 0, [1, 2, 1, 1]).tolist()
        expected = {"episode_number": 2 * mask, "_episode_number": mask} | Describes.describe(obs)
        assert_same(infos, expected)
        assert_same(envs.restore(envs.snapshot()), (obs, expected))


def test_a_reset_that_starts_nothing_gives_the_wrapper_no_batch():
    with Copies(Describes(wrappers.FiniteEpisodes(pool(), range(4)))) as envs:
        envs.reset()
        for _ in range(5):
            last = envs.step([0] * 4)[0]
        obs, infos = envs.reset(options={"reset_mask": np.ones(4, bool)})
    assert_same(obs, last)
    assert not infos["active"].any() and infos["names"] == Describes.describe(last)["names"]


def test_idle_envs_repeat_their_rows_and_keep_no_whole_batches_alive():
    class Widens(Describes):
        def process_batch(self, batch):
            batch = super().process_batch(batch)
            return dataclasses.replace(batch, obs=np.tile(batch.obs, 1000))

    size, shown = 64, {}
    factories = [lambda name=name: Counter(name, 1000) for name in range(size)]
    with Widens(shmvec.AsyncVectorEnv(factories, num_workers=0)) as envs:
        obs, _ = envs.reset(seed=0)
        tracemalloc.start()
        for count in range(size, 0, -1):  # each time, one more env stays idle
            envs.send(np.zeros(count, int), np.arange(count)[::-1])
            batch = envs.recv()
            shown |= dict(zip(batch.env_ids.tolist(), batch.obs[:, :3].tolist(), strict=True))
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert held < 12 * obs.nbytes  # all the batches together are 32 times as large
        obs, infos = envs.reset(options={"reset_mask": np.arange(size) == 0})
    assert obs[1:, :3].tolist() == [shown[env_id] for env_id in range(1, size)]
    assert infos["nested"]["steps"].tolist() == obs[:, 2].tolist() == [0, *range(size - 1, 0, -1)]
