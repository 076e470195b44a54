"""`ready`, for a vector env and for any stack of wrappers on it."""

from __future__ import annotations

from typing import Protocol

from shmvec._base.checks import check_count
from shmvec._base.errors import NotInFlightError
from shmvec._base.trees import Array
from shmvec._engine.pool.pool import Pool


class Receiver(Protocol):
    @property
    def num_envs(self) -> int: ...

    @property
    def in_flight(self) -> Array: ...

    def _is_ready(self, k: int) -> bool:
        """Return at once whether `recv(k)` has its rows, or an env's error."""

    def _needs_in_flight(self, k: int) -> int: ...


async def until_ready(envs: Receiver, pool: Pool, k: int | None) -> None:
    import asyncio

    check_count("k", k, minimum=0)
    if k is not None and k > envs.num_envs:
        raise NotInFlightError(f"cannot wait for {k} rows: there are only {envs.num_envs} envs")
    await asyncio.sleep(0)  # or a loop over `ready` and `recv` could starve the other tasks
    while not envs._is_ready(len(envs.in_flight) if k is None else k):
        if k and len(asyncio.all_tasks()) == 1 and envs._needs_in_flight(k) > len(envs.in_flight):
            raise NotInFlightError(
                f"cannot wait for {k} rows: only {len(envs.in_flight)} envs are in flight, and the "
                "loop has no other task that could send more"
            )
        await pool.news()
