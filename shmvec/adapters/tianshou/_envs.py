"""Tianshou's vector envs over the pool. As in Tianshou, misuse is an AssertionError."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
from gymnasium.vector import AutoresetMode
from tianshou.env import BaseVectorEnv
from tianshou.env.worker import EnvWorker

from shmvec._base.arguments import EnvIds, as_env_ids, known_ids, seeds_for
from shmvec._base.errors import NotInFlightError, ShmvecError
from shmvec._base.rows import Rows
from shmvec._base.source import Keywords, Resets
from shmvec._base.trees import Array, Column
from shmvec._engine import (
    Call,
    Description,
    Form,
    Pool,
    PoolOptions,
    RayBackend,
    Stats,
    Threaded,
    closed_on_error,
)
from shmvec._vector.members import Members
from shmvec.adapters import _in_worker

Step = tuple[Array, Array, Array, Array, Array]
Factories = Sequence[Callable[[], Any]]
_Function = Callable[..., Any]


def objects(items: Sequence[Any]) -> Array:
    return np.fromiter(items, object, len(items))


def stacked(items: Array | Sequence[Any]) -> Array:
    """Batch as Tianshou does: a plain array if the items allow it, and otherwise one of objects."""
    if isinstance(items, np.ndarray):
        return items
    try:
        return np.stack(items)
    except ValueError:
        return objects([each.copy() if isinstance(each, np.ndarray) else each for each in items])


class _Worker(EnvWorker):  # type: ignore[misc]
    """Stands for one env in `workers`. Stepping goes through the vector env."""

    def __init__(self, owner: BaseVectorEnv, call: _Function, env_id: int, space: object) -> None:
        self._owner, self._call, self._id = owner, call, env_id
        self.action_space = space
        self.is_closed = self.is_reset = False

    def get_env_attr(self, key: str) -> object:
        return self._owner.get_env_attr(key, self._id)[0]

    def set_env_attr(self, key: str, value: object) -> None:
        self._owner.set_env_attr(key, value, self._id)

    def reset(self, **kwargs: object) -> tuple[Any, Any]:
        obs, infos = self._owner.reset(self._id, **kwargs)
        return obs[0], infos[0]

    def render(self, **kwargs: object) -> object:
        return self._call(_in_worker.render_if_able, self._id, "render", kwargs)[0]

    def send(self, action: object) -> None:
        raise NotImplementedError("step one env with the vector env's step(action, id)")

    def close_env(self) -> None:
        """Envs close with their vector env."""


class SubprocVectorEnv(BaseVectorEnv):  # type: ignore[misc]
    """Tianshou's class of this name. The keyword arguments are those of `shmvec.AsyncVectorEnv`.

    With `wait_num` or `timeout`, each env gets a worker of its own by default. `share_memory`
    changes nothing: an observation that fits its space always goes through shared memory.

    Attributes:
        is_filler: By env, whether its latest row was padding, a repeat, or a fault's.
    """

    def __init__(
        self,
        env_fns: Factories,
        wait_num: int | None = None,
        timeout: float | None = None,
        share_memory: bool = False,
        context: Any = None,  # noqa: ANN401
        *,
        num_workers: int | None = None,
        backend: str | RayBackend = "shm",
        on_error: str = "raise",
        step_timeout: float | None = None,
        threaded: Threaded = False,
        self_contained: bool | None = None,
        rebuild_every: int | None = None,
    ) -> None:
        size = len(env_fns)
        is_async = timeout is not None or (wait_num or size) != size
        if is_async and num_workers is None and not threaded:
            num_workers = size
        method = context.get_start_method() if hasattr(context, "get_start_method") else context
        options = PoolOptions(
            *(num_workers, backend, on_error, step_timeout, method, None, threaded),
            *(self_contained, rebuild_every),
        )
        self._pool = pool = Pool(env_fns, options, _form)
        with closed_on_error(pool):
            owner: Any = weakref.proxy(self)  # a cycle would keep a dropped pool running
            call, envs = functools.partial(SubprocVectorEnv._call, owner), pool.descriptions
            workers = (_Worker(owner, call, at, env.action_space) for at, env in enumerate(envs))
            BaseVectorEnv.__init__(self, env_fns, lambda _: next(workers), wait_num, timeout)
        self._members, self._everyone = Members(pool), list(range(size))
        self.is_filler = np.zeros(size, np.bool_)  # an info is no proof of that

    def get_env_attr(self, key: str, id: EnvIds = None) -> list[Any]:
        """Return an attribute of some idle envs, by default all. None stands for a missing one."""
        return self._call(getattr, id, f"get_env_attr({key!r})", key, None)

    def set_env_attr(self, key: str, value: object, id: EnvIds = None) -> None:
        """Set an attribute beneath the wrappers of some idle envs. A rebuilt env gets it again."""
        self._call(_in_worker.set_unwrapped, id, f"set_env_attr({key!r})", key, value, setting=key)

    def reset(self, env_id: EnvIds = None, **kwargs: object) -> tuple[Array, Array]:
        """Reset some idle envs, by default all. Each gets the same keyword arguments."""
        ids = self._idle_ids(env_id)
        return self._reset(ids, [kwargs] * len(ids))

    def step(self, action: Column | None, id: EnvIds = None) -> Step:
        """Step some envs, by default all. With `wait_num` or `timeout`, return the ready ones."""
        pool = self._pool
        if action is None:
            self._assert_is_not_closed()
            if not self.is_async:
                raise ValueError("step(None) only collects, which needs wait_num or timeout")
            return self._step_result(self._collect(id))
        ids = self._idle_ids(id)
        if len(action) != len(ids):
            raise AssertionError(f"got {len(action)} actions for {len(ids)} envs")
        if type(action) is not np.ndarray:
            action = [action[row] for row in range(len(ids))]
        if self.is_async:
            pool.send(action, ids)
            self.waiting_id: list[int] = self.waiting_id + ids
            return self._step_result(self._collect(None))
        if ids == self._everyone:
            return self._step_result(pool.step(action))
        pool.send(action, ids)
        return self._step_result(pool.take(ids, None))

    def seed(self, seed: int | list[int] | None = None) -> list[Any]:
        """Give env i `seed + i`. As in Tianshou, one that has no `seed` method is reset."""
        return self._seed(_in_worker.seed_now, seeds_for(seed, self._everyone))

    def render(self, **kwargs: object) -> list[Any]:
        """Return what each env renders. None may be stepping."""
        self._assert_is_not_closed()
        if self.waiting_id:
            raise RuntimeError(f"cannot render while envs {self.waiting_id} are stepping")
        return self._call(_in_worker.render_if_able, None, "render", kwargs)

    def close(self, timeout: float | None = None) -> None:
        """End the workers. See `shmvec.AsyncVectorEnv.close` for `timeout`."""
        self._assert_is_not_closed()
        self._pool.close(timeout)
        self.is_closed = True
        for worker in self.workers:
            worker.close()

    def stats(self, reset: bool = False) -> Stats:
        """See `shmvec.AsyncVectorEnv.stats`."""
        return self._pool.stats(reset)

    def _reset(self, ids: list[int], each: Sequence[Keywords]) -> tuple[Array, Array]:
        pool, resets = self._pool, Resets(each=each)
        if ids == self._everyone:
            rows = pool.reset(resets)
        else:
            pool.send_reset(resets, ids)
            rows = pool.take(ids, None)
        if isinstance(rows.obs, list) and any(isinstance(obs, tuple) for obs in rows.obs):
            raise TypeError("Tianshou takes no tuple observations: use an array or a dict")
        return self._observations(rows), objects(rows.as_unbatched().infos)

    def _seed(self, function: _Function, seeds: Sequence[int | None]) -> list[Any]:
        self._assert_is_not_closed()
        ids = self._everyone
        results = self._members.run(Call(function, ids, [(x,) for x in seeds], "seed"))
        self._pool.adopt(ids, [{"seed": each} for each in seeds])  # a rebuilt env's derives from it
        return results

    def _idle_ids(self, env_ids: EnvIds) -> list[int]:
        self._assert_is_not_closed()
        ids = as_env_ids(env_ids, self.env_num)
        if self.is_async:
            self._assert_id(ids)
        return ids

    def _call(
        self, function: _Function, id: EnvIds, label: str, *args: object, setting: str | None = None
    ) -> list[Any]:
        ids = known_ids(self._idle_ids(id), self.env_num, may_repeat=True)
        return self._members.each(function, ids, label, *args, setting=setting)

    def _collect(self, named: EnvIds) -> Rows:
        """Return all that are ready once `wait_num` are, or at the timeout, but never none."""
        pool, waiting = self._pool, self.waiting_id
        if not waiting:
            raise NotInFlightError("no env is stepping, so there is nothing to collect")
        count, timeout = min(self.wait_num, len(waiting)), self.timeout
        if named is not None and as_env_ids(named, self.env_num) == waiting:
            count, timeout = len(waiting), None  # how AsyncCollector drains them before a reset
        try:
            rows = pool.take(count, timeout, True)
            return rows if len(rows.env_ids) else pool.take(1, None, True)
        finally:
            stepping = set(waiting)
            with contextlib.suppress(ShmvecError):  # the error above says why it cannot tell
                stepping = set(pool.in_flight().tolist())
            self.waiting_id = [each for each in waiting if each in stepping]
            earlier = set(waiting)
            idle = [each for each in self.ready_id if each not in earlier]
            self.ready_id: list[int] = idle + [each for each in waiting if each not in stepping]

    def _observations(self, rows: Rows) -> Array:
        self.is_filler[rows.env_ids] = False if rows.restarted is None else rows.restarted
        return stacked(cast(Sequence[object], rows.obs))

    def _step_result(self, rows: Rows) -> Step:
        infos, _, rewards, own = rows.as_unbatched()
        for env_id, info in zip(rows.env_ids.tolist(), infos, strict=True):
            info["env_id"] = env_id
        terminated, truncated = rows.terminated, rows.truncated
        if own:
            usual = enumerate(zip(terminated, truncated, strict=True))
            pairs = [own.get(row, pair) for row, pair in usual]
            terminated, truncated = map(stacked, zip(*pairs, strict=True))
        return self._observations(rows), stacked(rewards), terminated, truncated, objects(infos)


def _form(envs: list[Description]) -> Form:
    pair = envs[0].observation_space, envs[0].action_space
    return Form(*pair, AutoresetMode.DISABLED, batched=False, checked=False)


class ShmemVectorEnv(SubprocVectorEnv):
    """The same as `SubprocVectorEnv`, which shares memory already."""


class RayVectorEnv(SubprocVectorEnv):
    """`SubprocVectorEnv` with `backend="ray"`."""

    def __init__(
        self,
        env_fns: Factories,
        wait_num: int | None = None,
        timeout: float | None = None,
        *,
        backend: str | RayBackend = "ray",
        **options: Any,  # noqa: ANN401
    ) -> None:
        super().__init__(env_fns, wait_num, timeout, backend=backend, **options)
