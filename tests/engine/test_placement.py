"""Which envs share a process: only those that are known to be self-contained, unless asked."""

import ctypes
import functools
import logging
import multiprocessing
import os
import random
import signal
import time
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.vector import SyncVectorEnv

import shmvec
from shmvec._base.machine import process_ceiling, usable_cores
from shmvec._engine.inherit import fallback, forking
from shmvec.adapters.pettingzoo import ParallelVectorEnv
from tests.engine.test_defaults import fake_machine
from tests.support import scripts
from tests.support.envs import KILL, RAISE, Counter, Faulty

CORES = usable_cores()
N = 2 * CORES
ZEROS = np.zeros(N, int)
GENERATOR = np.random.default_rng(0)
_steps = 0


class Unknown(Faulty):
    pass


class Declared(Counter):
    self_contained = True


class TakesItBack(Counter):
    self_contained = True

    def __init__(self):
        super().__init__()
        self.self_contained = False


class Hooked(Counter):
    def save_state(self):
        return None

    def load_state(self, state):
        pass


class Mine(gymnasium.Wrapper):
    pass


class MyOwn(gymnasium.Wrapper):
    self_contained = True


class Proxy:
    def __init__(self, kind=Counter):
        self.inner = kind()

    def __getattr__(self, name):
        return getattr(self.inner, name)


class Scale:
    def __call__(self, reward):
        return reward


def cartpole():
    return gymnasium.make("CartPole-v1")


def patched():
    env = cartpole()
    env.unwrapped.step = functools.wraps(env.unwrapped.step)(lambda action: None)
    return env


def with_a_c_function():
    env = cartpole()
    env.unwrapped.noise = ctypes.CDLL(None).rand
    return env


def with_a_modules_generator():
    env = cartpole()
    env.np_random = GENERATOR
    return env


def shaped(function):
    return lambda: gymnasium.wrappers.TransformReward(cartpole(), function)


def pids(factories, kind=shmvec.AsyncVectorEnv, **options):
    with kind(factories, **options) as envs:
        envs.reset(seed=0)
        stats = envs.stats()
        return stats.pids[stats.worker_of].tolist()


SHARING = {
    "declared": (Declared, {}),
    "listed": (cartpole, {}),
    "a declared wrapper": (lambda: MyOwn(cartpole()), {}),
    "its own function": (lambda: gymnasium.wrappers.ClipReward(cartpole(), 0, 1), {}),
    "on the user's word": (Unknown, {"self_contained": True}),
    "as asked": (Unknown, {"num_workers": CORES, "self_contained": False}),
    "threads": (Unknown, {"threaded": True}),
}
APART = {
    "a subclass": (Unknown, {}),
    "an instance takes it back": (TakesItBack, {}),
    "hooks": (Hooked, {}),
    "a proxy": (Proxy, {}),
    "a wrapper": (lambda: Mine(cartpole()), {}),
    "beneath a declared wrapper": (lambda: MyOwn(Unknown()), {}),
    "beneath hooks": (lambda: shmvec.wrappers.Replayable(Unknown()), {}),
    "a function": (shaped(lambda reward: -reward), {}),
    "a partial": (shaped(functools.partial(lambda reward: -reward)), {}),
    "an object": (shaped(Scale()), {}),
    "a C function": (with_a_c_function, {}),
    "a module's generator": (with_a_modules_generator, {}),
    "a replaced method": (patched, {}),
    "a window": (lambda: gymnasium.make("CartPole-v1", render_mode="human"), {}),
    "on the user's word": (cartpole, {"self_contained": False}),
    "with a limit": (Unknown, {"max_concurrency": 1}),
}


@pytest.mark.parametrize("case", SHARING)
def test_these_share_a_process_for_each_core(case):
    factory, options = SHARING[case]
    assert len(set(pids([factory] * N, **options))) == CORES


@pytest.mark.parametrize("case", APART)
def test_these_get_a_process_each(case):
    factory, options = APART[case]
    assert len(set(pids([factory] * N, **options))) == N


def test_a_listed_class_that_was_patched_is_unknown(monkeypatch):
    monkeypatch.setattr(CartPoleEnv, "render", lambda self: None)
    assert len(set(pids([cartpole] * N))) == N


class Report:
    pass


class Reports(Counter):
    self_contained = True

    def reset(self, **kwargs):
        return super().reset(**kwargs)[0], {"report": Report()}


def test_data_that_passes_through_a_listed_layer_raises_no_doubt():
    spec = gymnasium.envs.registration.EnvSpec("Reports-v0", Reports, kwargs={"name": 3})
    with shmvec.make_vec(spec, N) as envs:
        envs.reset()
        assert type(envs.restore(envs.snapshot())[1]["report"][0]) is Report
        assert envs.num_workers == CORES


class Solitaire:
    possible_agents = agents = ("player",)

    def observation_space(self, agent):
        return gymnasium.spaces.Discrete(2)

    action_space = observation_space

    def reset(self, seed=None, options=None):
        return {"player": 0}, {"player": {}}

    def step(self, actions):
        raise NotImplementedError


def test_a_game_behind_a_proxy_is_unknown():
    with ParallelVectorEnv([lambda: Proxy(Solitaire)] * N) as games:
        assert games.num_workers == N


def test_a_capture_that_cannot_be_copied_gets_each_a_process():
    numbers = (at for at in range(9))
    with shmvec.AsyncVectorEnv([lambda: Declared(next(numbers))] * N) as envs:
        assert envs.reset()[0][:, 0].tolist() == [0] * N
        assert "cannot be copied" in envs.stats().verdict


@pytest.mark.parametrize(("kind", "count"), [(Declared, CORES), (Unknown, N)])
def test_shards_are_placed_by_their_envs(kind, count):
    assert len(set(pids([lambda: SyncVectorEnv([kind] * 2)] * N, shmvec.ShardedVectorEnv))) == count


@functools.cache
def _simulator():
    return []


def _by_a_global():
    global _steps
    _steps += 1
    return _steps


def _by_a_default(history=[]):  # noqa: B006
    history.append(0)
    return len(history)


def _by_a_cache():
    _simulator().append(0)
    return len(_simulator())


def _by_a_file():
    with open(f"state-{os.getpid()}", "a") as file:
        file.write("x")
        return file.tell()


class Counts(Counter):
    """Pays what some state of its process has counted."""

    def __init__(self, count):
        super().__init__(length=99)
        self.count = count

    def step(self, action):
        return super().step(self.count())


@pytest.mark.parametrize("count", [_by_a_global, _by_a_default, _by_a_cache, _by_a_file])
def test_each_env_counts_its_own_steps(count):
    with shmvec.AsyncVectorEnv([lambda: Counts(count)] * N) as envs:
        envs.reset()
        assert [set(envs.step(ZEROS)[1]) for _ in range(3)] == [{1}, {2}, {3}]


def noting(kind, name, folder="."):
    with Path(folder, "builds").open("a") as file:
        file.write(f"{name} ")
    return kind(name)


@pytest.mark.parametrize("kind", [Declared, Unknown])
@pytest.mark.parametrize(
    "context", [None, "forkserver", pytest.param("spawn", marks=pytest.mark.slow)]
)
def test_in_a_pool_of_one_kind_each_factory_runs_once(kind, context):
    factories = [functools.partial(noting, kind, name) for name in range(N + 1)]
    with shmvec.AsyncVectorEnv(factories, context=context) as envs:
        assert envs.reset()[0][:, 0].tolist() == [*range(N + 1)]
        assert envs.call("run", lambda _, x: x, "x" * 9999) == ("x" * 9999,) * (N + 1)
    assert sorted(map(int, Path("builds").read_text().split())) == [*range(N + 1)]


@pytest.mark.parametrize("first_unknown", [0, 1, N - 2])
def test_in_a_mixed_pool_no_unknown_env_has_a_neighbour(first_unknown, caplog):
    caplog.set_level(logging.INFO, "shmvec")
    factories = [Declared] * N
    factories[first_unknown : first_unknown + 2] = [lambda: Counts(_by_a_global)] * 2
    with shmvec.AsyncVectorEnv(factories) as envs:
        envs.reset()
        assert envs.step(ZEROS)[1][first_unknown:][:2].tolist() == [1, 1]
        assert envs.num_workers == N
        assert "Counts is not known" in envs.stats().verdict and "Counts is not" in caplog.text


def test_the_first_env_and_its_neighbours_own_their_captures():
    levels = list(range(2000))

    def make():
        return Declared(levels.pop())

    with shmvec.AsyncVectorEnv([make] * N) as envs:
        assert (envs.num_workers, envs.reset()[0][:, 0].tolist()) == (CORES, [1999] * N)


@pytest.mark.parametrize("fault", [RAISE, KILL])
@pytest.mark.parametrize("env_id", [0, N - 1])
@pytest.mark.parametrize(("kind", "count"), [(Faulty, CORES), (Unknown, N)])
def test_a_rebuilt_env_keeps_its_place(kind, count, env_id, fault):
    with shmvec.AsyncVectorEnv([kind] * N, on_error="restart") as envs:
        envs.reset()
        assert envs.step(fault * (np.arange(N) == env_id))[4]["restarted"][env_id]
        envs.step(ZEROS)
        assert len(set(envs.call("pid"))) == count


def test_a_lost_template_is_replaced_with_all_its_workers():
    with shmvec.AsyncVectorEnv([Unknown] * N, on_error="restart") as envs:
        envs.reset()
        before = envs.call("pid")
        os.kill(psutil.Process(before[0]).ppid(), signal.SIGKILL)
        psutil.wait_procs([psutil.Process(x) for x in before if psutil.pid_exists(x)], 10)
        envs.step(ZEROS)
        assert len(set(envs.call("pid")) - set(before)) == N


def compute(seconds):
    end = time.process_time() + seconds
    while time.process_time() < end:
        pass


class Computes(Counter):
    def __init__(self, in_build=0.0, in_step=0.0):
        super().__init__()
        compute(in_build)
        self.in_step = in_step

    def step(self, action):
        compute(self.in_step)
        return super().step(action)


needs_proc = pytest.mark.skipif(not Path("/proc/self").exists(), reason="only Linux tells")


@needs_proc
@pytest.mark.slow
def test_waiting_for_a_core_is_no_hung_step():
    factories = [functools.partial(Computes, in_step=0.25)] * 12 * CORES
    with shmvec.AsyncVectorEnv(factories, step_timeout=1) as envs:
        envs.reset()
        envs.step(np.zeros(envs.num_envs, int))


@needs_proc
@pytest.mark.slow
def test_envs_that_all_spin_are_still_hung():
    factories = [functools.partial(Computes, in_step=999)] * N
    with shmvec.AsyncVectorEnv(factories, step_timeout=0.2) as envs:
        envs.reset()
        with pytest.raises(shmvec.StepTimeoutError):
            envs.step(ZEROS)


@needs_proc
@pytest.mark.slow
def test_waiting_for_a_core_is_no_stuck_fork(monkeypatch):
    monkeypatch.setattr(fallback, "_PATIENCE_SECONDS", 0.8)
    monkeypatch.setattr(forking, "reason_to_start_clean", lambda: "a thread is running")
    pipe, other_end = multiprocessing.Pipe()
    with pipe, other_end, pytest.warns(RuntimeWarning, match="is forking"):
        shmvec.AsyncVectorEnv([lambda: pipe and Computes(in_build=0.3)] * 16 * CORES).close()
        with pytest.raises(TimeoutError, match="no progress"):
            shmvec.AsyncVectorEnv([lambda: pipe and Computes(in_build=999)] * N)


def test_stats_and_the_log_name_the_layer_and_the_line(caplog):
    caplog.set_level(logging.INFO, "shmvec")
    with shmvec.AsyncVectorEnv([lambda: Mine(cartpole())] * N) as envs:
        for text in (str(envs.stats()), caplog.text):
            assert "add `self_contained = True` to the class Mine" in text
    with shmvec.AsyncVectorEnv([cartpole] * N) as envs:
        assert "self_contained" not in str(envs.stats())


def test_self_contained_is_checked():
    with pytest.raises(ValueError, match="self_contained must be"):
        shmvec.make_vec("CartPole-v1", self_contained="yes")


MANY = """
import resource, shmvec, sys
from tests.support.envs import Counter
class Unknown(Counter):
    def __init__(self):
        super().__init__()
        self.ballast = bytearray(b"x") * int(sys.argv[4])
resource.setrlimit(resource.RLIMIT_NOFILE, (int(sys.argv[2]), int(sys.argv[3])))
try:
    with shmvec.AsyncVectorEnv([Unknown] * int(sys.argv[1])) as envs:
        envs.reset()
        print(envs.step([1] * envs.num_envs)[1].sum(), len(set(envs.call("pid"))))
except shmvec.ShmvecError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("count", "soft"),
    [(40, 64), pytest.param(1024, 1024, marks=[pytest.mark.slow, pytest.mark.alone])],
)
def test_the_soft_limit_of_descriptors_is_raised(count, soft):
    assert scripts.output_of(MANY, count, soft, 8192, 0) == f"{count}.0 {count}"


@pytest.mark.parametrize(
    ("arguments", "cause"), [((300, 128, 256, 0), "descriptors"), ((9000, 128, 256, 1 << 28), "MB")]
)
def test_past_what_the_machine_allows_there_is_a_refusal(arguments, cause):
    text = scripts.output_of(MANY, *arguments)
    assert all(word in text for word in (cause, "num_workers", "Unknown is not known"))


def test_the_process_ceiling_respects_the_cgroup(tmp_path):
    files = {
        "proc/self/cgroup": "0::/a",
        "sys/fs/cgroup/a/pids.max": "100",
        "sys/fs/cgroup/a/pids.current": "30",
        "sys/fs/cgroup/pids.max": "max",
    }
    assert process_ceiling(fake_machine(tmp_path, files)) == 70


def first_draws(**options):
    with shmvec.AsyncVectorEnv([Declared] * N, **options) as envs:
        return envs.call("run", lambda _: (random.random(), np.random.random()))


def seed_both():
    random.seed(0)
    np.random.seed(0)


def test_two_pools_draw_differently_and_a_seeded_script_repeats():
    seed_both()
    train, test = first_draws(), first_draws()
    assert len(set(np.ravel([train, test]))) == 4 * N
    seed_both()
    assert (first_draws(self_contained=False), first_draws(num_workers=1)) == (train, test)


def test_building_a_pool_changes_none_of_the_callers_draws():
    def draws():
        return [(random.random(), np.random.random()) for _ in range(1000)]

    seed_both()
    expected = draws() + draws()
    seed_both()
    assert [each for _ in range(2) for each in first_draws() and draws()] == expected


@pytest.mark.slow
@pytest.mark.parametrize("generator", ["random", "np.random"])
def test_building_a_pool_rewinds_no_other_threads_draws(generator):
    code = f"""
    import random, shmvec, threading
    import numpy as np
    from tests.support.envs import Counter
    drawn, done = [], threading.Event()
    def draw():
        while not done.is_set():
            drawn.append({generator}.random())
    (thread := threading.Thread(target=draw)).start()
    for _ in range(3):
        shmvec.AsyncVectorEnv([Counter], context="spawn").close()
    done.set()
    thread.join()
    print(len(drawn) - len(set(drawn)))"""
    assert scripts.output_of(code) == "0"
