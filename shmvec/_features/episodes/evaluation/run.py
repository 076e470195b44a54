"""One evaluation: its schedule, and the steps that both of its loops take."""

from __future__ import annotations

import contextlib
import dataclasses
import numbers
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, cast

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from shmvec._base.arguments import plain_actions
from shmvec._base.checks import check_count
from shmvec._base.errors import ShmvecError, add_note
from shmvec._base.leaves import take_obs
from shmvec._base.rows import Rows
from shmvec._base.trees import Array
from shmvec._features.episodes.evaluation.book import Book
from shmvec._features.episodes.evaluation.digests import CheckedPass
from shmvec._features.episodes.evaluation.episode_steps import EpisodeSteps
from shmvec._features.episodes.evaluation.log import Log
from shmvec._features.episodes.finite import LABELS, label
from shmvec._features.episodes.result import EpisodeResult
from shmvec._features.episodes.schedule import Rules, Schedule
from shmvec._vector.face import Envs
from shmvec._vector.members import Members, members_of


class Arguments(NamedTuple):
    """Those of `evaluate`."""

    envs: Envs
    policy: Callable[[Any], Any]
    dataset: Any
    seed: int | None
    to_reset: Callable[[Any], Mapping[str, Any]] | None
    progress: bool | None
    policy_input: str
    repeats: int
    max_steps: int | None
    on_failure: str
    keep_steps: bool
    log: str | os.PathLike[str] | None
    on_result: Callable[[EpisodeResult], object] | None
    rank: int
    world_size: int


class Run:
    def __init__(self, given: Arguments) -> None:
        self._given = given = _checked(given)
        self.policy, self.records = given.policy, given.on_failure == "record"
        self.book, envs = Book(given.on_result), given.envs
        rules = Rules(
            *(given.to_reset, given.rank, given.world_size, given.repeats, given.max_steps),
            *(given.on_failure, self.book.fresh.append),
        )
        self.schedule = Schedule(envs, given.dataset, rules)
        self._converts_actions = any(x.converts_actions for x in self.schedule.spec.stages)
        self._steps = None
        if given.keep_steps:
            self._steps = EpisodeSteps(envs.single_observation_space, envs.single_action_space)
        self.pool = cast(Members, members_of(envs)).pool
        self._has_begun, self.size = False, 0

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        given, book = self._given, self.book
        with contextlib.ExitStack() as stack:
            if given.log is not None:
                log = Log(given.log, given.seed, self.schedule.identity())
                self._resume(stack.enter_context(contextlib.closing(log)))
            size = self.schedule.identity().size
            total = size and len(range(given.rank, size, given.world_size)) * given.repeats
            try:
                for stage in self.schedule.spec.stages:
                    stack.enter_context(stage.inner.frozen())
                stack.enter_context(book.progress_bar(given.progress, total))
                yield
                if book.log is not None:
                    book.log.finish()
            except BaseException as error:
                self._salvage(error)
                self._hand_back(are_over=False)
                raise
        self._hand_back(are_over=all(x.terminated or x.truncated for x in book.results.values()))
        book.warn()

    def begin(self) -> None:
        self.schedule.begin_pass(self._given.seed, None)
        self.size = len(self.schedule.beneath.row_counts)  # a model's is known only now
        if self._steps is not None:
            self._steps.resize(self.size)
        self.schedule.start(list(range(self.size)))
        self._has_begun = True

    def send(self, actions: object, env_ids: Array) -> None:
        if self._steps is None:
            self.schedule.advance(actions, env_ids)
        else:
            self.schedule.advance(self._steps.on_actions(actions, env_ids), env_ids)
            self._steps.on_sent(env_ids)

    def take(self, count: int, timeout: float | None) -> tuple[Rows, list[int]]:
        """Enter the episodes that some rows end. Return the other rows, and the ended envs."""
        rows, over = self.schedule.receive(count, timeout)
        if self._steps is not None:
            self._steps.on_rows(rows)
        if not over:
            return rows, over
        keys = self._steps and map(tuple, self.schedule.keys[:, over].T.tolist())
        self.book.enter_fresh(self._steps.end(np.array(over), keys) if self._steps and keys else {})
        self.book.publish()
        self._log_lost_tries(with_running=False)
        return self.rows_of(rows, (~rows.ended()).nonzero()[0]), over

    def rows_of(self, rows: Rows, at: Array) -> Rows:
        if self._given.policy_input == "batch":
            return rows.take(self.schedule.tree, at)
        obs, unread = rows.obs, at
        obs = obs.take(at, 0) if type(obs) is np.ndarray else take_obs(self.schedule.tree, obs, at)
        return Rows(rows.env_ids[at], obs, unread, unread, unread, unread, {})

    def checked(self, actions: object, count: int) -> object:
        """Return a policy's actions as the envs are to get them."""
        return plain_actions(self.schedule.split, actions, count, self._converts_actions)

    def for_policy(self, rows: Rows) -> object:
        if self._given.policy_input == "obs":
            return rows.obs
        batch, labels = rows.as_batch(), dict[str, Any]()
        label(labels, *self.schedule.keys[:, rows.env_ids])
        own = {
            f"{mask}env_{key}" if key != "active" else mask + key: batch.infos[mask + key]
            for key in batch.infos.keys() & LABELS
            for mask in ("", "_")
            if mask + key in batch.infos
        }  # our "active" says nothing here
        return dataclasses.replace(
            batch, env_ids=rows.env_ids.copy(), infos=batch.infos | labels | own
        )

    def _log_lost_tries(self, with_running: bool) -> None:
        ongoing = self.schedule.ongoing
        if ongoing and self.book.log is not None:
            self.book.log.note_tries(ongoing.take_lost_tries(with_running))

    def _resume(self, log: Log) -> None:
        schedule, book = self.schedule, self.book
        book.resume(log, self._steps)
        counts = Counter(index for index, _ in book.results)
        finished = {index for index in counts if counts[index] == self._given.repeats}
        checked = CheckedPass(schedule.shard, finished, log.found.digests, log.path)
        schedule.shard, book.digests = checked, checked.digests  # type: ignore[assignment]
        done: list[object] = [vars(x) | {"info": {}, "steps": None} for x in book.results.values()]
        tries = [[*key, n] for key, n in log.tries().items() if key not in book.results]
        state = {"seed": self._given.seed, "results": done, "tries": tries}
        schedule.load_state_dict(schedule.state_dict() | state)

    def _salvage(self, error: BaseException) -> None:
        book = self.book
        book.enter_fresh({})
        vars(error)["results"] = results = book.in_order()
        add_note(error, f"The {len(results)} finished episodes are in this exception's `results`.")
        try:
            book.publish(tells=False)
            if self._has_begun:
                self._log_lost_tries(with_running=True)
        except (OSError, ShmvecError) as second:
            add_note(error, f"The log lacks some of them: {second}")

    def _hand_back(self, are_over: bool) -> None:
        """A later step may only go to an env whose episode is over and whose autoreset is due."""
        mode = self.schedule.spec.autoreset
        is_due = mode is AutoresetMode.NEXT_STEP and not self._given.max_steps
        if self._has_begun and not (are_over and is_due):
            with contextlib.suppress(ShmvecError):  # the pool may be closed or dead
                ids = range(self.pool.num_envs)
                self.pool.adopt(ids, [{"needs_reset": "was evaluated"}] * len(ids))


def _checked(given: Arguments) -> Arguments:
    if not isinstance(given.envs, VectorEnv):
        raise TypeError(f"evaluate takes a shmvec vector env, not {given.envs!r}")
    if not callable(given.policy):
        raise TypeError(
            f"policy must be a function from observations to actions, not {given.policy!r}"
        )
    if given.on_result is not None and not callable(given.on_result):
        raise TypeError(f"on_result must be a function, not {given.on_result!r}")
    if given.policy_input not in ("obs", "batch"):
        raise ValueError(f"policy_input must be 'obs' or 'batch', not {given.policy_input!r}")
    if given.seed is not None and not isinstance(given.seed, numbers.Integral):
        raise TypeError(f"seed must be one integer, to which each index is added: {given.seed!r}")
    if isinstance(given.dataset, numbers.Integral):
        check_count("the number of episodes", given.dataset, minimum=0)
        to_reset = given.to_reset or (lambda _: {})
        dataset = range(int(given.dataset))
        given = given._replace(dataset=dataset, seed=given.seed or 0, to_reset=to_reset)
    return given._replace(seed=None if given.seed is None else int(given.seed))
