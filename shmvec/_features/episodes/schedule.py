"""`Schedule`: start each env on the next sample, and account for its episode."""

from __future__ import annotations

import functools
import logging
import numbers
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from shmvec._base.arguments import ActionSplitter, Options, Seed
from shmvec._base.checks import check_count
from shmvec._base.errors import (
    ReentryError,
    ResetNeededError,
    WorkerDiedError,
    is_interrupt,
    lost_envs,
    was_restarted,
)
from shmvec._base.leaves import blank_obs
from shmvec._base.objects import pickling
from shmvec._base.rows import Rows, join
from shmvec._base.source import Keywords, Resets, Terms
from shmvec._base.trees import Array, Tree
from shmvec._features.episodes import state as saved_state
from shmvec._features.episodes.dataset import Shard
from shmvec._features.episodes.groups import Groups
from shmvec._features.episodes.passes import Episode, Pass
from shmvec._features.episodes.result import EpisodeResult, Key
from shmvec._features.episodes.true_scores import require_true_scores
from shmvec._vector.bridge import source_of
from shmvec._vector.face import Envs
from shmvec._vector.wrapper import require_single_rows

_log = logging.getLogger("shmvec")
_ToReset: TypeAlias = Callable[[int, object], Keywords]  # of a sample's index, and the sample


class Rules(NamedTuple):
    """The arguments of `FiniteEpisodes`, and one that only `evaluate` has."""

    to_reset: Callable[[Any], Keywords] | None
    rank: int
    world_size: int
    repeats: int
    max_steps: int | None
    on_failure: str
    on_result: Callable[[EpisodeResult], None] | None
    group_by: Callable[[Any], object] | None = None


class Schedule:
    """The end of an episode and the next one's start are two rows.

    It trusts its caller to name only idle envs, and to step only those whose episode is running.
    `keys` has the sample and the repeat with which each env was last started.
    """

    def __init__(self, envs: Envs, dataset: object, rules: Rules) -> None:
        self.beneath = source_of(envs)
        self.spec = self.beneath.spec
        if (obstacle := self.spec.first_k_obstacle or self.spec.reset_obstacle) is not None:
            raise TypeError(
                "FiniteEpisodes and evaluate must reset and step single envs, which "
                f"{obstacle} cannot. Give them a shmvec.AsyncVectorEnv, beneath only "
                "shmvec's wrappers."
            )
        require_single_rows(envs, "FiniteEpisodes")
        if self.spec.gives_fewer:
            raise ValueError("these envs already follow a dataset, through another FiniteEpisodes")
        _check(rules)
        require_true_scores(envs)
        self.shard, self._rules = Shard(dataset, rules.rank, rules.world_size), rules
        own = rules.to_reset
        self.to_reset: _ToReset | None = None if own is None else lambda _index, item: own(item)
        self._terms = Terms(autoreset=False, restart=rules.on_failure == "raise")
        self._space = envs.single_observation_space
        self.tree, self.split = Tree(self._space), ActionSplitter(envs.single_action_space)
        self.ongoing: Pass | None = None
        self._seed: int | None = None
        self._results: dict[Key, EpisodeResult] = {}
        self._tries: dict[Key, int] = {}  # of unfinished episodes, without the one under way
        self._resuming = False
        self._in_flight = np.zeros(0, np.bool_)  # by env, once a pass has begun
        # With failures recorded: envs that cannot step on, and those whose row is to say so.
        self._broken: set[int] = set()
        self._unreported: list[int] = []

    @property
    def is_exhausted(self) -> bool:
        return self.ongoing is not None and self.ongoing.exhausted

    def results(self) -> list[EpisodeResult]:
        return [self._results[key] for key in sorted(self._results)]

    def identity(self) -> saved_state.Identity:
        shard, limit = self.shard, self._rules.max_steps
        sizes = shard.dataset_size(), int(self._rules.repeats), limit and int(limit)
        return saved_state.Identity(shard.rank, shard.world_size, *sizes)

    def state_dict(self) -> dict[str, Any]:
        return saved_state.dump(self._seed, self.identity(), self.results(), self._tries)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._seed, self._results, self._tries = saved_state.load(state, self.identity())
        self._resuming, self.ongoing, self._in_flight[:] = True, None, False

    def count_in_flight(self) -> int:
        return int(np.count_nonzero(self._in_flight))

    def start(self, env_ids: list[int]) -> list[int]:
        """Reset those of these envs that have an episode or can get one, and return them."""
        current = self._current()
        current.hand_out(env_ids)
        ids = [env_id for env_id in env_ids if env_id in current.episodes]
        if ids:
            each = [current.episodes[env_id].kwargs for env_id in ids]
            self.beneath.send_reset(Resets(each=each), ids, self._terms)
            current.start(ids)
            for env_id in ids:
                self._in_flight[env_id] = True
                self.keys[0, env_id], self.keys[1, env_id] = current.episodes[env_id].key
            self._broken.difference_update(ids)
        return ids

    def advance(self, actions: object, env_ids: Array) -> None:
        """Step these envs. One that cannot step on gets a row that says so."""
        lost = [x for x in env_ids.tolist() if x in self._broken] if self._broken else None
        if lost:
            (at,) = np.isin(env_ids, lost, invert=True).nonzero()
            actions, env_ids = self.split.take(actions, len(env_ids), at), env_ids[at]
        if len(env_ids):
            self.beneath.send(actions, env_ids, self._terms)
            self._in_flight[env_ids] = True
        if lost:
            self._report_lost(lost)

    def receive(self, count: int, timeout: float | None) -> tuple[Rows, list[int]]:
        """Return so many of the rows in flight, or fewer at the timeout, and the ended envs."""
        rows, ended = self._receive(count, timeout)
        self._in_flight[rows.env_ids] = False
        return rows, ended

    def fail_episode(self, env_id: int, error: Exception) -> None:
        """End an idle env's episode with its policy's error."""
        self._current().condemn(env_id, error)
        self._report_lost([env_id])

    def discard_ready(self, timeout: float | None) -> None:
        """Drop rows beneath that are of no pass."""
        try:
            self.beneath.take(None, timeout)
        except ResetNeededError:
            return  # then nothing is in flight
        except Exception as error:
            if not lost_envs(error) or is_interrupt(error):
                raise
            _log.warning("A discarded result: %s", repr(error))

    def begin_pass(self, seed: Seed, options: Options) -> None:
        if seed is not None and not isinstance(seed, numbers.Integral):
            raise TypeError(
                f"a pass takes one integer seed, to which each index is added: {seed!r}"
            )
        if self._resuming and seed not in (None, self._seed):
            raise ValueError(f"the pass being resumed has seed={self._seed}, not {seed}")
        results = self._results if self._resuming else {}
        counts = Counter(index for index, _ in results)
        rules, (*_, repeats, max_steps) = self._rules, self.identity()
        samples = self.shard.begin({each for each in counts if counts[each] == repeats})
        while len(self.beneath.in_flight()):
            self.discard_ready(None)
        self.beneath.send_reset(Resets(each=[]), [], self._terms)  # a model then has its real rows
        size = len(self.beneath.row_counts)
        if not self._resuming:
            self._seed, self._tries = None if seed is None else int(seed), {}
        finished, pass_seed, common = set(results), self._seed, dict(options or {})
        to_reset = self.to_reset
        may_change = to_reset is not None or self.shard.makes_samples

        def episodes_of(some: Iterator[tuple[int, Any]]) -> Iterator[Episode]:
            return _episodes(some, finished, repeats, pass_seed, to_reset, common, may_change)

        next_for: Callable[[int], Episode | None]
        if rules.group_by is None:
            next_for = functools.partial(_next_in_order, episodes_of(samples))
        else:
            groups = Groups(samples, rules.group_by, episodes_of, lambda x: repeats - counts[x])
            next_for = groups.next_for
        finish = functools.partial(_finish, results, rules.on_result)
        self.ongoing = Pass(next_for, finish, self._tries, size, max_steps, not self._terms.restart)
        self._results, self._resuming = results, False
        self._in_flight, self.keys = np.zeros(size, np.bool_), np.zeros((2, size), np.int64)
        self._broken, self._unreported = set(), []

    def _current(self) -> Pass:
        if self.ongoing is None:
            raise ResetNeededError("call reset() or send_reset() first, to start a pass")
        if self.ongoing.failure is not None:
            raise ResetNeededError(
                "this pass has stopped at an error. Start again with reset(), or resume with "
                "load_state_dict(state_dict()) and then reset()."
            ) from self.ongoing.failure
        return self.ongoing

    def _receive(self, count: int, timeout: float | None) -> tuple[Rows, list[int]]:
        """Return some rows from beneath, and the envs whose episodes they end."""
        current, rows = self._current(), None
        try:
            rows = self._rows_beneath(count, timeout)
            ended = current.account(rows)
            if current.failure is not None:
                raise current.failure
            self._on_rows(rows, ended)
        except BaseException as error:
            if rows is not None or not isinstance(error, ReentryError):
                current.failure = error
                self._in_flight[:] = False
            raise
        return rows, ended

    def _on_rows(self, rows: Rows, ended: list[int]) -> None:
        """Nothing here: `evaluate` logs its results before the dataset can stall or fail."""

    def _rows_beneath(self, count: int, timeout: float | None) -> Rows:
        """An episode that fails, where that is recorded, ends in a row like any lost episode's."""
        parts: list[Rows] = []
        while count > len(self._unreported) and not parts:
            try:
                parts.append(self.beneath.take(count - len(self._unreported), timeout))
            except Exception as error:
                if self._terms.restart or not _is_an_envs_fault(error):
                    raise
                self._current().blame(error)
                self._broken.update(lost_envs(error))
                coming = {*self.beneath.in_flight().tolist(), *self._unreported}
                awaited = self._in_flight.nonzero()[0].tolist()
                self._report_lost(sorted(self._broken.intersection(awaited) - coming))
        if self._unreported or not parts:
            ids, self._unreported = self._unreported[:count], self._unreported[count:]
            lost = Rows.of_reset(np.array(ids, np.int64), blank_obs(self._space, len(ids)), {})
            lost.first, lost.truncated = lost.truncated, lost.first
            lost.restarted = lost.truncated.copy()
            parts.append(lost)
        return parts[0] if len(parts) == 1 else join(self.tree, parts)

    def _report_lost(self, env_ids: list[int]) -> None:
        self._unreported += env_ids
        self._in_flight[env_ids] = True


def _check(rules: Rules) -> None:
    for name in ("to_reset", "on_result", "group_by"):
        if (function := getattr(rules, name)) is not None and not callable(function):
            raise TypeError(f"{name} must be a function, not {function!r}")
    check_count("repeats", "None" if rules.repeats is None else rules.repeats, minimum=1)
    check_count("max_steps", rules.max_steps, minimum=1)
    if rules.on_failure not in ("raise", "record"):
        raise ValueError(f"on_failure must be 'raise' or 'record', not {rules.on_failure!r}")


def _episodes(
    samples: Iterator[tuple[int, Any]],
    finished: set[Key],
    repeats: int,
    seed: int | None,
    to_reset: _ToReset | None,
    options: dict[str, Any],
    may_change: bool,
) -> Iterator[Episode]:
    for index, item in samples:
        own = to_reset(index, item) if to_reset else {"options": {**options, "sample": item}}
        if not isinstance(own, Mapping):
            raise TypeError(f"to_reset must return keyword arguments for reset, not {own!r}")
        own = as_they_are(own) if may_change else own
        kwargs = dict(own) if seed is None else {"seed": seed + index, **own}
        for repeat in range(repeats):
            if (index, repeat) in finished:
                continue
            if repeat and isinstance(first := kwargs.get("seed"), numbers.Integral):
                state = np.random.SeedSequence([abs(int(first)), repeat]).generate_state(1)
                yield Episode((index, repeat), kwargs | {"seed": int(state[0] >> 1)})
            else:
                yield Episode((index, repeat), kwargs)


def as_they_are(arguments: Keywords) -> Keywords:
    """Copy them: before they are sent, the user's code may refill them for the next sample."""
    if not isinstance(arguments, Mapping) or not arguments:
        return arguments
    try:
        copied: Keywords = pickling.loads(pickling.dumps(dict(arguments), "", to_caller=True))
    except Exception as error:
        if is_interrupt(error):
            raise
        return arguments  # a wrapper may take what does not pickle, or else the pool names it
    return copied


def _next_in_order(episodes: Iterator[Episode], _env_id: int) -> Episode | None:
    return next(episodes, None)


def _finish(
    results: dict[Key, EpisodeResult],
    on_result: Callable[[EpisodeResult], None] | None,
    result: EpisodeResult,
) -> None:
    results[result.index, result.repeat] = result
    if on_result is not None:
        on_result(result)


def _is_an_envs_fault(error: Exception) -> bool:
    """Return whether an error blames some envs, and leaves the pool able to go on."""
    fatal = isinstance(error, WorkerDiedError) and not was_restarted(error)
    return "env_ids" in vars(error) and not (fatal or is_interrupt(error))
