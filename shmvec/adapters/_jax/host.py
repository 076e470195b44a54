"""`Host`: the Python side of one call of the envs from JAX, and the dtypes that JAX can hold."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from shmvec._base.errors import BadValueError, ClosedError, ShmvecError
from shmvec._base.trees import FIXED_SPACES, Array, Leaf, Tree, checked, name_path, walk
from shmvec._engine import Pool
from shmvec._vector.face import Envs


class Column(NamedTuple):
    """One array that crosses between the envs and JAX. Its leaf has the whole batch's shape."""

    name: str
    leaf: Leaf

    @classmethod
    def of(cls, name: str, shape: tuple[int, ...], dtype: object) -> Column:
        return cls(name, Leaf((), shape, jax.dtypes.canonicalize_dtype(dtype)))

    def holding(self, value: object) -> Array:
        """JAX itself would wrap an integer that does not fit."""
        _, shape, dtype = self.leaf
        if type(value) is np.ndarray and value.dtype == dtype and value.shape == shape:
            return value
        try:
            return checked(value, self.leaf, self.name)
        except BadValueError as error:
            problem = str(error).rpartition("; expected")[0]
        is_narrowed = (
            isinstance(value, np.ndarray | np.generic)
            and value.shape == shape
            and value.dtype != dtype == jax.dtypes.canonicalize_dtype(value.dtype)
        )
        cure = " For 64 bits, set jax_enable_x64." if is_narrowed else ""
        raise BadValueError(f"{problem}, but JAX expects shape {shape} and dtype {dtype}.{cure}")


def fixed_tree(space: object, what: str) -> Tree:
    tree = Tree(space)
    for path, each in walk(space):
        if not isinstance(each, FIXED_SPACES):
            raise TypeError(
                f"JAX needs arrays of a fixed shape, but {name_path(what, path)} is a "
                f"{type(each).__name__}. Wrap the env to make it a Box, or leave it out."
            )
    return tree


def columns_of(tree: Tree, what: str, rows: int) -> list[Column]:
    return [Column.of(name_path(what, x.path), (rows, *x.shape), x.dtype) for x in tree.leaves]


class Host:
    """`function(envs, arrays)` gives a value for each column.

    JAX's caches keep a host for long, so neither it nor its function may keep the envs alive.
    """

    def __init__(
        self,
        envs: Envs,
        pool: Pool | None,
        function: Callable[[Envs, list[Array]], Sequence[object]],
        columns: Sequence[Column],
        is_free_of_threads: bool,
    ) -> None:
        self.columns = columns
        self.is_free_of_threads = is_free_of_threads  # if not, it runs on the caller's
        self._envs, self._pool = weakref.ref(envs), weakref.ref(pool) if pool else lambda: None
        self._function, self._name = function, type(envs).__name__

    def __repr__(self) -> str:
        return self._name

    def values(self, arguments: list[Array]) -> Sequence[object]:
        """They may be the pool's own memory, which lasts only until the next call."""
        if (envs := self._envs()) is None:
            raise ClosedError(f"this {self._name} was dropped: keep it while JAX is to step it")
        return self._function(envs, arguments)

    def as_arrays(self, values: Sequence[object]) -> list[Array]:
        return list(map(Column.holding, self.columns, values))

    def require_reset(self) -> bool:
        """Return False if the pool cannot be told now."""
        try:
            if (pool := self._pool()) is not None:
                pool.adopt(range(pool.num_envs), [{"needs_reset": "lost steps"}] * pool.num_envs)
        except ShmvecError:  # it is in a step, closed or broken, and will say so itself
            return False
        return True

    def close(self) -> None:
        if (pool := self._pool()) is not None:
            pool.close()
