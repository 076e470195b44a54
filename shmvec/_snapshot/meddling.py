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

from shmvec._base.envs import generators
from shmvec._base.objects import script

Move: TypeAlias = tuple[str, Any]
KINDS: Final = ("attribute", "np_random", "global generators")
_LARGE_ARRAYS_BYTES = 1 << 20  # in an episode
_PIECE_BYTES = 256


class Watch:
    """It follows some layers from the end of a reset on."""

    def __init__(self, layers: Sequence[object]) -> None:
        self._layers = [layer for layer in layers if hasattr(layer, "__dict__")]
        self._room = _LARGE_ARRAYS_BYTES
        self._before = generators.mark_of_globals()
        self._globals: list[bytes] | None = None  # as they are now, if a replay would differ
        self._pieces: dict[bytes, bytes] = {}
        self._note()

    def before_step(self) -> list[Move]:
        moves: list[Move] = []
        for at, (layer, (seen, bits, mark)) in enumerate(
            zip(self._layers, self._seen, strict=True)
        ):
            space = vars(layer)
            if len(space) != len(seen) or not all(map(operator.is_, space.values(), seen.values())):
                new = [x for x in space.items() if x[1] is not seen.get(x[0], seen)]
                kept = [(name, copy.deepcopy(x)) for name, x in new if self._has_room_for(x)]
                moves += [("attribute", (at, *each)) for each in kept]
                bits = _bits_in(space)
            if bits is not None and generators.mark_of(bits) != mark:
                moves.append(("np_random", (at, bits.state)))
        if (now := generators.mark_of_globals()) != self._before:
            self._before, self._globals = now, self._in_pieces(pickle.dumps(generators.save()))
        return moves

    def after_step(self) -> list[Move]:
        """Return what else belongs before the step. It is large, so only if the step has drawn."""
        self._note()
        if (mark := generators.mark_of_globals()) == self._before:
            return []
        self._before, state, self._globals = mark, self._globals, None
        return [("global generators", state)] if state else []

    def redo(self, move: Move) -> None:
        kind, value = move
        if kind == "attribute":
            vars(self._layers[value[0]])[value[1]] = copy.deepcopy(value[2])
        elif kind == "np_random":
            vars(self._layers[value[0]])["_np_random"].bit_generator.state = value[1]
        else:
            generators.load(pickle.loads(b"".join(value)))

    def _note(self) -> None:
        spaces = [(space := vars(layer).copy(), _bits_in(space)) for layer in self._layers]
        self._seen = [(space, bits, bits and generators.mark_of(bits)) for space, bits in spaces]

    def _in_pieces(self, state: bytes) -> list[bytes]:
        """A few draws change little of it, so it shares most of its pieces with the last."""
        pieces = [state[at : at + _PIECE_BYTES] for at in range(0, len(state), _PIECE_BYTES)]
        pieces = [self._pieces.get(each, each) for each in pieces]
        self._pieces = dict(zip(pieces, pieces, strict=True))
        return pieces

    def _has_room_for(self, value: object) -> bool:
        """A frame that `render` keeps must not pile up."""
        if not isinstance(value, np.ndarray | np.generic) or value.dtype.hasobject:
            return script.is_plain(value)
        if value.nbytes > max(self._room, _PIECE_BYTES):
            return False
        self._room -= value.nbytes
        return True


def _bits_in(space: dict[str, object]) -> np.random.BitGenerator | None:
    found = space.get("_np_random")
    return found.bit_generator if type(found) is np.random.Generator else None
