"""`evaluate`: a policy over a dataset, in one call."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from gymnasium.vector import VectorEnv

from shmvec._features.episodes.evaluation import plain_loop
from shmvec._features.episodes.evaluation.run import Arguments, Run
from shmvec._features.episodes.result import EpisodeResult


def evaluate(
    envs: VectorEnv[Any, Any, Any],
    policy: Callable[..., object],
    dataset: object,
    *,
    seed: int | None = None,
    to_reset: Callable[[Any], Mapping[str, Any]] | None = None,
    progress: bool | None = None,
    policy_input: str = "obs",
    memory: object = None,
    chunk: int | None = None,
    group_by: Callable[[Any], object] | None = None,
    repeats: int = 1,
    max_steps: int | None = None,
    on_failure: str = "raise",
    keep_steps: bool = False,
    log: str | os.PathLike[str] | None = None,
    tag: object = None,
    on_result: Callable[[EpisodeResult], object] | None = None,
    rank: int = 0,
    world_size: int = 1,
) -> list[EpisodeResult]:
    """Run each sample's episodes, and return the results by index and then repeat.

    Normalisation wrappers are frozen meanwhile. If anything raises, the episodes finished so far
    are in the exception's `results` attribute.

    Args:
        envs: A shmvec vector env. It stays open, and needs a `reset` before further use.
        policy: Maps a batch of observations, of any size, to a batch of actions or a `Decision`.
            If it is `async def`, each batch has one row, and the calls for all envs overlap.
        dataset: As for `FiniteEpisodes`, or a number of episodes. Those get no options, and their
            seeds start at `seed`, or at 0.
        seed: Sample i is first reset with `seed + i`.
        progress: Whether to show a progress bar. By default, only on a terminal.
        policy_input: "obs", or "batch" to give the policy a `Batch`, with `env_ids`, `first`, and
            infos that hold "sample_index" and "sample_repeat".
        memory: A recurrent policy's state at an episode's start, as for a `Collector`.
        chunk: The policy returns so many actions for each row, as [rows, chunk, ...], and is asked
            again once they have been taken. An episode's end drops the rest.
        group_by: Maps a sample to a key, such as its scene. An env stays on one group while that
            has samples. The dataset is then read whole, before the first episode.
        to_reset, repeats, max_steps, on_failure, rank, world_size: As for `FiniteEpisodes`.
        keep_steps: Whether each result's `steps` holds its `Transitions`, with the extras.
        log: A JSON Lines file to which each result is appended. A later call with the same file
            runs only the episodes that are missing from it, or that failed. Kept steps then go to
            files beside it, and are read from there when they are used.
        tag: What the log cannot see for itself, such as the checkpoint's name: text, or a dict of
            plain values. A log with another tag is refused.
        on_result: Called with each new result, once it is logged.
    """
    run = Run(Arguments(**locals()))
    needs_loop = plain_loop.is_async(policy) or plain_loop.is_async(on_result)
    if needs_loop:
        _require_no_running_loop()
    with run.opened():
        unanswered = None
        if not needs_loop:
            run.begin()
            unanswered = plain_loop.to_the_end(run)
        if needs_loop or unanswered is not None or run.book.to_await:
            # Here, so that workers never import asyncio.
            from shmvec._features.episodes.evaluation import kept_loop
            from shmvec._features.episodes.evaluation.async_loop import AsyncLoop

            _require_no_running_loop()
            loop = AsyncLoop(run)
            kept_loop.run(loop.from_the_start() if needs_loop else loop.to_the_end(unanswered))
    return run.book.in_order()


async def evaluate_async(
    envs: VectorEnv[Any, Any, Any],
    policy: Callable[..., object],
    dataset: object,
    *,
    seed: int | None = None,
    to_reset: Callable[[Any], Mapping[str, Any]] | None = None,
    progress: bool | None = None,
    policy_input: str = "obs",
    memory: object = None,
    chunk: int | None = None,
    group_by: Callable[[Any], object] | None = None,
    repeats: int = 1,
    max_steps: int | None = None,
    on_failure: str = "raise",
    keep_steps: bool = False,
    log: str | os.PathLike[str] | None = None,
    tag: object = None,
    on_result: Callable[[EpisodeResult], object] | None = None,
    rank: int = 0,
    world_size: int = 1,
) -> list[EpisodeResult]:
    """`evaluate`, inside a running event loop. Only a plain policy or `num_workers=0` blocks that.

    After a cancel, the same call with the same `log` resumes on the same envs.
    """
    run = Run(Arguments(**locals()))
    from shmvec._features.episodes.evaluation.async_loop import AsyncLoop

    await (loop := AsyncLoop(run)).drain()  # or the log's look at the envs would block the loop
    with run.opened():
        await loop.from_the_start()
    return run.book.in_order()


def _require_no_running_loop() -> None:
    try:
        sys.modules["asyncio"].get_running_loop()
    except (KeyError, RuntimeError):
        return
    raise RuntimeError(
        "evaluate cannot await an async policy inside a running event loop, as a notebook has. "
        "Use `await shmvec.evaluate_async(...)`."
    )
