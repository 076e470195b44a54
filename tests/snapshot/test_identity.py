"""What an env tells apart by identity, or reaches through another object, stays so."""

import copy
import random
import sqlite3
import weakref

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers.utils import RunningMeanStd

from shmvec.wrappers import Replayable
from tests.snapshot.test_snapshots import assert_resumes
from tests.snapshot.test_state import assert_refused, holding, pool
from tests.support import scripts
from tests.support.envs import Counter

STATISTICS = RunningMeanStd(shape=(4,))

TILES = """
import enum, pathlib, shmvec, sys
from tests.support.envs import Counter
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
    from tests.support.envs import Counter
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
@pytest.mark.slow
def test_a_set_keeps_its_order_through_later_changes(size, item):
    def use(held):
        free, dice = held
        for _ in range(size):
            free.add(item(dice.randrange(8 * size)))
            free.discard(item(dice.randrange(8 * size)))
        taken = free.pop(), dice.choice([None, *free]), *free
        return hash(tuple(filter(None, taken))) % 10**9

    assert_resumes(holding(lambda: ({item(8 * size)}, random.Random(0)), use))


class FreshFloats(set):
    def __iter__(self):
        return map(float, super().__iter__())


def test_a_set_that_shows_other_objects_than_it_holds():
    assert_resumes(holding(lambda: FreshFloats(range(1000, 1040)), lambda x: sum(set.copy(x))))


TABLES = """
import pathlib, shmvec, sys, types
import numpy as np
from tests.support.envs import Counter
class Tile:
    def __init__(self, value):
        self.value = value
COLOURS, PRICES = {"coin": Tile(np.ones(3))}, {Tile("gem"): Tile(len)}
ROOMS = types.SimpleNamespace(hall=Tile(None))
ROOMS.hall.value = Tile(ROOMS.hall)
ORDER = [Tile(name) for name in sys.argv[1].split()]
GOALS = [Tile((lambda name: lambda: name)(name)) for name in sys.argv[1].split()]
MAZE = [Tile(None) for _ in range(60)]
for at, room in enumerate(MAZE):
    room.value = MAZE[at - 1]
class Grid(Counter):
    self_contained = True
    def now(self):
        moved = ORDER[-1], GOALS[-1]
        return COLOURS["coin"], *PRICES, *PRICES.values(), ROOMS.hall.value, MAZE[7], *moved
    def reset(self, **kwargs):
        self.held = self.now()
        return super().reset(**kwargs)
    def look(self):
        return [one is other for one, other in zip(self.held, self.now())]
with shmvec.AsyncVectorEnv([Grid]) as envs:
    if not (saved := pathlib.Path("state")).exists():
        envs.reset()
        saved.write_bytes(envs.snapshot())
    envs.restore(saved.read_bytes())
    print(*envs.call("look")[0])
"""


def test_constants_of_any_content_and_place():
    for names in ("a b", "new a b"):
        assert scripts.output_of(TABLES, names).split() == ["True"] * 7


class Place:
    def __init__(self, at):
        self.links, self.at = set(), at

    def __hash__(self):
        return hash(self.at)

    def __eq__(self, other):
        return self.at == other.at


def test_a_graph_of_objects_that_hash_by_their_attributes():
    def make():
        one, other = Place((0, 0)), Place((1, 1))
        one.links.add(other)
        other.links.add(one)
        return one

    def use(one):
        (other,) = one.links
        return one in other.links and list(vars(other)) == ["links", "at"]

    assert_resumes(holding(make, use))


def test_an_address_as_a_key_is_refused():
    assert_refused(holding(lambda: (node := Node(), {id(node): 5}), len), "`id` of a Node")
    assert_resumes(holding(lambda: (node := Node(), id(node)), len))


def test_a_listed_layer_with_a_modules_object_is_refused():
    def make():
        env = gymnasium.wrappers.NormalizeObservation(gymnasium.make("CartPole-v1"))
        env.obs_rms = STATISTICS
        return env

    assert_refused(pool(make), "a module's RunningMeanStd")


# What a wrapper does to the env beneath


class Tracks(Counter):
    """Its hooks hold all that it changes itself."""

    def save_state(self):
        return self.episode, self.steps, self.seeds

    def load_state(self, state):
        self.episode, self.steps, self.seeds = copy.deepcopy(state)


class Draws(Counter):
    wind = np.zeros(1)

    def step(self, action):
        obs, _, *rest = super().step(action)
        drawn = self.np_random.random() + (
            self.steps % 2 and np.random.random() + random.gauss(0, 1)
        )
        return obs, drawn + self.wind[0], *rest


class Meddles(gymnasium.Wrapper):
    self_contained = True

    def __init__(self, env, meddle):
        super().__init__(env)
        self.meddle, self.action_space = meddle, copy.deepcopy(env.action_space)

    def reset(self, **kwargs):
        result = self.env.reset(**kwargs)
        self.meddle(self)
        return result

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return obs, reward + (self.meddle(self) or 0), *rest


MEDDLING = {
    "np_random": lambda wrapper: wrapper.np_random.random(),
    "a space": lambda wrapper: wrapper.env.action_space.sample(),
    "the global generators": lambda _: np.random.random() + random.random(),
    "a left-over normal draw": lambda _: random.gauss(0, 1),
    "an attribute": lambda x: setattr(x.unwrapped, "wind", x.np_random.random(1)),
}


@pytest.mark.parametrize("name", MEDDLING)
@pytest.mark.parametrize("make", [Tracks, lambda: Replayable(Draws())], ids=["hooks", "replay"])
def test_a_wrapper_above_hooks(make, name):
    assert_resumes(pool(lambda: Meddles(make(), MEDDLING[name])))


def test_frames_that_are_set_between_steps_do_not_pile_up():
    def draw(wrapper):
        wrapper.unwrapped.frame = np.random.default_rng(wrapper.unwrapped.steps).random(1 << 15)

    with pool(lambda: Meddles(Replayable(Counter(length=99)), draw))() as envs:
        envs.reset()
        for _ in range(40):
            envs.step([0])
        assert len(envs.snapshot()) < 2e6


@pytest.mark.parametrize("threaded", [True, "loop"])
def test_hooks_run_on_the_thread_that_built_the_env(threaded):
    class Bound(Tracks):
        def __init__(self):
            super().__init__()
            self.database = sqlite3.connect(":memory:")

        def save_state(self):
            return self.database.execute("select 1") and super().save_state()

        def load_state(self, state):
            return self.database.execute("select 1") and super().load_state(state)

    assert_resumes(pool(Bound, threaded=threaded), before=[2])
