"""The compiled core and its Python twin give the same bits, whatever an env or a caller passes."""

import gc
import pickle
import re
import shutil
import sys
import sysconfig

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

import shmvec
from shmvec._engine import core as _core
from tests.support.envs import Counter

pytestmark = pytest.mark.skipif(
    not (shutil.which(sysconfig.get_config_var("CC").split()[0]) or _core.load(True).compiled),
    reason="there is no C compiler",
)

BOX = spaces.Box(-9, 9, (2, 3), np.float32)
SPACES = {
    "box": BOX,
    "flat": spaces.Box(-9, 9, (3,), np.float64),
    "scalar": spaces.Discrete(5),
    "nested": spaces.Dict(a=BOX, b=spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary(2)])),
}


class Subclass(np.ndarray):
    pass


class Raises:
    def __float__(self):
        raise ArithmeticError("no float")

    def __bool__(self):
        raise ArithmeticError("no truth")


class Meddles:
    """Empties and refills an info while it is being read."""

    def __init__(self, info):
        self.info = info

    def __float__(self):
        self.info.clear()
        self.info.update({str(at): at for at in range(50)})
        return 2.5

    def __bool__(self):
        return not float(self)


def read_only(array):
    array.flags.writeable = False
    return array


def unaligned(array):
    return np.frombuffer(b"." + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


SAME_VALUES = [
    lambda x: np.repeat(x, 2, -1)[..., ::2],
    np.asfortranarray,
    read_only,
    unaligned,
    lambda x: x.astype(x.dtype.newbyteorder()),
    lambda x: x.view(Subclass),
    lambda x: x.astype(np.float64),
    lambda x: x.astype(object),
    np.ndarray.tolist,
]
OTHER_VALUES = [lambda x: x[..., :1], lambda x: x[None], lambda _: None, lambda x: x * 1j, str]


def disguised(rng, value, ways):
    if isinstance(value, dict):
        return {key: disguised(rng, each, ways) for key, each in value.items()}
    if isinstance(value, tuple):
        return tuple(disguised(rng, each, ways) for each in value)
    if rng.random() < 0.8:
        return value
    if np.ndim(value) == 0:
        return [int, np.int8, np.array, float][rng.integers(4)](value)
    return ways[rng.integers(len(ways))](np.array(value))


class Unruly(gymnasium.Env):
    """Mostly usual rows, and now and then every other kind."""

    def __init__(self, name, space):
        self.observation_space, self.action_space = space, space
        self.rng = np.random.default_rng(name)

    def pick(self, usual, *others, chance=0.15):
        return usual if self.rng.random() > chance else others[self.rng.integers(len(others))]

    def view(self):
        self.observation_space.seed(int(self.rng.integers(1 << 30)))
        ways = self.pick(SAME_VALUES, OTHER_VALUES, chance=0.05)
        number, grid = self.rng.random(), self.rng.random((2, 2))
        info = self.pick(
            self.pick({}, {"x": number, "n": 3, "ok": True}, chance=0.5),
            *[{"x": np.float32(number), "ok": np.True_}, {"n": 1 << 70}, {1: 2}, {"text": "a"}],
            *[
                {"grid": grid},
                {"grid": grid.T},
                {"grid": grid[:1]},
                {"x": np.float16(number)},
                None,
            ],
            chance=0.4,
        )
        return disguised(self.rng, self.observation_space.sample(), ways), info

    def reset(self, *, seed=None, options=None):
        return self.pick(view := self.view(), list(view), (*view, 0), None, chance=0.04)

    def step(self, action):
        obs, info = self.view()
        if info is not None and self.rng.random() < 0.2:
            info["action"] = repr(action)
        meddler = Meddles({} if info is None else info)
        reward = self.pick(self.rng.random(), 1, True, np.float32(0.1), np.int64(7), meddler)
        reward = self.pick(reward, 10**400, "1", None, Raises(), chance=0.02)
        ended = self.pick(bool(self.rng.random() < 0.2), np.True_, 0, np.array([True]), meddler)
        result = obs, reward, ended, self.pick(False, Raises(), [0, 0], chance=0.02), info
        return self.pick(result, list(result), result[:4], (*result, 0), None, chance=0.03)


def outcome(call, *args):
    try:
        result = call(*args)
    except Exception as error:
        return type(error), re.sub("x[0-9a-f]{6,}", "", str(error))
    return bits(vars(result) if isinstance(result, shmvec.Batch) else result)


def bits(value):
    if isinstance(value, dict):
        return {key: bits(each) for key, each in value.items()}
    if isinstance(value, tuple) or (isinstance(value, np.ndarray) and value.dtype == object):
        return (
            [bits(each) for each in np.atleast_1d(value)]
            if type(value) is np.ndarray
            else [*map(bits, value)]
        )
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, value.tobytes()
    return pickle.dumps(value)


def history(space, mode, workers):
    rng, seen = np.random.default_rng(0), []
    factories = [lambda name=name: Unruly(name, space) for name in range(3)]
    with shmvec.AsyncVectorEnv(factories, autoreset_mode=mode, num_workers=workers) as envs:
        for turn in range(200):
            ids = rng.permutation(3)[: rng.integers(1, 4)] if turn % 2 else np.arange(3)
            batched = batch_space(space, len(ids))
            batched.seed(turn)
            actions = disguised(rng, batched.sample(), SAME_VALUES)
            if turn % 2:
                ids = [ids, ids.astype(">i8"), np.repeat(ids, 2)[::2], ids + 2][rng.integers(4)]
                seen.append(outcome(envs.send, actions, ids))
                envs.get_attr("spec")  # so that all have finished, and errors come together
                seen.append(outcome(envs.recv))
            else:
                seen.append(outcome(envs.step, actions))
            while isinstance(seen[-1], tuple):
                seen.append(outcome(envs.reset))
        return seen, envs.stats()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("space", SPACES)
@pytest.mark.parametrize(
    ("mode", "workers"),
    [("NextStep", 1), ("SameStep", 0), pytest.param("SameStep", 1, marks=pytest.mark.slow)],
)
def test_both_give_the_same_rows_and_errors(space, mode, workers, monkeypatch):
    runs = []
    for pure in "01":
        monkeypatch.setenv("SHMVEC_PURE", pure)
        runs.append(history(SPACES[space], mode, workers))
    (ours, stats), (twins, twins_stats) = runs
    assert (stats.compiled, twins_stats.compiled) == (True, False)
    assert ours == twins and (stats.steps == twins_stats.steps).all()
    errors = sum(isinstance(each, tuple) for each in ours)
    assert 10 < errors < len(ours) / 2


def test_the_tables_agree():
    rng, tables = np.random.default_rng(0), []
    for core in map(_core.load, (True, False)):
        arrays = np.zeros(7, np.int64), np.zeros(7, np.int64), np.zeros(7, np.uint8)
        tables.append((core.Table(np.array([0, 3, 7]), *arrays), arrays))
    for _ in range(5000):
        ids = rng.permutation(7)[: rng.integers(4)] if rng.random() < 0.9 else None
        command, env_id = int(rng.integers(1, 3)) << 28, int(rng.choice([*range(7), (1 << 20) - 1]))
        name, *args = [
            *[("enter", command, ids), ("accept", int(env_id > 2), command | env_id)] * 3,
            *[("fail", ids), ("remove", ids), ("are_idle", rng.integers(-1, 8, 2))],
        ][rng.integers(9)]
        one, other = (
            (
                getattr(table, name)(*args),
                [table.in_flight, table.owed, table.ready, table.oldest(5).tolist()],
                [each.tolist() for each in arrays],
            )
            for table, arrays in tables
        )
        assert one == other


def blocks_in_use(_=None):
    sys._clear_type_cache()  # it keeps names alive
    gc.collect()
    return sys.getallocatedblocks(), sum(
        map(sys.getrefcount, (np.dtype("f4"), np.dtype("i8"), BOX))
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("space", "mode"), [("box", "SameStep"), ("nested", "NextStep")])
def test_no_reference_leaks(space, mode, monkeypatch):
    class Counted(Unruly):
        def in_use(self):
            return blocks_in_use()

    def run(turns):
        for _ in range(turns):
            failed = isinstance(outcome(envs.step, actions), tuple)
            outcome(envs.send, actions, np.arange(2))
            if failed or isinstance(outcome(envs.recv), tuple):
                outcome(envs.reset)
        return np.array([*blocks_in_use(), *envs.call("in_use")[0]])

    monkeypatch.setenv("SHMVEC_PURE", "0")
    factories = [lambda name=name: Counted(name, SPACES[space]) for name in range(2)]
    with shmvec.AsyncVectorEnv(factories, autoreset_mode=mode, num_workers=1) as envs:
        actions = envs.action_space.sample()
        counts = [run(turns) for turns in (1000, 500, 500, 500)]
    # A leak grows in every stretch, and a cache or a free list only in some.
    assert (abs(np.diff(counts, axis=0)).min(0) < 50).all(), counts


@pytest.mark.parametrize("context", ["fork", "spawn"])
@pytest.mark.parametrize(("pure", "advice"), [("1", "C compiler"), ("", "SHMVEC_PURE=1")])
def test_both_ends_take_the_path_that_stats_names(context, pure, advice, monkeypatch):
    def in_the_twin(_):
        return any("Port" in str(type(x)) and "handover" in str(type(x)) for x in gc.get_objects())

    monkeypatch.setenv("SHMVEC_PURE", pure)
    with shmvec.AsyncVectorEnv([Counter], context=context) as envs:
        assert envs.call("run", in_the_twin) == (not envs.stats().compiled,) == (bool(pure),)
        assert advice in str(envs.stats())
