"""How an entry of the list of self-contained packages is proved."""

import contextlib
import dataclasses
import importlib
import inspect
import os
import pkgutil
from collections.abc import Callable

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv

import shmvec
from shmvec._base.envs.layers import layers_of
from tests.support.compare import assert_same

EPISODE_STEPS = 6


@dataclasses.dataclass(eq=False)
class Proof:
    name: str
    factories: list | Callable  # or a function that gives them, once a framework is imported
    pool: Callable = shmvec.AsyncVectorEnv
    restores: bool = True  # or else a snapshot must be refused
    renders: bool = False
    steps: int = 2 * EPISODE_STEPS + 4
    is_slow: bool = False

    def env_fns(self):
        return self.factories() if callable(self.factories) else self.factories


class Declared(CartPoleEnv):
    self_contained = True


class Pair:
    """A game whose two agents play an env each, and end together."""

    self_contained = True
    possible_agents = ("left", "right")

    def __init__(self, name="MountainCar-v0"):
        self.own = {agent: make(name) for agent in self.possible_agents}
        self.metadata, self.render_mode = {"name": "pair"}, None

    def observation_space(self, agent):
        return self.own[agent].observation_space

    def action_space(self, agent):
        return self.own[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        results = {agent: env.reset(seed=seed) for agent, env in self.own.items()}
        return tuple({agent: each[at] for agent, each in results.items()} for at in range(2))

    def step(self, actions):
        results = {agent: self.own[agent].step(action) for agent, action in actions.items()}
        self.agents = [agent for agent, each in results.items() if not each[3]]
        return tuple({agent: each[at] for agent, each in results.items()} for at in range(5))

    def close(self):
        pass


def each_of(proofs):
    """`proofs` has a list for each entry, and one proof may be in several."""
    return [
        pytest.param(entry, each, id=each.name, marks=[pytest.mark.slow] * each.is_slow)
        for each, entry in {each: entry for entry, own in proofs.items() for each in own}.items()
    ]


def make(name, *wrappers, max_episode_steps=EPISODE_STEPS, **options):
    env = gymnasium.make(name, max_episode_steps=max_episode_steps, **options)
    for wrapper in wrappers:
        env = wrapper(env)
    return env


def copies(*arguments, count=3, **options):
    return [lambda: make(*arguments, **options)] * count


def registered_in(package):
    """Return one id for each class of a package."""
    specs = gymnasium.registry.values()
    ids = {x.entry_point: x.id for x in specs if str(x.entry_point).startswith(package)}
    return list(ids.values())


@contextlib.contextmanager
def on_cores(count):
    """So that a few envs are more than the cores, on any machine. It gives the cores' number."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores := sorted(before)[-count:])
    try:
        yield len(cores)
    finally:
        os.sched_setaffinity(0, before)


def processes_of(envs):
    return len(set(envs.stats().pids))


def timeless(value):
    """Return results without the durations of episodes."""
    if isinstance(value, dict):
        return {key: timeless(each) for key, each in value.items() if key != "t"}
    return type(value)(map(timeless, value)) if type(value) in (list, tuple) else value


def play(envs, proof, seed):
    envs.action_space.seed(seed)
    seen, endings = [], 0
    for _ in range(proof.steps):
        seen.append(result := envs.step(envs.action_space.sample()))
        endings += result[2] | result[3]
    assert np.all(endings), "an env ended no episode"
    return timeless(seen), envs.render() if proof.renders else None


def run(envs, proof):
    return timeless(envs.reset(seed=7)), play(envs, proof, 1)


def prove(proof):
    """Envs in one process give what they give in one each, and are saved rightly or refused."""
    factories = proof.env_fns()
    with contextlib.ExitStack() as pools:

        def opened(pool, **options):
            return pools.enter_context(contextlib.closing(pool(factories, **options)))

        with on_cores(1):
            together = opened(proof.pool)
        alone = opened(proof.pool, self_contained=False)
        assert (processes_of(together), processes_of(alone)) == (1, len(factories))
        results = run(together, proof)
        assert_same(results, run(alone, proof))
        if proof.pool is shmvec.AsyncVectorEnv:
            theirs = opened(gymnasium.vector.AsyncVectorEnv, context="fork", shared_memory=False)
            assert_same(results, run(theirs, proof))

        if not proof.restores:
            for check in (True, False):
                with pytest.raises(shmvec.SnapshotError):
                    together.snapshot(check=check)
            return
        resumed = opened(proof.pool, num_workers=1)
        resumed.restore(together.snapshot())
        assert_same(play(resumed, proof, 2), play(alone, proof, 2))


def wrapper_entries(proofs):
    """Those of envs are proved by their registered ids."""
    return [entry for entry in proofs if ".env" not in entry]


def unproved_classes(entry, proofs):
    """Return the names of an entry's public layers that none of these proofs builds."""
    modules = [top := importlib.import_module(entry)]
    for found in pkgutil.walk_packages(getattr(top, "__path__", []), f"{entry}."):
        modules.append(importlib.import_module(found.name))
    classes = {
        cls
        for module in modules
        for name, cls in inspect.getmembers(module, inspect.isclass)
        if cls.__module__ == module.__name__ and not name.startswith("_")
        if hasattr(cls, "step") and hasattr(cls, "reset")
    }
    for factory in {each for proof in proofs for each in proof.env_fns()}:
        with contextlib.closing(factory()) as env:
            for layer in layers_of(env, beneath_hooks=True):
                classes -= set(type(layer).__mro__)
    return {cls.__name__ for cls in classes}
