"""examples/ppo.py learns, runs on any env, and goes on to the same weights after SIGTERM."""

import subprocess
import sys

import pytest

from tests.adapters import require
from tests.support import scripts

require("torch")
PPO = scripts.ROOT / "examples/ppo.py"
ONE_THREAD = {"OMP_NUM_THREADS": "1"}  # as other tests have the other core


def lines_of(*flags):
    done = scripts.python(PPO, *flags, **ONE_THREAD)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.parametrize(
    ("flags", "floor"),
    [("CartPole-v1 --overlap", 200), ("Pendulum-v1 --updates 6 --steps 40", -2000)],
)
def test_it_learns_and_resumes(flags, floor):
    whole = lines_of(*flags.split())
    assert float(whole[-2].split()[-1]) > floor
    command, environment = [sys.executable, PPO, *flags.split()], scripts.environment(**ONE_THREAD)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as process:
        first = process.stdout.readline()
        process.terminate()
        before, said = (first + process.stdout.read()).splitlines(), process.stderr.read()
    assert said == "saved in ppo.pt\n" and len(before) < len(whole)
    assert before + lines_of(*flags.split()) == whole


def test_atari():
    lines = lines_of("Breakout-v5", "--atari", "--overlap", "--updates", 1, "--steps", 4)
    assert lines[0] == "update 1: mean score nan" and abs(float(lines[1].split()[-1])) > 0
