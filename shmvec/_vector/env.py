"""`AsyncVectorEnv`: Gymnasium's conventions over the pool, plus first-k stepping."""

from __future__ import annotations

import copy as copying
import dataclasses
import functools
import multiprocessing
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from gymnasium import Env
from gymnasium.spaces import Space
from gymnasium.vector import AutoresetMode, async_vector_env
from gymnasium.vector.utils import batch_space

from shmvec._base import arguments, infos
from shmvec._base.arguments import EnvIds, Options, Seed
from shmvec._base.batch import Batch
from shmvec._base.checks import check_count, check_env_ids, check_timeout, listed
from shmvec._base.envs import accessors
from shmvec._base.errors import BusyError, ClosedError, NotInFlightError
from shmvec._base.trees import Array
from shmvec._engine.pool.options import PoolOptions, Threaded
from shmvec._engine.pool.pool import ActionCheck, Pool, ResetArguments
from shmvec._engine.pool.reader import Rows
from shmvec._engine.pool.stats import Stats
from shmvec._engine.transport.ray_options import RayBackend
from shmvec._snapshot import pools
from shmvec._snapshot.stored import Snapshot, State
from shmvec._vector import readiness, spaces
from shmvec._vector.tracking import OwnRewards

StepResult = tuple[Any, Array, Array, Array, dict[str, Any]]
# Only so that `isinstance` holds. Every method of it is replaced.
_GymnasiumClass: Any = async_vector_env.AsyncVectorEnv
_Self = TypeVar("_Self")


@dataclasses.dataclass
class _Begun:
    """An `*_async` call that awaits its `*_wait`."""

    name: str
    begin: Callable[[], Any]  # only if it could not begin yet
    handle: Any = None  # what the pool's `begin_*` returned
    timed_out: bool = False  # then it may be waited for again, or be dropped by another call


class AsyncVectorEnv(_GymnasiumClass):  # type: ignore[misc]
    """Runs envs in parallel. A drop-in for `gymnasium.vector.AsyncVectorEnv`.

    Args:
        env_fns: One function for each env, which builds it. They run in the workers.
        shared_memory: If false, observations travel as messages, which is slower.
        copy: If false, the observations of `step` and `reset` are views. They outlive the next
            `step` or `reset`, and are overwritten by the one after that.
        context: "fork", "forkserver" or "spawn". By default a fork where that is safe.
        daemon: Accepted and unused. Workers always end with their pool, and may have children.
        worker: Must be None.
        observation_mode: "same", "different", or a (batched, single) pair of spaces.
        autoreset_mode: An `AutoresetMode` or its value.
        max_concurrency: The most envs that may be inside `step` or `reset` at once.
        num_workers: Processes to spread the envs over. By default one for each usable core if the
            envs are self-contained, and else one for each env. With 0, they run in this process.
        backend: "shm", "ray" or a `RayBackend`.
        on_error: "raise", or "restart" to rebuild an env that crashed and go on.
        step_timeout: Seconds after which one env's step or reset counts as hung.
        threaded: Give each env a thread of its own inside its worker, for envs that mostly wait.
            With "loop", a worker's envs are tasks on one event loop.
        self_contained: Whether the envs change nothing but their own attributes, and so may share
            a process and be saved as they are. By default, only those that are known to.
    """

    def __init__(
        self,
        env_fns: Iterable[Callable[[], Env[Any, Any]]],
        shared_memory: bool = True,
        copy: bool = True,
        context: str | None = None,
        daemon: bool = True,
        worker: None = None,
        observation_mode: str | tuple[Space[Any], Space[Any]] = "same",
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        max_concurrency: int | None = None,
        *,
        num_workers: int | None = None,
        backend: str | RayBackend = "shm",
        on_error: str = "raise",
        step_timeout: float | None = None,
        threaded: Threaded = False,
        self_contained: bool | None = None,
    ) -> None:
        if worker is not None:
            raise ValueError(
                "shmvec cannot run a custom `worker`: it speaks Gymnasium's pipe protocol, which "
                "shmvec does not use. Move its logic into a gymnasium.Wrapper."
            )
        spaces.check_observation_mode(observation_mode)
        env_fns = listed(env_fns)
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        options = PoolOptions(
            *(num_workers, backend, on_error, step_timeout, context, max_concurrency, threaded),
            self_contained,
        )
        self._pool = Pool(env_fns, options)  # the first attribute, as it says why copying fails
        self.env_fns: Sequence[Callable[[], object]] = env_fns
        self.num_envs = len(self.env_fns)
        self.shared_memory = shared_memory
        self.copy = copy
        self.context = context
        self.daemon = daemon
        self.worker = worker
        self.observation_mode = observation_mode
        self.max_concurrency = max_concurrency
        self._begun: _Begun | None = None
        self._over: Array  # for a collector: the rows that await a reset after a restore
        self._own_rewards: OwnRewards | None = None  # see tracking.py
        self._first: Array  # for wrappers: which rows of the last lock-step start an episode
        self._own_halves = _overridden_halves(type(self))
        with self._pool.closed_on_error():
            self._attach()

    def _attach(self) -> None:
        envs = self._pool.descriptions
        spaces.require_single_envs(envs)
        self.metadata = {**(envs[0].metadata or {}), "autoreset_mode": self.autoreset_mode}
        self.render_mode = envs[0].render_mode
        self.single_action_space = spaces.action_space_of(envs)
        self.single_observation_space = spaces.observation_space_of(envs, self.observation_mode)
        self._split = arguments.ActionSplitter(self.single_action_space)
        self._pool.attach(
            self.single_observation_space,
            self.single_action_space,
            self.autoreset_mode.value,
            copy=bool(self.copy),
            shared=bool(self.shared_memory),
            detailed=False,
        )
        # Only now: a batched Box is larger than its ring, and the ring's check is the clearer.
        self.observation_space = spaces.batched_observation_space(envs, self.observation_mode)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._check_actions: ActionCheck = self._split

    @property
    def num_workers(self) -> int:
        """The number of worker processes or actors."""
        return self._pool.num_workers

    @property
    def in_flight(self) -> Array:
        """The ids that were sent and not yet received, in order."""
        return self._pool.in_flight()

    @property
    def np_random_seed(self) -> tuple[int, ...]:
        """The seed of each env."""
        return self.get_attr("np_random_seed")

    @property
    def np_random(self) -> tuple[np.random.Generator, ...]:
        """A copy of each env's generator."""
        return self.get_attr("np_random")

    def reset(
        self,
        *,
        seed: Seed = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[Any, dict[str, Any]]:
        """Reset every env, or those in `options["reset_mask"]`. Work in flight is discarded."""
        if "reset" in self._own_halves:
            self.reset_async(seed=seed, options=options)
            return self.reset_wait()
        self._require_idle("reset")
        return self._as_reset(self._pool.reset_all(*self._reset_arguments(seed, options)))

    def reset_async(
        self,
        seed: Seed = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        """Begin a `reset`."""
        self._require_idle("reset_async")
        self._begin("reset", self._pool.begin_reset_all, *self._reset_arguments(seed, options))

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, dict[str, Any]]:
        """Finish a `reset_async`, or raise `multiprocessing.TimeoutError`."""
        return self._as_reset(self._finish("reset", self._pool.wait_all, timeout))

    def step(self, actions: Any) -> StepResult:
        """Step every env with its action."""
        if self._begun is not None or self._own_halves:
            if "step" in self._own_halves:
                self.step_async(actions)
                return self.step_wait()
            self._require_idle("step")
        rows = self._pool.step_all(actions, self._check_actions)
        if rows.blocks or rows.extras or self._own_rewards:
            return self._as_step(rows)
        self._first = rows.first
        return rows.obs, rows.rewards, rows.terminated, rows.truncated, {}

    def step_async(self, actions: Any) -> None:
        """Begin a `step`."""
        self._require_idle("step_async")
        self._pool.require_all_idle()
        self._begin("step", self._pool.begin_step_all, self._check_actions(actions, self.num_envs))

    def step_wait(self, timeout: float | None = None) -> StepResult:
        """Finish a `step_async`, or raise `multiprocessing.TimeoutError`."""
        return self._as_step(self._finish("step", self._pool.wait_all, timeout))

    def send_reset(
        self,
        env_ids: EnvIds = None,
        seed: Seed = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        """Start resetting some idle envs, by default all. Their rows arrive through `recv`.

        An integer `seed` gives env i the seed `seed + i`; a list holds one seed for each id.
        """
        self._require_idle("send_reset")
        ids = arguments.as_env_ids(env_ids, self.num_envs)
        if isinstance(options, Mapping) and "reset_mask" in options:
            raise ValueError("send_reset chooses its envs by env_ids, not by a reset_mask")
        if (episodes := arguments.episodes_in(options)) is not None:
            self._pool.send_resets(ids, episodes.take(options or {}), True, episodes.handles_faults)
        else:
            seeds = arguments.seeds_for(seed, ids)
            self._pool.send_resets(ids, [{"seed": each, "options": options} for each in seeds])

    def send(self, actions: Any, env_ids: EnvIds = None) -> None:
        """Start a step in some idle envs, by default all, with one action for each id."""
        if self._begun is not None:
            self._require_idle("send")
        if not arguments.is_id_array(env_ids):
            env_ids = arguments.as_env_ids(env_ids, self.num_envs)
        self._pool.send_steps(actions, env_ids, self._check_actions)

    def recv(self, k: int | None = None, timeout: float | None = None) -> Batch:
        """Return the first `k` envs to be ready, by default all that are in flight.

        With a `timeout`, return those that are ready by then, which may be none.
        """
        if self._begun is not None:
            self._require_idle("recv")
        if type(k) is not int or k < 0:
            check_count("k", k, minimum=0)
        if timeout is not None:
            check_timeout(timeout)
        return self._pool.recv(k, timeout, self._as_batch)

    async def ready(self, k: int | None = 1) -> None:
        """Wait, without blocking the event loop, until `recv(k)` would not wait.

        Other tasks may `send` meanwhile. Cancelling it loses nothing.
        """
        await readiness.until_ready(self, self._pool, k)

    def _is_ready(self, k: int) -> bool:
        self._require_idle("ready")
        return self._pool.is_ready(k)

    def _needs_in_flight(self, k: int) -> int:
        return k

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of each env, found through its wrappers, or read an attribute."""
        if "call" in self._own_halves:
            self.call_async(name, *args, **kwargs)
            return self.call_wait()
        return self.call_on(None, name, *args, **kwargs)

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        """Begin a `call`."""
        self._require_idle("call_async")
        self._begin("call", self._pool.begin_call, *self._method_call(name, args, kwargs))

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        """Finish a `call_async`, or raise `multiprocessing.TimeoutError`."""
        return self._called(self._finish("call", self._pool.wait_call, timeout))

    def call_on(self, env_ids: EnvIds, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`call` for some envs, with the results in their order. It waits for no other worker."""
        self._require_idle("call")
        return self._called(
            self._pool.call(*self._method_call(name, args, kwargs, self._ids(env_ids)))
        )

    def get_attr(self, name: str, env_ids: EnvIds = None) -> tuple[Any, ...]:
        """Read an attribute of some envs, by default all. As in Gymnasium, a callable is called."""
        return self.call(name) if env_ids is None else self.call_on(env_ids, name)

    def _peek(self, name: str, env_ids: list[int]) -> list[Any]:
        """See peeking.py."""
        return self._run(accessors.get_through_wrappers, name, env_ids)

    def _has(self, name: str) -> bool:
        return all(self._run(accessors.has_attribute, name, self._ids(None)))

    def _run(self, function: Callable[[Any, str], object], name: str, ids: list[int]) -> list[Any]:
        self._require_idle("get_attr")
        return self._pool.call(function, ids, [(name,)] * len(ids), f"get_attr({name!r})")

    def set_attr(self, name: str, values: Any, env_ids: EnvIds = None) -> None:
        """Set an attribute of some envs, by default all. A list or tuple has a value for each."""
        self._require_idle("set_attr")
        ids = self._ids(env_ids)
        check_env_ids(ids, self.num_envs)
        one = not isinstance(values, list | tuple)  # then it is pickled only once
        pairs = [(name, value) for value in arguments.value_for_each(values, len(ids))]
        each_env = pairs[:1] * len(ids) if one else pairs
        self._pool.call(accessors.set_through_wrappers, ids, each_env, f"set_attr({name!r})", name)

    def snapshot(self, env_ids: EnvIds = None, check: bool = True) -> bytes:
        """Return the exact state of some idle envs, by default all.

        No env is stepped, reset or built. One that is neither known to be self-contained nor has
        hooks is refused with a `SnapshotError`, unless `check` is False.
        """
        return self._take_snapshot(env_ids, check).to_bytes()

    def restore(
        self, state: State, env_ids: EnvIds = None, seed: int | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Load a snapshot from a trusted source, and return the envs' latest rows.

        It holds an env for each id, or one that all of them get. A list has a state of one env for
        each id. With a `seed`, all of env i's random generators start anew from `seed + i`.
        """
        snapshot = Snapshot.from_bytes(state)
        pools.require_wrappers(snapshot, [])
        return self._restore_snapshot(snapshot, env_ids, seed)

    def set_reset_options(
        self, options: Options | Sequence[Options], env_ids: EnvIds = None
    ) -> None:
        """Give every later reset of these envs some options: one dict, or one for each id.

        Autoresets get them too. A reset's own options go over them, key by key. None clears them.
        """
        self._require_idle("set_reset_options")
        ids = arguments.as_env_ids(env_ids, self.num_envs)
        check_env_ids(ids, self.num_envs)
        self._pool.set_reset_options(ids, arguments.options_for_each(options, len(ids)))

    def _take_snapshot(self, env_ids: EnvIds, check: bool) -> Snapshot:
        self._require_idle("snapshot")
        ids = arguments.as_env_ids(env_ids, self.num_envs)
        return pools.take(self._pool, ids, self._facts(), check)

    def _restore_snapshot(
        self, snapshot: Snapshot, env_ids: EnvIds, seed: object
    ) -> tuple[Any, dict[str, Any]]:
        self._require_idle("restore")
        ids = arguments.as_env_ids(env_ids, self.num_envs)
        seeds = arguments.seeds_for(pools.checked_seed(seed), ids)
        pools.require_fit(snapshot, self._pool, ids, self._facts())
        rows = pools.restore(snapshot, self._pool, ids, seeds)
        self._over = rows.terminated.copy()
        self._over[list(rows.finals())] = False
        return rows.obs, infos.batched(rows, all_or_none=True)

    def _facts(self) -> dict[str, object]:
        """Return what another pool must share with this one, to take its snapshots."""
        return {"autoreset mode": self.autoreset_mode.value, "kind of pool": "env"}

    def stats(self, reset: bool = False) -> Stats:
        """Return where the time has gone since construction, or since the last `reset`."""
        return self._pool.stats(reset)

    def render(self) -> tuple[Any, ...]:
        """Return each env's frame."""
        return self.call("render")

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        check_timeout(timeout)
        begun, self._begun = self._begun, None
        self._pool.close(0.0 if terminate else timeout)
        if begun is not None and not begun.timed_out:
            message = f"closed while a call to `{begun.name}_async` was pending; its result is lost"
            warnings.warn(message, stacklevel=4)

    def close(self, timeout: float | None = None, terminate: bool = False) -> None:
        """Close the envs and end the workers. It is safe to repeat.

        By default an env's own `close` may go on until it makes no progress for 60 s, and an env
        in other work has 2.5 s. A `timeout` is for all of it, and `terminate` allows no time.
        """
        if hasattr(self, "_pool"):
            super().close(timeout=timeout, terminate=terminate)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _reset_arguments(self, seed: Seed, options: Any) -> tuple[ResetArguments, list[int]]:
        """Return those of `Pool.reset_all`."""
        seeds = arguments.seeds_for(seed, range(self.num_envs))
        mask, options = arguments.split_reset_mask(options, self.num_envs)
        each_env = [
            {"seed": each, "options": options} if mask is None or mask[env_id] else None
            for env_id, each in enumerate(seeds)
        ]
        return each_env, []

    def _row_numbers(self) -> Array:
        """For wrappers: each env's count of rows, with those that nobody saw."""
        return self._pool.row_numbers

    def _ids(self, env_ids: EnvIds) -> list[int]:
        ids = arguments.as_env_ids(env_ids, self.num_envs)
        check_env_ids(list(set(ids)), self.num_envs)
        return ids

    def _method_call(self, name: str, args: Any, kwargs: Any, ids: Any = None) -> tuple[Any, ...]:
        """Return the arguments of `Pool.call`."""
        if name in ("reset", "step", "close"):
            raise ValueError(f"`call` cannot run {name!r}: use the vector env's own {name}()")
        ids = range(self.num_envs) if ids is None else ids
        each_env = [(name, args, kwargs)] * len(ids)
        return accessors.call_or_get, ids, each_env, f"call({name!r})"

    def _called(self, results: list[Any]) -> tuple[Any, ...]:
        return tuple(results)

    def _as_reset(self, rows: Rows) -> tuple[Any, dict[str, Any]]:
        self._first = rows.first
        if self._own_rewards is not None:
            self._own_rewards.note_all(np.zeros(self.num_envs))
        return rows.obs, infos.batched(rows, all_or_none=True)

    def _as_step(self, rows: Rows) -> StepResult:
        batched, self._first = infos.batched(rows, all_or_none=True), rows.first
        if self._own_rewards is not None:
            self._own_rewards.note_all(rows.rewards)
        return rows.obs, rows.rewards, rows.terminated, rows.truncated, batched

    def _as_batch(self, rows: Rows) -> Batch:
        batched = infos.batched(rows) if rows.blocks or rows.extras else {}
        if self._own_rewards is not None:
            self._own_rewards.note(rows.index, rows.rewards)
        flags = rows.terminated, rows.truncated, rows.first
        return Batch(rows.index, rows.obs, rows.rewards, *flags, batched)

    def _require_idle(self, method: str) -> None:
        if self.closed:
            raise ClosedError(f"cannot call `{method}`: this vector env was closed")
        begun = self._begun
        if begun is not None and not begun.timed_out:
            raise BusyError(
                f"cannot call `{method}` while a call to `{begun.name}_async` is pending",
                begun.name,
            )
        self._begun = None

    def _begin(self, name: str, begin: Callable[..., Any], *args: Any) -> None:
        """Begin now, or in the `*_wait` if earlier work may be stuck: only that has a timeout."""
        if self._pool.catch_up(0.0, name != "call"):
            self._begun = _Begun(name, int, begin(*args))
        else:
            self._begun = _Begun(name, functools.partial(begin, *copying.deepcopy(args)))

    def _finish(self, name: str, wait: Callable[[Any, Any], Any], timeout: float | None) -> Any:
        if self.closed:
            raise ClosedError(f"cannot call `{name}_wait`: this vector env was closed")
        begun = self._begun
        if begun is None or begun.name != name:
            raise NotInFlightError(f"`{name}_wait` needs a call to `{name}_async` first", name)
        check_timeout(timeout)
        self._begun, started, result = None, time.monotonic(), None
        if begun.handle is None and self._pool.catch_up(timeout, name != "call"):
            begun.handle = begun.begin()
        if begun.handle is not None:
            result = wait(begun.handle, timeout and max(timeout - time.monotonic() + started, 0.0))
        if result is None:
            begun.timed_out, self._begun = True, begun
            raise multiprocessing.TimeoutError(f"`{name}_wait` timed out after {timeout} s")
        return result


def _overridden_halves(cls: type) -> set[str]:
    """Return the methods whose `*_async` or `*_wait` a subclass replaces, and expects called."""
    return {
        name
        for name in ("reset", "step", "call")
        for half in (f"{name}_async", f"{name}_wait")
        if getattr(cls, half) is not getattr(AsyncVectorEnv, half)
    }


def run_in_envs(
    envs: AsyncVectorEnv,
    function: Callable[..., Any],
    env_ids: Sequence[int],
    each_env: Sequence[tuple[Any, ...]],
    label: str,
) -> list[Any]:
    """Return `function(env, *arguments)` of each env, from inside its worker."""
    return envs._pool.call(function, env_ids, each_env, label)
