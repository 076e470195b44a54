"""`ShardedVectorEnv`: several vector envs as one. To the pool, each is one env; see in_shard.py."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

import numpy as np
from gymnasium import spaces as gym_spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import DTypeLike

from shmvec._base.arguments import EnvIds, checked_seed, known_ids, value_for_each
from shmvec._base.checks import listed
from shmvec._base.rows import Rows
from shmvec._base.trees import Leaf, Tree, walk
from shmvec._engine import Call, Description, Form, RayBackend, Stats, Threaded
from shmvec._snapshot import pools
from shmvec._snapshot.stored import Snapshot
from shmvec._vector import in_shard, spaces
from shmvec._vector.bridge import mode_of
from shmvec._vector.env import AsyncVectorEnv
from shmvec._vector.face import Inside
from shmvec._vector.members import Factory, Members
from shmvec._vector.shard_rows import ShardRows, naming_rows

_GymnasiumBase: Any = VectorEnv
_PER_ROW = ("steps", "restarts", "step_seconds", "reset_seconds", "slowest_seconds", "worker_of")


# skrl tells a vector env by its direct bases.
class ShardedVectorEnv(AsyncVectorEnv, _GymnasiumBase):  # type: ignore[misc]
    """Runs Gymnasium vector envs in parallel, and joins their rows.

    Ids are those of rows. First-k stepping and calls that change anything work in whole shards,
    and `recv(k)` returns as many as it takes to be sure of `k` rows. In `stats()`, each row has the
    figures of its shard.
    An integer seed gives a shard `seed + its first row`.

    Args:
        vector_env_fns: One function for each shard, which builds a vector env. Shards may differ
            in size, but not in their spaces or autoreset mode.
        rebuild_every: Must be None, as a shard's rows are never all between episodes.
        Others: As for `AsyncVectorEnv`, with a shard in the place of an env.
    """

    _source = ShardRows
    _kind: Any = in_shard.Shard  # what stands for a shard in its worker

    def __init__(
        self,
        vector_env_fns: Iterable[Callable[[], VectorEnv[Any, Any, Any]]],
        *,
        shared_memory: bool = True,
        copy: bool = True,
        context: str | None = None,
        max_concurrency: int | None = None,
        num_workers: int | None = None,
        backend: str | RayBackend = "shm",
        on_error: str = "raise",
        step_timeout: float | None = None,
        threaded: Threaded = False,
        self_contained: bool | None = None,
        rebuild_every: None = None,
    ) -> None:
        if rebuild_every is not None:
            raise ValueError(
                f"rebuild_every must make each reset, but a {self._source.NOUN} resets itself. "
                "Call rebuild() from time to time instead."
            )
        factories = listed(vector_env_fns)
        shards = [self._in_worker(x) if callable(x) else x for x in factories]
        super().__init__(
            shards,
            *(shared_memory, copy, context),
            max_concurrency=max_concurrency,
            num_workers=num_workers,
            backend=backend,
            on_error=on_error,
            step_timeout=step_timeout,
            threaded=threaded,
            self_contained=self_contained,
        )
        self.env_fns = factories

    def render(self) -> tuple[Any, ...]:
        """Return the frames of all shards."""
        return tuple(frame for frames in self._ask_shards("render") for frame in frames or ())

    def _in_worker(self, factory: Callable[[], object]) -> Callable[[], Any]:
        return functools.partial(self._kind, factory)

    def _form(self, copy: bool, shared: bool, mode: object, envs: list[Description]) -> Form:
        self.autoreset_mode = _common_mode([shard.metadata.metadata for shard in envs])
        self.metadata = {**envs[0].metadata.metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = envs[0].render_mode
        self.single_action_space = spaces.action_space_of(envs)
        self.single_observation_space = spaces.observation_space_of(envs, "same")
        if len(orders := set(map(_order_of_keys, envs))) > 1:
            raise ValueError(f"all spaces must have their keys in one order, not {orders}")
        width = max(shard.metadata.size for shard in envs)
        scalars = [Leaf((), (), np.dtype(kind)) for kind in self._kind.COLUMNS]
        return Form(
            _blocks([*Tree(self.single_observation_space).leaves, *scalars], width),
            _blocks(Tree(self.single_action_space).leaves, width),
            self.autoreset_mode,
            batched=False,
            copy=copy,
            shared=shared,
            noun=self._source.NOUN,
        )

    def _open(self) -> Inside:
        rows = self._source(self._pool, self.single_observation_space, self.single_action_space)
        self.num_envs, members = len(rows.shard_of), ShardMembers(rows, self._kind)
        places = [(rows.width, start) for start in rows.starts[:-1].tolist()]
        members.run(
            Call(self._kind.set_place, range(len(places)), places, "construction", "the place")
        )
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        return Inside(rows, members)

    def _ask_shards(self, name: str) -> list[Any]:
        return self._members.each(self._kind.ask, range(self._pool.num_envs), name, name)


class ShardMembers(Members):
    """Ids are those of rows. A shard with no envs of its own answers for all its rows."""

    def __init__(self, rows: ShardRows, kind: type[in_shard.Shard]) -> None:
        super().__init__(rows.pool)
        self.rows, self._kind, self.on_error = rows, kind, rows.on_error
        self._facts |= {"kind of pool": rows.NOUN, "largest number of rows": rows.width}

    @naming_rows
    def run(self, call: Call) -> list[Any]:
        return super().run(call)

    def method_call(
        self,
        name: str,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        env_ids: EnvIds = None,
    ) -> Call:
        call = super().method_call(name, args, kwargs, self.rows.whole_shards(env_ids)[0])
        return call._replace(function=self._kind.call_for_rows)

    def by_row(self, results: list[Any]) -> tuple[Any, ...]:
        return tuple(itertools.chain(*results))

    def call(
        self, name: str, args: Sequence[object], kwargs: Mapping[str, object], env_ids: EnvIds
    ) -> tuple[Any, ...]:
        ids = None if env_ids is None else known_ids(env_ids, len(self.rows.shard_of))
        found, order = super().call(name, args, kwargs, ids), self.rows.whole_shards(ids)[1]
        return found if order is None else tuple(found[at] for at in np.argsort(order))

    def get_attr(self, name: str, env_ids: EnvIds) -> tuple[Any, ...]:
        ids = known_ids(env_ids, len(self.rows.shard_of), may_repeat=True)
        return self._for_rows(self._kind.call_for_rows, ids, name, (), {})

    def peek(self, name: str, env_ids: list[int]) -> Sequence[object]:
        return list(self._for_rows(self._kind.get_for_rows, env_ids, name))

    def has(self, name: str) -> bool:
        return all(self.each(self._kind.has, range(self.pool.num_envs), "has_attr", name))

    def set_attr(self, name: str, values: object, env_ids: EnvIds) -> None:
        shards, order = self.rows.whole_shards(env_ids)
        values = value_for_each(values, int(self.rows.sizes[shards].sum()))
        each = [(name, own) for own in self.rows.by_shard(values, shards, order)]
        self.run(Call(self._kind.set_for_rows, shards, each, f"set_attr({name!r})", name))

    def set_reset_options(self, options: object, env_ids: EnvIds) -> None:
        raise TypeError(
            f"a {self.rows.NOUN} resets itself, so shmvec cannot give its resets options. Set them "
            "on it with set_attr or call."
        )

    @naming_rows
    def rebuild(
        self,
        env_ids: EnvIds,
        env_fns: Iterable[Factory] | None,
        in_worker: Callable[[Factory], Factory],
    ) -> dict[int, Factory]:
        return super().rebuild(self.rows.whole_shards(env_ids)[0], env_fns, in_worker)

    def _fixed(self, env: Description) -> dict[str, object]:
        size, metadata = env.metadata
        return super()._fixed(env) | {
            "number of rows": size,
            "autoreset mode": mode_of(metadata).value,
            "agents": metadata.get("possible_agents"),
            "order of keys": _order_of_keys(env),
        }

    @naming_rows
    def snapshot(self, env_ids: EnvIds, check: bool) -> Snapshot:
        return super().snapshot(self.rows.whole_shards(env_ids)[0], check)

    @naming_rows
    def restore(self, snapshot: Snapshot, env_ids: EnvIds, seed: object) -> Rows:
        shards, order = self.rows.whole_shards(env_ids)
        seeds = self.rows.seeds(checked_seed(seed), shards, None)
        blocks = pools.restore(snapshot, self.pool, shards, self._facts, seeds)
        rows = self.rows.joined(blocks, self.rows.rows_of(shards))
        if (begun := rows.with_final()) is not None:
            rows.first |= begun
        return rows if order is None else rows.take(self.rows.tree, np.argsort(order))

    def stats(self, reset: bool) -> Stats:
        stats = self.pool.stats(reset)
        wide = {name: getattr(stats, name)[self.rows.shard_of] for name in _PER_ROW}
        return dataclasses.replace(stats, **wide)

    def _for_rows(
        self, function: Callable[..., object], ids: list[int], name: str, *more: object
    ) -> tuple[Any, ...]:
        shards = list(dict.fromkeys(self.rows.shard_of[ids].tolist()))
        found = self.by_row(self.each(function, shards, f"get_attr({name!r})", name, *more))
        by_id = dict(zip(self.rows.rows_of(shards).tolist(), found, strict=True))
        return tuple(by_id[row] for row in ids)


class _Block(gym_spaces.Box):
    """Tells the ring a shape and a dtype, without the memory that a Box's bounds take."""

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self._shape, self.dtype = shape, cast(Any, dtype)


def _blocks(leaves: list[Leaf], width: int) -> object:
    return gym_spaces.Tuple(
        gym_spaces.Space() if leaf.dtype is None else _Block((width, *leaf.shape), leaf.dtype)
        for leaf in leaves
    )


def _order_of_keys(shard: Description) -> tuple[object, ...]:
    """A shard's leaves travel by position, and spaces in another order are still equal."""
    return tuple(path for x in (shard.observation_space, shard.action_space) for path, _ in walk(x))


def _common_mode(metadata: list[dict[str, Any]]) -> AutoresetMode:
    modes = list(map(mode_of, metadata))
    for shard, mode in enumerate(modes):
        if mode is not modes[0]:
            raise ValueError(
                f"the shards' autoreset modes must agree, but shard 0 has {modes[0].value} and "
                f"shard {shard} has {mode.value}"
            )
    return modes[0]
