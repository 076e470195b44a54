"""The proofs of those listed packages that need a framework. See tests/engine/test_listed.py.

That file imports this one, so frameworks are imported only inside functions.
"""

import contextlib
import importlib.util
import re
import textwrap
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers as plain

import shmvec
from shmvec.adapters import envpool
from shmvec.adapters.pettingzoo import JointVectorEnv, ParallelVectorEnv, TurnVectorEnv
from shmvec.wrappers import Replayable
from tests.adapters import require
from tests.support import listed, scripts
from tests.support.compare import assert_same
from tests.support.listed import Pair, Proof, copies, make

BREAKOUT = "ale_py:BreakoutNoFrameskip-v4"


def each_minigrid_env():
    """Two of each class that has the usual actions. MiniGrid ships without the files of WFC."""
    from minigrid.wrappers import ImgObsWrapper

    names = [x for x in listed.registered_in("minigrid.envs") if not re.search("Dynamic|WFC", x)]
    return [partial(make, name, ImgObsWrapper) for name in names] * 2


def minigrid_wrappers(*names, env="MiniGrid-LavaCrossingS9N1-v0", **options):
    def factories():
        from minigrid import wrappers

        return copies(env, *(partial(getattr(wrappers, x), **options.get(x, {})) for x in names))

    return Proof("-".join(names), factories)


def sb3_atari():
    from stable_baselines3.common.atari_wrappers import AtariWrapper
    from stable_baselines3.common.monitor import Monitor

    sticky = partial(AtariWrapper, action_repeat_probability=0.25)
    return copies(BREAKOUT, Monitor, sticky, count=2, max_episode_steps=200)


def sb3_monitors():
    from stable_baselines3.common.monitor import Monitor

    return copies("CartPole-v1", Monitor)


def games(title, name, *wrappers):
    """A game that is put in turns, wrapped as PettingZoo wraps its own, and converted back."""

    def build():
        from pettingzoo import utils

        game = utils.conversions.parallel_to_aec_wrapper(Pair(name))
        for wrapper in wrappers:
            game = getattr(utils.wrappers, wrapper)(game)
        return utils.conversions.aec_to_parallel_wrapper(game)

    return Proof(title, [build] * 3, ParallelVectorEnv, steps=30)


def whole_games(module, pool=TurnVectorEnv, steps=30, **options):
    """Random moves are often illegal, which ends a game of turns."""

    def factories():
        found = importlib.import_module(module)
        return [partial(found.env if pool is TurnVectorEnv else found.parallel_env, **options)] * 2

    return Proof(module.rpartition(".")[2], factories, pool, steps=steps)


def mpe(name):
    return whole_games(f"mpe2.{name}.{name}", JointVectorEnv, steps=5, max_cycles=3)


MPE = (
    *("collect_treasure", "simple", "simple_adversary", "simple_crypto", "simple_formation"),
    *("simple_line", "simple_push", "simple_reference", "simple_speaker_listener"),
    *("simple_spread", "simple_tag", "simple_world_comm"),
)
TIC_TAC_TOE = whole_games("pettingzoo.classic.tictactoe.tictactoe")
POKER = {
    f"rlcard.envs.{engine}": [whole_games(f"pettingzoo.classic.rlcard_envs.{name}")]
    for engine, name in [
        ("leducholdem", "leduc_holdem"),
        ("limitholdem", "texas_holdem"),
        ("nolimitholdem", "texas_holdem_no_limit"),
    ]
}
IN_TURNS = games("in-turns", "MountainCar-v0", "AssertOutOfBoundsWrapper", "OrderEnforcingWrapper")
PIXELS = (
    plain.AddRenderObservation,
    partial(plain.ResizeObservation, shape=(32, 32)),
    plain.GrayscaleObservation,
)

PROOFS = {
    "gymnasium.envs.box2d": [
        Proof(
            "LunarLander",
            copies("LunarLander-v3", enable_wind=True, max_episode_steps=150),
            restores=False,
            steps=200,
        ),
        Proof("LunarLander-Replayable", copies("LunarLander-v3", Replayable)),
        Proof(
            "BipedalWalker",
            copies("BipedalWalkerHardcore-v3", count=2, max_episode_steps=50),
            restores=False,
            steps=70,
        ),
        Proof("CarRacing", copies("CarRacing-v3", count=2), restores=False, steps=9),
    ],
    "gymnasium.wrappers.atari_preprocessing": [
        Proof(
            "AtariPreprocessing",
            copies(BREAKOUT, plain.AtariPreprocessing, count=2, max_episode_steps=150),
            restores=False,
            steps=60,
        )
    ],
    "gymnasium.wrappers.transform_observation": [
        Proof("pixels", copies("CartPole-v1", *PIXELS, count=2, render_mode="rgb_array"))
    ],
    "minigrid.envs": [
        Proof("MiniGrid", each_minigrid_env, steps=8),
        minigrid_wrappers("ImgObsWrapper", env="MiniGrid-Dynamic-Obstacles-6x6-v0"),
    ],
    "minigrid.wrappers": [
        minigrid_wrappers(
            "ActionBonus",
            "PositionBonus",
            "StochasticActionWrapper",
            "NoDeath",
            "ViewSizeWrapper",
            "OneHotPartialObsWrapper",
            "FlatObsWrapper",
            NoDeath={"no_death_types": ("lava",)},
        ),
        minigrid_wrappers("ReseedWrapper", "RGBImgObsWrapper", "ImgObsWrapper"),
        minigrid_wrappers("MoveActionWrapper", "RGBImgPartialObsWrapper", "ImgObsWrapper"),
        minigrid_wrappers("FullyObsWrapper", "DictObservationSpaceWrapper"),
        minigrid_wrappers("SymbolicObsWrapper", "ImgObsWrapper"),
        minigrid_wrappers("DirectionObsWrapper", "ImgObsWrapper"),
    ],
    "mpe2": list(map(mpe, MPE)),
    "pettingzoo.classic.connect_four": [
        whole_games("pettingzoo.classic.connect_four.connect_four", steps=45)
    ],
    "pettingzoo.classic.rlcard_envs": [each for (each,) in POKER.values()],
    "pettingzoo.classic.rps": [whole_games("pettingzoo.classic.rps.rps", max_cycles=4)],
    "pettingzoo.classic.tictactoe": [TIC_TAC_TOE],
    "pettingzoo.utils.conversions": [IN_TURNS],
    "pettingzoo.utils.wrappers.assert_out_of_bounds": [IN_TURNS],
    "pettingzoo.utils.wrappers.clip_out_of_bounds": [
        games("clipped", "Pendulum-v1", "ClipOutOfBoundsWrapper")
    ],
    "pettingzoo.utils.wrappers.order_enforcing": [IN_TURNS],
    "pettingzoo.utils.wrappers.terminate_illegal": [TIC_TAC_TOE],
    **POKER,
    "stable_baselines3.common.atari_wrappers": [
        Proof("AtariWrapper", sb3_atari, restores=False, steps=60)
    ],
    "stable_baselines3.common.monitor": [Proof("Monitor", sb3_monitors)],
}
THROUGH_ADAPTERS = (
    "shmvec.adapters._atari.game",  # by the last tests, as is the next
    "shmvec.adapters._in_worker",
    "shmvec.adapters._pettingzoo.joint_game",  # by each game, as is the next
    "shmvec.adapters._pettingzoo.turn_game",
)
REFUSED = {"turn_based_aec_to_parallel_wrapper"}
NEED_OPENCV = {"AddRenderObservation", "ResizeObservation", "GrayscaleObservation"}


def require_all_of(entry):
    require("cv2")
    require("Box2D" if entry.endswith("box2d") else entry)


@pytest.mark.filterwarnings("ignore:.*out of date")
@pytest.mark.parametrize(("entry", "proof"), listed.each_of(PROOFS))
def test_a_proof(entry, proof):
    require_all_of(entry)
    listed.prove(proof)


@pytest.mark.parametrize("entry", listed.wrapper_entries(PROOFS))
def test_each_wrapper_has_a_proof(entry):
    from tests.engine import test_listed as core

    require_all_of(entry)
    assert listed.unproved_classes(entry, PROOFS[entry] + core.PROOFS.get(entry, [])) <= REFUSED


def test_an_mpe_game_renders_after_its_neighbour_is_rebuilt():
    game = require("mpe2.simple_reference.simple_reference").parallel_env
    with listed.on_cores(1):
        envs = JointVectorEnv([partial(game, render_mode="rgb_array")] * 2, on_error="restart")
    with envs:
        envs.reset(seed=0)
        assert envs.step({"agent_0": [999, 0], "agent_1": [0, 0]})[3].tolist() == [True, False]
        assert envs.call_on([1], "render")[0].any()


def test_rock_paper_scissors_has_a_process_of_its_own_if_it_draws():
    game = require("pettingzoo.classic.rps.rps").parallel_env
    with listed.on_cores(1), JointVectorEnv([partial(game, render_mode="rgb_array")] * 2) as envs:
        assert envs.num_workers == 2  # its neighbour's `close` would take its fonts away


def run_with_opengl(code):
    done = scripts.python("-c", textwrap.dedent(code), MUJOCO_GL="egl")
    assert done.returncode == 0, done.stderr


def test_mujoco_draws_its_own_frames():
    run_with_opengl("""
    from functools import partial
    import shmvec
    from gymnasium.wrappers import AddRenderObservation
    from tests.support import listed
    def seeded(env):  # the next wrapper resets it, and the camera is aimed at that state
        env.reset(seed=0)
        return env
    options = dict(count=2, render_mode="rgb_array", width=32, height=32)
    observed = listed.copies("Reacher-v5", seeded, AddRenderObservation, **options)
    listed.prove(listed.Proof("drawn", listed.copies("Hopper-v5", **options), renders=True))
    # Not against Gymnasium's pool, which would draw here and then fork.
    listed.prove(listed.Proof("observed", observed, partial(shmvec.AsyncVectorEnv)))""")


def test_mujocos_cameras_come_back():
    run_with_opengl("""
    import numpy as np, shmvec
    from tests.support.compare import assert_same
    def pool():
        options = dict(render_mode="rgb_array", width=32, height=32)
        return shmvec.make_vec("Reacher-v5", 2, num_workers=1, **options)
    with pool() as envs, pool() as other:
        envs.reset(seed=0)
        envs.render()
        envs.reset(seed=5)
        state, frames = envs.snapshot(), envs.render()
        for _ in range(2):  # before it has drawn, and after
            other.restore(state)
            other.restore(other.snapshot())
            assert_same(other.render(), frames)
        other.restore(other.snapshot([0]), [0])  # its neighbour drew last
        assert_same(other.render(), frames)""")


def sb3_pool(function, name, **options):
    require("stable_baselines3")
    from stable_baselines3.common import env_util

    from shmvec.adapters.sb3 import SubprocVecEnv

    return getattr(env_util, function)(name, 5, seed=0, vec_env_cls=SubprocVecEnv, **options)


def tianshou_pool():
    require("tianshou")
    from shmvec.adapters.tianshou import SubprocVectorEnv

    return SubprocVectorEnv([lambda: gymnasium.make("CartPole-v1")] * 5)


def minigrid_pool():
    wrappers = require("minigrid.wrappers")
    stack = [wrappers.RGBImgPartialObsWrapper, wrappers.ImgObsWrapper]
    return shmvec.make_vec("MiniGrid-DoorKey-8x8-v0", 5, wrappers=stack)


POOLS = {
    "make_vec_env": partial(sb3_pool, "make_vec_env", "CartPole-v1"),
    "monitor_dir": partial(sb3_pool, "make_vec_env", "CartPole-v1", monitor_dir="logs"),
    "make_atari_env": partial(sb3_pool, "make_atari_env", BREAKOUT, monitor_dir="logs"),
    "tianshou": tianshou_pool,
    "minigrid": minigrid_pool,
}


@pytest.mark.parametrize("name", POOLS)
def test_a_process_for_each_core_by_default(name):
    with listed.on_cores(2) as cores, contextlib.closing(POOLS[name]()) as envs:
        assert listed.processes_of(envs) == cores


def test_envpools_atari_task():
    require("cv2")

    def run(processes, **options):
        options |= {"episodic_life": True, "repeat_action_probability": 0.25}
        with listed.on_cores(1):
            envs = envpool.make_gymnasium("Breakout-v5", num_envs=3, **options)
        with contextlib.closing(envs):
            assert listed.processes_of(envs) == processes
            actions = np.random.default_rng(0).integers(4, size=(80, 3))
            return [envs.reset(), *map(envs.step, actions)]

    results = run(1)
    assert np.any([each[2] for each in results[1:]], 0).all()
    assert_same(results, run(3, self_contained=False))


@pytest.mark.skipif(not importlib.util.find_spec("ding"), reason="it has an environment of its own")
@pytest.mark.parametrize("is_declared", [False, True], ids=["cartpole", "declared"])
def test_ding(is_declared):
    from ding.envs import BaseEnvTimestep

    from shmvec.adapters.ding import PoolEnvManager

    class Declared:
        self_contained = True

        def __init__(self):
            self.inner = gymnasium.make("CartPole-v1")

        def seed(self, seed, dynamic_seed=True):
            self.inner.reset(seed=seed)

        def reset(self):
            return self.inner.reset()[0]

        def step(self, action):
            obs, reward, terminated, _, info = self.inner.step(action.item())
            return BaseEnvTimestep(obs, np.array([reward]), terminated, info)

        def close(self):
            pass

    def run(processes, **options):
        config = {"env_id": "CartPole-v1", "env_num": 3, **options}
        envs = PoolEnvManager([Declared] * 3 if is_declared else None, config)
        with contextlib.closing(envs):
            envs.seed(7)
            with listed.on_cores(1):
                envs.launch()
            assert listed.processes_of(envs) == processes
            return [envs.step({x: np.array([1]) for x in range(3)}) for _ in range(30)]

    results = run(1)
    assert all(any(each[env_id].done for each in results) for env_id in range(3))
    assert_same(results, run(3, self_contained=False))
