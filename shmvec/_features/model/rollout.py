"""`ModelRollout`: step a learned model in place of the real envs."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from shmvec._base import arguments
from shmvec._base import leaves as batch_rows
from shmvec._base.arguments import EnvIds, Seed
from shmvec._base.batch import Batch
from shmvec._base.checks import check_count, check_env_ids, check_timeout
from shmvec._base.errors import (
    BadValueError,
    NotInFlightError,
    ResetNeededError,
    lost_envs,
    still_in_flight,
)
from shmvec._base.trees import Array, checked
from shmvec._engine.wire.actions import LeafBatches
from shmvec._features.model.dynamics import Dynamics, add_non_finite, column
from shmvec._features.model.real_envs import RealEnvs
from shmvec._vector.env import StepResult
from shmvec._vector.tracking import OwnRewards
from shmvec._vector.wrapper import BatchWrapper, Wrapper, is_interrupt, layers, require_single_rows

_NEED_REAL_STEPS = (
    "FiniteEpisodes",
    "ModelRollout",
    "NormalizeReward",
    "RecordEpisodeStatistics",
    "RecordTransitions",
)


class ModelRollout(Wrapper):
    """Takes start states from the real envs, and every step from one batched model call.

    `reset(options={"start_obs": batch})` starts from given states, with a row for each. Such a row
    goes back to its own start state when its episode ends.

    Args:
        envs: Any Gymnasium vector env. It is reset, but never stepped. Its autoreset mode holds.
        model: `model(obs, actions)` returns `next_obs`, `(next_obs, rewards)` or
            `(next_obs, rewards, terminated)`. In a list of models, each row draws one at each step.
        reward_fn: `reward_fn(obs, actions, next_obs)`, on batches. By default the model's rewards,
            or else each env's own `reward(obs, action, next_obs)`.
        termination_fn: `termination_fn(next_obs)`, on batches. By default the model's, or else each
            env's own `done(next_obs)`, or else none.
        horizon: Steps until truncation. By default the envs' time limit.
        one_hot: Give the model Discrete actions as one-hot float32 rows.
        clip: Limit predictions to the observation space (True), to a size, or to (low, high).
    """

    _own_rewards: OwnRewards | None = None  # the model's; see _vector/tracking.py

    def __init__(
        self,
        envs: VectorEnv[Any, Any, Any],
        model: Any,
        *,
        reward_fn: Callable[[Any, Any, Any], Any] | None = None,
        termination_fn: Callable[[Any], Any] | None = None,
        horizon: int | None = None,
        one_hot: bool = False,
        clip: bool | float | tuple[Any, Any] | None = None,
    ) -> None:
        super().__init__(envs)
        require_single_rows(envs, "ModelRollout")
        beneath = [type(layer).__name__ for layer in layers(envs)]
        for name in set(beneath).intersection(_NEED_REAL_STEPS):
            raise ValueError(f"{name} would never see a step under a ModelRollout: put it on top")
        for layer in layers(envs):
            if type(layer).__module__.partition(".")[0] != "shmvec" and isinstance(
                layer, BatchWrapper
            ):
                name = type(layer).__name__
                raise ValueError(
                    f"{name} would never see a step under a ModelRollout: put it on top"
                )
        check_count("horizon", horizon, minimum=1)
        for name, function in (("reward_fn", reward_fn), ("termination_fn", termination_fn)):
            if function is not None and not callable(function):
                raise TypeError(f"{name} must be a function, not {function!r}")
        self.model = model
        self._dynamics = Dynamics(
            envs.single_observation_space, envs.single_action_space, one_hot, clip
        )
        self._tree = self._dynamics.tree
        self._split = arguments.ActionSplitter(envs.single_action_space)
        self._reward_fn, self._termination_fn = reward_fn, termination_fn
        self._real = real = RealEnvs(envs)
        self._env_rewards = reward_fn is None and real.offer("reward")
        self._env_terminates = termination_fn is None and real.offer("done")
        if "NormalizeObservation" in beneath and (self._env_rewards or self._env_terminates):
            raise ValueError(
                "the env's own reward() or done() would be given normalised observations. Put "
                "NormalizeObservation on top, or pass reward_fn and termination_fn."
            )
        self._limits = real.time_limits() if horizon is None else np.array([horizon])
        self._rng = np.random.default_rng()
        self._starts: list[Array] | None = None  # given start states; None means real resets
        self._queue: list[Batch] = []  # first-k rows that wait for `recv`
        self._errors: list[Exception] = []  # of real resets, which wait there too
        self._holds_resets = False  # see `arguments.Episodes`
        self._size = 0
        self._allocate(real.count)

    @property
    def model(self) -> Any:
        """The model or ensemble. It can be replaced between steps."""
        return self._model

    @model.setter
    def model(self, model: Any) -> None:
        is_ensemble = isinstance(model, list | tuple)
        if not all(map(callable, model if is_ensemble and model else [model])):
            raise TypeError(f"model must be a function, or a list of at least one: {model!r}")
        self._model = list(model) if isinstance(model, tuple) else model

    @property
    def num_envs(self) -> int:
        """The number of rows, which `start_obs` may change."""
        return self._size

    @property
    def in_flight(self) -> Array:
        """The rows that wait for `recv`."""
        waiting = [each for batch in self._queue for each in batch.env_ids.tolist()]
        failed = [each for error in self._errors for each in lost_envs(error)]
        return np.unique(np.array([*waiting, *failed], np.int64))

    def reset(self, *, seed: Seed = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Start every row, or those in `reset_mask`, from a real reset or from `start_obs`."""
        given = options.get("start_obs") if isinstance(options, Mapping) else None
        starts = None if given is None else self._checked_starts(given)
        mask, options = arguments.split_reset_mask(options, self._size)
        if mask is not None:
            self._require_started(np.flatnonzero(~mask))
            if starts is not None and len(starts[0]) != self._size:
                raise BadValueError(f"with a reset_mask, start_obs needs all {self._size} rows")
        self._queue, self._errors, self._holds_resets = [], [], False
        self._seed(seed)
        if mask is None:
            self._starts = starts
            self._allocate(self._real.count if starts is None else len(starts[0]))
        rows = self._everyone if mask is None else np.flatnonzero(mask)
        if starts is not None or self._starts is not None:
            infos = self._begin(rows, [leaf[rows] for leaf in starts or self._starts or ()])
        else:
            infos = self._begin_from_real(rows, seed, options)
        self._first = np.ones(self._size, np.bool_) if mask is None else mask.copy()
        self._numbers[~self._first] += 1
        self._clear_rewards()
        return self._tree.unflatten([leaf.copy() for leaf in self._state]), infos

    def step(self, actions: Any) -> StepResult:
        self._require_idle(self._everyone)
        batch = self._step(actions, self._everyone, False)
        self._first = batch.first
        self._note_rewards(batch)
        return batch.obs, batch.rewards, batch.terminated, batch.truncated, batch.infos

    def send_reset(self, env_ids: EnvIds = None, seed: Seed = None, options: Any = None) -> None:
        """See `AsyncVectorEnv.send_reset`. `start_obs` holds one row for each id."""
        if arguments.episodes_in(options) is not None:
            self._start_episodes(env_ids, options)
            return
        given = options.get("start_obs") if isinstance(options, Mapping) else None
        if env_ids is None:
            self._require_idle(self._everyone)
            infos = self.reset(seed=seed, options=options)[1]
            self._queue_starts(self._everyone, infos)
            return
        rows = self._idle_rows(env_ids)
        starts = None if given is None else self._checked_starts(given)
        if starts is not None and len(starts[0]) != len(rows):
            raise BadValueError(f"start_obs has {len(starts[0])} rows for {len(rows)} ids")
        if starts is not None:
            self._queue_starts(rows, self._begin(rows, starts))
        elif len(rows):
            seeds: list[int | None] = [None] * self._size
            for row, own in zip(rows, arguments.seeds_for(seed, rows.tolist()), strict=True):
                seeds[row] = own
            infos = self._restart(rows, None if seed is None else seeds, options)
            self._queue_starts(rows, batch_rows.take_infos(infos, rows))

    def send(self, actions: Any, env_ids: EnvIds = None) -> None:
        """Step these rows at once, with one model call. The results wait for `recv`."""
        rows = self._idle_rows(env_ids)
        if len(rows):
            self._queue.append(self._step(actions, rows, self._holds_resets))

    def recv(self, k: int | None = None, timeout: float | None = None) -> Batch:
        """Return the `k` oldest rows."""
        check_count("k", k, minimum=0)
        check_timeout(timeout)
        if self._errors:
            raise self._errors.pop(0)
        waiting = sum(len(batch.env_ids) for batch in self._queue)
        if k is not None and k > waiting:
            raise NotInFlightError(f"cannot wait for {k} rows: only {waiting} are in flight")
        if not self._queue:
            self._queue_starts(self._everyone[:0], {})
        batch = batch_rows.join(self._tree, self._queue)
        self._queue.clear()
        self._note_rewards(batch)
        if k is None or k == waiting:
            return batch
        self._queue.append(batch_rows.take(self._tree, batch, np.arange(k, waiting)))
        return batch_rows.take(self._tree, batch, np.arange(k))

    def close(self, **kwargs: Any) -> None:
        self._real.close()
        super().close(**kwargs)

    def _is_ready(self, k: int) -> bool:
        return bool(self._errors) or len(self.in_flight) >= k

    def _row_numbers(self) -> Array:
        return self._numbers

    def _clear_rewards(self) -> None:
        if self._own_rewards is not None:
            self._own_rewards.note_all(np.zeros(self._size))

    def _note_rewards(self, batch: Batch) -> None:
        if self._own_rewards is not None:
            self._own_rewards.note(batch.env_ids, batch.rewards)

    def _start_episodes(self, env_ids: EnvIds, options: Mapping[str, Any]) -> None:
        if not self._holds_resets:
            self._holds_resets, self._starts = True, None
            self._allocate(self._real.count)
            self._clear_rewards()
        self.env.send_reset(self._idle_rows(env_ids), None, options)
        self._take_starts()

    def _take_starts(self) -> None:
        """Queue the real envs' first rows. An error among them waits for `recv`."""
        while len(self.env.in_flight):
            try:
                batch = self.env.recv()
            except Exception as error:
                if not lost_envs(error) or is_interrupt(error):
                    raise
                self._errors.append(error)
            else:
                self._begin(batch.env_ids, self._tree.flatten(batch.obs, "observation"))
                self._queue.append(batch)

    def _allocate(self, size: int) -> None:
        if size != self._size:
            self._size, self._everyone = size, np.arange(size)
            self.observation_space = batch_space(self.single_observation_space, size)
            self.action_space = batch_space(self.single_action_space, size)
            self._numbers = np.zeros(size, np.int64)  # see _vector/tracking.py
            self._horizons = np.resize(self._limits, size)
        self._state = [np.zeros((size, *leaf.shape), leaf.dtype) for leaf in self._tree.leaves]
        self._steps = np.full(size, -1)  # negative until a row is reset
        self._due = np.zeros(size, np.bool_)  # for an autoreset on the next step

    def _seed(self, seed: Seed) -> None:
        entropy = [int(each) for each in np.array(seed, object).ravel() if each is not None]
        if entropy:
            # The extra word keeps this stream apart from that of the env with the same seed.
            self._rng = np.random.default_rng([*entropy, 1])

    def _checked_starts(self, given: Any) -> list[Array]:
        leaves = [np.asarray(each) for each in self._tree.flatten(given, "start_obs")]
        size = len(leaves[0]) if leaves[0].ndim else 0
        starts = [
            checked(array, leaf._replace(shape=(size, *leaf.shape)), "start_obs").copy()
            for array, leaf in zip(leaves, self._tree.leaves, strict=True)
        ]
        if not size or not all(np.isfinite(leaf).all() for leaf in starts):
            raise BadValueError("start_obs must hold at least one row, and only finite values")
        return starts

    def _idle_rows(self, env_ids: EnvIds) -> Array:
        ids = arguments.as_env_ids(env_ids, self._size)
        check_env_ids(ids, self._size)
        self._require_idle(ids)
        return np.array(ids, np.int64)

    def _require_idle(self, rows: Any) -> None:
        for batch in self._queue:
            busy = np.intersect1d(batch.env_ids, rows).tolist()
            if busy:
                raise still_in_flight(busy)

    def _require_started(self, rows: Array) -> None:
        if (self._steps[rows] < 0).any():
            raise ResetNeededError("call reset() first: some rows have no start state")

    def _begin(self, rows: Array, leaves: list[Array]) -> dict[str, Any]:
        for state, leaf in zip(self._state, leaves, strict=True):
            state[rows] = leaf
        self._steps[rows], self._due[rows] = 0, False
        self._numbers[rows] += 1
        return {}

    def _begin_from_real(self, rows: Array, seed: Seed, options: Any) -> dict[str, Any]:
        mask = batch_rows.spread(np.ones(len(rows), np.bool_), rows, self._size)
        # A masked reset keeps the other envs' random streams where the real ones would be.
        if not mask.all() and self._real.were_reset:
            options = {**(options or {}), "reset_mask": mask}
        obs, infos = self.env.reset(seed=seed, options=options)
        self._real.were_reset = True
        self._begin(rows, [leaf[rows] for leaf in self._tree.flatten(obs, "observation")])
        return infos  # type: ignore[no-any-return]

    def _restart(self, rows: Array, seed: Seed = None, options: Any = None) -> dict[str, Any]:
        """Start new episodes, and return infos with a place for every row."""
        if self._starts is None:
            return self._begin_from_real(rows, seed, options)
        return self._begin(rows, [leaf[rows] for leaf in self._starts])

    def _queue_starts(self, rows: Array, infos: dict[str, Any]) -> None:
        no = np.zeros(len(rows), np.bool_)
        obs = self._tree.unflatten([leaf[rows] for leaf in self._state])
        self._queue.append(Batch(rows.copy(), obs, np.zeros(len(rows)), no, no.copy(), ~no, infos))

    def _step(self, actions: Any, rows: Array, hold_reset: bool) -> Batch:
        at: Any = slice(None) if rows is self._everyone else rows
        self._require_started(at)
        leaves, rewards, terminated, broken, infos = self._imagine(actions, rows, at)
        for state, leaf in zip(self._state, leaves, strict=True):
            state[at] = leaf
        self._steps[at] += 1
        self._numbers[at] += 1
        truncated = self._steps[at] >= self._horizons[at]
        first = self._due[at].copy()
        if broken is not None and (broken := broken & ~first).any():
            truncated |= broken
            infos |= {"non_finite": broken, "_non_finite": broken.copy()}
        anew = first
        if first.any():
            rewards[first], terminated[first], truncated[first] = 0.0, False, False
        if self._mode is AutoresetMode.NEXT_STEP:
            self._due[at] = terminated | truncated
        elif self._mode is AutoresetMode.SAME_STEP and not hold_reset:
            anew = terminated | truncated
            if anew.any():
                ended = np.flatnonzero(anew)
                finals = batch_rows.single_observations(
                    self._tree, self._tree.unflatten(leaves), ended, len(rows)
                )
                final_info = batch_rows.spread(
                    batch_rows.take_infos(infos, ended), ended, len(rows)
                )
                infos |= {"final_obs": finals, "_final_obs": anew.copy()}
                infos |= {"final_info": final_info, "_final_info": anew.copy()}
        if anew.any():
            infos |= batch_rows.take_infos(self._restart(rows[anew]), rows)
            self._numbers[rows[anew]] -= 1  # the start is part of the same row
            leaves = [state[rows] for state in self._state]
        obs = self._tree.unflatten(leaves)
        return Batch(rows, obs, rewards, terminated, truncated, first, infos)

    def _imagine(
        self, actions: Any, rows: Array, at: Any
    ) -> tuple[list[Array], Array, Array, Array | None, dict[str, Any]]:
        """Return next observations, rewards, terminations, broken rows and infos. Store none."""
        split, size, nest = self._split(actions, len(rows)), len(rows), self._tree.unflatten
        parts = split.leaves if isinstance(split, LeafBatches) else [split]
        actions = self._dynamics.action_tree.unflatten([np.asarray(each) for each in parts])
        before = [state[at] for state in self._state]
        after, rewards, ends, broken, members = self._dynamics.predict(
            self._model, self._rng, before, actions
        )

        def own(leaves: list[Array]) -> Any:
            return nest([leaf.copy() for leaf in leaves])

        if self._reward_fn is not None:
            given = self._reward_fn(own(before), copy.copy(actions), own(after))
            rewards = column(given, size, "the result of reward_fn")
        elif rewards is None and self._env_rewards:
            rewards = self._real.apply("reward", rows, nest(before), actions, nest(after))
        elif rewards is None:
            raise ValueError(
                "ModelRollout has no source of reward. Pass reward_fn, have the model return "
                "(next_obs, rewards), or give the env a method reward(obs, action, next_obs)."
            )
        if self._termination_fn is not None:
            ends = column(self._termination_fn(own(after)), size, "the result of termination_fn")
        elif ends is None and self._env_terminates:
            ends = self._real.apply("done", rows, nest(after))
        terminated = np.zeros(size, np.bool_) if ends is None else ends > 0.5
        broken = add_non_finite(broken if ends is None else add_non_finite(broken, ends), rewards)
        if broken is not None:
            rewards[broken], terminated[broken] = 0.0, False
            for old, new in zip(before, after, strict=True):
                new[broken] = old[broken]
        infos = {} if members is None else {"member": members, "_member": np.ones(size, np.bool_)}
        return after, rewards, terminated, broken, infos
