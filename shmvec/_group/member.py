"""One env's place in a group."""

from __future__ import annotations

from typing import Any

from shmvec._core.stepper import Driver
from shmvec._data.trees import Array
from shmvec._errors import ShmvecError


class Member:
    """The env, and what the group remembers about its last row."""

    __slots__ = ("driver", "env", "env_id", "meter", "obs", "reset_due", "row", "slot")

    def __init__(self, env_id: int) -> None:
        self.env_id = self.row = env_id
        self.env: Any = Unbuilt(ShmvecError(f"env {env_id} was never built"))
        self.driver: Driver = self.env  # what is stepped and reset: the env, or a stand-in for it
        self.obs: object = None  # its last observation
        self.slot: int | None = None  # where that was written
        self.reset_due = False
        self.meter: Array


class LostEpisode:
    """Stands in for a rebuilt env until its first reset, and ends the episode that it was in.

    If that episode's last step was saved, nothing is lost, and the stand-in takes it again.
    """

    def __init__(self, member: Member, seed: int | None, last_step: object) -> None:
        self.last_step = last_step
        self.labels_reset = False  # in same-step mode, the reset's info says it too
        self._member, self._rebuilt, self._seed = member, member.driver, seed
        self._early_start: object = None

    def step(self, action: object) -> object:
        self._member.meter[0] -= 1  # this is none of the env's steps
        return self.last_step or (self._member.obs, 0.0, False, True, {"restarted": True})

    def start_early(self) -> bool:
        """Make the first reset now and keep its result, unless that has been done."""
        if self._early_start is not None:
            return False
        self._early_start = self._reset({})
        return True

    def reset(self, **kwargs: Any) -> object:
        self.last_step, labels, self.labels_reset = None, self.labels_reset, False
        result: Any = self._early_start
        if result is None or any(value is not None for value in kwargs.values()):
            result = self._reset(kwargs)
        self._member.driver = self._rebuilt
        return (result[0], {**(result[1] or {}), "restarted": True}) if labels else result

    def _reset(self, kwargs: dict[str, object]) -> object:
        if kwargs.get("seed") is None and self._seed is not None:
            kwargs["seed"] = self._seed
        return self._rebuilt.reset(**kwargs)


class Unbuilt:
    """Stands in for an env that is not there, and fails whatever is asked of it."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def __getattr__(self, name: str) -> Any:
        raise self._error
