"""Start-up to the first reset, and memory, for 64 CartPoles."""

import json
import statistics
import subprocess
import sys

PROGRAM = """
import functools, gymnasium, json, psutil, time, {module}
if __name__ == "__main__":
    started = time.perf_counter()
    factory = functools.partial(gymnasium.make, "CartPole-v1")
    envs = {module}.AsyncVectorEnv([factory] * 64, {options})
    envs.reset()
    seconds = time.perf_counter() - started
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    print(json.dumps([seconds, sum(each.memory_full_info().pss for each in family) / 1e6]))
    envs.close()
"""
SUBJECTS = {
    "shmvec": ("shmvec", ""),
    "shmvec, 64 workers": ("shmvec", "num_workers=64"),
    "Gymnasium, forked": ("gymnasium.vector", "context='fork'"),
    "Gymnasium, spawned": ("gymnasium.vector", "context='spawn'"),
}


def test_start_up_and_memory(benchmark, record, tmp_path):
    def once(module, options):
        (tmp_path / "start.py").write_text(PROGRAM.format(module=module, options=options))
        return json.loads(subprocess.check_output([sys.executable, "start.py"]))

    def rounds():
        return [{name: once(*subject) for name, subject in SUBJECTS.items()} for _ in range(3)]

    measured = benchmark.pedantic(rounds, rounds=1)
    seconds, megabytes = (
        {
            name: record(f"{name}, {unit}", statistics.median(each[name][at] for each in measured))
            for name in SUBJECTS
        }
        for at, unit in enumerate(("s", "MB"))
    )
    assert megabytes["shmvec"] < megabytes["Gymnasium, forked"] / 2
    assert seconds["Gymnasium, spawned"] > 8 * seconds["shmvec"]
    assert seconds["Gymnasium, spawned"] > 3 * seconds["shmvec, 64 workers"]
