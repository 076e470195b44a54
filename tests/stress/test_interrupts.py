"""Ctrl-C, wherever it lands."""

import contextlib
import itertools
import os
import selectors
import signal

import numpy as np
import pytest
from gymnasium import error

import shmvec
from tests.support import scripts
from tests.support.envs import GATE, KILL, NAP, RAISE, Faulty, Gate, counters
from tests.support.interrupts import interrupted

INTERRUPTED = """
import shmvec, sys
from tests.support.envs import *
def stuck(*_):
    print("now", flush=True)
    misbehave(HANG)
shmvec.AsyncVectorEnv([stuck if sys.argv[1] == "factory" else Counter] * 2).call("run", stuck)
"""


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["factory", "call"])
def test_ctrl_c_gives_one_traceback(moment):
    with scripts.start(INTERRUPTED, moment) as script:
        script.stdout.readline()
        os.killpg(script.pid, signal.SIGINT)  # as a terminal does
        stderr = script.communicate(timeout=30)[1]
    assert stderr.count("Traceback") == 1
    assert stderr.endswith("KeyboardInterrupt\n")


def assert_fresh_and_right(envs, token):
    obs, infos = envs.reset(options={"token": token})
    assert obs[:, [0, 2, 3]].tolist() == [[name, 0, 0] for name in range(4)]
    assert infos["episode_number"].tolist() == obs[:, 1].tolist()
    actions = (np.arange(4) + token) % 900
    obs, rewards, terminated, truncated, infos = envs.step(actions)
    assert obs[:, 3].tolist() == rewards.tolist() == actions.tolist()
    assert obs[:, 2].tolist() == infos["steps"].tolist() == [1] * 4
    assert not (terminated | truncated).any()
    assert envs.get_attr("options") == ({"token": token},) * 4


OPERATIONS = {
    "step": lambda envs: envs.step(np.ones(4, int)),
    "next step": lambda envs: envs.step(np.ones(4, int)),
    "slow step": lambda envs: envs.step(np.array([NAP, NAP, 1, 1])),
    "pickled step": lambda envs: envs.step([1] * 4),
    "reset": lambda envs: envs.reset(options={"large": bytes(5000)}),
    "call": lambda envs: envs.call("run", lambda env: bytes(5000)),
    "first-k": lambda envs: (envs.send([1, 1, 1], [0, 1, 3]), envs.recv(2)),
    "halves": lambda envs: (envs.step_async(np.ones(4, int)), envs.step_wait()),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("operation", "options", "stride"),
    [
        ("step", {}, 1),
        ("next step", {}, 1),
        ("slow step", {}, 17),
        *((name, {}, 3) for name in ("pickled step", "reset", "call", "first-k", "halves")),
        ("step", {"num_workers": 0}, 3),
        ("first-k", {"max_concurrency": 1}, 7),
    ],
    ids=str,
)
def test_reset_recovers_from_an_interrupt_at_any_bytecode(operation, options, stride):
    options = {"num_workers": 2, "context": "fork"} | options
    with shmvec.AsyncVectorEnv(counters(4, Faulty), **options) as envs:
        assert_fresh_and_right(envs, 0)
        for after in itertools.count(0, stride):
            if operation == "next step":  # straight after another, a step takes a shortcut
                envs.step(np.ones(4, int))
            if not interrupted(lambda: OPERATIONS[operation](envs), after):
                break
            if operation == "halves":  # Gymnasium's rule: a pending call must be waited for
                with contextlib.suppress(error.NoAsyncCallError):
                    envs.step_wait()
            if after % 5 == 0:  # an impatient user interrupts the recovery too
                interrupted(envs.reset, after * 7 % 400)
            assert_fresh_and_right(envs, after)
    assert after > 50


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "stride"), [(RAISE, 23), (KILL, 61)])
def test_reset_recovers_from_an_interrupt_during_a_restart(fault, stride):
    with shmvec.AsyncVectorEnv(
        counters(4, Faulty), num_workers=2, context="fork", on_error="restart"
    ) as envs:
        assert_fresh_and_right(envs, 0)
        for after in itertools.count(0, stride):
            if not interrupted(lambda: envs.step(np.array([1, 1, fault, 1])), after):
                break
            assert_fresh_and_right(envs, after)
    assert after > 500


def test_real_signals_at_random_times(platform):
    rng = np.random.default_rng(0)
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with shmvec.AsyncVectorEnv(counters(4, Faulty), num_workers=2) as envs:
            for token in range(60):
                assert_fresh_and_right(envs, token)
                with pytest.raises(KeyboardInterrupt):
                    signal.setitimer(signal.ITIMER_VIRTUAL, rng.uniform(1e-5, 1e-3))
                    while True:
                        envs.step(np.ones(4, int))
    finally:
        signal.signal(signal.SIGVTALRM, previous)


class Interrupts(Faulty):
    def step(self, action):
        os.kill(int(action), signal.SIGINT)
        return super().step(GATE)


def test_a_step_after_an_interrupted_one_is_refused_but_a_call_is_not(tmp_path):
    gate = Gate(tmp_path)
    with shmvec.AsyncVectorEnv(counters(1, Interrupts, gate=gate.path), context="fork") as envs:
        envs.reset()
        with pytest.raises(KeyboardInterrupt):
            envs.step([os.getpid()])
        gate.open()
        assert envs.get_attr("name") == (0,)
        with pytest.raises(error.ResetNeeded, match="interrupt"):
            envs.step([os.getpid()])


def test_interrupt_after_interrupt_while_a_step_is_stuck(tmp_path, monkeypatch):
    def ctrl_c(*_):
        raise KeyboardInterrupt

    gate = Gate(tmp_path)
    factories = counters(4, Faulty, gate=gate.path)
    with shmvec.AsyncVectorEnv(factories, num_workers=2, context="fork") as envs:
        assert_fresh_and_right(envs, 0)
        with monkeypatch.context() as patch:
            patch.setattr(selectors.DefaultSelector, "select", ctrl_c)
            for operation in [lambda: envs.step(np.array([GATE, 1, 1, 1]))] + [envs.reset] * 30:
                with pytest.raises(KeyboardInterrupt):
                    operation()
        gate.open()
        assert_fresh_and_right(envs, 1)
