"""One evaluation: its schedule, and the steps that both of its loops take."""

from __future__ import annotations

import contextlib
import numbers
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, cast

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from shmvec._base.checks import check_count
from shmvec._base.errors import ReentryError, ShmvecError, add_note
from shmvec._base.policies import Policy
from shmvec._base.rows import Rows
from shmvec._base.trees import Array
from shmvec._features.episodes.evaluation.book import Book
from shmvec._features.episodes.evaluation.episode_steps import EpisodeSteps
from shmvec._features.episodes.evaluation.log.resume import Asked, resumed
from shmvec._features.episodes.evaluation.player import Player
from shmvec._features.episodes.result import EpisodeResult
from shmvec._features.episodes.schedule import Rules, Schedule
from shmvec._vector.face import Envs
from shmvec._vector.members import Members, members_of

_in_use: set[int] = set()  # pools; two evaluations would take each other's rows


class Arguments(NamedTuple):
    """Those of `evaluate`."""

    envs: Envs
    policy: Policy
    dataset: Any
    seed: int | None
    to_reset: Callable[[Any], Mapping[str, Any]] | None
    progress: bool | None
    policy_input: str
    memory: object
    chunk: int | None
    group_by: Callable[[Any], object] | None
    repeats: int
    max_steps: int | None
    on_failure: str
    keep_steps: bool
    log: str | os.PathLike[str] | None
    tag: object
    on_result: Callable[[EpisodeResult], object] | None
    rank: int
    world_size: int


class Run:
    def __init__(self, given: Arguments) -> None:
        self._given = given = _checked(given)
        self.records = given.on_failure == "record"
        self.book, envs = Book(given.on_result), given.envs
        rules = Rules(
            *(given.to_reset, given.rank, given.world_size, given.repeats, given.max_steps),
            *(given.on_failure, self.book.fresh.append, given.group_by),
        )
        self.schedule = Schedule(envs, given.dataset, rules)
        self.player = Player(
            self.schedule, given.policy, given.policy_input == "batch", given.memory, given.chunk
        )
        self._steps = None
        if given.keep_steps:
            self._steps = EpisodeSteps(envs.single_observation_space, envs.single_action_space)
        self.pool = cast(Members, members_of(envs)).pool
        self._has_begun, self.size = False, 0
        self._require_free_envs()

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        given, book = self._given, self.book
        self._require_free_envs()
        with contextlib.ExitStack() as stack:
            stack.callback(_in_use.discard, id(self.pool))
            _in_use.add(id(self.pool))
            if given.log is not None:
                trees = None if self._steps is None else self._steps.trees
                call = given.seed, given.chunk and int(given.chunk), given.tag, given.to_reset
                asked = Asked(given.log, given.envs, *call, given.group_by is not None, trees)
                book.resume(stack.enter_context(resumed(asked, self.schedule, self.pool)))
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
        self.player.resize(self.size)
        if self._steps is not None:
            self._steps.resize(self.size)
        self.start(list(range(self.size)))
        self._has_begun = True

    def start(self, env_ids: list[int]) -> None:
        """Begin these envs' next episodes, or their lost ones again."""
        self.schedule.start(env_ids)
        self.player.forget(env_ids)

    def note_answer(self, answer: object, env_ids: Array) -> object:
        """Check and keep what the policy has returned, and return the actions to send now."""
        actions, extras = self.player.note(answer, env_ids)
        if self._steps is not None:
            self._steps.note_extras(extras, env_ids)
        return actions

    def follow_chunks(self, rows: Rows) -> Rows:
        """Step the envs that have some of a chunk left, and return the other rows."""
        if (chunks := self.player.chunks) is None:
            return rows
        has_more = chunks.note_rows(rows.env_ids)
        if len(env_ids := rows.env_ids[has_more]):
            self.send(chunks.next_actions(env_ids), env_ids)
        return self.player.rows_of(rows, (~has_more).nonzero()[0])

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
        return self.player.rows_of(rows, (~rows.ended()).nonzero()[0]), over

    def _require_free_envs(self) -> None:
        if id(self.pool) in _in_use:
            raise ReentryError("another evaluation is running on these envs. Give each its own.")

    def _log_lost_tries(self, with_running: bool) -> None:
        ongoing = self.schedule.ongoing
        if ongoing and self.book.log is not None:
            self.book.log.note_tries(ongoing.take_lost_tries(with_running))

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
    check_count("chunk", given.chunk, minimum=1)
    if given.seed is not None and not isinstance(given.seed, numbers.Integral):
        raise TypeError(f"seed must be one integer, to which each index is added: {given.seed!r}")
    if isinstance(given.dataset, numbers.Integral):
        check_count("the number of episodes", given.dataset, minimum=0)
        to_reset = given.to_reset or (lambda _: {})
        dataset = range(int(given.dataset))
        given = given._replace(dataset=dataset, seed=given.seed or 0, to_reset=to_reset)
    return given._replace(seed=None if given.seed is None else int(given.seed))
