"""`evaluate` with torch's and JAX's policies, with games, and on uvloop."""

import asyncio
import collections
import dataclasses

import numpy as np
import pytest

import shmvec
from shmvec.wrappers import BatchWrapper
from tests.adapters import require
from tests.features.test_kept_loop import Keeping
from tests.support import scripts
from tests.support.envs import counters

torch, uvloop = require("torch"), require("uvloop")
require("pettingzoo")

from shmvec.adapters.pettingzoo import JointVectorEnv, TurnVectorEnv
from tests.adapters.games import Crowd, Table

State = collections.namedtuple("State", "hidden cell")


class InTorch(BatchWrapper):
    def process_batch(self, batch):
        return dataclasses.replace(batch, obs=torch.as_tensor(batch.obs))

    def process_actions(self, actions, env_ids):
        return actions.numpy()


@pytest.mark.parametrize("wrap", [InTorch, lambda envs: envs])
@pytest.mark.parametrize(("chunk", "calls"), [(None, [0, 1, 2, 3, 4]), (2, [0, 0, 1, 1, 2])])
def test_a_recurrent_policy_in_torch(chunk, calls, wrap):
    def policy(obs, memory):
        value = memory.hidden * weight
        actions = memory.cell[:, None] + torch.tensor([0, 10]) if chunk else memory.cell
        return shmvec.Decision(actions, {"value": value}, State(value + 1, memory.cell + 1))

    weight = torch.ones(2, dtype=torch.bfloat16, requires_grad=True)
    fresh = State(torch.zeros(2, dtype=torch.bfloat16), torch.tensor(0))
    with wrap(shmvec.AsyncVectorEnv(counters(3), num_workers=0)) as envs:
        results = shmvec.evaluate(envs, policy, 7, memory=fresh, chunk=chunk, keep_steps=True)
        with pytest.raises(TypeError, match="cannot be a key"):
            shmvec.evaluate(envs, policy, torch.zeros(2), group_by=lambda sample: sample)
    for each in results:
        value = each.steps.extras["value"]
        assert each.steps.rewards.tolist() == ([0, 10, 1, 11, 2] if chunk else calls)
        assert value.dtype == torch.bfloat16 and value[:, 0].tolist() == calls


def test_a_jitted_policy():
    code = """
        import jax, jax.numpy as jnp, shmvec
        from tests.support.envs import counters

        @jax.jit
        def policy(obs, memory):
            actions = memory["calls"][:, None] + jnp.array([0, 10])
            extras = dict(value=obs[:, 2].astype(jnp.bfloat16))
            return shmvec.Decision(actions, extras, dict(calls=memory["calls"] + 1))

        with shmvec.AsyncVectorEnv(counters(2), num_workers=0) as envs:
            options = dict(memory=dict(calls=jnp.int32(0)), chunk=2, keep_steps=True)
            steps = shmvec.evaluate(envs, policy, 4, **options)[3].steps
        print(steps.actions.tolist(), steps.extras["value"].dtype, *map(int, steps.extras["value"]))
    """
    assert scripts.output_of(code, JAX_PLATFORMS="cpu") == "[0, 10, 1, 11, 2] bfloat16 0 0 2 2 4"


@pytest.mark.parametrize(("kind", "game"), [(TurnVectorEnv, Table), (JointVectorEnv, Crowd)])
def test_chunks_play_a_game_as_single_steps_do(kind, game):
    def batched(pick, space):
        if hasattr(space, "spaces"):
            return {agent: batched(pick, each) for agent, each in space.items()}
        return pick(np.array([space.seed(x) and space.sample() for x in (1, 2, 3)]))

    def by_step(obs, turn):
        actions = batched(lambda three: three[turn % 3], envs.single_action_space)
        return shmvec.Decision(actions, memory=turn + 1)

    def by_chunk(batch):
        return batched(lambda three: [three] * len(batch.env_ids), envs.single_action_space)

    with kind([game] * 3, num_workers=0) as envs:
        expected = shmvec.evaluate(envs, by_step, 8, memory=0)
        results = shmvec.evaluate(envs, by_chunk, 8, chunk=3, policy_input="batch", keep_steps=True)
    assert max(each.length for each in results) > 3
    for one, other in zip(results, expected, strict=True):
        assert one.episode_return.tolist() == other.episode_return.tolist()
        assert one.length == other.length == len(one.steps)


class TestKeepingOnUvloop(Keeping):
    @pytest.fixture(autouse=True, scope="class")
    @classmethod
    def on_uvloop(cls):
        uvloop.new_event_loop().close()  # libuv keeps a pipe from its first loop on
        asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
        yield
        asyncio.set_event_loop_policy(None)
