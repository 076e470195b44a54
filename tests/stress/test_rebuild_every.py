"""`rebuild_every`: new processes between episodes, against envs that are built by hand."""

import asyncio
import dataclasses
import functools
import itertools
import os
import random
import signal
import subprocess
import threading
import time

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium import spaces

import shmvec
from shmvec.wrappers import BatchWrapper, NormalizeObservation, RecordEpisodeStatistics
from tests.stress.driver import MODES
from tests.support import leaks, rebuilding
from tests.support.compare import assert_same
from tests.support.interrupts import interrupted
from tests.support.rebuilding import EPISODE, STEP, Task, assert_follows, play, tasks

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
LEAKED = []


@pytest.fixture
def quiet(caplog):
    yield
    assert not caplog.get_records("call")


@pytest.mark.usefixtures("quiet")
@pytest.mark.parametrize(
    ("mode", "options"),
    [
        *((mode, {}) for mode in MODES),
        ("SameStep", {"on_error": "restart", "step_timeout": 60}),
        slow("SameStep", {"threaded": True}),
        slow("NextStep", {"shared_memory": False, "max_concurrency": 1}),
        slow("SameStep", {"context": "forkserver"}),
    ],
)
def test_lock_step_repeats_for_a_seed_even_on_one_pool(mode, options):
    with shmvec.AsyncVectorEnv(tasks(2), autoreset_mode=mode, rebuild_every=2, **options) as envs:
        for env_id, seen in enumerate(first := play(envs, 16 if mode == "NextStep" else 12, 5)):
            assert_follows(seen, env_id, 2, 5)
        for one, other in zip(first, play(envs, 8 if mode == "NextStep" else 6, 5), strict=True):
            assert_same([x[STEP:] for x, _ in other], [x[STEP:] for x, _ in one[: len(other)]])
        assert not envs.stats().restarts.any()


@pytest.mark.usefixtures("quiet")
def test_first_k_with_calls_to_envs_in_flight():
    async def run(envs):
        envs.send_reset(seed=1)
        while min(map(len, seen)) < 11:
            await envs.ready(1)
            batch = envs.recv(1)
            (env_id,) = batch.env_ids
            seen[env_id].append((batch.obs[0], batch.infos["pid"][0]))
            if len(seen[env_id]) < 11:
                envs.send([0], [env_id])
                if env_id == 0:  # a call comes after the step before it, and so after its rebuild
                    called.append(envs.call_on(0, "pid")[0])

    seen, called = [[], [], []], []
    with shmvec.AsyncVectorEnv(tasks(3), rebuild_every=1) as envs:
        asyncio.run(run(envs))
    for env_id, own in enumerate(seen):
        assert_follows(own, env_id, 1, 1)
    assert called == [pid for _, pid in seen[0][1:]]


@pytest.mark.usefixtures("quiet")
@pytest.mark.parametrize("way", [{}, {"batch_size": 1}, {"in_workers": True}])
def test_collectors(way):
    with shmvec.AsyncVectorEnv(tasks(2), rebuild_every=2) as envs:
        rebuilding.assert_collects(envs, 2, **way)


class Frames(gymnasium.ObservationWrapper):
    observation_space = spaces.Box(-1e9, 1e9, (2048, 4), np.float64)

    def observation(self, obs):
        return np.tile(obs, (2048, 1))


class Counting(BatchWrapper):
    def __init__(self, envs):
        super().__init__(envs)
        self.rows = np.zeros(envs.num_envs)

    def process_batch(self, batch):
        self.rows[batch.env_ids] += 1
        return dataclasses.replace(batch, rewards=self.rows[batch.env_ids])


@pytest.mark.parametrize(
    "wrap", [lambda x: NormalizeObservation(RecordEpisodeStatistics(x)), Counting]
)
def test_wrappers_and_large_frames_go_on_in_the_next_worker(wrap):
    def run(**way):
        fns = [lambda task=task: Frames(Task(task, 3 + task)) for task in range(2)]
        with wrap(shmvec.AsyncVectorEnv(fns, rebuild_every=1)) as envs:
            collector = shmvec.Collector(envs, lambda obs: np.ones(len(obs), int), seed=0, **way)
            rollouts = [collector.collect(7), collector.collect(1)]
            return [y for x in rollouts for y in (x.obs.copy(), x.rewards, x.final_obs, x.scores)]

    for ours, theirs in zip(run(in_workers=True), run(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)


def test_noise_in_the_workers_repeats_for_a_seed_and_not_for_each_process():
    def run():
        with shmvec.AsyncVectorEnv(tasks(1), rebuild_every=1) as envs:
            policy = lambda obs: shmvec.Decision([0], {"noise": np.random.rand(1)})  # noqa: E731
            return shmvec.Collector(envs, policy, in_workers=True, seed=0).collect(5).extras

    assert_same(noise := run(), run())
    assert len(set(noise["noise"].ravel())) == 5


@pytest.mark.usefixtures("quiet")
def test_an_evaluation_counts_cut_episodes_and_keeps_its_seeds():
    def run(**options):
        with shmvec.AsyncVectorEnv([functools.partial(Task, 0, 9)], **options) as envs:
            return shmvec.evaluate(
                envs, lambda batch: [1], range(7), seed=4, max_steps=2, keep_steps=True
            )

    ours, plain = run(rebuild_every=3), run()
    assert [x.steps.obs[0, EPISODE] for x in ours] == [1, 2, 3, 1, 2, 3, 1]
    for one, other in zip(ours, plain, strict=True):
        assert_same(one.steps.obs[:, STEP:], other.steps.obs[:, STEP:])


@pytest.mark.parametrize("mode", ["NextStep", slow("SameStep")])
def test_a_snapshot_keeps_the_count(mode):
    def future(envs):
        return [envs.step([1, 1])[0] for _ in range(7)]

    make = functools.partial(shmvec.AsyncVectorEnv, tasks(2), autoreset_mode=mode, rebuild_every=2)
    with make() as envs, make() as other:
        envs.reset(seed=0)
        future(envs)
        state, expected = envs.snapshot(), future(envs)
        for each in (envs, other):
            each.restore(state)
            assert_same(future(each), expected)


class SeedsGlobals(Task):
    def __init__(self):
        super().__init__()
        np.random.seed(0), random.seed(0)

    def shown(self):
        return np.array([np.random.random(), random.random(), 0, self.np_random.random()]), {}


def test_what_a_factory_seeds_repeats_in_another_run_but_in_no_other_process():
    def seeded():
        (env := SeedsGlobals()).reset(seed=0)
        return env

    def run():
        with shmvec.AsyncVectorEnv([seeded], rebuild_every=1) as envs:
            return np.array([envs.reset()[0][0, [0, 1, 3]] for _ in range(3)])

    assert_same(drawn := run(), run())
    assert len(set(drawn.ravel())) == 9


def test_rebuild_tries_a_factory_again_that_has_failed(tmp_path):
    def licensed():
        assert not (tmp_path / "refused").exists(), "no licence"
        return Task()

    with shmvec.AsyncVectorEnv([licensed], rebuild_every=1) as envs:
        envs.reset()
        (tmp_path / "refused").touch()
        with pytest.raises(AssertionError, match="no licence"):
            envs.reset()
        (tmp_path / "refused").unlink()
        envs.rebuild()
        assert envs.reset()[0][0, EPISODE] == 1


def test_settings_stay_and_lost_calls_are_named_once(caplog):
    with shmvec.AsyncVectorEnv(tasks(1), rebuild_every=1) as envs:
        envs.set_attr("level", 7)
        envs.set_reset_options({"map": 1})
        envs.reset()
        envs.call("pid"), envs.get_attr("options"), envs.get_attr("spec")
        envs.reset()
        assert (envs.get_attr("level"), envs.get_attr("options")) == ((7,), ({"map": 1},))
        assert not caplog.text
        for _ in range(2):
            envs.call("set_level", 1), envs.call("level_up")
            envs.reset()
        assert caplog.text.count("call('set_level') and call('level_up') are lost") == 1


@pytest.mark.parametrize("options", [{"num_workers": 2}, {"num_workers": 0}, {"rebuild_every": 0}])
def test_what_it_refuses(options):
    with pytest.raises(ValueError, match="rebuild_every"):
        shmvec.AsyncVectorEnv(tasks(3), **{"rebuild_every": 2} | options)


class Leaky(Task):
    def step(self, action):
        LEAKED.append(np.ones(1 << 17))
        return super().step(action)


@pytest.mark.usefixtures("platform")
def test_memory_descriptors_and_processes_stay_level():
    def usage(steps):
        for _ in range(steps):
            envs.step([0])
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        megabytes = sum(x.memory_info().rss for x in family) / 2**20
        return (
            megabytes,
            len(family),
            sum(x.num_fds() for x in family[1:]) + len(leaks.descriptors()),
        )

    with shmvec.AsyncVectorEnv([functools.partial(Leaky, 0, 4)], rebuild_every=2) as envs:
        envs.reset()
        early, late = usage(15), usage(60)
    assert late[0] < early[0] + 20 and late[1:] == early[1:]


class Closing(Task):
    """It does as its task says when it is closed for a rebuild."""

    def close(self):
        if self.task == "dies" and self.episodes:
            os.kill(os.getpid(), signal.SIGKILL)
        if self.task == "lingers" and self.steps:
            time.sleep(1.2)
        if self.task == "interrupts" and self.steps:
            caller = psutil.Process(os.getppid()).parent()
            while caller.status() != psutil.STATUS_SLEEPING:  # until it waits for this
                time.sleep(0.001)
            caller.send_signal(signal.SIGINT)
            time.sleep(0.2)
        if self.task == "leaves a thread" and self.steps:
            threading.Timer(0.1, super().close).start()
            return
        if self.task == "leaves a process" and self.steps:
            script = f"sleep 0.1; printf '{self.task} ' > closed"
            self.job = subprocess.Popen(script, shell=True, cwd=self.folder)
            return
        super().close()

    def shown(self):
        return np.zeros(4), {"lock": threading.Lock()} if self.level and self.steps else {}


def test_a_crash_in_close_costs_nothing_but_a_warning(caplog):
    fns = [functools.partial(Closing, "dies", 1)]
    with shmvec.AsyncVectorEnv(fns, autoreset_mode="SameStep", rebuild_every=1) as envs:
        envs.reset()
        _, rewards, terminated, _, infos = envs.step([2])
        assert (rewards[0], terminated[0], "restarted" in infos) == (2, True, False)
        assert "during the close of env 0" in caplog.text
        envs.set_attr("task", 0)


@pytest.mark.parametrize(
    "task", [slow("lingers"), "interrupts", "leaves a thread", "leaves a process"]
)
def test_the_work_of_a_close_is_waited_for(task, tmp_path):
    fns = [functools.partial(Closing, task, 1, tmp_path)]
    with shmvec.AsyncVectorEnv(fns, rebuild_every=1, step_timeout=0.5) as envs:
        envs.reset()
        envs.step([0])
        if task == "interrupts":
            with pytest.raises(KeyboardInterrupt):
                envs.step([0])
        envs.reset()
        assert (tmp_path / "closed").read_text() == f"{task} "


@pytest.mark.parametrize("mode", MODES[:2])
def test_a_last_info_that_cannot_be_pickled_is_an_error_and_no_lost_episode(mode):
    fns = [functools.partial(Closing, 0, 1)]
    with shmvec.AsyncVectorEnv(fns, autoreset_mode=mode, rebuild_every=1) as envs:
        envs.reset()
        envs.set_attr("level", 1)
        with pytest.raises(TypeError, match="lock"):
            envs.step([0])
        envs.set_attr("level", 0)
        pid, (*_, truncated, infos) = envs.call("pid"), envs.step([0])
        assert not truncated[0] and "restarted" not in infos and envs.call("pid") != pid


@pytest.mark.slow
@pytest.mark.parametrize("in_workers", [False, True])
def test_an_interrupt_anywhere_in_it(in_workers):
    with shmvec.AsyncVectorEnv(tasks(1), autoreset_mode="SameStep", rebuild_every=1) as envs:
        collector = shmvec.Collector(envs, lambda obs: [0], in_workers=in_workers)
        for after in itertools.count(0, 67):
            collector.reset()
            rollout = collector.collect(1)
            assert rollout.obs[:, 0, EPISODE : STEP + 1].tolist() == [[1, 0], [1, 1]]
            if not interrupted(functools.partial(collector.collect, 1), after, as_a_signal=True):
                break
            assert envs.get_attr("task") == (0,)
    assert after > 300
