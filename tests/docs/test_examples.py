"""The examples run, and reach what they promise."""

import subprocess
import sys

import pytest

from tests.support import leaks, scripts


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "count", "floor"),
    [
        ("evaluate_dataset", 1000, 100),
        ("plan_with_a_model", 10, -400),
        ("plan_with_snapshots", 40, -0.2),
    ],
)
def test_example(name, count, floor):
    result = scripts.python(scripts.ROOT / "examples" / f"{name}.py")
    assert result.stderr == ""
    words = result.stdout.splitlines()[-1].split()
    assert int(words[0]) == count
    assert float(words[-1]) > floor


@pytest.mark.slow
def test_a_run_that_is_killed_ends_with_the_same_weights():
    script = scripts.ROOT / "examples/resume_training.py"
    whole = scripts.python(script, "whole.pickle").stdout.splitlines()
    command = [sys.executable, "-u", script, "killed.pickle"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=scripts.environment()) as process:
        for _ in range(5):
            process.stdout.readline()
        process.kill()
    assert not leaks.wait_until_gone([each.pid for each in leaks.live_descendants()], 30)
    resumed = scripts.python(script, "killed.pickle").stdout.splitlines()
    assert 1 < len(resumed) < len(whole) and resumed == whole[-len(resumed) :]
