"""Functions and classes go by name, so a corrected script runs its new code."""

import sys
import typing
from functools import partial
from pathlib import Path

import pytest

import shmvec
from tests.support import scripts
from tests.support.envs import Counter

# Each term of the reward comes from another kind of function, and has a digit of its own.
SCRIPT = """
import pathlib, sys, shmvec
from tests.support.envs import Counter
import rules
LATE, RUNS = 1, int(sys.argv[2])
def named():
    return VERSION
def given_later():
    return VERSION * LATE
class Bonus:
    def __call__(self):
        return VERSION
def counting():
    count = 0
    def closure():
        nonlocal count
        count += 1
        return VERSION * (count == RUNS)
    return closure
class Env(Counter):
    self_contained = True
    def __init__(self, *terms):
        super().__init__()
        self.terms, self.more = list(terms), []
    def reset(self, **options):
        self.terms.append(lambda: VERSION * (self.steps == 0))
        return super().reset(**options)
    def step(self, action):
        return self.observe(0), int("".join(str(x()) for x in self.terms + self.more)), 0, 0, {}
def main():
    INSERTED
    first = lambda: 9
    make = lambda: Env(first, named, counting(), lambda: VERSION, rules.RULES[1], rules.made())
    with shmvec.AsyncVectorEnv([make] * 2, **eval(sys.argv[1])) as envs:
        if (file := pathlib.Path("state")).exists():
            envs.restore(file.read_bytes())
        else:
            envs.reset()
            envs.set_attr("more", [[given_later, Bonus(), lambda: VERSION * LATE]] * 2)
        print(int(envs.step([0, 0])[1][1]))
        file.write_bytes(envs.snapshot())
if __name__ == "__main__":
    main()
"""
RULES = """
RULES = [lambda: 7, lambda: VERSION]
def made():
    return lambda: VERSION
"""


def run(version, options, runs, script=SCRIPT, inserted="pass"):
    Path("rules.py").write_text(RULES.replace("VERSION", str(version)))
    code = script.replace("VERSION", str(version)).replace("INSERTED", inserted)
    Path("script.py").write_text(code)
    result = scripts.python("-B", "script.py", options, runs)
    return result.stdout.strip() or result.stderr


def assert_runs_corrected_code(first, second):
    assert run(1, first, 1) == "9" + "1" * 9
    assert run(2, second, 2) == "9" + "2" * 9


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [({}, {"context": "forkserver"}), ({"context": "spawn"}, {"num_workers": 0})],
    ids=str,
)
def test_a_corrected_script_runs_its_new_code(options):
    assert_runs_corrected_code(*options)


@pytest.mark.slow
def test_a_function_is_never_taken_for_another():
    run(1, {}, 1)
    assert run(1, {}, 2, inserted="unused = lambda: 5") == "9" + "1" * 9
    assert "cannot be told from the others" in run(2, {}, 3, SCRIPT.replace("lambda: 9", "int"))
    assert "given_later in __main__ is gone" in run(1, {}, 3, SCRIPT.replace("given_later", "gone"))


@pytest.mark.slow
def test_a_function_keeps_the_globals_that_it_was_sent_with():
    code = """
    import shmvec
    from tests.support.envs import Counter
    SCALE = 1
    def scale():
        return SCALE
    with shmvec.AsyncVectorEnv([Counter]) as envs:
        envs.reset()
        SCALE = 2
        envs.set_attr("scale", scale)
        envs.restore(envs.snapshot())
        print(*envs.call("scale"))"""
    assert scripts.output_of(code) == "2"


def test_an_attribute_that_is_new_in_the_code_stays_and_a_deleted_one_goes():
    def version(number):
        class Env(Counter):
            def __init__(self):
                super().__init__()
                self.cache = 1

        class Corrected(Env):
            def __init__(self):
                super().__init__()
                self.bonus = 2

        Corrected.__name__ = Corrected.__qualname__ = "Env"
        return shmvec.AsyncVectorEnv([(Env, Corrected)[number]])

    with version(0) as envs, version(1) as corrected:
        envs.reset()
        envs.call("run", delattr, "cache")
        corrected.set_attr("later", 3)
        corrected.restore(envs.snapshot(check=False))
        (names,) = corrected.call("run", lambda env: set(vars(env)))
    assert names & {"cache", "bonus", "later"} == {"bonus"}


def test_copies_keep_their_type_hints():
    def make_tool(found):
        def search(query: str, limit: int | None = 3) -> list[str]:
            return found

        if sys.version_info >= (3, 12):
            search.__type_params__ = (typing.TypeVar("T"),)
        return search

    def hints(env):
        return typing.get_type_hints(env.name), len(getattr(env.name, "__type_params__", ()))

    tool = make_tool([])
    expected = typing.get_type_hints(tool), int(sys.version_info >= (3, 12))
    with shmvec.AsyncVectorEnv([partial(Counter, tool)] * 2, num_workers=1) as envs:
        assert envs.call("run", hints) == (expected,) * 2
        envs.call("run", lambda env: vars(env).update(tool=env.name, name=0))
        envs.reset()
        envs.restore(envs.snapshot())
        envs.call("run", lambda env: vars(env).update(name=env.tool))
        assert envs.call("run", hints) == (expected,) * 2


NAMESAKES = """
import functools, pathlib, shmvec, sys, typing
from tests.support.envs import Counter
def scaled(factor):
    return lambda function: functools.wraps(function)(lambda: factor * function())
@scaled(2)
def bonus():
    return 1
def default(value=VERSION):
    return value
made = []
for number in (1, 2):
    def of_the_loop(value=number):
        return value
    made += [of_the_loop, scaled(number + 2)(bonus)]
def kind(value):
    class Item:
        def __call__(self):
            return value
    return Item
KINDS = [kind(3), kind(4), *(type("T", (), {"n": n, "__call__": lambda x: x.n}) for n in (5, 6))]
class Point(typing.NamedTuple):
    x: int
    INSERTED
    y: int = 0
class Env(Counter):
    self_contained = True
    def __init__(self, *given):
        super().__init__()
        self.terms = [*given]
    def reset(self, **options):
        self.terms += [each() for each in KINDS]
        self.point = Point(x=0, y=7)
        return super().reset(**options)
    def look(self):
        return *(each() for each in self.terms), self.point.y
make = functools.partial(Env, default, *made)
with shmvec.AsyncVectorEnv([make] * 2, **eval(sys.argv[1])) as envs:
    if not (saved := pathlib.Path("state")).exists():
        envs.reset()
        saved.write_bytes(envs.snapshot())
    envs.restore(saved.read_bytes())
    print(*envs.call("look")[1])
"""


@pytest.mark.slow
@pytest.mark.parametrize("context", ["fork", "forkserver"])
@pytest.mark.parametrize("num_workers", [1, 2])
def test_what_one_piece_of_code_has_made_stays_apart(context, num_workers):
    options = str({"context": context, "num_workers": num_workers})
    for version, field in (("1", ""), ("9", "new: int = 0")):
        code = NAMESAKES.replace("VERSION", version).replace("INSERTED", field)
        assert scripts.output_of(code, options) == f"{version} 1 6 2 8 3 4 5 6 7"


@pytest.mark.slow
def test_a_class_is_never_taken_for_another():
    code = NAMESAKES.replace("VERSION", "1").replace("INSERTED", "")
    scripts.output_of(code, "{}")
    Path("script.py").write_text(code.replace("kind(4)", "kind(8)"))
    assert "Item cannot be told from others" in scripts.python("script.py", "{}").stderr


def test_a_class_that_has_captured_a_setting_of_the_run_is_the_envs_own():
    code = """
    import os, pathlib, shmvec
    from tests.support.envs import Counter
    def make(rank, folder):
        class Agent:
            def where(self):
                return rank, folder
        class Env(Counter):
            def reset(self, **options):
                self.agent = Agent()
                return super().reset(**options)
            def where(self):
                return self.agent.where()
        return Env
    with shmvec.AsyncVectorEnv([make(x, os.getpid()) for x in (0, 1)], num_workers=1) as envs:
        if not (saved := pathlib.Path("state")).exists():
            envs.reset()
            saved.write_bytes(envs.snapshot(check=False))
        envs.restore(saved.read_bytes())
        print(*(rank for rank, _ in envs.call("where")))"""
    assert [scripts.output_of(code) for _ in range(2)] == ["0 1"] * 2


def test_a_snapshot_does_not_need_an_unrelated_module():
    Path("colours.py").write_text("import enum\nfrom math import sin\nTint = enum.Enum('T', 'A')")
    code = """
        import math, pathlib, sys
        import shmvec
        from tests.support.envs import Counter
        class Holder(Counter):
            self_contained = True
            def __init__(self):
                super().__init__()
                self.tools = math.sin, object.__new__
        if sys.argv[1] == "save":
            import colours
        with shmvec.AsyncVectorEnv([Holder], num_workers=0) as envs:
            envs.reset()
            if sys.argv[1] == "save":
                pathlib.Path("state").write_bytes(envs.snapshot())
            envs.restore(pathlib.Path("state").read_bytes())
            print(envs.get_attr("tools")[0][0](0), "colours" in sys.modules)
    """
    assert scripts.output_of(code, "save") == "0.0 True"
    assert scripts.output_of(code, "load") == "0.0 False"
