"""Find the worker count, the k and the threading that step an env fastest."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

from shmvec._base.machine import usable_cores
from shmvec._bench.measure import ROUNDS, measure
from shmvec._bench.subjects import Workload, shmvec_subject

_HEAT_ROUNDS = 3
_FINALISTS = 3
# A setting must win by this much. First-k also asks the user to change the training loop.
_WORKERS_MARGIN = 1.05
_FIRST_K_MARGIN = 1.15


class Setting(NamedTuple):
    num_workers: int
    k: int | None
    threaded: bool = False

    def shares(self, workload: Workload) -> bool:
        """Return whether it leaves some env without a process of its own."""
        return self.num_workers < workload.num_envs

    def __str__(self) -> str:
        workers = f"num_workers={self.num_workers}, " + "threaded, " * self.threaded
        return workers + (f"k={self.k}" if self.k else "lock-step")


class Tuning(NamedTuple):
    best: Setting
    best_apart: Setting  # of those in which no env shares; without any, the default
    ratios: dict[Setting, float]  # each setting's rate over the default's


def turns(workload: Workload) -> int:
    """Return at most how many turns `tune` takes."""
    heats = _heats(workload)
    return sum(len(heat) + 1 for heat in heats) * (_HEAT_ROUNDS + 1) + (_FINALISTS + 3) * (
        ROUNDS + 1
    )


def tune(workload: Workload, default: Setting, on_turn: Callable[[], None]) -> Tuning:
    """Race each worker count against the default, then the best few again for longer."""

    def race(settings: list[Setting], rounds: int) -> dict[Setting, float]:
        entrants = {str(each): each for each in (default, *settings)}
        subjects = {
            name: functools.partial(shmvec_subject, dataclasses.replace(workload, **each._asdict()))
            for name, each in entrants.items()
        }
        result = measure(subjects, rounds, on_turn=on_turn, essential=str(default))
        return {entrants[name]: result.ratio(name, str(default)) for name in result.rates}

    ratios: dict[Setting, float] = {}
    for heat in _heats(workload):
        ratios |= race(heat, _HEAT_ROUNDS)
    ranked = sorted(ratios, key=ratios.__getitem__, reverse=True)
    in_lock_step = [each for each in ranked if not each.k]
    apart = [each for each in ranked if not each.shares(workload)]
    final = race(ranked[:_FINALISTS] + in_lock_step[:1] + apart[:1], ROUNDS)

    def merit(setting: Setting) -> float:
        margin = 1.0 if setting == default else _FIRST_K_MARGIN if setting.k else _WORKERS_MARGIN
        return final[setting] / margin

    best_apart = max(filter(apart.__contains__, final), key=merit, default=default)
    return Tuning(max(final, key=merit), best_apart, ratios | final)


def _heats(workload: Workload) -> list[list[Setting]]:
    """Return one heat for each worker count, so that few pools are alive at once."""
    size, cores = workload.num_envs, usable_cores()
    counts = {0, max(cores // 2, 1), cores, 2 * cores, 4 * cores, size}
    if workload.num_workers is not None:
        counts = {workload.num_workers}
    ks = sorted({size // 2, size // 4} - {0}, reverse=True)
    heats = [
        [Setting(count, k) for k in (None, *(ks if count > 1 else ()))]
        for count in sorted({min(count, size) for count in counts})
    ]
    count = min(cores if workload.num_workers is None else workload.num_workers, size)
    return heats + [[Setting(count, k, True) for k in (None, *ks[:1])]] * (count < size)
