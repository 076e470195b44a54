"""`FiniteEpisodes`: one episode for each sample of a dataset."""

from __future__ import annotations

import dataclasses
import functools
import logging
import numbers
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Final

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from shmvec._base import arguments
from shmvec._base import leaves as batch_rows
from shmvec._base.arguments import EnvIds, Seed
from shmvec._base.batch import HAS_INACTIVE_ROWS, Batch
from shmvec._base.checks import check_count, check_env_ids, check_timeout, deadline_of
from shmvec._base.errors import (
    BadValueError,
    ReentryError,
    ResetNeededError,
    WorkerDiedError,
    lost_envs,
    still_in_flight,
    was_restarted,
)
from shmvec._base.trees import Array, Tree
from shmvec._features.episodes import state as saved_state
from shmvec._features.episodes.dataset import Shard
from shmvec._features.episodes.passes import NO_SAMPLE, Episode, EpisodeResult, Key, Pass
from shmvec._features.record.episode_statistics import RecordEpisodeStatistics
from shmvec._vector.env import StepResult
from shmvec._vector.tracking import OwnRewards
from shmvec._vector.wrapper import (
    Wrapper,
    is_interrupt,
    layers,
    own_rewards_of,
    require_single_rows,
)

_log = logging.getLogger("shmvec")
LABELS: Final = ("sample_index", "sample_repeat", "active")


class FiniteEpisodes(Wrapper):
    """Runs each sample of a dataset exactly once, on whichever env is free.

    Each episode starts with `env.reset(seed=seed + index, options={"sample": item})`. Rows carry
    `infos["sample_index"]`, `infos["sample_repeat"]` and `infos["active"]`, which is false for the
    padding of a lock-step batch.

    Args:
        envs: A shmvec vector env, in any autoreset mode.
        dataset: Any sequence or iterable. It is read lazily.
        to_reset: Maps an item to the keyword arguments of `reset`, in place of the above. If they
            hold no seed, `seed + index` is still added.
        rank: This process's shard: the indices that leave `rank` when divided by `world_size`.
        world_size: The number of shards.
        repeats: Episodes for each sample. Those after the first get seeds of their own.
        max_steps: A longer episode ends as truncated.
        on_failure: "raise", or "record" to give a sample that fails a result with `error`.
        on_result: Called with each `EpisodeResult` as it finishes.
    """

    def __init__(
        self,
        envs: VectorEnv[Any, Any, Any],
        dataset: Any,
        *,
        to_reset: Callable[[Any], Mapping[str, Any]] | None = None,
        rank: int = 0,
        world_size: int = 1,
        repeats: int = 1,
        max_steps: int | None = None,
        on_failure: str = "raise",
        on_result: Callable[[EpisodeResult], None] | None = None,
    ) -> None:
        super().__init__(envs)
        if self._obstacle is not None:
            raise TypeError(
                "FiniteEpisodes and evaluate must reset and step single envs, which "
                f"{self._obstacle} cannot. Give them a shmvec.AsyncVectorEnv, beneath only "
                "shmvec's wrappers."
            )
        require_single_rows(envs, "FiniteEpisodes")
        if any(isinstance(layer, FiniteEpisodes) for layer in layers(envs)):
            raise ValueError("these envs already follow a dataset, through another FiniteEpisodes")
        for name, function in (("to_reset", to_reset), ("on_result", on_result)):
            if function is not None and not callable(function):
                raise TypeError(f"{name} must be a function, not {function!r}")
        check_count("repeats", "None" if repeats is None else repeats, minimum=1)
        check_count("max_steps", max_steps, minimum=1)
        if on_failure not in ("raise", "record"):
            raise ValueError(f"on_failure must be 'raise' or 'record', not {on_failure!r}")
        self.metadata = {**envs.metadata, HAS_INACTIVE_ROWS: True}
        self._shard = Shard(dataset, rank, world_size)
        self._to_reset, self._on_result = to_reset, on_result
        self._repeats, self._max_steps = int(repeats), max_steps and int(max_steps)
        self._records = on_failure == "record"
        # Infos that belong on the row that ends an episode, even in same-step mode.
        counted = any(isinstance(layer, RecordEpisodeStatistics) for layer in layers(envs))
        self._end_keys = ["restarted", "_restarted", *["episode", "_episode"] * counted]
        self._tree = Tree(envs.single_observation_space)
        self._action_tree = Tree(envs.single_action_space)
        self._split = arguments.ActionSplitter(envs.single_action_space)
        self._pass: Pass | None = None
        self._seed: int | None = None
        self._results: dict[Key, EpisodeResult] = {}
        self._tries: dict[Key, int] = {}  # of unfinished episodes, without the one under way
        self._resuming = False
        self._early: list[Batch] = []  # rows that `ready` has received
        self._in_flight = np.zeros(0, np.bool_)  # by env, once a pass has begun
        self._numbers = np.zeros(self.num_envs, np.int64)  # see _vector/tracking.py
        self._first: Array
        self._own_rewards: OwnRewards | None = None
        self._rewards_beneath = own_rewards_of(envs)
        self._held: dict[int, Batch] = {}  # same-step mode: last rows that wait for their reset
        self._shown: Any = None  # each env's latest observation
        # With failures recorded: envs that cannot step on, and those whose row is to say so.
        self._broken: set[int] = set()
        self._unreported: list[int] = []

    @property
    def exhausted(self) -> bool:
        """Whether every sample of this pass has finished."""
        return self._pass is not None and self._pass.exhausted

    @property
    def results(self) -> list[EpisodeResult]:
        """The finished episodes of this pass, in dataset order."""
        return [self._results[key] for key in sorted(self._results)]

    @property
    def in_flight(self) -> Array:
        return self._in_flight.nonzero()[0]

    def state_dict(self) -> dict[str, Any]:
        """Return what it takes to resume this pass. Unfinished episodes will start again."""
        return saved_state.dump(self._seed, self._identity(), self.results, self._tries)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `reset` or `send_reset` resume a pass over the same dataset."""
        self._seed, self._results, self._tries = saved_state.load(state, self._identity())
        self._resuming, self._pass, self._in_flight[:], self._early = True, None, False, []

    def reset(self, *, seed: Seed = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Start a pass. With a `reset_mask`, start the next samples of those envs instead."""
        mask, options = arguments.split_reset_mask(options, self.num_envs)
        if mask is None or self._pass is None:
            self._begin_pass(seed, options)
        ids = list(range(self.num_envs)) if mask is None else mask.nonzero()[0].tolist()
        self._require_idle(range(self.num_envs))
        self._start(ids)
        obs, *_, infos = self._lock_step_result()
        if mask is not None:
            current = self._current()
            infos["active"] = current.running.copy()
            infos["sample_index"] = np.where(current.running, current.index, NO_SAMPLE)
            infos["sample_repeat"] = current.repeat * current.running
        return obs, infos

    def step(self, actions: Any) -> StepResult:
        """Step the envs that have a sample. The actions of the others are ignored."""
        self.send(actions)
        return self._lock_step_result()

    def send_reset(self, env_ids: EnvIds = None, seed: Seed = None, options: Any = None) -> None:
        """Start a pass. With `env_ids`, once a pass is on, start their next samples instead."""
        ids = self._checked_ids(env_ids)
        if env_ids is None or self._pass is None:
            self._begin_pass(seed, options)
        self._start(list(range(self.num_envs)) if env_ids is None else ids)

    def send(self, actions: Any, env_ids: EnvIds = None) -> None:
        """Step these envs. One that has finished starts its next sample, or else stays idle."""
        current = self._current()
        if arguments.is_id_array(env_ids) and not self._broken:
            # The usual case. The envs beneath refuse whatever else is wrong with these ids.
            can_step = (current.running > self._in_flight).take(env_ids, mode="clip")
            if np.count_nonzero(can_step) == len(env_ids):
                self._step(actions, env_ids)
                return
        ids = self._checked_ids(env_ids)
        index = np.array(ids, np.intp)
        running = current.running[index]
        checked = self._split(actions, len(ids))
        broken = running & np.isin(index, list(self._broken))
        rows = (running & ~broken).nonzero()[0]
        self._step(batch_rows.take_actions(self._action_tree, checked, rows), index[rows])
        self._report_lost(index[broken].tolist())
        self._start(index[~running].tolist())

    def recv(self, k: int | None = None, timeout: float | None = None) -> Batch:
        """Return the first `k` rows, or fewer once fewer envs have work."""
        if type(k) is not int or k < 0:
            check_count("k", k, minimum=0)
        if type(timeout) is not float or timeout < 0:
            check_timeout(timeout)
        wanted = int(np.count_nonzero(self._in_flight))
        wanted = wanted if k is None else min(k, wanted)
        batch = self._with_early(wanted, timeout) if self._early else self._rows(wanted, timeout)
        self._in_flight[batch.env_ids] = False
        self._numbers[batch.env_ids] += 1
        return batch

    def _is_ready(self, k: int) -> bool:
        """A row beneath may not be one here, so they are received now."""
        in_flight = int(np.count_nonzero(self._in_flight))
        missing = min(k, in_flight) - sum(len(each.env_ids) for each in self._early)
        if missing > 0 and len((batch := self._rows(missing, 0.0)).env_ids):
            self._early.append(batch)
            missing -= len(batch.env_ids)
        return missing <= 0 and (in_flight > 0 or k == 0 or self.exhausted)

    def _needs_in_flight(self, k: int) -> int:
        return 1

    def _rows(self, count: int, timeout: float | None) -> Batch:
        if self._mode is AutoresetMode.SAME_STEP:
            return self._receive_same_step(count, timeout)
        return self._receive(count, timeout)[0]

    def _with_early(self, count: int, timeout: float | None) -> Batch:
        if (missing := count - sum(len(each.env_ids) for each in self._early)) > 0:
            self._early.append(self._rows(missing, timeout))
        whole = batch_rows.join(self._tree, self._early)
        now, later = np.split(np.arange(len(whole.env_ids)), [count])
        self._early = [batch_rows.take(self._tree, whole, later)] if len(later) else []
        return batch_rows.take(self._tree, whole, now)

    def _fail_episode(self, env_id: int, error: Exception) -> None:
        """For `evaluate`: end an idle env's episode with its policy's error."""
        self._current().condemn(env_id, error)
        self._report_lost([env_id])

    def _take_lost_tries(self, with_running: bool = False) -> dict[Key, int]:
        return {} if self._pass is None else self._pass.take_lost_tries(with_running)

    def _row_numbers(self) -> Array:
        return self._numbers

    def _identity(self) -> saved_state.Identity:
        shard = self._shard
        size = shard.dataset_size()
        return saved_state.Identity(
            shard.rank, shard.world_size, size, self._repeats, self._max_steps
        )

    def _begin_pass(self, seed: Seed, options: Any) -> None:
        if seed is not None and not isinstance(seed, numbers.Integral):
            raise TypeError(
                f"a pass takes one integer seed, to which each index is added: {seed!r}"
            )
        if self._resuming and seed not in (None, self._seed):
            raise ValueError(f"the pass being resumed has seed={self._seed}, not {seed}")
        results = self._results if self._resuming else {}
        counts = Counter(index for index, _ in results)
        samples = self._shard.begin({each for each in counts if counts[each] == self._repeats})
        self._drain()
        self._numbers = np.resize(self._numbers, self.num_envs) + 1  # rows may have been dropped
        if self._own_rewards is not None:
            self._own_rewards.note_all(np.zeros(self.num_envs))
        if not self._resuming:
            self._seed, self._tries = None if seed is None else int(seed), {}
        episodes = _episodes(
            samples, set(results), self._repeats, self._seed, self._to_reset, dict(options or {})
        )
        finish = functools.partial(_finish, results, self._on_result)
        self._pass = Pass(
            episodes, finish, self._tries, self.num_envs, self._max_steps, self._records
        )
        self._results, self._resuming = results, False
        self._in_flight, self._held, self._shown = np.zeros(self.num_envs, np.bool_), {}, None
        self._broken, self._unreported, self._early = set(), [], []

    def _drain(self) -> None:
        """Discard what is in flight beneath, and say that we start every episode from now on."""
        while len(self.env.in_flight):
            self._discard_ready(None)
        self._send_episodes([], [])

    def _discard_ready(self, timeout: float | None = 0.0) -> None:
        try:
            self.env.recv(None, timeout)
        except ResetNeededError:
            return  # then nothing is in flight
        except Exception as error:
            if not lost_envs(error) or is_interrupt(error):
                raise
            _log.warning("A discarded result: %s", repr(error))

    def _send_episodes(self, env_ids: list[int], kwargs: list[Mapping[str, Any]]) -> None:
        episodes = arguments.Episodes(kwargs, self._records)
        self.env.send_reset(env_ids, None, episodes.as_options())
        if not episodes.has_arrived:
            raise TypeError(
                "a wrapper's send_reset has dropped the options, which carry the samples. Add to "
                "them instead, as in {**(options or {}), 'mine': 1}."
            )

    def _current(self) -> Pass:
        if self._pass is None:
            raise ResetNeededError("call reset() or send_reset() first, to start a pass")
        if self._pass.failure is not None:
            raise ResetNeededError(
                "this pass has stopped at an error. Start again with reset(), or resume with "
                "load_state_dict(state_dict()) and then reset()."
            ) from self._pass.failure
        return self._pass

    def _checked_ids(self, env_ids: EnvIds) -> list[int]:
        ids = arguments.as_env_ids(env_ids, self.num_envs)
        check_env_ids(ids, self.num_envs)
        self._require_idle(ids)
        return ids

    def _require_idle(self, env_ids: Iterable[int]) -> None:
        if self._pass is not None and (busy := [each for each in env_ids if self._in_flight[each]]):
            raise still_in_flight(busy)

    def _step(self, actions: Any, env_ids: Array) -> None:
        if len(env_ids):
            self.env.send(actions, env_ids)
            self._in_flight[env_ids] = True

    def _start(self, env_ids: list[int]) -> list[int]:
        """Reset those of these envs that have an episode or can get one, and return them."""
        current = self._current()
        current.hand_out(env_ids)
        ids = [env_id for env_id in env_ids if env_id in current.episodes]
        if ids:
            kwargs = [current.episodes[env_id].kwargs for env_id in ids]
            self._send_episodes(ids, kwargs)
            current.start(ids)
            for env_id in ids:
                self._in_flight[env_id] = True
            self._broken.difference_update(ids)
        return ids

    def _receive(self, count: int, timeout: float | None) -> tuple[Batch, list[int]]:
        """Return some rows of the env beneath, and the envs whose episodes they end."""
        current, batch = self._current(), None
        try:
            batch = self._rows_beneath(count, timeout)
            index, repeat = current.index[batch.env_ids], current.repeat[batch.env_ids]
            ended = current.account(batch, self._paid_for(batch))
            if current.failure is not None:
                raise current.failure
            _label(batch.infos, index, repeat)
        except BaseException as error:
            if batch is not None or not isinstance(error, ReentryError):
                current.failure = error
                self._in_flight[:] = False
            raise
        return batch, ended

    def _paid_for(self, batch: Batch) -> Array:
        """Return the envs' own rewards for some rows beneath, and note them for those above."""
        beneath = self._rewards_beneath
        own = batch.rewards if beneath is None else beneath.of(batch)
        if self._own_rewards is not None:
            # The reset that a held row waits for becomes part of that row.
            new = ~np.isin(batch.env_ids, list(self._held)) if self._held else slice(None)
            self._own_rewards.note(batch.env_ids[new], own[new])
        return own

    def _rows_beneath(self, count: int, timeout: float | None) -> Batch:
        """An episode that fails, where that is recorded, ends in a row like any lost episode's."""
        parts: list[Batch] = []
        while count > len(self._unreported) and not parts:
            try:
                parts.append(self.env.recv(count - len(self._unreported), timeout))
            except Exception as error:
                if not (self._records and _is_an_envs_fault(error)):
                    raise
                self._current().blame(error)
                self._broken.update(lost_envs(error))
                coming = {*self.env.in_flight.tolist(), *self._unreported}
                self._report_lost(
                    sorted(self._broken.intersection(self.in_flight.tolist()) - coming)
                )
        if self._unreported or not parts:
            ids, self._unreported = self._unreported[:count], self._unreported[count:]
            no, obs = (
                np.zeros(len(ids), np.bool_),
                batch_rows.blank_obs(self.single_observation_space, len(ids)),
            )
            infos = {"restarted": ~no, "_restarted": ~no} if ids else {}
            lost = Batch(
                np.array(ids, np.int64), obs, np.zeros(len(ids)), no, ~no, no.copy(), infos
            )
            if self._rewards_beneath is not None:
                self._rewards_beneath.note(lost.env_ids, lost.rewards)
            parts.append(lost)
        return parts[0] if len(parts) == 1 else batch_rows.join(self._tree, parts)

    def _report_lost(self, env_ids: list[int]) -> None:
        self._unreported += env_ids
        self._in_flight[env_ids] = True

    def _receive_same_step(self, count: int, timeout: float | None) -> Batch:
        deadline = deadline_of(timeout)
        parts: list[Batch] = []
        while True:
            left = None if deadline is None else max(deadline - time.monotonic(), 0.0)
            batch, ended = self._receive(count, left)
            ids = batch.env_ids.tolist()
            special = np.isin(ids, [*ended, *self._held])
            plain = (~special).nonzero()[0]
            done = [batch_rows.take(self._tree, batch, plain) if special.any() else batch]
            restarted = self._start(ended)
            for row in special.nonzero()[0]:
                single = batch_rows.take(self._tree, batch, np.array([row]))
                if ids[row] in restarted:
                    self._held[ids[row]] = single
                elif ids[row] in ended:
                    done.append(self._with_reset(single, None))
                else:
                    done.append(self._with_reset(self._held.pop(ids[row]), single))
            parts += done
            count -= sum(len(part.env_ids) for part in done)
            if count == 0 or left == 0.0:
                return batch_rows.join(self._tree, parts)

    def _with_reset(self, last: Batch, first: Batch | None) -> Batch:
        """Return an episode's last row with the next one's observation, if there is a next."""
        finals = batch_rows.single_observations(self._tree, last.obs, np.array([0]), 1)
        infos = {} if first is None else first.infos
        infos |= {"final_obs": finals, "final_info": last.infos}
        infos |= {"_final_obs": np.ones(1, np.bool_), "_final_info": np.ones(1, np.bool_)}
        infos |= {key: last.infos[key] for key in self._end_keys if key in last.infos}
        infos |= {key: last.infos[key].copy() for key in ("sample_index", "sample_repeat")}
        _label(infos, infos["sample_index"], infos["sample_repeat"])
        return dataclasses.replace(last, obs=last.obs if first is None else first.obs, infos=infos)

    def _lock_step_result(self) -> StepResult:
        batch, size = self.recv(), self.num_envs
        ids = batch.env_ids
        self._first = batch_rows.spread(batch.first, ids, size)
        self._numbers += 1  # padding is a row too
        self._numbers[ids] -= 1
        if self._own_rewards is not None:
            self._own_rewards.note_all(batch_rows.spread(self._own_rewards.of(batch), ids, size))
        if self._shown is None:
            self._shown = batch_rows.blank_obs(self.single_observation_space, size)
        places = np.arange(size)
        places[ids] = np.arange(size, size + len(ids))
        both = batch_rows.join_obs(self._tree, [self._shown, batch.obs])
        self._shown, obs = (batch_rows.take_obs(self._tree, both, places) for _ in range(2))
        infos = batch_rows.spread(batch.infos, ids, size)
        active = batch_rows.spread(np.ones(len(ids), np.bool_), ids, size)
        index, repeat = (infos.pop(key, np.zeros(size, np.int64)) for key in LABELS[:2])
        _label(infos, np.where(active, index, NO_SAMPLE), repeat)
        rewards, terminated, truncated = (
            batch_rows.spread(each, ids, size)
            for each in (batch.rewards, batch.terminated, batch.truncated)
        )
        return obs, rewards, terminated, truncated, infos


def _episodes(
    samples: Iterator[tuple[int, Any]],
    finished: set[Key],
    repeats: int,
    seed: int | None,
    to_reset: Callable[[Any], Mapping[str, Any]] | None,
    options: dict[str, Any],
) -> Iterator[Episode]:
    for index, item in samples:
        own = {"options": {**options, "sample": item}} if to_reset is None else to_reset(item)
        if not isinstance(own, Mapping):
            raise TypeError(f"to_reset must return keyword arguments for reset, not {own!r}")
        kwargs = dict(own) if seed is None else {"seed": seed + index, **own}
        for repeat in range(repeats):
            if (index, repeat) in finished:
                continue
            if repeat and isinstance(first := kwargs.get("seed"), numbers.Integral):
                state = np.random.SeedSequence([abs(int(first)), repeat]).generate_state(1)
                yield Episode((index, repeat), kwargs | {"seed": int(state[0] >> 1)})
            else:
                yield Episode((index, repeat), kwargs)


def _finish(results: dict[Key, EpisodeResult], on_result: Any, result: EpisodeResult) -> None:
    results[result.index, result.repeat] = result
    if on_result is not None:
        on_result(result)


def _is_an_envs_fault(error: Exception) -> bool:
    """Return whether an error blames some envs, and leaves the pool able to go on."""
    fatal = isinstance(error, WorkerDiedError) and not was_restarted(error)
    return "env_ids" in vars(error) and not (fatal or is_interrupt(error))


def _label(infos: dict[str, Any], index: Array, repeat: Array) -> None:
    everyone = index >= NO_SAMPLE
    for key, ours in zip(LABELS, (index, repeat, index != NO_SAMPLE), strict=True):
        if key in infos and not _agrees(infos, key, ours):
            raise BadValueError(
                f"infos[{key!r}] is taken: FiniteEpisodes sets it, but the envs give their own"
            )
        infos[key], infos["_" + key] = ours, everyone.copy()


def _agrees(infos: dict[str, Any], key: str, ours: Array) -> bool:
    given = infos.get("_" + key, slice(None))
    return type(infos[key]) is np.ndarray and infos[key][given].tolist() == ours[given].tolist()
