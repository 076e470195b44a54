"""Play an env alone, beside neighbours, and from a snapshot. Each run has a process of its own.

No two runs overlap, as they would meet in whatever the env keeps outside its process.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import random
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shmvec._base.envs.self_contained import Doubt
from shmvec._base.errors import (
    ResourceError,
    SnapshotError,
    StepTimeoutError,
    WorkerDiedError,
    from_signal_handler,
)
from shmvec._base.machine import usable_cores
from shmvec._engine import uncounted
from shmvec._features.check.player import ROW, Factory, Player
from shmvec._features.check.rows import Row, are_unlike
from shmvec._vector.env import AsyncVectorEnv

_SEED = 0
_OTHER_SEEDS = (1_000, 2_000)
_NEIGHBOURS_EPISODE = 25  # moves, on average, until it is cut short
_TRIES_TO_DIFFER = 20
_TIMED_TURNS = 5
_TURN_SECONDS = 0.05


@dataclasses.dataclass
class Run:
    rows: list[Row] = dataclasses.field(default_factory=list)
    start: int = 0  # the step of its first row
    failure: str = ""  # why it ended early
    was_refused: bool = False  # whether that was a snapshot's refusal
    # Its own rows, each with what another env showed at that moment: a neighbour, or the copy.
    contrasts: list[tuple[Row, Row]] = dataclasses.field(default_factory=list)


class Gain(NamedTuple):
    ratio: float  # of the speed with a process for each core, to that with one for each env
    num_envs: int
    cores: int


class Trials:
    """Step 0 is the seeded reset. Every later reset counts as a step, as in a vector env."""

    def __init__(self, env_fn: Factory, steps: int, timeout: float) -> None:
        self._env_fn, self._steps, self._timeout = env_fn, steps, timeout
        # So that every future has a reset, however long episodes are.
        self._late_reset = steps * 9 // 10
        self._is_known_to_build = False
        self.doubts: list[Doubt] = []
        self.claims: list[str] = []
        self.set_globals: list[str] = []  # by building it

    def alone(self) -> Run:
        run = Run()
        with self._ending(run), self._pool([_SEED]) as envs:
            self._is_known_to_build = True
            self.doubts, self.claims, self.set_globals = envs.call("what_is_known")[0]
            for step in range(self._steps + 1):
                run.rows.append(self._play(envs, 0, step))
        return run

    def beside_neighbours(self) -> Run:
        """One is built before it and one after. They move irregularly, so that nothing cancels."""
        run, dice = Run(), random.Random(0)
        with self._ending(run), self._pool([_OTHER_SEEDS[0], _SEED, _OTHER_SEEDS[1]]) as envs:
            shown = {0: _reset(envs, 0, _OTHER_SEEDS[0])}
            run.rows.append(self._play(envs, 1, 0))
            shown[2] = _reset(envs, 2, _OTHER_SEEDS[1])
            for step in range(1, self._steps + 1):
                for other in dice.choices([0, 2], k=dice.randint(1, 3)):
                    if dice.randrange(_NEIGHBOURS_EPISODE):
                        shown[other] = _move(envs, other)
                    else:
                        shown[other] = _reset(envs, other, dice.choice([None, step]))
                run.rows.append(self._play(envs, 1, step))
                run.contrasts += [(run.rows[-1], row) for row in shown.values()]
        return run

    def saved_and_loaded(self, alone: Sequence[Row]) -> Iterator[Run]:
        """Yield the run that is saved, and then the future of each of its snapshots."""
        steps = self._steps
        ends = [step for step, row in enumerate(alone[:-1]) if row.ends_episode]
        # By the step that is saved, how long the copy plays before the load. None is not at all.
        pasts = {steps * 8 // 10: 13, steps // 2: None, **dict.fromkeys(ends[:1], 7)}
        pasts[steps // 10] = steps + 1
        run, states = Run(), {}
        with self._ending(run), self._pool([_SEED]) as envs:
            for step in range(steps + 1):
                run.rows.append(self._play(envs, 0, step))
                if step in pasts:
                    with _watched(envs):
                        states[step] = envs.snapshot()
        yield run
        for step, state in states.items():
            yield self._loaded(state, step, run.rows[step], pasts[step])

    def gain(self) -> Gain | str:
        """Return what sharing gains, or why that could not be measured."""
        cores, run = usable_cores(), Run()
        seeds = range(max(min(4 * cores, 64), 2 * cores))
        with (
            self._ending(run),
            self._pool(seeds, cores) as shared,
            self._pool(seeds, len(seeds)) as apart,
        ):
            for envs in (shared, apart):
                envs.reset(seed=_SEED)
                envs.call("begin_timing")
            ratios = [_rate(shared) / _rate(apart) for _ in range(_TIMED_TURNS)]
        return run.failure or Gain(statistics.median(ratios), len(seeds), cores)

    def _loaded(self, state: bytes, saved_at: int, saved: Row, past: int | None) -> Run:
        run = Run(start=saved_at + 1)
        with self._ending(run), self._pool(_OTHER_SEEDS[:1]) as envs:
            if past is not None:
                shown = _reset(envs, 0, _OTHER_SEEDS[0])
                for step in range(1, past + _TRIES_TO_DIFFER):
                    shown = _move(envs, 0)
                    if step >= past and step != saved_at and are_unlike(saved, shown, ()):
                        break
                run.contrasts.append((saved, shown))
            with _watched(envs):
                envs.restore(state)
            for step in range(run.start, self._steps + 1):
                run.rows.append(self._play(envs, 0, step))
        return run

    def _play(self, envs: AsyncVectorEnv, env_id: int, step: int) -> Row:
        if step in (0, self._late_reset):
            return _reset(envs, env_id, None if step else _SEED)
        return _move(envs, env_id)

    def _pool(self, seeds: Sequence[int], num_workers: int = 1) -> AsyncVectorEnv:
        players = [
            functools.partial(Player, self._env_fn, seed, self._timeout, is_first=env_id == 0)
            for env_id, seed in enumerate(seeds)
        ]
        with uncounted():
            return AsyncVectorEnv(
                players,  # type: ignore[arg-type]
                num_workers=num_workers,
                self_contained=True,  # so that it is saved just as it would be once it says so
                step_timeout=self._timeout,
                max_concurrency=len(players),  # no limit, and no advice about envs that wait
            )

    @contextlib.contextmanager
    def _ending(self, run: Run) -> Iterator[None]:
        """What goes wrong in a run is its result, unless the factory or the machine is at fault."""
        try:
            yield
        except StepTimeoutError:
            run.failure = f"it gave no answer for {self._timeout:g} s"
        except SnapshotError as error:
            run.failure, run.was_refused = str(error).rstrip("."), True
        except WorkerDiedError as error:
            cause = str(error).partition(". ")[0]
            run.failure = f"its process crashed, or hung for {self._timeout:g} s ({cause})"
        except Exception as error:
            is_not_the_envs = isinstance(error, ResourceError) or from_signal_handler(error)
            if is_not_the_envs or not self._is_known_to_build:
                raise
            run.failure = f"it raised {type(error).__name__}: {str(error).rstrip('.')}"


def _reset(envs: AsyncVectorEnv, env_id: int, seed: int | None) -> Row:
    envs.send_reset([env_id], [seed])
    return _received(envs)


def _move(envs: AsyncVectorEnv, env_id: int) -> Row:
    envs.send(np.zeros(1, np.int64), [env_id])
    return _received(envs)


def _received(envs: AsyncVectorEnv) -> Row:
    row: Row = envs.recv().infos[ROW][0][0]
    return row


def _rate(envs: AsyncVectorEnv) -> float:
    actions, steps, began = np.zeros(envs.num_envs, np.int64), 0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < _TURN_SECONDS or not steps:
        envs.step(actions)
        steps += 1
    return steps / elapsed


@contextlib.contextmanager
def _watched(envs: AsyncVectorEnv) -> Iterator[None]:
    envs.call("watch", True)
    yield
    envs.call("watch", False)
