"""on_error="restart": training goes on."""

import os
import signal
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
from gymnasium import spaces

import shmvec
from tests.support import leaks
from tests.support.compare import assert_same
from tests.support.envs import (
    GATE,
    HANG,
    KILL,
    RAISE,
    Faulty,
    Frames,
    Gate,
    Sampler,
    counters,
    misbehave,
)

LOST = {RAISE: [2], KILL: [2, 3], HANG: [2, 3]}
pytestmark = pytest.mark.usefixtures("both_forms_of_actions")


def pool(factories=None, **options):
    options = {"num_workers": 2, "context": "fork", "on_error": "restart"} | options
    return shmvec.AsyncVectorEnv(factories or counters(4, Faulty, length=9), **options)


@pytest.mark.parametrize("fault", LOST)
@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_lost_episodes_in_every_mode(fault, mode, caplog):
    lost = np.isin(range(4), LOST[fault])
    with pool(autoreset_mode=mode, step_timeout=0.4) as envs:
        envs.reset(seed=0)
        last = envs.step([1, 2, 3, 4])[0]
        obs, rewards, terminated, truncated, infos = envs.step(np.array([5, 5, fault, 5]))
        assert truncated.tolist() == infos["restarted"].tolist() == lost.tolist()
        assert not terminated.any()
        assert rewards.tolist() == np.where(lost, 0, 5).tolist()
        assert (obs[~lost, 2] == 2).all()
        final = np.stack(infos["final_obs"][lost]) if mode == "SameStep" else obs[lost]
        assert_same(final, last[lost])
        if mode == "NextStep":
            obs, *_, infos = envs.step([0] * 4)
        if mode == "Disabled":
            obs, infos = envs.reset(options={"reset_mask": lost})
        assert obs[lost, 1:3].tolist() == [[1, 0]] * lost.sum()
        assert "restarted" not in envs.step([0] * 4)[4]
    (record,) = caplog.records
    assert {RAISE: "simulator broke", KILL: "SIGKILL", HANG: "step_timeout"}[
        fault
    ] in record.message


def test_other_workers_keep_running_in_first_k_during_a_rebuild(tmp_path):
    gate = Gate(tmp_path)

    def slow_to_rebuild():
        if Path("built").exists():
            misbehave(GATE, gate.path)
        Path("built").touch()
        return Faulty(1)

    with pool([lambda: Faulty(0, length=999), slow_to_rebuild]) as envs:
        envs.reset()
        envs.send([KILL], [1])
        assert len(envs.recv(1, timeout=0.2).env_ids) == 0
        for step in range(1, 200):
            envs.send([0], [0])
            assert envs.recv(1).obs[0, [0, 2]].tolist() == [0, step]
        gate.open()
        batch = envs.recv()
        assert (batch.env_ids[0], batch.truncated[0], batch.first[0]) == (1, True, False)
        envs.send([0], [1])
        assert envs.recv().first[0]


def test_a_death_while_idle_loses_only_running_episodes(platform):
    factories = [lambda: Faulty(0, length=1), lambda: Faulty(1, length=9)]
    with pool(factories, num_workers=1) as envs:
        envs.reset()
        envs.step([1, 1])
        os.kill(envs.call("pid")[0], signal.SIGKILL)
        obs, _, _, truncated, infos = envs.step([1, 1])
        assert truncated.tolist() == infos["restarted"].tolist() == [False, True]
        assert obs[:, 2].tolist() == [0, 1]


def test_seeds_are_fresh_and_reproducible_and_attributes_return():
    def run(seed):
        seeds = []
        with pool() as envs:
            envs.set_attr("length", [50, 51, 52, 53])
            envs.reset(seed=seed)
            for fault in (KILL, RAISE):
                envs.step([0, 0, fault, 0])
                envs.step([0] * 4)
                seeds += envs.get_attr("seeds")[2]
            assert envs.get_attr("length") == (50, 51, 52, 53)
        return seeds

    assert run(0) == run(0)
    assert len({*run(0), *run(1), 2, 3}) == 6


def test_an_attribute_survives_a_death_right_after_it_was_set():
    class Fragile(Faulty):
        level = 0

        def __setattr__(self, name, value):
            if name == "level" and self.name == 1:  # keeps the call open until env 0 is back
                Path(self.gate).read_bytes()
            if name == "level" and self.name == 0 and not Path("died").exists():
                Path("died").touch()
                threading.Timer(0.1, misbehave, [KILL]).start()
            super().__setattr__(name, value)

    gate = Gate(".")

    def first():
        if Path("died").exists():
            gate.open()
        return Fragile(0)

    with pool([first, lambda: Fragile(1, gate.path)]) as envs:
        envs.set_attr("level", 5)
        assert envs.get_attr("level") == (5, 5)


def test_a_crashed_reset_is_run_again_with_its_own_seed():
    class CrashesOnce(Faulty):
        def reset(self, **kwargs):
            if self.name == 3 and not Path("crashed").exists():
                Path("crashed").touch()
                misbehave(KILL)
            return super().reset(**kwargs)

    with pool(counters(4, CrashesOnce)) as envs:
        assert "restarted" not in envs.reset(seed=10)[1]
        assert envs.get_attr("seeds") == ([10], [11], [12], [13])


def test_the_last_good_observation_survives_the_callers_edits():
    with pool(counters(2, Frames)) as envs:
        envs.reset()
        envs.step([0, 0])[0][...] = 99
        os.kill(envs.call("pid")[1], signal.SIGKILL)
        assert envs.step([0, 0])[0][:, 0, 0, 0].tolist() == [2, 1]


def test_the_last_good_observation_of_a_mixed_space():
    space = spaces.Dict(text=spaces.Text(9), number=spaces.Discrete(99), box=spaces.Box(0, 1, (2,)))
    with pool([lambda: Sampler(space)] * 2, num_workers=1) as envs:
        last = envs.reset(seed=0)[0]
        os.kill(worker_pid(), signal.SIGKILL)
        assert_same(envs.step([0, 0])[0], last)


def worker_pid():
    (worker,) = [each for each in leaks.live_descendants() if each.ppid() != os.getpid()]
    return worker.pid


@pytest.mark.parametrize("context", [None, "fork", "forkserver", "spawn"])
@pytest.mark.slow
def test_the_template_is_replaced_too(context):
    with pool(context=context) as envs:
        envs.reset()
        pids = envs.call("pid")
        psutil.Process(pids[0]).parent().kill()
        leaks.wait_until_gone(pids, 5)
        assert envs.step([0] * 4)[4]["restarted"].all()
        assert envs.step([0] * 4)[0][:, 2].tolist() == [0] * 4


@pytest.mark.parametrize(
    ("fault", "kind"), [(RAISE, ZeroDivisionError), (KILL, shmvec.WorkerDiedError)]
)
@pytest.mark.parametrize("where", ["step", "reset", "rebuild"])
def test_repeated_failure_stops_with_the_original_error(fault, kind, where):
    def factory():
        if where == "rebuild" and Path("built").exists():
            misbehave(fault)
        Path("built").touch()
        return Faulty(1)

    with pool([Faulty, factory]) as envs, pytest.raises(kind) as caught:
        envs.reset(options={"who": 1, "do": fault} if where == "reset" else None)
        for _ in range(20):
            envs.step([0, fault])
    assert "gave up" in " ".join(caught.value.__notes__)


def test_failures_with_progress_between_them_never_stop():
    with pool(num_workers=0) as envs:
        envs.reset()
        for _ in range(20):
            assert envs.step([0, 0, RAISE, 0])[3][2]
            envs.step([0] * 4)
            assert envs.step([0, 0, 7, 0])[1][2] == 7


def test_a_step_before_any_reset_still_raises():
    with pool() as envs, pytest.raises(ZeroDivisionError):
        envs.step([0, 0, RAISE, 0])
