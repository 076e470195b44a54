"""Real libraries that a fork would hang on, or whose state a clean start would lose."""

import importlib.util
import textwrap
from pathlib import Path

import pytest

from tests.adapters import require
from tests.support import scripts

# Not imported here, as that would change how other tests start their workers.
NEEDED = "absl gin jax minigrid mpe2 numba pandas polars stable_baselines3 tqdm"
for needed in NEEDED.split():
    if not importlib.util.find_spec(needed):
        require(needed)

START = """
import logging, os, sys, threading, time
import gymnasium, numpy as np, shmvec
from tests.support.envs import Counter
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


ARENA = """
import gin
from absl import flags
from tests.support.envs import Counter
flags.DEFINE_integer("level", 1, "")
@gin.configurable
class Arena(Counter):
    def __init__(self, size=3):
        super().__init__(size)
def level(): return flags.FLAGS.level
"""
BESIDE_A_THREAD = """
import warnings, arena
threading.Thread(target=time.sleep, args=(999,), daemon=True).start()
def show(factory):
    with warnings.catch_warnings(record=True) as caught:
        try:
            with shmvec.AsyncVectorEnv([factory]) as envs:
                is_fork, = envs.call("run", lambda _: "CALLERS" in vars(sys.modules["__main__"]))
                print(*envs.get_attr("name"), "fork" if is_fork else "clean", len(caught))
        except shmvec.ShmvecError as error:
            print("refused", "gin.config" in str(error), 'context="fork"' in str(error))
CALLERS = True
"""
CHANGES = {
    "gin's bindings and absl's flags, where only the learner uses JAX": (
        ["9 fork 0", "5 clean 0"],
        """
        import gin, jax
        jax.numpy.ones(3).sum()
        gin.parse_config("Arena.size = 9"), arena.flags.FLAGS(["train", "--level=5"])
        warnings.filterwarnings("ignore", "os.fork")
        show(arena.Arena), show(lambda: Counter(arena.level()))""",
    ),
    "the same, where the envs use JAX too": (
        ["9 clean 0", "(5, 6) clean 0", "refused True True"],
        """
        import gin, jax
        work = lambda: int(jax.numpy.ones(3).sum())
        lives, FLAGS = arena.flags.DEFINE_integer("lives", 3, ""), arena.flags.FLAGS
        work(), gin.parse_config("Arena.size = 9"), FLAGS(["train", "--level=5", "--lives=6"])
        show(lambda: work() and arena.Arena())
        show(lambda: work() and Counter((FLAGS.level, lives.value)))
        gin.bind_parameter("Arena.size", (x for x in "no copy"))
        show(lambda: work() and arena.Arena())""",
    ),
    "the same, once the script has built an env": (
        ["9 clean 0"],
        """
        import gin, jax
        work = lambda: int(jax.numpy.ones(3).sum())
        work(), gin.parse_config("Arena.size = 9"), arena.Arena()
        show(lambda: work() and arena.Arena())""",
    ),
    "numba's functions, and settings that only a call shows": (
        ["(2, False, False, 'raise', 3.0) clean 0"],
        """
        import cv2, scipy.special, socket, torch
        open("jitted.py", "w").write("import numba\\n@numba.njit\\ndef two(): return 2")
        import jitted
        def make():
            validates = torch.distributions.Normal(0, 1)._validate_args
            found = jitted.two(), validates, cv2.useOptimized(), scipy.special.geterr()["domain"]
            return Counter((*found, socket.getdefaulttimeout()))
        jitted.two(), cv2.setUseOptimized(False), scipy.special.seterr(domain="raise")
        torch.distributions.Distribution.set_default_validate_args(False)
        socket.setdefaulttimeout(3)
        show(make)""",
    ),
    "torch's settings, where its newer switch of precision hides the older": (
        ["('torch.float64', 'tf32') clean 0"],
        """
        import operator, torch
        torch.set_default_dtype(torch.float64)
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        precision = operator.attrgetter("backends.cuda.matmul.fp32_precision")
        show(lambda: Counter((str(torch.ones(1).dtype), precision(torch))))""",
    ),
    "settings that cannot travel": (
        ["True fork 1", "0 clean 0", "refused False True"],
        """
        import mujoco
        warnings.filterwarnings("ignore", ".*fork\\(\\)")
        mujoco.set_mjcb_control(lambda model, data, held=(x for x in "no copy"): None)
        make = lambda: Counter(mujoco.get_mjcb_control() is not None)
        show(make), show(lambda: Counter(0))
        import polars
        work = lambda: polars.DataFrame({"a": range(9999)}).group_by("a").len().height
        work(), show(lambda: work() and make())""",
    ),
    "games that another package has registered with PettingZoo": (
        ["True clean 0"],
        """
        import mpe2
        from pettingzoo.classic.tictactoe import tictactoe
        show(lambda: Counter(bool(tictactoe.env())))""",
    ),
    "Tianshou's collectors, which the finite env has wrapped": (
        ["2 clean 0"],
        """
        import tianshou.env
        from shmvec.adapters.tianshou import FiniteVectorEnv
        FiniteVectorEnv([Counter], num_workers=0).close()
        wrap = tianshou.env.TruncatedAsTerminated
        show(lambda: Counter(int(wrap(gymnasium.make("CartPole-v1")).action_space.n)))""",
    ),
    "settings that a library keeps in a table of its own": (
        ["7 clean 0"],
        """
        import pandas
        pandas.set_option("display.max_rows", 7)
        show(lambda: Counter(pandas.get_option("display.max_rows")))""",
    ),
    "gin's bindings, where the envs use polars": (
        ["9 clean 0"],
        """
        import gin, polars
        work = lambda: polars.DataFrame({"a": range(9999)}).group_by("a").len().height
        work(), gin.parse_config("Arena.size = 9")
        show(lambda: work() and arena.Arena())""",
    ),
    "gin's bindings, where the envs use OpenGL": (
        ["9 clean 0"],
        """
        import gin
        os.environ["MUJOCO_GL"] = "egl"
        def work():
            with gymnasium.make("Hopper-v5", render_mode="rgb_array", width=48) as task:
                return task.reset() and task.render().any()
        work(), gin.parse_config("Arena.size = 9")
        show(lambda: work() and arena.Arena())""",
    ),
    "nothing but caches, and settings that travel": (
        ["(False, False, 2, True) clean 0"],
        """
        import minigrid, mujoco, stable_baselines3 as sb3, torch
        sb3.PPO("MlpPolicy", "CartPole-v1", n_steps=64, n_epochs=1).learn(64)
        def make():
            env = gymnasium.make("MiniGrid-Empty-5x5-v0", render_mode="rgb_array")
            sb3.common.monitor.Monitor(env).reset(), env.render()
            digits, control = np.get_printoptions()["precision"], mujoco.get_mjcb_control()
            of_torch = torch.is_grad_enabled(), torch._C._get_mkldnn_enabled()
            return Counter((*of_torch, digits, control is not None))
        make(), torch.set_grad_enabled(False), np.set_printoptions(precision=2)
        torch.backends.mkldnn.enabled = False
        mujoco.set_mjcb_control(lambda model, data: None)
        show(make)""",
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_librarys_state_beside_a_thread(name):
    expected, script = CHANGES[name]
    Path("arena.py").write_text(ARENA)
    code = START + BESIDE_A_THREAD + textwrap.dedent(script)
    done = scripts.python("-c", code, PYGAME_HIDE_SUPPORT_PROMPT="1")
    assert done.stdout.splitlines() == expected, done.stderr
