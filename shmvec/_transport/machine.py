"""What this process may use of the machine, within its affinity and its cgroups."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    """Return the cores that this process can keep busy."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    for folder in _cgroups(root, "cpu"):
        quota = _numbers(folder / "cpu.max") or (
            _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        )
        if len(quota) == 2 and min(quota) > 0:
            cores = min(cores, math.ceil(quota[0] / quota[1]))
    return cores


def memory_ceiling(root: Path = Path("/")) -> float:
    """Return a number of bytes that a new allocation certainly cannot exceed."""
    sizes = {}
    for line in _read(root / "proc/meminfo").splitlines():
        name, kilobytes, *_ = line.split()
        sizes[name] = int(kilobytes) * 1024
    ceiling = sizes.get("MemAvailable:", math.inf) + sizes.get("SwapFree:", 0)
    for folder in _cgroups(root, "memory"):
        limit = _numbers(folder / "memory.max") or _numbers(folder / "memory.limit_in_bytes")
        if limit:
            # File cache gives way under pressure; process memory and other segments do not.
            held = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
            names = ("anon", "shmem") if "anon" in held else ("total_rss", "total_shmem")
            ceiling = min(ceiling, limit[0] - sum(int(held.get(name, 0)) for name in names))
    return ceiling


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and its ancestors, in version 2 and in version 1."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / (controller if controllers else "")
        parts = Path(path).parts[1:]
        for depth in range(len(parts) + 1):
            yield mount.joinpath(*parts[:depth])


def _numbers(path: Path) -> list[int]:
    try:
        return [int(word) for word in _read(path).split()]
    except ValueError:  # "max"
        return []


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
