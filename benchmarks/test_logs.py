"""What it costs to keep the steps of two cameras in an evaluation's log."""

import itertools
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

import shmvec

STEPS, FRAME = 18, (128, 128, 3)


class Cameras(gymnasium.Env):
    """It costs next to nothing, so all the time is shmvec's."""

    self_contained = True
    action_space = spaces.Box(-1, 1, (7,))
    observation_space = spaces.Dict(
        {name: spaces.Box(0, 255, FRAME, np.uint8) for name in ("front", "wrist")}
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.frames = getattr(self, "frames", None) or [
            self.np_random.integers(256, size=FRAME, dtype=np.uint8) for _ in range(STEPS + 2)
        ]
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        return self.observe(), 1.0, self.time == STEPS, False, {}

    def observe(self):
        return {"front": self.frames[self.time], "wrist": self.frames[self.time + 1]}


def run(envs, episodes, log):
    def policy(obs):
        return np.zeros((len(obs["front"]), 7), np.float32)

    return shmvec.evaluate(envs, policy, episodes, keep_steps=True, log=log)


def test_the_time_and_the_bytes_of_kept_steps(benchmark, record):
    episodes, names = 40, (f"logs/{number}.jsonl" for number in itertools.count())

    def seconds(envs, log):
        began = time.perf_counter()
        run(envs, episodes, log)
        return time.perf_counter() - began

    def ratios():
        with shmvec.AsyncVectorEnv([Cameras] * 4) as envs:
            for _ in range(11):
                shutil.rmtree("logs", ignore_errors=True)
                yield seconds(envs, next(names)) / seconds(envs, None)

    ratio = benchmark.pedantic(lambda: statistics.median(ratios()), rounds=1)
    size = sum(each.stat().st_size for each in Path("logs").rglob("*") if each.is_file())
    raw = episodes * (STEPS + 1) * 2 * np.prod(FRAME)  # each frame once
    assert record("bytes against raw", size / raw) <= 1.1
    assert record("time with a log, against without", ratio) <= 3


MEMORY = """
import shmvec, sys
from benchmarks.test_logs import Cameras, run
with shmvec.AsyncVectorEnv([Cameras] * 4) as envs:
    results = run(envs, int(sys.argv[1]), "logs/log.jsonl")
assert all(each.steps.obs["front"].any() for each in results)
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def test_kept_steps_do_not_pile_up(benchmark, record):
    def peak(episodes):
        try:
            return int(subprocess.check_output([sys.executable, "-c", MEMORY, str(episodes)]))
        finally:
            shutil.rmtree("logs")

    few, many = benchmark.pedantic(lambda: (peak(100), peak(1000)), rounds=1)
    assert record("peak memory after 1,000 episodes, against 100", many / few) <= 1.2
