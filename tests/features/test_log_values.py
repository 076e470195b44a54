"""What comes out of a log is what went in, types included, and no code runs on the way."""

import collections
import copy
import dataclasses
import datetime
import decimal
import enum
import fractions
import json
import os
import pickle
import shutil
import signal
import threading
import tracemalloc
import types
import uuid
from pathlib import Path
from typing import NamedTuple

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import shmvec
from tests.features.test_finite import zeros
from tests.features.test_log_identity import here, never
from tests.support import scripts
from tests.support.compare import assert_same
from tests.support.envs import Scripted

FIELDS = [each.name for each in dataclasses.fields(shmvec.Transitions)]
Status = enum.IntEnum("Status", ["WON", "LOST"])
Rights = enum.Flag("Rights", ["READ", "WRITE"])


class Pose(NamedTuple):
    x: float
    turns: tuple


@dataclasses.dataclass(frozen=True, slots=True)
class Grade:
    points: int
    by: frozenset


class Plain:
    def __init__(self, value):
        self.value = value
        Path("made").touch()

    def __eq__(self, other):
        return type(other) is Plain and self.value == other.value


class Name(str):
    pass


VALUES = [
    *(None, True, 3, -(2**70), 2**20_000, 0.1, -0.0, float("inf"), "nan", "\ud800\n\u2028", 1j),
    *(b"\xff", bytearray(b"a"), range(1, 9, 2), Path("a/b"), uuid.UUID(int=5), Name("x")),
    *(decimal.Decimal("0.10"), fractions.Fraction(1, 3), datetime.timedelta(1, 2, 3)),
    *(datetime.date(2020, 1, 2), datetime.datetime(2020, 1, 2, tzinfo=datetime.timezone.utc)),
    *((), (1, [2, (3,)]), {1, "a"}, frozenset([(1, 2)]), collections.deque([1], 2)),
    {3: "int", "3": "text", None: 0, (1, 2): 1, 0.5: 2, Status.LOST: 3, np.int8(7): 4},
    *(collections.OrderedDict(b=1, a=2), collections.Counter("aab")),
    *(collections.defaultdict(list, a=[1]), types.SimpleNamespace(a=(1,))),
    *(Status.WON, Rights.READ | Rights.WRITE, Pose(1.0, (2,)), Grade(1, frozenset("a"))),
    *(np.float32(0.1), np.uint64(2**64 - 1), np.bool_(True), np.str_("a"), np.float16("inf")),
    *(np.zeros((0, 3), np.int8), np.array(2.5), np.array(["a", "bc"]), np.array([1j])),
    *(np.arange(600, dtype="u2").reshape(2, -1).T, np.array([[None, (1,)]], object)),
    *(np.array(["2020-01-01"], "M8[D]"), np.ones(2, [("a", "i1"), ("b", "f4", (2,))])),
    *(np.str_(""), np.bytes_(b""), np.ones(1, [(("title", "a"), "i1")])),
    {"type": "tuple", "items": {"0": 1}},
]


def through_a_log(value, log="log"):
    """Return the value in a fresh result, in a resumed one, and in one from `read_log`."""
    with here(lambda: Scripted(info={"held": [value]}, done=True)) as envs:
        runs = [shmvec.evaluate(envs, policy, 1, log=log) for policy in (zeros, never)]
    return [results[0].info["held"][0] for results in (*runs, shmvec.read_log(log))]


def test_infos_come_back_with_their_types(caplog):
    for found in through_a_log(VALUES):
        assert_same(found, VALUES)
        for one, other in zip(found[5:], VALUES[5:], strict=True):  # such as -0.0 and `maxlen`
            assert type(one) is set or repr(one) == repr(other)
    assert "as text" not in caplog.text and "repr" not in caplog.text
    for line in Path("log").read_text().splitlines():
        json.loads(line, parse_constant=pytest.fail)  # strict JSON has no NaN


keys = st.one_of(st.text(max_size=2), st.integers(-1, 1), st.booleans(), st.none())
nested = st.recursive(
    st.one_of(
        *(keys, st.integers(), st.floats(allow_nan=False), st.binary(max_size=3)),
        arrays.arrays(
            st.sampled_from(["?", "i1", "u8", "f2", "f4", "f8", "c8", "U2"]),
            st.sampled_from([(), (0,), (2, 1), (300,)]),
        ).filter(lambda x: x.dtype.kind != "f" or not np.isnan(x).any()),
    ),
    lambda x: st.one_of(st.lists(x), st.lists(x).map(tuple), st.dictionaries(keys, x)),
    max_leaves=8,
)


@settings(max_examples=25)
@given(value=nested)
def test_any_nesting_does(value, tmp_path_factory):
    for found in through_a_log(value, tmp_path_factory.mktemp("log") / "log"):
        assert_same(found, value)


def test_results_with_arrays_and_nans_compare_by_value():
    def result(**info):
        return shmvec.EpisodeResult(0, np.array([1.0, np.nan]), 1, True, False, info)

    assert result(a=np.eye(2), b=[np.nan]) == result(a=np.eye(2), b=[float("nan")])
    for other in ({"a": np.ones((2, 2))}, {"a": np.eye(3)}, {"a": "eye"}, {"b": np.eye(2)}):
        assert result(a=np.eye(2)) != result(**other)


def test_objects_come_back_without_their_code():
    class Local:
        def __setstate__(self, state):
            Path("made").touch()

    with here(lambda: Scripted(info={"plain": Plain((1, 2))}, done=True)) as envs:
        fresh = shmvec.evaluate(envs, zeros, 1, log="first")
    through_a_log(Local(), "second")
    Path("made").unlink()
    assert shmvec.read_log("first") == fresh
    assert type(shmvec.read_log("second")[0].info["held"][0]) is Local
    assert not Path("made").exists()


def test_a_log_imports_nothing_and_makes_nothing_that_could_act(monkeypatch):
    Path("trap.py").write_text("open('sprung', 'w').close()\nclass Plain: pass")
    Path("victim").touch()
    monkeypatch.syspath_prepend(".")
    through_a_log(Plain(1))
    text = Path("log").read_text()
    Path("log").write_text(text.replace(f'["{__name__}", "Plain"]', '["trap", "Plain"]'))
    assert shmvec.read_log("log")[0].info == {"held": [{"value": 1}]}
    closer = text.replace(f'["{__name__}", "Plain"]', '["tempfile", "_TemporaryFileCloser"]')
    Path("log").write_text(closer.replace('"value": 1', '"name": "victim", "delete": true'))
    with pytest.raises(ValueError, match=r"line 2 .* not data"):
        shmvec.read_log("log")
    assert Path("victim").exists() and not Path("sprung").exists()


def test_a_resume_finds_the_classes_that_only_the_workers_have_imported():
    Path("sim.py").write_text(
        "import enum\nfrom tests.support.envs import Scripted\nEnd = enum.Enum('End', ['WON'])\n"
        "def make(): return Scripted(info={'end': End.WON}, done=True)"
    )
    code = """
        import logging, shmvec
        logging.disable()
        with shmvec.AsyncVectorEnv([lambda: __import__("sim").make()]) as envs:
            print(repr(shmvec.evaluate(envs, lambda obs: [0], 1, log="log")[0].info["end"]))
    """
    assert [scripts.output_of(code) for _ in range(2)] == ["<End.WON: 1>"] * 2


def test_what_is_not_data_comes_back_as_text_and_the_user_is_told(caplog):
    (loop := [1]).append(loop)
    value = [max, types.SimpleNamespace(kind=threading.Lock), loop, (5,)]
    fresh, resumed, _ = through_a_log(value)
    assert fresh[0] is max
    assert resumed == [repr(max), repr(value[1]), [1, "..."], (5,)]
    assert caplog.text.count("SimpleNamespace, builtin_function_or_method, list") == 2


class Huge(int):
    pass


def test_odd_containers_come_back_as_their_data_and_stop_no_run():
    rooms = [{"number": at} for at in range(20)]
    for room in rooms:
        room["doors"] = list(rooms)  # 19! ways lead through them
    value = [
        np.ones(2000).view(np.recarray),
        np.ma.array([1, 2], mask=[0, 1]),
        Huge(2**20_000),
    ]
    _, resumed, _ = through_a_log([collections.defaultdict(bool, a=True), *value, rooms])
    assert_same(resumed[:3], [{"a": True}, np.ones(2000), [1, None]])
    assert "Huge" in resumed[3] and resumed[4][0]["doors"][1]["number"] == 1


def test_a_log_opens_without_the_classes_of_its_keys_and_members():
    through_a_log([{Grade(1, None)}, {Grade(2, None): 3}, Status.WON])
    Path("log").write_text(Path("log").read_text().replace('"Grade"', '"X"').replace("WON", "OLD"))
    found = shmvec.read_log("log")[0].info["held"][0]
    assert found == [[{"points": 1, "by": None}], {"Grade(points=2, by=None)": 3}, "OLD"]


def test_a_log_takes_nothing_from_fresh_steps():
    def policy(obs):
        return shmvec.Decision(zeros(obs), {"tool": [max] * len(obs)})

    with here(lambda: Scripted(done=True)) as envs:
        (result,) = shmvec.evaluate(envs, policy, 1, keep_steps=True, log="log")
    assert result.steps.extras["tool"][0] is max


def test_results_are_logged_before_the_users_code_can_stall():
    def note(_):
        logged.append(len(shmvec.read_log("log")))
        return {}

    logged, options = [], {"chunk": 1, "to_reset": note, "on_result": note}
    with here(lambda: Scripted(done=True), 2) as envs:
        shmvec.evaluate(envs, lambda obs: [[0]] * len(obs), 4, log="log", **options)
    assert logged == [0, 0, 2, 2, 2, 2, 4, 4]


class Robot(gymnasium.Env):
    self_contained = True
    action_space = spaces.Dict(grip=spaces.Discrete(2), move=spaces.Box(-1, 1, (3,)))
    observation_space = spaces.Dict(
        camera=spaces.Box(0, 255, (32, 32, 3), np.uint8),
        joints=spaces.Tuple([spaces.Box(-1, 1, (2,), np.float16), spaces.MultiBinary(2)]),
        order=spaces.Text(5),
        seen=spaces.Sequence(spaces.Box(0, 1, (300,)), stack=True),
    )

    def reset(self, *, seed=None, options=None):
        self.space, self.left = copy.deepcopy(self.observation_space), 1 + seed % 4
        self.space.seed(seed)
        return self.space.sample(), {}

    def step(self, action):
        self.left -= 1
        return self.space.sample(), 0.5, not self.left, False, {}


def decide(obs):
    level = obs["camera"].mean((1, 2))
    actions = {"grip": level[:, 0].astype(int) % 2, "move": (level / 255).astype(np.float32)}
    return shmvec.Decision(actions, {"pose": Pose(level, (level[:, 0],)), "said": [*obs["order"]]})


def assert_same_steps(results, others):
    assert results == others
    for one, other in zip(results, others, strict=True):
        assert type(one.steps) is shmvec.Transitions and len(one.steps) == other.length
        for name in FIELDS:
            assert_same(getattr(one.steps, name), getattr(other.steps, name), name)


@pytest.fixture
def robots():
    with here(Robot) as envs:
        yield lambda policy, **more: shmvec.evaluate(envs, policy, 6, keep_steps=True, **more)


def test_kept_steps_come_back_as_they_were(robots):
    plain, fresh = robots(decide), robots(decide, log="a/log")
    for results in (fresh, robots(never, log="a/log"), shmvec.read_log("a/log")):
        assert_same_steps(results, plain)
    assert_same_steps(robots(decide, log=os.devnull), plain)
    with pytest.raises(ValueError, match="read-only"):  # as the change would not last
        fresh[0].steps.obs["camera"][0] = 0
    copies = [copy.deepcopy(fresh), pickle.loads(pickle.dumps(fresh))]
    shutil.rmtree("a")
    for each in copies:
        assert_same_steps(each, plain)


def test_what_a_user_puts_into_logged_steps_stays(robots):
    results = robots(decide, log="log")
    for each in results:
        each.steps.extras["advantage"] = each.steps.obs["camera"] = each.index
    for each in results:
        assert each.steps.extras["advantage"] == each.steps.obs["camera"] == each.index


@pytest.mark.parametrize("with_folder", [False, True])
def test_a_log_may_be_moved_and_renamed(robots, with_folder):
    robots(decide, log="a/log")
    os.rename("a", "b")
    os.rename("b/log", "b/old")
    if with_folder:
        os.rename("b/log.steps", "b/old.steps")
    with here(Robot) as envs:  # another run takes the old name
        shmvec.evaluate(envs, decide, 6, seed=9, keep_steps=True, log="b/log")
    Path("link").symlink_to("b/old")
    assert_same_steps(robots(never, log="link"), robots(decide))


@pytest.mark.parametrize("harm", ["gone", "cut", "flipped"])
def test_a_harmed_file_of_steps_gives_no_wrong_value(robots, harm):
    plain, _ = robots(decide), robots(decide, log="log")
    (file,) = Path("log.steps").glob("3-0-*.npz")
    data = bytearray(file.read_bytes())
    data[data.index(plain[3].steps.obs["camera"][2].tobytes())] ^= 1
    file.unlink() if harm == "gone" else file.write_bytes(data[: -1 if harm == "cut" else None])
    results = shmvec.read_log("log")
    assert [x.length for x in results] == [x.length for x in plain] and file.name in repr(results)
    with pytest.raises(ValueError, match=f"{file.name} is (gone|damaged)"):
        results[3].steps.next_obs  # noqa: B018
    if harm == "flipped":
        file.unlink()
    again = robots(decide, log="log")
    assert_same_steps(again, plain)
    assert [each.attempts for each in again] == [1, 1, 1, 2, 1, 1]


class Camera(Robot):
    observation_space = spaces.Box(0, 255, (128, 128, 3), np.uint8)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.left = 5
        return np.full((128, 128, 3), seed, np.uint8), {}

    def step(self, action):
        self.left -= 1
        return np.full((128, 128, 3), self.left, np.uint8), 1.0, not self.left, False, {}


def test_each_frame_is_stored_once_and_none_stays_in_memory():
    raw = 100 * 6 * 128 * 128 * 3
    with here(Camera) as envs:
        tracemalloc.start()
        try:
            for policy in (zeros, never):
                results = shmvec.evaluate(envs, policy, 100, keep_steps=True, log="log")
                assert [each.steps.obs[0, 0, 0, 0] for each in results] == list(range(100))
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < raw / 5
    assert raw < sum(x.stat().st_size for x in Path().rglob("*") if x.is_file()) < 1.02 * raw


@pytest.mark.slow
def test_a_kill_at_any_line_of_the_writing_loses_no_finished_result():
    code = """
        import logging, os, shutil, signal, sys
        import shmvec
        from tests.features.test_log_values import Camera, here, zeros
        logging.disable()

        def run(log, lines=-1, on_result=None):
            def trace(frame, event, _):
                global traced
                if not frame.f_code.co_filename.endswith(("file.py", "steps.py")):
                    return None
                traced += 1
                return trace if traced != lines else os.kill(os.getpid(), signal.SIGKILL)
            sys.settrace(trace if lines > 0 else None)
            with here(Camera) as envs:
                options = {"keep_steps": True, "log": log, "on_result": on_result}
                return shmvec.evaluate(envs, zeros, 2, **options)

        whole, told, traced = run(None), set(), 0
        run("counted", 10**6)
        sys.settrace(None)
        last, traced = traced, 0
        for lines in (*range(1, last, 37), last, last + 1):
            os.mkdir("run")
            if not (pid := os.fork()):
                run("run/log", lines, lambda result: open(f"run/told{result.index}", "w").close())
                os._exit(0)
            status, again = os.waitpid(pid, 0)[1], []
            assert run("run/log", on_result=again.append) == whole == shmvec.read_log("run/log")
            assert not any(os.path.exists(f"run/told{each.index}") for each in again)
            told.add((status, len(again)))
            shutil.rmtree("run")
        print(sorted(told))
    """
    killed = signal.SIGKILL.value
    assert scripts.output_of(code) == str([(0, 0), (killed, 0), (killed, 1), (killed, 2)])
