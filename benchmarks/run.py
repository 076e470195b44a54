"""`make bench`: every workload against every peer. Writes JSON, a table and the README's chart."""

from __future__ import annotations

import argparse
import importlib.metadata
import json
import os
import platform
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import peers
from benchmarks.workloads import WORKLOADS
from shmvec._bench import subjects
from shmvec._bench.measure import TURN_SECONDS, Subject, measure
from shmvec._bench.subjects import LIMIT, SHMVEC
from shmvec._transport.machine import usable_cores

DOCS = Path(__file__).parents[1].resolve() / "docs"
ENVPOOL = "EnvPool (its own C++ envs)"
COLUMNS = (SHMVEC, "Gymnasium async", "Gymnasium sync", "SB3", "Tianshou", "TorchRL", ENVPOOL)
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
    """Return subjects named "column" or "column: variant". A column shows its best variant."""
    workload = WORKLOADS[name]
    found: dict[str, Subject] = {
        SHMVEC: partial(subjects.shmvec_subject, workload),
        LIMIT: partial(subjects.limit, workload),
        "Gymnasium async": partial(subjects.gym_async, workload),
        "Gymnasium sync": partial(subjects.gym_sync, workload),
    }
    for cls in ("SubprocVecEnv", "DummyVecEnv"):
        found[f"SB3: {cls}"] = partial(peers.sb3, workload, cls)
    for cls in ("SubprocVectorEnv", "ShmemVectorEnv", "DummyVectorEnv"):
        found[f"Tianshou: {cls}"] = partial(peers.tianshou, workload, cls)
    for cls in ("ParallelEnv", "AsyncEnvPool"):
        found[f"TorchRL: {cls}"] = partial(peers.torchrl, workload, cls)
    family, size = name.split("-")[0], workload.num_envs
    if family in peers.ENVPOOL_TASKS:
        for batch in (size, size // 2):
            found[f"{ENVPOOL}: batch_size={batch}"] = partial(
                peers.envpool, workload, family, batch
            )
    return found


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


def best(results: dict[str, Any], column: str) -> float | None:
    shares = [row["share"] for name, row in results.items() if name.split(":")[0] == column]
    return max(shares, default=None)


def table(report: dict[str, Any]) -> str:
    rows = [["Workload", *COLUMNS, "Limit, steps/s"], ["---"] * (len(COLUMNS) + 2)]
    for name, results in report["workloads"].items():
        shares = (best(results, column) for column in COLUMNS)
        cells = ["" if share is None else f"{share:.2f}" for share in shares]
        rows.append([name, *cells, f"{results[LIMIT]['steps_per_second']:,.0f}"])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def chart(report: dict[str, Any], path: Path) -> None:
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(2, 3, figsize=(10, 4.6), sharey=True, layout="constrained")
    colours = ["#1565c0"] + ["#9e9e9e"] * 5 + ["#d7ccc8"]
    for panel, (name, results) in zip(panels.flat, report["workloads"].items(), strict=False):
        shares = [best(results, column) for column in COLUMNS]
        bars = panel.barh(COLUMNS, [min(share or 0, 1.2) for share in shares], color=colours)
        panel.bar_label(
            bars, ["n/a" if each is None else f"{each:.2f}" for each in shares], padding=2
        )
        panel.axvline(1, color="black", linewidth=0.8, linestyle=":")
        panel.set(title=name, xlim=(0, 1.45), xticks=[0, 0.5, 1], ylim=(len(COLUMNS) - 0.4, -0.6))
        panel.spines[["top", "right"]].set_visible(False)
    cores = report["machine"]["cores"]
    figure.supxlabel(
        f"Steps per second, as a share of the same Python envs in bare loops ({cores} cores)",
        fontsize=10,
    )
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"default: all of {', '.join(WORKLOADS)}")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--out", type=Path, default=DOCS, help="folder for the JSON and the chart")
    args = parser.parse_args()
    if unknown := set(args.workloads) - WORKLOADS.keys():
        parser.error(f"unknown workload: {', '.join(unknown)}")
    out = args.out.resolve()
    method = {"rounds": args.rounds, "turn_seconds": TURN_SECONDS}
    report: dict[str, Any] = {"machine": machine(), "method": method, "workloads": {}, "errors": {}}
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)  # MuJoCo writes a log where it runs
        for name in args.workloads or WORKLOADS:
            print(f"measuring {name}", flush=True)
            result = measure(entrants(name), args.rounds, essential=SHMVEC)
            report["workloads"][name] = {
                each: {
                    "share": round(result.ratio(each, LIMIT), 3),
                    "steps_per_second": round(result.rate(each)),
                }
                for each in result.rates
            }
            report["errors"] |= {f"{name}, {each}": why for each, why in result.errors.items()}
        os.chdir(out)
    (out / "benchmark.json").write_text(json.dumps(report, indent=1) + "\n")
    chart(report, out / "benchmark.png")
    print(table(report))
    for name, why in report["errors"].items():
        print(f"could not run {name}: {why}")


if __name__ == "__main__":
    main()
