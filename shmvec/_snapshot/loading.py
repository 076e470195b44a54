"""Read what `StatePickler` wrote."""

from __future__ import annotations

import io
import pickle
from collections.abc import Sequence
from typing import Any

from shmvec._base.errors import SnapshotError
from shmvec._base.trees import Array
from shmvec._snapshot import code, names
from shmvec._snapshot.blobs import BlobReader, Blobs
from shmvec._snapshot.holdings import Holdings
from shmvec._snapshot.simulators import Spares


class Loading:
    """What a pickle may refer to while it is read."""

    def __init__(
        self, layers: Sequence[object], live: Sequence[object], reader: BlobReader, spares: Spares
    ) -> None:
        self.layers, self.live, self.reader = layers, Holdings(live), reader
        self.code, self.spares = reader.blobs.code, spares
        self.ready: set[int] = set()  # functions that were there already, by `id`
        self.traits: dict[int, str] = {}  # those that each class was taken for, by its `id`
        self.made: list[type] = []  # classes that were not there
        self.tables: dict[object, dict[str | None, object]] = {}  # see constants.py
        self.wholes: dict[object, str | None] = {}
        self._arrays: dict[int, Array] = {}
        self._bytes: dict[int, bytes] = {}

    def unpickler(self, file: io.BytesIO) -> pickle.Unpickler:
        return Unpickler(file, self)

    def class_from(self, by_value: bytes) -> type:
        cls: type = self.unpickler(io.BytesIO(by_value)).load()
        return cls

    def resolve(self, reference: tuple[Any, ...]) -> object:
        match reference:
            case "ours", name:
                return names.named(name)
            case "layer", at:
                return self.layers[at]
            case "bytes", key:  # a copy: numpy makes them the memory of an array of a subclass
                return bytes(memoryview(self.reader.get(key)))
            case "bytes", key, number:
                if number not in self._bytes:
                    self._bytes[number] = bytes(memoryview(self.reader.get(key)))
                return self._bytes[number]
            case "array", key, number:
                if number not in self._arrays:
                    self._arrays[number] = self.reader.array(key)
                return self._arrays[number]
            case "attribute", module, path, *kind:
                found = code.attribute(module, path)
                if kind and type(found).__name__ != kind[0]:
                    raise SnapshotError(f"{'.'.join([module, *path])} is no longer a {kind[0]}")
                return found
        return self.live if reference == ("live",) else self


class Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, loading: Loading) -> None:
        super().__init__(file)
        self.loading = loading

    def persistent_load(self, reference: tuple[object, ...]) -> object:
        return self.loading.resolve(reference)


def inner_blobs(loading: Loading, stored: dict[bytes, bytes]) -> Blobs:
    return Blobs(stored, dict(loading.code))
