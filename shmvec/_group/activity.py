"""What a group is doing, readable from outside while it is stuck and after it has died."""

from __future__ import annotations

from time import monotonic
from typing import Any, Final

from shmvec._data import protocol

ACTIVITY_BYTES: Final = 16


class Activity:
    """Two words. They publish no data, so they need no ordering: a late one only delays a check."""

    def __init__(self, memory: memoryview | None = None) -> None:
        if memory is None:
            memory = memoryview(bytearray(ACTIVITY_BYTES))
        self.mark = memory[:8].cast("q")
        self.started_at: Any = memory[8:ACTIVITY_BYTES].cast("d")

    def begin(self, operation: int, env_id: int) -> None:
        self.started_at[0] = monotonic()
        self.mark[0] = protocol.activity_mark(operation, env_id)

    def read(self) -> tuple[int, float]:
        """Return the activity mark, and for how many seconds it has stood."""
        return self.mark[0], monotonic() - self.started_at[0]
