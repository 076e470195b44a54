"""Tell whether a dataset's samples are those that a log was written for."""

from __future__ import annotations

import dataclasses
import enum
import hashlib
import itertools
import numbers
import os
from collections.abc import Container, Iterator, Mapping

import numpy as np

from shmvec._base.errors import BadValueError
from shmvec._base.trees import is_tensor
from shmvec._features.episodes.dataset import Shard

_DEEPEST = 50


def digest_of(sample: object) -> str | None:
    """Return the same in every process. Only data counts, so that an unknown object has none."""
    found = _digest(sample, ())
    return None if found is None else found.hex()


def _digest(value: object, above: tuple[int, ...]) -> bytes | None:
    content = None if id(value) in above or len(above) > _DEEPEST else _content(value, above)
    return None if content is None else hashlib.blake2b(content, digest_size=8).digest()


def _content(value: object, above: tuple[int, ...]) -> bytes | None:
    def of(part: object) -> bytes:
        return _digest(part, (*above, id(value))) or bytes(8)

    if isinstance(value, enum.Enum):
        return b"e" + value.name.encode()
    if isinstance(value, np.ndarray) and value.ndim and value.dtype.char in "?bhilqBHILQefd":
        return f"a{value.dtype.str}{value.shape}".encode() + value.tobytes()
    if isinstance(value, np.ndarray | np.generic) or is_tensor(value):
        return of(value.tolist())  # type: ignore[attr-defined]
    if isinstance(value, os.PathLike):
        return of(os.fspath(value))
    if isinstance(value, str):
        return b"s" + value.encode(errors="surrogatepass")
    if isinstance(value, bytes | bytearray):
        return b"b" + value
    if isinstance(value, int):
        return b"i" + hex(value).encode()
    if value is None or isinstance(value, numbers.Number):
        return b"n" + str(value).encode()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [each.name for each in dataclasses.fields(value) if each.compare and each.init]
        return of({name: getattr(value, name, None) for name in names})
    if isinstance(value, Mapping):
        return b"m" + b"".join(sorted(of(key) + of(each) for key, each in value.items()))
    if isinstance(value, set | frozenset):
        return b"u" + b"".join(sorted(map(of, value)))
    return b"l" + b"".join(map(of, value)) if isinstance(value, list | tuple) else None


class CheckedPass:
    """Stands in for a shard, for one pass. It has read ahead to the last sample of the log."""

    def __init__(
        self, shard: Shard, finished: set[int], logged: Mapping[int, str], path: str
    ) -> None:
        self.digests: dict[int, str | None] = {}
        self.rank, self.world_size, self.dataset_size = (
            shard.rank,
            shard.world_size,
            shard.dataset_size,
        )
        self._rest = self._digested(shard.begin(finished - logged.keys()))
        self._ahead: list[tuple[int, object]] = []
        last, index = max(logged, default=-1), -1
        while index < last:
            index, sample = next(self._rest, (last + 1, None))
            own = self.digests.get(index)
            if index > last or (own is not None and logged.get(index, own) != own):
                raise BadValueError(
                    f"{path} is the log of another dataset: sample {min(index, last)} has changed. "
                    "Give the same samples in the same order, or another log."
                )
            if index not in finished:
                self._ahead.append((index, sample))

    def begin(self, skip: Container[int]) -> Iterator[tuple[int, object]]:
        return itertools.chain(self._ahead, self._rest)

    def _digested(self, samples: Iterator[tuple[int, object]]) -> Iterator[tuple[int, object]]:
        for index, sample in samples:
            self.digests[index] = digest_of(sample)
            yield index, sample
