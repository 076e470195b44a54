"""`AsyncVectorEnv`: the face of a pool, with all that Gymnasium's class of that name has."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import numpy as np
from gymnasium import Env
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Space
from gymnasium.vector import AutoresetMode, async_vector_env
from gymnasium.vector.utils import batch_space

from shmvec._base.arguments import ActionSplitter, EnvIds, Options, Seed
from shmvec._base.checks import listed
from shmvec._base.rows import ResetResult, Rows, StepResult
from shmvec._base.source import Steps
from shmvec._engine import (
    Description,
    Form,
    Outcome,
    Pool,
    PoolOptions,
    RayBackend,
    Stats,
    Threaded,
    closed_on_error,
)
from shmvec._snapshot.stored import Snapshot, State
from shmvec._vector import spaces, stack
from shmvec._vector.face import Face, Inside, replaced_halves, resets_of
from shmvec._vector.members import Members

# Only so that `isinstance` holds. Every method of it is replaced.
_GymnasiumClass: Any = async_vector_env.AsyncVectorEnv


class AsyncVectorEnv(Face, _GymnasiumClass):  # type: ignore[misc]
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
        rebuild_every: Episodes after which an env is built anew in a new process, for a simulator
            that leaks. Each env then has a process of its own.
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
        rebuild_every: int | None = None,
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
            *(self_contained, rebuild_every),
        )
        choose_form = functools.partial(
            self._form, bool(copy), bool(shared_memory), observation_mode
        )
        self._pool = Pool(env_fns, options, choose_form)
        with closed_on_error(self._pool):
            self.shared_memory, self.copy, self.context = shared_memory, copy, context
            self.daemon, self.worker, self.max_concurrency = daemon, worker, max_concurrency
            self.observation_mode = observation_mode
            self.env_fns: Sequence[Callable[[], object]] = env_fns
            self.__shmvec__ = self._open()
            self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._members = cast(Members, self.__shmvec__.members)
        self.__shmvec__.halves = replaced_halves(self)

    def _in_worker(self, factory: Callable[[], object]) -> Callable[[], object]:
        """Return what builds the pool's own kind of env from a user's factory."""
        return factory

    def _form(self, copy: bool, shared: bool, mode: object, envs: list[Description]) -> Form:
        spaces.require_single_envs(envs)
        self.metadata = {**(envs[0].metadata or {}), "autoreset_mode": self.autoreset_mode}
        self.render_mode = envs[0].render_mode
        self.single_action_space = actions = spaces.action_space_of(envs)
        self.single_observation_space = obs = spaces.observation_space_of(envs, mode)
        split = ActionSplitter(actions)
        return Form(obs, actions, self.autoreset_mode, split, copy=copy, shared=shared)

    def _open(self) -> Inside:
        """Only now: a batched Box is larger than its ring, and the ring's check is the clearer."""
        envs, self.num_envs = self._pool.descriptions, self._pool.num_envs
        self.observation_space = spaces.batched_observation_space(envs, self.observation_mode)
        return Inside(self._pool, Members(self._pool))

    @property
    def num_workers(self) -> int:
        """The number of worker processes or actors."""
        return self._pool.num_workers

    @property
    def np_random_seed(self) -> tuple[int, ...]:
        """The seed of each env."""
        return self.get_attr("np_random_seed")

    @property
    def np_random(self) -> tuple[np.random.Generator, ...]:
        """A copy of each env's generator."""
        return self.get_attr("np_random")

    def reset(self, *, seed: Seed = None, options: Options = None) -> ResetResult:
        """Reset every env, or those in `options["reset_mask"]`. Work in flight is discarded."""
        if "reset" not in self.__shmvec__.halves:
            return super().reset(seed=seed, options=options)
        self.reset_async(seed=seed, options=options)
        return self.reset_wait()

    def reset_async(self, seed: Seed = None, options: Options = None) -> None:
        """Begin a `reset`."""
        self._in_halves().begin(resets_of(self, seed, options))

    def reset_wait(self, timeout: float | None = None) -> ResetResult:
        """Finish a `reset_async`, or raise `multiprocessing.TimeoutError`."""
        rows = cast(Rows, self._in_halves().finish("reset", timeout))
        return rows.obs, rows.public_infos()

    def step(self, actions: object) -> StepResult:
        """Step every env with its action."""
        inside = self.__shmvec__
        if "step" not in inside.halves:
            return inside.source.step(actions).as_step()
        self.step_async(actions)
        return self.step_wait()

    def step_async(self, actions: object) -> None:
        """Begin a `step`."""
        self.__shmvec__.source.begin(Steps(actions))  # type: ignore[attr-defined]

    def step_wait(self, timeout: float | None = None) -> StepResult:
        """Finish a `step_async`, or raise `multiprocessing.TimeoutError`."""
        rows: Rows = self.__shmvec__.source.finish("step", timeout)  # type: ignore[attr-defined]
        return rows.as_step()

    def call(self, name: str, /, *args: object, **kwargs: object) -> tuple[Any, ...]:
        """Call a method of each env, found through its wrappers, or read an attribute."""
        if "call" not in self.__shmvec__.halves:
            return self.call_on(None, name, *args, **kwargs)
        self.call_async(name, *args, **kwargs)
        return self.call_wait()

    def call_async(self, name: str, /, *args: object, **kwargs: object) -> None:
        """Begin a `call`."""
        self._in_halves().begin(self._members.method_call(name, args, kwargs))

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        """Finish a `call_async`, or raise `multiprocessing.TimeoutError`."""
        return self._members.by_row(cast(Outcome, self._in_halves().finish("call", timeout)).get())

    def call_on(
        self, env_ids: EnvIds, name: str, /, *args: object, **kwargs: object
    ) -> tuple[Any, ...]:
        """`call` for some envs, with the results in their order. It waits for no other worker."""
        return self._members.call(name, args, kwargs, env_ids)

    def get_attr(self, name: str, env_ids: EnvIds = None) -> tuple[Any, ...]:
        """Read an attribute of some envs, by default all. As in Gymnasium, a callable is called."""
        return self.call(name) if env_ids is None else self._members.get_attr(name, env_ids)

    def set_attr(self, name: str, values: object, env_ids: EnvIds = None) -> None:
        """Set an attribute of some envs, by default all. A list or tuple has a value for each."""
        self._members.set_attr(name, values, env_ids)

    def snapshot(self, env_ids: EnvIds = None, check: bool = True) -> bytes:
        """Return the exact state of some idle envs, by default all.

        No env is stepped, reset or built. One that is neither known to be self-contained nor has
        hooks is refused with a `SnapshotError`, unless `check` is False.
        """
        return stack.take(self, env_ids, check).to_bytes()

    def restore(self, state: State, env_ids: EnvIds = None, seed: int | None = None) -> ResetResult:
        """Load a snapshot from a trusted source, and return the envs' latest rows.

        It holds an env for each id, or one that all of them get. A list has a state of one env for
        each id. With a `seed`, all of env i's random generators start anew from `seed + i`.
        """
        rows = stack.restore(self, Snapshot.from_bytes(state), env_ids, seed)
        return rows.obs, rows.public_infos()

    def set_reset_options(
        self, options: Options | Sequence[Options], env_ids: EnvIds = None
    ) -> None:
        """Give every later reset of these envs some options: one dict, or one for each id.

        Autoresets get them too. A reset's own options go over them, key by key. None clears them.
        """
        self._members.set_reset_options(options, env_ids)

    def rebuild(
        self, env_ids: EnvIds = None, env_fns: Iterable[Callable[[], object]] | None = None
    ) -> None:
        """Close some idle envs, by default all, and build new ones. These then need a reset.

        `env_fns` has a factory for each id, whose env must have the same spaces. By default they
        keep theirs. If any fails, all of them keep theirs. The other envs are not disturbed.
        """
        if new := self._members.rebuild(env_ids, env_fns, self._in_worker):
            self.env_fns = [new.get(at, each) for at, each in enumerate(self.env_fns)]
            self.spec: EnvSpec | None = None  # it would make the earlier envs

    def stats(self, reset: bool = False) -> Stats:
        """Return where the time has gone since construction, or since the last `reset`."""
        return self._members.stats(reset)

    def render(self) -> tuple[Any, ...]:
        """Return each env's frame."""
        return self.call("render")

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        """Gymnasium's hook, which does the work of `close`. Call `close` instead."""
        if (name := self._pool.close(0.0 if terminate else timeout)) is not None:
            message = f"closed while a call to `{name}_async` was pending; its result is lost"
            warnings.warn(message, stacklevel=4)

    def close(self, timeout: float | None = None, terminate: bool = False) -> None:
        """Close the envs and end the workers. It is safe to repeat.

        By default an env's own `close` may go on until it makes no progress for 60 s, and an env
        in other work has 2.5 s. A `timeout` is for all of it, and `terminate` allows no time.
        """
        if hasattr(self, "_pool"):
            super().close(timeout=timeout, terminate=terminate)

    def _in_halves(self) -> Pool:
        """Shards and detours have a pool's `begin` and `finish` too."""
        return cast(Pool, self.__shmvec__.source)
