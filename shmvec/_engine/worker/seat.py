"""`Seat`: all that a job sees of an env. And the jobs that are the engine's own."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from shmvec._base.envs.generators import Entropy
from shmvec._base.objects import pickling
from shmvec._engine.wire.failures import Failure
from shmvec._engine.wire.messages import PATIENCE_SECONDS, Maker, Result, Revival, Revive
from shmvec._engine.worker import activity, building, effects, progress
from shmvec._engine.worker.member import LatestRow, LostEpisode, Member, Unbuilt

if TYPE_CHECKING:
    from shmvec._engine.worker.group import Group


# What the envs of one `Call` share: its function, label, whether it is a setting, and its `Method`.
# Plain tuples, as the names of classes would add a tenth to a call's time.
Calling: TypeAlias = tuple[bytes, str, bool, tuple[str, bool] | None]


class Seat:
    def __init__(self, group: Group, member: Member) -> None:
        self._group, self._member = group, member
        self.env_id = member.env_id
        self.is_alone, self.is_threaded = group.is_alone, group.is_threaded
        self.shares_generators = group.shares_generators

    @property
    def env(self) -> object:
        return self._member.env

    @property
    def reset_options(self) -> object:
        return self._member.options and pickling.loads(self._member.options)

    @property
    def is_unstarted(self) -> bool:
        """Whether the env was rebuilt, and has not been reset since."""
        driver = self._member.driver
        return isinstance(driver, LostEpisode) and driver.early_start is None

    def attempt(self, operation: str, work: Callable[[], bytes]) -> Result:
        """Return the pickle that `work` gives with this env's generators, or else its failure."""
        self._group.enter(self._member, activity.CALL)
        try:
            return work()
        except Exception as error:
            return Failure(self.env_id, operation, error)

    def run(self, call: Callable[[], object]) -> object:
        """Run some of the env's code where its other code runs, and await it if need be."""
        return self._group.run(call)

    def apply(self, function: bytes, arguments: bytes) -> object:
        call = functools.partial(pickling.loads(function), self.env, *pickling.loads(arguments))
        return self.run(call)

    def call(self, calling: Calling, arguments: bytes) -> object:
        """A call that fails on a rebuilt env, as `render` does, is made again after its reset."""
        member, (function, label, is_setting, method) = self._member, calling
        apply = self.apply
        if method is not None and method not in member.judged:
            apply = functools.partial(self._watched, method, label)
        try:
            result = apply(function, arguments)
        except Exception:
            started = False
            with contextlib.suppress(Exception):
                started = isinstance(member.driver, LostEpisode) and member.driver.start_early()
            if not started:
                raise
            result = apply(function, arguments)
        if is_setting:
            member.note_setting()
            self._group.loop.writer.judge(member)
        return result

    def _watched(self, method: tuple[str, bool], label: str, *call: bytes) -> object:
        """Each method's first call tells the pool whether a rebuild would lose its effects."""
        result, has_effects = effects.watched(self.env, *method, lambda: self.apply(*call))
        self._member.judged.add(method)
        self._group.effects += [(self.env_id, label)] * has_effects
        return result

    def set_options(self, options: bytes | None) -> None:
        self._member.set_options(options)

    def describe(self) -> bytes:
        if isinstance(self._member.env, Unbuilt):
            raise self._member.env.error
        return building.pickled_description(self.env)

    def close(self) -> None:
        with progress.awaiting_jobs(PATIENCE_SECONDS):
            self._group.close_env(self._member)

    # What the engine knows of the env, for a job that saves or loads it.

    def save(self) -> dict[str, object]:
        member = self._member
        lost = member.driver if isinstance(member.driver, LostEpisode) else None
        return {
            "row": tuple(self._group.loop.writer.latest(member)),
            "reset_due": member.reset_due,
            "lost": lost and (lost.seed, lost.early_start),
            "options": self.reset_options,
            "episodes": (member.episodes.in_process, member.episodes.since_seed),
        }

    def rebuild(self, factory: Maker, builds: int, entropy: Entropy | None) -> None:
        """Build the env anew, as it was built that time, and give it nothing more."""
        revival = Revival(self.env_id, factory, [], None, None, None, None, None, False, builds)
        self._group.handle(Revive(0, [revival], entropy))

    def begin_loading(self, saved: dict[str, Any]) -> bool:
        """Return whether the env was rebuilt, and its first reset has not been shown."""
        member, options = self._member, saved["options"]
        was_lost = isinstance(member.driver, LostEpisode)
        member.restored, member.driver = None, member.base_driver
        member.judged.clear()
        member.set_options(options and pickling.dumps(options, "", to_caller=True))
        return was_lost

    def reset(self) -> None:
        """It writes no row."""
        self._member.with_options().reset()

    def finish_loading(self, saved: dict[str, Any], seed: int | None) -> None:
        """The saved row then waits to be shown; see `SHOW_ROW`."""
        member = self._member
        member.reset_due, member.restored = saved["reset_due"], LatestRow(*saved["row"])
        member.episodes.in_process, member.episodes.since_seed = saved.get("episodes", (1, 1))
        if saved["lost"]:
            own_seed, early_start = saved["lost"]
            member.driver = LostEpisode(member, own_seed if seed is None else seed, None)
            member.driver.early_start = early_start


def call_envs(seats: list[Seat], arguments: Sequence[bytes], calling: Calling) -> list[Result]:
    label = calling[1]

    def one(seat: Seat, own: bytes) -> bytes:
        result = seat.call(calling, own)
        return pickling.dumps(result, f"the result of {label}", to_caller=True)

    pairs = zip(seats, arguments, strict=True)
    return [seat.attempt(label, functools.partial(one, seat, own)) for seat, own in pairs]


def set_options(seats: list[Seat], options: Sequence[bytes | None], _shared: None) -> list[Result]:
    for seat, own in zip(seats, options, strict=True):
        seat.set_options(own)
    return [pickling.dumps(None, "")] * len(seats)


def describe(seats: list[Seat], _arguments: object, _shared: None) -> list[Result]:
    return [seat.attempt("construction", seat.describe) for seat in seats]


def close(seats: list[Seat], _arguments: object, _shared: None) -> list[Result]:
    seats[0].close()  # it is alone
    return []
