"""Reach the envs of a vector env by id: calls, attributes and snapshots."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from shmvec._base.arguments import (
    EnvIds,
    as_env_ids,
    checked_seed,
    known_ids,
    options_for_each,
    seeds_for,
    value_for_each,
)
from shmvec._base.checks import listed
from shmvec._base.envs import accessors
from shmvec._base.errors import BadValueError
from shmvec._base.rows import Rows
from shmvec._engine import Call, Description, Method, Pool, ResetOptions, Stats
from shmvec._snapshot import pools
from shmvec._snapshot.stored import Snapshot
from shmvec._vector.face import Envs, inside_of

Factory: TypeAlias = Callable[[], object]


class Members:
    """Those of a pool of single envs."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        # What another pool must share with this one, to take its snapshots.
        self._facts: dict[str, object] = {
            "autoreset mode": pool.spec.autoreset.value,
            "kind of pool": "env",
        }

    def run(self, call: Call) -> list[Any]:
        return self.pool.run(call).get()

    def each(
        self,
        function: Callable[..., object],
        env_ids: Sequence[int],
        label: str,
        *arguments: object,
        setting: str | None = None,
        method: Method | None = None,
    ) -> list[Any]:
        """Return `function(env, *arguments)` for some of the pool's envs."""
        return self.run(Call(function, env_ids, [arguments] * len(env_ids), label, setting, method))

    def method_call(
        self,
        name: str,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        env_ids: EnvIds = None,
    ) -> Call:
        if name in ("reset", "step", "close"):
            raise ValueError(f"`call` cannot run {name!r}: use the vector env's own {name}()")
        ids = known_ids(env_ids, self.pool.num_envs, may_repeat=True)
        each, method = [(name, args, kwargs)] * len(ids), Method(name, bool(args or kwargs))
        return Call(accessors.call_or_get, ids, each, f"call({name!r})", method=method)

    def by_row(self, results: list[Any]) -> tuple[Any, ...]:
        """Return the results of a `method_call`."""
        return tuple(results)

    def call(
        self, name: str, args: Sequence[object], kwargs: Mapping[str, object], env_ids: EnvIds
    ) -> tuple[Any, ...]:
        return self.by_row(self.run(self.method_call(name, args, kwargs, env_ids)))

    def get_attr(self, name: str, env_ids: EnvIds) -> tuple[Any, ...]:
        return self.call(name, (), {}, env_ids)

    def peek(self, name: str, env_ids: list[int]) -> Sequence[object]:
        return self.each(accessors.get_through_wrappers, env_ids, f"get_attr({name!r})", name)

    def has(self, name: str) -> bool:
        return all(self.each(accessors.has_attribute, range(self.pool.num_envs), "has_attr", name))

    def set_attr(self, name: str, values: object, env_ids: EnvIds) -> None:
        ids = known_ids(env_ids, self.pool.num_envs)
        pairs = [(name, value) for value in value_for_each(values, len(ids))]
        if not isinstance(values, list | tuple):
            pairs = pairs[:1] * len(ids)  # so that it is pickled only once
        self.run(Call(accessors.set_through_wrappers, ids, pairs, f"set_attr({name!r})", name))

    def set_reset_options(self, options: object, env_ids: EnvIds) -> None:
        ids = known_ids(env_ids, self.pool.num_envs)
        self.pool.run(ResetOptions(ids, options_for_each(options, len(ids)))).get()

    def rebuild(
        self,
        env_ids: EnvIds,
        env_fns: Iterable[Factory] | None,
        in_worker: Callable[[Factory], Factory],
    ) -> dict[int, Factory]:
        """Return the new factories by the pool's ids. Each is sent as `in_worker` makes it."""
        ids = known_ids(env_ids, self.pool.num_envs)
        if env_fns is None:
            self.pool.rebuild(ids, None, self._require_fit)
            return {}
        if callable(env_fns):
            raise TypeError("env_fns must be a list, with one function for each env to rebuild")
        if len(factories := listed(env_fns)) != len(ids):
            raise ValueError(
                f"rebuild needs one function for each {self._facts['kind of pool']}, but got "
                f"{len(factories)} for {len(ids)}"
            )
        sent = {id(x): in_worker(x) if callable(x) else x for x in factories}
        self.pool.rebuild(ids, [sent[id(x)] for x in factories], self._require_fit)
        return dict(zip(ids, factories, strict=True))

    def _require_fit(self, env_id: int, new: Description) -> None:
        was, now = self._fixed(self.pool.descriptions[env_id]), self._fixed(new)
        for name, value in was.items():
            if now[name] != value:
                raise BadValueError(
                    f"a rebuilt {self._facts['kind of pool']} must keep its {name}, but number "
                    f"{env_id} had {value}, and its new one has {now[name]}"
                )

    def _fixed(self, env: Description) -> dict[str, object]:
        """Return what the pool's rows depend on."""
        return {
            "kind": env.kind,
            "observation space": env.observation_space,
            "action space": env.action_space,
        }

    def snapshot(self, env_ids: EnvIds, check: bool) -> Snapshot:
        return pools.take(self.pool, as_env_ids(env_ids, self.pool.num_envs), self._facts, check)

    def restore(self, snapshot: Snapshot, env_ids: EnvIds, seed: object) -> Rows:
        """In its rows, `first` is for any that shows an episode's start."""
        ids = as_env_ids(env_ids, self.pool.num_envs)
        seeds = seeds_for(checked_seed(seed), ids)
        rows = pools.restore(snapshot, self.pool, ids, self._facts, seeds)
        rows.stopped = np.greater(rows.terminated, rows.first)
        return rows

    def stats(self, reset: bool) -> Stats:
        return self.pool.stats(reset)


def members_of(envs: Envs) -> Members | None:
    """Return those of the pool beneath any wrappers, if it is one of ours."""
    inside = inside_of(envs.unwrapped)
    return None if inside is None else inside.members


def peek(envs: Envs, name: str, rows: Iterable[int]) -> Sequence[object]:
    """Read an attribute of any vector env's envs. Unlike `get_attr`, this does not call it."""
    core = envs.unwrapped
    if (members := members_of(envs)) is not None:
        return members.peek(name, list(rows))
    if isinstance(core, SyncVectorEnv):
        return [accessors.get_through_wrappers(core.envs[row], name) for row in rows]
    if isinstance(core, AsyncVectorEnv):
        if not has_everywhere(core, name):  # an error in its workers would end them
            raise AttributeError(f"the envs have no attribute {name!r}")
        values = core.call("get_wrapper_attr", name)
        return [values[row] for row in rows]
    return [getattr(envs if hasattr(envs, name) else core, name) for _ in rows]


def has_everywhere(envs: Envs, name: str) -> bool:
    core = envs.unwrapped
    if (members := members_of(envs)) is not None:
        return members.has(name)
    if isinstance(core, SyncVectorEnv):
        return all(accessors.has_attribute(env, name) for env in core.envs)
    if isinstance(core, AsyncVectorEnv):
        return all(core.call("has_wrapper_attr", name))
    return hasattr(envs, name) or hasattr(core, name)
