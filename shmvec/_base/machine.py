"""What this process may use of the machine, within its affinity and its cgroups."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Iterator
from pathlib import Path

from shmvec._base.errors import ResourceError, unless_os_refuses

_FORKED = 0x40  # among a task's flags
_FEW_WORKERS = 16  # to ask what the machine allows takes as long as to start one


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


def process_ceiling(root: Path = Path("/")) -> float:
    """Return a number of new processes that certainly cannot be exceeded."""
    import resource

    limits = _numbers(root / "proc/sys/kernel/pid_max")
    if os.geteuid() and (own := resource.getrlimit(resource.RLIMIT_NPROC)[0]) >= 0:
        limits.append(own)
    for folder in _cgroups(root, "pids"):
        limits += [
            x - sum(_numbers(folder / "pids.current")) for x in _numbers(folder / "pids.max")
        ]
    return min(limits, default=math.inf)


def private_bytes(pid: int) -> int:
    """Return the memory that a process shares with no other, or 0 if the platform does not tell."""
    lines = _read(Path(f"/proc/{pid}/smaps_rollup")).splitlines()
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("Private_Dirty"))


def is_running(pid: int) -> bool:
    """Return whether a process is on a core or waits for one, if the platform tells."""
    return _read(Path(f"/proc/{pid}/stat")).rpartition(")")[2].startswith(" R")


def is_a_fork() -> bool:
    """Return whether Linux says that this process was forked, and has run no new program since."""
    fields = _read(Path("/proc/self/stat")).rpartition(")")[2].split()
    return bool(fields and int(fields[6]) & _FORKED)


def require_room(num_workers: int, bytes_each: int) -> None:
    """Refuse more workers than this machine can hold, before any has been started."""
    if num_workers <= _FEW_WORKERS:
        return
    if num_workers > (most := process_ceiling()):
        raise ResourceError(
            f"shmvec needs {num_workers:,} more processes, but only {most:,} are allowed. Pass a "
            "smaller num_workers."
        )
    require_memory(num_workers, bytes_each, memory_ceiling())


def require_memory(num_workers: int, bytes_each: int, room: float) -> None:
    if num_workers * bytes_each > room:
        raise ResourceError(
            f"{num_workers:,} more workers of {bytes_each / 1e6:,.1f} MB each do not fit in the "
            f"{room / 1e6:,.0f} MB of memory that can be had. Pass a smaller num_workers."
        )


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
    with unless_os_refuses():
        return path.read_text(errors="replace")
    return ""


def split_evenly(num_envs: int, num_workers: int) -> list[range]:
    """Return consecutive groups whose sizes differ by one at most."""
    size, larger = divmod(num_envs, num_workers)
    bounds = [worker * size + min(worker, larger) for worker in range(num_workers + 1)]
    return [range(start, stop) for start, stop in itertools.pairwise(bounds)]
