"""`Imagined`: a source whose episodes start in the real envs, and go on in a model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, cast

import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from shmvec._base import infos as batching
from shmvec._base.arguments import ActionSplitter, Options, Seed, known_ids, seeds_for
from shmvec._base.errors import (
    BadValueError,
    NotInFlightError,
    ResetNeededError,
    blame,
    is_interrupt,
    lost_envs,
)
from shmvec._base.infos import Infos
from shmvec._base.leaves import spread
from shmvec._base.rows import RowQueue, Rows, join
from shmvec._base.source import USUAL, IdList, Relay, Resets, Source, Terms
from shmvec._base.stage import Handle, Plain
from shmvec._base.trees import Array, checked
from shmvec._features.model.world import World
from shmvec._vector.face import Envs

_NOT_FINITE = (
    "the model's prediction is not finite, so this episode has no score. With "
    "on_failure='record', an evaluation counts it as failed and goes on."
)


class Imagined(Relay):
    """Each request is done at once. First-k rows then wait for `take`.

    It keeps the batched spaces of `wrapper` in step with its number of rows. With `once`, a row
    that has ended is padding in lock-step and gives nothing in first-k, as in `FiniteEpisodes`.
    """

    def __init__(self, real: Source, world: World, once: bool, wrapper: Envs) -> None:
        super().__init__(real)
        name = type(wrapper).__name__
        self.spec = real.spec._replace(
            first_k_obstacle=None, reward_obstacle=None, worker_obstacle=name
        )
        self.world, self._tree = world, world.dynamics.tree
        self._once, self._wrapper = once, Handle(wrapper)
        self._split = ActionSplitter(wrapper.single_action_space)
        self._starts: list[Array] | None = None  # given start states; None means real resets
        self._queue = RowQueue(self._tree)
        self._errors: list[Exception] = []  # of real resets, which wait there too
        self._everyone, self._were_reset = np.arange(0), False
        self._counts: Array
        self._allocate(world.real.count)

    @property
    def row_counts(self) -> Array:
        return self._counts

    @property
    def is_exhausted(self) -> bool:
        is_running = (self._steps >= 0) & ~self._due
        return bool(self._once and self._due.any() and not (is_running.any() or len(self._queue)))

    def reset(self, resets: Resets) -> Rows:
        return self._labelled(self._reset(resets), ~self._due)

    def step(self, actions: object, terms: Terms = USUAL) -> Rows:
        self._queue.require_idle(self._everyone)
        rows, ended = self._step_running(actions, self._everyone, terms)
        if len(ended):
            self._counts[ended] += 1  # padding is a row too
            padding = Rows.of_reset(ended, self._obs(ended), {}, np.zeros(len(ended), np.bool_))
            rows = join(self._tree, [rows, padding])
            rows = rows.take(self._tree, np.argsort(rows.env_ids, kind="stable"))
        return self._labelled(rows, None if rows.idle is None else ~rows.idle)

    def send_reset(self, resets: Resets, env_ids: IdList | None, terms: Terms = USUAL) -> None:
        """`start_obs` holds one row for each id."""
        if resets.each is not None:
            self._start_episodes(resets, env_ids, terms)
        elif env_ids is None:
            self._queue.require_idle(self._everyone)
            first = self._reset(resets)
            first.env_ids = first.env_ids.copy()
            self._queue.parts.append(first)
        elif len(rows := self._idle(env_ids)):
            starts, infos = self._given_starts(resets.options), dict[str, Any]()
            if starts is None:
                by_row = dict(
                    zip(rows.tolist(), seeds_for(resets.seed, rows.tolist()), strict=True)
                )
                seeds = None if resets.seed is None else list(map(by_row.get, self._everyone))
                infos = batching.take(self._restart(rows, seeds, resets.options), rows)
            elif len(starts[0]) != len(rows):
                raise BadValueError(f"start_obs has {len(starts[0])} rows for {len(rows)} ids")
            else:
                self._begin(rows, starts)
            self._queue.parts.append(Rows.of_reset(rows, self._obs(rows), infos))

    def send(self, actions: object, env_ids: IdList, terms: Terms = USUAL) -> None:
        """To whoever starts the episodes, a prediction that is not finite is its row's error."""
        if not len(ids := self._idle(env_ids)):
            return
        rows = self._step_running(actions, ids, terms)[0]
        if not terms.autoreset and (broken := rows.restarted) is not None:
            failed = rows.env_ids[broken].tolist()
            self._errors += [blame(BadValueError(_NOT_FINITE), [each]) for each in failed]
            rows = rows.take(self._tree, np.flatnonzero(~broken))
        self._queue.parts.append(rows)

    def take(self, count: int | None, timeout: float | None) -> Rows:
        if self._errors:
            raise self._errors.pop(0)
        if count is not None and not self._once and count > (waiting := len(self._queue)):
            raise NotInFlightError(f"cannot wait for {count} rows: only {waiting} are in flight")
        return self._labelled(self._queue.take(count) if self._queue.parts else self._no_rows())

    def in_flight(self) -> Array:
        failed = [each for error in self._errors for each in lost_envs(error)]
        return np.union1d(self._queue.env_ids(), np.array(failed, np.int64))

    def is_ready(self, count: int) -> bool:
        if self._once:  # then `take` gives fewer
            count = min(count, 0 if self.is_exhausted else 1)
        return bool(self._errors) or len(self._queue) >= count

    async def changed(self) -> None:
        """Only another task's request can bring a row."""
        import asyncio

        await asyncio.sleep(0.001)

    def save_state(self) -> Plain:
        world = self.world
        return {
            "model": world.model,
            "reward function": world.reward_fn,
            "termination function": world.termination_fn,
            "generator": world.rng,
            "episodes' generators": world.own_rngs,
            "starts": self._starts,
            "row numbers": self._counts,
            "horizon": world.horizon,
            "states": self._state,
            "steps": self._steps,
            "due": self._due,
            "once": self._once,
            "were reset": self._were_reset,
        }

    def load_state(self, state: Plain) -> None:
        world = self.world
        world.model, world.rng = state["model"], state["generator"]
        world.own_rngs = state.get("episodes' generators", {})
        world.reward_fn = state["reward function"]
        world.termination_fn = state["termination function"]
        self._starts, self._counts = state["starts"], state["row numbers"]
        world.horizon, self._state = state.get("horizon", world.horizon), state["states"]
        world.real.forget()
        self._steps, self._due, self._were_reset = state["steps"], state["due"], state["were reset"]
        self._everyone, self._once = np.arange(len(self._counts)), state.get("once", self._once)

    def _reset(self, resets: Resets) -> Rows:
        """Start every row, or those of the mask, from a real reset or from `start_obs`."""
        starts, mask = self._given_starts(resets.options), resets.mask
        if mask is not None:
            self._require_started(np.flatnonzero(~mask))
            if starts is not None and len(starts[0]) != len(mask):
                raise BadValueError(f"with a reset_mask, start_obs needs all {len(mask)} rows")
        self._queue.parts, self._errors = [], []
        self.world.seed(resets.seed)
        if mask is None:
            self._starts = starts
            self._allocate(self.world.real.count if starts is None else len(starts[0]))
        rows = self._everyone if mask is None else np.flatnonzero(mask)
        infos = self._restart(rows, resets.seed, resets.options, starts)
        if mask is not None:
            self._counts[~mask] += 1
        first = None if mask is None else mask.copy()
        return Rows.of_reset(self._everyone, self._obs(self._everyone), infos, first)

    def _start_episodes(self, resets: Resets, env_ids: IdList | None, terms: Terms) -> None:
        """Reset real envs as they are told to. An error among their rows waits for `take`."""
        each = [kwargs or {} for kwargs in resets.each or ()]
        starts = [self._given_starts(x.get("options"), is_single=True) for x in each]
        if self._starts is not None:
            self._starts = None
            self._allocate(self.world.real.count)
        self.beneath.send_reset(resets, ids := self._idle(env_ids), terms)
        given = {row: own for row, own in zip(ids.tolist(), starts, strict=True) if own}
        while len(self.beneath.in_flight()):
            try:
                rows = self.beneath.take(None, None)
            except Exception as error:
                if not lost_envs(error) or is_interrupt(error):
                    raise
                self._errors.append(error)
            else:
                self._begin(rows.env_ids, self._tree.flatten(rows.obs, "observation"))
                for row in given.keys() & rows.env_ids.tolist():
                    for whole, leaf in zip(self._state, given[row], strict=True):
                        whole[row] = leaf[0]
                rows.obs = self._obs(rows.env_ids)
                self._queue.parts.append(rows)
        for row, kwargs in zip(ids.tolist(), each, strict=True):
            self.world.seed_episode(row, kwargs.get("seed"))

    def _allocate(self, size: int) -> None:
        if size != len(self._everyone):
            wrapper, self._everyone = self._wrapper.get(), np.arange(size)
            wrapper.observation_space = batch_space(wrapper.single_observation_space, size)
            wrapper.action_space = batch_space(wrapper.single_action_space, size)
            self._counts = np.zeros(size, np.int64)
        self._state = [np.zeros((size, *leaf.shape), leaf.dtype) for leaf in self._tree.leaves]
        self._steps = np.full(size, -1)  # negative until a row is reset
        self._due = np.zeros(size, np.bool_)  # for a next-step autoreset, or with `once` any reset

    def _given_starts(self, options: object, is_single: bool = False) -> list[Array] | None:
        if (given := options.get("start_obs") if isinstance(options, Mapping) else None) is None:
            return None
        leaves = [np.asarray(each) for each in self._tree.flatten(given, "start_obs")]
        if is_single and leaves[0].ndim == len(self._tree.leaves[0].shape):
            leaves = [each[None] for each in leaves]
        size = len(leaves[0]) if leaves[0].ndim else 0
        if is_single and size != 1:
            raise BadValueError(
                f"an episode's start_obs must be one observation, but it has {size} rows. Make "
                "them the dataset, and have to_reset give each sample's own."
            )
        starts = [
            checked(array, leaf._replace(shape=(size, *leaf.shape)), "start_obs").copy()
            for array, leaf in zip(leaves, self._tree.leaves, strict=True)
        ]
        if not size or not all(np.isfinite(leaf).all() for leaf in starts):
            raise BadValueError("start_obs must hold at least one row, and only finite values")
        return starts

    def _idle(self, env_ids: IdList | None) -> Array:
        rows = np.array(known_ids(env_ids, len(self._everyone)), np.int64)
        self._queue.require_idle(rows)
        return rows

    def _require_started(self, rows: Array | slice) -> None:
        if (self._steps[rows] < 0).any():
            raise ResetNeededError("call reset() first: some rows have no start state")

    def _obs(self, rows: Array) -> object:
        return self._tree.unflatten([leaf[rows] for leaf in self._state])

    def _no_rows(self) -> Rows:
        return Rows.of_reset(np.arange(0), self._obs(np.arange(0)), {})

    def _labelled(self, rows: Rows, active: Array | None = None) -> Rows:
        if self._once:
            if "active" in rows.infos:
                raise BadValueError(
                    "infos['active'] is taken: once=True sets it, but the envs give their own"
                )
            everyone = np.ones(len(rows.env_ids), np.bool_)
            active = everyone.copy() if active is None else active
            rows.infos = rows.infos | {"active": active, "_active": everyone}
        return rows

    def _begin(self, rows: Array, leaves: list[Array]) -> None:
        for kept in filter(None, (self._state, self._starts)):
            for whole, leaf in zip(kept, leaves, strict=True):
                whole[rows] = leaf
        self._steps[rows], self._due[rows] = 0, False
        for row in rows.tolist() if self.world.own_rngs else ():
            self.world.seed_episode(row, None)
        self._counts[rows] += 1

    def _restart(
        self,
        rows: Array,
        seed: Seed = None,
        options: Options = None,
        starts: list[Array] | None = None,
    ) -> Infos:
        """Start new episodes, and return infos with a place for every row."""
        infos: Infos = {}
        if (starts := starts or self._starts) is None:
            mask = spread(np.ones(len(rows), np.bool_), rows, len(self._everyone))
            # A masked reset keeps the other envs' random streams where the real ones would be.
            is_masked = self._were_reset and not mask.all()
            real = self.beneath.reset(
                Resets(seed, (options or {}) if is_masked else options, mask if is_masked else None)
            )
            starts, infos = self._tree.flatten(real.obs, "observation"), real.infos
            self._were_reset = True
        self._begin(rows, [leaf[rows] for leaf in starts])
        return infos

    def _step_running(self, actions: object, env_ids: Array, terms: Terms) -> tuple[Rows, Array]:
        """Return the rows of those that step, and the ids of those that stay ended."""
        if not (self._once and (is_over := self._due[env_ids]).any()):
            return self._step(actions, env_ids, terms), env_ids[:0]
        (at,) = (~is_over).nonzero()
        actions = self._split.take(actions, len(env_ids), at)
        rows = self._step(actions, env_ids[at], terms) if len(at) else self._no_rows()
        return rows, env_ids[is_over]

    def _step(self, actions: object, env_ids: Array, terms: Terms) -> Rows:
        at, size = slice(None) if env_ids is self._everyone else env_ids, len(env_ids)
        self._require_started(at)
        actions = self._split.tree.unflatten(self._split.leaves(actions, size))
        limits = self.world.limits(env_ids)
        step = self.world.step(env_ids, [state[at] for state in self._state], actions)
        for state, leaf in zip(self._state, step.leaves, strict=True):
            state[at] = leaf
        self._steps[at] += 1
        self._counts[at] += 1
        rewards, terminated = cast(Array, step.rewards), cast(Array, step.terminated)
        truncated, first = self._steps[at] >= limits, self._due[at].copy()
        obs = self._tree.unflatten(step.leaves)
        rows = Rows(env_ids, obs, rewards, terminated, truncated, first, {})
        if step.members is not None:
            rows.infos = {"member": step.members, "_member": np.ones(size, np.bool_)}
        if step.broken is not None and (broken := step.broken & ~first).any():
            truncated |= broken
            rows.infos |= {"non_finite": broken, "_non_finite": broken.copy()}
            rows.restarted = broken.copy()  # so that nothing above takes it for a step
        anew = first
        if first.any():
            rewards[first], terminated[first], truncated[first] = 0.0, False, False
        if self._once or self.spec.autoreset is AutoresetMode.NEXT_STEP:
            self._due[at] = rows.ended()
        is_same_step = self.spec.autoreset is AutoresetMode.SAME_STEP and terms.autoreset
        if is_same_step and (anew := rows.ended()).any():
            rows.end_with(self._tree, np.flatnonzero(anew), rows.infos)
        if not self._once and anew.any():
            rows.infos |= batching.take(self._restart(env_ids[anew]), env_ids)
            self._counts[env_ids[anew]] -= 1  # the start is part of the same row
            rows.obs = self._obs(env_ids)
        return rows
