"""One env's place in a group."""

from __future__ import annotations

from typing import Any, NamedTuple

from shmvec._data import protocol


class Revival(NamedTuple):
    """How to rebuild one env after a fault."""

    env_id: int
    factory: bytes | None
    settings: list[tuple[bytes, bytes]]  # the calls that set attributes, to make again
    seed: int | None  # for its next reset that brings none
    last_obs: bytes | None  # the last observation that reached the pool
    episode_over: bool


class Seat:
    """The env, and what the group remembers about its last row."""

    __slots__ = (
        "driver",
        "env",
        "env_id",
        "fields",
        "fields_by_schema",
        "flagged",
        "obs",
        "reset_due",
        "reset_mark",
        "reward_type",
        "row",
        "schema_id",
        "step_mark",
        "targets",
        "vectors",
    )

    def __init__(self, env_id: int) -> None:
        self.env_id = env_id
        self.row = env_id
        self.step_mark = protocol.activity_mark(protocol.STEP, env_id)
        self.reset_mark = protocol.activity_mark(protocol.RESET, env_id)
        self.env: Any = None
        self.driver: Any = None  # what is stepped and reset: the env, or a stand-in for it
        self.obs: Any = None
        self.targets: list[Any] = []  # the env's place in each slot
        # The same as memoryviews, while a plain 1-D copy does.
        self.vectors: list[Any] | None = None
        self.fields_by_schema: dict[int, list[tuple[str, type, Any]]] = {}
        self.reset_due = False
        self.forget_row()  # it may hold a dead worker's values

    def forget_row(self) -> None:
        """Have the next row written in full. Otherwise these fields are written on change."""
        self.flagged = True
        self.reward_type: type | None = None
        self.schema_id = -1
        # The last info's keys, types and places, if it was all scalars.
        self.fields: list[tuple[str, type, Any]] | None = None


class LostEpisode:
    """Stands in for a rebuilt env until its first reset, and ends the episode that was lost."""

    def __init__(self, seat: Seat, seed: int | None) -> None:
        self._seat = seat
        self._seed = seed

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        return self._seat.obs, 0.0, False, True, {"restarted": True}

    def reset(self, **kwargs: Any) -> Any:
        if kwargs.get("seed") is None and self._seed is not None:
            kwargs["seed"] = self._seed
        result = self._seat.env.reset(**kwargs)
        self._seat.driver = self._seat.env
        return result


class Unbuilt:
    """Stands in for an env whose rebuild failed, and fails whatever is asked of it next."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def __getattr__(self, name: str) -> Any:
        raise self._error

    def close(self) -> None:
        pass
