"""Defaults that do not surprise."""

import importlib
import json
import os
import random
import sys
import threading
import types
import warnings

import numpy as np
import psutil
import pytest

import shmvec
from shmvec._base.machine import memory_ceiling, usable_cores
from tests.support import scripts
from tests.support.envs import NAP, Counter, Faulty, counters

INLINE = """
import enum, gymnasium, numpy as np, shmvec
print("main ran")
LEVEL = 1
class Mood(enum.Enum):
    CALM = 1
class Report:
    def level(self):
        return LEVEL
class Broke(Exception):
    pass
class Inline(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(9)
    def reset(self, seed=None, options=None):
        return 3, {"mood": Mood.CALM, "report": Report()}
    def step(self, action):
        raise Broke()
gymnasium.register("Inline-v0", Inline)
by_factory = shmvec.AsyncVectorEnv([lambda: gymnasium.make("Inline-v0")] * 2)
for envs in by_factory, shmvec.make_vec("Inline-v0", 2):
    obs, infos = envs.reset()
    LEVEL += 1
    assert infos["mood"][0] is Mood.CALM and type(infos["report"][0]) is Report
    assert Report().level() == LEVEL
    try:
        envs.step([0, 0])
    except Broke:
        print(obs)
"""


@pytest.mark.parametrize("how", ["script", "-c", "notebook"])
def test_inline_classes_and_registrations_need_no_guard(how, tmp_path):
    (tmp_path / "script.py").write_text(INLINE)
    # A notebook runs its cells in a `__main__` that has no file.
    cells = "import sys, types; m = sys.modules['__main__'] = types.ModuleType('__main__'); "
    cells += f"exec({INLINE!r}, vars(m))"
    args = {"script": ["script.py"], "-c": ["-c", INLINE], "notebook": ["-c", cells]}[how]
    result = scripts.python(*args)
    assert (result.stdout, result.stderr) == ("main ran\n[3 3]\n[3 3]\n", "")


@pytest.mark.parametrize(
    "options", [{"num_workers": 1}, {"num_workers": 0}, {"context": "fork"}], ids=str
)
def test_four_copies_of_one_lambda_are_four_envs(options):
    env = Counter()
    with shmvec.AsyncVectorEnv([lambda: env] * 4, **options) as envs:
        envs.reset()
        assert envs.step([0] * 4)[0][:, 1:3].tolist() == [[1, 1]] * 4


@pytest.mark.parametrize("context", [None, "forkserver"])
def test_global_random_state_differs_between_workers(context):
    np.random.seed(0)
    random.seed(0)
    with shmvec.AsyncVectorEnv(counters(3), num_workers=3, context=context) as envs:
        draws = envs.call("run", lambda _: (np.random.random(), random.random()))
    assert len({value for pair in draws for value in pair}) == 6


MARK = "as imported"


@pytest.mark.parametrize("context", [None, "forkserver", "spawn", "fork"])
def test_context_is_honoured_and_surroundings_are_passed_on(context, monkeypatch, tmp_path):
    (tmp_path / "local_module.py").write_text("VALUE = 5")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("A_SETTING", "set")
    monkeypatch.setitem(globals(), "MARK", "changed")

    def look(_):
        mark = importlib.import_module(__name__).MARK
        value = importlib.import_module("local_module").VALUE
        return mark, value, os.getcwd(), os.environ["A_SETTING"]

    with shmvec.AsyncVectorEnv(counters(2), context=context, num_workers=2) as envs:
        mark = "changed" if context in ("fork", None) else "as imported"
        assert set(envs.call("run", look)) == {(mark, 5, str(tmp_path), "set")}
        commands = {tuple(psutil.Process(pid).cmdline()) for pid in envs.call("pid")}
        assert len(commands) == (2 if context == "spawn" else 1)


def test_factories_that_cannot_travel_fall_back_to_fork(monkeypatch, another_thread):
    lock = threading.Lock()
    module = types.ModuleType("only_in_this_process")
    module.Env = type("Env", (Counter,), {"__module__": module.__name__})
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for factory in (lambda: lock and Counter(), module.Env):
        with (
            pytest.warns(RuntimeWarning, match="fork"),
            shmvec.AsyncVectorEnv([factory] * 2) as envs,
        ):
            assert envs.reset()[0].shape == (2, 4)
        with pytest.raises(shmvec.ShmvecError, match="pickle"):
            shmvec.AsyncVectorEnv([factory], context="spawn")


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [({}, "1 1"), ({"OMP_NUM_THREADS": "2"}, "2 None"), ({"OPENBLAS_NUM_THREADS": "2"}, "1 2")],
)
def test_thread_limits(chosen, expected, monkeypatch):
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    for name, value in chosen.items():
        monkeypatch.setenv(name, value)
    before = dict(os.environ), os.sched_getaffinity(0)
    with shmvec.AsyncVectorEnv([Counter]) as envs:
        (seen,) = envs.call("run", lambda _: dict(os.environ))
        threads = psutil.Process(envs.call("pid")[0]).num_threads()
    assert f"{seen.get('OMP_NUM_THREADS')} {seen.get('OPENBLAS_NUM_THREADS')}" == expected
    assert chosen or threads == 1
    assert (dict(os.environ), os.sched_getaffinity(0)) == before


def test_workers_are_left_unpinned():
    with shmvec.AsyncVectorEnv(counters(usable_cores())) as envs:
        envs.reset()
        for _ in range(2000):
            envs.step(np.zeros(envs.num_envs, int))
        masks = envs.call("run", lambda _: os.sched_getaffinity(0))
    assert all(mask == os.sched_getaffinity(0) for mask in masks)


def test_a_worker_imports_only_what_its_envs_need(tmp_path):
    (tmp_path / "heavy.py").write_text(
        "from tests.support.envs import Counter\nclass Env(Counter): pass"
    )
    code = """
    import gymnasium, heavy, shmvec, sys
    from tests.support.envs import Counter
    gymnasium.register("Heavy-v0", heavy.Env)
    unwanted = {"heavy", "rich", "torch", "ray", "stable_baselines3", "tianshou", "ding"}
    envs = shmvec.AsyncVectorEnv([Counter], context="forkserver")
    print(unwanted & set(sys.modules), envs.call("run", lambda _: unwanted & set(sys.modules)))
    """
    assert scripts.output_of(code) == "{'heavy'} (set(),)"


def test_default_worker_count_follows_affinity():
    code = """
    import os, shmvec
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    print(shmvec.make_vec("CartPole-v1", 4).num_workers)
    """
    assert scripts.output_of(code) == "1"


def fake_machine(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/b/cpu.max": "max 100000"}, 64),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "250000 100000"}, 3),
        (
            {
                "proc/self/cgroup": "3:cpu,cpuacct:/docker/x",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            },
            1,
        ),
        ({}, 64),
    ],
)
def test_usable_cores_respects_quotas(files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    assert usable_cores(fake_machine(tmp_path, files)) == cores


def test_memory_ceiling_respects_the_cgroup(tmp_path):
    files = {
        "proc/meminfo": "MemAvailable: 1000 kB",
        "proc/self/cgroup": "0::/",
        "sys/fs/cgroup/memory.max": "5000",
        "sys/fs/cgroup/memory.stat": "anon 1000\nfile 3000\nshmem 500",
    }
    assert memory_ceiling(fake_machine(tmp_path, files)) == 3500


@pytest.mark.parametrize(("action", "workers", "expected"), [(NAP, 2, 1), (NAP, 4, 0), (1, 2, 0)])
@pytest.mark.alone
def test_waiting_envs_get_one_warning(action, workers, expected):
    factories = counters(4, Faulty, length=99)
    with (
        warnings.catch_warnings(record=True) as caught,
        shmvec.AsyncVectorEnv(factories, num_workers=workers) as envs,
    ):
        warnings.simplefilter("always")
        envs.reset()
        for _ in range(20):
            envs.step(np.full(4, action))
    assert ["num_workers=4" in str(each.message) for each in caught] == [True] * expected


def test_a_second_env_that_fails_to_build_gets_a_hint():
    class OnePerProcess(Counter):
        built = False

        def __init__(self):
            if type(self).built:
                raise RuntimeError("the engine is already running")
            type(self).built = True
            super().__init__()

    with pytest.raises(RuntimeError, match="already running") as caught:
        shmvec.AsyncVectorEnv([OnePerProcess] * 2, num_workers=1)
    assert "only one per process" in " ".join(caught.value.__notes__)
    shmvec.AsyncVectorEnv([OnePerProcess] * 2, num_workers=2).close()


@pytest.mark.slow
@pytest.mark.alone
def test_bench_tunes_a_factory_and_prints_a_line_that_works(tmp_path):
    code = "from tests.support.envs import *\nclass Waits(Faulty):\n    def step(self, _):\n"
    (tmp_path / "mine.py").write_text(code + "        return super().step(NAP)")
    result = scripts.python("-m", "shmvec", "bench", "mine:Waits", "--num-envs", 3, "--tune")
    line = result.stdout.splitlines()[-1].strip()
    workers = scripts.output_of(f"import mine, shmvec; {line}\nprint(envs.num_workers)")
    assert workers == "3" or "threaded=True" in line
    assert "mostly wait" in result.stdout


@pytest.mark.slow
def test_bench_command():
    result = scripts.python(
        "-m", "shmvec", "bench", "Pendulum-v1", "--num-envs", 4, "--json", "--env-kwargs", "g=9.8"
    )
    report = json.loads(result.stdout)
    assert (result.stderr, report["errors"], report["num_envs"]) == ("", {}, 4)
    assert len(report["results"]) == 5 and report["verdict"] and report["too_busy"] in (True, False)
    assert all(row["steps_per_second"] > 0 for row in report["results"].values())


@pytest.mark.parametrize("name", ["Nothing-v0", "no_such_module:make", "os:sep", "os:getcwd"])
def test_bench_refuses_in_one_line(name):
    result = scripts.python("-m", "shmvec", "bench", name)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert name in result.stderr
    assert ("package:Nothing-v0" in result.stderr) == (name == "Nothing-v0")


def test_windows_gets_one_clear_message():
    code = """
    import sys
    sys.modules["posix_ipc"] = sys.modules["resource"] = None
    import shmvec
    sys.platform = "win32"
    try:
        shmvec.make_vec("CartPole-v1")
    except shmvec.ShmvecError as error:
        print(error)
    """
    assert "Windows" in scripts.output_of(code)


@pytest.mark.parametrize(
    ("extra", "module", "code"),
    [
        ("sb3", "stable_baselines3", "import shmvec.adapters.sb3"),
        ("tianshou", "tianshou", "import shmvec.adapters.tianshou"),
        ("ding", "ding", "import shmvec.adapters.ding"),
        (
            "ray",
            "ray",
            "import shmvec; shmvec.make_vec('CartPole-v1', vector_kwargs={'backend': 'ray'})",
        ),
        (
            "atari",
            "ale_py",
            "from shmvec.adapters import envpool; envpool.make_gymnasium('Pong-v5')",
        ),
    ],
)
def test_a_missing_framework_names_its_extra(extra, module, code):
    stderr = scripts.python("-c", f"import sys; sys.modules[{module!r}] = None; {code}").stderr
    assert stderr.count("Traceback") == 1
    assert stderr.endswith(f"pip install 'shmvec[{extra}]'\n")
