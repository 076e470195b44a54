"""Run a program in an interpreter of its own, as a user would."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]


def environment(**extra):
    return os.environ | {"PYTHONPATH": str(ROOT)} | extra


def start(code, *args, **extra):
    Path("script.py").write_text(textwrap.dedent(code))
    return subprocess.Popen(
        [sys.executable, "script.py", *map(str, args)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=environment(**extra),
        preexec_fn=os.setpgrp,
    )


def python(*args, timeout=100, **extra):
    return subprocess.run(
        [sys.executable, *map(str, args)],
        capture_output=True,
        text=True,
        timeout=timeout,
        env=environment(**extra),
        check=False,
    )


def output_of(code, *args, **extra):
    """Return what a script prints. It must succeed without a word on stderr."""
    Path("script.py").write_text(textwrap.dedent(code))
    result = python("script.py", *args, **extra)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.strip()
