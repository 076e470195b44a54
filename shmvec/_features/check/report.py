"""What `check` returns, and the wording of its advice."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from shmvec._base.envs.self_contained import Doubt
from shmvec._features.check.trials import Gain

_WORDS = {True: "yes", False: "NO", None: "could not tell"}


class Finding(NamedTuple):
    verdict: bool | None
    reason: str
    is_refusal: bool = False  # an error that the user would get too, and so no wrong value


@dataclasses.dataclass(frozen=True, repr=False)
class CheckReport:
    """Each verdict is True, False, or None for "could not tell". Printed, it explains them."""

    repeats: bool | None
    shares: bool | None
    restores: bool | None
    reasons: dict[str, str]  # by the verdict's name
    notes: list[str]

    def __repr__(self) -> str:
        lines = [
            f"{name + ':':<10}{_WORDS[getattr(self, name)]}: {reason}."
            for name, reason in self.reasons.items()
        ]
        return "\n".join([*lines, "", *self.notes]).rstrip()


def advice(
    findings: Sequence[Finding],
    doubts: Sequence[Doubt],
    claims: Sequence[str],
    gain: Gain | str | None,
) -> list[str]:
    verdicts = [finding.verdict for finding in findings]
    notes = [] if gain is None else [_about(gain)]
    if False in verdicts:
        return notes + _after_a_failure(findings, doubts, claims)
    if None in verdicts:
        return [*notes, "This does not show that it is self-contained."]
    if not doubts:
        return [*notes, "Every layer is known to be self-contained, so there is nothing to add."]
    notes.append("It has passed, but a pool cannot know that. To let it share, and be saved:")
    return notes + [f"- {each.reason}. {each.cure}" for each in doubts]


def _about(gain: Gain | str) -> str:
    if isinstance(gain, str):
        return f"What sharing would gain could not be measured: {gain}."
    return (
        f"With sharing, {gain.num_envs} envs on {gain.cores} cores step about {gain.ratio:.1f} "
        "times as fast as with a process each."
    )


def _after_a_failure(
    findings: Sequence[Finding], doubts: Sequence[Doubt], claims: Sequence[str]
) -> list[str]:
    notes = []
    if findings[0].verdict is False:
        notes.append("Look for the clock, or for a generator that `reset(seed=...)` does not seed.")
    is_silent = any(each.verdict is False and not each.is_refusal for each in findings)
    harm = "its results and snapshots may be wrong" if is_silent else "it cannot be saved"
    warning = f"WARNING: {' and '.join(claims)} says `self_contained = True`, but the env failed"
    if claims and doubts:
        others = " and ".join(doubt.layer for doubt in doubts)
        notes.append(f"{warning}. Check it without {others}, to see which is at fault.")
    elif claims:
        notes.append(f"{warning}: {harm}. Mend it, or remove that line.")
    elif doubts:
        notes.append("Leave it a process of its own, which it has by default.")
    elif is_silent:
        notes.append(
            f"WARNING: shmvec lists every layer as self-contained, but the env failed: {harm}. "
            "Pass self_contained=False."
        )
    return notes
