"""Samples on disk: a folder for each format, with NAME.snapshot and, as NAME.json, its future."""

import dataclasses
import json
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

FOLDER = Path(__file__).parent
SAMPLES = FOLDER / "samples"  # of the other formats: logs, statistics and the states of passes
SCRIPT = "script"  # the name of the sample that script.py makes

# Of a rollout, which a sample's future lacks if it is older than they are.
NEWER_FIELDS = {"first", "scores", "active", "agent_terminated", "agent_truncated", "takes_turns"}


def samples(names):
    files = [file for name in names for file in sorted(FOLDER.glob(f"v*/{name}.snapshot"))]
    return [pytest.param(file, id=f"{file.parent.name}-{file.stem}") for file in files]


def version_of(name):
    return "{}.{}".format(*sys.version_info) if name == "python" else metadata.version(name)


def plain(value):
    """Return results as JSON holds them, without the durations of episodes."""
    if dataclasses.is_dataclass(value):
        return plain({each.name: getattr(value, each.name) for each in dataclasses.fields(value)})
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items() if key not in ("t", "_t")}
    if isinstance(value, np.ndarray | np.generic):
        return {f"{value.dtype}{list(value.shape)}": plain(value.tolist())}
    return [plain(each) for each in value] if isinstance(value, list | tuple) else value


def assert_alike(ours, theirs, is_exact, where="results"):
    assert type(ours) is type(theirs), where
    if isinstance(ours, dict):
        newer = NEWER_FIELDS if "episode_returns" in theirs else set()
        assert ours.keys() - newer <= theirs.keys() <= ours.keys(), where
        for key in theirs:
            assert_alike(ours[key], theirs[key], is_exact, f"{where}[{key!r}]")
    elif isinstance(ours, list):
        assert len(ours) == len(theirs), where
        for at, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_alike(*pair, is_exact, f"{where}[{at}]")
    else:
        is_rough = isinstance(ours, float) and not is_exact
        expected = pytest.approx(theirs, rel=1e-6, abs=1e-9) if is_rough else theirs
        assert ours == expected, f"{where}: {ours} is not {theirs}"


def results_of(file):
    """Return what `restore` gave and what followed. Skip a sample that cannot be loaded here."""
    record = json.loads(file.with_suffix(".json").read_text())
    for name, version in record["tied to"].items():
        if version_of(name) != version:
            pytest.skip(f"the sample holds code or a simulator's memory of {name} {version}")
    return [record["restored"], record["future"]]


def run_script(command, file, environment=None):
    arguments = [sys.executable, FOLDER / "script.py", command, file]
    return json.loads(subprocess.check_output(arguments, env=environment, timeout=100))
