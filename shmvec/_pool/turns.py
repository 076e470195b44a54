"""A pool serves one call at a time. This says whose turn it is.

Turn rule: a call takes the turn by putting a token into an empty dict, which is atomic, and gives
it back as it ends. An interrupt can skip that. So a token counts only while some thread's stack
holds a frame whose local variable `turn_token` is that token. No lock could be that sure.
"""

from __future__ import annotations

import sys
import threading
from types import FrameType

_taking_over = threading.RLock()


def contend(turn: dict[int, object], token: object) -> int | None:
    """Take the turn and return None, or return the thread whose call is under way."""
    with _taking_over:
        while (held := turn.setdefault(0, token)) is not token:
            holder = _thread_with(held)
            if holder is not None:
                return holder
            if turn.get(0) is held:
                del turn[0]
    return None


def _thread_with(token: object) -> int | None:
    frame: FrameType | None
    for thread, frame in sys._current_frames().items():
        while frame is not None:
            if "turn_token" in frame.f_code.co_varnames and (
                frame.f_locals.get("turn_token") is token
            ):
                return thread
            frame = frame.f_back
    return None
