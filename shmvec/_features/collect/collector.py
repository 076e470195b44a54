"""`Collector`: exactly T steps of each env, in one call."""

from __future__ import annotations

import contextlib
import functools
import secrets
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from shmvec._base.arguments import ActionSplitter, checked_seed
from shmvec._base.checks import check_count
from shmvec._base.errors import (
    BusyError,
    NotInFlightError,
    ReentryError,
    ResetNeededError,
    SnapshotError,
)
from shmvec._base.infos import row_of
from shmvec._base.leaves import as_numpy, copied
from shmvec._base.policies import memory_form
from shmvec._base.rows import Rows, join
from shmvec._base.source import NO_AUTORESET, Resets
from shmvec._base.stage import Plain
from shmvec._base.trees import Tree
from shmvec._features.collect import fit, loops
from shmvec._features.collect.assembly import Totals, assemble
from shmvec._features.collect.in_workers import UNDER_WAY, Errand
from shmvec._features.collect.recorder import Form, Places, Policy, Position, Recorder, Steps
from shmvec._features.collect.rollout import Rollout
from shmvec._features.collect.scores import Scorer
from shmvec._snapshot import layers as saving
from shmvec._snapshot.blobs import BlobReader, Blobs
from shmvec._snapshot.layers import Entry
from shmvec._snapshot.stored import Snapshot
from shmvec._vector import stack
from shmvec._vector.bridge import kept_source
from shmvec._vector.face import Envs
from shmvec._vector.members import Members, members_of

_Method = TypeVar("_Method", bound=Callable[..., object])
_REENTRY = (
    "{0}() cannot run while the collector's {1}() is under way, as beneath a signal handler or "
    "in another thread. Let the handler only set a flag, and call {0}() once {1}() has returned."
)


def _one_at_a_time(method: _Method) -> _Method:
    """The marks are cleared in two places, so that no interrupt can leave one set."""
    name = method.__name__

    @functools.wraps(method)
    def alone(collector: Collector, *args: object, **kwargs: object) -> object:
        marks = vars(collector)
        if marks["_call"] is not None:
            raise ReentryError(_REENTRY.format(name, marks["_call"]))
        if marks["_sent"] is not None and name != "recv":
            raise BusyError(UNDER_WAY)
        sent = None  # only a `send` that succeeds leaves a rollout under way
        try:
            try:
                marks["_call"] = name
                result = method(collector, *args, **kwargs)
                sent = marks["_sent"] if name == "send" else None
                return result
            finally:
                marks["_call"], marks["_sent"] = None, sent
        finally:
            marks["_call"], marks["_sent"] = None, sent

    return cast(_Method, alone)


def _has_sent(collector: weakref.ref[Collector]) -> bool:
    return getattr(collector(), "_sent", None) is not None


class Collector:
    """Collects rollouts for on-policy training. Normalisers stand still during each.

    Args:
        envs: A shmvec vector env, with or without shmvec's wrappers. In lock-step, Gymnasium's
            wrappers of actions and of rewards may be among them.
        policy: Called as `policy(obs)`, or with `memory` as `policy(obs, memory)`. It returns the
            actions, or a `Decision`.
        seed: For the first reset alone, and for the policy's noise in the workers.
        policy_input: "obs", or "batch" to give the policy a `Batch`.
        memory: A recurrent policy's state at an episode's start: one row, or a tree of such. Each
            call takes it as it is then, so it may be learned in place.
        batch_size: Act on the first so many envs that are ready, instead of in lock-step.
        in_workers: Run the policy in each worker, on that worker's envs.

    Attributes:
        policy: It can be replaced between calls.
    """

    def __init__(
        self,
        envs: Envs,
        policy: Policy,
        *,
        seed: int | None = None,
        policy_input: str = "obs",
        memory: object = None,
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
        self.policy, self._memory = policy, memory
        self._seed = checked_seed(seed)  # until a reset has used it
        self._batch_size, self._in_workers = batch_size and int(batch_size), bool(in_workers)
        self._envs, self._source = envs, kept_source(envs)
        fit.require_fit(envs, self._source, batch_size is not None, self._in_workers)
        self._pool, spec = cast(Members, members_of(envs)).pool, self._source.spec
        self._stages = [stage.inner for stage in spec.stages]
        self._form = Form(
            Tree(envs.single_observation_space),
            ActionSplitter(envs.single_action_space),
            policy_input == "batch",
            any(stage.converts_actions for stage in spec.stages),
            fit.gives_obs_away(envs, spec),
            *memory_form(memory),
            spec.agents,
            spec.takes_turns,
        )
        self._described = self._pool.descriptions
        self._scorer = Scorer(self._described, envs.num_envs)
        self._position: Position | None = None
        self._totals: Totals
        self._row_counts = b""  # the pool's, as we left them
        self._noise = _new_noise(self._seed)
        self._sent: Errand | None = None
        self._call: str | None = None  # that is under way

    @property
    def policy(self) -> Policy:
        """The policy. It can be replaced between calls."""
        return self._policy

    @policy.setter
    def policy(self, policy: Policy) -> None:
        if not callable(policy):
            raise TypeError(
                f"policy must be a function from observations to actions, not {policy!r}"
            )
        self._policy = policy

    @_one_at_a_time
    def collect(self, steps: int) -> Rollout:
        """Take `steps` steps of each env. With nowhere to go on from, reset them first."""
        start = self._start(steps)
        with self._ending_the_rollout():
            if self._in_workers:
                return self._finish(*self._send(start, int(steps)).receive())
            self._position, recorder = None, Recorder(self._form, start, int(steps))
            self._in_the_caller(recorder)
            return self._finish([recorder], recorder.obs.stores, recorder.end(recorder.steps))

    @_one_at_a_time
    def send(self, steps: int) -> None:
        """Have the workers begin a rollout, with the policy as it is now, and return at once."""
        if not self._in_workers:
            raise TypeError(
                "send() needs in_workers=True, as a policy in the caller cannot act while the "
                "caller learns. Use collect()."
            )
        start = self._start(steps)
        with self._ending_the_rollout() as ending:
            self._send(start, int(steps))
            ending.pop_all()

    @_one_at_a_time
    def recv(self) -> Rollout:
        """Wait for the rollout that `send` has begun."""
        if self._sent is None:
            raise NotInFlightError("recv() needs a call to the collector's send() first")
        with self._ending_the_rollout():
            return self._finish(*self._sent.receive())

    @_one_at_a_time
    def reset(self, seed: int | None = None) -> None:
        """Start a new episode in every env. Only a `seed` makes earlier ones come again."""
        self._reset(seed)

    @_one_at_a_time
    def snapshot(self, check: bool = True) -> bytes:
        """Return the envs' snapshot, with the memory, the totals and the noise's position."""
        if self._position is None:
            raise ResetNeededError("call collect() or reset() first: there is nothing to save")
        position = self._where_we_left_off()
        snapshot, blobs = stack.take(self._envs, None, check), Blobs()
        own = {
            "obs": position.obs,
            "memory": position.memory,
            "first": position.first,
            "rewards": position.rewards,
            "infos": position.infos,
            "returns": self._totals.returns,
            "lengths": self._totals.lengths,
            "whole": self._totals.is_whole,
            "reports": self._scorer.reports,
            "noise": self._noise,
            "workers": self._workers(),
            "pending": [state for each in self._stages if (state := each.save_held()) is not None],
        }
        snapshot.collector = saving.dump([Entry(-1, "collector", own)], [], blobs, check=check)
        snapshot.add(blobs)
        return snapshot.to_bytes()

    @_one_at_a_time
    def restore(self, state: bytes) -> None:
        """Go on from a collector's snapshot, or from one of the envs alone."""
        snapshot = Snapshot.from_bytes(state)
        own: Any = None
        if snapshot.collector is not None:
            with contextlib.closing(BlobReader(Blobs(snapshot.blobs, snapshot.code))) as reader:
                own = saving.read(snapshot.collector, [], reader)[1][0].value
            shapes = [
                [tuple(x.shape[1:]) for x in y] for y in (own["memory"], self._form.fresh_memory(1))
            ]
            if shapes[0] != shapes[1]:
                raise SnapshotError(
                    f"the snapshot's memory has the shapes {shapes[0]}, but here are {shapes[1]}"
                )
        if why := self._why_not_exact(own):
            warnings.warn(f"this run will not go on exactly: {why}", RuntimeWarning, stacklevel=3)
        rows, self._seed = stack.restore(self._envs, snapshot, None, None), None
        self._start_holding()
        if own is not None:
            holding = [each for each in self._stages if each.save_held() is not None]
            for stage, saved in zip(holding, own["pending"], strict=True):
                stage.load_held(saved)
            is_whole = own.get("whole", np.ones(len(own["first"]), np.bool_))
            totals = Totals(own["returns"], own["lengths"], is_whole)
            self._noise, self._totals = own["noise"], totals
            self._scorer.reports |= own.get("reports", False)
            self._stand_at(
                Position(own["obs"], own["memory"], own["first"], own["rewards"], own["infos"])
            )
            return
        position = self._begin_at(rows)
        if rows.stopped is not None and rows.stopped.any():
            recorder, ended = Recorder(self._form, position, 1), np.flatnonzero(rows.stopped)
            with self._held():
                loops.start_anew(self._source, recorder, 0, ended, rows.stopped)
            self._stand_at(recorder.end(0))

    def _workers(self) -> list[int]:
        """Return how many envs each copy of the policy serves, if it runs in the workers."""
        return [len(group) for group in self._pool.groups] if self._in_workers else []

    def _why_not_exact(self, own: Plain | None) -> str | None:
        if own is None:
            lacks = ["the policy's memory"] * bool(self._form.memory)
            lacks += ["the position of the workers' noise"] * self._in_workers
            what = " and ".join(lacks)
            return what and f"a snapshot of the envs alone lacks {what}. Save collector.snapshot()."
        if (saved := own.get("workers", self._workers())) == self._workers():
            return None
        then, now = (
            f"in {len(x)} workers" if x else "in the caller" for x in (saved, self._workers())
        )
        return f"the policy ran {then}, and now runs {now}, so its noise and its batches differ."

    def _reset(self, seed: int | None) -> None:
        if (seed := checked_seed(seed)) is not None:
            self._seed, self._noise = seed, _new_noise(seed)
        elif self._seed is None and self._row_counts and self._have_moved():
            # An evaluation leaves the envs' generators at the same place each time.
            self._seed = int(np.random.SeedSequence(self._next_noise()).generate_state(1)[0] >> 1)
        self._position = None
        self._start_holding()
        with self._held():
            rows = self._reset_all()
        self._seed = None
        for stage in self._stages:
            stage.learn_held(are_starts=True)
        self._begin_at(rows)

    def _reset_all(self) -> Rows:
        """Later episodes start by `send_reset`. If a user has replaced only that, so do these."""
        source, resets = self._source, Resets(self._seed)
        if source.spec.resets_itself or not fit.passed_by(self._envs, "reset", "send_reset"):
            return source.reset(resets)
        if len(source.in_flight()):
            source.reset(Resets())  # which alone discards them
        source.send_reset(resets, np.arange(self._envs.num_envs), NO_AUTORESET)
        parts = []
        while len(source.in_flight()):
            parts.append(source.take(None, None))
        rows = join(self._form.observations, parts)
        return rows.take(self._form.observations, np.argsort(rows.env_ids))

    def _start(self, steps: int) -> Position:
        check_count("steps", "None" if steps is None else steps, minimum=1)
        self._form = self._form._replace(fresh=memory_form(self._memory)[2])  # it may be learned
        fit.require_room(self._form, int(steps), self._envs.num_envs)
        if self._position is None:
            self._reset(None)
        start, anew = self._where_we_left_off(), None
        for stage in self._source.spec.stages:
            anew = stage.show_again(anew)
        if anew is not None:
            start.obs = self._form.observations.flatten(anew, "observation")
        return start

    def _send(self, start: Position, steps: int) -> Errand:
        sent = Errand(self._pool, self._source, self._form, start, steps, self._policy)
        self._sent, self._position = sent, None  # until it has gone well
        sent.send(self._next_noise(), functools.partial(_has_sent, weakref.ref(self)))
        return sent

    def _finish(self, recorders: list[Recorder], obs: list[Any], end: Position) -> Rollout:
        rollout = assemble(recorders, obs, self._totals, self._scorer)
        for stage in self._stages:
            stage.learn_held(are_starts=False)
        self._stand_at(end)
        return rollout

    def _ending_the_rollout(self) -> contextlib.ExitStack:
        def end() -> None:
            if self._position is None:  # after an error, so that later moves are known as others'
                self._row_counts = self._pool.row_counts.tobytes()
            if self._sent is not None:
                self._sent.close()

        (ending := contextlib.ExitStack()).callback(end)
        return ending

    def _in_the_caller(self, recorder: Recorder) -> None:
        def act(t: Steps, places: Places) -> object:
            return recorder.note_decision(t, places, recorder.decide(self._policy, t, places))

        spec = self._source.spec
        # Only a lock-step can reset some rows of a shard.
        needs_masks = spec.resets_itself and spec.autoreset is AutoresetMode.DISABLED
        with self._held():
            if self._batch_size is None or needs_masks:
                loops.in_lock_step(self._source, recorder, act)
            else:
                loops.by_first_k(self._source, recorder, act, self._batch_size)
        self._pool.policy_seconds += recorder.policy_seconds

    @contextlib.contextmanager
    def _held(self) -> Iterator[None]:
        with contextlib.ExitStack() as held:
            for stage in self._stages:
                held.enter_context(stage.held())
            yield

    def _start_holding(self) -> None:
        spec, described = self._source.spec, self._pool.descriptions
        if described is not self._described:  # some were rebuilt, maybe as other envs
            self._described, self._scorer = described, Scorer(described, self._envs.num_envs)
        for stage in self._stages:  # a shard's next-step reset makes an ending a row of a rollout
            stage.start_holding(spec.resets_itself and spec.autoreset is AutoresetMode.NEXT_STEP)

    def _begin_at(self, rows: Rows) -> Position:
        size, infos = len(rows.env_ids), rows.public_infos(with_finals=False)
        obs = copied(tuple(self._form.observations.flatten(rows.obs, "observation")))
        each_env = [row_of(infos, row) for row in range(size)]
        for info in each_env:  # a wrapper's restored infos have them
            for key in ("final_obs", "final_info"):
                info.pop(key, None)
        is_whole = as_numpy(rows.first) | rows.ended() | (rows.idle is not None and rows.idle)
        self._totals = Totals(np.zeros(size), np.zeros(size, np.int64), is_whole)
        memory = self._form.fresh_memory(size)
        self._stand_at(
            position := Position([*obs], memory, rows.first.copy(), np.zeros(size), each_env)
        )
        return position

    def _stand_at(self, position: Position) -> None:
        self._row_counts, self._position = self._pool.row_counts.tobytes(), position

    def _next_noise(self) -> tuple[int, int]:
        """It is spent even if the call that takes it fails."""
        noise, self._noise = self._noise, (self._noise[0], self._noise[1] + 1)
        return noise

    def _have_moved(self) -> bool:
        return bool(self._pool.row_counts.tobytes() != self._row_counts)

    def _where_we_left_off(self) -> Position:
        self._pool.records([])  # it may be closed, or await a `step_wait`
        if self._position is None or self._have_moved():
            raise ResetNeededError(
                "the envs were rebuilt, stepped, reset or restored since the collector last had "
                "them, so it cannot go on. Call the collector's reset(), or give other work a pool "
                "of its own."
            )
        return self._position


def _new_noise(seed: int | None) -> tuple[int, int]:
    """Return what the workers' noise comes from, and how many calls have used it."""
    return secrets.randbits(64) if seed is None else seed, 0
