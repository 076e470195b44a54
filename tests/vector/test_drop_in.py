"""Scripts give the same results on shmvec as on Gymnasium's class, with or without a thread."""

import json
import logging
import os
import random
import subprocess
import textwrap
import traceback
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import shmvec
from tests.support import scripts
from tests.support.envs import NAP, Counter, Faulty, Scripted, counters

START = """
import json, logging, multiprocessing, os, signal, sys, threading, time, warnings
import gymnasium, numpy as np, shmvec
from tests.support.envs import Counter
if sys.argv[2] == "thread":
    threading.Thread(target=time.sleep, args=(999,), daemon=True).start()
Vec = shmvec.AsyncVectorEnv if sys.argv[1] == "shmvec" else gymnasium.vector.AsyncVectorEnv
class Shows(Counter):
    def observe(self, action):
        return np.full(4, self.look(), float)
def seen(factories, between=int):
    envs = Vec(factories)
    envs.reset(seed=0)
    between()
    obs = envs.step(np.zeros(len(factories), int))[0][:, 0].tolist()
    envs.close()
    return obs
"""
PACKAGE = {
    "__init__.py": "import gymnasium\n"
    "gymnasium.register('Maze-v0', 'mazes.env:Maze', kwargs={'name': 5})",
    "env.py": "from tests.support.envs import Counter\nWALLS = 1\nclass Maze(Counter):\n"
    "    SIZE = 1\n"
    "    def observe(self, _): return super().observe(0) * 0 + self.name * WALLS * self.SIZE\n"
    + textwrap.dedent("""
        import argparse, threading, types
        SETTINGS, ARGS = types.SimpleNamespace(gravity=1), argparse.Namespace(level=0)
        LOCK = threading.Lock()
        loaded, LEVELS, BY_NAME = False, [], {}
        def load():
            global loaded
            with LOCK:
                if not loaded:
                    LEVELS.extend({"visits": 0} for _ in range(7))
                    BY_NAME["first"], loaded = LEVELS[0], True
        class Loaded(Counter):
            def observe(self, _, settings=SETTINGS):
                load()
                linked = BY_NAME["first"] is LEVELS[0] and settings is SETTINGS
                parts = len(LEVELS), settings.gravity, ARGS.level, LEVELS[0]["visits"], linked
                return super().observe(0) * 0 + sum(x * 10**at for at, x in enumerate(parts))"""),
}
SCRIPTS = {
    "a global that each factory sets": """
        LEVEL = -1
        class Env(Shows):
            def look(self): return LEVEL
        def make(level):
            global LEVEL
            LEVEL = level
            return Env()
        result = seen([lambda at=at: make(at) for at in range(4)])""",
    "other shared things that each factory sets": """
        import argparse, mazes.env
        table, args = {}, argparse.Namespace()
        class Env(Shows):
            level = 0
            def look(self):
                return table.get(0, 0) + vars(args).get("a", 0) + Env.level + mazes.env.WALLS
        own = mazes.env
        def each(change):
            return seen([lambda at=at: change(at) or Env() for at in range(4)])
        result = each(lambda at: table.update({0: at})) + each(lambda at: setattr(args, "a", at))
        result += each(lambda at: setattr(Env, "level", at))
        result += each(lambda at: setattr(own, "WALLS", at))""",
    "a changed class, and a patched one": """
        import mazes.env
        mazes.env.Maze.SIZE = 2
        sys.setrecursionlimit(1234)
        class Env(Shows):
            def look(self): return sys.getrecursionlimit()
        result = seen([Env] * 2) + seen([lambda: gymnasium.make("Maze-v0")] * 4)
        mazes.env.Maze.observe = lambda self, _: np.full(4, 8.0)
        result += seen([lambda: gymnasium.make("Maze-v0")] * 4)""",
    "a variable and a folder for each env": """
        class Env(Shows):
            def look(self): return int(os.environ["PORT"])
        def make(port): return os.environ.update(PORT=str(port)) or Env()
        result = seen([lambda at=at: make(at) for at in range(4)])""",
    "shared memory and a manager": """
        level, table = multiprocessing.Value("d"), multiprocessing.Manager().dict(level=0)
        class Env(Shows):
            def look(self): return level.value
        class Asks(Shows):
            def look(self): return table["level"]
        result = seen([Asks] * 4, lambda: table.update(level=3))
        result += seen([Env] * 4, lambda: setattr(level, "value", 7))""",
    "a pipe and a mapped file": """
        ours, theirs = multiprocessing.Pipe()
        mapped = np.memmap("mapped", float, "w+", shape=1)
        class Env(Shows):
            def look(self): return theirs.send(1) or 0
        class Reads(Shows):
            def look(self): return mapped[0]
        result = seen([Env] * 2) + [ours.recv()] + seen([Reads] * 2, lambda: mapped.fill(4))""",
    "captured objects that envs change": """
        class Env(Shows):
            def look(self):
                for each in self.name: each[0] += 1
                return sum(each[0] for each in self.name)
        def main():
            held = [0], np.zeros(3), np.zeros(10**6), [0] * 10**5
            return seen([lambda: Env(held)] * 4)
        result = main()""",
    "registrations and a changed constant": """
        import mazes.env
        mazes.env.WALLS = 3
        gymnasium.register("Maze-v0", "mazes.env:Maze", kwargs={"name": 9})
        class Env(Shows):
            def look(self): return 2
        gymnasium.register("Own-v0", "__main__:Env")
        result = seen([lambda: gymnasium.make("Maze-v0")] * 4)
        result += seen([lambda: gymnasium.make("Own-v0")] * 4)""",
    "logging and warnings": """
        logging.basicConfig(filename="log", filemode="w", level=logging.INFO)
        warnings.filterwarnings("error", "drift")
        class Env(Shows):
            def look(self):
                logging.getLogger("sim").info("hit %d", 1)
                logging.getLogger("sim").debug("hit %d", 1)
                try:
                    return warnings.warn("drift") or 0
                except UserWarning:
                    return 1
        result = [seen([Env] * 4), open("log").read().count("INFO:sim:hit 1")]""",
    "seeded global generators": """
        from random import random, seed as seed_random
        from numpy.random import normal
        class Env(Shows):
            def reset(self, *, seed=None, options=None):
                np.random.seed(seed), seed_random(seed)
                return super().reset(seed=seed)
            def look(self): return np.random.rand() + normal() + random()
        result = seen([Env] * 4)""",
    "a script's class in a call": """
        import enum
        class Mood(enum.Enum): CALM = 1
        class Env(Counter):
            def knows(self, mood): return mood is Mood.CALM
        envs = Vec([Env] * 4)
        result = envs.call("knows", Mood.CALM)
        envs.close()""",
    "a signal to the whole job, and MPI's variables": """
        import psutil
        os.environ["OMPI_COMM_WORLD_RANK"] = "0"
        signal.signal(signal.SIGTERM, lambda *_: None)
        class Env(Shows):
            def look(self): return "OMPI_COMM_WORLD_RANK" in os.environ
        def tell_all(): return [x.terminate() for x in psutil.Process().children(True)]
        result = seen([Env] * 4, tell_all)""",
    "a module's data, whole": """
        import argparse, mazes.env as own
        own.load()
        own.SETTINGS.gravity, own.ARGS.level = 2, 3
        own.BY_NAME["first"]["visits"] = 4
        result = seen([own.Loaded] * 4)""",
    "a module's data that cannot travel": """
        import mazes.env as own
        own.load(), own.LEVELS.append(x for x in "an open reader")
        result = seen([own.Loaded] * 4)""",
    "a module that only the factory imports": """
        import mazes.env
        mazes.env.SETTINGS.gravity = 5
        def make():
            from mazes import env
            return env.Loaded()
        result = seen([make] * 4)""",
    "captured simulators, items and views": """
        class Simulator:
            time = 0
            def reset(self): pass
            def step(self): self.time += 1; return self.time
        class Env(Shows):
            def look(self):
                simulator, tasks, (grid, row) = self.name
                tasks[0]["visits"] += 1
                row += 1
                return simulator.step() + tasks[0]["visits"] + grid.sum()
        simulator, tasks = Simulator(), [{"visits": 0} for _ in range(10_000)]
        simulator.time, grid = 10, np.zeros((300, 300))
        views = grid, grid[1]
        result = seen([lambda: Env((simulator, tasks, views))] * 4)""",
    "captures that cannot be copied, or only at great cost": """
        class Env(Shows):
            def look(self):
                return next(self.name) if hasattr(self.name, "send") else self.name.pop()[0]
        def each(held): return seen([lambda: Env(held)] * 4)
        result = each(x for x in range(9)) + each([[at] for at in range(300_000)])""",
    "sentinels, and an object that forwards its attributes": """
        import dataclasses, functools, types, mazes.env
        UNSET = object()
        class Config:
            def __init__(self, inner): self.inner = inner
            def __getattr__(self, name): return getattr(self.inner, name)
        class Env(Shows):
            def look(self):
                ours, modules, librarys, config = self.name
                same = ours is UNSET, modules is mazes.env.SETTINGS, librarys is dataclasses.MISSING
                return sum(same) + config.gravity
        config = Config(types.SimpleNamespace(gravity=5))
        held = UNSET, mazes.env.SETTINGS, dataclasses.MISSING, config
        result = seen([functools.partial(Env, held)] * 4)""",
    "a timer's handler": """
        def give_up(*_): raise TimeoutError
        timers = signal.SIGALRM, signal.SIGPROF, signal.SIGVTALRM
        for number in timers: signal.signal(number, give_up)
        class Env(Shows):
            def look(self):
                try:
                    return signal.raise_signal(self.name) or 0
                except TimeoutError:
                    return 1
        result = seen([lambda number=number: Env(number) for number in timers])""",
    "a library's settings": """
        import decimal
        decimal.getcontext().prec = 3
        class Env(Shows):
            def look(self): return decimal.Decimal(1) / 3
        result = seen([Env] * 2)""",
    "a late draw, and another bit generator": """
        from random import random, seed as seed_random
        np.random.set_bit_generator(np.random.PCG64(1))
        class Env(Shows):
            def reset(self, *, seed=None, options=None):
                np.random.set_bit_generator(np.random.SFC64(seed)), seed_random(seed)
                return super().reset(seed=seed)
            def look(self): return np.random.randn() + random()
        result = seen([Env] * 4)""",
    "a slow close": """
        class Env(Shows):
            look = int
            def close(self):
                if self.episode:
                    time.sleep(1.6)
                    open(f"{sys.argv[1:]}{self.name}", "w").close()
        seen([lambda at=at: Env(at) for at in range(4)])
        result = [os.path.exists(f"{sys.argv[1:]}{at}") for at in range(4)]""",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_gives_what_it_gave(name):
    Path("mazes").mkdir()
    for file, text in PACKAGE.items():
        Path("mazes", file).write_text(text)
    Path("train.py").write_text(
        f"{START}{textwrap.dedent(SCRIPTS[name])}\nprint(json.dumps(result))"
    )
    results = []
    for arguments in [("gymnasium", "alone"), ("shmvec", "alone"), ("shmvec", "thread")]:
        done = scripts.python("train.py", *arguments)
        assert done.returncode == 0, done.stderr
        results.append(json.loads(done.stdout))
    assert results[1] == results[2] == results[0]


@pytest.mark.parametrize("thread", ["thread", "none"])
def test_the_workers_share_one_import_of_their_env(thread):
    Path("heavy.py").write_text("from tests.support.envs import Counter\nprint('imported')")
    Path("makers.py").write_text(
        "import gymnasium\ngymnasium.register('Heavy-v0', 'heavy:Counter')\n"
        "def make(): return gymnasium.make('Heavy-v0')"
    )
    code = f"{START}\nimport makers\nVec([makers.make] * 3, num_workers=3).close()"
    assert scripts.output_of(code, "shmvec", thread, PYTHONUNBUFFERED="1") == "imported"


def test_the_choice_is_logged(caplog, request):
    caplog.set_level(logging.INFO, "shmvec")
    shmvec.AsyncVectorEnv([Counter]).close()
    request.getfixturevalue("another_thread")
    shmvec.AsyncVectorEnv([Counter]).close()
    assert "Forking" in caplog.messages[0] and "another Python thread" in caplog.messages[1]


def test_a_clean_worker_prints_logs_and_fails_helpfully(another_thread, capsys, caplog):
    class Talks(Counter):
        def step(self, action):
            print("\u00e9" * 20_000)
            logging.getLogger("sim").warning("hit")
            return {}["set up by the script"]

    with shmvec.AsyncVectorEnv([Talks]) as envs, pytest.raises(KeyError) as caught:
        envs.step([0])
    assert (capsys.readouterr().out, caplog.messages) == ("\u00e9" * 20_000 + "\n", ["hit"])
    text = "".join(traceback.format_exception(caught.value))
    assert f'{__file__}", line' in text and 'context="fork"' in text


def test_a_factory_that_fails_only_when_clean_is_forked(another_thread, monkeypatch):
    monkeypatch.setattr(np, "patched_in", Counter, raising=False)
    with (
        pytest.warns(RuntimeWarning, match="fork"),
        shmvec.AsyncVectorEnv([lambda: np.patched_in()]) as envs,
    ):
        assert envs.reset()[0].shape == (1, 4)


def test_a_clean_workers_calls_share_its_globals_unless_the_caller_changed_them():
    code = """
    import shmvec
    from tests.support.envs import Counter
    BUILT, RATE = 0, 1
    def make():
        global BUILT
        BUILT += RATE
        return Counter()
    envs = shmvec.AsyncVectorEnv([make], context="forkserver")
    RATE = 2
    print(*envs.call("run", lambda _: BUILT), *envs.call("run", lambda _: RATE))
    """
    assert scripts.output_of(code) == "1 2"


@pytest.mark.parametrize("first_draw", [1, 40])
def test_global_generators_do_not_depend_on_the_worker_count(first_draw):
    class Draws(Counter):
        def step(self, action):
            late = self.steps + 1 >= first_draw
            return super().step(np.random.normal() + random.gauss(0, 1) if late else 0)

    def rewards(workers, seed=0):
        np.random.seed(seed)
        random.seed(seed)
        with shmvec.AsyncVectorEnv(counters(4, Draws, length=99), num_workers=workers) as envs:
            envs.reset()
            return [envs.step(np.zeros(4, int))[1].tolist() for _ in range(45)][-1]

    assert rewards(1) == rewards(3) == rewards(4) != rewards(4, seed=1)
    assert len(set(rewards(1))) == 4


@pytest.mark.slow
def test_envs_that_start_a_process_get_their_own(caplog):
    class HasSimulator(Counter):
        def __init__(self):
            super().__init__()
            self.simulator = subprocess.Popen(["sleep", "99"])

    caplog.set_level(logging.INFO, "shmvec")
    size = 2 * os.cpu_count()
    with shmvec.AsyncVectorEnv([HasSimulator] * size) as envs:
        assert envs.num_workers == size and "HasSimulator is not known" in caplog.text


def test_an_explicit_worker_count_is_obeyed():
    factories = [lambda at=at: os.environ.update(PORT=str(at)) or Counter() for at in range(2)]
    with shmvec.AsyncVectorEnv(factories, num_workers=1) as envs:
        assert envs.num_workers == 1


@pytest.mark.parametrize("first_k", [False, True])
@pytest.mark.alone
def test_the_warning_about_waiting_comes_soon_with_short_episodes(first_k):
    with shmvec.AsyncVectorEnv(counters(4, Faulty, length=1), num_workers=2) as envs:
        envs.reset()
        with pytest.warns(RuntimeWarning, match="threaded=True"):
            for _ in range(12):
                actions = np.full(4, NAP)
                (envs.send(actions), envs.recv()) if first_k else envs.step(actions)


def test_a_breakpoint_says_what_to_do():
    with shmvec.AsyncVectorEnv([Counter]) as envs, pytest.raises(Exception, match="num_workers=0"):
        envs.call("run", lambda _: breakpoint())


def test_a_subclasss_halves_are_called():
    class Scaled(shmvec.AsyncVectorEnv):
        def step_wait(self, timeout=None):
            obs, rewards, *rest = super().step_wait(timeout)
            return obs, rewards * 10, *rest

    with Scaled(counters(2)) as envs:
        assert isinstance(envs, gymnasium.vector.AsyncVectorEnv)
        envs.reset()
        assert [envs.step(np.array([1, 2]))[1].tolist() for _ in range(2)] == [[10, 20]] * 2


def test_a_reward_for_each_objective_and_an_array_of_objects():
    space = gymnasium.spaces.Box(0, 9, (2,))
    env = Scripted(space, np.array([1.5, np.True_], object), np.array([1, -2]), done=True)
    with shmvec.AsyncVectorEnv([lambda: env] * 2) as envs:
        envs.reset()
        obs, rewards, *_ = envs.step([0, 0])
        assert (obs.tolist(), rewards.tolist()) == ([[1.5, 1]] * 2, [[1, -2]] * 2)
        assert envs.step([0, 0])[1].tolist() == [[0, 0]] * 2


def test_make_vec_takes_specs_a_mode_and_our_keywords():
    with shmvec.make_vec(
        "Pendulum-v1", 2, "async", max_episode_steps=1, step_timeout=9, g=5
    ) as first:
        specs = [first.spec, gymnasium.make_vec("Pendulum-v1", 2, max_episode_steps=1, g=5).spec]
    for spec in specs:
        with shmvec.make_vec(spec) as envs:
            envs.reset()
            assert envs.get_attr("g") == (5, 5) and envs.step(np.zeros((2, 1)))[3].all()


@pytest.mark.slow
@pytest.mark.parametrize("context", ["fork", "forkserver", "spawn"])
def test_a_handler_that_is_set_after_the_pool_was_built_counts_too(context):
    script = f"""
        import os, signal, psutil, shmvec
        from tests.support.envs import counters
        with shmvec.AsyncVectorEnv(counters(2), context={context!r}) as envs:
            envs.reset()
            for number in (signal.SIGTERM, signal.SIGUSR1):
                signal.signal(number, lambda *_: print("asked"))
                for each in [psutil.Process(), *psutil.Process().children(True)]:
                    each.send_signal(number)
                print(envs.step([1, 1])[0][:, 2].tolist())"""
    assert scripts.output_of(script).splitlines() == ["asked", "[1.0, 1.0]", "asked", "[2.0, 2.0]"]


@pytest.mark.parametrize(("handler", "code"), [("signal.SIG_DFL", -15), ("lambda *_: exit(7)", 7)])
def test_an_env_can_terminate_a_child_of_its_own(handler, code):
    script = f"""
        import multiprocessing, signal, time, shmvec
        from tests.support.envs import Counter
        def idle(ready):
            ready.set()
            for _ in range(6000):  # a signal just before a sleep is handled only after it
                time.sleep(0.01)
        class Parent(Counter):
            def end_a_child(self):
                ready = multiprocessing.Event()
                child = multiprocessing.Process(target=idle, args=[ready])
                child.start(), ready.wait(), child.terminate(), child.join(20)
                return child.exitcode
        signal.signal(signal.SIGTERM, {handler})
        with shmvec.AsyncVectorEnv([Parent], context="fork") as envs:
            print(*envs.call("end_a_child"))"""
    assert scripts.output_of(script) == str(code)


def test_an_env_that_takes_any_keyword_does_not_swallow_the_autoreset_mode():
    def make(**_options):
        return gymnasium.make("CartPole-v1")

    spec, mode = gymnasium.envs.registration.EnvSpec("Any-v0", make), {"autoreset_mode": "SameStep"}
    with pytest.raises(TypeError, match=r"whose autoreset_mode .* vector_kwargs"):
        shmvec.make_vec(spec, 2, 0, **mode)
    with shmvec.make_vec(spec, 2, 0, vector_kwargs=mode) as envs:
        assert envs.metadata["autoreset_mode"].value == "SameStep"
