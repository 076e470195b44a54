"""One env's fault takes that env's row, and no other."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from gymnasium import spaces

import shmvec
from shmvec.wrappers import NormalizeObservation, RecordEpisodeStatistics
from tests.support import leaks, scripts
from tests.support.envs import HANG, KILL, RAISE, Counter, Faulty, Frames, counters, misbehave

NAN, CLASH, UNREADABLE, UNPICKLABLE = range(801, 805)


class Unreadable:
    def __reduce__(self):
        return int, ("no number",)


class Spoils(Faulty):
    def step(self, action):
        obs, *middle, _ = super().step(action)
        infos = {CLASH: {"x": "a", "_x": "b"}, UNREADABLE: {"x": Unreadable()}}
        info = (infos | {UNPICKLABLE: {"x": (each for each in ())}}).get(action, {})
        return obs * (np.nan if action == NAN else 1), *middle, info


@pytest.mark.parametrize("fault", [NAN, CLASH, UNREADABLE, UNPICKLABLE, RAISE])
def test_a_bad_row_in_first_k_is_named_and_loses_no_other(fault):
    inner = shmvec.AsyncVectorEnv(counters(4, Spoils), num_workers=2)
    with RecordEpisodeStatistics(NormalizeObservation(inner)) as envs:
        envs.reset()
        envs.send(np.array([1, fault, 3, fault]))
        envs.get_attr("name")  # so that all four are in
        with pytest.raises((ValueError, TypeError, ZeroDivisionError)) as caught:
            envs.recv()
        assert (sorted(caught.value.env_ids), envs.in_flight.tolist()) == ([1, 3], [0, 2])
        with pytest.raises(ValueError, match="in flight"):
            envs.send([0], [0])
        assert sorted([*envs.recv(1).rewards, *envs.recv().rewards]) == [1, 3]


def test_an_episode_with_a_lost_step_is_left_out_of_the_statistics():
    with RecordEpisodeStatistics(shmvec.AsyncVectorEnv(counters(2, Spoils, length=2))) as envs:
        envs.reset()
        with pytest.raises(ValueError, match="3 actions"):
            envs.step([1, 1, 1])  # a refusal loses nothing
        for _ in range(3):
            envs.step([1, 1])
        with pytest.raises(TypeError, match="pickled"):
            envs.step([5, UNPICKLABLE])
        for _ in range(4):
            envs.step([2, 2])
        assert list(envs.return_queue) == [2, 2, 4, 4]


@pytest.mark.parametrize("first_k", [False, True])
def test_every_env_that_hangs_or_raises_is_named(first_k):
    with shmvec.AsyncVectorEnv(counters(4, Faulty), num_workers=4, step_timeout=0.2) as envs:
        envs.reset()
        actions, named, delivered = np.array([HANG, HANG, RAISE, 1]), set(), []
        if first_k:
            envs.send(actions)
        while len(named) < 3:
            with pytest.raises((shmvec.StepTimeoutError, ZeroDivisionError)) as caught:
                envs.recv() if first_k else envs.step(actions)
            named.update(caught.value.env_ids)
        delivered = envs.recv().env_ids.tolist() if first_k else [3]
        assert (named, delivered) == ({0, 1, 2}, [3])


@pytest.mark.parametrize("fault", [RAISE, KILL, HANG])
def test_a_crash_in_a_same_step_reset_keeps_the_finished_step(fault):
    class Fragile(Counter):
        def reset(self, **kwargs):
            if self.steps:
                misbehave(fault)
            return super().reset(**kwargs)

    options = {"autoreset_mode": "SameStep", "on_error": "restart", "step_timeout": 0.3}
    with shmvec.AsyncVectorEnv(counters(1, Fragile, length=1), **options) as envs:
        envs.reset()
        for action in range(1, 3 if fault == HANG else 9):
            obs, rewards, terminated, truncated, infos = envs.step(np.array([action]))
            assert (rewards[0], terminated[0], truncated[0]) == (action, True, False)
            assert (infos["final_obs"][0][2:].tolist(), obs[0, 2]) == ([1, action], 0)
            assert "restarted" not in infos


class Slow:
    def __reduce__(self):
        return time.sleep, (0.6,)


def test_moving_an_action_does_not_count_towards_the_timeout():
    class Ignores(Counter):
        def step(self, action):
            return super().step(0)

    with shmvec.AsyncVectorEnv([Ignores], step_timeout=0.2) as envs:
        envs.reset()
        assert envs.step([Slow()])[0][0, 2] == 1


@pytest.mark.slow
def test_a_suspended_job_is_no_hang():
    code = """
    import numpy, shmvec, sys, time
    from tests.support.envs import Counter
    class Works(Counter):
        def step(self, action):
            print("now", flush=True)
            for _ in range(30):
                time.sleep(0.01)
            return super().step(action)
    envs = shmvec.AsyncVectorEnv([Works], step_timeout=1)
    envs.reset()
    print(envs.step(numpy.array([7]))[1][0])
    """
    with scripts.start(code) as script:
        script.stdout.readline()
        job = [psutil.Process(script.pid), *psutil.Process(script.pid).children(recursive=True)]
        for act in (psutil.Process.suspend, lambda _: time.sleep(0.5), psutil.Process.resume):
            list(map(act, job))
        assert script.communicate(timeout=30) == ("7.0\n", "")


def test_a_killed_template_leaves_no_simulator(platform):
    def start(env):
        env.simulator = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(99)"])
        return env.simulator.pid

    with shmvec.AsyncVectorEnv(counters(2), num_workers=2) as envs:
        simulators = envs.call("run", start)
        psutil.Process(envs.call("pid")[0]).parent().kill()
        assert not leaks.wait_until_gone(simulators, 3)


@pytest.mark.parametrize("context", ["fork", "forkserver"])
def test_a_caller_with_closed_standard_streams(context):
    code = f"""
    import os, pathlib, numpy, shmvec
    from tests.support.envs import Counter
    class Talks(Counter):
        def step(self, action):
            os.write(1, bytes(5000)), os.write(2, bytes(5000))
            return super().step(action)
    os.closerange(0, 3)
    with shmvec.AsyncVectorEnv([Talks] * 2, context={context!r}) as envs:
        envs.reset()
        sums = [envs.step(numpy.array([1, 2]))[1].sum().item() for _ in range(4)]
        pathlib.Path("steps").write_text(str(sums))
    """
    scripts.output_of(code)
    assert Path("steps").read_text() == "[3.0, 3.0, 3.0, 3.0]"


def test_a_batch_that_outlives_its_pool_is_not_shared_with_a_fork():
    with shmvec.AsyncVectorEnv(counters(4, Frames)) as envs:
        obs = envs.reset()[0]
    if (child := os.fork()) == 0:
        obs += 7
        os._exit(0)
    os.waitpid(child, 0)
    assert not obs.any()


def test_a_refused_step_does_not_shorten_a_views_life():
    with shmvec.AsyncVectorEnv(counters(2), copy=False) as envs:
        envs.reset()
        view = envs.step([1, 1])[0]
        with pytest.raises(TypeError):
            envs.step([(each for each in ())] * 2)
        envs.step([2, 2])
        assert view[:, 3].tolist() == [1, 1]


@pytest.mark.parametrize("size", [4, 50_000])
def test_a_masked_reset_repeats_each_envs_own_observation(size):
    class OneBuffer(Counter):
        observation_space = spaces.Box(0, 99, (size,), np.float64)
        buffer = np.zeros(size)

        def observe(self, action):
            self.buffer[:] = action
            return self.buffer

    with shmvec.AsyncVectorEnv(counters(3, OneBuffer), num_workers=1) as envs:
        envs.reset()
        envs.step(np.array([1, 2, 3]))
        for _ in range(2):
            obs = envs.reset(options={"reset_mask": np.array([False, True, False])})[0]
            assert obs[:, -1].tolist() == [1, 0, 3]
