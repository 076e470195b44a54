"""Keep an evaluation's log whole on disk, whatever happens to its file meanwhile."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import logging
import os
import weakref
from collections.abc import Container, Mapping
from pathlib import Path

from shmvec._base.batch import read_on_use
from shmvec._base.errors import BadValueError, ShmvecError
from shmvec._base.trees import Tree
from shmvec._features.episodes.evaluation.log import lines, steps
from shmvec._features.episodes.evaluation.log.identity import Header
from shmvec._features.episodes.evaluation.log.lines import Contents, Line, Reading
from shmvec._features.episodes.evaluation.log.lost_tries import LostTries
from shmvec._features.episodes.evaluation.log.values import Reader, Writer
from shmvec._features.episodes.result import EpisodeResult, Key

_logger = logging.getLogger("shmvec")
_open: weakref.WeakSet[io.FileIO] = weakref.WeakSet()


class Log:
    """The file is locked while this is open, and is only ever appended to.

    But a last line that was cut short is dropped, once all before it has proved sound.

    Steps rule: an episode's steps are whole in their file before its line names that. So a kill
    leaves at most a file that no line names.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        header: Header,
        may_import: Container[str],
        trees: Mapping[str, Tree] | None,
    ) -> None:
        self.path, self._header = os.fspath(path), header
        self.reader = Reader(may_import)
        self._place = Path(path).absolute()  # a policy may change the working directory
        self._reading = Reading(self.path, self._place.resolve(), self.reader, header, trees)
        self._told: set[str] = set()
        self._has_envs = False
        self._size = 0  # as we left it
        self._file: io.FileIO
        self._lost = LostTries(self._place)
        self.found = self._open()
        self._entered = dict(self.found.lines)

    def begin(self) -> None:
        """Until now nothing has been written, so a refusal has changed nothing."""
        if self.found.header is None:  # those of a log that has been removed
            self._lost.forget()
        self._make_ready(self.found)

    def append(self, result: EpisodeResult, digests: Mapping[str, str]) -> EpisodeResult:
        """Return it with its steps on disk, unless some of them cannot come back from there."""
        self.mend()
        key, place, entry = (result.index, result.repeat), self._reading.place, None
        writer = Writer()
        if result.steps is not None and self.path != os.devnull:
            entry = steps.save(result.steps, place, key, writer.inexact)
            if not writer.inexact:
                stored = steps.Stored(entry, place, self.reader.may_import)
                result = dataclasses.replace(result, steps=read_on_use(stored))
        more = {"digests": digests} | ({} if self._has_envs else {"envs": self._header["envs"]})
        self._write(text := lines.result_line(result, entry, more, writer))
        self._entered[key], self._has_envs = Line(result, text), True
        if new := writer.inexact - self._told:
            self._told |= new
            _logger.warning(
                "%s holds only the repr or the data of these: %s. To get a value back as it was, "
                "let the env or the policy give numbers, text, arrays or plain objects.",
                *(self.path, ", ".join(sorted(new))),
            )
        return result

    def tries(self) -> dict[Key, int]:
        """Return how often each episode had been begun when the log was opened."""
        tries = self._lost.read()
        for key, line in self.found.lines.items():
            tries[key] = max(tries.get(key, 0), line.result.attempts)
        return tries

    def note_tries(self, tries: Mapping[Key, int]) -> None:
        self._lost.note(tries if self.path != os.devnull else {})

    def finish(self) -> None:
        """Every episode has a result now."""
        self.mend()
        self._lost.forget()

    def mend(self) -> None:
        """If an editor has saved or removed the file, open the new one and add what it lacks."""
        with contextlib.suppress(FileNotFoundError):
            if not self._file.closed:
                named, ours = self._place.stat(), os.fstat(self._file.fileno())
                is_ours = os.path.samestat(named, ours) and named.st_size == self._size
                if is_ours or self.path == os.devnull:
                    return
        self.close()
        self._make_ready(there := self._open())
        for key, line in self._entered.items():
            if key not in there.lines or there.lines[key].result.attempts < line.result.attempts:
                self._write(line.text)

    def close(self) -> None:
        self._file.close()

    def _open(self) -> Contents:
        self._place.parent.mkdir(parents=True, exist_ok=True)
        self._file = io.FileIO(self._place, "a+")
        try:
            if self.path != os.devnull and not self._place.is_file():
                raise BadValueError(f"a log is read back, so {self.path} must be a plain file")
            self._lock()
            with open(self._file.fileno(), "rb", closefd=False) as file:
                file.seek(0)
                found = Contents(file, self._reading)
                self._size = file.tell() if found.sound_bytes is None else found.sound_bytes
        except BaseException:
            self.close()
            raise
        return found

    def _make_ready(self, found: Contents) -> None:
        if found.sound_bytes is not None:
            self._file.truncate(self._size)
        self._write(b"" if found.ends_a_line else b"\n")
        self._write(b"" if found.header else lines.header_line(self._header))
        # An earlier version's header stays, and so its next line tells of the envs.
        self._has_envs = found.header is None or found.header["envs"] is not None

    def _lock(self) -> None:
        import fcntl

        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ShmvecError(f"{self.path} is being written by another evaluation") from None
        except OSError:
            return  # some cluster file systems have no locks
        _open.add(self._file)

    def _write(self, data: bytes) -> None:
        left = memoryview(data)
        try:
            while left:
                left = left[self._file.write(left) :]
        except OSError as error:
            with contextlib.suppress(OSError):
                self._file.truncate(self._size)
            error.filename = self.path
            raise
        self._size += len(data)


def _close_in_child() -> None:
    """Or the child would hold the lock after this process has been killed."""
    for file in list(_open):
        with contextlib.suppress(OSError):
            file.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)
