"""An array that many envs hold is read once, and one that an env has written to is its own."""

import functools
import mmap
import os
import re
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import shmvec
from tests.support.envs import Counter

SIZE = 1 << 21


class Reader(Counter):
    self_contained = True

    def __init__(self, data):
        super().__init__()
        self.data = data

    def touched(self):
        """Return how many datasets' worth of shared pages this process has looked at."""
        return int(re.search(r"RssShmem:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 2048

    def write(self, at):
        self.data[at] = 7

    def written(self):
        return np.flatnonzero(self.data == 7).tolist()


def readers(count):
    data = np.ones(SIZE, np.uint8)
    return shmvec.AsyncVectorEnv([lambda: Reader(data)] * count, num_workers=1)


@pytest.mark.skipif(not Path("/proc/self/pagemap").exists(), reason="only Linux says what changed")
def test_a_captured_dataset_is_read_once():
    with readers(12) as envs:
        envs.reset()
        before = envs.call("touched")[0]
        envs.snapshot()
        assert 0.9 < envs.call("touched")[0] - before < 3


def test_one_written_byte_is_saved():
    places = [[], [0], [], [SIZE - 1], [mmap.PAGESIZE * 100], []]
    with readers(6) as envs, readers(6) as other:
        envs.reset()
        for source, target in [(envs, other), (other, envs)]:  # captured, and then restored
            for env_id, own in enumerate(places):
                for at in own:
                    source.call_on([env_id], "write", at)
            target.restore(source.snapshot())
            assert list(target.call("written")) == places
            places[2].append(5)


@functools.cache
def one_for_the_process():
    return np.zeros(SIZE, np.uint8)


class Borrower(Counter):
    def save_state(self):
        one_for_the_process()[0] = self.name
        return one_for_the_process()

    def load_state(self, state):
        self.name = int(state[0])


class Simulator:
    def __init__(self, name):
        self.name = name

    def __getstate__(self):
        one_for_the_process()[0] = self.name
        return one_for_the_process()[:-1]

    def __setstate__(self, state):
        self.name = int(state[0])


class Owner(Counter):
    def __init__(self, name):
        super().__init__()
        self.simulator = Simulator(name)

    def names(self):
        return self.simulator.name


def test_hooks_may_fill_one_buffer_in_turn():
    factories = [functools.partial(Borrower, name) for name in (1, 2)]
    with shmvec.AsyncVectorEnv(factories, num_workers=1) as envs:
        envs.reset()
        envs.restore(envs.snapshot(), [1, 0])
        assert envs.get_attr("name") == (2, 1)


def test_pickles_may_fill_one_buffer_in_turn():
    factories = [functools.partial(Owner, name) for name in (1, 2)]
    with shmvec.AsyncVectorEnv(factories, num_workers=1) as envs:
        envs.reset()
        envs.restore(envs.snapshot(check=False), [1, 0])
        assert envs.call("names") == (2, 1)


class Adder(Counter):
    self_contained = True

    def __init__(self, *arrays):
        super().__init__()
        self.arrays = arrays

    def add(self):
        self.arrays[0][-1] += 1
        return [int(each.ravel()[-1]) for each in self.arrays]


def copy_on_write():
    np.save("zeros.npy", np.zeros(SIZE // 8))
    return np.load("zeros.npy", mmap_mode="c")


def lent_row():
    class Blank(Counter):
        observation_space = spaces.Box(0, 9, (SIZE // 8,), np.float64)

        def reset(self, *, seed=None, options=None):
            return np.zeros(SIZE // 8), {}

    with shmvec.AsyncVectorEnv([Blank], num_workers=1) as envs:
        obs = envs.reset()[0]
    assert not obs.flags.owndata
    return obs[0]


@pytest.mark.parametrize("make", [lambda: np.ma.zeros(SIZE // 8), copy_on_write, lent_row])
def test_each_env_has_its_own_of_an_unusual_array(make):
    first = make()
    second, size = first.copy(), os.cpu_count() + 1
    with shmvec.AsyncVectorEnv([lambda: Adder(first, second)] * size) as envs:
        envs.reset()
        state = envs.snapshot()
        for _ in range(2):
            assert envs.call("add") == ([1, 0],) * size
            envs.restore(state)
