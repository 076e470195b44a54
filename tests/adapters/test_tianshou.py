"""The Tianshou adapter, against Tianshou's own classes and under its collectors."""

import contextlib
import functools
import pickle
import weakref

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose

from tests.adapters import Impostor, require
from tests.support.compare import assert_same
from tests.support.envs import GATE, RAISE, Faulty, Gate, Sampler, Scripted, counters
from tools import reference

tianshou = require("tianshou")
from tianshou.algorithm.algorithm_base import Policy
from tianshou.data import AsyncCollector, Batch, Collector, VectorReplayBuffer

from shmvec.adapters import envpool
from shmvec.adapters import tianshou as adapter

pytestmark = pytest.mark.filterwarnings("ignore:Using async setting", "ignore:n_step=")
cartpole = functools.partial(gymnasium.make, "CartPole-v1")


def tic_tac_toe():
    from pettingzoo.classic import tictactoe_v3

    return tianshou.env.PettingZooEnv(tictactoe_v3.env())


class Ragged(gymnasium.Env):
    """Declares one space, and then ignores it."""

    observation_space, action_space = spaces.Box(0, 1, (2,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {"started": True}

    def step(self, action):
        size, kind = self.np_random.integers(1, 3), self.np_random.integers(3)
        obs = np.full(size, action, [np.float32, np.float64, np.int8][kind])
        return obs, [1, np.float32(2), 0.5][kind], size == 2, False, {"kind": kind}


class NoSpaces:
    action_space = spaces.Discrete(2)

    def reset(self, seed=None):
        return None, {}

    def step(self, action):
        return {"seen": {int(action)}}, np.array([1.0, action]), False, False, {}

    def close(self):
        pass


@contextlib.contextmanager
def both(factories, cls="SubprocVectorEnv"):
    ours, theirs = getattr(adapter, cls)(factories), getattr(tianshou.env, cls)(factories)
    with contextlib.closing(ours), contextlib.closing(theirs):
        yield ours, theirs


@pytest.mark.parametrize(
    "factory",
    [
        cartpole,
        Ragged,
        NoSpaces,
        functools.partial(gymnasium.make, "FrozenLake-v1"),
        lambda: Sampler(spaces.Dict(a=spaces.Box(0, 1, (2,)))),
    ],
)
def test_results_equal_tianshous(factory):
    rng = np.random.default_rng(0)
    with both([factory] * 4) as (ours, theirs):
        assert ours.seed(5) == theirs.seed(5)
        assert_same(ours.reset(), theirs.reset())
        for turn in range(40):
            ids = rng.permutation(4)[: rng.integers(1, 5)].tolist() if turn % 2 else None
            actions = rng.integers(2, size=len(ids or range(4)))
            result = theirs.step(actions, ids)
            assert_same(ours.step(actions, ids), result)
            done = np.array(ids or range(4))[result[2] | result[3]]
            if len(done):
                assert_same(ours.reset(done, seed=turn), theirs.reset(done, seed=turn))


def test_attributes_and_closing():
    with both([cartpole] * 3) as pair:
        for envs in pair:
            envs.set_env_attr("gravity", 3.0, 1)
            assert [each.gravity for each in envs.get_env_attr("unwrapped")] == [9.8, 3, 9.8]
            assert envs.get_env_attr("gravity", [2, 0]) == [None, None]
            assert (len(envs), envs.is_async, envs.ready_id) == (3, False, [0, 1, 2])
            assert (
                envs.action_space
                == [spaces.Discrete(2)] * 3
                == [each.action_space for each in envs.workers]
            )
            assert envs.spec[0].id == "CartPole-v1"
    for method in (pair[0].close, pair[0].reset, lambda: pair[0].step([0] * 3)):
        with pytest.raises(AssertionError):
            method()
    with (
        contextlib.closing(
            adapter.ShmemVectorEnv([lambda: Scripted(spaces.Tuple([spaces.Discrete(2)]))])
        ) as envs,
        pytest.raises(TypeError, match="tuple"),
    ):
        envs.reset()


@pytest.mark.parametrize("options", [{"wait_num": 2}, {"timeout": 0.3}], ids=str)
def test_async_stepping(options, tmp_path):
    gate = Gate(tmp_path)
    with contextlib.closing(
        adapter.SubprocVectorEnv(counters(3, Faulty, gate=gate.path), **options)
    ) as envs:
        envs.reset()
        infos = envs.step([GATE, 1, 1])[4]
        assert sorted(info["env_id"] for info in infos) == sorted(envs.ready_id) == [1, 2]
        assert envs.waiting_id == [0]
        for misuse in (envs.reset, lambda: envs.step([0], [0]), lambda: envs.get_env_attr("name")):
            with pytest.raises(AssertionError):
                misuse()
        assert envs.reset(2)[0].tolist() == [[2, 2, 0, 0]]
        with pytest.raises(ZeroDivisionError):
            envs.step([RAISE], [1])
        assert envs.reset(1)[0][0, 0] == 1
        gate.open()
        assert envs.step(None)[1].tolist() == [GATE]
        with pytest.raises(ValueError, match="nothing"):
            envs.step(None)


def test_a_reset_does_not_take_the_blame_for_another_envs_step():
    with contextlib.closing(adapter.SubprocVectorEnv(counters(3, Faulty), wait_num=1)) as envs:
        envs.reset()
        envs._pool.send([RAISE], [0])
        envs._pool._line.wait(envs._pool._line.behind_with_rows)
        assert envs.reset(2)[0].tolist() == [[2, 2, 0, 0]]
        with pytest.raises(ZeroDivisionError):
            envs.step([1], [1])


class Rule(Policy):
    def __init__(self, rule, actions=2):
        super().__init__(action_space=spaces.Discrete(actions))
        self.rule = rule

    def forward(self, batch, state=None, **kwargs):
        # AsyncCollector fails on a policy that has no state.
        return Batch(act=self.rule(batch.obs), state=np.zeros((len(batch.obs), 1)))


def balance(obs):
    return (obs[:, 2] > 0).astype(int)


@pytest.mark.parametrize(
    ("factory", "policy", "normalize"),
    [
        (cartpole, Rule(balance), False),
        (cartpole, Rule(balance), True),
        (tic_tac_toe, Rule(lambda obs: obs.mask.argmax(1), 9), False),
    ],
    ids=["cartpole", "normalised", "pettingzoo"],
)
def test_a_collector_fills_the_same_buffer(factory, policy, normalize):
    def collect(envs, module):
        envs = module.VectorEnvNormObs(envs) if normalize else envs
        envs.seed(0)
        collector = Collector(policy, envs, VectorReplayBuffer(4000, 3))
        collector.collect(n_step=90, reset_before_collect=True)
        collector.collect(n_episode=5)
        return collector.buffer[collector.buffer.sample_indices(0)]

    with both([factory] * 3) as (ours, theirs):
        mine, expected = collect(ours, adapter), collect(theirs, tianshou.env)
    assert_same([mine.act, mine.rew, mine.done], [expected.act, expected.rew, expected.done])
    if factory is cartpole:
        assert_allclose(mine.obs_next, expected.obs_next, atol=1e-4 * normalize)
    else:
        assert_same([mine.obs.obs, mine.obs.agent_id], [expected.obs.obs, expected.obs.agent_id])


def test_an_async_collector_over_normalisation():
    envs = adapter.VectorEnvNormObs(adapter.SubprocVectorEnv(counters(4), wait_num=2))
    with contextlib.closing(envs):
        collector = AsyncCollector(
            Rule(lambda obs: np.full(len(obs), 3), 9), envs, VectorReplayBuffer(4000, 4)
        )
        for _ in range(3):
            collector.reset()  # the buffer too, or it adds on the episodes that were cut short
            stats = collector.collect(n_episode=6)
            assert (set(stats.lens), set(stats.returns)) == ({5}, {15})
        assert envs.env_num == 4


def test_sharing_and_restoring_statistics():
    space = spaces.Dict(a=spaces.Box(5, 6, (2,)), b=spaces.Discrete(9))
    inner = adapter.SubprocVectorEnv([lambda: Sampler(space)] * 2, num_workers=0)
    with contextlib.closing(inner):
        train, test, resumed = (adapter.VectorEnvNormObs(inner) for _ in range(3))
        test.set_obs_rms(train.get_obs_rms())
        obs = train.reset(seed=1)[0]
        assert obs[0] in train.observation_space[0] and abs(obs[0]["a"]).max() < 1e-3
        resumed.set_obs_rms(pickle.loads(pickle.dumps(train.get_obs_rms())))
        test.step([0, 0])
        resumed.step([0, 0])
        assert (train.obs_rms.count, resumed.obs_rms.count) == (2, 4)
    inner = adapter.SubprocVectorEnv(
        [lambda: Scripted(spaces.Box(0, 1, (1,)), np.array([np.nan]))], num_workers=0
    )
    with contextlib.closing(adapter.VectorEnvNormObs(inner)) as envs:
        envs.reset()
        with pytest.raises(ValueError, match="env 0"):
            envs.step([0])
        assert envs.obs_rms.count == 1 and np.isfinite(envs.obs_rms.mean)


class Sharded(gymnasium.Env):
    observation_space, action_space = spaces.Box(0, 999, (1,)), spaces.Discrete(2)

    def __init__(self, samples, sign):
        self.samples, self.sign, self.rest = samples, sign, None

    def reset(self, *, seed=None, options=None):
        self.rest = list(self.samples) if self.rest is None else self.rest
        if not self.rest:
            self.rest = self.left = None
            return self.sign
        self.sample = self.rest.pop(0)
        self.left = 1 + self.sample % 3
        return np.array([self.sample], np.float32), {}

    def step(self, action):
        self.left -= 1
        return (
            np.array([self.sample], np.float32),
            1.0,
            self.left == 0,
            False,
            {"sample": self.sample},
        )


class Tracker:
    def __init__(self):
        self.steps = []

    def log(self, obs, reward, terminated, truncated, info):
        self.steps.append(info["sample"])


@pytest.mark.parametrize(
    ("size", "sign", "wait_num"),
    [
        (23, None, None),
        (2, (None, {}), None),
        (9, (np.full(1, np.nan, np.float32), {}), None),
        (23, None, 2),
    ],
)
def test_finite_envs_run_each_sample_once_pass_after_pass(size, sign, wait_num):
    factories = [lambda rank=rank: Sharded(range(rank, size, 4), sign) for rank in range(4)]
    with contextlib.closing(
        adapter.FiniteVectorEnv(factories, wait_num=wait_num, context="fork")
    ) as envs:
        cls = AsyncCollector if wait_num else Collector
        collector = cls(
            Rule(lambda obs: np.zeros(len(obs), int)), envs, VectorReplayBuffer(4000, 4)
        )
        collector.reset()
        for turn in range(3):
            envs.tracker = Tracker()
            with pytest.raises(StopIteration):
                collector.collect(n_step=10**9, reset_before_collect=turn != 1 or bool(wait_num))
            assert sorted(envs.tracker.steps) == [
                each for each in range(size) for _ in range(1 + each % 3)
            ]
            data = collector.buffer[collector.buffer.sample_indices(0)]
            real = data[data.info.active]
            assert real.obs[:, 0].tolist() == real.info["sample"].tolist()


def test_an_empty_dataset_ends_at_once():
    with contextlib.closing(
        adapter.FiniteVectorEnv([lambda: Sharded([], None)], num_workers=0)
    ) as envs:
        for _ in range(2):
            with pytest.raises(StopIteration):
                envs.reset()


def test_a_users_own_mixin():
    class Counting(tianshou.env.BaseVectorEnv):
        def __init__(self, env_fns, **kwargs):
            super().__init__(env_fns, **kwargs)
            self.stepped = [0] * self.env_num

        def step(self, action, id=None):
            for env_id in self._wrap_id(id):
                self.stepped[env_id] += 1
            return super().step(action, id)

    class Mine(Counting, adapter.ShmemVectorEnv):
        pass

    with contextlib.closing(Mine(counters(2))) as envs:
        envs.reset()
        assert envs.step([4], 1)[1].tolist() == [4]
        assert envs.stepped == [0, 1]


def test_the_reference():
    reference.check("shmvec.adapters.tianshou")


def test_done_flags_for_each_agent():
    factories, results = [lambda: Scripted(reward=[1.0, 2.0], done=[True, False])] * 2, []
    for cls in (adapter.SubprocVectorEnv, tianshou.env.DummyVectorEnv):
        with contextlib.closing(cls(factories)) as envs:
            envs.reset()
            results.append(envs.step([0, 0])[:4])
    assert_same(*results)


@pytest.mark.parametrize("module", ["shmvec.adapters.envpool", "envpool"])
def test_normalising_envpools_api(module):
    results = []
    for cls in (adapter.VectorEnvNormObs, tianshou.env.VectorEnvNormObs):
        with contextlib.closing(require(module).make_gymnasium("Pendulum-v1", num_envs=3)) as pool:
            (envs := cls(pool)).reset()
            results.append([envs.step(np.zeros((3, 1)))[0] for _ in range(5)])
    assert_allclose(*results, atol=1e-3)


@pytest.mark.parametrize("kind", ["SubprocVectorEnv", "FiniteVectorEnv", "EnvPool"])
def test_only_a_fault_keeps_a_row_out_of_the_statistics(kind):
    if kind == "EnvPool":
        inner = envpool.make_gymnasium(Impostor, num_envs=2, on_error="restart")
    else:
        inner = getattr(adapter, kind)([Impostor] * 2, on_error="restart")
    with contextlib.closing(adapter.VectorEnvNormObs(adapter.VectorEnvWrapper(inner))) as envs:
        envs.reset()
        envs.step(np.array([1, 1]))
        assert envs.obs_rms.count == 4
        assert envs.step(np.array([RAISE, 1]))[3].tolist() == [True, False]
        assert envs.obs_rms.count == 5
        envs.reset([0])
        assert envs.obs_rms.count == 6


def test_padding_stays_out_of_the_statistics():
    factories = [lambda: Sharded([], None), lambda: Sharded([2], None)]
    inner = adapter.FiniteVectorEnv(factories, num_workers=0)
    with contextlib.closing(adapter.VectorEnvNormObs(inner)) as envs:
        envs.reset()
        envs.step([0, 0])
        assert envs.obs_rms.count == 2


def test_a_stand_in_renders_and_does_not_keep_its_pool():
    envs = adapter.SubprocVectorEnv([lambda: cartpole(render_mode="rgb_array")] * 2)
    envs.reset()
    worker, owner = envs.workers[1], weakref.ref(envs)
    assert_same(worker.render(), envs.render()[1])
    envs.close()
    del envs
    assert owner() is None
