"""See a nested space or value as a flat list of leaves, and check values against a leaf."""

from __future__ import annotations

import contextlib
import hashlib
import numbers
import reprlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, cast

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from shmvec._base.errors import BadValueError

Array: TypeAlias = NDArray[Any]
Ids: TypeAlias = "NDArray[np.int64] | None"  # contiguous; None means every env
Path: TypeAlias = tuple[Any, ...]
# A space's structure: None for a leaf, or a dict or tuple of outlines.
Outline: TypeAlias = "dict[object, Outline] | tuple[Outline, ...] | None"

FIXED_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Column(Protocol):
    """One leaf of a batch, with an entry for each row: an array, a tensor or a tuple of objects."""

    def __len__(self) -> int: ...

    def __getitem__(self, at: Any, /) -> Any: ...  # noqa: ANN401


class Leaf(NamedTuple):
    """One end of a nested space. Only a leaf with a fixed shape has a dtype."""

    path: Path
    shape: tuple[int, ...] = ()
    dtype: np.dtype[Any] | None = None


def walk(space: object, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield the path and space of each leaf."""
    if isinstance(space, spaces.Dict):
        for key, child in space.spaces.items():
            yield from walk(child, (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, child in enumerate(space.spaces):
            yield from walk(child, (*path, index))
    else:
        yield path, space


def is_tensor(value: object) -> bool:
    """Return whether a value is one of torch's, without importing torch."""
    return issubclass(type(value), getattr(sys.modules.get("torch"), "Tensor", ()))


def digest_of(value: object) -> str:
    """Return a hash of nested numbers, text and arrays that every process agrees on.

    Anything else counts by its type alone.
    """
    hashed = hashlib.sha256()
    waiting = [value]
    while waiting:
        each: Any = waiting.pop()
        each = each.detach().cpu().numpy() if is_tensor(each) else each
        if isinstance(each, Mapping):
            each = list(each.items())
        if isinstance(each, np.ndarray | np.generic) and not each.dtype.hasobject:
            hashed.update(repr(each.shape).encode() + each.tobytes())
        elif isinstance(each, list | tuple | np.ndarray):
            waiting += each.ravel().tolist() if isinstance(each, np.ndarray) else each
        elif hasattr(type(each), "__array__"):
            waiting.append(np.asarray(each))
        else:
            is_plain = each is None or isinstance(each, int | float | str | bytes)
            hashed.update(ascii(each if is_plain else type(each).__name__).encode())
    return hashed.hexdigest()


def name_path(root: str, path: Path) -> str:
    """Return text such as `observation['image']`."""
    return root + "".join(f"[{key!r}]" for key in path)


class Tree:
    """The structure of a space or a value. It holds neither, so later edits cannot reach it."""

    def __init__(self, space: object) -> None:
        self.leaves = [
            Leaf(path, tuple(leaf.shape or ()), np.dtype(leaf.dtype))
            if isinstance(leaf, FIXED_SPACES)
            else Leaf(path)
            for path, leaf in walk(space)
        ]
        self.outline = _outline(space)
        self.is_leaf = self.outline is None
        self.is_fixed = all(leaf.dtype is not None for leaf in self.leaves)

    @classmethod
    def of(cls, outline: Outline) -> Tree:
        """Return the tree of an outline, whose leaves have no fixed shape."""
        tree = cls(None)
        tree.outline, tree.is_leaf = outline, outline is None
        tree.leaves = [Leaf(path) for path in _paths(outline, ())]
        return tree

    def flatten(self, value: object, what: str) -> list[Any]:
        """Return the value at each leaf. `what` names `value` if its structure is wrong."""
        if self.is_leaf:
            return [value]
        found: list[Any] = []
        _flatten(self.outline, value, what, (), found)
        return found

    def unflatten(self, values: Sequence[object]) -> object:
        """Nest one value per leaf."""
        return values[0] if self.outline is None else nest(self.outline, iter(values))

    def map(self, function: Callable[..., object], *values: object) -> object:
        """Nest the results of a function of each leaf, of one value or of several."""
        if self.is_leaf:
            return function(*values)
        columns = [self.flatten(value, "observation") for value in values]
        return self.unflatten([function(*each) for each in zip(*columns, strict=True)])


def outline_of(value: object) -> Outline:
    """Return how dicts nest in a value."""
    if isinstance(value, Mapping):
        return {key: outline_of(value[key]) for key in sorted(value, key=repr)}
    return None


def in_dicts(by_path: Iterable[tuple[Path, object]]) -> object:
    """Nest values in dicts, by their paths."""
    root: dict[object, Any] = {}
    for path, value in by_path:
        branch, keys = root, (None, *path)
        for key in keys[:-1]:
            branch = branch.setdefault(key, {})
        branch[keys[-1]] = value
    return root.get(None, {})


def _paths(outline: Outline, path: Path) -> Iterator[Path]:
    if outline is None:
        yield path
        return
    for key, child in outline.items() if isinstance(outline, dict) else enumerate(outline):
        yield from _paths(child, (*path, key))


def nest(outline: Outline, values: Iterator[object]) -> object:
    """Give a value for each leaf the structure of an outline."""
    if outline is None:
        return next(values)
    if isinstance(outline, tuple):
        return tuple([next(values) if child is None else nest(child, values) for child in outline])
    return {key: nest(child, values) for key, child in outline.items()}


def _outline(space: object) -> Outline:
    if isinstance(space, spaces.Dict):
        return {key: _outline(child) for key, child in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_outline(child) for child in space.spaces)
    return None


def _flatten(outline: Outline, value: object, what: str, path: Path, found: list[object]) -> None:
    items: Any = value
    if isinstance(outline, tuple) and not (
        hasattr(items, "__len__") and len(items) == len(outline)
    ):
        raise BadValueError(
            f"{name_path(what, path)} is {reprlib.repr(value)}; expected a tuple of {len(outline)}"
        )
    for key, child in outline.items() if isinstance(outline, dict) else enumerate(outline or ()):
        try:
            item = items[key]
        except (LookupError, TypeError):
            raise BadValueError(
                f"{name_path(what, path)} has no key {key!r}: it is {reprlib.repr(value)}"
            ) from None
        if child is None:
            found.append(item)
        else:
            _flatten(child, item, what, (*path, key), found)


def checked(value: object, leaf: Leaf, what: str) -> Array:
    """Return `value` in the leaf's dtype. Rounding to a float dtype is the one change allowed."""
    dtype = leaf.dtype
    assert dtype is not None
    try:
        array = np.asarray(value)
    except Exception as error:
        raise _refusal(leaf, what, f"is not an array ({error})") from error
    if array.shape != leaf.shape:
        found = "is None" if value is None else f"has shape {array.shape}"
        raise _refusal(leaf, what, found)
    if array.dtype == dtype:
        return array
    kind = array.dtype.kind
    if kind in "biuf" and dtype.kind == "f" and array.itemsize < dtype.itemsize >= 4:
        return array.astype(dtype)  # every value fits
    all_real = kind == "O" and all(isinstance(item, numbers.Real | np.bool_) for item in array.flat)
    if kind not in "biuf" and not all_real:
        raise _refusal(leaf, what, f"is {reprlib.repr(value)}, which is not real numbers")
    try:
        with np.errstate(over="raise", invalid="ignore", under="ignore"):
            converted = array.astype(dtype)
    except (ArithmeticError, ValueError):
        raise _refusal(leaf, what, "holds a value that overflows its dtype") from None
    if dtype.kind != "f":
        changed = converted != array
        if changed.any():
            culprit = array[changed].flat[0]
            raise _refusal(leaf, what, f"holds {culprit}, which {dtype} cannot hold")
    return converted


def as_number(value: object, what: str) -> float:
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        if hasattr(value, "__float__") and not np.iscomplexobj(cast(Array, value)):
            return float(value.item() if isinstance(value, np.ndarray) else value)
    raise BadValueError(f"{what} is {reprlib.repr(value)}; expected real numbers")


def _refusal(leaf: Leaf, what: str, problem: str) -> BadValueError:
    return BadValueError(
        f"{name_path(what, leaf.path)} {problem}; "
        f"expected shape {leaf.shape} and dtype {leaf.dtype}, as its space declares"
    )
