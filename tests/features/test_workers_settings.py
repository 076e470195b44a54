"""A policy in the workers has its caller's settings at that call, and the envs keep theirs."""

import importlib
import os
import sys

import numpy as np
import pytest

import shmvec
from tests.engine.test_libraries import install
from tests.support.envs import Counter
from tests.support.rollouts import zeros

AGENTS = {
    "agents/__init__.py": "",
    "agents/config.py": """
        import dataclasses
        @dataclasses.dataclass(frozen=True)
        class Settings:
            heat: int = 0
        EPSILON, TABLE, SETTINGS, _level = 0, {"bonus": 0}, Settings(), 0
        def level(): return _level
        def set_level(value):
            global _level
            _level = value""",
    "agents/actor.py": """
        import os
        from agents import config
        loaded, model = False, None
        def load():
            global loaded, model
            if not loaded:
                loaded, model = True, lambda: 7
            return model
        class Actor:
            greed = 0
            def read(self):
                found = config.EPSILON, config.TABLE["bonus"], config.SETTINGS.heat
                return *found, config.level(), self.greed, load()()
        class Lazy:
            model = table = None
            @classmethod
            def read(cls):
                if cls.model is None:
                    cls.model = lambda: 7
                    os.write(1, b"model ")
                if cls.table is None:
                    cls.table = [1]
                    os.write(1, b"table ")
                return cls.model() + cls.table[0]""",
}


def seen(collector, read):
    collector.policy = lambda obs: shmvec.Decision(zeros(obs), {"x": np.array([read()] * len(obs))})
    return collector.collect(1).extras["x"][0, 0].tolist()


@pytest.fixture
def agents(monkeypatch, tmp_path):
    install("deps", AGENTS)
    monkeypatch.syspath_prepend(tmp_path / "deps")
    yield importlib.import_module("agents.actor"), importlib.import_module("agents.config")
    for name in ("agents", "agents.actor", "agents.config"):
        del sys.modules[name]


def test_the_constants_of_an_installed_package(agents):
    actor, config = agents
    with shmvec.AsyncVectorEnv([Counter]) as envs:
        collector, read = shmvec.Collector(envs, zeros, in_workers=True), actor.Actor().read
        assert seen(collector, read) == [0, 0, 0, 0, 0, 7]
        config.EPSILON, config.TABLE["bonus"], config.SETTINGS = 1, 2, config.Settings(3)
        config.set_level(4)
        actor.Actor.greed = 5
        assert seen(collector, read) == [1, 2, 3, 4, 5, 7]
        assert seen(collector, lambda: config.EPSILON) == 1
        assert envs.call("run", lambda _: sys.modules["agents.config"].EPSILON) == (0,)


def test_a_flag_that_the_packages_code_sets_does_not_arrive_without_its_data(agents):
    with shmvec.AsyncVectorEnv([Counter]) as envs:
        (read := agents[0].Actor().read)()
        assert seen(shmvec.Collector(envs, zeros, in_workers=True), read)[-1] == 7


def test_what_a_class_fills_lazily_is_not_filled_at_each_call(agents, capfd):
    def policy(obs):
        return zeros(obs) * read()

    read = agents[0].Lazy.read
    with shmvec.AsyncVectorEnv([Counter], context="spawn") as envs:
        collector = shmvec.Collector(envs, policy, in_workers=True)
        for _ in range(3):
            collector.collect(4)
    assert capfd.readouterr().out.split() == ["model", "table", "table", "table"]


def test_the_environment_and_numpys_errors(monkeypatch):
    def read():
        return [os.environ.get(x, "-") for x in ("NEW", "CHANGED", "GONE")] + [np.geterr()["over"]]

    monkeypatch.setenv("CHANGED", "1")
    monkeypatch.setenv("GONE", "1")
    with shmvec.AsyncVectorEnv([Counter]) as envs:
        collector = shmvec.Collector(envs, zeros, in_workers=True)
        with monkeypatch.context() as later, np.errstate(over="raise"):
            later.setenv("NEW", "2")
            later.setenv("CHANGED", "2")
            later.delenv("GONE")
            assert seen(collector, read) == ["2", "2", "-", "raise"]
        assert seen(collector, read) == ["-", "1", "1", "warn"]
        assert envs.call("run", lambda _: read()) == (["-", "1", "1", "warn"],)
