"""The `shmvec` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

import shmvec
from shmvec._bench.commands import INTERRUPTED, bench, check, results
from shmvec._bench.commands.text import harmless

_COMMANDS = {"bench": bench, "check": check, "results": results}


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    command = _COMMANDS[args.command]
    try:
        code: int = command.run(args)
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:
        what, code = command.refusal(args)
        reason = " ".join(str(error).split()) or repr(error)
        print(harmless(f"shmvec: cannot {what}: {reason}"), file=sys.stderr)
    return code


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(harmless(message))  # it may quote a file's name


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="shmvec", description=shmvec.__doc__)
    parser.add_argument("--version", action="version", version=f"shmvec {shmvec.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        own = commands.add_parser(name, help=command.SUMMARY, description=command.SUMMARY)
        command.add_arguments(own)
        own.add_argument("--json", action="store_true", help="print JSON")
    return parser
