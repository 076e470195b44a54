"""`ready`, async policies and `evaluate_async`."""

import asyncio
import functools
from functools import partial

import pytest
from gymnasium import error
from gymnasium.vector import SyncVectorEnv

import shmvec
from shmvec.wrappers import FiniteEpisodes, NormalizeObservation
from tests.features.test_finite import MODES, pool, zeros
from tests.support.envs import GATE, HANG, KILL, Counter, Faulty, Gate, counters


def in_a_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run


async def turns(count=20):
    for _ in range(count):
        await asyncio.sleep(0)


async def async_zeros(obs):
    assert len(obs) == 1
    await asyncio.sleep(0)
    return zeros(obs)


@pytest.mark.parametrize(
    "options", [{"num_workers": 2}, {"num_workers": 0, "threaded": True}], ids=str
)
@in_a_loop
async def test_ready_waits_beside_other_tasks_and_a_cancel_loses_nothing(options, tmp_path):
    gate = Gate(tmp_path)
    envs = shmvec.AsyncVectorEnv(counters(2, Faulty, gate=gate.path), **options)
    with NormalizeObservation(envs) as envs:
        envs.reset()
        envs.send([GATE], [0])
        one, both = (asyncio.create_task(envs.ready(k)) for k in (1, 2))
        await turns()
        assert not one.done()
        envs.send([5], [1])
        await one
        both.cancel()
        again = asyncio.create_task(envs.ready(2))
        await turns()
        assert envs.get_attr("steps", [1]) == (1,) and not again.done()
        gate.open()
        await again
        assert envs.recv(2, timeout=0).rewards.tolist() == [5, GATE]
        with pytest.raises(error.NoAsyncCallError, match="no other task"):
            await envs.ready()
        pending = asyncio.create_task(envs.ready())
        await turns()
    with pytest.raises(error.ClosedEnvironmentError):
        await pending


@pytest.mark.parametrize(
    ("what", "kind"), [(KILL, shmvec.WorkerDiedError), (HANG, shmvec.StepTimeoutError)]
)
@in_a_loop
async def test_ready_ends_at_a_fault(what, kind):
    with shmvec.AsyncVectorEnv([Faulty], step_timeout=0.3) as envs:
        envs.reset()
        envs.send([what])
        with pytest.raises(kind):
            await envs.ready()
            envs.recv(1, timeout=0)


@pytest.mark.parametrize("mode", MODES)
@in_a_loop
async def test_after_ready_recv_has_its_rows_at_once(mode):
    with FiniteEpisodes(pool(3, autoreset_mode=mode), range(12)) as envs:
        envs.send_reset()
        while not envs.exhausted or len(envs.in_flight):
            await envs.ready(2)
            expected = min(2, len(envs.in_flight))
            batch = envs.recv(2, timeout=0)
            assert len(batch.env_ids) == expected
            envs.send(zeros(batch.env_ids), batch.env_ids)
        assert [each.episode_return for each in envs.results] == [
            s * (1 + s % 4) for s in range(12)
        ]
    shard = partial(SyncVectorEnv, [Counter] * 2, autoreset_mode=mode)
    with shmvec.ShardedVectorEnv([shard] * 3) as envs:
        envs.send_reset()
        await envs.ready(3)
        assert len(envs.recv(3, timeout=0).env_ids) == 4


class Agent:
    async def __call__(self, obs):
        return await async_zeros(obs)


@pytest.mark.parametrize("policy", [async_zeros, Agent(), lambda obs: async_zeros(obs)])
def test_any_kind_of_async_policy_gives_the_plain_results(policy):
    told = []

    async def tell(result):
        await asyncio.sleep(0)
        told.append(result)

    with pool(3) as envs:
        expected = shmvec.evaluate(envs, zeros, range(9), seed=1)
        assert shmvec.evaluate(envs, policy, range(9), seed=1) == expected
        for each in (policy, zeros):
            run = shmvec.evaluate_async(envs, each, range(9), seed=1, on_result=tell)
            assert asyncio.run(run) == expected == sorted(told, key=lambda result: result.index)
            told.clear()


@in_a_loop
async def test_a_slow_answer_holds_up_no_other_episode():
    others_are_done, order = asyncio.Event(), []

    async def policy(batch):
        if batch.infos["sample_index"][0] == 0:
            await others_are_done.wait()
        return zeros(batch.obs)

    def on_result(result):
        order.append(result.index)
        if len(order) == 19:
            others_are_done.set()

    with pool(2) as envs:
        await shmvec.evaluate_async(
            envs, policy, range(20), policy_input="batch", on_result=on_result
        )
        with pytest.raises(RuntimeError, match="evaluate_async"):
            shmvec.evaluate(envs, async_zeros, range(2))
    assert order == [*range(1, 20), 0]


def test_a_policys_error_fails_one_sample_only_if_the_policy_is_async():
    def plain(obs):
        if [6, 2] in obs.tolist():
            raise ConnectionError("the server said no")
        return zeros(obs)

    async def policy(obs):
        return plain(obs)

    with pool(3) as envs:
        results = shmvec.evaluate(envs, policy, range(9), on_failure="record", keep_steps=True)
        for each, on_failure in [(plain, "record"), (policy, "raise")]:
            with pytest.raises(ConnectionError) as caught:
                shmvec.evaluate(envs, each, range(9), on_failure=on_failure)
            assert 3 <= len(caught.value.results) < 9
    assert [each.index for each in results if each.error] == [6]
    failed = results[6]
    assert "the server said no" in failed.error and (failed.length, failed.attempts) == (1, 1)
    assert (failed.failed_step[0].tolist(), failed.failed_step[1]) == ([6, 2], None)


@in_a_loop
async def test_after_a_cancel_the_same_call_resumes_while_an_env_is_still_at_work(tmp_path):
    class Held(Counter):
        def reset(self, *, seed=None, options=None):
            self.name = options["sample"]
            return super().reset()

        def step(self, action):
            if self.name == 1 and not (tmp_path / "passed").exists():
                (tmp_path / "gate").read_bytes()
            return super().step(action)

    def on_result(result):
        told.append(result.index)
        if len(told) == 4:
            first.cancel()

    gate, told = Gate(tmp_path), []
    with shmvec.AsyncVectorEnv([Held] * 2, num_workers=2) as envs:
        call = partial(
            shmvec.evaluate_async, envs, async_zeros, range(8), log="log", on_result=on_result
        )
        first = asyncio.create_task(call())
        await asyncio.wait([first])
        assert first.cancelled() and [each.index for each in shmvec.read_log("log")] == told
        second = asyncio.create_task(call())
        await turns()  # the loop runs, though the pool cannot begin yet
        (tmp_path / "passed").touch()
        gate.open()
        results = await second
    assert sorted(told) == list(range(8)) and results[1].attempts == 2
    assert asyncio.all_tasks() == {asyncio.current_task()}
