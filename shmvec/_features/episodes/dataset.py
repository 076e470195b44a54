"""Read one shard of a dataset lazily, a pass at a time."""

from __future__ import annotations

import copy
import inspect
import itertools
import os
from collections.abc import Container, Iterator, Mapping, Sequence, Sized
from typing import Any, cast

import numpy as np

from shmvec._base.checks import check_count
from shmvec._base.errors import ShmvecError, add_note


class Shard:
    """The samples whose index leaves `rank` when divided by `world_size`."""

    def __init__(self, dataset: object, rank: int, world_size: int) -> None:
        check_count("world_size", world_size, minimum=1)
        check_count("rank", rank, minimum=0)
        if rank >= world_size:
            raise ValueError(f"rank must be below world_size={world_size}, not {rank}")
        dataset = _by_row(dataset)
        if not (hasattr(dataset, "__iter__") or hasattr(dataset, "__getitem__")):
            raise TypeError(f"the dataset must be a sequence or an iterable, not {dataset!r}")
        self.rank, self.world_size = int(rank), int(world_size)
        self._dataset: Any = dataset
        self._spent = False
        self.makes_samples = type(dataset) not in (list, tuple, range)  # by code of its own
        # Having `__getitem__` proves little: torch's IterableDataset has one that only raises.
        self._indexed = isinstance(dataset, Sequence | np.ndarray) or (
            hasattr(dataset, "__len__") and not hasattr(dataset, "__iter__")
        )

    def dataset_size(self) -> int | None:
        return size_of(self._dataset)

    def begin(self, skip: Container[int]) -> Iterator[tuple[int, Any]]:
        """Return a pass over the shard, as (index, sample), without the indices in `skip`."""
        if self._indexed:
            return self._by_index(skip)
        if self._spent or (inspect.isgenerator(self._dataset) and not self._dataset.gi_frame):
            raise ShmvecError(
                "the dataset is a one-shot iterator, and it is spent. For more than one pass, give "
                "a sequence, or an object whose __iter__ starts again."
            )
        items = iter(self._dataset)
        self._spent = items is self._dataset
        return self._in_order(items, skip)

    def _by_index(self, skip: Container[int]) -> Iterator[tuple[int, Any]]:
        for index in range(self.rank, len(self._dataset), self.world_size):
            if index not in skip:
                try:
                    sample = self._dataset[index]
                except Exception as error:
                    raise _with_place(error, index) from error.__cause__
                yield index, _own(sample) if self.makes_samples else sample

    def _in_order(self, items: Iterator[Any], skip: Container[int]) -> Iterator[tuple[int, Any]]:
        for index in itertools.count():
            try:
                sample = next(items)
            except StopIteration:
                return
            except Exception as error:
                raise _with_place(error, index) from error.__cause__
            if index % self.world_size == self.rank and index not in skip:
                yield index, _own(sample)


def _own(sample: object) -> object:
    """A sample may wait for its turn, while the dataset refills what it came in."""
    return copy.copy(sample) if type(sample) in (dict, list, np.ndarray) else sample


class _Rows:
    """The rows of a pandas or polars DataFrame, each as a dict."""

    def __init__(self, frame: object) -> None:
        self._frame: Any = frame

    def __len__(self) -> int:
        return len(self._frame)

    def __getitem__(self, index: int) -> object:
        if hasattr(self._frame, "iloc"):
            return self._frame.iloc[index : index + 1].to_dict("records")[0]
        return self._frame.row(index, named=True)


def _by_row(dataset: object) -> object:
    """To iterate over a table gives its columns, and over a path its letters."""
    kinds = {(x.__module__.partition(".")[0], x.__name__) for x in type(dataset).__mro__}
    if kinds & {("pandas", "DataFrame"), ("polars", "DataFrame")}:
        return _Rows(dataset)
    if ("pyarrow", "_Tabular") in kinds:
        raise TypeError("the dataset is a table of columns. Pass its to_pylist().")
    if isinstance(dataset, os.PathLike) or (isinstance(dataset, str) and _names_a_file(dataset)):
        raise TypeError(
            f"the dataset must hold the samples, but {dataset!r:.80} is a path. Read the "
            "file first, as with [json.loads(line) for line in open(path)]."
        )
    if isinstance(dataset, Mapping) and dataset:
        sizes = {
            None if isinstance(each, str | bytes | Mapping) else size_of(each)
            for each in dataset.values()
        }
        if len(sizes) == 1 and None not in sizes:
            raise TypeError(
                "the dataset is a dict of equally long values. If they are columns, pass the rows: "
                "[dict(zip(d, row)) for row in zip(*d.values())]. If its keys are the samples, "
                "pass list(d)."
            )
    return dataset


def _names_a_file(text: str) -> bool:
    return bool(os.path.dirname(text) or os.path.splitext(text)[1]) or os.path.exists(text)


def size_of(dataset: object) -> int | None:
    """Return a dataset's length, if it tells."""
    try:
        return len(cast(Sized, dataset))
    except TypeError:
        return None


def _with_place(error: Exception, index: int) -> Exception:
    add_note(error, f"Raised by the dataset when it was asked for sample {index}.")
    return error
