"""Tell a wrapper which rows start an episode, and which rows it has missed.

Row rule: whatever makes rows counts them for each env, seen or not, and says which are first ones.
A wrapper notes the count once it has dealt with a row. Any other next count is a gap.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np
from gymnasium.vector import AutoresetMode

from shmvec._data.trees import Array
from shmvec._vector.batch import HAS_FIRST_ROWS
from shmvec._vector.batch_rows import as_numpy


class Source(Protocol):
    """A layer that makes rows: a pool's front end, `FiniteEpisodes` or `ModelRollout`."""

    _first: Array  # of its last lock-step

    def _row_numbers(self) -> Array: ...


class Tracker:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._expected: Array

    def resize(self, size: int) -> None:
        self._expected = self._source._row_numbers() + 1

    def first_of_reset(self, mask: Array | None) -> Array:
        return self._source._first

    def first_of_step(self, terminated: object, truncated: object, infos: dict[str, Any]) -> Array:
        return self._source._first

    def gaps(self, env_ids: Array | None) -> Array | None:
        """Return those of these envs, or of all, whose row before this one was missed."""
        rows = ... if env_ids is None else env_ids
        numbers, expected = self._source._row_numbers()[rows], self._expected[rows]
        if numbers.tobytes() == expected.tobytes():
            return None
        (found,) = np.nonzero(numbers != expected)
        return found if env_ids is None else env_ids[found]

    def note_seen(self, env_ids: Array | None) -> None:
        rows = ... if env_ids is None else env_ids
        self._expected[rows] = self._source._row_numbers()[rows] + 1

    def behind(self) -> Array:
        """Return the idle envs whose latest row was missed."""
        return np.flatnonzero(self._source._row_numbers() + 1 != self._expected)

    def note_error(self) -> None:
        """The counts will show what it took."""


class _Inference(Tracker):
    """For another library's vector env, which tells nothing: go by its flags and its errors."""

    def __init__(self, metadata: dict[str, Any]) -> None:
        mode = AutoresetMode(metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._resets_on_step = mode is AutoresetMode.NEXT_STEP
        self._is_told = bool(metadata.get(HAS_FIRST_ROWS))
        self._had_error = False

    def resize(self, size: int) -> None:
        self._due = np.zeros(size, np.bool_)

    def first_of_reset(self, mask: Array | None) -> Array:
        fresh = np.ones(len(self._due), np.bool_) if mask is None else mask.copy()
        self._due = self._due & ~fresh
        return fresh

    def first_of_step(self, terminated: Any, truncated: Any, infos: dict[str, Any]) -> Array:
        first: Array = infos["first"] if self._is_told else self._due
        if self._resets_on_step:
            self._due = as_numpy(terminated | truncated)
        return first

    def gaps(self, env_ids: Array | None) -> Array | None:
        return np.arange(len(self._due)) if self._had_error else None

    def note_seen(self, env_ids: Array | None) -> None:
        self._had_error = False

    def note_error(self) -> None:
        self._had_error = True


def tracker_for(layers: Iterable[Any]) -> Tracker:
    """`layers` are those beneath the wrapper, outermost first."""
    top, *_ = beneath = list(layers)
    for layer in beneath:
        if layer.num_envs != top.num_envs:  # a wrapper between has rows of its own
            break
        if hasattr(type(layer), "_row_numbers"):
            return Tracker(layer)
    return _Inference(top.metadata)
