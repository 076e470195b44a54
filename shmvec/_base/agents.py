"""How a game that has one row tells of its agents. Each of these infos has an entry for each."""

from __future__ import annotations

from typing import Final

ACTIVE: Final = "active"  # the next step takes its action: in a game of turns, the mover's alone
TERMINATED: Final = "agent_terminated"  # in this very step
TRUNCATED: Final = "agent_truncated"
FLAGS: Final = (ACTIVE, TERMINATED, TRUNCATED)  # bools, in every row

# Only in a game of turns, and only in the rows that need them.
FINAL_OBS: Final = "agent_final_obs"  # a tuple: the own view of each that has ended, or None
FINAL_INFO: Final = "agent_final_info"
AT_RESET: Final = "paid_at_reset"  # the part of a first step's rewards that no move has earned

MOVER: Final = "agent"  # in the observation of a game of turns, the number of the one who sees it
MASK: Final = "action_mask"
