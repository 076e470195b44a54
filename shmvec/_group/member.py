"""One env's place in a group."""

from __future__ import annotations

from typing import Any

from shmvec._group import activity


class Member:
    """The env, and what the group remembers about its last row."""

    __slots__ = (
        "driver",
        "env",
        "env_id",
        "flagged",
        "live",
        "obs",
        "pack_info",
        "reset_due",
        "reset_mark",
        "reset_meter",
        "reward_type",
        "row",
        "schema_id",
        "signature",
        "slot",
        "step_mark",
        "step_meter",
        "targets",
        "vectors",
    )

    def __init__(self, env_id: int) -> None:
        self.env_id = env_id
        self.row = env_id
        self.step_mark = activity.mark_of(activity.STEP, env_id)
        self.reset_mark = activity.mark_of(activity.RESET, env_id)
        self.env: Any = None
        self.live: Any = None  # the env, or what runs it with its own global generators
        self.driver: Any = None  # what is stepped and reset: that, or a `LostEpisode`
        self.obs: Any = None  # its last observation
        self.slot: int | None = None  # where that was written
        self.targets: list[Any] = []  # the env's place in each slot
        self.vectors: list[Any] | None = None  # the same as memoryviews, while a 1-D copy does
        self.step_meter: Any = None
        self.reset_meter: Any = None
        self.reset_due = False
        self.forget_row()  # it may hold a dead worker's values

    def forget_row(self) -> None:
        """Have the next row written in full. Otherwise these fields are written on change."""
        self.flagged = True
        self.reward_type: type | None = None
        self.schema_id = -1
        # The last info's keys and types, if it was all scalars, and how to write one like it.
        self.signature: tuple[Any, ...] | None = None
        self.pack_info: Any = None


class LostEpisode:
    """Stands in for a rebuilt env until its first reset, and ends the episode that it was in.

    If that episode's last step was saved, nothing is lost, and the stand-in takes it again.
    """

    def __init__(self, member: Member, seed: int | None, last_step: Any) -> None:
        self._member = member
        self._seed = seed
        self.last_step = last_step

    def step(self, action: Any) -> Any:
        self._member.step_meter[0] -= 1  # this is none of the env's
        return self.last_step or (self._member.obs, 0.0, False, True, {"restarted": True})

    def reset(self, **kwargs: Any) -> Any:
        self.last_step = None
        if kwargs.get("seed") is None and self._seed is not None:
            kwargs["seed"] = self._seed
        result = self._member.live.reset(**kwargs)
        self._member.driver = self._member.live
        return result


class Unbuilt:
    """Stands in for an env whose rebuild failed, and fails whatever is asked of it next."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def __getattr__(self, name: str) -> Any:
        raise self._error

    def close(self) -> None:
        pass
