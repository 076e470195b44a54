import pytest

import shmvec
from tests.stress.driver import MODES, SHAPES, Driver
from tests.support.envs import counters

QUICK = {("workers", "NextStep"), ("restarts", "SameStep"), ("threads", "NextStep")}


@pytest.mark.filterwarnings("ignore:These envs spend", "ignore:When the pool closed")
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")  # after an interrupt
@pytest.mark.parametrize(
    ("shape", "mode"),
    [
        pytest.param(shape, mode, marks=() if (shape, mode) in QUICK else pytest.mark.slow)
        for shape in SHAPES
        for mode in MODES
    ],
)
def test_any_mix_of_calls_faults_and_interrupts(shape, mode):
    counts = Driver(MODES.index(mode), autoreset_mode=mode, **SHAPES[shape]).run(1500)
    assert counts["rows"] > 500 and counts["transitions"] > 100
    assert counts["errors"] and counts["interrupts"] and (counts["episodes"] or mode == "Disabled")


@pytest.mark.xfail(strict=True, reason="a collector takes no restored row for an episode's first")
def test_first_after_a_collector_restores_the_envs_alone():
    """The one value that the driver leaves out."""

    def policy(batch):
        return shmvec.Decision([0, 0], {"first": batch.first})

    with shmvec.AsyncVectorEnv(counters(2), num_workers=0) as envs:
        envs.reset()
        envs.send([0], [1])
        envs.recv()
        collector = shmvec.Collector(envs, policy, policy_input="batch")
        collector.restore(envs.snapshot())
        assert collector.collect(1).extras["first"].tolist() == [[True, False]]
