"""The messages between a pool and its groups.

The commonest messages are a single int, which needs no pickling. The rest are tuples of builtins
that begin with one of the names below. User values inside them are already bytes, so a message
itself always pickles.

A group answers its requests in order, each with at least one reply.
"""

from __future__ import annotations

from typing import Any, Final, TypeAlias

Message: TypeAlias = "int | tuple[Any, ...]"

# Requests. A bare "order" (below) steps the whole group with the actions in the ring.
STEP: Final = 1  # (STEP, env_ids, order, actions or None if they are in the ring)
RESET: Final = 2  # (RESET, env_ids, order, [pickled kwargs, or None to repeat the observation])
CALL: Final = 3  # (CALL, env_ids, pickled function, [pickled args], label)
BUILD: Final = 4  # (BUILD, [pickled factory, or None for an inherited one])
ATTACH: Final = 5  # (ATTACH, Layout)
REVIVE: Final = 6  # (REVIVE, [Revival])
CLOSE: Final = 7  # (CLOSE,)
REPORT: Final = -1  # the lane's own: send the reply to the last lane step, unless it was sent

OPERATION_NAMES: Final = {
    STEP: "step",
    RESET: "reset",
    CALL: "call",
    BUILD: "construction",
    REVIVE: "construction",
    CLOSE: "close",
}

# An order is a small int: the ring slot to write, two flags, and the actions' encoding.
SLOT_MASK: Final = 0b111
STREAM: Final = 0b1000  # publish each env as it finishes
HOLD_RESET: Final = 0b10000  # no same-step autoreset: the caller starts every episode
ACTION_SHIFT: Final = 5

# Replies. A bare env id says that this env's row is written and has no notes.
WHOLE_GROUP: Final = -1  # the same, for every env of the group
PING: Final = -2  # means nothing to the pool; the shm back end's lane also sends it as a request
ROWS: Final = 1  # (ROWS, env_ids, {(note, env_id): value})
ANSWER: Final = 2  # (ANSWER, [pickled result or Failure, in the order asked])
EXITED: Final = 3  # (EXITED, how, whether replacing it is hopeless), from the back end

# Notes: what a row needs that the ring cannot hold. Those before FAILURE are only the row's values.
INFO: Final = 0  # pickled info
OBS: Final = 1  # pickled leaves that have no place in the ring, or a whole unchecked observation
FINAL: Final = 2  # final observation, whether that is raw bytes, and pickled info or None
REWARD: Final = 3  # pickled reward that is not a plain number
FAILURE: Final = 4  # Failure; the row is void
SCHEMAS: Final = 5  # info schemas that this group has not announced yet
COPIES: Final = 6  # (slot, the rows themselves), where the ring is not shared
WAITING: Final = 7  # share of their time that the group's envs spend waiting


def runs_envs(request: Message) -> bool:
    """Return whether a request steps or resets envs."""
    return isinstance(request, int) or request[0] in (STEP, RESET)


def activity_mark(operation: int, env_id: int) -> int:
    """Pack what a worker is doing into one word. Zero means that it is idle."""
    return env_id << 3 | operation


def read_mark(mark: int) -> tuple[int, int]:
    """Return the operation and env id of an activity mark."""
    return mark & 7, mark >> 3
