"""Keep an evaluation's log whole on disk, whatever happens to its file meanwhile."""

from __future__ import annotations

import contextlib
import io
import json
import os
import weakref
from collections.abc import Mapping
from pathlib import Path

from shmvec._base.errors import BadValueError, ShmvecError
from shmvec._features.episodes import state as saved_state
from shmvec._features.episodes.evaluation import log_format
from shmvec._features.episodes.evaluation.log_format import Contents
from shmvec._features.episodes.evaluation.lost_tries import LostTries
from shmvec._features.episodes.result import EpisodeResult, Key

_open: weakref.WeakSet[io.FileIO] = weakref.WeakSet()


class Log:
    """The file is locked while this is open, and is only ever appended to.

    But a last line that was cut short is dropped, once all before it has proved sound.
    """

    def __init__(
        self, path: str | os.PathLike[str], seed: int | None, identity: saved_state.Identity
    ) -> None:
        self.path, self._header = os.fspath(path), log_format.header_of(seed, identity)
        self._place = Path(path).absolute()  # a policy may change the working directory
        self._size = 0  # as we left it
        self._file: io.FileIO
        self.found = self._open()
        self._lost = LostTries(self._place)
        if self.found.identity is None:  # those of a log that has been removed
            self._lost.forget()
        digests = self.found.digests
        self._entered = {key: (x, digests.get(x.index)) for key, x in self.found.results.items()}

    def append(self, result: EpisodeResult, digest: str | None) -> None:
        self.mend()
        self._write(log_format.result_line(result, digest))
        self._entered[result.index, result.repeat] = result, digest

    def tries(self) -> dict[Key, int]:
        """Return how often each episode had been begun when the log was opened."""
        tries = self._lost.read()
        for key, result in self.found.results.items():
            tries[key] = max(tries.get(key, 0), result.attempts)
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
        there = self._open().results
        for key, (result, digest) in self._entered.items():
            if key not in there or there[key].attempts < result.attempts:
                self._write(log_format.result_line(result, digest))

    def close(self) -> None:
        self._file.close()

    def _open(self) -> Contents:
        self._place.parent.mkdir(parents=True, exist_ok=True)
        self._file = io.FileIO(self._place, "a+")
        try:
            if self.path != os.devnull and not self._place.is_file():
                raise BadValueError(f"a log is read back, so {self.path} must be a plain file")
            self._lock()
            with open(self._file.fileno(), "rb", closefd=False) as lines:
                lines.seek(0)
                found = Contents(self.path, lines, self._header)
                self._size = lines.tell() if found.sound_bytes is None else found.sound_bytes
            if found.sound_bytes is not None:
                self._file.truncate(self._size)
            self._write("" if found.ends_a_line else "\n")
            self._write("" if found.identity else json.dumps(self._header) + "\n")
        except BaseException:
            self.close()
            raise
        return found

    def _lock(self) -> None:
        import fcntl

        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ShmvecError(f"{self.path} is being written by another evaluation") from None
        except OSError:
            return  # some cluster file systems have no locks
        _open.add(self._file)

    def _write(self, text: str) -> None:
        data = left = memoryview(text.encode())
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
