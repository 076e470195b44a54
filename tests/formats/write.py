"""Write the samples of a release's snapshot format. Those that exist are never written again.

Install the release, or unpack it, so that the folder RELEASE holds its `shmvec` and no `tests`.
Then, from any other folder, with CHECKOUT as this repository:

    PYTHONPATH=RELEASE:CHECKOUT python -m tests.formats.write [NAME ...]

It leaves out a scenario whose packages are missing. Run it first with the oldest numpy that we
support, as that cannot read a newer one's pickles, and then where the frameworks are.
"""

import importlib.util
import json
import random
import sys
import tempfile
from pathlib import Path

import numpy as np

import shmvec
from tests.formats import scenarios, stored

MODULES = {"python": "sys", "ale-py": "ale_py"}


def format_version():
    with shmvec.make_vec("CartPole-v1", 1, 0) as envs:
        envs.reset()
        return int.from_bytes(envs.snapshot(check=False)[16:20], "little")


def of_the_script():
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "state")
        future = stored.run_script("take", file)
        return file.read_bytes(), future, stored.run_script("resume", file)


def of_scenario(scenario):
    random.seed(0)
    np.random.seed(0)
    state, future = scenarios.take(scenario)
    random.seed(1)
    np.random.seed(1)
    return state, stored.plain(future), stored.plain(scenarios.resume(scenario, state))


def write(file):
    scenario = scenarios.SCENARIOS.get(file.stem)
    tied_to, needs = (scenario.tied_to, scenario.needs) if scenario else (("python",), ())
    if file.parent.name != "v1":  # which alone held functions' code
        tied_to = tuple(name for name in tied_to if name != "python")
    if not all(importlib.util.find_spec(MODULES.get(x, x)) for x in (*tied_to, *needs)):
        return
    state, future, (restored, resumed) = of_scenario(scenario) if scenario else of_the_script()
    stored.assert_alike(resumed, future, is_exact=True)
    record = {
        "written with": {"shmvec": shmvec.__version__, "numpy": np.__version__},
        "tied to": {name: stored.version_of(name) for name in tied_to},
        "restored": restored,
        "future": future,
    }
    file.with_suffix(".json").write_text(json.dumps(record, separators=(",", ":")) + "\n")
    file.write_bytes(state)
    print(f"{file.name}: {len(state):,} bytes")


if __name__ == "__main__":
    print(f"Writing with {shmvec.__file__}")
    folder = stored.FOLDER / f"v{format_version()}"
    folder.mkdir(exist_ok=True)
    for name in sys.argv[1:] or [*scenarios.SCENARIOS, stored.SCRIPT]:
        if not (folder / f"{name}.snapshot").exists():
            write(folder / f"{name}.snapshot")
