"""Inside a worker: show a vector env to the pool as one env.

Its observation is a tuple: each leaf's batch, then the rewards, terminated, truncated, first, and
whether each row is in an episode now. All are padded to the size of the largest shard, so that they
fit the ring. Its batched infos travel as one value. The shard does its own autoresets, so this env
ends only when it is lost to a fault.
"""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from shmvec._base.arguments import Options, Seed
from shmvec._base.envs.layers import core_of
from shmvec._base.errors import BadValueError
from shmvec._base.infos import Infos
from shmvec._base.rows import Rows
from shmvec._base.source import Keywords
from shmvec._base.trees import Array, Column, Leaf, Tree, checked
from shmvec._vector.bridge import detour, insides_of, mode_of
from shmvec._vector.members import has_everywhere, peek

INFOS: Final = "infos"
MASKS: Final = "masks"  # `idle` and `restarted`, where the shard has layers of ours that know them
_SCALARS = {"rewards": np.float64, "terminated": np.bool_, "truncated": np.bool_}
_NEXT_STEP, _SAME_STEP = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP
_FEW_COLUMNS = 8
_WORTH_A_COPY = range(4097, 1 << 17)  # items: the core takes fewer, and more outweigh the writer


class ShardFacts(NamedTuple):
    """In the place of the env's metadata."""

    size: int
    metadata: dict[str, Any]


class Shard:
    COLUMNS = (np.float64, *[np.bool_] * 4)  # what follows the observation's leaves

    def __init__(self, factory: Callable[[], Any]) -> None:
        self.envs: Any = factory()
        envs = self.envs
        if not isinstance(envs, VectorEnv):
            raise TypeError(
                f"a shard's factory must return a Gymnasium VectorEnv, not {envs!r}. For single "
                "envs, use shmvec.AsyncVectorEnv."
            )
        self.size = self.width = int(envs.num_envs)
        self.observation_space = envs.single_observation_space
        self.action_space = envs.single_action_space
        self.metadata = ShardFacts(self.size, dict(envs.metadata))
        self.render_mode = envs.render_mode
        self._trees = Tree(self.observation_space), Tree(self.action_space)
        leaves = [(leaf, "observation") for leaf in self._trees[0].leaves]
        leaves += [(Leaf((), (), np.dtype(kind)), name) for name, kind in _SCALARS.items()]
        self._expected = [
            (leaf._replace(shape=(self.size, *leaf.shape)), f"a shard's {name}")
            for leaf, name in leaves
        ]
        self._mode, self._insides = mode_of(envs.metadata), insides_of(envs)
        self._is_ales = any(x.__name__ == "AtariVectorEnv" for x in type(envs.unwrapped).__mro__)
        self._over = self._none = np.zeros(self.size, np.bool_)  # rows that are between episodes
        self._obs: list[Any] | None = None
        self._first_row = 0

    def reset(
        self, seed: Seed = None, options: Options = None, mask: Array | None = None
    ) -> object:
        mask = ~self._none if mask is None else mask
        partial = not mask.all() and self._obs is not None
        kept = copy.deepcopy(self._obs) if partial else None
        if partial:
            options = {**(options or {}), "reset_mask": mask}
        if self._is_ales and isinstance(seed, list):
            # It takes an array, for only the rows to be reset, in which -1 means no seed.
            seed = np.array([-1 if each is None else each for each in seed])
            seed = seed[mask] if partial else seed

        def finish(result: tuple[object, Infos]) -> tuple[object, Infos]:
            fresh = mask if partial else ~self._none
            self._over = self._over & ~fresh
            packed = self._packed(result[0], (np.zeros(self.size), self._none, self._none), fresh)
            for old, new in zip(kept or (), self._obs or (), strict=False):
                if isinstance(old, np.ndarray) and old[~mask].tobytes() != new[~mask].tobytes():
                    raise BadValueError(
                        f"{type(self.envs.unwrapped).__name__} ignores options['reset_mask'], and "
                        "has reset other rows too. Reset its shards whole."
                    )
            return packed, self._boxed(result[1], heard)

        result, heard = detour(self._insides, lambda: self.envs.reset(seed=seed, options=options))
        return then(result, finish)

    def step(self, action: Sequence[Column]) -> object:
        """A large step leaves the caches cold, so the usual one runs little code besides."""
        if self.size != self.width:
            action = [leaf[: self.size] for leaf in action]
        actions = action[0] if self._trees[1].is_leaf else self._trees[1].unflatten(action)
        if self._insides:
            result, heard = detour(self._insides, functools.partial(self.envs.step, actions))
        else:
            result, heard = self.envs.step(actions), []
        if type(result) is tuple:
            return self._stepped(result, heard)
        return then(result, functools.partial(self._stepped, heard=heard))

    def close(self) -> object:
        return self.envs.close()

    def set_place(self, width: int, first_row: int) -> None:
        self.width, self._first_row = width, first_row

    def ask(self, name: str) -> object:
        return getattr(self.envs, name)()

    def call_for_rows(self, name: str, args: Sequence[object], kwargs: Keywords) -> list[object]:
        """Ask the shard's own envs if it can. Otherwise each row gets the shard's one answer."""
        core = self.envs.unwrapped
        if hasattr(core, "call"):
            return list(core.call(name, *args, **kwargs))
        return [one_answer(self.envs, name, args, kwargs)] * self.size

    def get_for_rows(self, name: str) -> Sequence[object]:
        return peek(self.envs, name, range(self.size))

    def has(self, name: str) -> bool:
        return has_everywhere(self.envs, name)

    def set_for_rows(self, name: str, values: list[Any]) -> None:
        core = self.envs.unwrapped
        if hasattr(core, "set_attr"):
            core.set_attr(name, values)
        else:
            setattr(core, name, one_value(name, values))

    def _stepped(self, result: tuple[Any, ...], heard: list[Rows]) -> tuple[object, ...]:
        obs, rewards, terminated, truncated, infos = result
        due = self._over if self._mode is _NEXT_STEP else self._none
        scalars = rewards, terminated, truncated
        packed = self._packed(obs, scalars, heard[-1].first if heard else due, True)
        if type(infos) is dict and not (infos or heard):
            return packed, 0.0, False, False, {}
        if isinstance(infos, Mapping) and "final_obs" in infos and "_final_obs" not in infos:
            infos = {**infos, "_final_obs": np.logical_or(*scalars[1:])}  # ale-py gives no mask
        return packed, 0.0, False, False, self._boxed(infos, heard)

    def _boxed(self, infos: Infos, heard: list[Rows]) -> Infos:
        if self._is_ales and "env_id" in infos:
            infos = infos | {"env_id": infos["env_id"] + self._first_row}
        masks = [heard[-1].idle, heard[-1].restarted] if heard else []
        return boxed(infos) | ({MASKS: masks} if any(x is not None for x in masks) else {})

    def _packed(
        self, obs: object, scalars: Sequence[object], first: Array, stepped: bool = False
    ) -> tuple[Any, ...]:
        tree = self._trees[0]
        parts: list[Any] = [obs] if tree.is_leaf else tree.flatten(obs, "observation")
        parts += scalars
        for at, (leaf, what) in enumerate(self._expected):
            part = parts[at]
            if leaf.dtype is None:
                parts[at] = _listed(part, leaf, what)
                continue
            if (
                type(part) is not np.ndarray
                or part.dtype is not leaf.dtype
                or part.shape != leaf.shape
            ):
                part = checked(part, leaf, what)
            parts[at] = part if part.ndim == 1 or part.flags.c_contiguous else _in_rows(part)
        self._obs = parts[: len(tree.leaves)]
        if stepped and self._mode is not _SAME_STEP:
            self._over = parts[-2] | parts[-1]
        parts += first, ~self._over
        return tuple(
            parts if self.size == self.width else map(padded, parts, [self.width] * len(parts))
        )


def _listed(value: Sequence[object], leaf: Leaf, what: str) -> Column:
    if len(value) != leaf.shape[0]:
        raise BadValueError(f"{what} has {len(value)} rows; expected {leaf.shape[0]}")
    return tuple(value)


def _in_rows(array: Array) -> Array:
    """A batched env often keeps its state by column, and gives the transpose.

    The core would leave that to the row writer, which for these sizes costs more than a copy.
    """
    if array.ndim != 2 or array.shape[1] > _FEW_COLUMNS or array.size not in _WORTH_A_COPY:
        return array
    rows = np.empty(array.shape, array.dtype)
    for at in range(array.shape[1]):  # numpy's own loop would be along the short axis
        rows[:, at] = array[:, at]
    return rows


def padded(leaf: Array | Sequence[object], width: int) -> Column:
    if not isinstance(leaf, np.ndarray):
        return (*leaf, *[None] * (width - len(leaf)))
    wide = np.zeros((width, *leaf.shape[1:]), leaf.dtype)
    wide[: len(leaf)] = leaf
    return wide


def boxed(infos: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(infos, Mapping):
        raise BadValueError(
            f"a shard's infos must be a dict of arrays, not a {type(infos).__name__}. Put a "
            "wrapper such as DictInfoToList around the ShardedVectorEnv, not around a shard."
        )
    return {INFOS: [infos]} if infos else {}


def then(result: object, finish: Callable[[Any], object]) -> object:
    """Return `finish(result)`, or a coroutine for it if the result must be awaited."""
    if type(result) is tuple or not inspect.isawaitable(result):
        return finish(result)

    async def later() -> object:
        finished = finish(await result)
        return await finished if inspect.isawaitable(finished) else finished

    return later()


def attribute(env: object, name: str) -> object:
    return getattr(env if hasattr(env, name) else core_of(env), name)


def one_answer(env: object, name: str, args: Sequence[object], kwargs: Keywords) -> object:
    found = attribute(env, name)
    return found(*args, **kwargs) if callable(found) else found


def one_value(name: str, values: list[Any]) -> object:
    if not all(each is values[0] or np.array_equal(each, values[0]) for each in values):
        raise ValueError(f"rows that share one {name!r} cannot be given different values")
    return values[0]
