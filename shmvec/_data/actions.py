"""Move actions to their envs without changing their type.

Arrays of the declared shape go through the ring in the caller's dtype. Anything else is pickled.
Either way each env receives an object of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Final

import numpy as np

from shmvec._data import pickling
from shmvec._data.messages import ENCODING_SHIFT
from shmvec._data.ring import ACTION_ITEM_BYTES, Ring
from shmvec._data.trees import Array

PICKLED: Final = 0
_AS_DECLARED = 1  # a nested batch whose leaves all have their declared dtype
_DTYPES = {code: np.dtype(char) for code, char in enumerate("?bBhHiIlLefd", start=2)}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_IMMUTABLE = frozenset({int, float, bool, str, type(None)})


class LeafBatches:
    """A batch of nested actions, as one sequence for each leaf of the action space."""

    def __init__(self, leaves: list[Any]) -> None:
        self.leaves = leaves


class ActionRing:
    """Both ends of the actions' way through a ring."""

    def __init__(self, ring: Ring) -> None:
        self._ring = ring
        self._tree = tree = ring.layout.actions
        fixed = ring.layout.shared and all(
            leaf.dtype is not None and leaf.dtype.itemsize <= ACTION_ITEM_BYTES
            for leaf in tree.leaves
        )
        self._shape = tree.leaves[0].shape if fixed and tree.is_leaf else None
        self._views: dict[int, Array] = {}
        # The dtype and shape of the last whole batch, its place, and its part of a command.
        self.usual: tuple[Any, Any, Any, int] = (None, None, None, PICKLED)
        self._leaf_views = [
            ring.action_view(index, leaf.dtype)
            for index, leaf in enumerate(tree.leaves)
            if fixed and leaf.dtype is not None
        ]

    def view(self, code: int) -> Array | None:
        """Return every env's action as one array, if `code` stands for one."""
        if code not in self._views and code in _DTYPES:
            self._views[code] = self._ring.action_view(0, _DTYPES[code])
        return self._views.get(code)

    def write_all(self, actions: Any) -> int:
        """`write` to every row, and note how in `usual`."""
        code = self.write(actions, ...)
        if code in _DTYPES:
            self.usual = (actions.dtype, actions.shape, self._views[code], code << ENCODING_SHIFT)
        return code

    def write(self, actions: Any, rows: Any) -> int:
        """Write a batch to `rows` if the ring would not change it, and return its code."""
        if type(actions) is np.ndarray:
            code = _CODES.get(actions.dtype)
            if code is not None and actions.shape[1:] == self._shape:
                self.view(code)[rows] = actions  # type: ignore[index]
                return code
        elif type(actions) is LeafBatches and self._leaf_views:
            pairs = list(zip(self._leaf_views, actions.leaves, strict=True))
            if all(_same_rows(view, batch) for view, batch in pairs):
                for view, batch in pairs:
                    view[rows] = batch
                return _AS_DECLARED
        return PICKLED

    def read(self, code: int, rows: Any) -> Iterable[Any]:
        """Return the actions that `write` stored in `rows`."""
        view = self.view(code)
        if view is not None:
            if type(rows) is slice:
                return view[rows].copy()
            items = map(view.__getitem__, rows)  # those of a 1-D array are copies already
            return items if view.ndim == 1 else map(np.ndarray.copy, items)
        leaves = [view[rows].copy() for view in self._leaf_views]
        return map(self._tree.unflatten, zip(*leaves, strict=True))

    def pack(
        self, actions: Any, positions: Sequence[int], dumps: Callable[[Any, str], bytes]
    ) -> bytes | list[Any]:
        """Pickle the actions at `positions` of a batch."""
        if type(actions) is np.ndarray and actions.dtype.kind in "biuf":
            return dumps(actions.take(positions, 0), "the actions")
        if type(actions) is LeafBatches:
            nest = self._tree.unflatten
            chosen = [nest([leaf[at] for leaf in actions.leaves]) for at in positions]
        else:
            chosen = [actions[at] for at in positions]
        return [
            action if type(action) in _IMMUTABLE else dumps(action, "an action")
            for action in chosen
        ]


def unpack(packed: bytes | list[Any]) -> Iterable[Any]:
    """Undo `ActionRing.pack`."""
    if isinstance(packed, bytes):
        return pickling.loads(packed)  # type: ignore[no-any-return]
    return [pickling.loads(item) if type(item) is bytes else item for item in packed]


def _same_rows(view: Array, batch: Any) -> bool:
    return (
        type(batch) is np.ndarray
        and batch.dtype == view.dtype
        and batch.shape[1:] == view.shape[1:]
    )
