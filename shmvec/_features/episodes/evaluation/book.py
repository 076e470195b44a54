"""An evaluation's results so far: enter each, log it, show it, and tell the user of it."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import logging
import sys
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping

import numpy as np

from shmvec._features.episodes.evaluation.episode_steps import Kept
from shmvec._features.episodes.evaluation.log.file import Log
from shmvec._features.episodes.evaluation.log.resume import Resumed
from shmvec._features.episodes.result import EpisodeResult, Key

_logger = logging.getLogger("shmvec")


class Book:
    """A result is `fresh` until it is entered. It is entered before anything that can fail."""

    def __init__(self, on_result: Callable[[EpisodeResult], object] | None) -> None:
        self.fresh: deque[EpisodeResult] = deque()
        self.results: dict[Key, EpisodeResult] = {}
        self.log: Log | None = None
        self._digests: Mapping[int, Mapping[str, str]] = {}
        self.to_await: deque[Awaitable[object]] = deque()  # from an `async def on_result`
        self.show: Callable[[], None] = lambda: None
        self._on_result = on_result
        self._unlogged: deque[EpisodeResult] = deque()
        self._failures, self._total_return = 0, 0.0  # or an array

    def resume(self, resumed: Resumed) -> None:
        self.log, self._digests = resumed.log, resumed.digests
        for result in resumed.results:
            self._enter(result)

    def enter_fresh(self, kept: Mapping[Key, Kept]) -> None:
        while self.fresh:
            result = self.fresh[0]
            if (own := kept.get((result.index, result.repeat))) is not None:
                failed_step = own.failed_step if result.error is not None else None
                result = dataclasses.replace(result, steps=own.steps, failed_step=failed_step)
            self._enter(result)
            self._unlogged.append(result)
            self.fresh.popleft()

    def publish(self, tells: bool = True) -> None:
        """All are logged before the user is told of any, as that may take long."""
        logged = []
        while self._unlogged:
            result = self._unlogged[0]
            if self.log is not None:
                result = self.log.append(result, self._digests[result.index])
                self.results[result.index, result.repeat] = result
            self._unlogged.popleft()
            logged.append(result)
        for result in logged:
            if tells and self._on_result and inspect.isawaitable(told := self._on_result(result)):
                self.to_await.append(told)
        self.show()

    def in_order(self) -> list[EpisodeResult]:
        return [self.results[key] for key in sorted(self.results)]

    def warn(self) -> None:
        retried, total = sum(x.attempts > 1 for x in self.results.values()), len(self.results)
        sentences = {
            "failed. Each has the cause in its result's `error`.": self._failures,
            "were retried, which can flatter a score. See each result's `attempts`.": retried,
        }
        if told := [f"{n} of {total} episodes {text}" for text, n in sentences.items() if n]:
            _logger.warning(" ".join(told))

    @contextlib.contextmanager
    def progress_bar(self, wanted: bool | None, total: int | None) -> Iterator[None]:
        if not (sys.stderr is not None and sys.stderr.isatty() if wanted is None else wanted):
            yield
            return
        from rich import progress  # here, so that workers never import it
        from rich.console import Console

        def show() -> None:
            good = len(self.results) - self._failures
            means = [f"{each / good:.4g}" for each in np.ravel(self._total_return)] if good else "-"
            text = f"mean return {' '.join(means)}, {self._failures} failed"
            bar.update(task, completed=len(self.results), description=text)

        columns = (*progress.Progress.get_default_columns(), progress.MofNCompleteColumn())
        with progress.Progress(
            *columns, console=Console(stderr=True), redirect_stdout=False
        ) as bar:
            task, self.show = bar.add_task("", total=total), show
            show()
            yield

    def _enter(self, result: EpisodeResult) -> None:
        self.results[result.index, result.repeat] = result
        if result.error is None:
            self._total_return = self._total_return + result.episode_return
        else:
            self._failures += 1
