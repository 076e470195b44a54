"""A collector's three ways, against the usual lock-step loop that stores its rows."""

import logging
import time
import timeit
from functools import partial

import gymnasium
import numpy as np
import pytest

import shmvec
from benchmarks.envs import cartpole
from benchmarks.test_ray import on_ray
from benchmarks.workloads import WORKLOADS
from shmvec._bench.measure import timed

STEPS = 64


class Policy:
    """Two hidden layers of 64. It may also sleep, as a caller does while an accelerator works."""

    def __init__(self, envs, seconds_a_row):
        actions, self.seconds_a_row = envs.single_action_space, seconds_a_row
        self.is_discrete = isinstance(actions, gymnasium.spaces.Discrete)
        sizes = [envs.single_observation_space.shape[0], 64, 64]
        sizes.append(actions.n if self.is_discrete else actions.shape[0])
        rng = np.random.default_rng(0)
        self.layers = [rng.normal(0, 0.2, sizes[at : at + 2]).astype("f4") for at in range(3)]

    def __call__(self, obs):
        if self.seconds_a_row:
            time.sleep(self.seconds_a_row * len(obs))
        hidden = obs.astype(np.float32)
        for layer in self.layers:
            hidden = np.tanh(hidden @ layer)
        return hidden.argmax(1) if self.is_discrete else hidden


def glance(frames):
    return frames[:, 0, 0, 0] % 2


def usual_loop(envs, policy):
    obs, shape = envs.reset(seed=0)[0], (STEPS, envs.num_envs)

    def collect():
        nonlocal obs
        seen = np.empty((STEPS + 1, *obs.shape), obs.dtype)
        actions = np.empty((STEPS, *envs.action_space.shape), envs.action_space.dtype)
        rewards, (terminated, truncated) = np.empty(shape), np.empty((2, *shape), bool)
        for t in range(STEPS):
            seen[t], actions[t] = obs, policy(obs)
            obs, rewards[t], terminated[t], truncated[t], _ = envs.step(actions[t])
        seen[STEPS] = obs

    return collect


def subject(name, way, seconds_a_row=0.0, steps=STEPS, **options):
    workload = WORKLOADS[name]
    options["num_workers"] = workload.num_workers
    with shmvec.AsyncVectorEnv(workload.factories, autoreset_mode="SameStep", **options) as envs:
        policy = glance if name == "pixels-16" else Policy(envs, seconds_a_row)
        k = workload.k or workload.num_envs // 2
        ways = {"lock-step": {}, "first-k": {"batch_size": k}, "in workers": {"in_workers": True}}
        if way == "loop":
            collect = usual_loop(envs, policy)
        else:
            collect = partial(shmvec.Collector(envs, policy, seed=0, **ways[way]).collect, steps)
        yield timed(lambda: (collect(), steps * envs.num_envs)[1])


@pytest.mark.parametrize(
    ("name", "seconds_a_row", "bars"),
    [
        ("cheetah-16", 0, {"lock-step": 0.95, "in workers": 1.05}),
        ("stragglers-32", 0, {"first-k": 4, "in workers": 4.5}),
        ("cheetah-16", 50e-6, {"first-k": 1.4}),
        ("pixels-16", 0, {"lock-step": 0.9, "first-k": 0.7, "in workers": 0.35}),
    ],
    ids=["cheetah-16", "stragglers-32", "cheetah-16 with a policy that waits", "pixels-16"],
)
def test_against_the_usual_loop(name, seconds_a_row, bars, race):
    entrants = {way: partial(subject, name, way, seconds_a_row) for way in ["loop", *bars]}
    if longer := name == "cheetah-16" and "in workers" in bars:
        entrants["in workers, 256 steps"] = partial(subject, name, "in workers", steps=256)
    ratio = race(entrants, rounds=11, turn=0.4)
    if longer:
        ratio("in workers, 256 steps", "loop")
    assert not [way for way, bar in bars.items() if ratio(way, "loop") < bar]


def learner(overlaps):
    """It waits for as long as a rollout takes, as for an accelerator."""
    workload = WORKLOADS["cheetah-16"]
    with shmvec.AsyncVectorEnv(workload.factories) as envs:
        collector = shmvec.Collector(envs, Policy(envs, 0), seed=0, in_workers=True)
        collector.collect(STEPS)
        seconds = np.median(timeit.repeat(partial(collector.collect, STEPS), number=1, repeat=9))

        def update():
            if overlaps:
                collector.send(STEPS)
            time.sleep(seconds)
            rollout = collector.recv() if overlaps else collector.collect(STEPS)
            return rollout.valid.size

        yield timed(update)


def test_send_and_recv_hide_the_learner(race):
    ratio = race(
        {"send and recv": partial(learner, True), "collect": partial(learner, False)}, 11, 0.4
    )
    assert ratio("send and recv", "collect") >= 1.7


class Crashes(gymnasium.Wrapper):
    def step(self, action):
        self.steps = getattr(self, "steps", 0) + 1
        if self.steps == 20:
            raise RuntimeError("the simulator crashed")
        return super().step(action)


def crashing(steps):
    logging.getLogger("shmvec").setLevel(logging.ERROR)
    factories = [lambda: Crashes(cartpole()), cartpole]
    with shmvec.AsyncVectorEnv(factories, num_workers=1, on_error="restart") as envs:
        collector = shmvec.Collector(envs, Policy(envs, 0), seed=0, in_workers=True)
        yield timed(lambda: int(not collector.collect(steps).valid.all()))


def test_crashes_cost_no_more_late_than_early(race):
    ratio = race({"256 steps": partial(crashing, 256), "2,048": partial(crashing, 2048)}, 9, 0.4)
    assert ratio("256 steps", "2,048") <= 10


def test_on_ray(race):
    entrants = {
        way: partial(on_ray, partial(subject, "cheetah-16", way, backend="ray"))
        for way in ("loop", "in workers")
    }
    ratio = race(
        entrants | {"loop on shared memory": partial(subject, "cheetah-16", "loop")}, 9, 0.4
    )
    ratio("in workers", "loop on shared memory")
    assert ratio("in workers", "loop") >= 4


def test_the_callers_serial_time_for_a_rollout_in_the_workers(benchmark, record):
    def milliseconds(workers):
        with shmvec.AsyncVectorEnv([cartpole] * 4 * workers, num_workers=workers) as envs:
            collector, times = shmvec.Collector(envs, Policy(envs, 0), in_workers=True), []
            for _ in range(7):
                began = time.thread_time()
                collector.collect(STEPS)
                times.append(time.thread_time() - began)
        return 1000 * np.median(times)

    counts = (2, 16, 64)
    times = benchmark.pedantic(lambda: [milliseconds(each) for each in counts], rounds=1)
    for count, each in zip(counts, times, strict=True):
        record(f"ms with {count} workers", each)
    assert times[2] / 64 < 1.5 * times[1] / 16  # no worse than linear
