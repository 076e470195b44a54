"""`rebuild`: new envs in a live pool."""

import functools
import itertools
import os
import signal
import threading

import gymnasium
import numpy as np
import pytest
from gymnasium import error, spaces
from gymnasium.vector import SyncVectorEnv

import shmvec
from shmvec.wrappers import RecordEpisodeStatistics, RecordTransitions
from tests.support import scripts
from tests.support.compare import assert_same
from tests.support.envs import GATE, HANG, Faulty, Gate
from tests.support.interrupts import interrupted
from tests.support.rebuilding import EPISODE, STEP, TASK, Task, episodes_of, tasks

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
SHAPES = [
    {"num_workers": 3},
    {"num_workers": 1, "on_error": "restart"},
    {"num_workers": 0},
    slow({"num_workers": 1, "threaded": True}),
    slow({"num_workers": 0, "threaded": True}),
    slow({"num_workers": 3, "shared_memory": False, "max_concurrency": 1}),
]
ONLY_1 = {"reset_mask": np.array([False, True, False])}


@pytest.fixture
def two_cores():
    """So that three envs share processes by default."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(before)[:2])
    yield
    os.sched_setaffinity(0, before)


class Unknown(Task):
    def __init__(self):
        super().__init__(9)
        Task.was_disturbed = True


class Wide(Task):
    self_contained = True
    observation_space = spaces.Box(-1, 1, (5,))


def failing():
    raise KeyError("no such scene")


@pytest.mark.parametrize("shape", SHAPES)
def test_it_swaps_one_env_and_disturbs_no_other(shape, tmp_path, caplog):
    fns = [functools.partial(Task, task, 2 + task, tmp_path) for task in range(3)]
    with shmvec.AsyncVectorEnv(fns, **shape) as envs:
        envs.reset(seed=4)
        envs.set_attr("level", 10)
        envs.set_reset_options({"map": 2})
        pids = envs.call("pid")
        envs.send([1, 1], [0, 2])
        envs.rebuild([1], [new := lambda: Task(7)])
        assert (tmp_path / "closed").read_text() == "1 " and envs.env_fns == [fns[0], new, fns[2]]
        batch = envs.recv()
        for env_id, obs in zip(batch.env_ids.tolist(), batch.obs, strict=True):
            assert_same(obs, next(episodes_of(env_id, 1, 4))[1])
        with pytest.raises(error.ResetNeeded, match=r"env 1 .* rebuild"):
            envs.step([1, 1, 1])
        obs, infos = envs.reset(options=ONLY_1)
        seeded = next(itertools.islice(episodes_of(1, 1, 4), 1, None))[0]
        assert obs[1].tolist() == [7, *seeded[1:]] and "restarted" not in infos
        obs, rewards, *_ = envs.step([1, 1, 1])
        assert obs[:, STEP].tolist() == [2, 1, 2] and rewards.tolist() == [11] * 3
        assert envs.get_attr("options", 1) == ({"map": 2},)
        moved = [one != other for one, other in zip(pids, envs.call("pid"), strict=True)]
        assert moved == [False, shape["num_workers"] == 3, False]
        envs.rebuild()
        assert envs.reset()[0][:, : EPISODE + 1].tolist() == [[0, 1], [7, 1], [2, 1]]
        assert not envs.stats().restarts.any() and not caplog.text


@pytest.mark.parametrize("shape", SHAPES)
def test_after_a_bad_factory_all_keep_their_own(shape):
    with shmvec.AsyncVectorEnv(fns := tasks(3), **shape) as envs:
        envs.reset()
        envs.step([0, 0, 0])
        for bad, kind, text in [
            (failing, KeyError, "no such scene"),
            (Wide, ValueError, "observation space, but number 2 had"),
            (lambda: None, TypeError, "must return an env"),
        ]:
            with pytest.raises(kind, match=text):
                envs.rebuild([1, 2], [functools.partial(Task, 7), bad])
            obs, _ = envs.reset(options={"reset_mask": np.array([False, True, True])})
            assert obs[:, [TASK, STEP]].tolist() == [[0, 1], [1, 0], [2, 0]]
        assert envs.env_fns == fns


@pytest.mark.parametrize("shape", [*SHAPES[:2], {"num_workers": 1}])
def test_a_factory_that_crashes_its_process(shape):
    with shmvec.AsyncVectorEnv(tasks(3), **shape) as envs:
        with pytest.raises(shmvec.WorkerDiedError, match="construction of env 1"):
            envs.rebuild(1, [lambda: os.kill(os.getpid(), signal.SIGKILL)])
        assert envs.reset()[0][:, TASK].tolist() == [0, 1, 2]


def test_bad_arguments_change_nothing():
    with shmvec.AsyncVectorEnv(tasks(3), num_workers=2) as envs:
        envs.reset()
        envs.send([0], [2])
        for arguments, kind, text in [
            (([3],), ValueError, "unknown env 3"),
            (([0, 0],), ValueError, "repeated"),
            (([0.5],), TypeError, "integers"),
            (([0, 1], [Task]), ValueError, "got 1 for 2"),
            (([0], Task), TypeError, "must be a list"),
            (([0], [Task()]), TypeError, "must be a function"),
            (([0], [functools.partial(Task, threading.Lock())]), TypeError, "cannot be pickled"),
            ((), error.AlreadyPendingCallError, "env 2"),
        ]:
            with pytest.raises(kind, match=text):
                envs.rebuild(*arguments)
        envs.rebuild([], [])
        envs.recv()
        assert envs.step([0, 0, 0])[0][:, STEP].tolist() == [1, 1, 2]


def test_it_waits_for_no_other_worker(tmp_path):
    gate = Gate(tmp_path)
    with shmvec.AsyncVectorEnv([lambda: Faulty(gate=gate.path)] * 2, context="fork") as envs:
        envs.reset()
        envs.send([GATE], [0])
        envs.rebuild(1)
        gate.open()
        assert envs.recv().env_ids.tolist() == [0]


@pytest.mark.usefixtures("two_cores")
def test_an_unknown_env_gets_no_neighbour_by_default():
    with shmvec.AsyncVectorEnv(tasks(3)) as envs:
        envs.reset()
        with pytest.raises(ValueError, match=r"Unknown is not known .* self_contained=False"):
            envs.rebuild(0, [Unknown])
        with pytest.raises(KeyError, match="no such scene") as caught:
            envs.rebuild(1, [failing])
        assert caught.value.env_ids == (1,)
        assert envs.call("has_wrapper_attr", "was_disturbed") == (False,) * 3
        envs.step([0, 0, 0])
        envs.rebuild(0, [functools.partial(Task, 8)])
        assert envs.reset()[0][:, TASK].tolist() == [8, 1, 2]


def test_restarts_rebuild_every_and_snapshots_use_the_new_factory(caplog):
    def limited():
        return gymnasium.wrappers.TimeLimit(Task(7), 9)

    with shmvec.AsyncVectorEnv(tasks(1), on_error="restart", rebuild_every=1) as envs:
        envs.reset(seed=0)
        before = envs.snapshot()
        envs.rebuild(0, [limited])
        envs.reset()
        os.kill(envs.call("pid")[0], signal.SIGKILL)
        assert {envs.step([0])[0][0, TASK] for _ in range(9)} == {7}
        state, expected = envs.snapshot(), [envs.step([0])[0] for _ in range(6)]
        with pytest.raises(shmvec.SnapshotError, match="TimeLimit"):
            envs.restore(before)
    with shmvec.AsyncVectorEnv([limited], rebuild_every=1) as other:
        other.restore(state)
        assert_same([other.step([0])[0] for _ in range(6)], expected)
        other.rebuild(0, [limited])
        other.restore(state)
    assert caplog.text.count("holds no factory") == 1


def test_a_restart_names_the_calls_that_it_loses(caplog):
    with shmvec.AsyncVectorEnv(tasks(2), num_workers=2, on_error="restart") as envs:
        envs.reset()
        envs.call_on(0, "set_level", 2), envs.call_on(1, "level_up"), envs.get_attr("level")
        for lost in ("The effects of call('set_level') are lost", ""):
            caplog.clear()
            os.kill(envs.call("pid")[0], signal.SIGKILL)
            envs.reset()
            assert "Restarting worker 0" in caplog.text and lost in caplog.text
            assert caplog.text.count("call(") == bool(lost)


def test_a_rebuild_and_a_hang_name_them_too(caplog):
    with shmvec.AsyncVectorEnv([Faulty], step_timeout=0.2) as envs:
        envs.call("set_wrapper_attr", "name", 1)
        envs.rebuild(0, [Faulty])
        assert "call('set_wrapper_attr') are lost" in caplog.text
        envs.call("set_wrapper_attr", "name", 1)
        with pytest.raises(shmvec.StepTimeoutError) as caught:
            envs.reset(options={"do": HANG})
        assert "call('set_wrapper_attr') are lost" in "".join(caught.value.__notes__)


def test_wrappers_and_collectors_see_the_gap():
    with RecordTransitions(RecordEpisodeStatistics(shmvec.AsyncVectorEnv(tasks(3)))) as envs:
        envs.reset()
        envs.step([1, 1, 1])
        envs.rebuild(1, [functools.partial(Task, 7, 1)])
        envs.reset(options=ONLY_1)
        infos = envs.step([2, 2, 2])[4]
        assert infos["episode"]["r"].tolist() == [3, 2, 0]
        steps = envs.take()
        assert len(steps) == 6 and (steps.obs[:, TASK] == steps.next_obs[:, TASK]).all()
        collector = shmvec.Collector(envs.env, lambda obs: np.ones(len(obs), int))
        collector.collect(1)
        envs.rebuild(2)
        with pytest.raises(error.ResetNeeded, match="rebuilt"):
            collector.collect(1)
        collector.reset()
        assert collector.collect(1).scores.tolist() == [1]


def test_shards_are_rebuilt_whole():
    def shard(*numbers):
        return lambda: SyncVectorEnv([functools.partial(Task, each) for each in numbers])

    with pytest.raises(ValueError, match="resets itself"):
        shmvec.ShardedVectorEnv([shard(0)], rebuild_every=2)
    with shmvec.ShardedVectorEnv([shard(0), shard(1, 2), shard(3)], num_workers=2) as envs:
        envs.reset()
        envs.step([0] * 4)
        with pytest.raises(ValueError, match="split shard 1"):
            envs.rebuild(1)
        with pytest.raises(ValueError, match="number of rows"):
            envs.rebuild([1, 2], [shard(7)])
        envs.rebuild([1, 2, 3], [shard(7, 8), shard(9)])
        envs.reset(options={"reset_mask": np.arange(4) > 0})
        obs = envs.step([0] * 4)[0]
        assert obs[:, [TASK, STEP]].tolist() == [[0, 2], [7, 1], [8, 1], [9, 1]]


class Echo(gymnasium.Env):
    def __init__(self, keys):
        self.action_space = spaces.Dict([(key, spaces.Discrete(3)) for key in keys])
        self.observation_space = self.action_space

    def reset(self, *, seed=None, options=None):
        return {"a": 1, "b": 2}, {}

    def step(self, action):
        return action, 0.0, False, False, {}


def test_keys_in_another_order_swap_no_values():
    with shmvec.AsyncVectorEnv([lambda: Echo("ab")]) as envs:
        envs.rebuild(0, [lambda: Echo("ba")])
        rollout = shmvec.Collector(envs, lambda obs: obs, in_workers=True).collect(1)
        assert rollout.obs["a"].ravel().tolist() == [1, 1]
    one, other = (functools.partial(SyncVectorEnv, [lambda x=x: Echo(x)]) for x in ("ab", "ba"))
    with shmvec.ShardedVectorEnv([one]) as envs, pytest.raises(ValueError, match="order of keys"):
        envs.rebuild(0, [other])
    with pytest.raises(ValueError, match="keys in one order"):
        shmvec.ShardedVectorEnv([one, other])


@pytest.mark.slow
@pytest.mark.parametrize("num_workers", [1, 2])
def test_an_interrupt_anywhere_leaves_envs_that_fit_their_factories(num_workers):
    with shmvec.AsyncVectorEnv(tasks(2), num_workers=num_workers) as envs:
        kept = 1
        for task in itertools.count(2):
            rebuild = functools.partial(envs.rebuild, 1, [functools.partial(Task, task)])
            if not interrupted(rebuild, 97 * task, as_a_signal=True):
                break
            # An interrupted rebuild goes back to the kept factory, and so tests the one before.
            found = envs.reset()[0][:, TASK].tolist()
            assert found in ([0, kept], [0, task])
            kept = found[1]
    assert task > 5


SCRIPT = """
    import argparse, os, sys, threading
    import gymnasium, shmvec
    from tests.support.rebuilding import Task

    open("settings.py", "w").write("TASK = 0")
    import settings

    SCALE, args = 1, argparse.Namespace(task=0)

    class Early(Task):
        self_contained, extra = True, 0

        def __init__(self, task=0):
            super().__init__(SCALE * task + self.extra)

    def task_of(factory):
        return [task_in(envs, factory) for envs in (alone, crowded)]

    def task_in(envs, factory):
        try:
            envs.rebuild(0, [factory])
        except shmvec.ShmvecError as error:
            return str(error).split()[0]
        envs.reset()
        envs.restore(envs.snapshot(check=False))
        return int(envs.step([0] * envs.num_envs)[0][0, 0])

    if sys.argv[1] == "clean":
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    first = lambda: Early(args.task + settings.TASK)
    alone, crowded = (shmvec.AsyncVectorEnv([first] * x, num_workers=1) for x in (1, 2))
    with alone, crowded:
        class Late(Task):
            pass

        gymnasium.register("Late-v0", Late, kwargs={"task": 3})
        found = [task_of(lambda: gymnasium.make("Late-v0"))]
        for task in (4, 5):
            found.append(task_of(lambda: Late(task)))
        args.task, settings.TASK = 6, 7
        found += task_of(lambda: Late(args.task)), task_of(lambda: Late(settings.TASK))
        os.environ["TASK"] = "8"
        found.append(task_of(lambda: Late(int(os.environ.get("TASK", 0)))))
        Early.extra = 9
        found.append(task_of(Early))
        Early.extra, SCALE = 0, 10
        for each in zip(*found, task_of(lambda: Early(1))):
            print(*each)
"""


@pytest.mark.slow
@pytest.mark.parametrize("start", ["fork", "clean"])
def test_a_factory_sees_the_script_as_it_is_now(start):
    alone, crowded = scripts.output_of(SCRIPT, start).splitlines()
    assert (alone, crowded) == ("3 4 5 6 7 8 9 10", "3 4 5 args.task TASK 0 Early.extra SCALE")
