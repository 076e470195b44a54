"""Tell a wrapper which rows start an episode, which rows it has missed, and what the envs paid.

Row rule: whatever makes rows counts them for each env, seen or not, and says which are first ones.
A wrapper notes the count once it has dealt with a row. Any other next count is a gap.

Once asked to, it also notes each row's reward before any wrapper can change that. An env has one
row under way at most, so the note holds until that row has reached the top.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Protocol, cast

import numpy as np
from gymnasium.vector import AutoresetMode

from shmvec._base.batch import HAS_FIRST_ROWS, Batch
from shmvec._base.leaves import as_numpy, with_rewards
from shmvec._base.trees import Array


class OwnRewards:
    """The reward of each env's latest row, as the env paid it."""

    def __init__(self, size: int) -> None:
        self._rewards = np.zeros(size)

    def note(self, env_ids: Array, rewards: Array) -> None:
        self._rewards = with_rewards(self._rewards, 1, env_ids, rewards)

    def note_all(self, rewards: Array) -> None:
        self._rewards = as_numpy(rewards).astype(np.float64)

    def of(self, batch: Batch) -> Array:
        return self._rewards[batch.env_ids]


class Source(Protocol):
    """A layer that makes rows: a pool's front end, `FiniteEpisodes` or `ModelRollout`."""

    _first: Array  # of its last lock-step
    _own_rewards: OwnRewards | None  # None until it is asked for them

    def _row_numbers(self) -> Array: ...


class Tracker:
    rewards_beneath: OwnRewards | None = None  # to read, if the wrapper reports returns
    _own_rewards: OwnRewards | None = None  # to write, if it stands in for a source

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


def source_of(layers: Sequence[Any]) -> Source | None:
    """Return the layer that makes the rows of the first of these, if it is one of ours."""
    for layer in layers:
        if layer.num_envs != layers[0].num_envs:  # a wrapper between has rows of its own
            break
        if hasattr(type(layer), "_row_numbers"):
            return cast(Source, layer)
    return None


def tracker_for(layers: Iterable[Any]) -> Tracker:
    """`layers` are those beneath the wrapper, outermost first."""
    source = source_of(beneath := list(layers))
    return _Inference(beneath[0].metadata) if source is None else Tracker(source)
