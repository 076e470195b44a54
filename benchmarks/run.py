"""`make bench`: every workload against every peer. Writes JSON, a table and the README's chart."""

from __future__ import annotations

import argparse
import dataclasses
import importlib.metadata
import json
import os
import platform
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import peers, workloads
from shmvec._base.machine import usable_cores
from shmvec._bench import subjects
from shmvec._bench.measure import TURN_SECONDS, Subject, measure
from shmvec._bench.subjects import FIRST_K, LIMIT, SHMVEC

DOCS = Path(__file__).parents[1].resolve() / "docs"
WORKLOADS = workloads.WORKLOADS | {"unknown-16": workloads.own("cheetah-16")}
SHARDS = "shards-16384"
NAMES = (*WORKLOADS, SHARDS)
PACKAGES = (
    "shmvec",
    "numpy",
    "gymnasium",
    "mujoco",
    "ale-py",
    "stable-baselines3",
    "tianshou",
    "torch",
    "torchrl",
    "envpool",
)


def entrants(name: str) -> dict[str, Subject]:
    """Return subjects, each named for the class that it runs."""
    if name == SHARDS:
        halves = [peers.numpy_cartpoles(16384 // usable_cores())[peers.UNSHARDED]] * usable_cores()
        pinned = [partial(subjects.on_core, *x) for x in zip(os.sched_getaffinity(0), halves)]  # noqa: B905
        return peers.numpy_cartpoles(16384) | {LIMIT: partial(subjects.at_once, pinned)}
    workload = WORKLOADS[name]
    first_k = dataclasses.replace(workload, k=workload.k or workload.num_envs // 2)
    found: dict[str, Subject] = {
        SHMVEC: partial(subjects.shmvec_subject, dataclasses.replace(workload, k=None)),
        FIRST_K: partial(subjects.shmvec_subject, first_k),
        "Gymnasium AsyncVectorEnv": partial(subjects.gym_async, workload),
        "SB3 SubprocVecEnv": partial(peers.sb3, workload, "SubprocVecEnv"),
        "Tianshou SubprocVectorEnv": partial(peers.tianshou, workload, "SubprocVectorEnv"),
    }
    if workload.threaded:  # in turn, a step would take over a second
        return found
    found |= {
        LIMIT: partial(subjects.limit, workload),
        "Gymnasium SyncVectorEnv": partial(subjects.gym_sync, workload),
        "SB3 DummyVecEnv": partial(peers.sb3, workload, "DummyVecEnv"),
    }
    for cls in ("ShmemVectorEnv", "DummyVectorEnv"):
        found[f"Tianshou {cls}"] = partial(peers.tianshou, workload, cls)
    for cls in ("ParallelEnv", "AsyncEnvPool"):
        found[f"TorchRL {cls}"] = partial(peers.torchrl, workload, cls)
    family, size = name.split("-")[0], workload.num_envs
    if family in peers.ENVPOOL_TASKS:
        found["EnvPool (C++ envs)"] = partial(peers.envpool, workload, family, size)
        found["EnvPool (C++ envs), first-k"] = partial(peers.envpool, workload, family, size // 2)
    return found


def run_workload(name: str, rounds: int) -> tuple[dict[str, Any], dict[str, str]]:
    result = measure(entrants(name), rounds, essential=SHMVEC)
    if LIMIT not in result.rates:  # every env sleeps all the time
        workload = WORKLOADS[name]
        result.rates[LIMIT] = [workload.num_envs / workload.factory().seconds] * rounds
    figures = {
        each: {
            "share": round(result.ratio(each, LIMIT), 3),
            "steps_per_second": round(result.rate(each)),
        }
        for each in result.rates
    }
    return figures, {f"{name}, {each}": why for each, why in result.errors.items()}


def machine() -> dict[str, Any]:
    lines = Path("/proc/cpuinfo").read_text().splitlines() if platform.system() == "Linux" else []
    cpu = {key.strip(): value for key, _, value in (line.partition(": ") for line in lines)}
    return {
        "processor": cpu.get("model name", platform.machine()),
        "cpu_family": cpu.get("cpu family"),  # a virtual machine's model name may say little
        "cores": usable_cores(),
        "system": platform.system(),
        "python": platform.python_version(),
        "versions": {name: importlib.metadata.version(name) for name in PACKAGES},
    }


def table(report: dict[str, Any]) -> str:
    results = report["workloads"]
    rows = [["Subject", *results], ["---"] * (len(results) + 1)]
    for subject in sorted({name for each in results.values() for name in each}, key=_order):
        form, field = (",.0f", "steps_per_second") if subject == LIMIT else (".2f", "share")
        cells = [f"{x[subject][field]:{form}}" if subject in x else "" for x in results.values()]
        rows.append(["The limit, in steps/s" if subject == LIMIT else subject, *cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _order(subject: str) -> tuple[bool, bool, bool, str]:
    return subject == LIMIT, not subject.startswith(SHMVEC), "C++" in subject, subject


def chart(report: dict[str, Any], path: Path) -> None:
    """Show shmvec, both of Gymnasium's classes, and the best class of each other library."""
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(3, 3, figsize=(14, 7.5), layout="constrained")
    for panel, (name, results) in zip(panels.flat, report["workloads"].items(), strict=False):
        best = {}
        for each in sorted(results.keys() - {LIMIT}, key=lambda each: results[each]["share"]):
            best[each if each.startswith((SHMVEC, "Gymnasium")) else each.split()[0]] = each
        shown = sorted(best.values(), key=_order)
        shares = [results[each]["share"] for each in shown]
        colours = ["#1565c0" if SHMVEC in x else "#d7ccc8" if "C++" in x else "grey" for x in shown]
        bars = panel.barh(shown, shares, color=colours)
        panel.bar_label(bars, [f"{share:.2f}" for share in shares], padding=2)
        panel.axvline(1, color="black", linewidth=0.8, linestyle=":")
        panel.set(title=name, xlim=(0, 1.25 * max(1, *shares)), ylim=(7.6, -0.6))
        panel.spines[["top", "right"]].set_visible(False)
    cores = report["machine"]["cores"]
    figure.supxlabel(
        f"Steps per second, as a share of the same Python envs in bare loops ({cores} cores)",
        fontsize=10,
    )
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"default: all of {', '.join(NAMES)}")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--out", type=Path, default=DOCS, help="folder for the JSON and the chart")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(NAMES):
        parser.error(f"unknown workload: {', '.join(unknown)}")
    out = args.out.resolve()
    method = {"rounds": args.rounds, "turn_seconds": TURN_SECONDS}
    report: dict[str, Any] = {"machine": machine(), "method": method, "workloads": {}, "errors": {}}
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)  # MuJoCo writes a log where it runs
        for name in args.workloads or NAMES:
            print(f"measuring {name}", flush=True)
            report["workloads"][name], errors = run_workload(name, args.rounds)
            report["errors"] |= errors
        os.chdir(out)
    (out / "benchmark.json").write_text(json.dumps(report, indent=1) + "\n")
    chart(report, out / "benchmark.png")
    print(table(report))
    for name, why in report["errors"].items():
        print(f"could not run {name}: {why}")


if __name__ == "__main__":
    main()
