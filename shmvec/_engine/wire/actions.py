"""Move actions to their envs without changing their type.

Arrays of the declared shape go through the ring in the caller's dtype. Anything else is pickled.
Either way each env receives an object of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Final, cast

import numpy as np

from shmvec._base.arguments import LeafBatches
from shmvec._base.objects import pickling
from shmvec._base.trees import Array, Ids
from shmvec._engine.core import Core
from shmvec._engine.wire.ring import ACTION_ITEM_BYTES, Ring

# An *encoding* says how a request's actions lie in the ring.
NOT_IN_RING: Final = 0
_AS_DECLARED = 1  # a nested batch whose leaves all have their declared dtype
_DTYPES = {code: np.dtype(char) for code, char in enumerate("?bBhHiIlLefd", start=2)}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_IMMUTABLE = frozenset({int, float, bool, str, type(None)})


class ActionViews(dict[int, tuple[Array, ...]]):
    """By encoding, every env's action as an array for each leaf. They are made on first use."""

    def __init__(self, ring: Ring) -> None:
        self._ring = ring

    def __missing__(self, code: int) -> tuple[Array, ...]:
        dtypes: list[Any] = [_DTYPES.get(code, x.dtype) for x in self._ring.layout.actions.leaves]
        self[code] = views = tuple(self._ring.action_view(*each) for each in enumerate(dtypes))
        return views


class ActionRing:
    """The caller's end of the actions' way to their envs."""

    def __init__(self, core: Core, ring: Ring, is_at_hand: bool = False) -> None:
        """Even a ring that is not shared will do, if it `is_at_hand` for the envs."""
        self._scatter, self._views = core.scatter, ActionViews(ring)
        self._tree = tree = ring.layout.actions
        self._fits = (ring.layout.shared or is_at_hand) and all(
            leaf.dtype is not None and leaf.dtype.itemsize <= ACTION_ITEM_BYTES
            for leaf in tree.leaves
        )
        self._codes = _CODES if self._fits and tree.is_leaf else {}

    def write(self, actions: object, env_ids: Ids) -> int:
        """Write a batch to these envs' rows if the ring keeps it as it is. Return its encoding."""
        if type(actions) is np.ndarray:
            code = self._codes.get(actions.dtype)
            if code and self._scatter(self._views[code][0], actions, env_ids):
                return code
        elif type(actions) is LeafBatches and self._fits:
            pairs = zip(self._views[_AS_DECLARED], actions.leaves, strict=True)
            if all(self._scatter(view, batch, env_ids) for view, batch in pairs):
                return _AS_DECLARED
        return NOT_IN_RING

    def pack(
        self, actions: object, positions: Sequence[int], dumps: Callable[[object, str], bytes]
    ) -> bytes | list[object]:
        """Pickle the actions at `positions` of a batch."""
        if type(actions) is np.ndarray and actions.dtype.kind in "biuf":
            return dumps(actions.take(positions, 0), "the actions")
        if type(actions) is LeafBatches:
            nest = self._tree.unflatten
            chosen = [nest([leaf[at] for leaf in actions.leaves]) for at in positions]
        else:
            chosen = [cast(Sequence[object], actions)[at] for at in positions]
        return [
            action if type(action) in _IMMUTABLE else dumps(action, "an action")
            for action in chosen
        ]


def unpack(packed: bytes | list[object]) -> Iterable[object]:
    """Undo `ActionRing.pack`."""
    if isinstance(packed, bytes):
        return pickling.loads(packed)  # type: ignore[no-any-return]
    return [pickling.loads(item) if type(item) is bytes else item for item in packed]
