"""Failures are reported, and say what happened."""

import os
import pickle
import signal
import threading
import time
import traceback

import numpy as np
import psutil
import pytest
from gymnasium import error, spaces

import shmvec
from tests.support import leaks, scripts
from tests.support.envs import (
    EXIT,
    HANG,
    KILL,
    NAP,
    RAISE,
    SEGFAULT,
    STUBBORN,
    Counter,
    Faulty,
    Scripted,
    counters,
    misbehave,
)

DEATHS = {KILL: "SIGKILL.*memory", SEGFAULT: "SIGSEGV", EXIT: "code 7"}


def pool(count=4, **options):
    options = {"num_workers": 2, "context": "fork"} | options
    return shmvec.AsyncVectorEnv(counters(count, Faulty, length=999), **options)


def text_of(exception):
    return "".join(traceback.format_exception(exception))


@pytest.mark.parametrize("how", DEATHS)
@pytest.mark.parametrize("operation", ["construction", "reset", "step", "call", "first-k step"])
def test_a_death_is_named(how, operation, platform):
    with pytest.raises(shmvec.WorkerDiedError, match=DEATHS[how]) as caught:
        if operation == "construction":
            factories = [*counters(3), lambda: misbehave(how)]
            shmvec.AsyncVectorEnv(factories, num_workers=2, context="fork")
        with pool() as envs:
            envs.reset(options={"who": 3, "do": how} if operation == "reset" else None)
            if operation == "call":
                envs.call("run", lambda env: env.name == 3 and misbehave(how))
            if operation == "first-k step":
                envs.send(np.array([0, 0, 0, how]))
                envs.recv()
            envs.step(np.zeros(4, int))  # so that the next takes the quickest way
            envs.step(np.array([0, 0, 0, how]))
    assert "envs 2, 3" in str(caught.value)
    assert f"{operation.split()[-1]} of env 3" in str(caught.value)
    assert pickle.loads(pickle.dumps(caught.value)).env_ids == (2, 3)


def test_a_death_is_noticed_while_another_worker_is_stuck(platform):
    envs = pool()
    envs.reset()
    started = time.monotonic()
    with pytest.raises(shmvec.WorkerDiedError):
        envs.step(np.array([HANG, 0, 0, KILL]))
    assert time.monotonic() - started < 1
    for method in (envs.reset, envs.recv, lambda: envs.get_attr("name")):
        with pytest.raises(shmvec.WorkerDiedError, match="closed"):
            method()
    envs.close(terminate=True)


def test_an_idle_workers_death_is_noticed_while_others_keep_running():
    with pool() as envs:
        envs.reset()
        os.kill(envs.call("pid")[3], signal.SIGTERM)
        deadline = time.monotonic() + 1
        with pytest.raises(shmvec.WorkerDiedError, match=r"envs 2, 3.*SIGTERM.*idle"):
            while time.monotonic() < deadline:
                envs.send([0], [0])
                envs.recv()


def test_the_template_being_killed_takes_its_workers(platform):
    with pool() as envs:
        envs.reset()
        pids = set(envs.call("pid"))
        psutil.Process(min(pids)).parent().kill()
        assert not leaks.wait_until_gone(pids, 2)
        with pytest.raises(shmvec.WorkerDiedError):
            envs.step([0] * 4)


class ManyArgumentsError(Exception):
    def __init__(self, code, where):
        super().__init__(f"fault {code} in {where}")
        self.code = code


class LockedError(ValueError):
    def __init__(self):
        super().__init__("holds a lock")
        self.lock, self.code = threading.Lock(), 4


class NeedsItsLockError(KeyError):
    def __init__(self):
        self.lock, self.code = threading.Lock(), 4

    def __str__(self):
        return f"locked: {self.lock.locked()}"


class RewordedError(Exception):
    def __init__(self, code=0):
        super().__init__(f"code {code}")
        self.code = code


@pytest.mark.parametrize(
    "make",
    [
        lambda: ManyArgumentsError(4, "the arm"),
        LockedError,
        NeedsItsLockError,
        lambda: RewordedError(4),
        lambda: FileNotFoundError(2, "No such file", "scene.xml"),
        lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad byte"),
        lambda: RuntimeError(threading.Lock().__class__, "x" * 1_000_000),
    ],
)
@pytest.mark.parametrize("workers", [0, 2])
def test_an_exception_keeps_its_type_message_and_traceback(make, workers):
    class Raises(Counter):
        def step(self, action):
            if action:
                raise make()
            return super().step(action)

    expected = make()
    with shmvec.AsyncVectorEnv(counters(3, Raises), num_workers=workers, context="fork") as envs:
        envs.reset()
        pids = envs.call("pid")
        with pytest.raises(type(expected)) as caught:
            envs.step([0, 1, 1])
        assert str(caught.value) == str(expected)
        assert getattr(caught.value, "code", None) == getattr(expected, "code", None)
        assert "raise make()" in text_of(caught.value)
        assert "env 1 during step" in " ".join(caught.value.__notes__)
        assert "Env 2 also raised" in " ".join(caught.value.__notes__)
        with pytest.raises(error.ResetNeeded, match="envs 1, 2"):
            envs.step(np.zeros(3, int))
        assert envs.reset()[0][:, 1:3].tolist() == [[2, 0]] * 3
        assert envs.step([0, 0, 0])[0][:, 2].tolist() == [1, 1, 1]
        assert envs.call("pid") == pids


def test_an_exception_in_first_k_loses_no_other_row():
    with pool() as envs:
        envs.reset()
        envs.send([1, RAISE, 3, 4])
        with pytest.raises(ZeroDivisionError):
            envs.recv()
        assert sorted(envs.recv().rewards) == [1, 3, 4]
        with pytest.raises(error.ResetNeeded):
            envs.send([1], [1])
        envs.send_reset([1])
        assert envs.recv().first.tolist() == [True]


def test_missing_and_unpicklable_attributes_leave_the_pool_usable():
    with pool() as envs:
        envs.reset()
        envs.call("run", lambda env: setattr(env, "guard", threading.Lock()))
        with pytest.raises(AttributeError, match="no_such_thing"):
            envs.get_attr("no_such_thing")
        with pytest.raises(shmvec.ShmvecError, match=r"'guard'.*pickled"):
            envs.get_attr("guard")
        with pytest.raises(shmvec.ShmvecError, match=r"'guard'.*pickled"):
            envs.set_attr("guard", threading.Lock())
        with pytest.raises(shmvec.ShmvecError, match="action"):
            envs.step([0, 0, 0, threading.Lock()])
        with pytest.raises(shmvec.ShmvecError, match=r"\['guard'\]"):
            envs.reset(options={"guard": threading.Lock()})
        assert envs.step([0] * 4)[0][:, 1:3].tolist() == [[1, 1]] * 4


@pytest.mark.parametrize("on_error", ["raise", "restart"])
def test_an_unpicklable_info_is_named_and_leaves_the_pool_usable(on_error):
    factories = [Scripted, lambda: Scripted(info={"fine": 1, "deep": {"lock": threading.Lock()}})]
    with shmvec.AsyncVectorEnv(factories, on_error=on_error, context="fork") as envs:
        envs.reset()
        with pytest.raises(shmvec.ShmvecError, match=r"env 1: info\['deep'\]\['lock'\]"):
            envs.step([0, 0])
        envs.set_attr("result", [(1, 2.0, False, False, {})] * 2)
        assert envs.step([0, 0])[1].tolist() == [2, 2]


def test_a_failed_constructor_closes_the_envs_that_were_built(tmp_path):
    factories = [*counters(3, closed_folder=tmp_path), lambda: misbehave(RAISE)]
    with pytest.raises(ZeroDivisionError) as caught:
        shmvec.AsyncVectorEnv(factories, num_workers=1)
    assert "env 3 during construction" in text_of(caught.value)
    assert len(list(tmp_path.glob("closed-*"))) == 3


def test_too_little_shared_memory_is_refused_with_the_amount(platform):
    class Vast(spaces.Box):  # declares 4 TB without allocating its bounds
        def __init__(self):
            super().__init__(0, 1, (1,), np.uint8)
            self._shape = (4 * 10**12,)

    with pytest.raises(shmvec.ShmvecError, match=r"needs 12,000,000\.\d MB"):
        shmvec.AsyncVectorEnv([lambda: Scripted(Vast())], context="fork")


def test_descriptors_too_few_and_very_many(platform):
    code = """
    import os, re, resource, shmvec, sys
    limit, taken = map(int, sys.argv[1:])
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    held = [os.dup(0) for _ in range(taken)]
    try:
        with shmvec.make_vec("CartPole-v1", 16, num_workers=16) as envs:
            envs.reset()
            print(envs.step([0] * 16)[1].sum())
    except shmvec.ShmvecError as error:
        print(re.search(r"ulimit -n (\\d+)", str(error))[1])
    """
    advised = int(scripts.output_of(code, 40, 0))
    assert scripts.output_of(code, advised, 0) == scripts.output_of(code, 2000, 1100) == "16.0"


@pytest.mark.parametrize("how", [HANG, STUBBORN])
def test_step_timeout_names_the_env_and_reset_recovers(how, both_forms_of_actions):
    with pool(step_timeout=0.3) as envs:
        envs.set_attr("length", 77)
        envs.reset()
        with pytest.raises(shmvec.StepTimeoutError, match="step of env 3") as caught:
            envs.step([1, 1, 1, how])
        assert caught.value.env_ids == (3,)
        with pytest.raises(error.ResetNeeded):
            envs.step([1] * 4)
        assert envs.reset()[0][:, 2].tolist() == [0] * 4
        assert envs.step([5, 6, 7, 8])[1].tolist() == [5, 6, 7, 8]
        assert envs.get_attr("length") == (77,) * 4


def test_step_timeout_is_for_one_env_not_for_its_group_or_a_call():
    with pool(60, num_workers=1, step_timeout=0.5) as envs:
        envs.reset()
        assert envs.step(np.full(60, NAP))[1].sum() == 60 * NAP
        assert envs.call("run", lambda env: env.name or time.sleep(0.7))[1] == 1


def test_step_timeout_catches_a_stopped_worker():
    with pool(step_timeout=0.2) as envs:
        envs.reset()
        stopped = psutil.Process(envs.call("pid")[0])
        stopped.suspend()
        with pytest.raises(shmvec.StepTimeoutError, match="envs 0, 1"):
            envs.step(np.zeros(4, int))
        envs.close(terminate=True)
