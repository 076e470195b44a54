"""Open an evaluation's log, and say what it answers for."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from shmvec._base.source import Keywords
from shmvec._base.trees import Tree
from shmvec._engine import Pool
from shmvec._features.episodes.evaluation.log import identity
from shmvec._features.episodes.evaluation.log.file import Log
from shmvec._features.episodes.evaluation.log.lines import Line
from shmvec._features.episodes.evaluation.log.samples import CheckedPass
from shmvec._features.episodes.result import EpisodeResult
from shmvec._features.episodes.schedule import Schedule
from shmvec._vector.face import Envs

_logger = logging.getLogger("shmvec")


class Asked(NamedTuple):
    """The arguments of `evaluate` that concern the log, beside those that the schedule has."""

    path: str | os.PathLike[str]
    envs: Envs
    seed: int | None
    chunk: int | None
    tag: object
    to_reset: Callable[[object], Keywords] | None
    is_grouped: bool
    trees: Mapping[str, Tree] | None  # of the steps, if they are kept


class Resumed(NamedTuple):
    log: Log
    results: list[EpisodeResult]
    digests: Mapping[int, Mapping[str, str]]  # of each sample, by the time that it has a result


@contextlib.contextmanager
def resumed(asked: Asked, schedule: Schedule, pool: Pool) -> Iterator[Resumed]:
    """The schedule then runs only what the log lacks."""
    tag, (facts, modules) = identity.plain_tag(asked.tag), identity.describe(asked.envs, pool)
    whose = schedule.identity()
    call = {"seed": asked.seed, **whose._asdict(), "chunk": asked.chunk}
    header = {**call, "tag": tag, "envs": facts}
    with contextlib.closing(Log(asked.path, header, modules, asked.trees)) as log:
        reused = [x for x in log.found.lines.values() if _answers(x, asked.trees is not None)]
        results = [
            x.result if asked.trees else dataclasses.replace(x.result, steps=None) for x in reused
        ]
        counts = Counter(each.index for each in results)
        finished = {index for index in counts if counts[index] == whose.repeats}
        checked = CheckedPass(
            schedule.shard, asked.to_reset, finished, log.found.digests, log.path, asked.is_grouped
        )
        if reused:
            _logger.warning("%s", _notice(log, reused))
        log.begin()
        schedule.shard = checked  # type: ignore[assignment]
        schedule.to_reset = None if asked.to_reset is None else checked.arguments_of
        keys = {(each.index, each.repeat) for each in results}
        done: list[object] = [vars(x) | {"info": {}, "steps": None} for x in results]
        tries = [[*key, count] for key, count in log.tries().items() if key not in keys]
        state = {"seed": asked.seed, "results": done, "tries": tries}
        schedule.load_state_dict(schedule.state_dict() | state)
        yield Resumed(log, results, checked.digests)


def _answers(line: Line, needs_steps: bool) -> bool:
    has_steps = line.result.steps is not None and not line.has_lost_steps
    return line.result.error is None and (has_steps or not needs_steps)


def _notice(log: Log, reused: list[Line]) -> str:
    first, last = reused[0].time, reused[-1].time
    if last is None:  # an earlier version's lines have no time
        changed = datetime.datetime.fromtimestamp(os.path.getmtime(log.path)).astimezone()
        last = changed.isoformat(" ", "seconds")
    when = f"at {last}" if first == last else f"from {first} to {last}" if first else f"by {last}"
    text = f"Reusing {len(reused)} result{'s' * (len(reused) > 1)} of {log.path}, logged {when}."
    if (tag := log.found.header and log.found.header["tag"]) is not None:
        text += f" Its tag is {tag!r}."
    else:
        text += " A log cannot see the policy: if that has changed, use a new log, with a `tag`."
    if first is None:
        text += " An earlier shmvec began it, which did not note the envs or the infos' types."
    if inexact := ", ".join(sorted(log.reader.inexact)):
        text += f" These come back as text or as plain data: {inexact}."
    return text
