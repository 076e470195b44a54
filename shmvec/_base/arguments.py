"""Check the arguments of the vector env's methods, before anything is sent."""

from __future__ import annotations

import dataclasses
import itertools
import numbers
import operator
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeGuard

import numpy as np
from gymnasium.spaces import Space
from gymnasium.vector.utils import batch_space, iterate

from shmvec._base.checks import MAX_ENVS
from shmvec._base.trees import Array, Tree, name_path, walk
from shmvec._engine.wire.actions import LeafBatches

EnvIds: TypeAlias = int | Iterable[int] | None
Seed: TypeAlias = int | Sequence[int | None] | Array | None
Options: TypeAlias = Mapping[str, Any] | None


_EPISODES = "shmvec.episodes"


@dataclasses.dataclass
class Episodes:
    """Among the `options` of `send_reset`: each env's own keyword arguments for its `reset`.

    Whoever sends these starts every episode, so `send` then makes no same-step autoreset. If it
    `handles_faults`, then `recv` raises one fault at a time, and does so in restart mode too.
    """

    kwargs: Sequence[Mapping[str, Any]]
    handles_faults: bool = False
    has_arrived: bool = False

    def as_options(self) -> dict[str, Any]:
        return {_EPISODES: self}

    def take(self, options: Mapping[str, Any]) -> Sequence[Mapping[str, Any]]:
        """Return the arguments, with each env's own options over those that wrappers have added."""
        self.has_arrived = True
        if len(options) == 1:
            return self.kwargs
        added = {key: value for key, value in options.items() if key != _EPISODES}
        return [{**own, "options": {**added, **(own.get("options") or {})}} for own in self.kwargs]

    def __deepcopy__(self, _: object) -> Episodes:
        return self


def episodes_in(options: object) -> Episodes | None:
    return options.get(_EPISODES) if isinstance(options, Mapping) else None


def is_id_array(env_ids: object) -> TypeGuard[Array]:
    return type(env_ids) is np.ndarray and env_ids.ndim == 1 and env_ids.dtype.kind in "iu"


def as_env_ids(env_ids: EnvIds, num_envs: int) -> list[int]:
    """Return ids as a list. None means all of them; their range is the pool's to check."""
    if env_ids is None:
        return list(range(num_envs))
    if is_id_array(env_ids):
        return env_ids.tolist()  # type: ignore[no-any-return]
    try:
        given: Any = [env_ids] if isinstance(env_ids, numbers.Integral) else env_ids
        items = list(itertools.islice(given, (most := max(num_envs, MAX_ENVS)) + 1))
        if len(items) > most:
            raise ValueError(f"got more than {most:,} ids for {num_envs} envs")
        if not any(isinstance(item, bool | np.bool_) for item in items):
            return [operator.index(item) for item in items]
    except TypeError:
        pass
    raise TypeError(f"env ids must be integers, not {reprlib.repr(env_ids)}")


def seeds_for(seed: Any, env_ids: Sequence[int]) -> list[int | None]:
    """Return a seed for each env: an integer becomes `seed + env_id`."""
    if seed is None:
        return [None] * len(env_ids)
    if isinstance(seed, numbers.Integral):
        return [int(seed) + env_id for env_id in env_ids]
    if not hasattr(seed, "__len__") or isinstance(seed, str):
        raise TypeError(f"seed must be an integer, a list with one for each env, or None: {seed!r}")
    if len(seed) != len(env_ids):
        raise ValueError(f"got {len(seed)} seeds for {len(env_ids)} envs")
    return [int(each) if isinstance(each, np.integer) else each for each in seed]


def value_for_each(values: object, count: int) -> Sequence[object]:
    """A list or tuple holds one value for each env, and anything else is everyone's."""
    if not isinstance(values, list | tuple):
        return [values] * count
    if len(values) != count:
        raise ValueError(f"set_attr got a list of {len(values)} values for {count} envs")
    return values


def options_for_each(options: object, count: int) -> Sequence[Options]:
    each_env: Sequence[Any] = options if isinstance(options, list | tuple) else [options] * count
    if len(each_env) != count:
        raise ValueError(f"got a list of {len(each_env)} reset options for {count} envs")
    for each in each_env:
        if each is not None and not isinstance(each, Mapping):
            raise TypeError(f"reset options must be a dict or None, not {reprlib.repr(each)}")
        if each and "reset_mask" in each:
            raise ValueError("a reset_mask belongs to one call of reset(), and cannot last")
    return each_env


def split_reset_mask(options: Any, num_envs: int) -> tuple[Array | None, Any]:
    """Return `reset_mask`, if any, and the other options. The caller's dict is left as it is."""
    if not isinstance(options, Mapping) or "reset_mask" not in options:
        return None, options
    mask, name = options["reset_mask"], "options['reset_mask']"
    if not isinstance(mask, np.ndarray):
        raise TypeError(f"{name} must be a numpy array, not {type(mask).__name__}")
    if mask.shape != (num_envs,):
        raise ValueError(f"{name} must have shape ({num_envs},), not {mask.shape}")
    if mask.dtype != np.bool_:
        raise TypeError(f"{name} must have dtype bool, not {mask.dtype}")
    if not mask.any():
        raise ValueError(f"{name} must select at least one env, but it is all False")
    return mask, {key: value for key, value in options.items() if key != "reset_mask"}


class ActionSplitter:
    """Checks that a batch has one action for each env, and puts it in the pool's form."""

    def __init__(self, space: Any) -> None:
        self._tree = Tree(space)
        self._is_one_array = self._tree.is_leaf and self._tree.leaves[0].dtype is not None
        self.fixed = [leaf.dtype is not None for leaf in self._tree.leaves]
        self._spaces = [leaf for _, leaf in walk(space)]

    def __call__(self, actions: Any, count: int) -> Any:
        if type(actions) is np.ndarray and actions.shape[:1] == (count,) and self._is_one_array:
            return actions
        if self._tree.is_leaf:
            return self._rows(0, actions, count)
        leaves = self._tree.flatten(actions, "actions")
        return LeafBatches([self._rows(index, leaf, count) for index, leaf in enumerate(leaves)])

    def _rows(self, index: int, batch: Any, count: int) -> Any:
        leaf, space = self._tree.leaves[index], self._spaces[index]
        if leaf.dtype is None and batch_space.dispatch(type(space)) is not batch_space.dispatch(
            Space
        ):
            batch = iterate(batch_space(space, count), batch)  # it has a batched form of its own
        if type(batch) is not np.ndarray or batch.ndim == 0:
            try:
                batch = list(itertools.islice(batch, count + MAX_ENVS))
            except TypeError:
                name = name_path("actions", leaf.path)
                raise TypeError(f"{name} must hold one action for each env: {batch!r}") from None
        if len(batch) != count:
            name = name_path("actions", leaf.path)
            found = "far too many" if len(batch) == count + MAX_ENVS else len(batch)
            raise ValueError(f"{name} holds {found} actions for {count} envs")
        return batch
