"""EnvPool: `from shmvec.adapters import envpool`. It needs no EnvPool, and runs any Python env."""

from __future__ import annotations

import types
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from shmvec._base import arguments
from shmvec._base.arguments import EnvIds, Options, Seed
from shmvec._base.checks import check_count, check_env_ids, check_num_envs
from shmvec._base.errors import NotInFlightError
from shmvec._base.rows import ResetResult, Rows, StepResult
from shmvec._base.source import Resets
from shmvec._base.trees import FIXED_SPACES, Array
from shmvec._engine import Description, Form, Pool, PoolOptions, RayBackend, Stats, Threaded
from shmvec._vector import spaces
from shmvec._vector.members import Members
from shmvec.adapters import _tasks
from shmvec.adapters._atari import game as atari

__all__ = ["list_all_envs", "make", "make_gym", "make_gymnasium"]


def make(task_id: str | Callable[[], Any], env_type: str, **config: Any) -> _EnvPool:  # noqa: ANN401
    """As `make_gymnasium`, with an `env_type` of "gymnasium" or "gym", which mean the same."""
    if env_type not in ("gymnasium", "gym"):
        raise ValueError(f"env_type must be 'gymnasium' or 'gym', not {env_type!r}")
    return make_gymnasium(task_id, **config)


def make_gymnasium(
    task_id: str | Callable[[], Any],
    *,
    num_envs: int = 1,
    batch_size: int = 0,
    num_threads: int = 0,
    seed: int | Sequence[int] = 42,
    num_workers: int | None = None,
    backend: str | RayBackend = "shm",
    on_error: str = "raise",
    step_timeout: float | None = None,
    threaded: Threaded = False,
    self_contained: bool | None = None,
    rebuild_every: int | None = None,
    **options: object,
) -> _EnvPool:
    """Make a pool with EnvPool's API.

    Args:
        task_id: A Gymnasium id, one of EnvPool's Atari ids such as "Pong-v5", or an env factory.
        num_envs: How many envs to run.
        batch_size: Rows for each `recv`. 0 means all the envs, in lock-step.
        num_threads: Another name for `num_workers`. 0 means the default.
        seed: Env i starts with `seed + i`, or with `seed[i]`.
        num_workers, backend, on_error, step_timeout, threaded, self_contained, rebuild_every: As
            for `shmvec.AsyncVectorEnv`.
        **options: `max_episode_steps`, EnvPool's Atari options, or the env's own arguments.
    """
    check_num_envs(num_envs)
    check_count("batch_size", batch_size, minimum=0)
    check_count("num_threads", num_threads, minimum=0)
    if batch_size > num_envs:
        raise ValueError(f"batch_size={batch_size} exceeds num_envs={num_envs}")
    _tasks.drop_fixed(options)
    workers = num_threads or None if num_workers is None else num_workers
    config = {"num_envs": num_envs, "batch_size": batch_size or num_envs}
    return _EnvPool(
        _tasks.resolve(task_id, options),
        config | {"num_threads": num_threads, "seed": seed},
        PoolOptions(
            workers,
            backend,
            on_error,
            step_timeout,
            threaded=threaded,
            self_contained=self_contained,
            rebuild_every=rebuild_every,
        ),
    )


make_gym = make_gymnasium


def list_all_envs() -> list[str]:
    """Return Gymnasium's ids, and EnvPool's Atari ids if ale-py is installed."""
    return [*atari.task_ids(), *gymnasium.registry]


class _Config(types.SimpleNamespace):
    def _asdict(self) -> dict[str, Any]:
        return dict(vars(self))


class _EnvPool(VectorEnv[Any, Any, Any], gymnasium.Env[Any, Any]):  # type: ignore[misc]
    """As in EnvPool, all four space attributes are those of a single env."""

    is_vector_env = True

    def __init__(self, task: _tasks.Task, config: dict[str, Any], options: PoolOptions) -> None:
        self.config = config | task.config
        self.num_envs, self._batch_size = config["num_envs"], config["batch_size"]
        self.is_async = self._batch_size < self.num_envs
        self._task = task
        self._everyone = list(range(self.num_envs))
        # Envs that have not been reset yet, and the seed for when they are.
        self._unstarted = dict(enumerate(_tasks.first_seeds(config["seed"], self.num_envs)))
        self._submitted: list[int] = []
        self._elapsed = np.zeros(self.num_envs, np.int32)
        self.is_filler = np.zeros(self.num_envs, np.bool_)  # as in the Tianshou adapter
        self._info_forms: dict[str, tuple[tuple[int, ...], Any]] = {}
        self._pool = Pool([task.factory] * self.num_envs, options, self._form)
        envs = self._pool.descriptions
        self.single_observation_space = self.observation_space
        self.single_action_space = self.action_space
        self.metadata = {**(envs[0].metadata or {}), "autoreset_mode": AutoresetMode.NEXT_STEP}
        self.render_mode = envs[0].render_mode
        self.spec: Any = types.SimpleNamespace(
            id=getattr(task.factory, "__name__", "task"),
            config=_Config(**self.config),
            observation_space=self.observation_space,
            action_space=self.action_space,
            reward_threshold=self.config.get("reward_threshold"),
        )

    @property
    def all_env_ids(self) -> Array:
        """The ids of all envs, in order."""
        return np.arange(self.num_envs, dtype=np.int32)

    def __len__(self) -> int:
        return self.num_envs

    def __repr__(self) -> str:
        return f"EnvPool({', '.join(f'{name}={value!r}' for name, value in self.config.items())})"

    def seed(self, seed: Seed = None) -> None:
        """Does nothing, as in EnvPool."""
        warnings.warn("this seed is ignored: pass `seed` to make() instead", stacklevel=2)

    def async_reset(self) -> None:
        """Discard what is in flight and reset every env. The rows arrive through `recv`."""
        self._pool.discard()
        self._submitted.clear()
        self._send_resets(self._everyone)

    def reset(
        self, env_id: EnvIds = None, *, seed: Seed = None, options: Options = None
    ) -> ResetResult:
        """Reset some envs, by default all, and return their rows; in async mode, one batch."""
        if seed is not None:
            self.seed(seed)
        if options and (options.keys() != {"reset_mask"} or env_id is not None):
            raise ValueError(
                "EnvPool's reset takes no options but a reset_mask, in place of env_id"
            )
        if options and options["reset_mask"] is not None:
            as_array = {"reset_mask": np.asarray(options["reset_mask"], np.bool_)}
            env_id = np.flatnonzero(arguments.split_reset_mask(as_array, self.num_envs)[0])  # type: ignore[arg-type]
        if env_id is None:
            self.async_reset()
        else:
            ids = arguments.as_env_ids(env_id, self.num_envs)
            self._require_a_batch(ids)
            self._send_resets(ids)
        obs, *_, info = self.recv()
        return obs, info

    def send(self, action: object, env_id: EnvIds = None) -> None:
        """Start a step in some envs, by default all."""
        self._send(*self._checked(action, env_id))

    def recv(self) -> StepResult:
        """Return `batch_size` rows in completion order, or in sync mode all that were sent."""
        if self.is_async:
            return self._result(self._pool.take(self._batch_size, None))
        ids, self._submitted = self._submitted, []
        if not ids:
            raise NotInFlightError("recv() needs a send() or async_reset() first")
        return self._result(self._pool.take(ids, None))

    def step(self, action: object, env_id: EnvIds = None) -> StepResult:  # type: ignore[override]
        """`send`, then `recv`."""
        actions, ids = self._checked(action, env_id)
        if ids == self._everyone and not (self.is_async or self._unstarted or self._submitted):
            return self._result(self._pool.step(actions))
        self._require_a_batch(ids)
        self._send(actions, ids)
        return self.recv()

    def render(self, env_ids: EnvIds = None) -> Array | None:  # type: ignore[override]
        """Return the frames of some envs, by default of env 0."""
        frames = Members(self._pool).call("render", (), {}, 0 if env_ids is None else env_ids)
        return np.stack(frames) if self.render_mode == "rgb_array" else None

    def xla(self) -> tuple[Any, ...]:
        """Return EnvPool's `handle, recv, send, step`, for use inside `jax.jit` and `scan`."""
        from shmvec.adapters._jax.xla import interface  # it needs JAX

        return interface(self)

    def stats(self, reset: bool = False) -> Stats:
        """See `shmvec.AsyncVectorEnv.stats`."""
        return self._pool.stats(reset)

    def close_extras(self, timeout: float | None = None, **kwargs: object) -> None:
        """Gymnasium's hook, which does the work of `close`. Call `close` instead."""
        if hasattr(self, "_pool"):
            self._pool.close(timeout)

    def _form(self, envs: list[Description]) -> Form:
        self.observation_space = spaces.observation_space_of(envs, "same")
        self.action_space = spaces.action_space_of(envs)
        self._split = arguments.ActionSplitter(self.action_space)
        return Form(self.observation_space, self.action_space, AutoresetMode.NEXT_STEP, self._split)

    def _checked(self, action: object, env_id: EnvIds) -> tuple[object, list[int]]:
        space = self.action_space
        if isinstance(action, Mapping) and (isinstance(space, FIXED_SPACES) or "env_id" in action):
            action, env_id = action["action"], action.get("env_id", env_id)
        ids = arguments.as_env_ids(env_id, self.num_envs)
        if isinstance(space, FIXED_SPACES):
            action = np.asarray(action, space.dtype)
            if action.ndim == 2 and action.shape[1] == 1 and not space.shape:
                action = action[:, 0]
        return action, ids

    def _require_a_batch(self, env_ids: list[int]) -> None:
        """Refuse what EnvPool would wait on for ever."""
        if not self.is_async or len(env_ids) >= self._batch_size:
            return
        coming = len({*self._pool.in_flight().tolist(), *env_ids})
        if coming < self._batch_size:
            raise NotInFlightError(
                f"{coming} envs in flight cannot fill batch_size={self._batch_size}"
            )

    def _send(self, actions: object, env_ids: list[int]) -> None:
        stepped, earlier = env_ids, list(self._submitted)
        new = [env_id for env_id in env_ids if env_id in self._unstarted]
        if new:  # like a finished env, these drop their action and reset
            check_env_ids(env_ids, self.num_envs)
            rows = np.flatnonzero(~np.isin(env_ids, new))
            stepped = [env_ids[row] for row in rows]
            actions = self._split.take(actions, len(env_ids), rows)
        self._pool.send(actions, stepped)
        if new:
            self._send_resets(new)
        if not self.is_async:
            self._submitted = earlier + env_ids

    def _send_resets(self, env_ids: list[int]) -> None:
        kwargs = [self._task.reset_arguments(self._unstarted.get(each)) for each in env_ids]
        self._pool.send_reset(Resets(each=kwargs), env_ids)
        for env_id in env_ids:
            self._unstarted.pop(env_id, None)
        if not self.is_async:
            self._submitted += env_ids

    def _result(self, rows: Rows) -> StepResult:
        ids = np.array(rows.env_ids, np.int32)
        info = _without_masks(rows.public_infos())
        self._elapsed[ids] = elapsed = (self._elapsed[ids] + 1) * ~rows.first
        self.is_filler[ids] = False if rows.restarted is None else rows.restarted
        # EnvPool's keys never come and go, so neither do ours once they have been seen.
        for key, column in info.items():
            if isinstance(column, np.ndarray):
                form = self._info_forms.get(key)
                if form is None or (form[1].kind in "biu" and column.dtype.kind == "f"):
                    self._info_forms[key] = (column.shape[1:], column.dtype)
        for key in self._info_forms.keys() - info.keys():
            shape, dtype = self._info_forms[key]
            info[key] = np.zeros((len(ids), *shape), dtype)
        info |= {"env_id": ids, "players": {"env_id": ids.copy()}}
        if not self._task.is_atari:
            info["elapsed_step"] = elapsed
        terminated = rows.terminated & ~rows.truncated
        return rows.obs, rows.rewards.astype(np.float32), terminated, rows.truncated, info


def _without_masks(batched: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_masks(column) if isinstance(column, dict) else column
        for key, column in batched.items()
        if f"_{key}" in batched
    }
