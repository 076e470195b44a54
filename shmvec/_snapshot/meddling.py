"""What others do to an env between its steps, so that a replay can do it again.

A wrapper above draws from the env's `np_random` or from the global generators, or sets one of its
attributes, as `set_attr` does too.
"""

from __future__ import annotations

import copy
import operator
import pickle
from collections.abc import Sequence
from typing import Any, Final, TypeAlias

import numpy as np

from shmvec._data import script
from shmvec._group import generators

Move: TypeAlias = tuple[str, Any]
KINDS: Final = ("attribute", "np_random", "global generators")


class Watch:
    """It follows some layers from the end of a reset on."""

    def __init__(self, layers: Sequence[object]) -> None:
        self._layers = [layer for layer in layers if hasattr(layer, "__dict__")]
        self._globals = self._globals_before = generators.mark_of_globals()  # as a replay has them
        self._globals_set: bytes | None = None
        self._note()

    def before_step(self) -> list[Move]:
        moves: list[Move] = []
        for at, (space, seen) in enumerate(zip(map(vars, self._layers), self._seen, strict=True)):
            if len(space) != len(seen) or not all(map(operator.is_, space.values(), seen.values())):
                new = [x for x in space.items() if x[1] is not seen.get(x[0], seen)]
                moves += [
                    ("attribute", (at, name, copy.deepcopy(x))) for name, x in new if _is_data(x)
                ]
            if _mark_in(space) not in (self._marks[at], None):
                moves.append(("np_random", (at, space["_np_random"].bit_generator.state)))
        self._globals_before = generators.mark_of_globals()
        are_moved = self._globals_before != self._globals
        self._globals_set = pickle.dumps(generators.save()) if are_moved else None
        return moves

    def after_step(self) -> list[Move]:
        """Return what else belongs before the step. It is large, so only if the step has drawn."""
        self._note()
        if (mark := generators.mark_of_globals()) == self._globals_before:
            return []
        self._globals = mark
        return [("global generators", self._globals_set)] if self._globals_set else []

    def redo(self, kind: str, value: Any) -> None:
        if kind == "attribute":
            vars(self._layers[value[0]])[value[1]] = copy.deepcopy(value[2])
        elif kind == "np_random":
            vars(self._layers[value[0]])["_np_random"].bit_generator.state = value[1]
        else:
            generators.load(pickle.loads(value))

    def _note(self) -> None:
        self._seen = [vars(layer).copy() for layer in self._layers]
        self._marks = [_mark_in(space) for space in self._seen]


def _mark_in(space: dict[str, object]) -> bytes | None:
    found = space.get("_np_random")
    return generators.mark_of(found.bit_generator) if type(found) is np.random.Generator else None


def _is_data(value: object) -> bool:
    is_numbers = isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject
    return is_numbers or script.is_plain(value)
