"""`shmvec bench`."""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable

from shmvec._bench import report
from shmvec._bench.commands import FAILED
from shmvec._bench.commands.env_argument import add_env, using_env
from shmvec._bench.subjects import Workload

SUMMARY = "Measure shmvec against Gymnasium's vector envs, and against the limit, on your env."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_env(parser)
    parser.add_argument(
        "--num-envs", type=_at_least(1), default=16, metavar="N", help="default: 16"
    )
    parser.add_argument(
        "--num-workers",
        type=_at_least(0),
        metavar="W",
        help="default: one for each env, or for each core if the env is self-contained",
    )
    parser.add_argument("--tune", action="store_true", help="find the best workers, threads and k")


def run(args: argparse.Namespace) -> int:
    with using_env(args) as found:
        workload = Workload(found.factory, args.num_envs, args.num_workers)
        figures = {"env": args.env, **report.gather(workload, found, args.tune)}
    if args.json:
        print(json.dumps(figures, indent=2))
    else:
        report.show(figures, args.tune)
    return 0


def refusal(args: argparse.Namespace) -> tuple[str, int]:
    return f"measure {args.env!r}", FAILED


def _at_least(minimum: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}")
        return int(text)

    return integer
