"""Notice that envs should not share a process: as they are built, or else as they step."""

from __future__ import annotations

import contextlib
import glob
import logging
import os
import sys
from pathlib import Path
from typing import Any

from shmvec._data.messages import NeedsOwnProcess
from shmvec._group import shared_state

_log = logging.getLogger("shmvec")
# Simulators whose usual interface is one world, or one connection, for the whole process.
_GLOBAL_SIMULATORS = (
    *("pybullet", "retro", "stable_retro", "traci", "libsumo", "pyrep", "gfootball_engine"),
    *("pyenergyplus", "rospy", "isaacgym", "direct.showbase.ShowBase"),
)
_WATCHED_BUILDS = 16  # a look costs as much as building a cheap env


def global_simulator() -> NeedsOwnProcess | None:
    for name in _GLOBAL_SIMULATORS:
        if name in sys.modules:
            return NeedsOwnProcess(f"{name} is loaded, and keeps one state for each process", True)
    return None


class SharingWatch:
    """One change of shared state harms nobody, as it may fill a cache. A second one counts."""

    def __init__(self, kept: list[object]) -> None:
        """`kept` are the objects that the factories refer to, and the envs have not copied."""
        self._homes = shared_state.own_modules_with(kept)
        self._builds = self._steps = 0
        self._waits_on = _children() | _sockets()
        self._code: list[Any] = []  # the first env's classes and factory
        self._picture: shared_state.Picture = {}
        self._changed: set[str] = set()
        self._warned = False

    def after_build(self, env: Any, factory: Any) -> NeedsOwnProcess | None:
        self._builds += 1
        if self._builds > _WATCHED_BUILDS:
            return None
        if self._builds == 1:
            self._code = [*shared_state.classes_of(env), getattr(factory, "func", factory)]
        for name in self._changes(shared_state.of_process()):
            return NeedsOwnProcess(f"each factory sets {name} for the whole process", True)
        if found := global_simulator():
            return found
        for new in (_children() | _sockets()) - self._waits_on:
            what = "opened a connection" if new.startswith("socket") else "started a process"
            return NeedsOwnProcess(f"an env {what}, so it will spend its steps waiting", False)
        return None

    def after_step(self) -> None:
        """It looks at the first call, the second, the fourth and so on."""
        self._steps += 1
        if self._warned or self._steps & (self._steps - 1):
            return
        changed = self._changes(shared_state.of_generator())
        if again := sorted(self._changed.intersection(changed)):
            self._warned = True
            _log.warning(
                "Envs that share a worker keep changing %s, so each sees the others' changes. "
                "To give each its own, pass num_workers=num_envs.",
                ", ".join(again),
            )
        self._changed.update(changed)

    def after_call(self) -> None:
        """What the caller has changed is meant for all."""
        self._picture = {}

    def _changes(self, picture: shared_state.Picture) -> list[str]:
        before, self._picture = (
            self._picture,
            picture | shared_state.of_own_code(self._code, self._homes),
        )
        return [name for name, now in self._picture.items() if before and before.get(name) != now]


def _children() -> set[str]:
    found: set[str] = set()
    for path in glob.glob("/proc/self/task/*/children"):
        with contextlib.suppress(OSError):
            found.update(Path(path).read_text().split())
    return found


def _sockets() -> set[str]:
    return {target for target in open_files() if target.startswith("socket:")}


def open_files() -> list[str]:
    """Return what this process's descriptors refer to, as far as the platform tells."""
    targets = []
    with contextlib.suppress(OSError):
        for name in os.listdir("/proc/self/fd"):
            with contextlib.suppress(OSError):
                targets.append(os.readlink(f"/proc/self/fd/{name}"))
    return targets
