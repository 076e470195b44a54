"""The evaluation log's lines: a header, and then each result as it finishes."""

from __future__ import annotations

import dataclasses
import json
import math
import os
from collections.abc import Iterable, Mapping
from typing import Any, Final, cast

import numpy as np

from shmvec._base.batch import Transitions
from shmvec._base.errors import BadValueError
from shmvec._base.trees import Array, is_tensor
from shmvec._features.episodes import state as saved_state
from shmvec._features.episodes.evaluation.episode_steps import steps_from_json
from shmvec._features.episodes.result import EpisodeResult, Key

LOG_VERSION: Final = 2
_FORMAT_NAME = "shmvec evaluation log"
_DEEPEST = 50
_FIELDS = {each.name for each in dataclasses.fields(EpisodeResult)}
_NOT_FINITE = ("nan", "inf", "-inf")


def read_log(path: str | os.PathLike[str]) -> list[EpisodeResult]:
    """Return the last result of each episode in an evaluation's log, by index and then repeat.

    It changes nothing, so the evaluation may still be running.
    """
    with open(path, "rb") as lines:
        results = Contents(os.fspath(path), lines, None).results
    return [
        dataclasses.replace(each, steps=each.steps and steps_from_json(each.steps, None))
        for _, each in sorted(results.items())
    ]


def header_of(seed: int | None, identity: saved_state.Identity) -> dict[str, object]:
    return {"format": _FORMAT_NAME, "version": LOG_VERSION, "seed": seed, **identity._asdict()}


def result_line(result: EpisodeResult, digest: str | None) -> str:
    return json.dumps(_as_json(vars(result) | {"digest": digest}, 0)) + "\n"


class Contents:
    """All that a log says. Only its last line may be unsound, as a kill can cut that short.

    Attributes:
        results: Each episode's last, failed or not. Its `steps` are as JSON has them.
        sound_bytes: The length up to a line that was cut short, or None if none was.
    """

    def __init__(
        self, path: str, lines: Iterable[bytes], expected: Mapping[str, object] | None
    ) -> None:
        self.results: dict[Key, EpisodeResult] = {}
        self.digests: dict[int, str] = {}
        self.identity: saved_state.Identity | None = None
        self.sound_bytes: int | None = None
        self.ends_a_line = True
        self._path, self._expected = path, expected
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
            fields = json.loads(line.decode("utf-8-sig"))
        except ValueError:
            if b"\r" in line.strip():  # many lines, which must not pass for a cut one
                raise self._refusal(number, "has a bare CR: end lines with LF") from None
            start = b'{"index":' if self.identity else b'{"format": "' + _FORMAT_NAME.encode()
            if not start.startswith(line.strip(b" \r\n\0")[: len(start)]):
                raise self._refusal(number, "is not of an evaluation log") from None
            if line.endswith(b"\n") and line.rstrip(b", \r\n").endswith(b"}"):  # so it is not cut
                raise self._refusal(number, "is damaged: it is not JSON") from None
            return False
        if self.identity is None:
            self.identity = self._checked_header(number, fields)
            return True
        try:
            self._take_result(number, fields, self.identity)
        except BadValueError:
            raise
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise self._refusal(number, f"is damaged: it is not a result ({error})") from None
        return True

    def _checked_header(self, number: int, fields: object) -> saved_state.Identity:
        if not isinstance(fields, dict) or fields.get("format") != _FORMAT_NAME:
            raise self._refusal(number, "is not the header of an evaluation log")
        if fields.get("version") not in (1, LOG_VERSION):
            raise self._refusal(
                number, f"has version {fields.get('version')!r}: it needs a newer shmvec"
            )
        fields = {"rank": 0, "world_size": 1} | fields | {"version": LOG_VERSION}
        for name, value in (self._expected or {}).items():
            if fields.get(name) != value:
                raise BadValueError(
                    f"{self._path} is the log of an evaluation with {name}={fields.get(name)}, but "
                    f"this one has {name}={value}. Give another log, or remove that one."
                )
        return saved_state.Identity._make(map(fields.get, saved_state.Identity._fields))

    def _take_result(
        self, number: int, fields: dict[str, Any], identity: saved_state.Identity
    ) -> None:
        own = {name: value for name, value in fields.items() if name in _FIELDS}
        if isinstance(total := own["episode_return"], list):
            own["episode_return"] = np.array(total, np.float64)
        elif total in _NOT_FINITE:
            own["episode_return"] = float(total)
        if own.get("failed_step") is not None:
            own["failed_step"] = tuple(own["failed_step"])
        result = EpisodeResult(**own)
        saved_state.check_result(result, identity, f"line {number} of {self._path}")
        self.results[result.index, result.repeat] = result
        if isinstance(fields.get("digest"), str):
            self.digests[result.index] = fields["digest"]

    def _refusal(self, number: int, problem: str) -> BadValueError:
        return BadValueError(f"line {number} of {self._path} {problem}")


def _as_json(value: object, depth: int) -> object:
    if isinstance(value, np.ndarray | np.generic) or is_tensor(value):
        value = cast(Array, value).tolist()
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, int | float):
        fits = math.isfinite(value) if isinstance(value, float) else -(2**63) <= value < 2**64
        return value if fits else repr(value)
    if depth < _DEEPEST:
        if isinstance(value, Transitions):
            value = vars(value)
        if isinstance(value, Mapping):
            return {
                key if isinstance(key, str) else repr(key): _as_json(each, depth + 1)
                for key, each in value.items()
            }
        if isinstance(value, list | tuple):
            return [_as_json(each, depth + 1) for each in value]
    return repr(value)
