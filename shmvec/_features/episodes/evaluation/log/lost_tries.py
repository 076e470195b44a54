"""Count the tries that gave no result, beside the log, each of whose lines is a result."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Final

from shmvec._features.episodes.result import Key

SUFFIX: Final = ".tries"


class LostTries:
    """Each line of the file has an index, a repeat, and the tries so far."""

    def __init__(self, log: Path) -> None:
        self._path = log.with_name(log.name + SUFFIX)

    def read(self) -> dict[Key, int]:
        tries = {}
        for line in self._path.read_bytes().splitlines() if self._path.exists() else ():
            with contextlib.suppress(ValueError, TypeError):  # a kill has cut it short
                index, repeat, count = map(int, json.loads(line))
                tries[index, repeat] = count
        return tries

    def note(self, tries: Mapping[Key, int]) -> None:
        if tries:
            with self._path.open("a") as file:
                file.writelines(f"\n{json.dumps([*key, count])}" for key, count in tries.items())

    def forget(self) -> None:
        self._path.unlink(missing_ok=True)
