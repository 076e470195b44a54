"""Small envs for the tests. Workers import this module, so it imports little."""

import ctypes
import os
import signal
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces


class Counter(gymnasium.Env):
    """Observes (its name, its episode, its step, the last action). The reward is the action."""

    self_contained = True
    observation_space = spaces.Box(-1e9, 1e9, (4,), np.float64)
    action_space = spaces.Discrete(1000)

    def __init__(self, name=0, length=5, closed_folder=None):
        self.name, self.length, self.closed_folder = name, length, closed_folder
        self.episode = self.steps = 0
        self.seeds = []

    def observe(self, action):
        return np.array([self.name, self.episode, self.steps, action], np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seeds.append(seed)
        self.options = options
        self.episode += 1
        self.steps = 0
        return self.observe(0), {"episode_number": self.episode}

    def step(self, action):
        self.steps += 1
        done = self.steps >= self.length
        return self.observe(action), float(action), done, False, {"steps": self.steps}

    def pid(self):
        return os.getpid()

    def run(self, function, *args):
        return function(self, *args)

    def close(self):
        if self.closed_folder is not None:
            with open(Path(self.closed_folder, f"closed-{self.name}"), "a") as file:
                file.write("x")


def counters(count, cls=Counter, **kwargs):
    return [lambda name=name: cls(name, **kwargs) for name in range(count)]


RAISE, KILL, SEGFAULT, EXIT, HANG, STUBBORN, GATE, NAP = range(901, 909)


def misbehave(what, gate=None):
    if what == RAISE:
        raise ZeroDivisionError("the simulator broke")
    if what == KILL:
        os.kill(os.getpid(), signal.SIGKILL)
    if what == SEGFAULT:
        ctypes.string_at(0)
    if what == EXIT:
        os._exit(7)
    if what == HANG:
        time.sleep(1000)
    if what == STUBBORN:  # deaf to every signal that can be blocked, and holding the GIL
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        ctypes.PyDLL(None).sleep(1000)
    if what == GATE:
        Path(gate).read_bytes()  # a FIFO: blocks until the test opens it
    if what == NAP:
        time.sleep(0.01)


class Faulty(Counter):
    """Misbehaves when its action, or `options["do"]`, says so."""

    self_contained = True

    def __init__(self, name=0, gate=None, **kwargs):
        super().__init__(name, **kwargs)
        self.gate = gate

    def reset(self, *, seed=None, options=None):
        if options and options.get("who", self.name) == self.name:
            misbehave(options.get("do"), self.gate)
        return super().reset(seed=seed, options=options)

    def step(self, action):
        misbehave(action, self.gate)
        return super().step(action)


class Gate:
    """Holds an env inside a step until the test opens it."""

    def __init__(self, folder):
        self.path = str(Path(folder, "gate"))
        os.mkfifo(self.path)

    def open(self):
        Path(self.path).write_bytes(b"")

    def hold(self):
        """Return once an env is at the gate. Closing the result lets it through."""
        return open(self.path, "wb")


class Sampler(gymnasium.Env):
    """Observes seeded samples of a space, and tells in its info which action it got."""

    self_contained = True

    def __init__(self, observation_space, action_space=None):
        self.observation_space = observation_space
        self.action_space = spaces.Discrete(2) if action_space is None else action_space

    def sample(self):
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        return self.observation_space.sample()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.sample(), {}

    def step(self, action):
        ended = self.np_random.random() < 0.3
        return self.sample(), self.np_random.random(), ended, False, {"action": repr(action)}


class Scripted(gymnasium.Env):
    """Steps with whatever it was built with."""

    self_contained = True
    action_space = spaces.Discrete(2)

    def __init__(self, space=None, obs=0, reward=0.0, info=None, done=False):
        self.observation_space = spaces.Discrete(2) if space is None else space
        self.result = (obs, reward, done, False, {} if info is None else info)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.result


class Frames(Counter):
    """Fills one reused image with its step count."""

    self_contained = True
    observation_space = spaces.Box(0, 255, (128, 128, 3), np.uint8)

    def __init__(self, name=0, length=200):
        super().__init__(name, length)
        self.frame = np.zeros(self.observation_space.shape, np.uint8)

    def observe(self, action):
        self.frame[...] = self.steps
        return self.frame
