"""Inside a worker: show a vector env to the pool as one env.

Its observation is a tuple: each leaf's batch, then the rewards, terminated, truncated, first, and
whether each row is in an episode now. All are padded to the size of the largest shard, so that they
fit the ring. Its batched infos travel as one value. The shard does its own autoresets, so this env
ends only when it is lost to a fault.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Final, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from shmvec._base.batch import HAS_FIRST_ROWS
from shmvec._base.errors import BadValueError
from shmvec._base.trees import Leaf, Tree, checked
from shmvec._vector.peeking import has_everywhere, peek

INFOS: Final = "infos"
_SCALARS = {"rewards": np.float64, "terminated": np.bool_, "truncated": np.bool_}


class ShardFacts(NamedTuple):
    """In the place of the env's metadata."""

    size: int
    metadata: dict[str, Any]


class Shard:
    COLUMNS = (np.float64, *[np.bool_] * 4)  # what follows the observation's leaves

    def __init__(self, factory: Callable[[], Any]) -> None:
        self.envs = envs = factory()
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
        mode = AutoresetMode(envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._mode = mode
        self._is_ales = any(x.__name__ == "AtariVectorEnv" for x in type(envs.unwrapped).__mro__)
        self._over = self._none = np.zeros(self.size, np.bool_)  # rows that are between episodes
        self._obs: list[Any] | None = None
        self._first_row = 0

    def reset(self, seed: Any = None, options: Any = None, mask: Any = None) -> Any:
        partial = mask is not None and not mask.all() and self._obs is not None
        kept = copy.deepcopy(self._obs) if partial else None
        if partial:
            options = {**(options or {}), "reset_mask": mask}
        if self._is_ales and isinstance(seed, list):
            # It takes an array, for only the rows to be reset, in which -1 means no seed.
            seed = np.array([-1 if each is None else each for each in seed])
            seed = seed[mask] if partial else seed

        def finish(result: Any) -> Any:
            fresh = mask if partial else ~self._none
            self._over = self._over & ~fresh
            packed = self._packed(result[0], (np.zeros(self.size), self._none, self._none), fresh)
            for old, new in zip(kept or (), self._obs or (), strict=False):
                if isinstance(old, np.ndarray) and old[~mask].tobytes() != new[~mask].tobytes():
                    raise BadValueError(
                        f"{type(self.envs.unwrapped).__name__} ignores options['reset_mask'], and "
                        "has reset other rows too. Reset its shards whole."
                    )
            return packed, self._boxed(result[1])

        return then(self.envs.reset(seed=seed, options=options), finish)

    def step(self, action: Any) -> Any:
        actions = self._trees[1].unflatten([leaf[: self.size] for leaf in action])
        return then(self.envs.step(actions), self._stepped)

    def close(self) -> Any:
        return self.envs.close()

    def set_place(self, width: int, first_row: int) -> None:
        self.width, self._first_row = width, first_row

    def ask(self, name: str) -> Any:
        return getattr(self.envs, name)()

    def call_for_rows(self, name: str, args: Any, kwargs: Any) -> list[Any]:
        """Ask the shard's own envs if it can. Otherwise each row gets the shard's one answer."""
        core = self.envs.unwrapped
        if hasattr(core, "call"):
            return list(core.call(name, *args, **kwargs))
        return [one_answer(self.envs, name, args, kwargs)] * self.size

    def get_for_rows(self, name: str) -> list[Any]:
        return peek(self.envs, name, range(self.size))

    def has(self, name: str) -> bool:
        return has_everywhere(self.envs, name)

    def set_for_rows(self, name: str, values: list[Any]) -> None:
        core = self.envs.unwrapped
        if hasattr(core, "set_attr"):
            core.set_attr(name, values)
        else:
            setattr(core, name, one_value(name, values))

    def _stepped(self, result: Any) -> Any:
        obs, *scalars, infos = result
        if isinstance(infos, Mapping) and "final_obs" in infos and "_final_obs" not in infos:
            infos = {**infos, "_final_obs": np.logical_or(*scalars[1:])}  # ale-py gives no mask
        due = self._over if self._mode is AutoresetMode.NEXT_STEP else self._none
        first = infos["first"] if self.metadata.metadata.get(HAS_FIRST_ROWS) else due
        return (
            self._packed(obs, scalars, first, stepped=True),
            0.0,
            False,
            False,
            self._boxed(infos),
        )

    def _boxed(self, infos: dict[str, Any]) -> dict[str, Any]:
        if self._is_ales and "env_id" in infos:
            infos = infos | {"env_id": infos["env_id"] + self._first_row}
        return boxed(infos)

    def _packed(self, obs: Any, scalars: Any, first: Any, stepped: bool = False) -> tuple[Any, ...]:
        values = (*self._trees[0].flatten(obs, "observation"), *scalars)
        parts = [_checked(x, *expected) for x, expected in zip(values, self._expected, strict=True)]
        self._obs = parts[: -len(_SCALARS)]
        if stepped and self._mode is not AutoresetMode.SAME_STEP:
            self._over = parts[-2] | parts[-1]
        parts += first, ~self._over
        return tuple(parts if self.size == self.width else (padded(x, self.width) for x in parts))


def _checked(value: Any, leaf: Leaf, what: str) -> Any:
    if leaf.dtype is not None:
        return checked(value, leaf, what)
    if len(value) != leaf.shape[0]:
        raise BadValueError(f"{what} has {len(value)} rows; expected {leaf.shape[0]}")
    return tuple(value)


def padded(leaf: Any, width: int) -> Any:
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


def then(result: Any, finish: Callable[[Any], Any]) -> Any:
    """Return `finish(result)`, or a coroutine for it if the result must be awaited."""
    if type(result) is tuple or not inspect.isawaitable(result):
        return finish(result)

    async def later() -> Any:
        finished = finish(await result)
        return await finished if inspect.isawaitable(finished) else finished

    return later()


def attribute(env: Any, name: str) -> Any:
    return getattr(env if hasattr(env, name) else env.unwrapped, name)


def one_answer(env: Any, name: str, args: Any, kwargs: Any) -> Any:
    found = attribute(env, name)
    return found(*args, **kwargs) if callable(found) else found


def one_value(name: str, values: list[Any]) -> Any:
    if not all(each is values[0] or np.array_equal(each, values[0]) for each in values):
        raise ValueError(f"rows that share one {name!r} cannot be given different values")
    return values[0]
