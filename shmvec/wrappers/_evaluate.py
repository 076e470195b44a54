"""`evaluate`: a policy over a dataset, in one call."""

from __future__ import annotations

import contextlib
import math
import numbers
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from shmvec._data.failures import add_note
from shmvec._data.trees import Tree
from shmvec._pool.options import check_count
from shmvec._vector.arguments import ActionSplitter
from shmvec.wrappers import _rows
from shmvec.wrappers._base import Wrapper, layers
from shmvec.wrappers._dataset import size_of
from shmvec.wrappers._finite import FiniteEpisodes
from shmvec.wrappers._normalize import Normalizer
from shmvec.wrappers._pass import EpisodeResult

_QUICK_POLICY_SECONDS = 0.0002
_GATHER_SECONDS = 0.003


def evaluate(
    envs: VectorEnv[Any, Any, Any],
    policy: Callable[[Any], Any],
    dataset: Any,
    *,
    seed: int | None = None,
    to_reset: Callable[[Any], Mapping[str, Any]] | None = None,
    progress: bool | None = None,
) -> list[EpisodeResult]:
    """Run one episode for each sample, and return the results in dataset order.

    Normalisation wrappers are frozen meanwhile. If anything raises, the episodes finished so far
    are in the exception's `results` attribute.

    Args:
        envs: A shmvec vector env. It stays open, and needs a `reset` before further use.
        policy: Maps a batch of observations, of any size, to a batch of actions.
        dataset: As for `FiniteEpisodes`, or a number of episodes. Those get no options, and their
            seeds start at `seed`, or at 0.
        seed: Sample i is reset with `seed + i`.
        to_reset: As for `FiniteEpisodes`.
        progress: Whether to show a progress bar. By default, only on a terminal.
    """
    if not callable(policy):
        raise TypeError(f"policy must be a function from observations to actions, not {policy!r}")
    if isinstance(dataset, numbers.Integral):
        check_count("the number of episodes", dataset, minimum=0)
        dataset, seed, to_reset = range(int(dataset)), seed or 0, to_reset or (lambda _: {})
    finite = FiniteEpisodes(_Unlabelled(envs), dataset, to_reset=to_reset)
    try:
        total = size_of(dataset)
        with _set_for_evaluation(envs), _progress_bar(progress, total) as show:
            _run(finite, policy, seed, show)
    except BaseException as error:
        vars(error)["results"] = results = finite.results
        add_note(error, f"The {len(results)} finished episodes are in this exception's `results`.")
        raise
    return finite.results


def _run(
    finite: FiniteEpisodes, policy: Callable[[Any], Any], seed: Any, show: Callable[[int], None]
) -> None:
    finite.send_reset(seed=seed)
    tree, split = Tree(finite.single_observation_space), ActionSplitter(finite.single_action_space)
    finished, policy_seconds = 0, math.inf
    while in_flight := len(finite.in_flight):
        if policy_seconds > _QUICK_POLICY_SECONDS:
            # Half, so that the other half keeps the workers busy while the policy runs.
            batch = finite.recv((in_flight + 1) // 2)
        elif not len((batch := finite.recv(None, _GATHER_SECONDS)).env_ids):
            batch = finite.recv(1)
        obs, ids, ended = batch.obs, batch.env_ids, batch.terminated | batch.truncated
        over = ids[ended]
        if len(over):
            show(finished := finished + len(over))
            rows = (~ended).nonzero()[0]
            obs, ids = _rows.take_obs(tree, obs, rows), ids[rows]
        if len(ids):
            started = time.perf_counter()
            actions = policy(obs)
            policy_seconds = time.perf_counter() - started
            try:
                if type(actions) is not np.ndarray or actions.shape[:1] != ids.shape:
                    split(actions, len(ids))
            except (TypeError, ValueError) as error:
                message = f"the policy must return one action for each of its {len(ids)} rows"
                raise type(error)(f"{message}: {error}") from None
            finite.send(actions, ids)
        if len(over):
            finite.send_reset(over)


class _Unlabelled(Wrapper):
    def __init__(self, envs: Any) -> None:
        super().__init__(envs)
        self.metadata = {**envs.metadata, "autoreset_mode": AutoresetMode.DISABLED}


@contextlib.contextmanager
def _set_for_evaluation(envs: Any) -> Iterator[None]:
    thawed = [each for each in layers(envs) if isinstance(each, Normalizer) and not each.frozen]
    try:
        for each in thawed:
            each.frozen = True
        yield
    finally:
        for each in thawed:
            each.frozen = False


@contextlib.contextmanager
def _progress_bar(wanted: bool | None, total: int | None) -> Iterator[Callable[[int], None]]:
    if not (sys.stderr is not None and sys.stderr.isatty() if wanted is None else wanted):
        yield lambda _: None
        return
    from rich import progress  # here, so that workers never import it
    from rich.console import Console

    columns = (*progress.Progress.get_default_columns(), progress.MofNCompleteColumn())
    with progress.Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task("Evaluating", total=total)
        yield lambda finished: bar.update(task, completed=finished)
