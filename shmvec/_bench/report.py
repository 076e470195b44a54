"""Gather the figures of `shmvec bench`, and print them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from shmvec._base.envs.self_contained import Doubt
from shmvec._base.machine import usable_cores
from shmvec._bench import subjects, target, tune
from shmvec._bench.measure import ROUNDS, Subject, cores_in_use, measure
from shmvec._bench.subjects import FIRST_K, LIMIT, SHMVEC, Workload, shmvec_subject
from shmvec._engine import HOW_TO_SWITCH

_BUSY_SHARE = 0.25  # of our cores, taken by others
_BUSY_SPREAD = 0.4


def gather(workload: Workload, found: target.Target, tunes: bool) -> dict[str, Any]:
    taken = cores_in_use()
    trial = subjects.try_out(workload.factories, None if tunes else workload.num_workers)
    figures = _tune(workload, found, trial) if tunes else _compare(workload)
    spare = (os.cpu_count() or 1) - usable_cores()
    crowded = max(taken, cores_in_use()) > spare + _BUSY_SHARE * usable_cores()
    return {
        "num_envs": workload.num_envs,
        "cores": usable_cores(),
        "num_workers": trial.num_workers,
        **figures,
        "too_busy": crowded or figures.get("spread", 0) > _BUSY_SPREAD,
        "verdict": trial.verdict,
        "not_known": [doubt._asdict() for doubt in trial.doubts],
        "compiled": trial.compiled,
    }


def show(report: dict[str, Any], tunes: bool) -> None:
    if report["too_busy"]:
        print("The machine was too busy to trust these figures. Measure again when it is idle.")
    print(HOW_TO_SWITCH[report["compiled"]])
    (_print_tuning if tunes else _print_comparison)(report)


@contextlib.contextmanager
def _progress(total: int) -> Iterator[Callable[[], None]]:
    console = Console(stderr=True)
    # Drawn only between turns: a refresh thread would take time from the subjects.
    bar = Progress(
        console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    )
    with bar if console.is_terminal else contextlib.nullcontext():
        task = bar.add_task("Measuring", total=total)
        yield lambda: bar.update(task, advance=1, refresh=True)


def _compare(workload: Workload) -> dict[str, Any]:
    standard = subjects.standard_subjects(workload)
    halves = dataclasses.replace(workload, k=max(workload.num_envs // 2, 1))
    first_k: Subject = functools.partial(shmvec_subject, halves)
    entrants = {SHMVEC: standard[SHMVEC], FIRST_K: first_k, **standard}
    with _progress(len(entrants) * (ROUNDS + 1)) as advance:
        result = measure(entrants, on_turn=advance, essential=SHMVEC)
    return {
        "results": {
            name: {
                "steps_per_second": result.rate(name),
                "shmvec_ratio": result.ratio(SHMVEC, name),
                "share_of_limit": result.ratio(name, LIMIT) if LIMIT in result.rates else None,
            }
            for name in result.rates
        },
        "k": halves.k,
        "spread": result.spread(LIMIT if LIMIT in result.rates else SHMVEC),
        "errors": result.errors,
    }


def _tune(workload: Workload, found: target.Target, trial: subjects.Trial) -> dict[str, Any]:
    default = tune.Setting(trial.num_workers, None)
    with _progress(tune.turns(workload)) as advance:
        best, best_apart, ratios = tune.tune(workload, default, advance)
    safe = best_apart if trial.doubts else best
    ranked = sorted(ratios.items(), key=lambda item: -item[1])
    return {
        "settings": [
            {
                **setting._asdict(),
                "ratio_to_default": ratio,
                "only_if_self_contained": bool(trial.doubts) and setting.shares(workload),
            }
            for setting, ratio in ranked
        ],
        "default": default._asdict(),
        "best": safe._asdict(),
        "code": _code(workload, found, safe),
        "code_if_self_contained": None if best == safe else _code(workload, found, best),
    }


def _code(workload: Workload, found: target.Target, setting: tune.Setting) -> str:
    opening = found.opening.replace("NUM_ENVS", str(workload.num_envs), 1)
    threads = ", threaded=True" * setting.threaded
    code = f"envs = {opening}, num_workers={setting.num_workers}{threads})"
    if setting.k:
        code += f"  # step with envs.recv({setting.k}) and envs.send(actions, batch.env_ids)"
    return code


def _table(title: str, first: str, *numeric: str) -> Table:
    table = Table(first, title=title, title_justify="left", box=None)
    for heading in numeric:
        table.add_column(heading, justify="right")
    return table


def _print_comparison(report: dict[str, Any]) -> None:
    title = "{env}: {num_envs} envs, {num_workers} workers, {cores} cores".format(**report)
    table = _table(title, "", "steps/s", "share of limit", "shmvec is")
    for name, row in report["results"].items():
        share = row["share_of_limit"]
        table.add_row(
            name,
            f"{row['steps_per_second']:,.0f}",
            "" if share is None else f"{share:.2f}",
            "" if name == SHMVEC else f"{row['shmvec_ratio']:.2f}x",
        )
    Console().print(table)
    print("The limit is the same envs in bare loops on every core, with no communication.")
    for name, error in report["errors"].items():
        print(f"{name} could not run: {error}")
    print(f"First-k takes {report['k']} envs at a time.\n\n{report['verdict']}")
    _print_doubts(report)
    if report["not_known"] and report["num_workers"] < report["num_envs"]:
        print("With --num-workers the envs share processes, for which they must be self-contained.")


def _print_tuning(report: dict[str, Any]) -> None:
    title = "{env}: {num_envs} envs, {cores} cores".format(**report)
    table = _table(title, "workers", "k", "speed over the default", "")
    for row in report["settings"]:
        k = str(row["k"] or "lock-step")
        table.add_row(
            str(row["num_workers"]) + " with threads" * row["threaded"],
            k,
            f"{row['ratio_to_default']:.2f}x",
            "only if self-contained" * row["only_if_self_contained"],
        )
    Console().print(table)
    print(f"\nWith the default: {report['verdict']}")
    _print_doubts(report)
    if code := report["code_if_self_contained"]:
        print(f"\nFaster, but the env must be self-contained (see `shmvec check`):\n    {code}")
    print(f"\nUse:\n    {report['code']}")


def _print_doubts(report: dict[str, Any]) -> None:
    for doubt in report["not_known"]:
        if doubt["reason"] not in report["verdict"]:
            print(Doubt(**doubt).in_full())
