"""Notice, as envs are built, that they should not share a process."""

from __future__ import annotations

import contextlib
import glob
import os
import sys
from pathlib import Path
from typing import Any

from shmvec._data import script
from shmvec._data.messages import NeedsOwnProcess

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
    """Call `look` after each build."""

    def __init__(self) -> None:
        self._builds = 0
        self._waits_on = _children() | _sockets()
        self._settings = self._first_settings = _settings()

    def look(self) -> NeedsOwnProcess | None:
        self._builds += 1
        if self._builds > _WATCHED_BUILDS:
            return None
        before, self._settings = self._settings, _settings()
        # One env's settings harm nobody, until the next env changes them.
        for key, value in self._settings.items() if self._builds > 1 else ():
            was_set = before.get(key) != self._first_settings.get(key) or key[0] != _GLOBAL
            if before.get(key) != value and was_set:
                what = " ".join(key).strip()
                return NeedsOwnProcess(f"each factory sets {what} for the whole process", True)
        if found := global_simulator():
            return found
        for new in (_children() | _sockets()) - self._waits_on:
            what = "opened a connection" if new.startswith("socket") else "started a process"
            return NeedsOwnProcess(f"an env {what}, so it will spend its steps waiting", False)
        return None


_GLOBAL = "the script's global"


def _settings() -> dict[tuple[str, str], Any]:
    settings: dict[tuple[str, str], Any] = {("the working folder", ""): os.getcwd()}
    settings |= {("the variable", name): value for name, value in os.environ.items()}
    for name, value in list(script.shared_globals().items()):
        if type(value) in (int, float, bool, str):
            settings[_GLOBAL, name] = repr(value)
    return settings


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
