"""Snapshots of a stack of vector wrappers over a pool."""

from __future__ import annotations

import contextlib
import copy
import time
from collections.abc import Sequence
from typing import Any

from shmvec._base import arguments
from shmvec._base.arguments import EnvIds
from shmvec._base.errors import SnapshotError, still_in_flight
from shmvec._features.normalize.statistics import Statistics
from shmvec._snapshot import layers
from shmvec._snapshot.blobs import BlobReader, Blobs
from shmvec._snapshot.layers import Entry
from shmvec._snapshot.pools import require_wrappers
from shmvec._snapshot.stored import Snapshot
from shmvec._vector.env import AsyncVectorEnv


def take(stack: Sequence[Any], env_ids: EnvIds, check: bool) -> Snapshot:
    """`stack` is outermost first, and ends with the pool."""
    *wrappers, pool = _checked(stack, env_ids)
    snapshot: Snapshot = pool._take_snapshot(None if wrappers else env_ids, check)
    blobs = Blobs()
    for wrapper in wrappers:
        beside = (
            Entry(-1, "rows", wrapper._prepare_to_save()),
            Entry(-1, "clock", time.perf_counter()),
        )
        try:
            entries = [*layers.entries_of([wrapper]), *beside]
            recipe = layers.dump(entries, [wrapper], blobs, _around(wrapper, stack), check)
        except layers.UnsavedError as error:
            raise SnapshotError(
                f"{error}. Give the wrapper the methods save_state() and load_state(state)."
            ) from None
        snapshot.wrappers.append({"name": type(wrapper).__name__, "recipe": recipe})
    snapshot.add(blobs)
    return snapshot


def restore(
    stack: Sequence[Any], snapshot: Snapshot, env_ids: EnvIds, seed: object
) -> tuple[Any, dict[str, Any]]:
    *wrappers, pool = _checked(stack, env_ids)
    if wrappers and len(snapshot.envs) != pool._pool.num_envs:
        raise SnapshotError(
            f"the snapshot holds {len(snapshot.envs)} envs, but vector wrappers need one for each "
            f"of this pool's {pool._pool.num_envs}"
        )
    require_wrappers(snapshot, [type(each).__name__ for each in wrappers])
    with contextlib.closing(BlobReader(Blobs(snapshot.blobs, snapshot.code))) as reader:
        states = [
            layers.read(saved["recipe"], [wrapper], reader, _around(wrapper, stack))[1]
            for wrapper, saved in zip(wrappers, snapshot.wrappers, strict=True)
        ]
    rows: tuple[Any, dict[str, Any]] = pool._restore_snapshot(snapshot, env_ids, seed)
    for wrapper, entries in reversed(list(zip(wrappers, states, strict=True))):
        beside: dict[str, Any] = {name: value for at, name, value in entries if at < 0}
        before = dict(vars(wrapper))
        layers.load(entries, [wrapper])
        rows = wrapper._after_load(
            before, time.perf_counter() - beside["clock"], rows, beside["rows"]
        )
    return copy.deepcopy(rows) if wrappers else rows


def _around(wrapper: object, stack: Sequence[Any]) -> list[object]:
    """Return what a wrapper may hold that is not its own, and so must not come back as a copy."""
    beneath = stack[[each is wrapper for each in stack].index(True) + 1 :]
    kept = [vars(each).get("statistics") for each in beneath]
    return [*stack, *(each for each in kept if isinstance(each, Statistics))]


def _checked(stack: Sequence[Any], env_ids: EnvIds) -> Sequence[Any]:
    for layer in stack:
        if not (hasattr(type(layer), "_prepare_to_save") or isinstance(layer, AsyncVectorEnv)):
            name = type(layer).__name__
            cure = (
                "Use its state_dict()." if name == "FiniteEpisodes" else "Only a BatchWrapper can."
            )
            raise SnapshotError(f"{type(layer).__module__}.{name} cannot be in a snapshot. {cure}")
    size = stack[-1].num_envs
    if len(stack) > 1 and arguments.as_env_ids(env_ids, size) != list(range(size)):
        raise SnapshotError(
            f"{type(stack[0]).__name__} saves and restores the whole pool only: omit env_ids"
        )
    for wrapper in stack[:-1]:
        if wrapper._kept is not None:
            raise still_in_flight(wrapper._kept.env_ids.tolist())
    return stack
