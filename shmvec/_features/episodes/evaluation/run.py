"""One evaluation: its stack of wrappers, and the steps that both of its loops take."""

from __future__ import annotations

import contextlib
import dataclasses
import numbers
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from shmvec._base import leaves as batch_rows
from shmvec._base.arguments import ActionSplitter
from shmvec._base.batch import Batch
from shmvec._base.checks import check_count
from shmvec._base.errors import ShmvecError, add_note
from shmvec._base.trees import Array, Tree
from shmvec._engine.pool.pool import Pool
from shmvec._features.episodes.evaluation.book import Book
from shmvec._features.episodes.evaluation.digests import CheckedPass
from shmvec._features.episodes.evaluation.episode_steps import EpisodeSteps
from shmvec._features.episodes.evaluation.labels import Beneath, restore_own
from shmvec._features.episodes.evaluation.log import Log
from shmvec._features.episodes.finite import FiniteEpisodes
from shmvec._features.episodes.passes import EpisodeResult
from shmvec._features.normalize.wrappers import Normalizer
from shmvec._vector.wrapper import layers


class Arguments(NamedTuple):
    """Those of `evaluate`."""

    envs: VectorEnv[Any, Any, Any]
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
        self._beneath = Beneath(given.envs)
        self.book = Book(given.on_result, self._beneath.moved)
        self.finite = FiniteEpisodes(
            self._beneath,
            given.dataset,
            to_reset=given.to_reset,
            rank=given.rank,
            world_size=given.world_size,
            repeats=given.repeats,
            max_steps=given.max_steps,
            on_failure=given.on_failure,
            on_result=self.book.fresh.append,
        )
        self._steps = EpisodeSteps(self.finite) if given.keep_steps else None
        self.envs: Any = self.finite if self._steps is None else self._steps
        self.pool: Pool = self.envs.unwrapped._pool
        self.tree = Tree(self.envs.single_observation_space)
        self._split = ActionSplitter(self.envs.single_action_space)
        self._has_begun = False

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        given, book = self._given, self.book
        with contextlib.ExitStack() as stack:
            if given.log is not None:
                log = Log(given.log, given.seed, self.finite._identity())
                self._resume(stack.enter_context(contextlib.closing(log)))
            size = self.finite._identity().size
            total = size and len(range(given.rank, size, given.world_size)) * given.repeats
            try:
                stack.enter_context(_frozen(given.envs))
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
        self.envs.send_reset(seed=self._given.seed)
        self._has_begun = True

    def take(self, batch: Batch) -> tuple[Batch, Array]:
        """Enter the episodes that these rows end. Return the other rows, and the ended envs."""
        ended = batch_rows.as_numpy(batch.terminated | batch.truncated)
        over = batch.env_ids[ended]
        if not len(over):
            return batch, over
        self.book.enter_fresh({} if self._steps is None else self._steps.end(batch, ended))
        self.book.publish()
        if (lost := self.finite._take_lost_tries()) and self.book.log is not None:
            self.book.log.note_tries(lost)
        return self.rows_of(batch, (~ended).nonzero()[0]), over

    def rows_of(self, batch: Batch, rows: Array) -> Batch:
        if self._given.policy_input == "batch":
            return batch_rows.take(self.tree, batch, rows)
        obs, unread = batch_rows.take_obs(self.tree, batch.obs, rows), rows
        return Batch(batch.env_ids[rows], obs, unread, unread, unread, unread, {})

    def for_policy(self, batch: Batch) -> object:
        if self._given.policy_input == "obs":
            return batch.obs
        restore_own(batch.infos, self._beneath.moved & {"active"})  # ours says nothing here
        return dataclasses.replace(batch, env_ids=batch.env_ids.copy())

    def check_actions(self, actions: object, count: int) -> None:
        try:
            if type(actions) is not np.ndarray or actions.shape[:1] != (count,):
                self._split(actions, count)
        except (TypeError, ValueError) as error:
            message = f"the policy must return one action for each of its {count} rows"
            raise type(error)(f"{message}: {error}") from None

    def _resume(self, log: Log) -> None:
        finite, book = self.finite, self.book
        book.resume(log, self._steps)
        counts = Counter(index for index, _ in book.results)
        finished = {index for index in counts if counts[index] == self._given.repeats}
        checked = CheckedPass(finite._shard, finished, log.found.digests, log.path)
        finite._shard, book.digests = checked, checked.digests  # type: ignore[assignment]
        done: list[object] = [vars(x) | {"info": {}, "steps": None} for x in book.results.values()]
        tries = [[*key, n] for key, n in log.tries().items() if key not in book.results]
        state = {"seed": self._given.seed, "results": done, "tries": tries}
        finite.load_state_dict(finite.state_dict() | state)

    def _salvage(self, error: BaseException) -> None:
        book = self.book
        book.enter_fresh({})
        vars(error)["results"] = results = book.in_order()
        add_note(error, f"The {len(results)} finished episodes are in this exception's `results`.")
        try:
            book.publish(tells=False)
            if book.log is not None and self._has_begun:
                book.log.note_tries(self.finite._take_lost_tries(with_running=True))
        except (OSError, ShmvecError) as second:
            add_note(error, f"The log lacks some of them: {second}")

    def _hand_back(self, are_over: bool) -> None:
        """A later step may only go to an env whose episode is over and whose autoreset is due."""
        resets_itself = self._beneath._mode is AutoresetMode.NEXT_STEP and not self._given.max_steps
        with contextlib.suppress(ShmvecError):  # the pool may be closed or dead
            self.pool.end_episodes(self._has_begun and not (are_over and resets_itself))


def _checked(given: Arguments) -> Arguments:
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


@contextlib.contextmanager
def _frozen(envs: VectorEnv[Any, Any, Any]) -> Iterator[None]:
    thawed = [each for each in layers(envs) if isinstance(each, Normalizer) and not each.frozen]
    try:
        for each in thawed:
            each.frozen = True
        yield
    finally:
        for each in thawed:
            each.frozen = False
