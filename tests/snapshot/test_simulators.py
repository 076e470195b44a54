"""Copies of a MuJoCo env go on as one that was never saved, however often they are restored."""

import copy
import os
import signal
from functools import partial

import gymnasium
import numpy as np
import pytest

import shmvec

mujoco = pytest.importorskip("mujoco")
pytestmark = pytest.mark.slow

CHANGES = [
    lambda model: model.body_mass.__imul__(1.1),
    lambda model: model.geom_friction.__imul__(0.5),
    lambda model: model.opt.gravity.__iadd__(0.5),
    lambda model: setattr(model.opt, "timestep", model.opt.timestep * 0.9),
]
REFUSES = "SHMVEC_TEST_REFUSES"


def unless_refused():
    if os.environ.pop(REFUSES, None):
        raise OSError("not now")
    return Touchy()


class Touchy:
    """As a library's object, whose own pickle counts."""

    __module__ = "builtins"

    def __reduce__(self):
        return unless_refused, ()


class Probed(gymnasium.Wrapper):
    """It pays by views of the simulator, and by a second data that is never stepped."""

    self_contained = True

    def __init__(self, env):
        super().__init__(env)
        model, data = env.unwrapped.model, env.unwrapped.data
        self.views = data.qpos[1:2], data.body(1).xpos, model.body_mass[1:]
        self.mark, self.touchy = copy.copy(data), Touchy()
        self.mark.time = 5.0

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return obs, reward + self.mark.time + sum(view[0] for view in self.views), *rest

    def change(self, number):
        CHANGES[number](self.unwrapped.model)

    def refuse_once(self):
        os.environ[REFUSES] = "1"

    def physics(self):
        core = self.unwrapped
        return core.data.qpos.tolist(), core.model.body_mass.tolist(), self.mark.time

    def addresses(self):
        return self.unwrapped.model.body_mass.ctypes.data, self.unwrapped.data.qpos.ctypes.data


def make(name):
    options = {} if "Cheetah" in name else {"terminate_when_unhealthy": False}
    return Probed(gymnasium.make(name, **options))


def pool(name, size, **options):
    return shmvec.AsyncVectorEnv([partial(make, name)] * size, num_workers=1, **options)


def assert_follow(copies, real, reference, steps=4):
    """The copies first, so that any state that they shared would show."""
    for _ in range(steps):
        action = reference.action_space.sample()
        obs, rewards, *_ = copies.step(np.stack([action] * copies.num_envs))
        real.step(action[None])
        expected, reward, *_ = reference.step(action)
        assert [each.tobytes() for each in obs] == [expected.tobytes()] * copies.num_envs
        assert rewards.tolist() == [reward] * copies.num_envs


def started(real, name):
    reference = make(name)
    reference.action_space.seed(0)
    real.reset(seed=0), reference.reset(seed=0)
    for _ in range(25):  # until it is on the ground
        action = reference.action_space.sample()
        real.step(action[None]), reference.step(action)
    return reference


@pytest.mark.parametrize("name", ["HalfCheetah-v5", "Ant-v5", "Humanoid-v5"])
def test_whichever_model_has_changed(name):
    with pool(name, 1) as real, pool(name, 2) as copies:
        reference = started(real, name)
        for number in range(len(CHANGES)):
            for turn in range(4):
                copies.restore(real.snapshot())
                assert_follow(copies, real, reference)
                if turn == 1:
                    copies.call_on([number % 2], "change", number)
            real.call("change", number), reference.change(number)


def test_a_copy_of_a_copy_after_a_restart():
    with pool("Ant-v5", 1) as real, pool("Ant-v5", 2, on_error="restart") as copies:
        reference = started(real, "Ant-v5")
        for turn in range(6):
            if turn == 3:
                os.kill(copies.stats().pids[0], signal.SIGKILL)
                copies.reset()
            copies.restore(real.snapshot())
            real.restore(copies.snapshot([1]))
            assert_follow(copies, real, reference)


def test_simulators_are_used_again_but_never_by_another_env():
    with pool("HalfCheetah-v5", 3) as copies:
        copies.reset(seed=0)
        state, seen = copies.snapshot([0]), []
        for _ in range(5):
            copies.restore(state)
            seen.append(copies.call("addresses"))
        assert seen[0] == seen[2] == seen[4]
        assert len(np.unique(seen)) == 12


def test_a_restore_that_fails_has_not_touched_the_simulator():
    with pool("HalfCheetah-v5", 1) as real, pool("HalfCheetah-v5", 1) as copies:
        reference = started(real, "HalfCheetah-v5")
        for _ in range(3):
            copies.restore(real.snapshot())
        before = copies.call("physics")
        action = reference.action_space.sample()
        real.step(action[None]), reference.step(action)
        for _ in range(2):
            copies.call("refuse_once")
            with pytest.raises(shmvec.SnapshotError, match="not now"):
                copies.restore(real.snapshot())
            assert copies.call("physics") == before
        copies.restore(real.snapshot())
        assert_follow(copies, real, reference)
