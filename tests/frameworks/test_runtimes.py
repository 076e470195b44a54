"""Real libraries that a fork would hang on, or whose state a clean start would lose."""

import importlib.util
import textwrap

import pytest

from tests import scripts
from tests.frameworks import require

# Not imported here, as that would change how other tests start their workers.
if not all(map(importlib.util.find_spec, ("torch", "jax", "tqdm"))):
    require("torch"), require("jax"), require("tqdm")

START = """
import logging, os, sys, threading, time
import gymnasium, numpy as np, shmvec
from tests.envs import Counter
def run(function, **options):
    with shmvec.AsyncVectorEnv([Counter] * 2, num_workers=2, **options) as envs:
        print(*envs.call("run", lambda _: function()))
"""
SCRIPTS = {
    "torch, once its threads have run": (
        "True True",
        """
        import torch
        def work():
            torch.set_num_threads(2)
            return bool((torch.ones(400, 400) @ torch.ones(400, 400)).sin().sum() < 0)
        work()
        run(work)""",
    ),
    "JAX, used and set to float64": (
        "float64 float64",
        """
        import jax
        jax.config.update("jax_enable_x64", True)
        work = lambda: str((jax.numpy.ones(3) + 1).dtype)
        work()
        run(work)""",
    ),
    "a progress bar's thread, which does no harm": (
        "True True",
        """
        import tqdm
        list(tqdm.tqdm(range(3), file=open(os.devnull, "w")))
        run(lambda: "tqdm" in sys.modules)""",
    ),
    "closures over one model": (
        "[1.0, 1.0, 1.0, 1.0] True",
        """
        import psutil, torch
        def make(model=torch.nn.Linear(2500, 2000)):
            return Counter(model)
        def change(env):
            return env.name.weight.data[0].add_(1).mean().round().item()
        with shmvec.AsyncVectorEnv([make] * 16, num_workers=1) as envs:
            own = psutil.Process(envs.call("pid")[0]).memory_full_info().uss
            print(list(envs.call("run", change))[:4], own < 60e6)""",
    ),
    "MuJoCo's scenes, after the caller has drawn one": (
        "[True, True, True]",
        """
        os.environ["MUJOCO_GL"] = "egl"
        class Task(Counter):
            def frame(self):
                if self.episode == 0:
                    self.task = gymnasium.make(self.name, render_mode="rgb_array", width=48)
                self.episode += 1
                self.task.reset(seed=0)
                return self.task.render().copy()
        tasks = [Task(name) for name in ("Hopper-v5", "Reacher-v5", "Ant-v5")]
        factories = [lambda name=each.name: Task(name) for each in tasks]
        alone = [each.frame() for each in tasks]
        with shmvec.AsyncVectorEnv(factories, num_workers=1) as envs:
            envs.call("frame")
            print([np.array_equal(*pair) for pair in zip(envs.call("frame"), alone)], flush=True)
        os._exit(0)""",
    ),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_default_start(name):
    expected, script = SCRIPTS[name]
    done = scripts.python("-c", START + textwrap.dedent(script))
    assert expected in done.stdout.splitlines(), done.stderr
