"""The core's numbers. setup.py gives each to the C files as a macro, so this imports none of ours.

The two commonest messages are one 64-bit *word*, which needs no pickling:

    | request id: 34 bits | report faults: 1 | encoding: 4 | hold reset: 1 | slot: 3 | env id: 20 |

Without the env id it is a *command*. To a worker, the word says to step that env with its action in
the ring. The same word comes back as a *ticket*, which says that the env's row is in the ring.
"""

import zlib
from typing import Final

WHOLE_GROUP: Final = (1 << 20) - 1  # in place of an env's id, and the mask for one
SLOT_SHIFT: Final = 20  # the slot of the ring to write
SLOT_MASK: Final = 7
QUEUE: Final = SLOT_MASK  # in place of a slot: claim a row; see pool/frames.py
HOLD_RESET: Final = 1 << 23  # no same-step autoreset: the caller starts every episode
ENCODING_SHIFT: Final = 24  # how the actions lie in the ring; see wire/actions.py
ENCODING_MASK: Final = 15
REPORT_FAULTS: Final = 1 << 28  # even in restart mode; only the pool reads it
ID_STEP: Final = 1 << 29
LAST_ID: Final = (1 << 63) - ID_STEP
MESSAGE: Final = 0  # the word of a cell whose content is a pickle

LAP: Final = 1 << 23  # a claim is a row of the ring's frames, plus a multiple of this

# An env's state in the table of requests.
IDLE: Final = 0
OWED: Final = 1
READY: Final = 2
FAILED: Final = 3

# What a group is doing; see worker/activity.py.
STEP_MARK: Final = 1
RESET_MARK: Final = 2
MARK_SHIFT: Final = 3  # of the env's id

# Where an env's meter has the count, the total seconds and the longest of its steps, or resets.
STEPS: Final = 0
RESETS: Final = 3

# The words of a worker's line. Those with different writers are on different cache lines.
SENT: Final = 0  # by the caller: how many requests
ASLEEP: Final = 8  # by the worker: whether it needs a post to notice one
SEMAPHORE: Final = 12  # four words, for one without a name
REPLIED: Final = 16  # by the worker: how many replies
FINISHED: Final = 17  # by the worker: how many requests it is done with
CELLS: Final = 24  # from here: a word for each request, then a word and a time for each reply

# The words of the tally, which all workers share.
AWAITED: Final = 0  # positive while the caller waits
SPINS_ON: Final = 1  # the caller's core plus one, while it spins
CLOSING: Final = 8
CANCELLED: Final = 9  # the id of a long request that the caller has given up
PULSE: Final = 10  # it grows while the template sees a close go well
TALLY_WORDS: Final = 16

FAN: Final = 4  # how many workers the caller wakes for a lock-step, and each of those in turn
TICK_NS: Final = 2_000_000  # of stepping, between two ticks of a port

# How a waiter spins; see spinner.py.
SPIN_NS: Final = 1_000_000  # of our own time
OWN_LAP_NS: Final = 50_000  # the rest of a longer yield was another process's time
# A yield to a busy process costs that one's whole time slice, whereas a sleeper is let in as soon
# as it is woken. A yield that is long, and ends well after what we wait for, shows such a process.
SLICE_NS: Final = 1_200_000
LATE_NS: Final = 300_000
LEAST_PENALTY: Final = 0.25  # in waits to sit out, for a lost slice
MOST_PENALTY: Final = 2048
FORGIVEN_BY: Final = 0.97  # for each hit: it takes about twenty to cancel one lost slice
FORGIVEN_MISSES: Final = 3  # in a row, as one slow step proves little
MOST_MISSES: Final = FORGIVEN_MISSES + 8  # each further one doubles the rest
IDLE_LAPS: Final = 32


def slot_of(word: int) -> int:
    return word >> SLOT_SHIFT & SLOT_MASK


def macros() -> dict[str, str]:
    """Return the numbers above, and a STAMP by which to tell a binary that has others."""
    numbers = {name: repr(value) for name, value in globals().items() if name.isupper()}
    return numbers | {"STAMP": str(zlib.crc32(repr(numbers).encode()))}
