"""Snapshots of a pool with any stack of vector wrappers on it."""

from __future__ import annotations

import contextlib
from typing import Any, cast

from shmvec._base.arguments import EnvIds, as_env_ids
from shmvec._base.errors import SnapshotError
from shmvec._base.leaves import copied
from shmvec._base.rows import Rows
from shmvec._base.trees import Tree
from shmvec._snapshot import layers as saving
from shmvec._snapshot import names
from shmvec._snapshot.blobs import BlobReader, Blobs
from shmvec._snapshot.layers import Entry
from shmvec._snapshot.pools import require_wrappers
from shmvec._snapshot.stored import Snapshot
from shmvec._vector.bridge import source_of
from shmvec._vector.face import Envs, Inside, inside_of, layers
from shmvec._vector.members import Members
from shmvec._vector.staged import Staged


def take(envs: Envs, env_ids: EnvIds, check: bool) -> Snapshot:
    members, wrappers = _checked(envs, env_ids)
    snapshot, blobs = members.snapshot(None if wrappers else env_ids, check), Blobs()
    for wrapper, source in wrappers:
        if (obstacle := source_of(wrapper).spec.first_k_obstacle) is not None:
            raise SnapshotError(f"a snapshot cannot pass through {obstacle}")
        rows = Entry(-1, "rows", source.latest(Tree(wrapper.single_observation_space)))
        try:
            entries = [*saving.entries_of([wrapper]), rows]
            recipe = saving.dump(entries, [wrapper], blobs, _around(wrapper, envs), check)
        except saving.UnsavedError as error:
            raise SnapshotError(
                f"{error}. Give the wrapper the methods save_state() and load_state(state)."
            ) from None
        snapshot.wrappers.append({"name": type(wrapper).__name__, "recipe": recipe})
    snapshot.add(blobs)
    return snapshot


def restore(envs: Envs, snapshot: Snapshot, env_ids: EnvIds, seed: object) -> Rows:
    """Return the latest rows, as the outermost wrapper gave them."""
    members, wrappers = _checked(envs, env_ids)
    if wrappers and len(snapshot.envs) != members.pool.num_envs:
        raise SnapshotError(
            f"the snapshot holds {len(snapshot.envs)} envs, but vector wrappers need one for each "
            f"of this pool's {members.pool.num_envs}"
        )
    require_wrappers(snapshot, [type(wrapper).__name__ for wrapper, _ in wrappers])
    with contextlib.closing(BlobReader(Blobs(snapshot.blobs, snapshot.code))) as reader:
        states = [
            saving.read(saved["recipe"], [wrapper], reader, _around(wrapper, envs))[1]
            for (wrapper, _), saved in zip(wrappers, snapshot.wrappers, strict=True)
        ]
    rows = members.restore(snapshot, env_ids, seed)
    for (wrapper, source), entries in reversed(list(zip(wrappers, states, strict=True))):
        before = dict(vars(wrapper))
        saving.load(entries, [wrapper])
        source.stage.inner.on_restore(before, rows.obs)
        saved: Any = next(value for at, name, value in entries if (at, name) == (-1, "rows"))
        if source.stage.changes:
            rows.obs = copied(saved[0]) if "obs" in source.stage.changes else rows.obs
            rows.infos, rows.finals, rows.restarted = saved[1], None, None
        source.jump_to(rows.obs, rows.public_infos())
    return rows


def _around(wrapper: Envs, envs: Envs) -> list[object]:
    """Return what a wrapper may hold that is not its own, and so must not come back as a copy."""
    kept = [vars(each).get("statistics") for each in list(layers(wrapper))[1:]]
    return [*layers(envs), *(x for x in kept if names.stored_class(type(x)) == "statistics")]


def _checked(envs: Envs, env_ids: EnvIds) -> tuple[Members, list[tuple[Envs, Staged]]]:
    """Return the pool's envs, and the wrappers from the outside in."""
    *wrappers, core = stack = list(layers(envs))
    for layer in stack:
        inside = inside_of(layer)
        if inside is None or not (inside.members or isinstance(inside.own, Staged)):
            name = type(layer).__name__
            cure = (
                "Use its state_dict()." if name == "FiniteEpisodes" else "Only a BatchWrapper can."
            )
            raise SnapshotError(f"{type(layer).__module__}.{name} cannot be in a snapshot. {cure}")
    if wrappers and as_env_ids(env_ids, core.num_envs) != list(range(core.num_envs)):
        raise SnapshotError(
            f"{type(envs).__name__} saves and restores the whole pool only: omit env_ids"
        )
    sources = [cast(Staged, cast(Inside, inside_of(each)).own) for each in wrappers]
    for source in sources:
        source.require_at_rest()
    members = cast(Members, cast(Inside, inside_of(core)).members)
    return members, list(zip(wrappers, sources, strict=True))
