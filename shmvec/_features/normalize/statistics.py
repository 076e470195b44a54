"""Normalisation statistics on their own: apply, merge, save and load them."""

from __future__ import annotations

import contextlib
import json
import math
import os
import secrets
from collections.abc import Mapping
from typing import Any, Final

import numpy as np

from shmvec._base.errors import BadValueError
from shmvec._base.stage import Plain
from shmvec._base.trees import Array, Path, in_dicts
from shmvec._features.normalize.moments import Moments
from shmvec._features.normalize.scaler import Scaler
from shmvec._snapshot import earlier

FORMAT_VERSION: Final = 1
_FORMAT_NAME = "shmvec statistics"

FilePath = str | os.PathLike[str]


class Statistics:
    """The running statistics of a `NormalizeObservation` or a `NormalizeReward`.

    Get them from a wrapper's `statistics`, or with `Statistics.load`, which needs no env. They do
    not scale a component in which they have seen no variation.
    """

    def __init__(
        self, kind: str, shapes: Mapping[Path, tuple[int, ...]], clip: float | None, epsilon: float
    ) -> None:
        self.__shmvec__ = Scaler(kind, shapes, clip, epsilon)

    @property
    def count(self) -> int:
        """The number of rows taken in."""
        return max(each.count for each in self.__shmvec__.moments.values())

    @property
    def mean(self) -> Any:  # noqa: ANN401 - as the space is
        """An array, or for a Dict or Tuple space nested dicts of them."""
        return in_dicts((path, np.array(x.mean)) for path, x in self.__shmvec__.moments.items())

    @property
    def var(self) -> Any:  # noqa: ANN401
        """The population variance, laid out like `mean`."""
        return in_dicts((path, np.array(x.var)) for path, x in self.__shmvec__.moments.items())

    def normalize(self, value: object) -> Any:  # noqa: ANN401
        """Normalise one observation or reward, or a batch, without taking it in."""
        return self.__shmvec__.normalize(value)

    def merge(self, *others: Statistics) -> None:
        """Add what other learners have seen. Rows that both have seen count twice."""
        scaler, source = self.__shmvec__, "the statistics to merge"
        for other in others:
            if not isinstance(other, Statistics):
                raise TypeError(f"{source} must be Statistics, not {type(other).__name__}")
            scaler.require_alike(other.__shmvec__, source)
        for other in others:
            scaler.only_starts &= other.__shmvec__.only_starts or not other.count
            for path, moments in scaler.moments.items():
                moments.merge(other.__shmvec__.moments[path])

    def save(self, path: FilePath) -> None:
        """Write an `.npz` file at exactly `path`. A crash leaves the old file or the new one."""
        scaler = self.__shmvec__
        header = {
            "format": _FORMAT_NAME,
            "version": FORMAT_VERSION,
            "kind": scaler.kind,
            "clip": None if scaler.clip == math.inf else scaler.clip,
            "epsilon": scaler.epsilon,
            "count": self.count,
            "paths": list(scaler.moments),
        }
        if scaler.only_starts:
            header["only_starts"] = True
        if len(set(counts := [each.count for each in scaler.moments.values()])) > 1:
            header["counts"] = counts  # some agents of a game have played more than others
        arrays: dict[str, Any] = {"header": np.array(json.dumps(header))}
        for index, moments in enumerate(scaler.moments.values()):
            arrays |= {f"mean_{index}": moments.mean, f"squares_{index}": moments.squares}
        draft = f"{os.fspath(path)}.{secrets.token_hex(4)}.tmp"
        try:
            with open(draft, "wb") as file:
                np.savez(file, **arrays)
                file.flush()
                os.fsync(file.fileno())
            os.replace(draft, path)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft)

    @classmethod
    def load(cls, path: FilePath) -> Statistics:
        """Read a file that `save` wrote."""
        with open(path, "rb") as file:
            try:
                with np.load(file, allow_pickle=False) as arrays:
                    if arrays.zip.testzip():  # numpy may stop reading short of the checksum
                        raise ValueError("a checksum is wrong")
                    return cls._from_arrays(arrays)
            except BadValueError as error:
                raise BadValueError(f"{os.fspath(path)}: {error}") from None
            except Exception as error:
                message = f"{os.fspath(path)} is damaged, or is not a file of shmvec's statistics"
                raise BadValueError(message) from error

    @classmethod
    def _from_arrays(cls, arrays: Mapping[str, Array]) -> Statistics:
        header = json.loads(arrays["header"].item())
        if header["format"] != _FORMAT_NAME:
            raise ValueError(header["format"])
        if header["version"] != FORMAT_VERSION:
            raise BadValueError(f"its format version {header['version']} needs a newer shmvec")
        loaded = cls(header["kind"], {}, header["clip"], header["epsilon"])
        scaler = loaded.__shmvec__
        scaler.only_starts = bool(header.get("only_starts"))
        for index, keys in enumerate(header["paths"]):
            mean, squares = arrays[f"mean_{index}"], arrays[f"squares_{index}"]
            if (
                mean.shape != squares.shape
                or not np.isfinite([mean, squares]).all()
                or (squares < 0).any()
            ):
                raise ValueError("the arrays are not statistics")
            moments = scaler.moments[tuple(keys)] = Moments(mean.shape)
            count = header["counts"][index] if "counts" in header else header["count"]
            moments.count, moments.mean, moments.squares = int(count), mean, squares
        if min(each.count for each in scaler.moments.values()) < 0:
            raise ValueError("the count is negative")
        return loaded

    @property
    def _plain(self) -> Plain:
        """All of it, as a snapshot or a pickle stores it."""
        scaler = self.__shmvec__
        moments = {path: (x.count, x.mean, x.squares) for path, x in scaler.moments.items()}
        settings = {"kind": scaler.kind, "clip": scaler.clip, "epsilon": scaler.epsilon}
        return settings | {"moments": moments, "only starts": scaler.only_starts}

    @_plain.setter
    def _plain(self, plain: Plain) -> None:
        shapes = dict.fromkeys(plain["moments"], ())
        self.__shmvec__ = scaler = Scaler(plain["kind"], shapes, plain["clip"], plain["epsilon"])
        scaler.only_starts = plain["only starts"]
        for path, moments in scaler.moments.items():
            moments.count, moments.mean, moments.squares = plain["moments"][path]

    def __getstate__(self) -> Plain:
        return self._plain

    def __setstate__(self, state: Plain) -> None:
        self._plain = state if "moments" in state else earlier.statistics(state)
