"""In the caller: take a pool's snapshot, and restore one once it is known to fit."""

from __future__ import annotations

import itertools
import numbers
import pickle
from collections.abc import Sequence
from typing import Any, cast

from shmvec._base.envs.generators import Entropy
from shmvec._base.errors import SnapshotError
from shmvec._base.objects import pickling, script
from shmvec._base.trees import digest_of, walk
from shmvec._engine.pool import reports
from shmvec._engine.pool.pool import Pool
from shmvec._engine.pool.reader import Rows
from shmvec._engine.wire.messages import Revive
from shmvec._engine.worker.building import Description
from shmvec._snapshot import code, envs
from shmvec._snapshot.blobs import Blobs
from shmvec._snapshot.stored import Snapshot

_STACK = "stack of wrappers and env"
_BOUNDS = ("low", "high", "n", "start", "nvec", "min_length", "max_length")


def take(pool: Pool, env_ids: list[int], facts: dict[str, object], check: bool) -> Snapshot:
    """`facts` are what a pool must share with this one to take the snapshot."""
    if not env_ids:
        raise ValueError("a snapshot needs at least one env")
    pool.require_at_rest(env_ids)
    parts = [(pool.descriptions[x].layers, pool.history.settings_of(x)) for x in env_ids]
    said = bool(check), pool.options.self_contained
    results = pool.run_on_groups(envs.save, env_ids, parts, lambda _: envs.Saving(*said))
    if faults := [each for each in results if not isinstance(each, bytes)]:
        raise reports.faults(faults, lost=())
    entropy = pool.history.entropy
    snapshot = Snapshot(facts, [], {}, entropy and tuple(entropy))
    kinds = _kinds(pool.descriptions)
    for env_id, result in zip(env_ids, results, strict=True):
        saved: envs.Saved = pickle.loads(result)
        snapshot.add(saved.new)
        snapshot.envs.append(
            {
                "kind": kinds[env_id],
                "recipe": saved.recipe,
                "blobs": saved.used,
                "history": pool.history.record_of(env_id),
                "is new": saved.is_new,
            }
        )
    return snapshot


def require_fit(
    snapshot: Snapshot, pool: Pool, env_ids: list[int], facts: dict[str, object]
) -> None:
    pool.require_at_rest(env_ids, False)
    for name, value in facts.items():
        if snapshot.pool.get(name) != value:
            raise SnapshotError(
                f"the snapshot's {name} is {snapshot.pool.get(name)}, but this pool's is {value}"
            )
    if snapshot.is_joined and len(snapshot.envs) != len(env_ids):
        raise SnapshotError(
            f"a list of states must have one for each id, but has {len(snapshot.envs)} for "
            f"{len(env_ids)}"
        )
    if len(snapshot.envs) not in (1, len(env_ids)):
        raise SnapshotError(
            f"the snapshot holds {len(snapshot.envs)} envs, so it cannot be restored into "
            f"{len(env_ids)}. It must hold one for each id, or one for all."
        )
    kinds = _kinds(pool.descriptions)
    for env_id, saved in zip(env_ids, itertools.cycle(snapshot.envs)):
        for name, value in kinds[env_id].items():
            if name == _STACK and (count := saved["recipe"].get("count")):
                value = cast(list[str], value)[: count - (facts["kind of pool"] != "env")]
            if saved["kind"][name] != value:
                raise SnapshotError(
                    f"the snapshot's {name} is {saved['kind'][name]}, but env {env_id} has {value}"
                )


def restore(
    snapshot: Snapshot, pool: Pool, env_ids: list[int], seeds: Sequence[int | None]
) -> Rows:
    """Return the envs' latest rows. `require_fit` comes first."""
    saved = dict(zip(env_ids, itertools.cycle(snapshot.envs)))
    is_a_resume = len(snapshot.envs) == len(env_ids) == pool.num_envs and not snapshot.is_joined
    entropy = pool.history.entropy
    if is_a_resume and snapshot.entropy and entropy:
        entropy = Entropy(*snapshot.entropy)
    records, needed = code.with_scripts_code(snapshot.code)
    _send_scripts_globals(pool, env_ids, needed.union(snapshot.script_names))
    unknown, parts = pool.spoil(env_ids), []
    for env_id, seed in zip(env_ids, seeds, strict=True):
        own, rebuilding = saved[env_id], None
        if own["is new"]:
            rebuilding = Revive(0, [pool.history.bare_revival(env_id, own["history"])], entropy)
        needs_reset = env_id in unknown
        parts.append(
            envs.Part(own["recipe"], own["blobs"], seed, needs_reset, is_a_resume, rebuilding)
        )

    def blobs_for(ids: list[int]) -> Blobs:
        return Blobs({key: snapshot.blobs[key] for x in ids for key in saved[x]["blobs"]}, records)

    results = pool.run_on_groups(envs.load, env_ids, parts, blobs_for)
    loaded = {
        x: result for x, result in zip(env_ids, results, strict=True) if type(result) is bytes
    }
    rows = pool.show_restored(list(loaded))
    for env_id, seed in zip(env_ids, seeds, strict=True):
        if env_id in loaded:
            settings, options = pickling.loads(loaded[env_id])
            pool.adopt_history(env_id, saved[env_id]["history"], settings, options)
            pool.history.note_seed(env_id, seed)
    pool.history.entropy = entropy
    if faults := [each for each in results if not isinstance(each, bytes)]:
        raise reports.faults(faults, lost=())
    return rows


def _send_scripts_globals(pool: Pool, env_ids: list[int], names: set[str]) -> None:
    """A worker has only what its factories needed of the script, or what was there at its fork."""
    space = script.own_globals()
    if pool.num_workers and (present := sorted(names & space.keys())):
        wanted = set(env_ids)
        ids = [x for group in pool.groups for x in sorted(wanted.intersection(group))[:1]]
        lacking = pool.call(code.lacking, ids, [(present,)] * len(ids), "restore")
        if values := {name: space[name] for each in lacking for name in each}:
            pool.call(code.supply, ids, [(values,)] * len(ids), "restore")


def require_wrappers(snapshot: Snapshot, names: list[str]) -> None:
    if (saved := [each["name"] for each in snapshot.wrappers]) != names:
        raise SnapshotError(f"the snapshot has the vector wrappers {saved}, but here are {names}")


def checked_seed(seed: object) -> int | None:
    if seed is not None and not (isinstance(seed, numbers.Integral) and int(seed) >= 0):
        raise ValueError(f"seed must be None or an integer of at least 0, not {seed!r}")
    return None if seed is None else int(seed)


def _kinds(descriptions: list[Description]) -> list[dict[str, object]]:
    """Return what an env must share with a saved one. Equal descriptions are one object."""

    def is_shard(description: Description) -> bool:
        """Then the first layer is our own."""
        return hasattr(description.metadata, "size")

    distinct = {
        id(each): {
            "observation space": _outline(each.observation_space),
            "action space": _outline(each.action_space),
            _STACK: list(each.layers[is_shard(each) :]),
            "number of rows": getattr(each.metadata, "size", 1),
        }
        for each in {id(each): each for each in descriptions}.values()
    }
    return [distinct[id(each)] for each in descriptions]


def _outline(space: Any) -> list[str]:
    """Return text that no version of a library changes."""
    return [
        f"{''.join(f'{key}: ' for key in path)}{type(leaf).__name__} {leaf.shape} {leaf.dtype} "
        f"(bounds {digest_of([getattr(leaf, name, None) for name in _BOUNDS])[:8]})"
        for path, leaf in walk(space)
    ]
