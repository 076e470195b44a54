"""`Replayable`: snapshots of a simulator that cannot be saved, by playing its episode again."""

from __future__ import annotations

import contextlib
import copy
from typing import Any

import gymnasium

from shmvec._data import script
from shmvec._data.trees import digest_of
from shmvec._errors import SnapshotError
from shmvec._group import generators
from shmvec._group.building import layers_of
from shmvec._snapshot import layers
from shmvec._snapshot.layers import Entry
from shmvec._snapshot.pickler import BlobReader
from shmvec._snapshot.stored import Blobs

_Base: Any = gymnasium.Wrapper


class Replayable(_Base):  # type: ignore[misc]
    """A wrapper for single envs, such as Atari's and LunarLander, that have no hooks of their own.

    Before each reset it keeps whatever pickles. Its state is that and the episode's actions, so
    loading takes as long as the episode did. Put it beneath any wrapper that hides a reset.
    """

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        self._unsaved: set[tuple[int, str]] = set()  # by layer and name
        self._start: dict[str, Any] | None = None
        self._moves: list[tuple[str, Any]] = []
        self._obs: object = None
        self._rewards: Any = 0.0

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._start = self._before_reset() | {"seed": seed, "options": copy.deepcopy(options)}
        self._moves, self._rewards = [], 0.0
        self._obs, info = self.env.reset(seed=seed, options=options)
        return self._obs, info

    def step(self, action: Any) -> Any:
        self._moves.append(("step", copy.deepcopy(action)))
        result = self.env.step(action)
        self._obs, self._rewards = result[0], self._rewards + result[1]
        return result

    def save_state(self) -> object:
        """Return the episode so far."""
        if self._start is None:
            raise SnapshotError("Replayable has no episode before its first reset")
        # What was set since the reset may not show in a replay.
        plain = [
            tuple(each) for each in self._entries() if each.name and script.is_plain(each.value)
        ]
        return self._start, list(self._moves), self._arrival(), plain

    def load_state(self, state: Any) -> None:
        """Play that episode again. It is an error if that does not arrive where it was."""
        start, moves, arrival, plain = state
        own = layers_of(self.env)
        with contextlib.closing(BlobReader(Blobs(start["blobs"]))) as reader:
            entries = layers.read(start["recipe"], own, reader)
        attributes = []
        for entry in entries:
            live: Any = getattr(own[entry.layer], entry.name, None)
            if _is_emulator(live):
                live.restoreState(entry.value)
            else:
                attributes.append(entry)
        layers.load(attributes, own, _as_it_is, None)
        generators.load(start["generators"])
        self.reset(seed=start["seed"], options=copy.deepcopy(start["options"]))
        for kind, value in moves:
            (self.step if kind == "step" else self._start_anew)(copy.deepcopy(value))
        if self._arrival() != arrival:
            raise SnapshotError(
                f"a replay of its {len(moves)} steps did not arrive where the episode was, so it "
                "needs save_state() and load_state(state) in place of Replayable"
            )
        layers.load([Entry(*each) for each in plain], own, _as_it_is, None)

    def _start_anew(self, seed: int, with_globals: bool = True) -> None:
        """A restore's seed is part of the episode too."""
        self._moves.append(("seed", seed))
        generators.start_anew(layers_of(self.env), seed, with_globals)

    def _arrival(self) -> str:
        return digest_of([self._obs, self._rewards])

    def _entries(self) -> list[Entry]:
        return layers.entries_of(layers_of(self.env), _as_it_is)

    def _before_reset(self) -> dict[str, Any]:
        _ = self.np_random  # an unseeded env would make it only during the reset
        entries = [
            x._replace(value=x.value.cloneState(include_rng=True)) if _is_emulator(x.value) else x  # type: ignore[attr-defined]
            for x in self._entries()
        ]
        while True:
            blobs = Blobs(level=0)
            try:
                kept = [each for each in entries if each[:2] not in self._unsaved]
                recipe = layers.dump(kept, layers_of(self.env), blobs)
            except layers.UnsavedError as error:
                self._unsaved.add(error.entry[:2])
            else:
                return {"recipe": recipe, "blobs": blobs.stored, "generators": generators.save()}


def _is_emulator(value: object) -> bool:
    return type(value).__name__ == "ALEInterface"


def _as_it_is(value: object) -> object:
    return value
