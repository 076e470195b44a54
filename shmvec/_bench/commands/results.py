"""`shmvec results`."""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import TypeAlias

import numpy as np

import shmvec
from shmvec._bench.commands import BAD_INPUT
from shmvec._bench.commands.result_keys import as_group, label_of, place_of, value_of
from shmvec._bench.commands.text import harmless, table
from shmvec._features.episodes.evaluation.log.reading import Logs, read_logs
from shmvec._features.episodes.evaluation.summary import Summary, in_words

SUMMARY = "Print the mean score in an evaluation's logs, with its confidence interval."
_MOST_ERRORS = 5

# By their values of the keys in `--by`. None is for the failed episodes that lack them.
_Groups: TypeAlias = list[tuple[tuple[Hashable, ...] | None, Summary]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "A KEY is a field of a result, such as length or truncated, or a key of its last info. "
        "Write a.b for a key within a key, and info.length for one with a field's name."
    )
    parser.add_argument("logs", nargs="+", metavar="LOG", help="one for each rank")
    parser.add_argument("--score", default="return", metavar="KEY", help="default: return")
    parser.add_argument(
        "--by", action="append", default=[], metavar="KEY", help="group by it; may be repeated"
    )


def run(args: argparse.Namespace) -> int:
    logs = read_logs(args.logs)
    score = functools.partial(value_of, key=args.score)
    whole, groups = shmvec.summarize(logs.results, score), []
    if args.by:
        found = shmvec.summarize(
            logs.results, score, lambda x: tuple(as_group(value_of(x, k)) for k in args.by)
        )
        groups = sorted(found.items(), key=lambda item: place_of(item[0]))
    show = _as_json if args.json else _as_lines
    with contextlib.suppress(BrokenPipeError):  # `head` has seen enough
        print("\n".join(show(args, logs, whole, groups)), flush=True)
    return 0


def refusal(args: argparse.Namespace) -> tuple[str, int]:
    logs = repr(args.logs[0]) if len(args.logs) == 1 else f"these {len(args.logs)} logs"
    return f"summarise {logs}", BAD_INPUT


def _errors(logs: Logs) -> list[tuple[str, int]]:
    errors = (each.error for each in logs.results if each.error is not None)
    return Counter(each.partition("\n")[0] for each in errors).most_common()


def _gaps(logs: Logs) -> list[str]:
    gaps = []
    if len(logs.results) < (logs.expected or 0):
        gaps.append(f"only {len(logs.results)} of {logs.expected} episodes are here")
    if logs.missing_ranks:
        gaps.append(f"no log is given for rank {', '.join(map(str, logs.missing_ranks))}")
    return gaps


def _as_lines(
    args: argparse.Namespace, logs: Logs, whole: Summary, groups: _Groups
) -> Iterator[str]:
    if logs.tag is not None:
        yield harmless(f"Tag: {label_of(logs.tag)}")
    if gaps := _gaps(logs):
        yield f"INCOMPLETE: {', and '.join(gaps)}. The final score may be far from this one."
    elif logs.expected is None:
        yield "MAY BE INCOMPLETE: the log has no size of its dataset, so it cannot tell."
    others = [""] * (len(args.by) - 1)
    named = [([*map(label_of, key)] if key else ["(unknown)", *others], x) for key, x in groups]
    element = ["element"] if np.ndim(whole.mean) else []
    rows = [[*args.by, *element, args.score, "95% interval", "episodes", "failed"]]
    for labels, summary in [*named, (["(all)", *others] if args.by else [], whole)]:
        for at, words in zip(np.ndindex(np.shape(summary.mean)), in_words(summary), strict=True):
            figures = [*(words if summary.count else "--"), str(summary.count), str(summary.failed)]
            rows.append([*labels, *[str(list(at))] * len(element), *figures])
    yield from table(rows, len(args.by) + len(element))
    if errors := _errors(logs):
        yield "\nFailed episodes are left out of the score:"
        yield from (harmless(f"{count:>6}  {error}") for error, count in errors[:_MOST_ERRORS])
        if rest := sum(count for _, count in errors[_MOST_ERRORS:]):
            yield f"{rest:>6}  with other errors, which --json lists"


def _as_json(
    args: argparse.Namespace, logs: Logs, whole: Summary, groups: _Groups
) -> Iterator[str]:
    def figures(summary: Summary) -> dict[str, object]:
        """JSON has neither NaN nor infinity."""
        fields = vars(summary).items()
        return {name: np.where(np.isfinite(x), x, np.array(None)).tolist() for name, x in fields}

    fields = {
        "logs": args.logs,
        "tag": logs.tag,
        "expected": logs.expected,
        "missing_ranks": logs.missing_ranks,
        "complete": False if _gaps(logs) else None if logs.expected is None else True,
        "score": args.score,
        **figures(whole),
        "groups": [
            {"group": key and dict(zip(args.by, key, strict=True)), **figures(summary)}
            for key, summary in groups
        ],
        "errors": dict(_errors(logs)),
    }
    yield json.dumps(fields, indent=2)
