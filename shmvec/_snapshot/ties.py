"""What a wrapper above some hooks shares with the layers beneath them.

The hooks bring those layers back, so the wrapper must then hold their parts again, and no copies.
It also draws from their generators, as `self.np_random`, of which the hooks know nothing.
"""

from __future__ import annotations

import collections
import enum
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from gymnasium import Space

from shmvec._base.errors import SnapshotError
from shmvec._base.objects.faithful import attributes_of
from shmvec._base.trees import digest_of, is_tensor
from shmvec._snapshot import layers, views
from shmvec._snapshot.holdings import walk
from shmvec._snapshot.layers import Entry, Stays
from shmvec._snapshot.reseeding import make_generator

Tie: TypeAlias = tuple[int, str, int, str]  # a layer and its attribute, and the same beneath
_CONSTANTS = (int, float, complex, str, bytes, type(None), np.generic, enum.Enum, frozenset, type)
_DATA = (np.ndarray, list, dict, set, tuple, collections.deque)


def untie(
    entries: list[Entry], own: Sequence[object], beneath: Sequence[object]
) -> tuple[list[Entry], list[Tie]]:
    """Data is saved all the same, as the hooks may leave out what the env only remembers."""
    parts = {
        id(value): (at, name, value)
        for at, layer in enumerate(beneath)
        for name, value in attributes_of(layer).items()
        if not isinstance(value, _CONSTANTS) and not any(value is x for x in (*own, *beneath))
    }
    tied = [x for x in entries if x.name and id(x.value) in parts]
    ties = [(x.layer, x.name, *parts[id(x.value)][:2]) for x in tied]
    gone = {x[:2] for x in tied if not _is_data(x.value)}
    entries = [x._replace(value=Stays) if x[:2] in gone else x for x in entries]
    simulators = [value for *_, value in parts.values() if views.is_mujocos(value)]
    for entry in (x for x in entries if x.name) if simulators else ():
        for _, obj in walk([entry.value], set(map(id, (*own, *beneath)))):
            view = obj if type(obj) is np.ndarray and obj.size and not obj.flags.owndata else None
            is_inside = view is not None and views.region_in(view, simulators)
            if is_inside or any(obj is x for x in simulators):
                raise SnapshotError(
                    f"{type(own[entry.layer]).__name__}.{entry.name} holds a view of a simulator "
                    "that hooks save. Let the wrapper look it up each time, or put it beneath them."
                )
    return entries, ties


def tie(ties: list[Tie], own: Sequence[object], beneath: Sequence[object]) -> None:
    for at, name, inner, inner_name in ties:
        saved = attributes_of(own[at]).get(name)
        parts = attributes_of(beneath[inner]) if inner < len(beneath) else {}
        part = parts.get(inner_name, saved)
        if not _is_data(saved) or digest_of(saved) == digest_of(part):
            layers.set_attributes(own[at], {name: part}, are_all=False)


def generator_states(beneath: Sequence[object]) -> dict[tuple[int, bytes], object]:
    return {key: bits.state for key, bits in _generators_of(beneath)}


def load_generators(states: dict[tuple[int, bytes], Any], beneath: Sequence[object]) -> None:
    for key, bits in _generators_of(beneath) if states else ():
        if key in states and states[key]["bit_generator"] == type(bits).__name__:
            bits.state = states[key]


def _generators_of(
    beneath: Sequence[object],
) -> Iterator[tuple[tuple[int, bytes], np.random.BitGenerator]]:
    """Yield those of each layer and of its spaces, by the layer and a place in it."""
    for at, layer in enumerate(beneath):
        spaces = [getattr(layer, name, None) for name in ("action_space", "observation_space")]
        held = walk([x for x in spaces if isinstance(x, Space)])
        parts = [(place, x) for place, x in held if isinstance(x, Space)]
        for place, holder in [(b"", layer), *parts]:
            make_generator(holder)
            own = attributes_of(holder)
            found = own.get("_np_random", own.get("np_random"))
            if isinstance(found, np.random.Generator):
                yield (at, place), found.bit_generator


def _is_data(value: object) -> bool:
    return isinstance(value, _DATA) or is_tensor(value)
