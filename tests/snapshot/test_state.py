"""Whatever an env holds comes back right or is refused, and a snapshot changes nothing."""

import collections
import csv
import random
import tempfile
import threading
import time
import types
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import shmvec
from shmvec import wrappers
from tests.snapshot.test_snapshots import assert_resumes
from tests.support import scripts
from tests.support.compare import assert_same
from tests.support.envs import RAISE, Counter, Faulty, counters

WORLD = {"time": 0}
SHARED_GENERATOR = np.random.default_rng(0)


class Holding(Counter):
    """Holds what `make` gives, and pays what `use` makes of it."""

    self_contained = True

    def __init__(self, make, use):
        super().__init__()
        self.held, self.use = make(), use

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, float(self.use(self.held)), *rest


def pool(factory, size=1, **options):
    return partial(shmvec.AsyncVectorEnv, [factory] * size, **options)


def holding(make, use, size=1, **options):
    return pool(partial(Holding, make, use), size, **options)


def assert_refused(make, words):
    with make() as envs:
        envs.reset(seed=0)
        with pytest.raises(shmvec.SnapshotError, match=words):
            envs.snapshot()


def rewards(envs):
    return envs.step(np.zeros(envs.num_envs, int))[1]


# Objects


class Forgetful:
    def __init__(self, handle=None):
        self.count, self.handle = 0, handle

    def __getstate__(self):
        return {"count": 0, "handle": None}


class Rebuilt(Forgetful):
    def __reduce__(self):
        return Rebuilt, ()


class ForgetfulDict(Forgetful, dict):
    pass


class ForgetfulQueue(Forgetful, collections.deque):
    pass


class ForgetfulWithNew(Forgetful):
    def __new__(cls):
        return super().__new__(cls)


class Dice(random.Random):
    count = 0


def counted(held):
    held.count += 1
    return held.count


@pytest.mark.parametrize(
    "kind", [Forgetful, Rebuilt, ForgetfulDict, ForgetfulQueue, ForgetfulWithNew, Dice]
)
def test_pickling_hooks_lose_nothing(kind):
    assert_resumes(holding(kind, counted), before=[3])


def test_private_and_inherited_slots_come_back():
    class Base:
        __slots__ = "__count"

        def __init__(self):
            self.__count = 0

        def __getstate__(self):
            return None

        def count(self):
            self.__count += 1
            return self.__count

    class Slotted(Base):
        __slots__ = ("__weakref__", "unset")

    assert_resumes(holding(Slotted, Slotted.count, num_workers=0), before=[3])


def test_pickling_hooks_serve_only_on_the_users_word():
    make = holding(lambda: Forgetful(x for x in ""), counted)
    assert_refused(make, r"Holding\.held\.handle")
    with make() as envs:
        envs.reset()
        envs.restore(envs.snapshot(check=False))


@pytest.mark.parametrize(
    "parts",
    [
        (lambda: spaces.Discrete(10**6), lambda space: space.sample()),
        (lambda: SHARED_GENERATOR, lambda generator: generator.random()),
    ],
    ids=["unseeded", "a module's"],
)
def test_a_generator_comes_back(parts):
    with holding(*parts)() as envs:
        envs.reset()
        state, expected = envs.snapshot(), rewards(envs)
        envs.restore(state)
        assert rewards(envs) == expected


def test_a_hook_may_give_what_a_module_holds():
    class Global(Counter):
        def observe(self, action):
            WORLD["time"] += 1
            return super().observe(WORLD["time"])

        def save_state(self):
            return WORLD, self.steps

        def load_state(self, state):
            WORLD["time"], self.steps = state[0]["time"], state[1]

    assert_resumes(pool(partial(Global, length=99)), before=[3])


def test_an_env_with_a_compiled_base_is_refused():
    class Stack(Counter, list):
        self_contained = True

    assert_refused(pool(Stack), "Stack has a compiled base")


def of_a_large_array():
    whole = np.zeros(9_000_000)
    return whole[5:9], whole


def of_one_buffer():
    buffer = bytearray(80)
    return np.frombuffer(buffer)[5:], np.frombuffer(buffer, offset=8)


def strided():
    whole = np.zeros(9)
    return whole, np.lib.stride_tricks.sliding_window_view(whole, 3)


def transposed():
    whole = np.zeros((2, 3, 4)).transpose(1, 0, 2).copy("K")
    return whole[1], whole


def of_objects():
    whole = np.zeros((3, 2), object)
    return whole[::-1, 1], whole


def test_a_view_of_a_dict_stays_one():
    def make():
        return (counts := {0: 0}), counts.values(), types.MappingProxyType(counts)

    def use(held):
        held[0][0] += 1
        return sum(held[1]) + held[2][0]

    assert_resumes(holding(make, use), before=[2], after=2)


def through_the_other(pair):
    pair[0][...] += 1
    return pair[1].sum()


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(of_a_large_array, marks=pytest.mark.slow),
        of_one_buffer,
        strided,
        transposed,
        of_objects,
    ],
)
def test_a_view_stays_a_view(make):
    assert_resumes(holding(make, through_the_other), before=[2, 1], after=2)


@pytest.mark.parametrize(
    "make",
    [
        lambda: (buffer := bytearray(8), np.frombuffer(buffer)),
        lambda: (whole := np.zeros((2, 2)), whole.view(np.recarray)),
        lambda: memoryview(np.zeros(2)),
    ],
)
def test_a_view_that_would_be_a_copy_is_refused(make):
    assert_refused(holding(make, len), r"Holding\.held.*view")


class PaysAtTheEnd(gymnasium.Wrapper):
    self_contained = True

    def __init__(self, env):
        super().__init__(env)
        core = env.unwrapped
        self.views = core.data.qpos[:1], core.data.body(1).xpos, core.model.body_mass

    def step(self, action):
        obs, _, *rest = self.env.step(action)
        self.views[2][1] += 0.1
        return obs, self.views[0][0] + self.views[1][0], *rest


@pytest.mark.slow
def test_views_into_mujoco():
    make = partial(shmvec.make_vec, "InvertedPendulum-v5", 1)
    assert_resumes(partial(make, wrappers=[PaysAtTheEnd]), before=[3, 2])
    assert_refused(
        partial(make, wrappers=[wrappers.Replayable, PaysAtTheEnd]), "views holds a view"
    )


class HookedWrapper(gymnasium.Wrapper):
    def save_state(self):
        return self.env.episode, self.env.steps, self.env.seeds

    def load_state(self, state):
        self.env.episode, self.env.steps, self.env.seeds = state


class Peeks(gymnasium.Wrapper):
    self_contained = True

    def __init__(self, env):
        super().__init__(env)
        self.core, self.seeds = env.unwrapped, env.unwrapped.seeds

    def step(self, action):
        obs, _, *rest = self.env.step(action)
        return obs, self.core.steps + 10 * (self.seeds is self.unwrapped.seeds), *rest


def test_a_wrapper_keeps_its_hold_on_what_hooks_save():
    assert_resumes(pool(lambda: Peeks(HookedWrapper(Counter()))), before=[1])


class Level(Counter):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()

    def step(self, action):
        with self.lock:
            return super().step(action)


class Adapter(Counter):
    self_contained = True

    def __init__(self, *levels):
        super().__init__(length=4)
        self.levels = levels

    def reset(self, **options):
        self.env = self.levels[self.episode % len(self.levels)]()
        self.env.reset()
        return super().reset(**options)

    def step(self, action):
        return self.env.step(action)[0], *super().step(action)[1:]


@pytest.mark.parametrize(
    "levels",
    [
        [Level, lambda: gymnasium.wrappers.TimeLimit(Counter(7), 9)],
        [lambda: HookedWrapper(Counter())],
    ],
    ids=len,
)
def test_an_inner_env_that_reset_builds(levels):
    assert_resumes(pool(partial(Adapter, *levels)), before=[2, 1, 4], after=6)


def test_an_episodes_time_leaves_out_the_pause():
    with pool(lambda: gymnasium.wrappers.RecordEpisodeStatistics(Counter()))() as envs:
        envs.reset()
        state, (started,) = envs.snapshot(), envs.get_attr("episode_start_time")
        envs.restore(state)
        assert started < envs.get_attr("episode_start_time")[0] < time.perf_counter()


# Files


class Log:
    def __init__(self, name):
        self.file, self.count = open(name, "w", buffering=1), 0  # noqa: SIM115
        self.writers = {"csv": [csv.DictWriter(self.file, ["n", "x"], delimiter=";")]}

    def note(self):
        self.count += 1
        self.writers["csv"][0].writerow({"n": self.count, "x": 0})
        return self.count

    def __del__(self):
        self.file.close()


def test_an_output_file_stays_each_envs_own_and_goes_on():
    factories = [partial(Holding, partial(Log, name), Log.note) for name in "ab"]
    with shmvec.AsyncVectorEnv(factories) as envs:
        envs.reset()
        rewards(envs)
        state = envs.snapshot([0])
        rewards(envs)
        envs.restore(state)
        assert rewards(envs).tolist() == [2, 2]
        assert [Path(name).read_text().split() for name in "ab"] == [["1;0", "2;0", "2;0"]] * 2


def test_a_temporary_file_is_a_file():
    def write(file):
        file.write("x")
        return file.tell()

    with holding(partial(tempfile.NamedTemporaryFile, "w", dir="."), write)() as envs:
        envs.reset()
        state = envs.snapshot()
        rewards(envs)
        envs.restore(state)
        assert rewards(envs).tolist() == [2]
    assert_refused(holding(partial(tempfile.NamedTemporaryFile, dir="."), id), "open for reading")


def test_a_file_that_only_a_reset_opens_is_continued():
    class Writes(Counter):
        self_contained, file = True, None

        def reset(self, **options):
            self.file = open("log", "wb", buffering=0)  # noqa: SIM115
            return super().reset(**options)

        def step(self, action):
            self.file.write(b"%d" % self.steps)
            return super().step(action)

    with pool(Writes)() as envs, pool(Writes)() as other:
        envs.reset()
        rewards(envs)
        other.restore(envs.snapshot())
        rewards(other)
    assert Path("log").read_text() == "01"


@pytest.mark.parametrize("mode", ["r", "rb", "r+"])
def test_a_file_that_is_read_is_refused(mode):
    Path("data").write_text("12")
    assert_refused(holding(partial(open, "data", mode), id), r"Holding\.held .*open for reading")


def test_a_mapped_file_is_the_one_that_was_open():
    class Days(Counter):
        self_contained = True

        def reset(self, **options):
            self.prices = np.load(f"{self.episode % 2}.npy", mmap_mode="r")
            return super().reset(**options)

        def observe(self, action):
            return super().observe(action) + self.prices[self.steps]

    np.save("0.npy", np.arange(9.0)), np.save("1.npy", -np.arange(9.0))
    assert_resumes(pool(Days), before=[7, 4])


# Seeds


def many_generators():
    legacy = np.random.RandomState(0)
    legacy.normal()  # leaves a draw over
    inner = np.random.default_rng(0)
    return [
        np.random.default_rng(0).random,
        {"deep": collections.deque([partial(np.random.Generator(np.random.Philox(0)).random)])},
        legacy.normal,
        random.Random(0).random,
        np.random.PCG64(0).random_raw,
        lambda: inner.random(),
        spaces.Box(0, 1, (), np.float64, seed=0).sample,
        spaces.Box(0, 1, (), np.float64).sample,
    ]


class Draws(Counter):
    self_contained = True

    def __init__(self):
        super().__init__()
        self.held = many_generators()

    def step(self, action):
        calls = [x["deep"][0] if isinstance(x, dict) else x for x in self.held]
        draws = np.array([self.np_random.random(), *(float(call()) for call in calls)])
        return self.observe(draws.sum()), 0.0, False, False, {"draws": draws}


class HookedDraws(Draws):
    def save_state(self):
        return self.steps

    def load_state(self, state):
        self.steps = state


@pytest.mark.parametrize("make", [Draws, HookedDraws, lambda: wrappers.Replayable(Draws())])
def test_a_seed_gives_every_generator_a_stream_of_its_own(make):
    def draws(envs, seed):
        envs.restore(state, seed=seed)
        return envs.step([0] * 3)[4]["draws"]

    with pool(make, 3)() as envs, pool(make, 3, num_workers=1)() as other:
        envs.reset(seed=0)
        state = envs.snapshot([0])
        drawn = draws(envs, 5)
        assert len(set(drawn.ravel())) == drawn.size
        assert drawn[:, 0].tolist() == [np.random.default_rng(x).random() for x in (5, 6, 7)]
        assert_same(draws(other, 5), drawn)
        assert_same(draws(other, 6)[:2], drawn[1:])
        if make is not HookedDraws:
            other.restore(envs.snapshot())
            assert_same(other.step([0] * 3), envs.step([0] * 3))


# Restart mode


class Noting(Faulty):
    def reset(self, **options):
        with open("resets", "a") as file:
            file.write("x")
        return super().reset(**options)

    def observe(self, action):
        return super().observe(self.np_random.random())


class HookedNoting(Noting):
    def save_state(self):
        return self.episode, self.steps, self.options, self.np_random  # `options` needs a reset

    def load_state(self, state):
        self.episode, self.steps, self.options, self.np_random = state


@pytest.mark.parametrize("seed", [0, None])
@pytest.mark.parametrize("make", [HookedNoting, lambda: wrappers.Replayable(Noting())])
def test_a_rebuilt_env_is_saved_without_a_reset(make, seed):
    with pool(make, on_error="restart")() as envs:
        envs.reset(seed=seed)
        envs.step([RAISE])
        state = envs.snapshot()
        assert Path("resets").read_text() == "x"
        future = [envs.step([0]) for _ in range(8)]
        envs.restore(state)
        assert_same([envs.step([0]) for _ in range(8)], future)


# Lists of states


def test_a_list_has_a_state_for_each_id():
    with shmvec.AsyncVectorEnv(counters(3)) as envs:
        envs.reset()
        states = [envs.snapshot([each]) for each in range(3)]
        assert envs.restore(states[:2], [2, 0])[0][:, 0].tolist() == [0, 1]
        for bad, words in [
            (states[:1], "has 1 for 3"),
            ([], "empty"),
            ([envs.snapshot()] * 3, "0 holds 3 envs"),
        ]:
            with pytest.raises(shmvec.SnapshotError, match=words):
                envs.restore(bad)
        assert envs.step([0] * 3)[0][:, 0].tolist() == [1, 1, 0]


def test_a_list_of_shards():
    shards = [partial(gymnasium.vector.SyncVectorEnv, counters(4)[at:][:2]) for at in (0, 2)]
    with shmvec.ShardedVectorEnv(shards) as envs:
        envs.reset()
        envs.restore([envs.snapshot([2, 3]), envs.snapshot([0, 1])])
        assert envs.step(np.zeros(4, int))[0][:, 0].tolist() == [2, 3, 0, 1]


# Subclasses of our wrappers


class Doubling(wrappers.Replayable):
    total = 0

    def step(self, action):
        self.total += 1
        obs, reward, *rest = super().step(2 * action)
        return obs, reward + self.total, *rest


class Scaled(wrappers.NormalizeReward):
    def __init__(self, envs):
        super().__init__(envs)
        self._seen, self.beneath = 0, envs.statistics

    def process_batch(self, batch):
        self._seen += 1
        batch.rewards[:] += self._seen + self.beneath.count
        return super().process_batch(batch)


def test_a_subclass_of_our_wrappers_keeps_its_own_attributes():
    make = pool(lambda: Doubling(Counter()), 2)
    assert_resumes(lambda: Scaled(wrappers.NormalizeObservation(make())))


class Proxy:
    def __init__(self):
        self.inner = Counter()

    def __getattr__(self, name):
        return getattr(self.inner, name)


def test_an_env_whose_class_has_no_step():
    assert_refused(pool(Proxy), "Proxy is not known")
    assert_resumes(pool(Proxy, self_contained=True))


class OfAnEarlierGymnasium(gymnasium.Wrapper):
    self_contained = True

    def forget(self):
        """Gymnasium 1.1 saves neither, so they stay as a new checker has them."""
        self.env.checked_data_reuse, self.env._previous_data = False, None


@pytest.mark.parametrize("steps", range(3))
@pytest.mark.parametrize("is_earlier", [False, True])
def test_gymnasiums_checker_goes_on(steps, is_earlier):
    make = pool(lambda: OfAnEarlierGymnasium(gymnasium.wrappers.PassiveEnvChecker(Counter())))
    with make() as envs, make() as other:
        envs.reset(seed=0)
        for _ in range(steps):
            rewards(envs)
        state, future = envs.snapshot(check=False), [envs.step([0]) for _ in range(3)]
        if is_earlier:
            envs.restore(state)
            envs.call("forget")
            state = envs.snapshot(check=False)
        other.restore(state)
        assert_same([other.step([0]) for _ in range(3)], future)


@pytest.mark.parametrize("kind", [np.random.SeedSequence, np.random.default_rng])
def test_a_seed_reaches_what_is_spawned_later(kind):
    def use(held):
        return np.random.default_rng(held.spawn(1)[0]).random()

    with holding(partial(kind, 0), use, 2)() as envs:
        envs.reset(seed=0)
        state, drawn = envs.snapshot([0]), []
        for seed in (1, 1, 5):
            envs.restore(state, seed=seed)
            drawn += rewards(envs).tolist()
    assert drawn[:2] == drawn[2:4] and len(set(drawn)) == 4


class Dotted(dict):
    def __init__(self):
        super().__init__(count=0)
        self.__dict__ = self


class Window(collections.deque):
    def __init__(self):
        super().__init__([0], maxlen=3)


class Halving(collections.OrderedDict):
    def __setitem__(self, key, value):
        super().__setitem__(key, value / 2)


def add_one(mapping):
    mapping[len(mapping)] = 1
    return sum(mapping.values())


def count_both_ways(dotted):
    dotted["count"] += 1
    return dotted.count


def slide(window):
    window.append(window[-1] + 1)
    return sum(window)


@pytest.mark.parametrize(
    ("make", "use"), [(Dotted, count_both_ways), (Window, slide), (Halving, add_one)]
)
def test_a_subclass_of_a_container(make, use):
    assert_resumes(holding(make, use))


# Limits


@pytest.mark.slow
def test_a_restore_needs_no_folder_and_little_address_space():
    code = """
    import resource, tempfile, numpy as np, psutil, shmvec
    from tests.support.envs import Counter
    class World(Counter):
        def reset(self, *, seed=None, options=None):
            self.own, self.common = np.full(1 << 17, float(seed)), np.ones(1 << 18)
            return super().reset(seed=seed)
    def limit(env, file_bytes):
        tempfile.tempdir = "/no/such/folder"
        room = psutil.Process().memory_info().vms + (500 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (room, resource.RLIM_INFINITY))
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_bytes, resource.RLIM_INFINITY))
    with shmvec.AsyncVectorEnv([World] * 40, num_workers=1) as envs:
        envs.reset(seed=0)
        state = envs.snapshot(check=False)
        for file_bytes in (resource.RLIM_INFINITY, 1 << 20):
            envs.call_on([0], "run", limit, file_bytes)
            envs.restore(state)
            print(sum(envs.call("run", lambda env: env.own[0] + env.common[0])))"""
    assert scripts.output_of(code).split() == ["820.0"] * 2
