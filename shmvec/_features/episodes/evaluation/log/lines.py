"""The log's lines: a header, and then each result as it finishes."""

from __future__ import annotations

import dataclasses
import datetime
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Final, NamedTuple

import numpy as np

from shmvec._base.batch import Transitions, read_on_use
from shmvec._base.errors import BadValueError
from shmvec._base.trees import Tree
from shmvec._features.episodes import state as saved_state
from shmvec._features.episodes.evaluation.log import earlier, identity, steps
from shmvec._features.episodes.evaluation.log.identity import Header
from shmvec._features.episodes.evaluation.log.values import Reader, Writer
from shmvec._features.episodes.result import EpisodeResult, Key

LOG_VERSION: Final = 3
_FORMAT_NAME = "shmvec evaluation log"
_FIELDS = [each.name for each in dataclasses.fields(EpisodeResult)]
_COUNTS = ("index", "repeat", "length", "attempts", "seed", "env_id")
_NOT_FINITE = ("nan", "inf", "-inf")


class Line(NamedTuple):
    result: EpisodeResult
    text: bytes
    time: str | None = None
    has_lost_steps: bool = False


def header_line(header: Header) -> bytes:
    return _encoded({"format": _FORMAT_NAME, "version": LOG_VERSION, **header})


def result_line(
    result: EpisodeResult, entry: steps.Entry | None, more: Mapping[str, object], writer: Writer
) -> bytes:
    fields, forms = {}, {}
    for name in _FIELDS:
        value = entry and entry._asdict() if name == "steps" else getattr(result, name)
        fields[name], form = writer.write(value)
        if form is not None:
            forms[name] = form
    now = datetime.datetime.now().astimezone().isoformat(" ", "seconds")
    return _encoded({**fields, "time": now, **more} | ({"types": forms} if forms else {}))


def _encoded(fields: Mapping[str, object]) -> bytes:
    return json.dumps(fields).encode() + b"\n"


class Reading(NamedTuple):
    """How a log is to be read."""

    path: str  # as the user gave it
    place: Path
    reader: Reader
    expected: Header | None = None
    trees: Mapping[str, Tree] | None = None  # of the steps that versions 1 and 2 hold as JSON


class Contents:
    """All that a log says. Only its last line may be unsound, as a kill can cut that short.

    Attributes:
        lines: Each episode's last, failed or not, in the order in which they were written.
        digests: By index, and then by what they are of.
        sound_bytes: The length up to a line that was cut short, or None if none was.
    """

    def __init__(self, lines: Iterable[bytes], reading: Reading) -> None:
        self.header: Header | None = None
        self.lines: dict[Key, Line] = {}
        self.digests: dict[int, dict[str, str]] = {}
        self.sound_bytes: int | None = None
        self.ends_a_line = True
        self._reading = reading
        position, damaged = 0, None
        for number, line in enumerate(lines, 1):
            if line.strip(b" \t\r\n\xef\xbb\xbf"):
                if damaged is not None:
                    raise self._refusal(damaged, "is damaged: it is not JSON")
                if not self._take(number, line):
                    damaged, self.sound_bytes = number, position
            if damaged is None:
                self.ends_a_line = line.endswith(b"\n")
            position += len(line)

    def _take(self, number: int, line: bytes) -> bool:
        """Return False for a line that may have been cut short."""
        try:
            text = line.decode("utf-8-sig")
            fields = json.loads(text)
        except UnicodeDecodeError:
            raise self._refusal(number, "is not in UTF-8, as an evaluation log is") from None
        except (ValueError, RecursionError):
            self._require_cut_short(number, line)
            return False
        try:
            if self.header is None:
                self._take_header(number, fields)
            else:
                self._take_result(number, fields, f"{text.strip()}\n".encode(), self.header)
        except BadValueError:
            raise
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            cause = f"{error} is missing" if type(error) is KeyError else error
            raise self._refusal(number, f"is damaged: it is not a result ({cause})") from None
        return True

    def _require_cut_short(self, number: int, line: bytes) -> None:
        if b"\r" in line.strip():  # many lines, which must not pass for a cut one
            raise self._refusal(number, "has a bare CR: end lines with LF") from None
        start = b'{"index":' if self.header else b'{"format": "' + _FORMAT_NAME.encode()
        if not start.startswith(line.strip(b" \r\n\0")[: len(start)]):
            raise self._refusal(number, "is not of an evaluation log") from None
        if line.endswith(b"\n") and line.rstrip(b", \r\n").endswith(b"}"):  # so it is not cut
            raise self._refusal(number, "is damaged: it is not JSON") from None

    def _take_header(self, number: int, fields: object) -> None:
        if not isinstance(fields, dict) or fields.get("format") != _FORMAT_NAME:
            raise self._refusal(number, "is not the header of an evaluation log")
        fields = {"rank": 0, "world_size": 1} | fields
        names = ("version", "seed", "chunk", *saved_state.Identity._fields)
        header = {name: _whole(fields.get(name)) for name in names} | {"tag": fields.get("tag")}
        if type(version := header["version"]) is int and version > LOG_VERSION:
            raise self._refusal(number, f"has version {version}: it needs a newer shmvec")
        for name in names:
            may_lack = name in ("seed", "chunk", "size", "max_steps") and header[name] is None
            if type(header[name]) is not int and not may_lack:
                raise self._refusal(number, f"is damaged: its {name} is {header[name]!r}")
        del header["version"]  # which the logs of one evaluation need not share
        self.header = header
        self._take_envs(number, header, fields.get("envs"))

    def _take_envs(self, number: int, header: Header, envs: object) -> None:
        if envs is not None and not identity.are_facts(envs):
            raise self._refusal(number, "is damaged: each of its envs' entries is a pair, or null")
        header["envs"] = envs
        if self._reading.expected is not None:
            identity.require_same(self._reading.path, header, self._reading.expected)

    def _take_result(
        self, number: int, fields: dict[str, Any], text: bytes, header: Header
    ) -> None:
        if fields.get("format") == _FORMAT_NAME and "index" not in fields:
            raise self._refusal(number, "begins a second log. Keep each in a file of its own.")
        if header["envs"] is None and "envs" in fields:  # the first since an upgrade
            self._take_envs(number, header, fields["envs"])
        forms, read = fields.get("types") or {}, self._reading.reader.read
        own: dict[str, Any] = {x: read(fields[x], forms.get(x)) for x in _FIELDS if x in fields}
        own |= {name: _whole(own[name]) for name in _COUNTS if name in own}
        if isinstance(total := own["episode_return"], list):
            own["episode_return"] = np.array(total, np.float64)
        elif type(total) is int or (type(total) is str and total in _NOT_FINITE):
            own["episode_return"] = float(total)
        if own.get("failed_step") is not None:
            own["failed_step"] = tuple(own["failed_step"])
        own["steps"], has_lost_steps = self._steps(own.get("steps"))
        result, source = EpisodeResult(**own), f"line {number} of {self._reading.path}"
        whose = saved_state.Identity._make(header[x] for x in saved_state.Identity._fields)
        saved_state.check_result(result, whose, source)
        self.lines.pop(key := (result.index, result.repeat), None)
        self.lines[key] = Line(result, text, fields.get("time"), has_lost_steps)
        if digests := fields.get("digests") or earlier.digests_in(fields):
            self.digests[result.index] = dict(digests)

    def _steps(self, given: dict[str, Any] | None) -> tuple[Transitions | None, bool]:
        """Also return whether their file is gone or cut short, if that matters."""
        reading = self._reading
        if given is None or "file" not in given:
            return None if given is None else earlier.steps_from_json(given, reading.trees), False
        entry = steps.Entry(given["file"], int(given["size"]), int(given["count"]))
        stored = steps.Stored(entry, reading.place, reading.reader.may_import)
        return read_on_use(stored), reading.trees is not None and not stored.is_there()

    def _refusal(self, number: int, problem: str) -> BadValueError:
        return BadValueError(f"line {number} of {self._reading.path} {problem}")


def _whole(value: object) -> object:
    """A table's tools write 3 as 3.0, if its column has gaps."""
    return int(value) if type(value) is float and value.is_integer() else value
