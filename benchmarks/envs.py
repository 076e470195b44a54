"""The benchmarks' own envs. Earlier releases run them too, so this imports nothing of shmvec."""

from __future__ import annotations

import functools
import subprocess
import sys
import time
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

EPISODE_STEPS = 1000


class Synthetic(gymnasium.Env[Any, Any]):
    """Returns a ready observation and does nothing else."""

    self_contained = True
    observation_space: spaces.Space[Any] = spaces.Box(-1, 1, (4,), np.float32)
    action_space: spaces.Space[Any] = spaces.Discrete(2)

    def __init__(self) -> None:
        self.obs = self.observation_space.sample()
        self.steps = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.steps = 0
        return self.obs, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.steps += 1
        return self.obs, 0.0, False, self.steps >= EPISODE_STEPS, {}


class Pixels(Synthetic):
    self_contained = True
    observation_space = spaces.Box(0, 255, (256, 256, 3), np.uint8)


class Straggler(Synthetic):
    """Sleeps 1 ms, and one time in twenty 30 ms."""

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        time.sleep(0.030 if self.np_random.random() < 0.05 else 0.001)
        return super().step(action)


class Sleeper(Synthetic):
    def __init__(self, seconds: float = 0.005) -> None:
        super().__init__()
        self.seconds = seconds

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        time.sleep(self.seconds)
        return super().step(action)


class Simulated(Synthetic):
    """Asks a process of its own, which answers after 5 ms."""

    def __init__(self) -> None:
        super().__init__()
        code = "import os, time\nwhile os.read(0, 1): time.sleep(0.005); os.write(1, b'.')"
        self.simulator: Any = subprocess.Popen(
            [sys.executable, "-Sc", code], 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.simulator.stdin.write(b".")
        self.simulator.stdout.read(1)
        return super().step(action)

    def close(self) -> None:
        self.simulator.kill()
        self.simulator.communicate()


class ImageAndVector(gymnasium.ObservationWrapper[Any, Any, Any]):
    """CartPole's state beside a ready 84x84x3 frame."""

    self_contained = True

    def __init__(self) -> None:
        super().__init__(cartpole())
        image = spaces.Box(0, 255, (84, 84, 3), np.uint8)
        self.frame = image.sample()
        self.observation_space = spaces.Dict(image=image, state=self.env.observation_space)

    def observation(self, observation: Any) -> Any:
        return {"image": self.frame, "state": observation}


class ManyInfos(gymnasium.Wrapper[Any, Any, Any, Any]):
    """CartPole with 20 info keys of mixed numeric types."""

    self_contained = True

    def __init__(self) -> None:
        super().__init__(cartpole())
        kinds = (float, int, bool, np.float64, np.float32)
        self.info = {f"metric_{index}": kinds[index % 5](index) for index in range(20)}

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, _ = self.env.step(action)
        return obs, reward, terminated, truncated, dict(self.info)


cartpole = functools.partial(gymnasium.make, "CartPole-v1")
