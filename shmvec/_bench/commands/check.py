"""`shmvec check`."""

from __future__ import annotations

import argparse
import dataclasses
import json

import shmvec
from shmvec._bench.commands import BAD_INPUT, COULD_NOT_TELL, FAILED
from shmvec._bench.commands.env_argument import add_env, using_env

SUMMARY = "Find out whether your env repeats, may share a process, and can be restored."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It exits with 0 if all three hold, 1 if one fails, and 3 if it could not tell."
    add_env(parser)
    parser.add_argument("--steps", type=int, default=300, help="of each run; default: 300")
    parser.add_argument(
        "--timeout", type=float, default=30.0, help="seconds until a call is hung; default: 30"
    )


def run(args: argparse.Namespace) -> int:
    with using_env(args) as found:
        result = shmvec.check(found.factory, args.steps, timeout=args.timeout)
    fields = {"env": args.env, "steps": args.steps, **dataclasses.asdict(result)}
    print(json.dumps(fields, indent=2) if args.json else result)
    verdicts = result.repeats, result.shares, result.restores
    if False in verdicts:
        return FAILED
    return COULD_NOT_TELL if None in verdicts else 0


def refusal(args: argparse.Namespace) -> tuple[str, int]:
    return f"check {args.env!r}", BAD_INPUT
