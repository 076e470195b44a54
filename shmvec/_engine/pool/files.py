"""Memory that a job's workers can write into, if they are on this machine."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from shmvec._engine.pool.options import PoolOptions


@contextlib.contextmanager
def nameless_file(options: PoolOptions, size: int) -> Iterator[int | None]:
    """Yield a descriptor with so many bytes claimed, or None if workers could not open it."""
    from shmvec._engine.transport.shm import system  # cannot be imported on Windows

    features = system.Features.detect()
    if not (features.memfd and options.backend == "shm"):
        yield None
        return
    owned: list[int] = []
    try:
        system.reserve(system.open_memfd(owned), size, features).close()
        yield owned[0]
    finally:
        if owned and owned[0] >= 0:
            os.close(owned[0])
