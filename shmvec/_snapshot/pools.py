"""In the caller: take a pool's snapshot, and restore one once it is known to fit."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import cast

from shmvec._base.envs.generators import Entropy
from shmvec._base.errors import ResetNeededError, SnapshotError, name_envs
from shmvec._base.objects import script
from shmvec._base.rows import Rows
from shmvec._base.source import Resets
from shmvec._base.trees import digest_of, walk
from shmvec._engine import SHOW_ROW, Call, Description, Job, Pool, Record
from shmvec._snapshot import code, envs
from shmvec._snapshot.blobs import Blobs
from shmvec._snapshot.stored import Snapshot

_STACK = "stack of wrappers and env"
_BOUNDS = ("low", "high", "n", "start", "nvec", "min_length", "max_length")


def take(pool: Pool, env_ids: list[int], facts: dict[str, object], check: bool) -> Snapshot:
    """`facts` are what a pool must share with this one to take the snapshot."""
    if not env_ids:
        raise ValueError("a snapshot needs at least one env")
    records = pool.records(env_ids)
    for why in sorted({each["needs_reset"] for each in records} - {""}, reverse=True):
        ids = [x for x, own in zip(env_ids, records, strict=True) if own["needs_reset"] == why]
        raise ResetNeededError(f"call reset() first: {name_envs(ids)} {why}")
    pairs = zip(env_ids, records, strict=True)
    parts = [(pool.descriptions[x].layers, own["settings"]) for x, own in pairs]
    said = bool(check), pool.options.self_contained
    job = Job(envs.save, env_ids, parts, "snapshot", lambda _: envs.Saving(*said))
    entropy, kinds = records[0]["entropy"], _kinds(pool.descriptions)
    snapshot = Snapshot(facts, [], {}, entropy and tuple(entropy))
    results = pool.run(job).get()
    records = pool.records(env_ids)  # anew, as the job may have found a worker dead
    for env_id, record, saved in zip(env_ids, records, results, strict=True):
        snapshot.add(saved.new)
        snapshot.envs.append(
            {
                "kind": kinds[env_id],
                "recipe": saved.recipe,
                "blobs": saved.used,
                "history": record["counts"],
                "is new": saved.is_new,
                "is swapped": record["is_swapped"],
            }
        )
    return snapshot


def _require_fit(
    snapshot: Snapshot, pool: Pool, env_ids: list[int], facts: dict[str, object]
) -> None:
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
    snapshot: Snapshot,
    pool: Pool,
    env_ids: list[int],
    facts: dict[str, object],
    seeds: Sequence[int | None],
) -> Rows:
    """Return the envs' latest rows. There, `first` is for any that shows an episode's start."""
    records = pool.records(env_ids)
    _require_fit(snapshot, pool, env_ids, facts)
    saved = dict(zip(env_ids, itertools.cycle(snapshot.envs)))
    _warn_of_other_factories(pool, [saved[x] for x in env_ids], env_ids, records)
    is_a_resume = len(snapshot.envs) == len(env_ids) == pool.num_envs and not snapshot.is_joined
    entropy = records[0]["entropy"] if records else None
    if is_a_resume and snapshot.entropy and entropy:
        entropy = Entropy(*snapshot.entropy)
    known, needed = code.with_scripts_code(snapshot.code)
    _send_scripts_globals(pool, env_ids, needed.union(snapshot.script_names))
    parts, after = [], dict[int, Record]()
    for env_id, record, seed in zip(env_ids, records, seeds, strict=True):
        own, needs_reset = saved[env_id], bool(record["needs_reset"])
        after[env_id] = {"counts": own["history"], "seed": seed, "entropy": entropy}
        rebuilding = after[env_id] | {"factory": record["factory"]} if own["is new"] else None
        parts.append(
            envs.Part(own["recipe"], own["blobs"], seed, needs_reset, is_a_resume, rebuilding)
        )

    def blobs_for(ids: list[int]) -> Blobs:
        return Blobs({key: snapshot.blobs[key] for x in ids for key in saved[x]["blobs"]}, known)

    pool.adopt(env_ids, [{"needs_reset": "is being restored"}] * len(env_ids))
    outcome = pool.run(Job(envs.load, env_ids, parts, "restore", blobs_for))
    loaded = {x: given for x, given in zip(env_ids, outcome.values, strict=True) if given}
    pool.send_reset(Resets(each=[SHOW_ROW] * len(loaded)), list(loaded))
    rows = pool.take(list(loaded), None)
    pool.adopt(list(loaded), [after[x] | {"given": given} for x, given in loaded.items()])
    outcome.get()
    return rows


def _warn_of_other_factories(
    pool: Pool, saved: Sequence[Mapping[str, object]], env_ids: list[int], records: list[Record]
) -> None:
    """We cannot compare factories, and the pool may have been built with the right ones."""
    each = zip(env_ids, saved, records, strict=True)
    ids = [x for x, own, record in each if own.get("is swapped", False) != record["is_swapped"]]
    if ids and (pool.options.rebuild_every or pool.options.on_error == "restart"):
        logging.getLogger("shmvec").warning(
            "For %s, `rebuild` had changed the factory in the saved pool or in this one, but not "
            "in both. A snapshot holds no factory, so the next rebuild or restart uses this "
            "pool's. If that makes another env, call `rebuild` before `restore`.",
            name_envs(ids),
        )


def _send_scripts_globals(pool: Pool, env_ids: list[int], names: set[str]) -> None:
    """A worker has only what its factories needed of the script, or what was there at its fork."""
    space = script.own_globals()
    if pool.num_workers and (present := sorted(names & space.keys())):
        wanted = set(env_ids)
        ids = [x for group in pool.groups for x in sorted(wanted.intersection(group))[:1]]
        lacking = pool.run(Call(code.lacking, ids, [(present,)] * len(ids), "restore")).get()
        if values := {name: space[name] for each in lacking for name in each}:
            pool.run(Call(code.supply, ids, [(values,)] * len(ids), "restore")).get()


def require_wrappers(snapshot: Snapshot, names: list[str]) -> None:
    if (saved := [each["name"] for each in snapshot.wrappers]) != names:
        raise SnapshotError(f"the snapshot has the vector wrappers {saved}, but here are {names}")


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


def _outline(space: object) -> list[str]:
    """Return text that no version of a library changes."""
    return [
        f"{''.join(f'{key}: ' for key in path)}{type(leaf).__name__} {leaf.shape} {leaf.dtype} "
        f"(bounds {digest_of([getattr(leaf, name, None) for name in _BOUNDS])[:8]})"
        for path, leaf in walk(space)
    ]
