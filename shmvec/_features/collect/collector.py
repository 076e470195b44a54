"""`Collector`: exactly T steps of each env, in one call."""

from __future__ import annotations

import contextlib
import math
import secrets
from typing import Any, cast

import numpy as np
from gymnasium.vector import VectorEnv

from shmvec._base import infos
from shmvec._base import leaves as batch_rows
from shmvec._base.arguments import ActionSplitter
from shmvec._base.batch import HAS_INACTIVE_ROWS
from shmvec._base.checks import check_count
from shmvec._base.errors import ResetNeededError, ResourceError, SnapshotError
from shmvec._base.machine import memory_ceiling
from shmvec._base.trees import Tree, is_tensor
from shmvec._features.collect import in_caller, policies, shared_block
from shmvec._features.collect import in_workers as workers_way
from shmvec._features.collect.columns import split
from shmvec._features.collect.recorder import (
    Form,
    Policy,
    Position,
    Recorder,
    Totals,
    assemble,
    fresh_memory,
)
from shmvec._features.collect.rollout import Rollout
from shmvec._features.collect.stack import Stack
from shmvec._snapshot import layers as saving
from shmvec._snapshot import names
from shmvec._snapshot.blobs import BlobReader, Blobs
from shmvec._snapshot.layers import Entry
from shmvec._snapshot.pools import checked_seed
from shmvec._snapshot.stored import Snapshot
from shmvec._vector import stack as _stack
from shmvec._vector.sharded import ShardedVectorEnv
from shmvec._vector.wrapper import layers

_SURELY_FITS_BYTES = 1 << 26


class Collector:
    """Collects rollouts for on-policy training. Normalisers stand still during each.

    Args:
        envs: A shmvec vector env, with or without shmvec's wrappers.
        policy: Called as `policy(obs)`, or with `memory` as `policy(obs, memory)`. It returns the
            actions, or a `Decision`.
        seed: For the first reset alone, and for the policy's noise in the workers.
        policy_input: "obs", or "batch" to give the policy a `Batch`.
        memory: A recurrent policy's state at an episode's start: one row, or a tree of such.
        batch_size: Act on the first so many envs that are ready, instead of in lock-step.
        in_workers: Run the policy in each worker, on that worker's envs.

    Attributes:
        policy: It can be replaced between calls.
    """

    def __init__(
        self,
        envs: VectorEnv[Any, Any, Any],
        policy: Policy,
        *,
        seed: int | None = None,
        policy_input: str = "obs",
        memory: Any = None,
        batch_size: int | None = None,
        in_workers: bool = False,
    ) -> None:
        if not isinstance(envs, VectorEnv):
            raise TypeError(f"a Collector takes a shmvec vector env, not {envs!r}")
        if policy_input not in ("obs", "batch"):
            raise ValueError(f"policy_input must be 'obs' or 'batch', not {policy_input!r}")
        check_count("batch_size", batch_size, minimum=1)
        if batch_size is not None and batch_size > envs.num_envs:
            raise ValueError(f"batch_size is {batch_size}, but there are {envs.num_envs} envs")
        if batch_size is not None and in_workers:
            raise ValueError("batch_size is for a policy in the caller, so leave in_workers off")
        self.policy = policy
        self._seed = checked_seed(seed)  # until a reset has used it
        self._envs: Any = envs
        self._core: Any = cast(Any, envs.unwrapped)
        has_own_resets = isinstance(envs.unwrapped, ShardedVectorEnv)
        keeps_endings = has_own_resets and self._core.autoreset_mode.value == "NextStep"
        self._stack = Stack(envs, bool(in_workers), keeps_endings)
        if in_workers and (has_own_resets or self._core._pool.options.threaded):
            what = type(self._core).__name__ if has_own_resets else "threaded envs"
            raise TypeError(
                f"in_workers needs single envs that take turns, not {what}. Pass batch_size."
            )
        self._batch_size, self._in_workers = batch_size and int(batch_size), bool(in_workers)
        self._form = Form(
            observations=Tree(envs.single_observation_space),
            actions=Tree(envs.single_action_space),
            split_actions=ActionSplitter(envs.single_action_space),
            takes_batch=policy_input == "batch",
            memory=_memory_form(memory),
            has_own_resets=has_own_resets,
            is_padded=bool(envs.metadata.get(HAS_INACTIVE_ROWS)),
        )
        self._position: Position | None = None
        self._totals: Totals
        self._row_numbers = b""  # the pool's, as we left them
        self._noise = _new_noise(self._seed)

    @property
    def policy(self) -> Policy:
        return self._policy

    @policy.setter
    def policy(self, policy: Policy) -> None:
        if not callable(policy):
            raise TypeError(
                f"policy must be a function from observations to actions, not {policy!r}"
            )
        self._policy = policy

    def collect(self, steps: int) -> Rollout:
        """Take `steps` steps of each env. With nowhere to go on from, reset them first."""
        check_count("steps", "None" if steps is None else steps, minimum=1)
        self._require_room(steps := int(steps))
        if self._position is None:
            self.reset()
        try:
            return self._collect(self._where_we_left_off(), steps)
        finally:
            if self._position is None:  # after an error, so that later moves are known as others'
                self._row_numbers = self._core._pool.row_numbers.tobytes()

    def reset(self, seed: int | None = None) -> None:
        """Start a new episode in every env. Only a `seed` makes earlier ones come again."""
        if (seed := checked_seed(seed)) is not None:
            self._seed, self._noise = seed, _new_noise(seed)
        elif self._seed is None and self._row_numbers and self._have_moved():
            # An evaluation leaves the envs' generators at the same place each time.
            self._seed = int(np.random.SeedSequence(self._next_noise()).generate_state(1)[0] >> 1)
        self._position = None
        self._stack.start_anew()
        with self._stack.held():
            obs, batched = self._envs.reset(seed=self._seed)
        self._seed = None
        self._stack.take_in(are_starts=True)
        self._begin_at(obs, batched, self._core._first.copy())

    def snapshot(self, check: bool = True) -> bytes:
        """Return the envs' snapshot, with the memory, the totals and the noise's position."""
        if self._position is None:
            raise ResetNeededError("call collect() or reset() first: there is nothing to save")
        position = self._where_we_left_off()
        snapshot, blobs = _stack.take(list(layers(self._envs)), None, check), Blobs()
        own = {
            "obs": position.obs,
            "memory": position.memory,
            "first": position.first,
            "rewards": position.rewards,
            "infos": position.infos,
            "returns": self._totals.returns,
            "lengths": self._totals.lengths,
            "noise": self._noise,
            "pending": [names.own_state(each) for each in self._stack.pending],
        }
        snapshot.collector = saving.dump([Entry(-1, "collector", own)], [], blobs, check=check)
        snapshot.add(blobs)
        return snapshot.to_bytes()

    def restore(self, state: bytes) -> None:
        """Go on from a collector's snapshot, or from one of the envs alone."""
        snapshot = Snapshot.from_bytes(state)
        own: Any = None
        if snapshot.collector is not None:
            with contextlib.closing(BlobReader(Blobs(snapshot.blobs, snapshot.code))) as reader:
                own = saving.read(snapshot.collector, [], reader)[1][0].value
            shapes = [
                [tuple(x.shape[1:]) for x in y]
                for y in (own["memory"], fresh_memory(self._form, 1))
            ]
            if shapes[0] != shapes[1]:
                raise SnapshotError(
                    f"the snapshot's memory has the shapes {shapes[0]}, but here are {shapes[1]}"
                )
        obs, batched = _stack.restore(list(layers(self._envs)), snapshot, None, None)
        self._seed = None
        if own is not None:
            for each, saved in zip(self._stack.pending, own["pending"], strict=True):
                names.set_own_state(each, saved)
            self._noise, self._totals = own["noise"], Totals(own["returns"], own["lengths"])
            self._stand_at(
                Position(own["obs"], own["memory"], own["first"], own["rewards"], own["infos"])
            )
            return
        self._stack.after_restore()
        self._begin_at(obs, batched, np.zeros(self._envs.num_envs, np.bool_))
        self._start_what_is_over()

    def _collect(self, start: Position, steps: int) -> Rollout:
        pool = self._core._pool
        if (anew := self._stack.normalized_anew()) is not None:
            start.obs = self._form.observations.flatten(anew, "observation")
        if self._in_workers:
            packed = policies.pack(self._policy)
            self._position = None  # until it has gone well
            recorders, obs, end = workers_way.run(
                pool, self._stack, self._form, start, steps, packed, self._next_noise()
            )
            self._stack.note_rows_of_workers(self._form.observations.unflatten(end.obs), end.infos)
        else:
            self._position, recorder = None, Recorder(self._form, start, steps)
            with self._stack.held():
                in_caller.CallersLoop(self._envs, recorder, self._policy).run(self._batch_size)
            pool.note_policy_time(recorder.policy_seconds)
            recorders, obs, end = [recorder], recorder.obs.stores, recorder.end()
        rollout = assemble(recorders, obs, self._totals)
        self._stack.take_in()
        self._stand_at(end)
        return rollout

    def _start_what_is_over(self) -> None:
        assert self._position is not None
        if self._form.has_own_resets and self._core.autoreset_mode.value != "Disabled":
            return
        recorder = Recorder(self._form, self._position, 1)
        with self._stack.held():
            rows, starts = in_caller.reset_what_is_over(self._envs)
        if len(rows):
            recorder.note_starts(0, rows, starts)
        self._stand_at(recorder.end(0))

    def _begin_at(self, obs: Any, batched: dict[str, Any], first: Any) -> None:
        size = self._envs.num_envs
        leaves = map(batch_rows.copy_leaf, self._form.observations.flatten(obs, "observation"))
        each_env = [infos.row_of(batched, row) for row in range(size)]
        self._totals = Totals(np.zeros(size), np.zeros(size, np.int64))
        self._stand_at(
            Position([*leaves], fresh_memory(self._form, size), first, np.zeros(size), each_env)
        )

    def _stand_at(self, position: Position) -> None:
        self._row_numbers, self._position = self._core._pool.row_numbers.tobytes(), position

    def _next_noise(self) -> tuple[int, int]:
        """It is spent even if the call that takes it fails."""
        noise, self._noise = self._noise, (self._noise[0], self._noise[1] + 1)
        return noise

    def _have_moved(self) -> bool:
        return bool(self._core._pool.row_numbers.tobytes() != self._row_numbers)

    def _where_we_left_off(self) -> Position:
        self._core._require_idle("collect")
        if self._position is None or self._have_moved():
            raise ResetNeededError(
                "the envs were stepped, reset or restored since the collector last had them, so it "
                "cannot go on. Call the collector's reset(), or give other work a pool of its own."
            )
        return self._position

    def _require_room(self, steps: int) -> None:
        form, shape = self._form, (steps + 1, self._envs.num_envs)
        row_bytes = 20 + sum(each.nbytes for each in form.memory[1]) if form.memory else 20
        blocks = [
            shared_block.block_bytes(tree, shape) for tree in (form.observations, form.actions)
        ]
        size = sum(map(sum, blocks)) + math.prod(shape) * row_bytes
        if size > _SURELY_FITS_BYTES and size > (room := memory_ceiling()):
            raise ResourceError(
                f"a rollout of {steps:,} steps of {shape[1]:,} envs takes {size / 1e9:,.1f} GB "
                f"({size} bytes), but only {room / 1e9:,.1f} GB can be had. Collect fewer steps."
            )


def _new_noise(seed: int | None) -> tuple[int, int]:
    """Return what the workers' noise comes from, and how many calls have used it."""
    return secrets.randbits(64) if seed is None else seed, 0


def _memory_form(memory: Any) -> tuple[Any, list[Any]] | None:
    if memory is None:
        return None
    is_numbers = isinstance(memory, list) and all(np.isscalar(each) for each in memory)
    outline, leaves = split(np.array(memory) if is_numbers else memory, (tuple, list))
    rows = [each.detach().clone() if is_tensor(each) else np.array(each) for each in leaves]
    if not rows or any(getattr(each.dtype, "kind", "f") not in "biufc" for each in rows):
        raise TypeError(f"memory must be an array of numbers, or a tree of such, not {memory!r}")
    return outline, rows
