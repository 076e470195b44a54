import asyncio
import contextlib
import functools
import itertools

import pytest

import shmvec
from shmvec.wrappers import RecordTransitions
from tests.stress.driver import MODES, SHAPES, Driver
from tests.support import leaks, scripts
from tests.support.envs import GATE, KILL, NAP, Faulty, Gate, counters
from tests.support.interrupts import interrupted

QUICK = [("restarts", "SameStep"), ("threads", "NextStep")]
SLOW = [(shape, mode) for shape in SHAPES for mode in MODES if "rebuild_every" not in SHAPES[shape]]


@pytest.mark.filterwarnings(
    "ignore:These envs spend",
    "ignore:this run will not go on exactly",
    "ignore:When the pool closed",
)
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")  # after an interrupt
@pytest.mark.parametrize(
    ("shape", "mode", "turns"),
    [
        *[(shape, mode, 900) for shape, mode in QUICK],
        *[pytest.param(x, mode, 1500, marks=pytest.mark.slow) for x, mode in SLOW],
        pytest.param("new processes and restarts", "SameStep", 900, marks=pytest.mark.slow),
    ],
)
def test_any_mix_of_calls_faults_and_interrupts(shape, mode, turns):
    counts = Driver([turns, MODES.index(mode)], autoreset_mode=mode, **SHAPES[shape]).run(turns)
    assert counts["rows"] > 500 and counts["transitions"] > 100
    assert counts["errors"] and counts["interrupts"] and (counts["episodes"] or mode == "Disabled")


@pytest.mark.slow
def test_a_recorder_can_be_emptied_wherever_its_first_step_is_interrupted():
    with shmvec.AsyncVectorEnv(counters(2), num_workers=1) as inner:
        for after in itertools.count():
            envs = RecordTransitions(inner)
            envs.reset()
            step = functools.partial(envs.step, [1, 2], extras={"logp": [3, 4]})
            if not interrupted(step, after, as_a_signal=True):
                break
            steps = envs.take()
            assert steps.actions.tolist() in ([], [1, 2]) and len(steps.obs) == len(steps)
    assert after > 100


def test_first_after_a_collector_restores_the_envs_alone():
    def policy(batch):
        return shmvec.Decision([0, 0], {"first": batch.first})

    with shmvec.AsyncVectorEnv(counters(2), num_workers=0) as envs:
        envs.reset()
        envs.send([0], [1])
        envs.recv()
        collector = shmvec.Collector(envs, policy, policy_input="batch")
        collector.restore(envs.snapshot())
        assert collector.collect(1).extras["first"].tolist() == [[True, False]]


def test_a_snapshot_has_the_latest_info_of_an_env_whose_worker_died():
    with shmvec.AsyncVectorEnv(counters(2, Faulty), num_workers=1, on_error="restart") as envs:
        envs.reset()
        envs.step([1, 1])
        envs.send([KILL], [1])
        envs.recv()
        assert "steps" in envs.restore(envs.snapshot([0]), [0])[1]


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_an_interrupted_rollout_in_the_workers_leaks_nothing(workers):
    code = f"""
    import gc, itertools
    import shmvec
    from tests.support import leaks
    from tests.support.envs import counters
    from tests.support.interrupts import interrupted

    # A file for so small a rollout too. To claim a large one takes thousands of bytecodes more.
    shmvec._features.collect.in_workers._WORTH_A_MAPPING_BYTES = 0
    with shmvec.AsyncVectorEnv(counters(2), num_workers={workers}) as envs:
        collector = shmvec.Collector(envs, lambda obs: [0] * len(obs), in_workers=True)
        collector.collect(1)
        before = len(leaks.descriptors()), len(leaks.segments())
        for after in itertools.count():
            collector.reset()
            if not interrupted(lambda: collector.collect(1), after, as_a_signal=True):
                break
        gc.collect()
        print(len(leaks.descriptors()) - before[0], len(leaks.segments()) - before[1])"""
    assert scripts.output_of(code) == "0 0"


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_an_interrupted_ready_leaks_nothing_and_leaves_its_loop_usable(tmp_path):
    async def wait(envs):
        """Return whether an interrupt came."""
        try:
            await envs.ready(1)
        except KeyboardInterrupt:
            return True

    async def wait_briefly(envs):
        task = asyncio.create_task(wait(envs))
        await asyncio.sleep(0.002)
        task.cancel()
        came.extend(x is True for x in await asyncio.gather(task, return_exceptions=True))

    gate = Gate(tmp_path)
    envs = shmvec.AsyncVectorEnv(counters(1, Faulty, gate=gate.path), num_workers=1)
    with envs, contextlib.closing(loop := asyncio.new_event_loop()):
        envs.reset()
        envs.send([GATE])
        before, came = leaks.descriptors(), []
        for after in range(150):
            interrupted(lambda: loop.run_until_complete(wait_briefly(envs)), after, True)
        assert sum(came) > 30 and not came[-1] and leaks.descriptors() == before
        gate.open()
        envs.reset()
        envs.send([NAP])
        loop.run_until_complete(envs.ready(1))
        assert envs.recv().rewards.tolist() == [NAP]
