"""What one reset or step gave, in a form that any two processes can compare."""

from __future__ import annotations

import hashlib
import io
import numbers
import pickle
import types
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Final, NamedTuple

import numpy as np

from shmvec._base.trees import digest_of, is_tensor

UNREADABLE: Final = "something that cannot be compared"
_SHOWN_NUMBERS = 6
_SHOWN_LETTERS = 60


class Row(NamedTuple):
    is_reset: bool
    fields: dict[str, str]  # by a name such as "info['lives']": the value as text, or its digest
    ends_episode: bool = False
    error: str = ""  # what was raised in the place of a result

    @property
    def is_step(self) -> bool:
        return not (self.is_reset or self.error)


def is_info(name: str) -> bool:
    return name.startswith("info")


def fields_of(name: str, value: object) -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from fields_of(f"{name}[{key!r}]", item)
    else:
        yield name, _as_text(value)


def differing_fields(one: Row, other: Row) -> list[str]:
    names = one.fields | other.fields
    return [name for name in names if one.fields.get(name) != other.fields.get(name)]


def are_unlike(one: Row, other: Row, ignored: Container[str]) -> bool:
    """Return whether two rows give one field two values. A field that one lacks shows nothing."""
    shared = one.fields.keys() & other.fields.keys()
    return any(one.fields[name] != other.fields[name] for name in shared if name not in ignored)


def ever_vary(rows: Iterable[Row], ignored: Container[str]) -> bool:
    first: dict[str, str] = {}
    fields = (field for row in rows for field in row.fields.items() if field[0] not in ignored)
    return any(first.setdefault(name, text) != text for name, text in fields)


def first_difference(
    wanted: Sequence[Row], found: Sequence[Row], ignored: Container[str], start: int = 0
) -> str | None:
    """Describe it. `found` begins at the step `start`, and may end early."""
    for step, (one, other) in enumerate(zip(wanted[start:], found, strict=False), start):
        if other.error and not one.error:
            return f"at step {step} it raised {other.error}"
        if one.error and not other.error:
            return f"at step {step} it did not raise {one.error}"
        for name in differing_fields(one, other):
            if name not in ignored:
                was, now = (row.fields.get(name, "missing") for row in (one, other))
                return f"at step {step}, {name} was {now} instead of {was}"
    return None


def _as_text(value: object) -> str:
    """As text, NaN equals NaN. A number counts by its value, whatever its type."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, numbers.Real):
        return repr(value).removesuffix(".0")
    if value is None or (isinstance(value, str) and len(value) <= _SHOWN_LETTERS):
        return repr(value)
    if isinstance(value, np.ndarray) and value.size <= _SHOWN_NUMBERS and not value.dtype.hasobject:
        return repr(value.tolist())
    try:
        return f"<{type(value).__name__} {_digest(value)}>"
    except Exception:  # it may hold a handle, or itself
        return UNREADABLE


def _digest(value: object) -> str:
    file = io.BytesIO()
    pickler = _ContentPickler(file)
    pickler.fast = True  # no memo, by which equal values would differ in what they share
    pickler.dump(value)
    return hashlib.sha256(file.getbuffer()).hexdigest()[:12]


class _ContentPickler(pickle.Pickler):
    """Leaves out what differs between processes: addresses, and the order of a set."""

    def persistent_id(self, obj: object) -> str | None:
        if isinstance(obj, type | types.FunctionType):
            return obj.__qualname__
        if isinstance(obj, set | frozenset):
            return " ".join(sorted(map(_digest, obj)))
        if is_tensor(obj) or (isinstance(obj, np.ndarray) and not obj.dtype.hasobject):
            return digest_of(obj)
        return None
