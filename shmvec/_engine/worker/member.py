"""One env's place in a group."""

from __future__ import annotations

from typing import Any, NamedTuple, NoReturn

from shmvec._base.errors import ShmvecError
from shmvec._base.objects import pickling
from shmvec._base.trees import Array
from shmvec._engine.core.stepper import Driver
from shmvec._engine.core.words import RESETS
from shmvec._engine.wire.failures import SpentError
from shmvec._engine.wire.messages import Restarted
from shmvec._engine.worker.episodes import Episodes


class LatestRow(NamedTuple):
    """An env's latest row, as it was written."""

    obs: object
    info: object
    final: tuple[object, object] | None  # the observation and info of a same-step ending
    has_ended: bool
    is_first: bool  # whether the observation starts an episode
    is_restarted: bool


class Member:
    """The env, and what the group remembers about its last row."""

    __slots__ = (
        "base_driver",
        "driver",
        "env",
        "env_id",
        "episodes",
        "judged",
        "kept_row",
        "meter",
        "obs",
        "options",
        "reset_due",
        "restored",
        "row",
        "slot",
    )

    def __init__(self, env_id: int) -> None:
        self.env_id = self.row = env_id
        self.env: Any = Unbuilt(ShmvecError(f"env {env_id} was never built"))
        self.base_driver: Driver = self.env  # the env, or what awaits its coroutines
        self.driver: Driver = self.env  # what is stepped and reset: that, or a stand-in for it
        self.options: bytes | None = None  # pickled; every reset gets them
        self.restored: LatestRow | None = None  # until it has been shown
        self.obs: object = None  # its last observation
        self.slot: int | None = None  # where that was written
        self.kept_row = 0  # in restart mode, where a lent one was written too
        self.reset_due = False
        self.episodes = Episodes()
        self.judged: set[tuple[str, bool]] = set()  # each `Method` whose effects are known
        self.meter: Array

    def set_options(self, options: bytes | None) -> None:
        self.options = options
        if not isinstance(self.driver, LostEpisode):
            self.driver = self.usual_driver()
        self.note_setting()

    def note_setting(self) -> None:
        """A reset that was made early has not seen it, and so must be made again."""
        if isinstance(self.driver, LostEpisode):
            self.driver.early_start = None

    def begin_episode(self, seed: object) -> None:
        try:
            self.episodes.begin(self.env, seed)
        except SpentError:
            self.meter[RESETS] -= 1  # this is none of the env's resets
            raise

    def usual_driver(self) -> Driver:
        return _Counted(self) if self.episodes.limit else self.with_options()

    def with_options(self) -> Driver:
        return _WithOptions(self.base_driver, self.options) if self.options else self.base_driver


class _Counted:
    def __init__(self, member: Member) -> None:
        self._member, self._driver = member, member.with_options()

    def step(self, action: object) -> object:
        return self._driver.step(action)

    def reset(self, **kwargs: object) -> object:
        self._member.begin_episode(kwargs.get("seed"))
        return self._driver.reset(**kwargs)


class _WithOptions:
    def __init__(self, driver: Driver, options: bytes) -> None:
        self._driver, self._options = driver, options

    def step(self, action: object) -> object:
        return self._driver.step(action)

    def reset(self, **kwargs: object) -> object:
        """Each reset gets a copy, as an env may change them."""
        given: Any = kwargs.get("options")
        options = {**pickling.loads(self._options), **(given or {})}
        return self._driver.reset(**kwargs | {"options": options})


class LostEpisode:
    """Stands in for a rebuilt env until its first reset, and ends the episode that it was in.

    If that episode's last step was saved, nothing is lost, and the stand-in takes it again.
    """

    def __init__(self, member: Member, seed: int | None, last_step: object) -> None:
        self.last_step = last_step
        self._member, self.seed = member, seed
        self.early_start: object = None
        self.last_info: bytes | None = None  # of the latest row, if the env that was lost gave that

    def step(self, action: object) -> object:
        self._member.meter[0] -= 1  # this is none of the env's steps
        self.last_info = None
        return self.last_step or (self._member.obs, 0.0, False, True, Restarted())

    def start_early(self) -> bool:
        """Make the first reset now and keep its result, unless that has been done."""
        if self.early_start is not None:
            return False
        self.early_start = self._reset({})
        return True

    def reset(self, **kwargs: object) -> object:
        self._member.begin_episode(kwargs.get("seed"))
        self.last_step, result = None, self.early_start
        if result is None or any(value is not None for value in kwargs.values()):
            result = self._reset(kwargs)
        self._member.driver = self._member.usual_driver()
        return result

    def _reset(self, kwargs: dict[str, object]) -> object:
        if kwargs.get("seed") is None and self.seed is not None:
            kwargs["seed"] = self.seed
        return self._member.with_options().reset(**kwargs)


class Unbuilt:
    """Stands in for an env that is not there, and fails whatever is asked of it."""

    def __init__(self, error: Exception) -> None:
        self.error = error

    def __getattr__(self, name: str) -> NoReturn:
        raise self.error
