"""The JAX adapter. JAX runs only in other processes, as it changes how later pools start."""

import contextlib
import importlib.util
import signal
from pathlib import Path

from tests.adapters import require
from tests.support import leaks, scripts
from tests.support.envs import Gate

if not importlib.util.find_spec("jax"):
    require("jax")

SHARING = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # of a GPU


def test_values_order_and_faults():
    cases = Path(__file__).with_name("in_jax.py")
    done = scripts.python(
        *("-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider", "--tb=short", cases),
        *("-p", "pytest_timeout", "--timeout=60"),
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
        **SHARING,
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_example_learns():
    done = scripts.python(scripts.ROOT / "examples/jax_scan.py", **SHARING)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout.split()[-1]) > 150


FOR_EVER = """
import sys, threading, jax, numpy as np, shmvec
from shmvec.adapters.jax import step_function
from tests.support.envs import GATE, Faulty
envs = shmvec.AsyncVectorEnv([lambda: Faulty(gate=sys.argv[1] + "/gate")])
envs.reset()
step = step_function(envs)
def play(at):
    step(jax.numpy.where(at == 3, GATE, 1)[None])
    return at + 1
def run():
    jax.lax.while_loop(lambda at: at >= 0, play, 0)
if sys.argv[1] == "daemon":
    threading.Thread(target=run, daemon=True).start()
    input()
else:
    run()
"""


def test_the_interpreter_exits_during_a_loop():
    """A main thread gets a Ctrl-C in a step that hangs. A daemon thread's loop is going on."""
    with contextlib.ExitStack() as stack:
        started = {}
        for caller in ("main", "daemon"):
            Path(caller).mkdir()
            gate, script = Gate(caller), scripts.start(FOR_EVER, caller, **SHARING)
            stack.enter_context(script), stack.callback(script.kill)
            held = stack.enter_context(gate.hold())
            script.send_signal(signal.SIGINT) if caller == "main" else held.close()
            started[caller] = script
        for caller, code in ("daemon", 0), ("main", -signal.SIGINT):
            stderr = started[caller].communicate("\n", timeout=60)[1]
            assert started[caller].returncode == code and "JaxRuntimeError" not in stderr, stderr
    assert not leaks.wait_until_gone([each.pid for each in leaks.live_descendants()], 30)
