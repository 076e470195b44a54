"""`Replayable`: snapshots of a simulator that cannot be saved, by playing its episode again."""

from __future__ import annotations

import contextlib
import copy
import itertools
import sys
from typing import Any, SupportsFloat

import gymnasium

from shmvec._base.envs import generators
from shmvec._base.envs.layers import layers_of
from shmvec._base.errors import SnapshotError
from shmvec._base.objects import script
from shmvec._base.objects.faithful import attributes_of
from shmvec._base.trees import digest_of
from shmvec._snapshot import format_1, layers, meddling, reseeding
from shmvec._snapshot.blobs import BlobReader, Blobs
from shmvec._snapshot.layers import Entry


class Replayable(gymnasium.Wrapper[Any, Any, Any, Any]):
    """A wrapper for single envs, such as Atari's and LunarLander, that have no hooks of their own.

    Before each reset it keeps whatever pickles. Its state is that and the episode's actions, so
    loading takes as long as the episode did. Put it beneath any wrapper that hides a reset.
    """

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        self._unsaved: set[tuple[int, str]] = set()  # by layer and name
        self._start: dict[str, Any] | None = None
        self._moves: list[meddling.Move] = []
        self._obs: object = None
        self._rewards: Any = 0.0
        self._keeps_world = False
        self._watch = meddling.Watch([])

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Keep the env's state, then reset it."""
        self._start = self._before_reset() | {"seed": seed, "options": copy.deepcopy(options)}
        self._moves, self._rewards = [], 0.0
        world = getattr(self.unwrapped, "world", None)
        self._obs, info = self.env.reset(seed=seed, options=options)
        is_same = world is getattr(self.unwrapped, "world", None)
        self._keeps_world = is_same and type(world).__name__ == "b2World"
        self._watch = meddling.Watch(layers_of(self.env))
        return self._obs, info

    def step(self, action: object) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        """Keep the action, then step the env."""
        self._moves += *self._watch.before_step(), ("step", copy.deepcopy(action))
        result = self.env.step(action)
        self._moves[-1:-1] = self._watch.after_step()
        self._obs, self._rewards = result[0], self._rewards + result[1]
        return result

    def save_state(self) -> dict[str, Any]:
        """Return the episode so far."""
        if self._start is None:
            raise SnapshotError("Replayable has no episode before its first reset")
        if self._keeps_world:  # the order of its contacts depends on all earlier episodes
            raise SnapshotError(
                f"{type(self.unwrapped).__name__} keeps its Box2D world from one episode to the "
                "next, so a replay would differ. Let its reset make a new one."
            )
        # A replay ends with the last step, and something may have been set since.
        entries = layers.entries_of(layers_of(self.env))
        return {
            "start": self._start,
            "moves": list(self._moves),
            "arrival": self._arrival(),
            "plain": [tuple(x) for x in entries if x.name and script.is_plain(x.value)],
            "since": copy.copy(self._watch).before_step(),
            "attributes": layers.saved_attributes(self),  # a subclass's too
        }

    def load_state(self, state: dict[str, Any] | tuple[object, ...]) -> None:
        """Play that episode again. It is an error if that does not arrive where it was."""
        state = format_1.replayable(state) if isinstance(state, tuple) else state
        start = state["start"]
        self._go_back_to(start)
        Replayable.reset(self, seed=start["seed"], options=copy.deepcopy(start["options"]))
        for kind, value in state["moves"]:
            if kind == "step":
                Replayable.step(self, copy.deepcopy(value))
            elif kind in meddling.KINDS:
                self._watch.redo((kind, value))
            else:
                self.__shmvec_seed__(value, kind)
                generators.start_anew(value, with_torch=True)
        if self._arrival() != state["arrival"]:
            steps = sum(kind == "step" for kind, _ in state["moves"])
            raise SnapshotError(
                f"a replay of its {steps} steps did not arrive where the episode "
                "was, so it needs save_state() and load_state(state) in place of Replayable"
            )
        layers.load([Entry(*x) for x in state["plain"]], layers_of(self.env), are_all=False)
        for move in state.get("since", ()):
            self._watch.redo(move)
        layers.set_attributes(self, state["attributes"], are_all=False)

    def __shmvec_seed__(self, seed: int, kind: str = "seed") -> None:
        """A restore calls this with its seed, which is part of the episode too."""
        self._moves.append((kind, seed))
        if kind == "seed":
            reseeding.start_anew(self.env, seed, salt=1)
        else:  # all that a seed did in format 1
            seeds = itertools.count(seed)
            for layer in layers_of(self.env):
                reseeding.seed_np_random(layer, seeds)

    def _arrival(self) -> str:
        return digest_of([self._obs, self._rewards])

    def _before_reset(self) -> dict[str, Any]:
        _ = self.np_random  # an unseeded env would make it only during the reset
        own = layers_of(self.env)
        entries = [
            x._replace(value=x.value.cloneState(include_rng=True)) if _is_emulator(x.value) else x
            for x in layers.entries_of(own)
        ]
        start = {"generators": generators.save(), "torch": generators.save_torch()}
        while True:
            blobs = Blobs(level=0)
            try:
                kept = [each for each in entries if each[:2] not in self._unsaved]
                return start | {
                    "recipe": layers.dump(kept, own, blobs, check=False),
                    "blobs": blobs,
                }
            except layers.UnsavedError as error:
                self._unsaved.add(error.entry[:2])

    def _go_back_to(self, start: dict[str, Any]) -> None:
        with contextlib.closing(BlobReader(start["blobs"])) as reader:
            own, entries = layers.read(start["recipe"], layers_of(self.env), reader)
        attributes = []
        for entry in entries:
            live: Any = attributes_of(own[entry.layer]).get(entry.name)
            if _is_emulator(live):
                live.restoreState(entry.value)
            else:
                attributes.append(entry)
        layers.load(attributes, own, are_all=False)
        generators.load(start["generators"])
        if "torch" in sys.modules:  # the env has been reset, so it would have imported it
            generators.load_torch(start["torch"])


def _is_emulator(value: object) -> bool:
    return type(value).__name__ == "ALEInterface"
