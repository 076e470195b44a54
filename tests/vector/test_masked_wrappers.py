"""A masked reset through a user's wrapper, which gets only the new rows."""

import dataclasses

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
