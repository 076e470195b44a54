"""The infos with which a game that has one row tells of its agents. Each has a bool for each."""

from __future__ import annotations

from typing import Final

ACTIVE: Final = "active"  # the next step takes its action: in a game of turns, the mover's alone
TERMINATED: Final = "agent_terminated"  # in this very step
TRUNCATED: Final = "agent_truncated"
