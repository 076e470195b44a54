"""The evaluation log: JSON Lines, with a header and then each result as it finishes."""

from __future__ import annotations

import contextlib
import json
import math
import os
import weakref
from collections.abc import Mapping
from typing import Any, Final

import numpy as np

from shmvec._data.trees import is_tensor
from shmvec._episodes import state as saved_state
from shmvec._episodes.passes import EpisodeResult, Key
from shmvec._errors import BadValueError, ShmvecError
from shmvec._vector.batch import Transitions

LOG_VERSION: Final = 1
_FORMAT_NAME = "shmvec evaluation log"
_DEEPEST = 50

_open: weakref.WeakSet[Any] = weakref.WeakSet()


class Log:
    """`results` holds what the file has for each episode: its last line, failed or not.

    The file is locked while this is open. Nothing in it changes unless all of it is sound, and then
    only a last line that was cut short.
    """

    def __init__(self, path: Any, seed: int | None, identity: saved_state.Identity) -> None:
        import fcntl

        self.results: dict[Key, EpisodeResult] = {}
        self._path, self._identity = os.fspath(path), identity
        self._header = {"format": _FORMAT_NAME, "version": LOG_VERSION, "seed": seed}
        self._header |= {name: getattr(identity, name) for name in ("size", "repeats", "max_steps")}
        self._file = open(self._path, "a+b", buffering=0)  # noqa: SIM115
        try:
            if self._path != os.devnull and not os.path.isfile(self._path):
                raise BadValueError(f"a log is read back, so {self._path} must be a plain file")
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ShmvecError(f"{self._path} is being written by another evaluation") from None
            _open.add(self._file)
            self._resume()
        except BaseException:
            self.close()
            raise

    def append(self, result: EpisodeResult) -> None:
        self._write(json.dumps(_as_json(vars(result), 0)) + "\n")

    def close(self) -> None:
        self._file.close()

    def _write(self, text: str) -> None:
        data = memoryview(text.encode())
        while data:
            data = data[self._file.write(data) :]

    def _resume(self) -> None:
        sound = position = 0  # bytes up to the end of the last good line, and read so far
        damaged, last = None, b"\n"
        with open(self._file.fileno(), "rb", closefd=False) as lines:
            lines.seek(0)
            for number, line in enumerate(lines, 1):
                position += len(line)
                if not line.strip(b" \t\r\n\xef\xbb\xbf"):
                    continue
                if damaged is not None:
                    raise self._refusal(damaged, "is damaged: it is not JSON")
                try:
                    fields = json.loads(line.decode("utf-8-sig"))
                except ValueError:
                    damaged = number
                    if b"\r" in line.strip():  # many lines, which must not pass for a cut one
                        raise self._refusal(number, "has a bare CR: end lines with LF") from None
                    if not self._may_be_cut(line, is_header=not sound):
                        raise self._refusal(number, "is not of an evaluation log") from None
                    continue
                (self._take_result if sound else self._check_header)(number, fields)
                sound, last = position, line
        if damaged is not None:
            self._file.truncate(sound)
        elif position > sound:
            last = line
        ending = "" if last.endswith(b"\n") else "\n"
        self._write(ending + ("" if sound else json.dumps(self._header) + "\n"))

    def _may_be_cut(self, line: bytes, is_header: bool) -> bool:
        start = b'{"format": "' + _FORMAT_NAME.encode() if is_header else b'{"index":'
        return start.startswith(line.strip(b" \r\n\0")[: len(start)])

    def _check_header(self, number: int, fields: Any) -> None:
        if not isinstance(fields, dict) or fields.get("format") != _FORMAT_NAME:
            raise self._refusal(number, "is not the header of an evaluation log")
        if fields.get("version") != LOG_VERSION:
            raise self._refusal(
                number, f"has version {fields.get('version')!r}: it needs a newer shmvec"
            )
        for name, value in self._header.items():
            if fields.get(name) != value:
                raise BadValueError(
                    f"{self._path} is the log of an evaluation with {name}={fields.get(name)}, but "
                    f"this one has {name}={value}. Give another log, or remove that one."
                )

    def _take_result(self, number: int, fields: Any) -> None:
        try:
            if fields["episode_return"] in ("nan", "inf", "-inf"):
                fields["episode_return"] = float(fields["episode_return"])
            result = EpisodeResult(**fields)
        except (KeyError, TypeError) as error:
            raise self._refusal(number, f"is damaged: it is not a result ({error})") from None
        saved_state.check_result(result, self._identity, f"line {number} of {self._path}")
        self.results[result.index, result.repeat] = result

    def _refusal(self, number: int, problem: str) -> BadValueError:
        return BadValueError(f"line {number} of {self._path} {problem}")


def _as_json(value: Any, depth: int) -> Any:
    if isinstance(value, np.ndarray | np.generic) or is_tensor(value):
        value = value.tolist()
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


def _close_in_child() -> None:
    """Or the child would hold the lock after this process has been killed."""
    for file in list(_open):
        with contextlib.suppress(OSError):
            file.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)
