"""Rollouts with torch's and JAX's policies, and advantages against SB3's."""

import collections
import contextlib
from functools import partial

import numpy as np
import pytest

import shmvec
from tests.adapters import require
from tests.support import scripts
from tests.support.envs import counters
from tests.support.rollouts import WAYS, Uneven, by_row, zeros

torch = require("torch")
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]
State = collections.namedtuple("State", "hidden cell")


@pytest.fixture(scope="module")
def rollout():
    with shmvec.AsyncVectorEnv(counters(4, Uneven), num_workers=0) as envs:
        return shmvec.Collector(envs, by_row, seed=0).collect(50)


def test_advantages_are_those_of_sb3s_buffer(rollout):
    """As its `collect_rollouts` fills it, with a time limit's value added to the reward."""
    space, rng = Uneven.observation_space, np.random.default_rng(0)
    buffer = require("stable_baselines3.common.buffers").RolloutBuffer(
        50, space, Uneven.action_space, "cpu", gae_lambda=0.8, gamma=0.9, n_envs=4
    )
    values, ended = torch.tensor(rng.normal(size=(51, 4))), rollout.terminated | rollout.truncated
    finals, rewards = rng.normal(size=ended.sum()), rollout.rewards.copy()
    rewards[ended] += 0.9 * finals * ~rollout.terminated[ended]
    for t in range(50):
        step = rollout.obs[t], rollout.actions[t], rewards[t], rollout.first[t]
        buffer.add(*step, values[t], torch.zeros(4))
    buffer.compute_returns_and_advantage(values[50], ended[49])
    advantages, returns = rollout.advantages(values, finals, 0.9, 0.8)
    assert np.allclose(advantages.numpy(), buffer.advantages, atol=1e-4)
    assert np.allclose(returns.numpy(), buffer.returns, atol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_results_stay_tensors_on_their_device(rollout, dtype, device):
    values, finals = (
        torch.tensor(x[..., 2], dtype=dtype, device=device, requires_grad=True)
        for x in (rollout.obs, rollout.final_obs)
    )
    returns = rollout.advantages(values, finals)[1]
    expected = rollout.advantages(rollout.obs[..., 2], rollout.final_obs[:, 2])[1]
    assert returns.dtype == torch.promote_types(dtype, torch.float32) and not returns.requires_grad
    assert returns.device == values.device and np.allclose(returns.cpu().numpy(), expected)
    for rows in rollout.minibatches(64, length=5, returns=returns, expected=expected):
        assert rows["returns"].device == values.device
        assert np.allclose(rows["returns"].cpu().numpy(), rows["expected"])


@pytest.mark.parametrize("device", DEVICES)
def test_bfloat16_reaches_the_envs_as_float32(device):
    def policy(obs):
        return torch.full((len(obs), 1), 1.3, dtype=torch.bfloat16, device=device)

    with shmvec.make_vec("Pendulum-v1", 2, 0) as envs:
        rollout = shmvec.Collector(envs, policy, seed=0).collect(3)
        plain = shmvec.Collector(envs, lambda obs: policy(obs).float().cpu().numpy(), seed=0)
        assert (plain.collect(3).obs == rollout.obs).all()
        results = [shmvec.evaluate(envs, x, 1, seed=0) for x in (policy, plain.policy)]
    assert rollout.actions.dtype == torch.bfloat16 and results[0] == results[1]


@contextlib.contextmanager
def in_double():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@contextlib.contextmanager
def less_precise():
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


def modes():
    from tensordict.nn.probabilistic import interaction_type

    product, precision = torch.ones(1, 1) @ torch.ones(1, 1), torch.get_float32_matmul_precision()
    found = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), product.dtype
    return f"{found} {precision} {interaction_type()}"


class Tells(Uneven):
    def step(self, action):
        self.told = modes()
        return super().step(action)


def test_torchs_modes_hold_for_the_policy_and_not_for_the_envs():
    def policy(obs):
        return shmvec.Decision(
            zeros(obs), {"modes": [modes()] * len(obs), "x": torch.ones(len(obs))}
        )

    greedy = partial(require("tensordict.nn").set_interaction_type, "mode")
    narrow, usual, seen = partial(torch.autocast, "cpu"), modes(), set()
    # tensordict's tables depend on what earlier tests have imported, which a clean start refuses.
    with shmvec.AsyncVectorEnv([Tells], num_workers=1, context="spawn") as envs:
        collector = shmvec.Collector(envs, policy, in_workers=True)
        for mode in torch.no_grad, torch.inference_mode, in_double, narrow, less_precise, greedy:
            with mode():
                assert collector.collect(2).extras["modes"].tolist() == [[modes()]] * 2
                seen.add(modes())
            assert envs.get_attr("told") == (usual,)
    assert len(seen - {usual}) == 6


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_an_lstm_with_a_named_state_and_a_batch_norm(way):
    lstm, norm = torch.nn.LSTM(4, 3).double(), torch.nn.BatchNorm1d(4).double().eval()

    @torch.no_grad()
    def policy(obs, memory):
        state = lstm(norm(torch.as_tensor(obs))[None], (memory.hidden[None], memory.cell[None]))[1]
        return shmvec.Decision(zeros(obs), memory=State(state[0][0], state[1][0]))

    with shmvec.AsyncVectorEnv(counters(4), num_workers=2) as envs:
        fresh = State(*torch.zeros(2, 3).double())
        collector = shmvec.Collector(envs, policy, memory=fresh, **way)
        rollout = collector.collect(4)
        (rows,) = rollout.minibatches(4, length=4, after=rollout.memory.hidden[1:])
        start = tuple(each[None] for each in rows["memory"])
        inputs = norm(torch.as_tensor(rows["obs"]).flatten(0, 1)).view(4, 4, 4)
        assert torch.allclose(lstm(inputs, start)[0], rows["after"])
        if "in_workers" in way:
            norm.train()
            with pytest.raises(shmvec.ShmvecError, match=r"norm.*running_mean.*eval\(\)"):
                collector.collect(1)


def test_sb3s_policy_and_torchs_odd_corners_run_in_the_workers():
    policies, one = require("stable_baselines3.common.policies"), torch.ones(1, 3)[:, 0]

    @torch.autocast("cpu", enabled=False)
    def policy(obs):
        return model.predict(obs, deterministic=True)[0] * int(one)

    with shmvec.make_vec("CartPole-v1", 2, 1) as envs:
        spaces = envs.single_observation_space, envs.single_action_space
        model = policies.ActorCriticPolicy(*spaces, lambda _: 0.0).eval()
        found = [
            shmvec.Collector(envs, policy, seed=0, in_workers=each).collect(20).obs
            for each in (True, False)
        ]
    assert (found[0] == found[1]).all()


def test_a_policy_that_imports_torch_as_it_runs_has_noise_of_its_own():
    code = """
    import numpy as np, shmvec
    def policy(obs):
        import torch
        return torch.randint(2, (len(obs),)).numpy()
    with shmvec.make_vec("CartPole-v1", 2, 2) as envs:
        runs = [shmvec.Collector(envs, policy, seed=0, in_workers=True).collect(40) for _ in "ab"]
    print((runs[0].actions == runs[1].actions).all(), np.ptp(runs[0].actions, axis=1).any())
    """
    assert scripts.output_of(code) == "True True"


# In a process of its own, as JAX would change how other tests start their workers.
JAX = """
import dataclasses, functools, os
import jax, jax.numpy as jnp, numpy as np, pytest, shmvec
from flax import nnx

@jax.tree_util.register_pytree_node_class
class Weights:
    def __init__(self, w):
        self.w = w
    def tree_flatten(self):
        return (self.w,), None
    @classmethod
    def tree_unflatten(cls, _, leaves):
        return cls(*leaves)

@functools.partial(jax.tree_util.register_dataclass, data_fields=["sum"], meta_fields=["name"])
@dataclasses.dataclass
class Memory:
    sum: object
    name: str

def traced():
    with open("traces", "a") as file:
        file.write(".")

@jax.jit
def act(weights, obs, memory):
    traced()
    actions = (obs @ weights.w > 0).astype("int32")
    extras = {"value": obs[:, 0].astype(jnp.bfloat16)}
    return shmvec.Decision(actions, extras, Memory(memory.sum + 1, memory.name))

class Noisy:
    def __init__(self, key, splits=True):
        self.key, self.splits = key, splits
    def __call__(self, obs):
        new, key = jax.random.split(self.key)
        self.key = new if self.splits else self.key
        return jax.random.randint(key, (len(obs),), 0, 2)

if __name__ == "__main__":
    fresh, found = Memory(jnp.zeros((), jnp.bfloat16), "steps"), []
    assert act(Weights(jnp.ones(4)), jnp.ones((1, 4)), fresh).actions == 1  # before any collector
    with shmvec.make_vec("CartPole-v1", 4, 2) as envs:
        for way in {}, {"batch_size": 2}, {"in_workers": True}:
            collector = shmvec.Collector(envs, abs, seed=0, memory=fresh, **way)
            open("traces", "w").close()
            for sign in 1, -1:
                collector.policy = functools.partial(act, Weights(sign * jnp.eye(4)[2]))
                found.append(rollout := collector.collect(12))
                assert (rollout.actions == (sign * rollout.obs[:-1, :, 2] > 0)).all()
        assert os.path.getsize("traces") == 2  # once in each worker, and not in each call
        for one, other in zip(found, found[2:]):
            assert (one.obs == other.obs).all() and (one.memory.sum == other.memory.sum).all()
            assert other.memory.name == "steps" and other.extras["value"].dtype == jnp.bfloat16
        assert (found[0].memory.sum.T == np.arange(13)).all()

        values, finals = rollout.obs[..., 2], rollout.final_obs[:, 2]
        returns = rollout.advantages(jnp.asarray(values), jnp.asarray(finals))[1]
        expected = rollout.advantages(values, finals)[1]
        rows = next(rollout.minibatches(8, length=3, returns=returns, expected=expected))
        assert isinstance(rows["returns"], jax.Array) and rows["memory"].sum.shape == (8,)
        assert (rows["returns"] == rows["expected"]).all()
        assert len(shmvec.evaluate(envs, jax.jit(lambda obs: (obs[:, 2] > 0) * 1), 2)) == 2

        def run(policy):
            collector = shmvec.Collector(envs, policy, seed=0, in_workers=True)
            return np.array([collector.collect(24).actions for _ in range(2)])
        noise = run(Noisy(jax.random.key(0)))
        assert len({each.tobytes() for each in noise.transpose(0, 2, 1).reshape(8, -1)}) == 8
        assert (noise == run(Noisy(jax.random.key(0)))).all()
        with pytest.raises(shmvec.ShmvecError, match="changes policy.key"):
            run(Noisy(jax.random.PRNGKey(0)))
        with pytest.raises(shmvec.ShmvecError, match="never replaces the JAX key policy.key"):
            run(Noisy(jax.random.key(0), splits=False))

        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.Linear(4, 2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
        choose = nnx.jit(lambda model, obs: (model(obs)[:, 0] != 0) * 1)
        noise = run(lambda obs: choose(model, np.ones_like(obs)))
        assert len({each.tobytes() for each in noise.transpose(0, 2, 1).reshape(8, -1)}) == 8
        model.eval()
        assert not np.ptp(run(lambda obs: choose(model, np.ones_like(obs))))

        graph, state = nnx.split(model)
        apart = jax.jit(lambda state, obs: nnx.merge(graph, state)(obs).argmax(1))
        whole = jax.jit(lambda obs: model(obs).argmax(1))
        assert (run(functools.partial(apart, state)) == run(whole)).all()

        key = jax.random.key(0)
        with pytest.raises(shmvec.ShmvecError, match="key that a jitted function captures"):
            run(jax.jit(lambda obs: jax.random.randint(key, (len(obs),), 0, 2)))

        jax.config.update("jax_enable_x64", True)
        tiny = jnp.array(1 + 1e-12)
        assert run(lambda obs: jnp.full(len(obs), (tiny > 1) * 1)).all()
    with shmvec.make_vec("Pendulum-v1", 2, 0) as envs:
        policy = lambda obs: jnp.ones((len(obs), 1), jnp.bfloat16)
        policies = policy, lambda obs: np.ones((2, 1), "f4")
        runs = [shmvec.Collector(envs, each, seed=0).collect(2) for each in policies]
        assert (runs[0].obs == runs[1].obs).all()
    from tools import reference
    reference.check("shmvec.adapters.jax")
    print("done")
"""


def test_jax_policies():
    assert scripts.output_of(JAX) == "done"


def test_the_callers_modes_import_no_framework_in_a_worker():
    require("jax")
    with shmvec.AsyncVectorEnv(counters(1), context="spawn") as envs:
        shmvec.Collector(envs, lambda obs: [0], in_workers=True).collect(1)
        (modules,) = envs.call("run", lambda _: set(__import__("sys").modules))
    assert "numpy" in modules and modules.isdisjoint(["jax", "torch"])
