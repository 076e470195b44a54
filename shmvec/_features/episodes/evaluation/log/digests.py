"""A short hash of a value, on which every process agrees."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import weakref
from collections.abc import Iterator
from typing import Final, TypeAlias

from shmvec._features.episodes.evaluation.log import makeup
from shmvec._features.episodes.evaluation.log.makeup import Makeup

_HEAVY_BYTES: Final = 1 << 12
_MOST_ROUNDS: Final = 50
NO_DIGEST: Final = bytes(8)
_Heavy: TypeAlias = "dict[int, tuple[weakref.ref[object], bytes]]"  # by id


class Digests:
    """A large object that many values share is read once."""

    def __init__(self) -> None:
        self._heavy: _Heavy = {}

    def of(self, value: object) -> str:
        return _Walk(self._heavy).digest(value).hex()


def hashed(found: Makeup, parts: list[bytes]) -> bytes:
    if size := found.unordered:
        parts = sorted(b"".join(parts[at : at + size]) for at in range(0, len(parts), size))
    return hashlib.blake2b(found.own + b"".join(parts), digest_size=len(NO_DIGEST)).digest()


@dataclasses.dataclass(slots=True)
class _Visit:
    value: object
    makeup: Makeup
    unread: Iterator[object]
    leads_to: int  # the earliest place among the waiting that it reaches
    bytes_before: int


class _Walk:
    """Goes to any depth, and finds the values that hold each other by Tarjan's method.

    No digest depends on the order of the walk, as that of a set differs between processes.
    """

    def __init__(self, heavy: _Heavy) -> None:
        self._heavy, self._bytes_read = heavy, 0
        self._path: list[_Visit] = []
        self._waiting: list[_Visit] = []  # for their digests
        self._places: dict[int, int] = {}  # of those, by id
        self._known: dict[int, bytes] = {}  # by id
        self._kept: list[object] = []  # so that no id is used twice

    def digest(self, value: object) -> bytes:
        self._enter(value)
        while self._path:
            visit = self._path[-1]
            for part in visit.unread:
                if id(part) in self._places:
                    visit.leads_to = min(visit.leads_to, self._places[id(part)])
                elif id(part) not in self._known and self._enter(part):
                    break
            else:
                self._leave()
        return self._known[id(value)]

    def _enter(self, value: object) -> bool:
        """Return whether it needs a visit."""
        if (key := id(value)) in self._heavy and self._heavy[key][0]() is value is not None:
            self._known[key] = self._heavy[key][1]
            return False
        before, found = self._bytes_read, makeup.of_any(value)
        self._bytes_read += len(found.own) + len(NO_DIGEST) * len(found.parts)
        if not found.parts and len(found.own) < _HEAVY_BYTES:
            self._known[key] = hashed(found, [])
            return False
        place = self._places[key] = len(self._waiting)
        self._path.append(visit := _Visit(value, found, iter(found.parts), place, before))
        self._waiting.append(visit)
        self._kept.append(found.parts)
        return True

    def _leave(self) -> None:
        visit = self._path.pop()
        if visit.leads_to < (place := self._places[id(visit.value)]):
            self._path[-1].leads_to = min(self._path[-1].leads_to, visit.leads_to)
            return
        knot, self._waiting[place:] = self._waiting[place:], []
        self._known |= self._round(knot)
        if len(knot) > 1:
            self._tell_apart(knot)
        is_heavy = self._bytes_read - visit.bytes_before >= _HEAVY_BYTES
        for each in knot:
            del self._places[key := id(each.value)]
            if is_heavy and (self._path or len(knot) > 1):
                with contextlib.suppress(TypeError):  # a list or a dict
                    self._heavy[key] = weakref.ref(each.value), self._known[key]

    def _round(self, knot: list[_Visit]) -> dict[int, bytes]:
        get = self._known.get
        return {
            id(x.value): hashed(x.makeup, [get(id(part), NO_DIGEST) for part in x.makeup.parts])
            for x in knot
        }

    def _tell_apart(self, knot: list[_Visit]) -> None:
        """Each round, a value learns of those one step further. Last, it learns of them all."""
        kinds = 0
        for _ in range(_MOST_ROUNDS):
            self._known |= (found := self._round(knot))
            before, kinds = kinds, len(set(found.values()))
            if kinds == before:
                break
        whole = hashed(Makeup(b"k", unordered=1), list(found.values()))
        self._known |= {key: hashed(Makeup(whole), [own]) for key, own in found.items()}
