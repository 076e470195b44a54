"""An object that hashes by its attributes needs them before it joins a set or becomes a key.

In a cycle, as among a graph's nodes, pickle would add it first. So it is made with those of its
attributes that can lead to no cycle, and gets the others later.
"""

from __future__ import annotations

import enum
import types

import numpy as np

from shmvec._base.objects import pickling, script
from shmvec._base.objects.faithful import attributes_of, state_of

_LONGEST, _MOST_PARTS = 400, 32


def has_own_hash(kind: type) -> bool:
    return type(kind.__hash__) is types.FunctionType and kind.__new__ is object.__new__  # type: ignore[comparison-overlap]


def reduce(obj: object) -> tuple[object, ...]:
    space, slots = state = state_of(obj)
    early = tuple({x: y for x, y in each.items() if _is_value(y)} for each in (space or {}, slots))
    return _begin, (type(obj), early), state, None, None, _fill


def _is_value(whole: object) -> bool:
    """Only a small one counts, as many objects may share a large one."""
    found = [whole]
    for value in found:
        if isinstance(value, tuple | frozenset | list) and len(value) <= _LONGEST:
            parts = list(value)
        elif has_own_hash(type(value)) and not isinstance(value, enum.Enum):
            parts = list(attributes_of(value).values())
        elif _is_leaf(value):
            continue
        else:
            return False
        found += [each for each in parts if not script.is_plain_atom(each)]
        if len(found) > _MOST_PARTS:
            return False
    return True


def _is_leaf(value: object) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return not value.dtype.hasobject
    return script.is_plain_atom(value) or isinstance(value, bytes | enum.Enum | type)


def _begin(kind: type, early: object) -> object:
    obj: object = object.__new__(kind)
    pickling.set_attributes(obj, early)
    return obj


def _fill(obj: object, state: object) -> None:
    (state_of(obj)[0] or {}).clear()  # so that they are in their order
    pickling.set_attributes(obj, state)
