"""`shmvec.check` on envs whose faults are known, as they were written to have them."""

import ctypes
import dataclasses
import functools
import json
import os
import random
import signal
import time
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import shmvec
from shmvec.wrappers import Replayable
from tests.support import scripts

PASSED, SHARED, UNKNOWN = (True, True, True), (True, False, False), (None, None, None)
STATE = {"count": 0}


class Plain(gymnasium.Env):
    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = spaces.Discrete(3)
    length = 9

    def look(self):
        return self.t + self.np_random.random()

    def observe(self):
        return np.array([self.look()], np.float64)

    def info(self):
        return {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), self.info()

    def step(self, action):
        self.t += 1
        return self.observe(), 1.0, self.t >= self.length, False, self.info()


class Outer(gymnasium.Wrapper):
    pass


def kind(**members):
    return type("Mine", (Plain,), members)


def count(state=STATE):
    state["count"] += 1
    return state["count"]


def fail(*_, **__):
    raise RuntimeError("not allowed")


def verdicts(report):
    return report.repeats, report.shares, report.restores


def checked(env_fn, steps=40, **options):
    return verdicts(shmvec.check(env_fn, steps, **options))


@functools.cache
def simulator():
    return {"count": 0}


class InAFile(Plain):
    def path(self):
        return Path("world")

    def look(self):
        self.path().write_text(self.path().read_text() + "x" if self.t else "")
        return len(self.path().read_text())


class InTheProcessesFile(InAFile):
    def path(self):
        return Path(f"world-{os.getpid()}")


class DrawsInC(Plain):
    def reset(self, *, seed=None, options=None):
        gymnasium.Env.reset(self, seed=seed)
        ctypes.CDLL(None).srand(int(self.np_random.integers(1000)))
        return super().reset()

    def look(self):
        return ctypes.CDLL(None).rand()


class LastBuiltWins(Plain):
    def __init__(self):
        STATE["newest"] = id(self)

    def look(self):
        return super().look() * (STATE["newest"] == id(self))


class FirstBuiltWins(LastBuiltWins):
    def __init__(self):
        STATE.setdefault("newest", id(self))


@dataclasses.dataclass
class Board:
    pieces: set


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env_fn", "wanted"),
    [
        pytest.param(kind(look=lambda _: count(simulator())), SHARED, id="a cached simulator"),
        pytest.param(kind(look=lambda _: count() % 2), SHARED, id="a toggle"),
        pytest.param(kind(info=lambda _: {"a": {"b": count()}}), SHARED, id="only in the info"),
        pytest.param(kind(observe=lambda _: Board({count()})), SHARED, id="only in an object"),
        pytest.param(InAFile, SHARED, id="an outside simulator"),
        pytest.param(InTheProcessesFile, SHARED, id="a file for each process"),
        pytest.param(DrawsInC, SHARED, id="C's generator"),
        pytest.param(lambda: Replayable(DrawsInC()), (True, False, True), id="replayed"),
        pytest.param(LastBuiltWins, (True, False, True), id="last built"),
        pytest.param(FirstBuiltWins, (True, False, True), id="first built"),
        pytest.param(kind(look=lambda _: time.time_ns()), (False, None, None), id="the clock"),
        pytest.param(kind(look=lambda _: random.random() + np.random.randn()), PASSED, id="global"),
        pytest.param(kind(look=lambda _: np.nan), PASSED, id="NaN"),
        pytest.param(
            kind(observe=lambda x: {"a": ("word " * x.t * 5, Board({"rook", str(x.t)}))}),
            PASSED,
            id="nested",
        ),
    ],
)
def test_a_kind_of_env(env_fn, wanted):
    assert checked(env_fn) == wanted


def test_it_names_the_first_difference_and_warns_of_a_false_word():
    report = shmvec.check(kind(look=lambda _: count(), self_contained=True), 10)
    assert verdicts(report) == SHARED
    assert "at step 0, observation was [2.0] instead of [1.0]" in str(report)
    assert "WARNING: Mine says `self_contained = True`" in str(report)
    assert "add `self_contained" not in str(report)


@pytest.mark.slow
def test_it_gives_the_line_for_each_layer_that_is_not_known():
    def make():
        env = gymnasium.wrappers.RecordEpisodeStatistics(Outer(Plain()))
        return gymnasium.wrappers.TransformReward(env, lambda reward: -reward)

    report = shmvec.check(make, 40)
    assert verdicts(report) == PASSED
    lines = [line for line in str(report).splitlines() if "self_contained" in line]
    assert [line.split()[1] for line in lines] == ["TransformReward", "Outer", "Plain"]
    for words in ("40 steps", "times as fast", "info['episode']['t']"):
        assert words in str(report)


@pytest.mark.slow
def test_a_slow_curriculum_is_seen_only_in_a_run_that_is_long_enough():
    env_fn = kind(look=lambda self: self.t + count() // 500)
    short = shmvec.check(env_fn, 20)
    assert verdicts(short) == PASSED and "holds for 20 steps" in str(short)
    assert checked(env_fn, 300) == SHARED


@pytest.mark.slow
def test_hooks_count_and_a_refused_snapshot_gives_its_reason():
    def save(self):
        return self.t, STATE["count"]

    def load(self, state):
        self.t, STATE["count"] = state

    hooked = kind(look=lambda _: count(), save_state=save, load_state=load)
    assert checked(hooked) == (True, False, True)
    forgetful = kind(save_state=save, load_state=lambda self, _: load(self, (0, 0)))
    assert checked(forgetful) == (True, True, False)
    report = shmvec.check(kind(__init__=lambda self: setattr(self, "plan", (x for x in "ab"))), 20)
    assert verdicts(report) == (True, True, False)
    assert "Mine.plan" in str(report) and "add `self_contained" not in str(report)


@pytest.mark.slow
def test_a_listed_env_whose_snapshot_is_refused_raises_no_alarm():
    def make():
        env = gymnasium.make("CartPole-v1")
        env.unwrapped.plan = zip(x for x in "ab")
        return env

    report = shmvec.check(make, 20)
    assert verdicts(report) == (True, True, False)
    assert "Replayable" in str(report) and "WARNING" not in str(report)


@pytest.mark.slow
@pytest.mark.parametrize("end", [fail, lambda: os.kill(os.getpid(), signal.SIGKILL), signal.pause])
def test_an_env_that_allows_no_second_in_its_process_does_not_share(end):
    env_fn = kind(__init__=lambda _: end() if count() > 1 else None)
    assert checked(env_fn, 20, timeout=2) == (True, False, True)


@pytest.mark.parametrize(
    ("env_fn", "steps", "reason"),
    [
        (Plain, 0, "never stepped"),
        (kind(step=fail), 30, "not allowed"),
        (kind(reset=lambda _, seed, options=None: options["task"]), 30, "not subscriptable"),
        (kind(step=lambda *_: os._exit(3)), 30, "crashed"),
        (kind(observe=lambda _: (x for x in "ab")), 30, "cannot be compared"),
        (kind(look=lambda _: 0, length=99), 10, "never varied"),
    ],
)
def test_it_passes_nothing_that_it_has_not_shown(env_fn, steps, reason):
    report = shmvec.check(env_fn, steps)
    assert verdicts(report) == UNKNOWN
    assert "could not tell" in str(report) and reason in str(report)
    assert "self_contained" not in str(report)


@pytest.mark.slow
def test_a_copy_that_never_differed_shows_no_restore():
    """It shows something only once, in the first reset with the seed 0, and so never when saved."""

    def reset(self, seed=None, options=None):
        return np.array([float(seed == 0)]), {}

    def step(self, action):
        return np.zeros(1), 0.0, False, False, {}

    report = shmvec.check(kind(reset=reset, step=step), 40)
    assert verdicts(report) == (True, None, None)
    assert "neighbours never differed" in str(report) and "before the load" in str(report)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("methods", "wanted"),
    [
        (["__init__"], UNKNOWN),
        (["step"], UNKNOWN),
        (["save_state", "load_state"], (True, True, False)),
    ],
)
def test_a_hung_env_does_not_hang_it(methods, wanted):
    env_fn = kind(**dict.fromkeys(methods, lambda *_: signal.pause()))
    assert checked(env_fn, 10, timeout=1) == wanted


class Masked(Plain):
    """One of its many moves is legal."""

    action_space = spaces.Discrete(5000, start=1)

    def info(self):
        return {"action_mask": np.arange(5000) == self.t}

    def step(self, action):
        assert action == self.t + 1
        return super().step(action)


class Duel:
    """A parallel game, in which one agent leaves early. Its masks are in its observations."""

    possible_agents = ("red", "blue")

    def action_space(self, agent):
        return spaces.MultiDiscrete([50, 60])

    def observe(self):
        mask = np.arange(50) == self.t, np.arange(60) == self.t
        return {agent: {"action_mask": mask, "sees": self.look()} for agent in self.agents}

    def look(self):
        return self.t

    def reset(self, seed=None, options=None):
        self.agents, self.t = list(self.possible_agents), 0
        return self.observe(), {}

    def step(self, actions):
        assert {x: own.tolist() for x, own in actions.items()} == {
            agent: [self.t] * 2 for agent in self.agents
        }
        self.t += 1
        ends = {agent: self.t > len(agent) for agent in self.agents}
        obs, self.agents = self.observe(), [agent for agent in ends if not ends[agent]]
        return obs, dict.fromkeys(ends, 1.0), ends, dict.fromkeys(ends, False), {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env_fn", "wanted"),
    [
        (Masked, PASSED),
        (Duel, PASSED),
        (type("Leaky", (Duel,), {"look": lambda _: count()}), SHARED),
        (lambda: gymnasium.vector.SyncVectorEnv([Masked] * 2), PASSED),
        (lambda: gymnasium.vector.SyncVectorEnv([DrawsInC] * 2, autoreset_mode="Disabled"), SHARED),
    ],
)
def test_it_makes_legal_moves_in_envs_games_and_vector_envs(env_fn, wanted):
    report = shmvec.check(env_fn, 40)
    assert verdicts(report) == wanted and "raised" not in str(report)


@pytest.mark.slow
def test_it_leaves_the_caller_as_it_was(another_thread):
    def make():
        with open("builders", "a") as file:
            print(os.getpid(), file=file)
        return kind(look=lambda _: random.random() + count())()

    before = random.getstate(), np.random.get_state()[1].tolist()
    assert checked(make, 1)[:2] == (True, False)
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before
    assert str(os.getpid()) not in Path("builders").read_text().split()


async def later(*_):
    pass


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"env_fn": "CartPole-v1"}, TypeError, "function that returns an env"),
        ({"env_fn": dict}, TypeError, "must return an env"),
        ({"env_fn": fail}, RuntimeError, "not allowed"),
        ({"env_fn": kind(step=later)}, TypeError, "async def"),
        ({"env_fn": Plain, "steps": -1}, ValueError, "steps"),
        ({"env_fn": Plain, "steps": None}, ValueError, "steps"),
        ({"env_fn": Plain, "timeout": 0}, ValueError, "timeout"),
    ],
)
def test_bad_input(arguments, error, words):
    with pytest.raises(error, match=words):
        shmvec.check(**arguments)


MODULE = """
import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv
print("imported")
STEPS = []
class Mine(CartPoleEnv):
    def __init__(self, leaks=False):
        print("built", flush=True)
        super().__init__()
        self.leaks = leaks
    def step(self, action):
        STEPS.append(action)
        obs, reward, *rest = super().step(action)
        return obs, reward + self.leaks * len(STEPS), *rest
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "code", "wanted"),
    [([], 0, PASSED), (["--env-kwargs", "leaks=True"], 1, SHARED), (["--steps", 0], 3, UNKNOWN)],
)
def test_the_command(arguments, code, wanted):
    Path("mine.py").write_text(MODULE)
    result = scripts.python("-m", "shmvec", "check", "mine:Mine", "--json", *arguments)
    report = json.loads(result.stdout)
    assert (report["repeats"], report["shares"], report["restores"]) == wanted
    assert result.returncode == code


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [["Nothing-v0"], ["os:getcwd"], ["Acrobot-v1", "--steps=-1"]])
def test_the_command_refuses_in_one_line(arguments):
    result = scripts.python("-m", "shmvec", "check", *arguments)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert arguments[0] in result.stderr


friction = 1.0


def _assigns(self, value=1.0):
    global friction
    friction = value


@pytest.mark.slow
@pytest.mark.parametrize(
    ("constructor", "name"), [(_assigns, "friction"), (lambda self: STATE.update(mass=2), "STATE")]
)
def test_a_global_that_the_constructor_sets_is_not_passed(constructor, name):
    report = shmvec.check(kind(__init__=constructor), steps=40)
    assert (report.repeats, report.shares) == (True, None) and name in report.reasons["shares"]
