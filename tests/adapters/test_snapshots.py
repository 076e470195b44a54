"""Snapshots of other libraries' envs, and through SB3."""

import contextlib
from functools import partial

import gymnasium
import numpy as np
import pytest

import shmvec
from shmvec.wrappers import Replayable
from tests.adapters import require
from tests.snapshot.test_snapshots import assert_resumes, run
from tests.snapshot.test_state import holding, through_the_other
from tests.support import scripts
from tests.support.compare import assert_same
from tests.support.envs import Counter, counters


def test_minigrid_needs_nothing():
    require("minigrid")

    def make():
        from minigrid.wrappers import ImgObsWrapper

        return ImgObsWrapper(gymnasium.make("MiniGrid-Dynamic-Obstacles-6x6-v0"))

    assert_resumes(partial(shmvec.AsyncVectorEnv, [make] * 2))


def test_lunar_lander_needs_replayable():
    require("Box2D")
    make = partial(shmvec.make_vec, "LunarLander-v3", 2, enable_wind=True)
    with make() as envs, pytest.raises(shmvec.ShmvecError, match="Replayable"):
        envs.reset()
        envs.snapshot()
    assert_resumes(partial(make, wrappers=[Replayable]), before=[30, 50, 1, 20], after=90)
    with make(wrappers=[Replayable]) as envs:  # a restore's seed is replayed too
        envs.reset()
        run(envs, 5)
        envs.restore(envs.snapshot([0]), seed=3)
        run(envs, 5)
        state, expected = envs.snapshot(), run(envs, 20)
        envs.restore(state)
        assert_same(run(envs, 20), expected)


def test_a_box2d_world_that_outlasts_a_reset_cannot_be_replayed():
    require("Box2D")
    with shmvec.make_vec("BipedalWalker-v3", 1, wrappers=[Replayable]) as envs:
        envs.reset()
        with pytest.raises(shmvec.SnapshotError, match="BipedalWalker keeps its Box2D world"):
            envs.snapshot()


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_real_game(mode):
    require("mpe2")
    from mpe2 import simple_spread_v4

    from shmvec.adapters.pettingzoo import ParallelVectorEnv

    game = partial(simple_spread_v4.parallel_env, max_cycles=6)
    assert_resumes(partial(ParallelVectorEnv, [game] * 2, mode, self_contained=True))


@pytest.mark.parametrize("adapter", ["SubprocVecEnv", "as_vec_env"])
def test_sb3(adapter):
    require("stable_baselines3")
    from stable_baselines3.common.vec_env import VecNormalize

    from shmvec.adapters import sb3

    def make():
        if adapter == "as_vec_env":
            return sb3.as_vec_env(shmvec.make_vec("CartPole-v1", 3, autoreset_mode="SameStep"))
        return sb3.SubprocVecEnv([partial(gymnasium.make, "CartPole-v1")] * 3)

    def steps(envs):
        return [envs.step(np.ones(3, int)) for _ in range(15)]

    envs, other = make(), make()
    envs.reset()
    obs = steps(envs)[-1][0]
    assert_same(other.restore(envs.snapshot()), obs)
    assert_same(steps(other), steps(envs))
    with pytest.raises(shmvec.ShmvecError, match="VecNormalize"):
        VecNormalize(envs).snapshot()
    envs.close(), other.close()


def test_sb3_restores_a_list_of_states():
    require("stable_baselines3")
    from shmvec.adapters.sb3 import SubprocVecEnv

    with contextlib.closing(SubprocVecEnv(counters(2))) as envs:
        envs.reset()
        assert envs.restore([envs.snapshot([1]), envs.snapshot([0])])[:, 0].tolist() == [1, 0]


def test_sb3s_monitors_go_on_writing_their_own_files():
    require("stable_baselines3")
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.monitor import load_results

    from shmvec.adapters.sb3 import SubprocVecEnv

    def pool(folder):
        envs = make_vec_env(Counter, 2, monitor_dir=folder, vec_env_cls=SubprocVecEnv)
        return contextlib.closing(envs)

    with pool("first") as envs, pool("second") as other:
        envs.reset()
        for _ in range(3):
            envs.step(np.array([1, 2]))
        started = other.get_attr("t_start")
        other.restore(envs.snapshot())
        for _ in range(2):
            other.step(np.array([0, 0]))
        assert other.get_attr("t_start") == started
    assert len(load_results("first")) == 0
    assert sorted(load_results("second")[["r", "l"]].values.tolist()) == [[3, 5], [6, 5]]


def test_torchs_generators():
    torch = require("torch")

    class Env(Counter):
        def __init__(self):
            super().__init__()
            self.generator = torch.Generator().manual_seed(0)

        def step(self, action):
            draws = torch.rand(1), torch.rand(1, generator=self.generator)
            return self.observe(draws[0].item()), draws[1].item(), False, False, {}

        def save_state(self):
            return self.generator.get_state()

        def load_state(self, state):
            self.generator.set_state(state)

    def draws(seed):
        envs.restore(state, seed=seed)
        obs, rewards, *_ = envs.step([0, 0])
        return [*obs[:, 3], *rewards]

    assert_resumes(partial(shmvec.AsyncVectorEnv, [Env] * 2), before=[3])
    with shmvec.AsyncVectorEnv([Env] * 2) as envs:
        envs.reset()
        state = envs.snapshot([0])
        assert draws(1) == draws(1) and len(set(draws(1))) == 4


def test_an_array_and_a_tensor_go_on_sharing_memory():
    torch = require("torch")

    def of_a_tensor():
        tensor = torch.zeros(6)
        return tensor[2:].numpy(), tensor

    def of_an_array():
        array = np.zeros(6)
        return array, torch.from_numpy(array)

    for make in (of_a_tensor, of_an_array):
        assert_resumes(holding(make, through_the_other), before=[2, 1], after=2)


def test_a_surface_is_state_in_an_env_that_does_not_render():
    pygame = require("pygame")

    def paint(surface):
        red = surface.get_at((1, 1)).r + 1
        surface.set_at((1, 1), (red, 0, 0))
        return red

    assert_resumes(holding(partial(pygame.Surface, (3, 3)), paint), before=[2], after=2)


def test_a_parameter_keeps_its_gradient():
    torch = require("torch")

    def use(weight):
        (2 * weight).sum().backward()
        return weight.grad.item()

    assert_resumes(holding(lambda: torch.nn.Parameter(torch.ones(1)), use))


def test_atari_wrappers_above_replayable_draw_the_same_no_ops():
    wrapper = require("stable_baselines3.common.atari_wrappers").AtariWrapper
    make = partial(shmvec.make_vec, "ale_py:BreakoutNoFrameskip-v4", 1, max_episode_steps=150)
    assert_resumes(partial(make, wrappers=[Replayable, wrapper]), before=[5], after=120)


def test_a_tensor_over_mujocos_data_stays_a_view():
    torch = require("torch")

    class Pays(gymnasium.RewardWrapper):
        self_contained = True

        def __init__(self, env):
            super().__init__(env)
            self.view = torch.from_numpy(env.unwrapped.data.qpos)

        def reward(self, _):
            return self.view[0].item()

    assert_resumes(partial(shmvec.make_vec, "InvertedPendulum-v5", 1, wrappers=[Pays]), before=[2])


@pytest.mark.parametrize("kind", ["key", "PRNGKey"])
def test_a_seed_replaces_a_jax_key(kind):
    code = """
    import collections, jax, shmvec, sys
    from tests.support.envs import Counter
    State = collections.namedtuple("State", "key place")
    class Env(Counter):
        self_contained = True
        def __init__(self):
            super().__init__()
            key = getattr(jax.random, sys.argv[1])(0)
            self.held = [State(key, jax.numpy.array([3, 4], "uint32"))]
        def draw(self):
            assert self.held[0].place.tolist() == [3, 4]
            return float(jax.random.uniform(self.held[0].key))
    with shmvec.AsyncVectorEnv([Env] * 2, num_workers=0) as envs:
        envs.reset()
        state = envs.snapshot([0])
        draws = [envs.restore(state, seed=seed) and envs.call("draw") for seed in (None, 5, 5)]
    print(*(len(set(each)) for each in draws), draws[1] == draws[2])"""
    assert scripts.output_of(code, kind) == "1 2 2 True"


def test_a_compiled_function_of_a_corrected_script_runs_its_new_code():
    code = """
    import jax, pathlib, shmvec
    from tests.support.envs import Counter
    @jax.jit
    def pay():
        return VERSION
    class Env(Counter):
        self_contained = True
        def __init__(self):
            super().__init__()
            self.pay = pay
        def look(self):
            return int(self.pay()), self.pay is pay
    with shmvec.AsyncVectorEnv([Env], num_workers=0) as envs:
        if not (saved := pathlib.Path("state")).exists():
            envs.reset()
            saved.write_bytes(envs.snapshot())
        envs.restore(saved.read_bytes())
        print(*envs.call("look")[0])"""
    for version in "12":
        assert scripts.output_of(code.replace("VERSION", version)) == f"{version} True"
