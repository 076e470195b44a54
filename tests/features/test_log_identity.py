"""A log answers for the evaluation that wrote it, and for no other."""

import argparse
import dataclasses
import datetime
import enum
import functools
import json
import logging
import os
import random
import re
import shutil
import threading
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers

import shmvec
from shmvec.wrappers import NormalizeObservation
from tests.features.test_finite import pool, zeros
from tests.support import scripts
from tests.support.envs import Counter

SAMPLES = Path(__file__).parents[1] / "formats/samples"


def never(obs):
    raise AssertionError("the policy was asked")


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def here(factory, count=1, **options):
    return shmvec.AsyncVectorEnv([factory] * count, **{"num_workers": 0} | options)


def pendulum(*layers, **arguments):
    arguments = {"max_episode_steps": 3} | arguments
    return shmvec.make_vec("Pendulum-v1", 1, 0, wrappers=layers, **arguments)


def with_options(**options):
    (envs := pendulum()).set_reset_options(options)
    return envs


def narrowed(env):
    env.action_space = spaces.Box(-1, 1, (1,))
    return env


def times(factor):
    return lambda env: wrappers.TransformReward(env, lambda reward: reward * factor)


def still(obs):
    return np.zeros((len(obs), 1), np.float32)


class Other(Counter):
    pass


class Halved(gymnasium.RewardWrapper):
    def reward(self, reward):
        return reward / 2


OTHERS = {
    "env 'Pendulum-v1'.*'MountainCarContinuous-v0'": (
        pendulum,
        lambda: shmvec.make_vec("MountainCarContinuous-v0", 1, 0),
    ),
    "env's g 9.0, but this one has 2.0": (lambda: pendulum(g=9.0), lambda: pendulum(g=2.0)),
    "env's g none, but this one has 2.0": (pendulum, lambda: pendulum(g=2.0)),
    "TimeLimit's max_episode_steps 3.* 4": (pendulum, lambda: pendulum(max_episode_steps=4)),
    "layers .*ClipAction": (pendulum, lambda: pendulum(wrappers.ClipAction)),
    "layers .*Halved.*Halved": (lambda: pendulum(Halved), lambda: pendulum(Halved, Halved)),
    "TransformReward's func": (lambda: pendulum(times(2)), lambda: pendulum(times(3))),
    "vector wrappers .*NormalizeObservation": (pendulum, lambda: NormalizeObservation(pendulum())),
    "action space Box.-2.*Box.-1": (pendulum, lambda: pendulum(narrowed)),
    "reset options .*'x_init': 1.*2": (
        lambda: with_options(x_init=1),
        lambda: with_options(x_init=2),
    ),
}


@pytest.mark.parametrize("complaint", OTHERS)
def test_other_envs_are_refused_by_name_and_nothing_changes(complaint):
    first, second = OTHERS[complaint]
    with first() as envs:
        results = shmvec.evaluate(envs, still, 2, log="log", keep_steps=True)
    with open("log", "a") as file:
        file.write('{"index": 2, "epi')
    before = files()
    with second() as envs, pytest.raises(ValueError, match=complaint):
        shmvec.evaluate(envs, never, 2, log="log", keep_steps=True)
    assert files() == before
    with first() as envs:
        assert shmvec.evaluate(envs, never, 2, log="log", keep_steps=True) == results


def test_envs_without_a_spec_are_known_by_their_classes_and_wrappers():
    def limited(steps):
        return lambda: wrappers.TimeLimit(Counter(), steps)

    with here(limited(2)) as envs:
        shmvec.evaluate(envs, zeros, 1, log="log")
    with here(limited(1)) as envs, pytest.raises(ValueError, match="max_episode_steps 2"):
        shmvec.evaluate(envs, never, 1, log="log")
    with here(limited(2), 2) as envs:
        envs.rebuild([1], [lambda: wrappers.TimeLimit(Other(), 2)])
        with pytest.raises(ValueError, match=r"layers .*Other"):
            shmvec.evaluate(envs, never, 1, log="log")


def test_how_the_envs_are_run_does_not_count():
    with shmvec.make_vec("CartPole-v1", 1, 0) as envs:
        results = shmvec.evaluate(envs, zeros, 3, log="log")
    options = {"autoreset_mode": "SameStep", "on_error": "restart", "disable_env_checker": True}
    with shmvec.make_vec("CartPole-v1", 3, 2, **options) as envs:
        envs.single_observation_space.seed(5)
        envs.send_reset()  # nor does work in flight
        assert shmvec.evaluate(envs, never, 3, log="log") == results


class Configured(Counter):
    def __init__(self, config, api_key):
        super().__init__()
        self.config = config

    def reset(self, **arguments):
        self.config["resets"] += 1
        return super().reset(**arguments)


def configured(api_key="sk-123"):
    spec = gymnasium.envs.registration.EnvSpec("Configured-v0", Configured)
    env = gymnasium.make(spec, config={"resets": 0}, api_key=api_key, disable_env_checker=True)
    draws = np.random.default_rng()
    return wrappers.TransformReward(env, lambda reward: reward + 0 * draws.random())


def test_what_envs_change_as_they_run_does_not_count():
    with here(configured) as envs:
        results = [shmvec.evaluate(envs, zeros, 2, log=log) for log in ("first", "second")]
        assert shmvec.evaluate(envs, never, 2, log="first") == results[0]
    with here(configured) as envs:
        assert shmvec.evaluate(envs, never, 2, log="second") == results[1]


def test_a_key_counts_but_is_not_shown():
    with here(configured) as envs:
        shmvec.evaluate(envs, zeros, 1, log="log")
    assert "sk-123" not in Path("log").read_text()
    with here(lambda: configured("sk-4")) as envs, pytest.raises(ValueError, match="api_key"):
        shmvec.evaluate(envs, never, 1, log="log")


def test_a_difference_can_be_waived_in_the_header():
    with pendulum(g=9.0) as envs:
        results = shmvec.evaluate(envs, still, 1, log="log")
    header, line = Path("log").read_text().splitlines(keepends=True)
    fields = json.loads(header)
    fields["envs"]["env's g"] = None
    Path("log").write_text(f"{json.dumps(fields)}\n{line}")
    with pendulum(g=9) as envs:
        assert shmvec.evaluate(envs, never, 1, log="log") == results


@pytest.mark.parametrize("other", [None, "b", {"step": 2, "path": Path("a")}, {"step": 1}], ids=str)
def test_another_tag_is_refused(other, caplog):
    with here(Counter) as envs:
        results = shmvec.evaluate(envs, zeros, 2, log="log", tag={"step": 1, "path": Path("a")})
        assert not caplog.text
        with pytest.raises(ValueError, match=r"it has tag={'path': 'a', 'step': 1}"):
            shmvec.evaluate(envs, never, 2, log="log", tag=other)
        with pytest.raises(TypeError, match=r"tag must be .* function"):
            shmvec.evaluate(envs, never, 2, log="new", tag=zeros)
        with pytest.raises(ValueError, match=r"chunk=None.*chunk=2"):
            shmvec.evaluate(envs, never, 2, log="log", chunk=np.int64(2))
        same = {"path": Path("a"), "step": 1}
        assert shmvec.evaluate(envs, never, 2, log="log", tag=same) == results
    assert os.listdir() == ["log"]


def test_a_resume_says_how_many_results_it_reuses_and_from_when(caplog):
    with here(Counter) as envs:
        began = datetime.datetime.now().astimezone().replace(microsecond=0)
        shmvec.evaluate(envs, zeros, 4, log="log")
        header, first, second, *_ = Path("log").read_text().splitlines(keepends=True)
        first = re.sub('"time": "[^"]*"', '"time": "2020-01-02 03:04:05+00:00"', first)
        Path("log").write_text(header + first + second)
        shmvec.evaluate(envs, zeros, 4, log="log")
    (told,) = caplog.records
    found = re.match(
        r"Reusing 2 results of log, logged from 2020-01-02 .* to (.*?)\.", told.message
    )
    assert told.levelno == logging.WARNING and datetime.datetime.fromisoformat(found[1]) >= began


class Task:
    def __init__(self, prize):
        self.prize, self.me = prize, self
        self.lock, self.logger = threading.Lock(), logging.getLogger("tasks")

    @functools.cached_property
    def address(self):
        return id(self)


class Slotted:
    __slots__ = ("prize",)

    def __init__(self, prize):
        self.prize = prize


@dataclasses.dataclass
class Holder:
    held: object
    noise: int = dataclasses.field(default_factory=lambda: os.urandom(4), compare=False)


class Room:
    pass


def maze(stride):
    """Its rooms are all alike, and their sets have another order each time."""
    rooms = [Room() for _ in range(12)]
    for at, room in enumerate(rooms):
        room.doors, room.is_exit = {rooms[at - 1], rooms[at - 2 - stride]}, at == 5
    return rooms[0]


Level = enum.Enum("Level", ["EASY", "HARD"])
KINDS = {
    "object": Task,
    "slots": Slotted,
    "deep inside": lambda x: {"a": [Holder({Slotted(x), "b", "c"})]},
    "very deep": lambda x: functools.reduce(lambda inner, _: Slotted(inner), range(1500), x),
    "cycles": maze,
    "class": lambda x: dataclasses.make_dataclass(f"Push{x}", ["force"])(1),
    "namespace": lambda x: argparse.Namespace(prize=x),
    "closure": lambda x: lambda answer: answer == x,
    "code": lambda x: (lambda y: y > 0) if x == 1 else (lambda y: y < 0),
    "global": lambda x: eval("lambda answers: any(y == x for y in answers)", {"x": x}),
    "built-in method": lambda x: (re.compile("a" * x).match, random.random, random.choice),
    "partial": lambda x: functools.partial(max, x),
    "method": lambda x: Slotted(x).__init__,
    "date": lambda x: datetime.date(2020, 1, x),
    "pattern": lambda x: re.compile("a" * x),
    "generator": np.random.default_rng,
    "enum": Level,
    "space": spaces.Discrete,
    "masked": lambda x: np.ma.array([5, 5], mask=[x == 1, False]),
}


def on_samples(policy, samples, log):
    with here(Counter) as envs:
        return shmvec.evaluate(envs, policy, samples, to_reset=lambda _: {}, log=log)


def write_a_log_of_each_kind():
    for name, make in KINDS.items():
        on_samples(zeros, [make(1)], name)


def test_objects_among_the_samples_count_by_what_they_hold_in_any_process():
    code = "from tests.features.test_log_identity import *; write_a_log_of_each_kind()"
    scripts.output_of(code, PYTHONHASHSEED="1")
    for name, make in KINDS.items():
        getattr(same := make(1), "address", None)
        assert len(on_samples(never, [same], name)) == 1
        with pytest.raises(ValueError, match="sample 0 has changed"):
            on_samples(never, [make(2)], name)


def test_what_all_samples_share_is_read_once_and_still_counts():
    class Suite:
        reads = 0

        def __init__(self, scale):
            self.table = np.full(1000, scale)
            self.tasks = [argparse.Namespace(number=at, suite=self) for at in range(30)]

        def __getstate__(self):
            Suite.reads += 1
            return vars(self)

    on_samples(zeros, Suite(1).tasks, "log")
    assert Suite.reads == 1 and len(on_samples(never, Suite(1).tasks, "log")) == 30
    with pytest.raises(ValueError, match="has changed"):
        on_samples(never, Suite(2).tasks, "log")


@pytest.mark.parametrize("group_by", [None, lambda sample: sample % 2], ids=["in order", "groups"])
def test_other_reset_arguments_are_refused(group_by):
    def shifted(by):
        return lambda sample: {"options": {"sample": sample + by * (sample == 2)}}

    with pool(2, num_workers=0) as envs:
        run = functools.partial(shmvec.evaluate, envs, dataset=range(4), group_by=group_by)
        results = run(zeros, to_reset=shifted(0), log="log")
        with pytest.raises(ValueError, match="reset arguments of sample 2"):
            run(never, to_reset=shifted(1), log="log")
        with pytest.raises(ValueError, match="reset arguments of sample 0"):
            run(never, log="log")
        assert run(never, to_reset=shifted(0), log="log") == results


def test_a_to_reset_that_draws_gives_a_resumed_run_the_same_episodes():
    def run(log):
        draws = random.Random(0)
        to_reset = lambda _: {"options": {"sample": draws.randrange(100)}}  # noqa: E731
        with pool(1, num_workers=0) as envs:
            return shmvec.evaluate(envs, zeros, 6, to_reset=to_reset, log=log)

    whole, lines = run("whole"), Path("whole").read_text().splitlines(keepends=True)
    Path("part").write_text("".join(lines[at] for at in (0, 1, 3, 4)))
    assert run("part") == whole


def test_a_resume_in_groups_loads_no_reset_arguments_before_their_turn():
    def run(asked):
        to_reset = lambda x: asked.append(x) or {"options": {"sample": x}}  # noqa: E731
        options = {"to_reset": to_reset, "group_by": lambda x: x % 2, "log": "log"}
        with pool(1, num_workers=0) as envs:
            shmvec.evaluate(envs, zeros, 6, on_result=lambda _: asked.append("end"), **options)
        return asked

    run([])
    Path("log").write_text("".join(Path("log").read_text().splitlines(keepends=True)[:4]))
    assert run([]) == [0, 2, 4, 1, "end", 3, "end", 5, "end"]


def test_an_earlier_log_keeps_its_lines_and_learns_whose_it_is(caplog):
    shutil.copy(SAMPLES / "log-v2.jsonl", "log")
    with pool(1, num_workers=0) as envs:
        with pytest.raises(ValueError, match="sample 0 has changed"):
            shmvec.evaluate(envs, never, [9, 3], seed=0, log="log")
        with pytest.raises(ValueError, match="tag=None"):
            shmvec.evaluate(envs, never, [2, 3], seed=0, log="log", tag="new")
        results = shmvec.evaluate(envs, zeros, [2, 3], seed=0, log="log", keep_steps=True)
        assert "Reusing 1 result" in caplog.text and "earlier shmvec" in caplog.text
        assert shmvec.evaluate(envs, never, [2, 3], seed=0, log="log", keep_steps=True) == results
    assert Path("log").read_bytes().startswith((SAMPLES / "log-v2.jsonl").read_bytes())
    with here(Counter) as envs, pytest.raises(ValueError, match="layers"):
        shmvec.evaluate(envs, never, [2, 3], seed=0, log="log")


def test_the_logs_of_ranks_merge_in_order_and_no_others_do():
    def run(log, rank, **options):
        with shmvec.make_vec(options.pop("id", "CartPole-v1"), 1, 0) as envs:
            options |= {"rank": rank, "world_size": 3, "repeats": 2, "keep_steps": True}
            shmvec.evaluate(envs, zeros, 7, log=log, **options)

    with shmvec.make_vec("CartPole-v1", 2, 0) as envs:
        whole = shmvec.evaluate(envs, zeros, 7, repeats=2, keep_steps=True)
    for rank in range(3):
        run(f"logs/{rank}", rank)
    assert shmvec.read_log(*sorted(Path("logs").iterdir(), reverse=True)) == whole
    assert shmvec.read_log("logs/2", "logs/0") == [x for x in whole if x.index % 3 != 1]
    others = {"both of rank 0": {}, "seed=0.*seed=1": {"seed": 1}, "tag='b'": {"tag": "b"}}
    for at, (complaint, options) in enumerate([*others.items(), ("v0", {"id": "MountainCar-v0"})]):
        run(f"other{at}", int(bool(options)), **options)
        with pytest.raises(ValueError, match=complaint):
            shmvec.read_log("logs/0", f"other{at}")
    Path("joined").write_bytes(Path("logs/0").read_bytes() + Path("logs/1").read_bytes())
    with pytest.raises(ValueError, match="line 8 of joined begins a second log"):
        shmvec.read_log("joined")
    with pytest.raises(TypeError, match="one or more paths"):
        shmvec.read_log(["logs/0", "logs/1"])


def test_a_second_evaluation_on_the_same_envs_is_refused():
    def policy(obs):
        with pytest.raises(RuntimeError, match="another evaluation is running"):
            shmvec.evaluate(envs, never, 1)
        return zeros(obs)

    with shmvec.AsyncVectorEnv([lambda: gymnasium.make("CartPole-v1")] * 2, num_workers=0) as envs:
        assert shmvec.evaluate(envs, policy, 3) == shmvec.evaluate(envs, zeros, 3)


ARGS, CONFIG = argparse.Namespace(scale=1, started=0), {"task": {"bonus": 0}, "started": 0}


def test_the_settings_that_a_lambda_reads_count_and_no_others(monkeypatch):
    def scaled(env):
        return wrappers.TransformReward(env, lambda x: x * ARGS.scale + CONFIG["task"]["bonus"])

    def run(policy):
        with pendulum(scaled) as envs:
            return shmvec.evaluate(envs, policy, 1, log="log")

    results = run(still)
    for settings in (vars(ARGS), CONFIG):
        monkeypatch.setitem(settings, "started", 1)
    assert run(never) == results
    for settings, name in ((vars(ARGS), "scale"), (CONFIG["task"], "bonus")):
        with monkeypatch.context() as patch, pytest.raises(ValueError, match="TransformReward"):
            patch.setitem(settings, name, 2)
            run(never)


def test_ranks_whose_datasets_had_other_orders_are_told_so(caplog):
    with pool(1, num_workers=0) as envs:
        for log, rank, order in (("a", 0, [1, 2, 3]), ("b", 1, [1, 2, 3]), ("c", 1, [2, 3, 1])):
            shmvec.evaluate(envs, zeros, order, log=log, rank=rank, world_size=2)
    assert len(shmvec.read_log("a", "b")) == 3 and not caplog.text
    shmvec.read_log("a", "c")
    assert "more than one rank" in caplog.text
