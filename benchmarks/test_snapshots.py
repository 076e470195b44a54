"""What snapshots cost, against pickling and compressing the same envs on the same cores."""

import io
import pickle
import time
import zlib
from functools import partial

import gymnasium
import mujoco
import numpy as np

import shmvec
from shmvec._base.machine import usable_cores
from shmvec._bench import subjects
from shmvec._bench.measure import timed


class Bypassing(pickle.Pickler):
    def reducer_override(self, obj):
        if isinstance(obj, gymnasium.utils.EzPickle):
            return object.__new__, (type(obj),), vars(obj), None, None, set_attributes
        return NotImplemented


def set_attributes(obj, state):
    vars(obj).update(state)


def bare(loads, count):
    def dump(env):
        Bypassing(file := io.BytesIO()).dump(env)
        return zlib.compress(file.getvalue(), 1)

    envs = [gymnasium.make("HalfCheetah-v5") for _ in range(count)]
    saved = [dump(env) for env in envs if env.reset()]
    if loads:
        yield timed(lambda: len([pickle.loads(zlib.decompress(each)) for each in saved]))
    else:
        yield timed(lambda: len([dump(env) for env in envs]))


def stepped(name, count):
    envs = shmvec.make_vec(name, count)
    envs.reset(seed=0)
    envs.step(envs.action_space.sample())
    return envs


def ours(loads, name, count):
    with stepped(name, count) as envs:
        state = envs.snapshot()
        yield timed(lambda: (envs.restore(state) if loads else envs.snapshot()) and count)


def test_64_cheetahs(race, record):
    entrants = {}
    for name, loads in {"snapshot": False, "restore": True}.items():
        shares = [partial(bare, loads, 64 // usable_cores())] * usable_cores()
        entrants[f"bare {name}"] = partial(subjects.at_once, shares)
        entrants[name] = partial(ours, loads, "HalfCheetah-v5", 64)
    ratio = race(entrants, 5)
    record("ms for a snapshot", 64_000 / ratio.result.rate("snapshot"))
    record("ms for a restore", 64_000 / ratio.result.rate("restore"))
    with stepped("HalfCheetah-v5", 64) as envs:
        assert record("MB", len(envs.snapshot()) / 1e6) <= 10
    assert max(ratio("bare snapshot", "snapshot"), ratio("bare restore", "restore")) <= 2


PLANS = np.random.default_rng(0).uniform(-1, 1, (15, 32, 6)).astype(np.float32)


def plans_in_a_loop():
    env, kind = gymnasium.make("HalfCheetah-v5"), mujoco.mjtState.mjSTATE_INTEGRATION
    env.reset(seed=0)
    model, data = env.unwrapped.model, env.unwrapped.data
    state = np.empty(mujoco.mj_stateSize(model, kind))

    def plan():
        env.step(PLANS[0, 0])
        mujoco.mj_getState(model, data, state, kind)
        for actions in PLANS.swapaxes(0, 1):
            for action in actions:
                env.step(action)
            mujoco.mj_setState(model, data, state, kind)
        return 1

    yield timed(plan)


def plans_in_a_pool():
    with stepped("HalfCheetah-v5", 1) as real, shmvec.make_vec("HalfCheetah-v5", 32) as copies:

        def plan():
            real.step(PLANS[0, :1])  # so that no state comes twice
            copies.restore(real.snapshot())
            for actions in PLANS:
                copies.step(actions)
            return 1

        yield timed(plan)


def test_32_plans_from_one_cheetah(race):
    ratio = race({"pool": plans_in_a_pool, "one-core loop": plans_in_a_loop}, 15)
    assert ratio("pool", "one-core loop") >= 1.0


def test_ten_times_as_many(benchmark, record):
    def each_env(count):
        with stepped("HalfCheetah-v5", count) as envs:
            times, state = [], envs.snapshot()
            for action in [envs.snapshot, partial(envs.restore, state)] * 3:
                started = time.perf_counter()
                action()
                times.append(time.perf_counter() - started)
        return np.array([min(times[::2]), min(times[1::2]), len(state)]) / count

    growth = benchmark.pedantic(lambda: each_env(640) / each_env(64), rounds=1)
    assert max(map(record, ["snapshot time", "restore time", "size"], growth)) < 1.5
