"""`evaluate`: a policy over a dataset, in one call."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import math
import numbers
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from shmvec._data.failures import add_note
from shmvec._data.trees import Tree
from shmvec._episodes import state as saved_state
from shmvec._episodes.dataset import size_of
from shmvec._episodes.passes import EpisodeResult, Key
from shmvec._evaluate.episode_steps import EpisodeSteps
from shmvec._evaluate.log import Log
from shmvec._pool.options import check_count
from shmvec._vector import batch_rows
from shmvec._vector.arguments import ActionSplitter
from shmvec._vector.batch import Batch
from shmvec.wrappers._base import Wrapper, layers
from shmvec.wrappers._finite import LABELS, FiniteEpisodes
from shmvec.wrappers._normalize import Normalizer
from shmvec.wrappers._transitions import RecordTransitions

_logger = logging.getLogger("shmvec")
_QUICK_POLICY_SECONDS = 0.0002
_GATHER_SECONDS = 0.003
_ASIDE = {label: f"env_{label}" for label in LABELS}


def evaluate(
    envs: VectorEnv[Any, Any, Any],
    policy: Callable[[Any], Any],
    dataset: Any,
    *,
    seed: int | None = None,
    to_reset: Callable[[Any], Mapping[str, Any]] | None = None,
    progress: bool | None = None,
    policy_input: str = "obs",
    repeats: int = 1,
    max_steps: int | None = None,
    on_failure: str = "raise",
    keep_steps: bool = False,
    log: str | os.PathLike[str] | None = None,
) -> list[EpisodeResult]:
    """Run each sample's episodes, and return the results by index and then repeat.

    Normalisation wrappers are frozen meanwhile. If anything raises, the episodes finished so far
    are in the exception's `results` attribute.

    Args:
        envs: A shmvec vector env. It stays open, and needs a `reset` before further use.
        policy: Maps a batch of observations, of any size, to a batch of actions.
        dataset: As for `FiniteEpisodes`, or a number of episodes. Those get no options, and their
            seeds start at `seed`, or at 0.
        seed: Sample i is first reset with `seed + i`.
        progress: Whether to show a progress bar. By default, only on a terminal.
        policy_input: "obs", or "batch" to give the policy a `Batch`, with `env_ids`, `first`, and
            infos that hold "sample_index" and "sample_repeat".
        to_reset, repeats, max_steps, on_failure: As for `FiniteEpisodes`.
        keep_steps: Whether each result's `steps` holds its `Transitions`.
        log: A JSON Lines file to which each result is appended. A later call with the same file
            runs only the episodes that are missing from it, or that failed.
    """
    if not callable(policy):
        raise TypeError(f"policy must be a function from observations to actions, not {policy!r}")
    if policy_input not in ("obs", "batch"):
        raise ValueError(f"policy_input must be 'obs' or 'batch', not {policy_input!r}")
    if seed is not None and not isinstance(seed, numbers.Integral):
        raise TypeError(f"seed must be one integer, to which each index is added: {seed!r}")
    if isinstance(dataset, numbers.Integral):
        check_count("the number of episodes", dataset, minimum=0)
        dataset, seed, to_reset = range(int(dataset)), seed or 0, to_reset or (lambda _: {})
    seed, size, book = None if seed is None else int(seed), size_of(dataset), _Book()
    beneath = _Beneath(envs)
    finite = FiniteEpisodes(
        beneath,
        dataset,
        to_reset=to_reset,
        repeats=repeats,
        max_steps=max_steps,
        on_failure=on_failure,
        on_result=book.fresh.append,
    )
    top: Any = RecordTransitions(finite) if keep_steps else finite
    book.steps, book.moved = EpisodeSteps(top) if keep_steps else None, beneath.moved
    with contextlib.ExitStack() as stack:
        if log is not None:
            identity = saved_state.Identity(0, 1, size, int(repeats), max_steps and int(max_steps))
            book.resume(stack.enter_context(contextlib.closing(Log(log, seed, identity))))
            done: list[Any] = [
                vars(each) | {"info": {}, "steps": None} for each in book.results.values()
            ]
            finite.load_state_dict(finite.state_dict() | {"seed": seed, "results": done})
        try:
            stack.enter_context(_frozen(envs))
            show = stack.enter_context(_progress_bar(progress, size and size * repeats, book))
            _run(top, policy, policy_input == "batch", seed, book, show)
        except BaseException as error:
            book.enter_fresh({})
            vars(error)["results"] = results = book.in_order()
            add_note(
                error, f"The {len(results)} finished episodes are in this exception's `results`."
            )
            raise
    if book.failures:
        _logger.warning(
            "%d of %d episodes failed. Each has the cause in its result's `error`.",
            *(book.failures, len(book.results)),
        )
    return book.in_order()


def _run(
    envs: Any,
    policy: Callable[[Any], Any],
    takes_batch: bool,
    seed: int | None,
    book: _Book,
    show: Callable[[], None],
) -> None:
    envs.send_reset(seed=seed)
    tree, split = Tree(envs.single_observation_space), ActionSplitter(envs.single_action_space)
    policy_seconds = math.inf
    while in_flight := len(envs.in_flight):
        if policy_seconds > _QUICK_POLICY_SECONDS:
            # Half, so that the other half keeps the workers busy while the policy runs.
            batch = envs.recv((in_flight + 1) // 2)
        elif not len((batch := envs.recv(None, _GATHER_SECONDS)).env_ids):
            batch = envs.recv(1)
        obs, ids, ended = (
            batch.obs,
            batch.env_ids,
            batch_rows.as_numpy(batch.terminated | batch.truncated),
        )
        over = ids[ended]
        if len(over):
            book.on_ends(batch, ended)
            show()
            rows = (~ended).nonzero()[0]
            batch = batch_rows.take(tree, batch, rows) if takes_batch else batch
            obs, ids = batch.obs if takes_batch else batch_rows.take_obs(tree, obs, rows), ids[rows]
        if len(ids):
            started = time.perf_counter()
            actions = policy(_for_policy(batch, book.moved) if takes_batch else obs)
            policy_seconds = time.perf_counter() - started
            try:
                if type(actions) is not np.ndarray or actions.shape[:1] != ids.shape:
                    split(actions, len(ids))
            except (TypeError, ValueError) as error:
                message = f"the policy must return one action for each of its {len(ids)} rows"
                raise type(error)(f"{message}: {error}") from None
            envs.send(actions, ids)
        if len(over):
            envs.send_reset(over)


class _Beneath(Wrapper):
    """Has the end of an episode and the next one's start come as two rows, in any mode.

    It also moves aside an env's own infos that have the names of `FiniteEpisodes`'s labels.
    """

    def __init__(self, envs: Any) -> None:
        super().__init__(envs)
        self.metadata = {**envs.metadata, "autoreset_mode": AutoresetMode.DISABLED}
        self.moved: set[str] = set()

    def recv(self, k: int | None = None, timeout: float | None = None) -> Batch:
        batch: Batch = self.env.recv(k, timeout)
        for label in batch.infos and batch.infos.keys() & _ASIDE:
            self.moved.add(label)
            _rename(batch.infos, label, _ASIDE[label])
        return batch


def _rename(infos: dict[str, Any], old: str, new: str) -> None:
    for prefix in ("", "_"):
        if prefix + old in infos:
            infos[prefix + new] = infos.pop(prefix + old)


def _for_policy(batch: Batch, moved: set[str]) -> Batch:
    if "active" in moved:  # ours says nothing here, as there is no padding
        _rename(batch.infos, _ASIDE["active"], "active")
    return dataclasses.replace(batch, env_ids=batch.env_ids.copy())


class _Book:
    """The results so far. `fresh` ones have yet to get their steps and be logged."""

    def __init__(self) -> None:
        self.fresh: list[EpisodeResult] = []
        self.results: dict[Key, EpisodeResult] = {}
        self.steps: EpisodeSteps | None = None
        self.moved: set[str] = set()
        self.failures = 0
        self.total_return = 0.0
        self._log: Log | None = None

    def resume(self, log: Log) -> None:
        for result in log.results.values():
            if result.error is None and (self.steps is None or result.steps is not None):
                kept = self.steps.from_json(result.steps) if self.steps and result.steps else None
                self._enter(dataclasses.replace(result, steps=kept))
        self._log, log.results = log, {}

    def on_ends(self, batch: Batch, ended: Any) -> None:
        steps = {}
        if self.steps is not None:
            keys = zip(*(batch.infos[label][ended].tolist() for label in LABELS[:2]), strict=True)
            steps = dict(zip(keys, self.steps.end(batch.env_ids[ended].tolist()), strict=True))
        self.enter_fresh(steps)

    def enter_fresh(self, steps: dict[Any, Any]) -> None:
        while self.fresh:
            result = self.fresh.pop(0)
            for label in self.moved:
                _rename(result.info, _ASIDE[label], label)
            if steps:
                result = dataclasses.replace(result, steps=steps[result.index, result.repeat])
            self._enter(result)
            if self._log is not None:
                self._log.append(result)

    def in_order(self) -> list[EpisodeResult]:
        return [self.results[key] for key in sorted(self.results)]

    def _enter(self, result: EpisodeResult) -> None:
        self.results[result.index, result.repeat] = result
        self.failures += result.error is not None
        self.total_return += result.episode_return if result.error is None else 0.0


@contextlib.contextmanager
def _frozen(envs: Any) -> Iterator[None]:
    thawed = [each for each in layers(envs) if isinstance(each, Normalizer) and not each.frozen]
    try:
        for each in thawed:
            each.frozen = True
        yield
    finally:
        for each in thawed:
            each.frozen = False


@contextlib.contextmanager
def _progress_bar(wanted: bool | None, total: int | None, book: _Book) -> Iterator[Any]:
    if not (sys.stderr is not None and sys.stderr.isatty() if wanted is None else wanted):
        yield lambda: None
        return
    from rich import progress  # here, so that workers never import it
    from rich.console import Console

    def show() -> None:
        good = len(book.results) - book.failures
        mean = f"{book.total_return / good:.4g}" if good else "-"
        text = f"mean return {mean}, {book.failures} failed"
        bar.update(task, completed=len(book.results), description=text)

    columns = (*progress.Progress.get_default_columns(), progress.MofNCompleteColumn())
    with progress.Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task("", total=total)
        show()
        yield show
