"""The `shmvec` command."""

from __future__ import annotations

import argparse
import ast
import contextlib
import dataclasses
import functools
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rich.console import Console
from rich.progress import Progress
from rich.table import Table

import shmvec
from shmvec import _core
from shmvec._bench import target, tune
from shmvec._bench.measure import ROUNDS, cores_in_use, measure
from shmvec._bench.subjects import (
    FIRST_K,
    LIMIT,
    SHMVEC,
    Workload,
    shmvec_subject,
    standard_subjects,
    verdict,
)
from shmvec._pool.options import PoolOptions
from shmvec._transport.machine import usable_cores

_BUSY_SHARE = 0.25  # of our cores, taken by others
_BUSY_SPREAD = 0.4


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        PoolOptions()  # says so if this platform cannot run shmvec
        with contextlib.redirect_stdout(sys.stderr):  # the user's module may print
            found = target.resolve(args.env, dict(args.env_kwargs))
        workload = Workload(found.factory, args.num_envs, args.num_workers)
        taken = cores_in_use()
        report = _tune(workload, found) if args.tune else _compare(workload)
        spare = (os.cpu_count() or 1) - usable_cores()
        crowded = max(taken, cores_in_use()) > spare + _BUSY_SHARE * usable_cores()
        report["too_busy"] = crowded or report.get("spread", 0) > _BUSY_SPREAD
        with contextlib.redirect_stdout(sys.stderr):
            report["verdict"] = verdict(workload)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        reason = " ".join(str(error).split())
        print(f"shmvec: cannot measure {args.env!r}: {reason}", file=sys.stderr)
        return 1
    report = {"env": args.env, "num_envs": args.num_envs, "cores": usable_cores(), **report}
    report["compiled"] = _core.choose().compiled
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        if report["too_busy"]:
            print("The machine was too busy to trust these figures. Measure again when it is idle.")
        print(_core.HOW_TO_SWITCH[report["compiled"]])
        (_print_tuning if args.tune else _print_comparison)(report)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="shmvec", description=shmvec.__doc__)
    parser.add_argument("--version", action="version", version=f"shmvec {shmvec.__version__}")
    summary = "Measure shmvec against Gymnasium's vector envs, and against the limit, on your env."
    commands = parser.add_subparsers(dest="command", required=True)
    bench = commands.add_parser("bench", help=summary, description=summary)
    bench.add_argument("env", metavar="ENV_ID", help="a Gymnasium id, module:id or module:factory")
    bench.add_argument("--num-envs", type=_at_least(1), default=16, metavar="N", help="default: 16")
    bench.add_argument(
        "--num-workers", type=_at_least(0), metavar="W", help="default: one for each usable core"
    )
    bench.add_argument(
        "--env-kwargs",
        nargs="+",
        action="extend",
        default=[],
        type=_keyword,
        metavar="NAME=VALUE",
        help="for the env; a value is a Python literal, or else text",
    )
    bench.add_argument("--tune", action="store_true", help="find the best workers, threads and k")
    bench.add_argument("--json", action="store_true", help="print JSON instead of a table")
    return parser


def _keyword(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not (equals and name.isidentifier()):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, {"true": True, "false": False}.get(value, value)


def _at_least(minimum: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}")
        return int(text)

    return integer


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
    subjects = standard_subjects(workload)
    halves = dataclasses.replace(workload, k=max(workload.num_envs // 2, 1))
    first_k = functools.partial(shmvec_subject, halves)
    subjects = {SHMVEC: subjects[SHMVEC], FIRST_K: first_k, **subjects}
    with _progress(len(subjects) * (ROUNDS + 1)) as advance:
        result = measure(subjects, on_turn=advance, essential=SHMVEC)
    workers = usable_cores() if workload.num_workers is None else workload.num_workers
    return {
        "num_workers": min(workers, workload.num_envs),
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


def _tune(workload: Workload, found: target.Target) -> dict[str, Any]:
    with _progress(tune.turns(workload)) as advance:
        best, default, ratios = tune.tune(workload, advance)
    opening = found.opening.replace("NUM_ENVS", str(workload.num_envs), 1)
    code = f"envs = {opening}, num_workers={best.num_workers}{', threaded=True' * best.threaded})"
    if best.k:
        code += f"  # step with envs.recv({best.k}) and envs.send(actions, batch.env_ids)"
    ranked = sorted(ratios.items(), key=lambda item: -item[1])
    return {
        "settings": [{**setting._asdict(), "ratio_to_default": ratio} for setting, ratio in ranked],
        "default": default._asdict(),
        "best": best._asdict(),
        "code": code,
    }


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


def _print_tuning(report: dict[str, Any]) -> None:
    title = "{env}: {num_envs} envs, {cores} cores".format(**report)
    table = _table(title, "workers", "k", "speed over the default")
    for row in report["settings"]:
        k = str(row["k"] or "lock-step")
        table.add_row(
            str(row["num_workers"]) + " with threads" * row["threaded"],
            k,
            f"{row['ratio_to_default']:.2f}x",
        )
    Console().print(table)
    print(f"\nWith the default: {report['verdict']}")
    print(f"\nUse:\n    {report['code']}")
