"""Objects that a user may pickle. It runs on every release, so it asks each for what it had."""

import dataclasses
import inspect
import os
import re
import tempfile

import gymnasium
import numpy as np
from gymnasium import spaces

import shmvec
from shmvec import wrappers
from tests.formats.stored import FOLDER

PICKLES = FOLDER / "pickles"
CLIP, EPSILON, GAMMA, STEPS = 1.5, 1e-3, 0.5, 5
BREAKS, DIES, HANGS, MISFITS = "breaks", "dies", "hangs", "misfits"


class Arm(gymnasium.Env):
    """An episode has three steps. Its sample may name a fault for the second."""

    self_contained = True
    observation_space = spaces.Dict(
        angles=spaces.Box(-99, 99, (2,), np.float64),
        grip=spaces.Dict(force=spaces.Box(-99, 99, (1,), np.float64)),
        tool=spaces.Discrete(3),
    )
    action_space = spaces.Discrete(4)

    def __init__(self):
        self.steps = self.episodes = 0

    def observe(self):
        angles = np.array([self.steps**2, self.episodes - self.steps / 2], float)
        return {"angles": angles, "grip": {"force": np.array([3.0 - self.steps])}, "tool": 1}

    def reset(self, *, seed=None, options=None):
        self.sample, self.steps = (options or {}).get("sample"), 0
        self.episodes += 1
        return self.observe(), {"episodes": self.episodes}

    def step(self, action):
        self.steps += 1
        fault = self.sample if self.steps == 2 else None
        if fault == BREAKS:
            raise ZeroDivisionError("the arm broke")
        if fault == DIES:
            os._exit(3)
        if fault == HANGS:
            os.read(os.pipe()[0], 1)
        obs = self.observe() | ({"angles": np.zeros(3)} if fault == MISFITS else {})
        return obs, float(action + self.steps), self.steps == 3, False, {"steps": self.steps}


def pool(count=2, num_workers=0, **options):
    options |= {"autoreset_mode": "SameStep", "num_workers": num_workers}
    return shmvec.AsyncVectorEnv([Arm] * count, **options)


def policy(obs):
    return np.arange(len(obs["tool"])) + 1


def play(envs, steps=STEPS):
    """Return the observations, and for each step the rewards and the ends."""
    results = [envs.reset(seed=0), *(envs.step(np.array([1, 2])) for _ in range(steps))]
    return [each[0] for each in results], [each[1:3] for each in results[1:]]


def statistics(kind=wrappers.NormalizeObservation, steps=STEPS, **options):
    with kind(pool(), clip=CLIP, epsilon=EPSILON, **options) as envs:
        play(envs, steps)
        return envs.statistics


def results():
    wanted = {"repeats": 2, "keep_steps": True, "on_failure": "record"}
    known = inspect.signature(shmvec.evaluate).parameters
    options = {name: value for name, value in wanted.items() if name in known}
    with pool(1) as envs:
        found = shmvec.evaluate(envs, policy, ["a", BREAKS if options else "b"], seed=4, **options)
    return [without_folders(each) if getattr(each, "error", None) else each for each in found]


def without_folders(result):
    return dataclasses.replace(result, error=re.sub(r'File "[^"]*/', 'File "', result.error))


def transitions():
    with wrappers.RecordTransitions(pool()) as envs:
        envs.reset(seed=0)
        for turn in range(4):
            envs.step(np.array([1, 2]), extras={"logp": np.full(2, -turn, np.float32)})
        return envs.take()


def batch():
    with pool() as envs:
        play(envs, 2)
        envs.send([3, 1], [1, 0])
        return envs.recv()


def decision(obs=None, memory=None):
    obs, memory = obs or {"tool": [0, 0]}, np.ones((2, 1)) if memory is None else memory
    return shmvec.Decision(policy(obs), {"value": memory[:, 0] / 2}, memory + 1)


def rollout():
    with pool() as envs:
        return shmvec.Collector(envs, decision, seed=0, memory=np.zeros(1)).collect(4)


def stats():
    with pool(num_workers=2) as envs:
        play(envs)
        return envs.stats()


def finite_episodes():
    return wrappers.FiniteEpisodes(pool(1), ["a", "b", "c"])


def pass_state():
    with finite_episodes() as envs:
        envs.reset(seed=4)
        for _ in range(4):
            envs.step(np.array([1]))
        return envs.state_dict()


def repeated_episodes():
    options = {"repeats": 2, "max_steps": 2, "on_failure": "record"}
    return wrappers.FiniteEpisodes(pool(1), ["a", BREAKS, "c"], **options)


def repeated_pass_state():
    with repeated_episodes() as envs:
        envs.reset(seed=4)
        while not any(each.error for each in envs.results):
            envs.step(np.array([1]))
        state = envs.state_dict()
    for each in state["results"]:
        if each.get("error"):
            each["error"] = re.sub(r'File "[^"]*/', 'File "', each["error"])
    return state


def statistics_file(kind=wrappers.NormalizeObservation, **options):
    """Return the bytes that `save` writes, as an array."""
    with tempfile.TemporaryDirectory() as folder:
        statistics(kind, **options).save(f"{folder}/saved")
        return np.fromfile(f"{folder}/saved", np.uint8)


def error_of(fault, **options):
    with pool(1, num_workers=1, **options) as envs:
        try:
            shmvec.evaluate(envs, policy, ["a", fault], seed=4)
        except Exception as error:
            return error
    raise AssertionError("no error")


def other_errors():
    """One of each class, as most have no public name but any may end an evaluation."""
    kinds = [shmvec.ShmvecError]
    for kind in kinds:
        kinds += [each for each in kind.__subclasses__() if each not in kinds]
    raised = [each for each in kinds if each.__module__.endswith(("shmvec", "errors"))]
    return [kind("what went wrong") for kind in raised if not kind.__name__.startswith("_")]


# By name: what makes it, and what `shmvec` or its wrappers must have for that.
OBJECTS = {
    "observation-statistics": (statistics, "Statistics"),
    "reward-statistics": (lambda: statistics(wrappers.NormalizeReward, gamma=GAMMA), "Statistics"),
    "results": (results, "EpisodeResult"),
    "transitions": (transitions, "RecordTransitions"),
    "batch": (batch, "Batch"),
    "decision": (decision, "Decision"),
    "rollout": (rollout, "Rollout"),
    "stats": (stats, "Stats"),
    "pass-state": (pass_state, "FiniteEpisodes"),
    "repeated-pass-state": (repeated_pass_state, "RecordTransitions"),
    "observation-file": (statistics_file, "Statistics"),
    "reward-file": (lambda: statistics_file(wrappers.NormalizeReward, gamma=GAMMA), "Statistics"),
    "ray-backend": (lambda: shmvec.RayBackend(num_cpus=2, resources={"arm": 1}), "RayBackend"),
    "worker-died": (lambda: error_of(DIES), "WorkerDiedError"),
    "step-timeout": (lambda: error_of(HANGS, step_timeout=0.5), "StepTimeoutError"),
    "bad-value": (lambda: error_of(MISFITS), "ShmvecError"),
    "envs-own-error": (lambda: error_of(BREAKS), "ShmvecError"),
    "other-errors": (other_errors, "ShmvecError"),
}


def described(value):
    """Return all that is public of a value, as JSON holds it."""
    if dataclasses.is_dataclass(value):
        names = [each.name for each in dataclasses.fields(value)]
    elif isinstance(value, wrappers.Statistics):
        names = ["count", "mean", "var"]
    elif isinstance(value, BaseException):
        names = [x for x in ("args", "env_ids", "results", "__notes__") if hasattr(value, x)]
    elif isinstance(value, dict):
        return {key: described(each) for key, each in value.items()}
    elif isinstance(value, np.ndarray | np.generic):
        return {f"{value.dtype}{list(value.shape)}": described(value.tolist())}
    else:
        return [described(each) for each in value] if isinstance(value, list | tuple) else value
    return {"<class>": type(value).__name__} | {x: described(getattr(value, x)) for x in names}
