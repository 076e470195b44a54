"""Beside a thread, what the caller has changed in an installed library still reaches the envs."""

import importlib
import logging
import shutil
import sys
import textwrap
import warnings
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import shmvec
from tests.support import scripts
from tests.support.envs import Counter

LIBRARY = {
    "physics/__init__.py": "from physics.state import *",
    "physics/state.py": """
        import contextvars, ctypes, enum, functools, math, re, threading, types
        PUBLIC, TABLE, REMOVED = 1, {"g": 1}, 1
        _private, _registry, _lazy, _cache = 1, {}, None, {}
        settings = types.SimpleNamespace(world=types.SimpleNamespace(g=1))
        variable, local = contextvars.ContextVar("g", default=1), threading.local()
        class World:
            _g = 1
            def g(self): return 1
        def function(g=1): return g
        def _pair(g=1):
            def set_g(value):
                nonlocal g
                g = value
            return (lambda: g), set_g
        enclosed, enclose = _pair()
        @functools.cache
        def shared(): return types.SimpleNamespace(g=1)
        __hidden, rounding, pattern = 1, [math.floor], [re.compile("1")]
        class Level(enum.Enum):
            EASY = 0
        Level.EASY.g = 1
        Made, made = type("Options", (), {"g": 1}), types.ModuleType("options")
        def read():
            found = PUBLIC, TABLE["g"], _private, _registry.get("g", int)() or 1, settings.world.g
            found += variable.get(), getattr(local, "g", 1), World._g, World().g(), function()
            found += enclosed(), shared().g, _lazy.g if _lazy else 1, _cache.get("g", 1)
            found += __hidden, rounding[0](1.5), int(pattern[0].pattern), Level.EASY.g
            found += Made.g, getattr(made, "g", 1)
            return max(*found, 1 if "REMOVED" in globals() else 2)""",
    "arena.py": """
        from tests.support.envs import Counter
        class Arena(Counter):
            def observe(self, action):
                import physics
                return super().observe(action) * 0 + physics.read()""",
    "native.py": """
        import ctypes
        _c = ctypes.CDLL("libm.so.6")
        def read(): return _c.fegetround()""",
}
# Those that can be sent to a clean worker come first.
CHANGES = {
    "a constant": "state.PUBLIC = 2",
    "a table": "state.TABLE['g'] = 2",
    "a private global": "state._private = 2",
    "a nested setting": "state.settings.world.g = 2",
    "a registry": "state._registry['g'] = lambda: 2",
    "a new object": "state._lazy = state.types.SimpleNamespace(g=2)",
    "a class attribute": "state.World._g = 2",
    "a method": "state.World.g = lambda self: 2",
    "a function": "state.function = lambda: 2",
    "a closure": "state.enclose(2)",
    "a default argument": "state.function.__defaults__ = (2,)",
    "a context variable": "state.variable.set(2)",
    "a thread's own": "state.local.g = 2",
    "a deleted name": "del state.REMOVED",
    "a cached object": "state.shared().g = 2",
    "a cache": "state._cache['g'] = 2",
    "a name with two underscores": "state.__hidden = 2",
    "a compiled function": "state.rounding[0] = state.math.ceil",
    "a pattern": "state.pattern[0] = state.re.compile('2')",
    "an enum's member": "state.Level.EASY.g = 2",
    "a class that was made": "state.Made.g = 2",
    "a module that was made": "state.made.g = 2",
}
SENT, NAMED = list(CHANGES)[:13], ["a deleted name", "an enum's member"]


def install(folder, files, record="sim-1.0.dist-info/RECORD"):
    """As `pip install --target` does."""
    for name, text in (files | {record: "".join(f"{x},,\n" for x in files)}).items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(textwrap.dedent(text))


@pytest.fixture
def state(another_thread, monkeypatch, tmp_path):
    install("deps", LIBRARY)
    monkeypatch.syspath_prepend(tmp_path / "deps")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "shmvec is forking")
        yield importlib.import_module("physics.state")
    for name in ("physics", "physics.state", "arena", "native", "deep"):
        sys.modules.pop(name, None)


def make_arena():
    import arena

    with open("built", "a") as file:
        file.write("x")
    return arena.Arena()


def first_seen(factory):
    with shmvec.AsyncVectorEnv([factory]) as envs:
        return envs.reset()[0][0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_reaches_a_library_that_the_envs_library_imports_at_reset(state, name):
    exec(CHANGES[name], {"state": state})
    assert (first_seen(make_arena), Path("built").read_text()) == (2, "x")


@pytest.mark.slow
def test_a_change_that_lies_too_deep_to_compare_is_not_lost(state):
    install("deps", {"deep.py": f"TABLE = {'[' * 12}1{']' * 12}"}, "deep-1.dist-info/RECORD")
    importlib.invalidate_caches()
    import deep

    exec(f"deep.TABLE{'[0]' * 12} = 2")
    with shmvec.AsyncVectorEnv([lambda: deep and Counter()]) as envs:
        assert "2" in envs.call("run", lambda _: str(sys.modules["deep"].TABLE))[0]


def test_an_unchanged_library_and_a_constant_keep_the_start_clean(state, caplog):
    state.PUBLIC = 3
    caplog.set_level(logging.INFO, "shmvec")
    warnings.simplefilter("error")
    assert first_seen(make_arena) == 3 and "Forking" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    "factory",
    [
        lambda: gymnasium.make("Arena-v0", disable_env_checker=True),
        lambda: gymnasium.make("arena".title() + "-v0", disable_env_checker=True),
        lambda: importlib.import_module("anera"[::-1]).Arena(),
    ],
    ids=["an id", "a computed id", "a computed import"],
)
def test_a_change_is_found_however_the_env_is_named(state, factory, monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Arena-v0", "arena:Arena")
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    state._private = 2
    assert first_seen(factory) == 2


def test_a_librarys_object_stays_itself_where_a_factory_holds_it(state):
    settings = state.settings

    def make():
        settings.world.g = 2
        return make_arena()

    assert first_seen(make) == 2


@pytest.mark.slow
@pytest.mark.parametrize("read", ["level.get()", "local.level"])
def test_a_value_for_one_thread_in_an_own_module_is_not_lost(read):
    Path("mine.py").write_text(
        "import contextvars, threading\nlevel = contextvars.ContextVar('level', default=0)\n"
        "local = threading.local()\nlocal.level = 0"
    )
    code = f"""
    import mine, shmvec, threading, time, warnings
    from tests.support.envs import Counter
    warnings.simplefilter("ignore")
    threading.Thread(target=time.sleep, args=(99,), daemon=True).start()
    mine.level.set(3)
    mine.local.level = 3
    print(*shmvec.AsyncVectorEnv([lambda: Counter(mine.{read})]).get_attr("name"))"""
    assert scripts.output_of(code) == "3"


def test_state_outside_python_is_forked_without_a_warning(state, caplog):
    import native

    caplog.set_level(logging.INFO, "shmvec")
    warnings.simplefilter("error")
    with shmvec.AsyncVectorEnv([lambda: Counter(native.read)]):
        assert "native keeps state outside Python" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("owner", ["gymnasium", "numpy"])
def test_replaced_code_of_a_known_library_is_not_lost(state, monkeypatch, owner):
    if owner == "numpy":
        monkeypatch.setattr(np, "square", lambda x: np.float64(7))
    else:
        monkeypatch.setattr(gymnasium.spaces.Discrete, "sample", lambda self: 7)
    with shmvec.AsyncVectorEnv([Counter]) as envs:
        found = envs.call("run", lambda _: (np.square(1), gymnasium.spaces.Discrete(1).sample()))
    assert 7 in found[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", SENT + NAMED)
def test_macos_is_never_forked_so_a_change_is_sent_or_named(state, name, monkeypatch):
    exec(CHANGES[name], {"state": state})
    monkeypatch.setattr(sys, "platform", "darwin")
    warnings.filterwarnings("error", "shmvec is forking")
    if name in SENT:
        assert (first_seen(make_arena), Path("built").read_text()) == (2, "x")
    else:
        with pytest.raises(shmvec.ShmvecError, match=r'changed physics\..*context="fork"'):
            first_seen(make_arena)


def test_macos_is_not_forked_for_a_factory_either(monkeypatch):
    numbers = (at for at in range(9))
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(shmvec.ShmvecError, match=r'generator.*context="fork"'):
        shmvec.AsyncVectorEnv([lambda: Counter(numbers)])


def test_a_doubt_is_named_where_no_fork_can_settle_it(state, monkeypatch, caplog):
    state.shared()
    monkeypatch.setattr(sys.modules["__main__"], "state", state, raising=False)
    monkeypatch.setattr(sys, "platform", "darwin")
    assert first_seen(make_arena) == 1
    assert "has cached results" in caplog.text


@pytest.mark.slow
def test_gymnasiums_own_envs_start_clean_and_in_silence_after_use():
    pytest.importorskip("mujoco"), pytest.importorskip("ale_py")
    code = """
    import ale_py, gymnasium, logging, shmvec, threading, time
    threading.Thread(target=time.sleep, args=(999,), daemon=True).start()
    logging.basicConfig(level=logging.INFO)
    for name in ("CartPole-v1", "Hopper-v5", "ALE/Pong-v5"):
        env = gymnasium.make(name)
        env.reset(), env.step(env.action_space.sample())
        shmvec.make_vec(name, 2, num_workers=1).close()"""
    done = scripts.python("-c", textwrap.dedent(code))
    assert done.stderr.count("clean interpreter") == 3 and "orking" not in done.stderr


# By layout: the folder on the path, its files, and whether `sim.mode` is then a library's.
RECORD, TOP = "sim-1.0.dist-info/RECORD", "sim.egg-info/top_level.txt"
LAYOUTS = {
    "--target": ("deps", {RECORD: "sim/mode.py,,", "sim/__init__.py": ""}, True),
    "a namespace package": ("deps", {RECORD: "sim/mode.py,,"}, True),
    "an archive": ("deps.zip", {RECORD: "sim/mode.py,,", "sim/__init__.py": ""}, True),
    "Debian's": ("dist-packages", {TOP: "sim"}, True),
    "beside --target .": ("project", {RECORD: "sim/other.py,,"}, False),
    "editable": ("project", {RECORD: "__editable__.sim.pth,,"}, False),
    "built in place": ("project", {TOP: "sim", "sim.egg-info/SOURCES.txt": "setup.py"}, False),
    "a misleading name": ("site-packages/my-packages", {}, False),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_library_is_what_belongs_to_a_distribution(name, monkeypatch, tmp_path):
    folder, files, is_library = LAYOUTS[name]
    stem = folder.removesuffix(".zip")
    install(stem, files | {"sim/mode.py": "DATA = bytes(1)\ndef act(): return DATA[0]"}, "unused")
    if stem != folder:
        shutil.make_archive(stem, "zip", stem)
    monkeypatch.syspath_prepend(tmp_path / folder)
    mode = importlib.import_module("sim.mode")
    try:
        with shmvec.AsyncVectorEnv([Counter], context="fork") as envs:
            mode.DATA = b"\1"  # a policy brings the user's modules, but a library's constants only
            collector = shmvec.Collector(envs, lambda _: np.array([mode.act()]), in_workers=True)
            assert collector.collect(1).actions.item() == (not is_library)
    finally:
        del sys.modules["sim"], sys.modules["sim.mode"]


def test_a_modules_annotations_do_not_prevent_a_clean_start():
    Path("world.py").write_text(
        textwrap.dedent("""
        import dataclasses, typing
        SIZE: int = 3
        class Info(typing.TypedDict):
            score: int
        class Point(typing.NamedTuple):
            x: int = 0
        class Shape(typing.Protocol):
            sides: int
        @dataclasses.dataclass(frozen=True, slots=True)
        class Settings:
            g: float = 1.0""")
    )
    code = """
    import shmvec, threading, time, typing, world
    from tests.support.envs import Counter
    class Own(typing.TypedDict):
        info: world.Info
    threading.Thread(target=time.sleep, args=(999,), daemon=True).start()
    typing.get_type_hints(world.Settings)
    held = Own, world.SIZE, world.Point(), world.Settings(), world.Shape
    shmvec.AsyncVectorEnv([lambda: Counter((held, world.SIZE))]).close()"""
    assert scripts.output_of(code) == ""


@pytest.mark.slow
def test_a_large_librarys_table_that_the_envs_name(state, monkeypatch):
    monkeypatch.setitem(np.typecodes, "Mine", "abc")
    assert first_seen(lambda: Counter(len(np.typecodes.get("Mine", "")))) == 3


OWN = """
import concurrent.futures, enum, functools, queue, threading, types
import numpy as np
from tests.support.envs import Counter
@functools.lru_cache
def settings(): return types.SimpleNamespace(g=1)
def scaled(): return scaled.g
scaled.g = 1
def remembered(found={"g": 1}): return found["g"]
@functools.singledispatch
def by_kind(value): return 1
class Level(enum.Enum):
    EASY = {"g": 1}
class Task: pass
def counted(function):
    calls = [1]
    @functools.wraps(function)
    def inner(more=0):
        calls[0] += more
        return calls[0]
    return inner
@counted
def physics(): pass
WORLD = types.SimpleNamespace(events=queue.Queue(), goal=np.ones(1, int))
LEVELS = types.SimpleNamespace(order=(x for x in "ab"), goal=np.ones(1, int))
LOADER, REQUESTS = concurrent.futures.ThreadPoolExecutor(1), queue.Queue()
def serve():
    while True: REQUESTS.get().put(2)
def ask():
    REQUESTS.put(reply := queue.SimpleQueue())
    return reply.get(timeout=10)
"""
OWN_CHANGES = {
    "a cached object": ("own.settings().g = 2", "settings().g"),
    "a function's attribute": ("own.scaled.g = 2", "scaled()"),
    "a default argument": ("own.remembered.__defaults__[0]['g'] = 2", "remembered()"),
    "a dispatch": ("own.by_kind.register(int, lambda _: 2)", "by_kind(0)"),
    "an enum's value": ("own.Level.EASY.value['g'] = 2", "Level.EASY.value['g']"),
    "a decorator's closure": ("own.physics(1)", "physics()"),
    "an array beside a queue": ("own.WORLD.goal += 1", "WORLD.goal[0]"),
    "an array beside a generator": ("own.LEVELS.goal += 1", "LEVELS.goal[0]"),
    "a subclass": ("class Mine(own.Task): pass", "1 + len(Task.__subclasses__())"),
    "a doubt, beside an executor that the env uses": (
        "own.settings(), own.make()",
        "LOADER.submit(lambda: settings().g + 1).result(10)",
    ),
    "a queue that the import's thread reads": (
        "",
        "ask()\nthreading.Thread(target=serve, daemon=True).start()",
    ),
}
FORKED_WITH_A_WARNING = ("a dispatch", "an enum's value", "an array beside a generator")


@pytest.mark.slow
@pytest.mark.parametrize("name", OWN_CHANGES)
def test_state_of_an_own_module_that_is_no_plain_global(name):
    change, read = OWN_CHANGES[name]
    Path("own.py").write_text(f"{OWN}def make(): return Counter(look())\ndef look(): return {read}")
    code = f"""
    import own, shmvec, threading, time
    threading.Thread(target=time.sleep, args=(999,), daemon=True).start()
    {change}
    with shmvec.AsyncVectorEnv([own.make]) as envs:
        print(*envs.get_attr("name"))"""
    done = scripts.python("-c", textwrap.dedent(code))
    assert done.stdout == "2\n", done.stderr
    assert ("is forking" in done.stderr) == (name in FORKED_WITH_A_WARNING)
