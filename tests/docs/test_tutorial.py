"""The tutorial, followed as a reader would: its files, its one edit and its commands, in order."""

import pickle
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import shmvec
from tests.support import scripts, snippets


def run(command):
    program, *args = shlex.split(command)
    result = scripts.python(*{"python": [], "shmvec": ["-m", "shmvec"]}[program], *args)
    assert (result.returncode, result.stderr) == (0, ""), command
    return result.stdout


def follow_the_tutorial():
    """Return what each command printed."""
    printed = {}
    for kind, text in re.findall(r"```(\w+)\n(.*?)```", snippets.TUTORIAL.read_text(), re.S):
        if kind == "python":
            latest = Path(re.match(r"# (\w+\.py)\n", text)[1])
            latest.write_text(text)
        elif kind == "diff":
            kept, added = (line[2:] for line in text.splitlines(keepends=True))
            latest.write_text(latest.read_text().replace(kept, kept + added))
        elif kind == "sh":
            printed[text.strip()] = run(text)
    return printed


def tables():
    return pickle.loads(Path("checkpoint.pickle").read_bytes())[1:3]


@pytest.mark.slow
def test_the_tutorials_agent_learns_resumes_and_is_scored():
    printed = follow_the_tutorial()
    assert "self_contained = True" in printed["shmvec check lake:make"]

    before, after = printed["python train.py 10"], printed["python train.py 30"]
    assert float(before.splitlines()[0].split()[-1]) < -25 and after.startswith("update 11:")

    # A calm lake takes 7.1 steps from the average square, and the time limit is 30.
    results = shmvec.read_log("update-30.jsonl")
    mean = np.mean([each.episode_return for each in results])
    assert len(results) == 63 * 5 and mean > -12
    assert np.mean([each.terminated for each in results]) > 0.95
    for command in ("python score.py", "shmvec results update-30.jsonl"):
        numbers = map(float, re.findall(r"-\d+\.\d+", printed[command]))
        assert pytest.approx(mean, abs=0.05) in numbers

    resumed = tables()
    Path("checkpoint.pickle").unlink()
    assert run("python train.py 30") == before + after
    assert all(map(np.array_equal, tables(), resumed))
