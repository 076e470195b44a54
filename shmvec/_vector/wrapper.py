"""What every shmvec wrapper shares."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from shmvec._base import arguments
from shmvec._base import leaves as batch_rows
from shmvec._base.arguments import EnvIds, Options, Seed
from shmvec._base.batch import HAS_INACTIVE_ROWS, Batch
from shmvec._base.checks import check_count
from shmvec._base.errors import (
    ResetNeededError,
    SnapshotError,
    from_signal_handler,
    lose,
    lost_envs,
    still_in_flight,
)
from shmvec._base.leaves import lost_rows
from shmvec._base.trees import Array, Tree
from shmvec._engine.pool.stats import Stats
from shmvec._snapshot.stored import Snapshot
from shmvec._vector import readiness
from shmvec._vector import stack as _stack
from shmvec._vector.env import AsyncVectorEnv, StepResult
from shmvec._vector.latest import LatestRows
from shmvec._vector.sharded import ShardedVectorEnv
from shmvec._vector.tracking import OwnRewards, Source, Tracker, source_of, tracker_for

_Self = TypeVar("_Self")
_Base: Any = VectorWrapper  # its type parameters differ between Gymnasium's versions
# Gymnasium's classes whose `step` passes rewards on as they are. Some need a framework to import.
_PLAIN_WRAPPERS = (
    "ArrayConversion",
    "HumanRendering",
    "JaxToNumpy",
    "JaxToTorch",
    "NumpyToTorch",
    "RecordVideo",
    "VectorActionWrapper",
    "VectorObservationWrapper",
    "VectorWrapper",
    "VectorizeTransformObservation",
)


def layers(envs: Any) -> Iterator[Any]:
    """Yield a vector env and everything that it wraps, outermost first."""
    yield envs
    if isinstance(envs, VectorWrapper):
        yield from layers(envs.env)


def first_k_obstacle(envs: Any) -> str | None:
    """Return the name of the layer that cannot do first-k stepping, if there is one."""
    for layer in layers(envs):
        if not isinstance(layer, Wrapper | AsyncVectorEnv):
            return f"{type(layer).__module__}.{type(layer).__name__}"
        if isinstance(layer, BatchWrapper) and (name := _only_for_lock_step(type(layer))):
            return f"{type(layer).__name__}, whose own `{name}` it would bypass"
    return None


def _only_for_lock_step(cls: type) -> str | None:
    """Return a lock-step method that a class replaces while it leaves first-k as it is."""
    for name, twins in (("step", ("send", "recv")), ("reset", ("send_reset", "send", "recv"))):
        own = [getattr(cls, each) is not getattr(BatchWrapper, each) for each in (name, *twins)]
        if own[0] and not any(own[1:]):
            return name
    return None


def own_rewards_of(envs: VectorEnv[Any, Any, Any]) -> OwnRewards | None:
    """Return what the envs pay for the rows that `envs` gives, or None if those rows say it."""
    if isinstance(envs, AsyncVectorEnv):
        return None
    stack = list(layers(envs))
    keeper: Source | Tracker | None = source_of(stack)
    if keeper is None:  # then the lowest wrapper that may change them has to note them
        for wrapper in itertools.filterfalse(_leaves_rewards, stack[:-1]):
            if not isinstance(wrapper, BatchWrapper) or wrapper.num_envs != envs.num_envs:
                raise TypeError(
                    f"returns are of the envs' own rewards, which {type(wrapper).__name__} may "
                    "change. Put RecordEpisodeStatistics beneath it."
                )
            keeper = wrapper._tracker
    if keeper is None:
        return None
    if keeper._own_rewards is None:
        keeper._own_rewards = OwnRewards(envs.num_envs)
    return keeper._own_rewards


def _leaves_rewards(wrapper: VectorWrapper) -> bool:
    if wrapper.num_envs != wrapper.env.num_envs:  # it has rows of its own, and so their rewards
        return True
    step = type(wrapper).step
    owner = step.__qualname__.partition(".")[0]
    return step.__module__.startswith("gymnasium.") and owner in _PLAIN_WRAPPERS


def require_single_rows(envs: Any, name: str) -> None:
    if isinstance(envs.unwrapped, ShardedVectorEnv):
        raise TypeError(
            f"{name} must reset single envs, but a {type(envs.unwrapped).__name__} resets and "
            "steps several rows together. Use shmvec.AsyncVectorEnv."
        )


class Wrapper(_Base):  # type: ignore[misc]
    """Passes first-k stepping, calls and attributes on to the env beneath."""

    def __init__(self, envs: VectorEnv[Any, Any, Any]) -> None:
        if not isinstance(envs, VectorEnv):
            raise TypeError(f"{type(self).__name__} wraps a Gymnasium vector env, not {envs!r}")
        super().__init__(envs)
        self._mode = AutoresetMode(envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._obstacle = first_k_obstacle(envs)

    @property
    def autoreset_mode(self) -> AutoresetMode:
        """As on Gymnasium's vector envs, where TorchRL looks for it."""
        return self._mode

    @autoreset_mode.setter
    def autoreset_mode(self, mode: AutoresetMode | str) -> None:
        self._mode = AutoresetMode(mode)

    @property
    def in_flight(self) -> Array:
        """See `AsyncVectorEnv.in_flight`."""
        return self._first_k_env().in_flight  # type: ignore[no-any-return]

    def send_reset(self, env_ids: EnvIds = None, seed: Seed = None, options: Any = None) -> None:
        """See `AsyncVectorEnv.send_reset`."""
        self._first_k_env().send_reset(env_ids, seed, options)

    def send(self, actions: Any, env_ids: EnvIds = None) -> None:
        """See `AsyncVectorEnv.send`."""
        self._first_k_env().send(actions, env_ids)

    def recv(self, k: int | None = None, timeout: float | None = None) -> Batch:
        """See `AsyncVectorEnv.recv`."""
        return self._first_k_env().recv(k, timeout)  # type: ignore[no-any-return]

    async def ready(self, k: int | None = 1) -> None:
        """See `AsyncVectorEnv.ready`."""
        self._first_k_env()
        await readiness.until_ready(self, self.unwrapped._pool, k)

    def _is_ready(self, k: int) -> bool:
        return self.env._is_ready(k)  # type: ignore[no-any-return]

    def _needs_in_flight(self, k: int) -> int:
        return self.env._needs_in_flight(k)  # type: ignore[no-any-return]

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """See `AsyncVectorEnv.call`."""
        return self.unwrapped.call(name, *args, **kwargs)

    def call_on(self, env_ids: EnvIds, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """See `AsyncVectorEnv.call_on`."""
        return self.unwrapped.call_on(env_ids, name, *args, **kwargs)

    def get_attr(self, name: str, env_ids: EnvIds = None) -> Any:
        """See `AsyncVectorEnv.get_attr`."""
        return self.unwrapped.get_attr(name, *(() if env_ids is None else (env_ids,)))

    def set_attr(self, name: str, values: Any, env_ids: EnvIds = None) -> None:
        """See `AsyncVectorEnv.set_attr`."""
        self.unwrapped.set_attr(name, values, *(() if env_ids is None else (env_ids,)))

    def snapshot(self, env_ids: EnvIds = None, check: bool = True) -> bytes:
        """See `AsyncVectorEnv.snapshot`. It holds the whole pool and its wrappers."""
        return _stack.take(list(layers(self)), env_ids, check).to_bytes()

    def restore(
        self, state: bytes, env_ids: EnvIds = None, seed: int | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """See `AsyncVectorEnv.restore`. The rows are as this wrapper gave them."""
        return _stack.restore(list(layers(self)), Snapshot.from_bytes(state), env_ids, seed)

    def set_reset_options(
        self, options: Options | Sequence[Options], env_ids: EnvIds = None
    ) -> None:
        """See `AsyncVectorEnv.set_reset_options`."""
        self.unwrapped.set_reset_options(options, env_ids)

    def stats(self, reset: bool = False) -> Stats:
        """See `AsyncVectorEnv.stats`."""
        return self.unwrapped.stats(reset)  # type: ignore[no-any-return]

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        """Before Gymnasium 1.3, dropping a wrapper would close envs that others still use."""

    def _first_k_env(self) -> Any:
        if self._obstacle is not None:
            raise TypeError(
                f"first-k stepping cannot pass through {self._obstacle}: it needs a "
                "shmvec.AsyncVectorEnv with only shmvec wrappers on top"
            )
        return self.env


class BatchWrapper(Wrapper):
    """A vector wrapper that is written once, for lock-step, first-k and `evaluate` alike.

    Override `process_batch`, `process_actions` or both. If they change a space, set it in
    `__init__`, as in any Gymnasium wrapper. A snapshot holds its attributes, or if it has the
    methods `save_state()` and `load_state(state)`, that state.
    """

    def __init_subclass__(cls, changes: tuple[str, ...] | None = None, **kwargs: Any) -> None:
        """Our own wrappers say which of "obs" and "infos" they change, to keep no others."""
        super().__init_subclass__(**kwargs)
        if "process_batch" in vars(cls):
            cls._changes = ("obs", "infos") if changes is None else changes

    _changes: tuple[str, ...] = ()

    def __init__(self, envs: VectorEnv[Any, Any, Any]) -> None:
        super().__init__(envs)
        self._padded = bool(envs.metadata.get(HAS_INACTIVE_ROWS))
        self._tracker = tracker_for(layers(envs))
        self._inner_tree = Tree(envs.single_observation_space)
        self._kept: Batch | None = None  # received, and held back by another row's error
        self._repeats: Array | None = None  # during a masked reset, the rows that it leaves alone
        self._everyone: Array = np.arange(0)
        self._fit()

    def process_batch(self, batch: Batch) -> Batch:
        """Return what the caller should get for these rows, from a reset, a step or a `recv`.

        To refuse only some rows in first-k, raise an error whose `env_ids` names them, before
        changing any state. The other rows then come again with the next `recv`.
        """
        return batch

    def process_actions(self, actions: Any, env_ids: Array) -> Any:
        """Return what the envs beneath should get for these actions."""
        return actions

    @property
    def in_flight(self) -> Array:
        beneath = super().in_flight
        return beneath if self._kept is None else np.union1d(beneath, self._kept.env_ids)

    def reset(self, *, seed: Seed = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        mask = options.get("reset_mask") if isinstance(options, Mapping) else None
        try:
            # A copy, as Gymnasium's own classes take the mask out of the dict.
            obs, infos = self.env.reset(seed=seed, options=options if mask is None else {**options})
            self._kept = None
            self._fit()
            first, size = self._tracker.first_of_reset(mask), len(self._everyone)
            self._repeats, no = None if mask is None else ~first, np.zeros(size, np.bool_)
            batch = self._processed(
                Batch(self._everyone, obs, np.zeros(size), no, no, first, infos)
            )
        except BaseException as error:
            self._learn_of(error)
            raise
        finally:
            self._repeats = None
        return batch.obs, batch.infos

    def step(self, actions: Any) -> StepResult:
        if self._kept is not None:
            self._require_idle(self._everyone)
        actions = self.process_actions(actions, self._everyone)
        try:
            obs, rewards, terminated, truncated, infos = self.env.step(actions)
            first = self._tracker.first_of_step(terminated, truncated, infos)
            batch = Batch(self._everyone, obs, rewards, terminated, truncated, first, infos)
            batch = self._processed(batch)
        except BaseException as error:
            self._learn_of(error)
            raise
        return batch.obs, batch.rewards, batch.terminated, batch.truncated, batch.infos

    def send_reset(self, env_ids: EnvIds = None, seed: Seed = None, options: Any = None) -> None:
        if self._kept is not None:
            self._require_idle(arguments.as_env_ids(env_ids, self.num_envs))
        super().send_reset(env_ids, seed, options)
        self._fit()

    def send(self, actions: Any, env_ids: EnvIds = None) -> None:
        beneath = self._first_k_env()
        if not arguments.is_id_array(env_ids):
            env_ids = np.array(arguments.as_env_ids(env_ids, self.num_envs), np.int64)
        if self._kept is not None:
            self._require_idle(env_ids)
        beneath.send(self.process_actions(actions, env_ids), env_ids)

    def recv(self, k: int | None = None, timeout: float | None = None) -> Batch:
        beneath = self._first_k_env()
        try:
            batch = beneath.recv(k, timeout) if self._kept is None else self._with_kept(k, timeout)
            return self._processed(batch, keeps_good_rows=True)
        except BaseException as error:
            self._learn_of(error)
            raise

    def _is_ready(self, k: int) -> bool:
        kept = 0 if self._kept is None else len(self._kept.env_ids)
        return 0 < k <= kept or super()._is_ready(max(k - kept, 0))

    def _resize(self, size: int) -> None:
        """Make what is kept for each env. `ModelRollout` may change their number."""

    def _lose(self, env_ids: Array) -> None:
        """Learn that these envs have had a row that never passed through here."""

    def _prepare_to_save(self) -> tuple[Any, dict[str, Any]] | None:
        """Return its latest rows, if they differ from those beneath."""
        if (obstacle := first_k_obstacle(self)) is not None:
            raise SnapshotError(f"a snapshot cannot pass through {obstacle}")
        self._lose(self._tracker.behind())
        rows = self._latest.rows(Tree(self.single_observation_space), "obs" in self._changes)
        if self._changes and rows is None:
            raise ResetNeededError(f"call reset() first: {type(self).__name__} has seen no rows")
        return rows

    def _after_load(
        self, before: dict[str, Any], seconds: float, beneath: Any, saved: Any
    ) -> tuple[Any, dict[str, Any]]:
        """Return its latest rows. `before` has its old attributes. The clock moved `seconds`."""
        self._tracker.resize(self.num_envs)
        if not self._changes:
            return beneath  # type: ignore[no-any-return]
        obs, no = (
            (saved if "obs" in self._changes else beneath)[0],
            np.zeros(self.num_envs, np.bool_),
        )
        batch = Batch(self._everyone, obs, np.zeros(self.num_envs), no, no, no, saved[1])
        self._latest.note(batch, True, "obs" in self._changes)
        return obs, saved[1]

    def _real_rows(self, batch: Batch) -> Array | None:
        """Return which rows are neither padding nor repeats, or None if all are real."""
        real = batch.infos.get("active") if self._padded else None
        if self._repeats is None:
            return real
        return ~self._repeats if real is None else real & ~self._repeats

    def _stepped_rows(self, batch: Batch) -> Array:
        """Return the rows in which an action was applied."""
        real, lost = self._real_rows(batch), lost_rows(batch)
        stepped = ~batch.first if real is None else real & ~batch.first
        return stepped if lost is None else stepped & ~lost

    def _fit(self) -> None:
        size = self.num_envs
        if size != len(self._everyone):
            self._everyone = np.arange(size)
            self._tracker.resize(size)
            self._latest = LatestRows(size)
            self._resize(size)

    def _processed(self, batch: Batch, keeps_good_rows: bool = False) -> Batch:
        ids = None if batch.env_ids is self._everyone else batch.env_ids
        follows_rows = type(self)._lose is not BatchWrapper._lose
        if follows_rows and (gaps := self._tracker.gaps(ids)) is not None:
            self._lose(gaps)
        if self._tracker._own_rewards is not None:
            self._tracker._own_rewards.note_all(batch.rewards)
        try:
            processed = self.process_batch(batch)
            if not isinstance(processed, Batch):
                name = type(self).__name__
                raise TypeError(f"{name}.process_batch must return a Batch, not {processed!r}")
        except Exception as error:
            good = ~np.isin(batch.env_ids, lost_envs(error))
            if not keeps_good_rows or good.all():
                lose(error, batch.env_ids.tolist())
            elif good.any():
                kept = batch_rows.take(self._inner_tree, batch, good.nonzero()[0])
                self._kept = batch_rows.join(self._inner_tree, [kept, *filter(None, [self._kept])])
            raise
        if follows_rows:
            self._tracker.note_seen(ids)
        if self._changes:
            self._latest.note(processed, ids is None, "obs" in self._changes)
        return processed

    def _with_kept(self, k: int | None, timeout: float | None) -> Batch:
        check_count("k", k, minimum=0)
        kept, tree = self._kept, self._inner_tree
        assert kept is not None
        count = len(kept.env_ids)
        if k is not None and k < count:
            self._kept = batch_rows.take(tree, kept, np.arange(k, count))
            return batch_rows.take(tree, kept, np.arange(k))
        more = len(self.env.in_flight) if k is None else k - count
        batch = batch_rows.join(tree, [kept, self.env.recv(more, timeout)]) if more else kept
        self._kept = None
        return batch

    def _require_idle(self, env_ids: Array | list[int]) -> None:
        assert self._kept is not None
        if busy := np.intersect1d(self._kept.env_ids, env_ids).tolist():
            raise still_in_flight(busy)

    def _learn_of(self, error: BaseException) -> None:
        if is_interrupt(error):
            self._kept = None
        self._tracker.note_error()


def is_interrupt(error: BaseException) -> bool:
    return not isinstance(error, Exception) or from_signal_handler(error)
