"""`stats`, and calls to some envs."""

import re
import time
from pathlib import Path

import numpy as np
import pytest

import shmvec
from shmvec.wrappers import NormalizeObservation
from tests.support.envs import GATE, RAISE, Counter, Faulty, Gate, counters

pytestmark = pytest.mark.filterwarnings("ignore:These envs spend")


def work(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


class Costs(Counter):
    def __init__(self, step=0.0, reset=0.0, length=999, spend=work):
        super().__init__(length=length)
        self.step_cost, self.reset_cost, self.spend = step, reset, spend

    def step(self, action):
        self.spend(self.step_cost)
        return super().step(action)

    def reset(self, **kwargs):
        self.spend(self.reset_cost)
        return super().reset(**kwargs)


@pytest.mark.parametrize(
    ("envs", "thinking", "verdict"),
    [
        ([{}] * 4, 0.01, "trainer is the bottleneck.*num_envs"),
        ([{"step": 0.0005}] * 3 + [{"step": 0.01}], 0, "Env 3 is a straggler.*recv"),
        ([{"reset": 0.005, "length": 2}] * 4, 0, "Resets dominate"),
        ([{"step": 0.003, "spend": time.sleep}] * 4, 0, "mostly wait.*threaded=True"),
        ([{"step": 0.005}] * 2 + [{"step": 0.0002}] * 2, 0, "unevenly loaded: worker 0"),
    ],
)
@pytest.mark.alone
def test_each_verdict(envs, thinking, verdict):
    factories = [lambda costs=costs: Costs(**costs) for costs in envs]
    with shmvec.AsyncVectorEnv(factories, num_workers=2) as pool:
        pool.reset()
        for _ in range(20):
            pool.step(np.zeros(4, int))
            time.sleep(thinking)
        assert re.search(verdict, str(pool.stats()))


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize(
    "options",
    [{"num_workers": 2}, {"num_workers": 0}, {"shared_memory": False}, {"threaded": True}],
    ids=str,
)
@pytest.mark.alone
def test_counts_and_times(options, mode):
    def factories(at):
        return lambda: Costs(0.002 * at, 0.02, 3, time.sleep)

    pool = shmvec.AsyncVectorEnv(map(factories, range(3)), autoreset_mode=mode, **options)
    with NormalizeObservation(pool) as envs:
        envs.reset()
        for _ in range(8):
            envs.step(np.zeros(3, int))
        stats = envs.stats(reset=True)
        assert stats.steps.tolist() == [6 if mode == "NextStep" else 8] * 3
        assert stats.step_seconds[2] >= 0.004 and stats.step_seconds[0] < 0.004
        assert (stats.slowest_seconds >= stats.reset_seconds).all() and stats.reset_seconds[
            0
        ] > 0.019
        assert stats.pids[stats.worker_of].tolist() == list(envs.call("pid"))
        assert stats.busy.max() > 0.3 and 0.3 < stats.waiting <= 1
        fresh = envs.stats()
        assert not (fresh.steps.any() or fresh.slowest_seconds.any() or fresh.busy.any())


def test_restarts_are_counted_and_workers_have_names():
    with shmvec.AsyncVectorEnv(counters(2, Faulty), num_workers=2, on_error="restart") as envs:
        envs.reset()
        envs.step(np.array([0, RAISE]))
        stats = envs.stats()
        assert (stats.restarts.tolist(), stats.steps.tolist()) == ([0, 1], [1, 1])
        assert Path(f"/proc/{stats.pids[1]}/comm").read_text() == "shmvec-w1\n"


def test_calls_to_some_envs_wait_for_no_other_worker(tmp_path):
    gate = Gate(tmp_path)
    with shmvec.AsyncVectorEnv(counters(4, Faulty, gate=gate.path), num_workers=2) as envs:
        envs.send([GATE, 1], [1, 0])
        envs.set_attr("length", [8, 9], [3, 2])
        assert envs.get_attr("length", [2, 3, 2]) == (9, 8, 9)
        assert envs.call_on(3, "run", lambda env, more: env.name + more, 10) == (13,)
        assert envs.in_flight.tolist() == [0, 1] and envs.stats().steps.sum() == 0
        with pytest.raises(ValueError, match="unknown env 4"):
            envs.get_attr("length", [4])
        with pytest.raises(AttributeError) as caught:
            envs.get_attr("nothing", [3])
        assert caught.value.env_ids == (3,)
        gate.open()
