"""What an env tells apart by identity, or reaches through another object, stays so."""

import random
import weakref

import numpy as np
import pytest

from tests import scripts
from tests.core.test_snapshot_state import assert_refused, holding
from tests.core.test_snapshots import assert_resumes

TILES = """
import enum, pathlib, shmvec, sys
from tests.envs import Counter
class Tile:
    def __init__(self, name):
        self.name = name
class Kinds:
    WALL = Tile("wall")
Cell = enum.Enum("Cell", sys.argv[2].split())
TILES = {"coin": [Tile("coin")]}
SAMPLES = [Tile(name) for name in sys.argv[2].split()]
class Grid(Counter):
    self_contained = True
    def reset(self, **kwargs):
        self.held = TILES["coin"][0], Kinds.WALL, Cell.food, SAMPLES[0]
        return super().reset(**kwargs)
    def look(self):
        coin, wall, cell, sample = self.held
        return coin is TILES["coin"][0], wall is Kinds.WALL, cell.name, sample.name
with shmvec.AsyncVectorEnv([Grid] * 2, num_workers=1, context=sys.argv[1]) as envs:
    if not (saved := pathlib.Path("state")).exists():
        envs.reset()
        saved.write_bytes(envs.snapshot())
    envs.restore(saved.read_bytes())
    print(*envs.call("look")[1])
"""


@pytest.mark.parametrize("context", ["fork", pytest.param("forkserver", marks=pytest.mark.slow)])
def test_constants_come_back_as_themselves_even_in_a_corrected_script(context):
    for names in ("food lava", "lava food"):
        assert scripts.output_of(TILES, context, names) == "True True food food"


def test_what_a_factory_took_from_the_script_is_each_envs_own():
    code = """
    import shmvec
    from tests.envs import Counter
    class Sim:
        pass
    class Env(Counter):
        self_contained = True
        def __init__(self, sim):
            super().__init__()
            self.sim = sim
        def tick(self):
            self.sim.time += 1
            return self.sim.time
    sim = Sim()
    sim.time = 0
    apart, together = (shmvec.AsyncVectorEnv([lambda: Env(sim)] * 2, num_workers=n) for n in (2, 1))
    with apart, together:
        apart.reset()
        together.restore(apart.snapshot())
        print(*together.call("tick"))"""
    assert scripts.output_of(code) == "1 1"


def test_a_record_stays_a_view_of_its_table():
    def make():
        table = np.zeros(3, [("x", "f8"), ("y", "i4")])
        return table, table[1]

    def use(held):
        held[1]["x"] += 1
        return held[0]["x"].sum()

    assert_resumes(holding(make, use))


class Node:
    pass


def test_a_weak_proxy_is_refused():
    assert_refused(holding(lambda: (node := Node(), weakref.proxy(node)), len), "copy")


@pytest.mark.parametrize("size", [3, 40, 3000])
@pytest.mark.parametrize("item", [int, lambda at: (at % 7, at // 7)], ids=["numbers", "cells"])
def test_a_set_keeps_its_order_through_later_changes(size, item):
    def use(held):
        free, dice = held
        for _ in range(size):
            free.add(item(dice.randrange(8 * size)))
            free.discard(item(dice.randrange(8 * size)))
        taken = free.pop(), dice.choice([None, *free]), *free
        return hash(tuple(filter(None, taken))) % 10**9

    assert_resumes(holding(lambda: ({item(8 * size)}, random.Random(0)), use))
