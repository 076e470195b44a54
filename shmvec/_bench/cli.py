"""The `shmvec` command."""

from __future__ import annotations

import argparse
import ast
import contextlib
import dataclasses
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence

import shmvec
from shmvec._bench import report, target
from shmvec._bench.subjects import Workload
from shmvec._engine import PoolOptions

_FAILED, _BAD_INPUT, _COULD_NOT_TELL, _INTERRUPTED = 1, 2, 3, 130
_STDOUT, _STDERR = 1, 2


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    is_check = args.command == "check"
    try:
        PoolOptions()  # says so if this platform cannot run shmvec
        return _check(args) if is_check else _bench(args)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception as error:
        verb, reason = "check" if is_check else "measure", " ".join(str(error).split())
        print(f"shmvec: cannot {verb} {args.env!r}: {reason or repr(error)}", file=sys.stderr)
        return _BAD_INPUT if is_check else _FAILED


def _bench(args: argparse.Namespace) -> int:
    with _printing_to_stderr():
        found = target.resolve(args.env, dict(args.env_kwargs))
        workload = Workload(found.factory, args.num_envs, args.num_workers)
        figures = {"env": args.env, **report.gather(workload, found, args.tune)}
    if args.json:
        print(json.dumps(figures, indent=2))
    else:
        report.show(figures, args.tune)
    return 0


def _check(args: argparse.Namespace) -> int:
    with _printing_to_stderr():
        found = target.resolve(args.env, dict(args.env_kwargs))
        result = shmvec.check(found.factory, args.steps, timeout=args.timeout)
    fields = {"env": args.env, "steps": args.steps, **dataclasses.asdict(result)}
    print(json.dumps(fields, indent=2) if args.json else result)
    verdicts = result.repeats, result.shares, result.restores
    if False in verdicts:
        return _FAILED
    return _COULD_NOT_TELL if None in verdicts else 0


@contextlib.contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """The user's code may print, here or in a worker, and that must not get into the JSON."""
    kept = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, _STDOUT)
        os.close(kept)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="shmvec", description=shmvec.__doc__)
    parser.add_argument("--version", action="version", version=f"shmvec {shmvec.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    common = [_common_arguments()]

    summary = "Measure shmvec against Gymnasium's vector envs, and against the limit, on your env."
    bench = commands.add_parser("bench", parents=common, help=summary, description=summary)
    bench.add_argument("--num-envs", type=_at_least(1), default=16, metavar="N", help="default: 16")
    bench.add_argument(
        "--num-workers",
        type=_at_least(0),
        metavar="W",
        help="default: one for each env, or for each core if the env is self-contained",
    )
    bench.add_argument("--tune", action="store_true", help="find the best workers, threads and k")

    summary = "Find out whether your env repeats, may share a process, and can be restored."
    codes = "It exits with 0 if all three hold, 1 if one fails, and 3 if it could not tell."
    check = commands.add_parser(
        "check", parents=common, help=summary, description=summary, epilog=codes
    )
    check.add_argument("--steps", type=int, default=300, help="of each run; default: 300")
    check.add_argument(
        "--timeout", type=float, default=30.0, help="seconds until a call is hung; default: 30"
    )
    return parser


def _common_arguments() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("env", metavar="ENV_ID", help="a Gymnasium id, module:id or module:factory")
    parser.add_argument(
        "--env-kwargs",
        nargs="+",
        action="extend",
        default=[],
        type=_keyword,
        metavar="NAME=VALUE",
        help="for the env; a value is a Python literal, or else text",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    return parser


def _keyword(text: str) -> tuple[str, object]:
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
