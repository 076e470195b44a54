"""Check the arguments of the vector env's methods, before anything is sent."""

from __future__ import annotations

import contextlib
import itertools
import numbers
import operator
import reprlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeGuard

import numpy as np
from gymnasium.spaces import Space
from gymnasium.vector.utils import batch_space, iterate

from shmvec._base.checks import MAX_ENVS, check_env_ids
from shmvec._base.containers import is_array
from shmvec._base.errors import BadValueError
from shmvec._base.leaves import as_numpy, as_plain, take_leaf
from shmvec._base.trees import Array, Column, Tree, is_tensor, name_path, walk

EnvIds: TypeAlias = int | Iterable[int] | None
Seed: TypeAlias = int | Sequence[int | None] | Array | None
Options: TypeAlias = Mapping[str, Any] | None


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


def known_ids(env_ids: EnvIds, num_envs: int, may_repeat: bool = False) -> list[int]:
    """Return ids as a list, and refuse unknown ones."""
    ids = as_env_ids(env_ids, num_envs)
    check_env_ids(list(set(ids)) if may_repeat else ids, num_envs)
    return ids


def checked_seed(seed: object) -> int | None:
    if seed is not None and not (isinstance(seed, numbers.Integral) and int(seed) >= 0):
        raise ValueError(f"seed must be None or an integer of at least 0, not {seed!r}")
    return None if seed is None else int(seed)


def seeds_for(seed: object, env_ids: Sequence[int]) -> list[int | None]:
    """Return a seed for each env: an integer becomes `seed + env_id`."""
    if seed is None:
        return [None] * len(env_ids)
    if isinstance(seed, numbers.Integral):
        return [int(seed) + env_id for env_id in env_ids]
    if not isinstance(seed, Collection) or isinstance(seed, str):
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


def split_reset_mask(options: Options, num_envs: int) -> tuple[Array | None, Options]:
    """Return `reset_mask`, if any, and the other options. The caller's dict is left as it is."""
    if not isinstance(options, Mapping) or "reset_mask" not in options:
        return None, options
    mask, name = options["reset_mask"], "options['reset_mask']"
    if not isinstance(mask := as_numpy(mask) if is_tensor(mask) else mask, np.ndarray):
        raise TypeError(f"{name} must be a numpy array, not {type(mask).__name__}")
    if mask.shape != (num_envs,):
        raise ValueError(f"{name} must have shape ({num_envs},), not {mask.shape}")
    if mask.dtype != np.bool_:
        raise TypeError(f"{name} must have dtype bool, not {mask.dtype}")
    if not mask.any():
        raise ValueError(f"{name} must select at least one env, but it is all False")
    return mask, {key: value for key, value in options.items() if key != "reset_mask"}


class LeafBatches:
    """A batch of nested actions, as one sequence for each leaf of the action space."""

    def __init__(self, leaves: list[Any]) -> None:
        self.leaves = leaves


class ActionSplitter:
    """Checks that a batch has one action for each env, and puts it in the pool's form."""

    def __init__(self, space: object, tree: Tree | None = None) -> None:
        """The `tree` of an equal space may have its keys in another order."""
        self.tree = tree or Tree(space)
        self._is_one_array = self.tree.is_leaf and self.tree.is_fixed
        self._spaces = dict(walk(space))

    def __call__(self, actions: object, count: int) -> Column | LeafBatches:
        if type(actions) is np.ndarray and actions.shape[:1] == (count,) and self._is_one_array:
            return actions
        leaves = self._checked(actions, count)
        return leaves[0] if self.tree.is_leaf else LeafBatches(leaves)

    def leaves(self, actions: object, count: int) -> list[Any]:
        """Return an array for each leaf, or a tuple if it has no fixed shape."""
        if type(actions) is np.ndarray and actions.shape[:1] == (count,) and self._is_one_array:
            return [actions]
        pairs = zip(self._checked(actions, count), self.tree.leaves, strict=True)
        return [tuple(x) if leaf.dtype is None else np.asarray(x) for x, leaf in pairs]

    def take(self, actions: object, count: int, rows: Array) -> object:
        """Return some of the actions, as a batch again."""
        if type(actions) is np.ndarray and actions.shape[:1] == (count,) and self._is_one_array:
            return actions[rows]
        return self.tree.unflatten([take_leaf(x, rows) for x in self._checked(actions, count)])

    def _checked(self, actions: object, count: int) -> list[Array | list[object]]:
        leaves = self.tree.flatten(actions, "actions")
        return [self._rows(index, leaf, count) for index, leaf in enumerate(leaves)]

    def _rows(self, index: int, batch: Iterable[object], count: int) -> Array | list[object]:
        leaf = self.tree.leaves[index]
        space = self._spaces[leaf.path]
        is_batched = batch_space.dispatch(type(space)) is not batch_space.dispatch(Space)
        if leaf.dtype is None and is_batched:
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


def plain_actions(split: ActionSplitter, actions: object, count: int, as_given: bool) -> object:
    """Check a policy's actions, and return them with numpy's arrays in the place of any other's.

    A wrapper that converts them gets torch's `as_given`.
    """

    def plain(leaf: object) -> object:
        if is_array(leaf):
            return leaf if as_given and is_tensor(leaf) else as_plain(leaf)
        if type(leaf) is list or type(leaf) is tuple:  # as from a policy that goes row by row
            return type(leaf)([_one_action(x) if is_array(x) and not as_given else x for x in leaf])
        return leaf

    if not (type(actions) is np.ndarray and actions.dtype.kind in "biuf"):
        with contextlib.suppress(BadValueError):  # the check says more
            actions = split.tree.map(plain, actions)
    try:
        split(actions, count)
    except (TypeError, ValueError) as error:
        message = f"the policy must return one action for each of its {count} rows: {error}"
        raise type(error)(message) from None
    return actions


def _one_action(action: object) -> object:
    return action if isinstance(action, np.generic) else as_plain(action)[()]
