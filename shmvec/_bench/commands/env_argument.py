"""For the commands that run an env of the user's."""

from __future__ import annotations

import argparse
import ast
import contextlib
import os
import sys
from collections.abc import Iterator

from shmvec._bench import target
from shmvec._engine import PoolOptions

_STDOUT, _STDERR = 1, 2


def add_env(parser: argparse.ArgumentParser) -> None:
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


@contextlib.contextmanager
def using_env(args: argparse.Namespace) -> Iterator[target.Target]:
    """The user's code may print, here or in a worker, and that must not get into the JSON."""
    PoolOptions()  # says so if this platform cannot run shmvec
    kept = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)
    try:
        yield target.resolve(args.env, dict(args.env_kwargs))
    finally:
        sys.stdout.flush()
        os.dup2(kept, _STDOUT)
        os.close(kept)


def _keyword(text: str) -> tuple[str, object]:
    name, equals, value = text.partition("=")
    if not (equals and name.isidentifier()):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, {"true": True, "false": False}.get(value, value)
