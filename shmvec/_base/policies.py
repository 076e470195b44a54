"""What a policy gets and may return, which is the same for a collector and for `evaluate`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from shmvec._base import leaves
from shmvec._base.containers import Kinds, opened
from shmvec._base.errors import BadValueError
from shmvec._base.trees import Path, Tree, is_tensor

Policy: TypeAlias = Callable[..., object]


@dataclasses.dataclass(frozen=True, eq=False)
class Decision:
    """A policy's answer. All three have a row for each observation.

    Attributes:
        actions: What the policy would return without a `Decision`.
        extras: Whatever is to be kept beside the actions, such as values and log-probabilities.
        memory: A recurrent policy's next state.
    """

    actions: Any
    extras: Mapping[str, Any] | None = None
    memory: Any = None

    def __post_init__(self) -> None:
        if "jax" in sys.modules:
            _let_jit_return_decisions()


@functools.cache
def _let_jit_return_decisions() -> None:
    names = [each.name for each in dataclasses.fields(Decision)]
    with contextlib.suppress(ValueError):  # the user has seen to it
        sys.modules["jax"].tree_util.register_dataclass(Decision, names, [])


def memory_form(memory: object) -> tuple[Tree | None, Kinds, list[Any]]:
    """Return its tree, its containers, and one row of each leaf."""
    kinds: Kinds = {}
    if memory is None:
        return None, kinds, []
    is_numbers = isinstance(memory, list) and all(np.isscalar(each) for each in memory)
    plain, outline = opened(np.array(memory) if is_numbers else memory, kinds)
    tree = Tree.of(outline)
    found = tree.flatten(plain, "memory")
    rows = [leaves.copied(x) if is_tensor(x) else np.array(x) for x in found]
    dtypes = [each.dtype for each in rows if not is_tensor(each)]
    if not rows or not all(x.kind in "biufc" or leaves.is_added_float(x) for x in dtypes):
        raise TypeError(f"memory must be an array of numbers, or a tree of such, not {memory!r}")
    return tree, kinds, rows


def repeated(row: list[Any], count: int) -> list[Any]:
    """Return the leaves of one row as views with so many."""
    return [
        x.expand(count, *x.shape) if is_tensor(x) else np.broadcast_to(x, (count, *x.shape))
        for x in row
    ]


def opened_actions(actions: object, tree: Tree, kinds: Kinds) -> object:
    """Return them in the plain containers of their space."""
    if tree.is_leaf:
        return actions
    ends = [leaf.path for leaf in tree.leaves]
    return opened(actions, kinds, lambda _, path: path in ends)[0]


def memory_leaves(memory: object, count: int, tree: Tree | None) -> list[Any]:
    """Check the memory that a policy has returned, against the tree of the one that it got."""
    if memory is None or tree is None:
        raise BadValueError(
            "a policy returns Decision(actions, memory=...) if, and only if, the collector or the "
            "evaluation has a `memory`"
        )
    plain, outline = opened(memory, {})
    if outline != tree.outline:
        raise BadValueError("the policy's memory is not nested like the `memory` that it got")
    return _counted("memory", tree.flatten(plain, "memory"), count)


def extras_leaves(
    extras: object, count: int, tree: Tree | None, kinds: Kinds
) -> tuple[Tree, list[Any]]:
    """Check a policy's extras against the tree of its earlier ones, if any, and return theirs."""

    def is_column(value: object, path: Path) -> bool:
        """A list has an entry for each row, and so has a tuple of anything but batches."""
        if type(value) is tuple and tree is not None:
            return any(leaf.path == path for leaf in tree.leaves)
        if type(value) is tuple:
            return not all(getattr(x, "shape", ())[:1] == (count,) for x in value)
        return isinstance(value, list)

    if extras is not None and not isinstance(extras, Mapping):
        raise TypeError(f"extras must be a dict with a row for each action, not {extras!r}")
    plain, outline = opened({} if extras is None else extras, kinds, is_column)
    tree = tree or Tree.of(outline)
    if outline != tree.outline:
        raise BadValueError(
            f"the policy's extras had the keys {tree.outline}, and now have {outline}"
        )
    return tree, _counted("extras", tree.flatten(plain, "extras"), count)


def _counted(name: str, found: list[Any], count: int) -> list[Any]:
    for leaf in found:
        if leaves.row_count(leaf) != count:
            raise BadValueError(f"the policy's {name} must have a row for each of its {count} rows")
    return [leaf if hasattr(leaf, "shape") else leaves.as_leaf(leaf) for leaf in found]
