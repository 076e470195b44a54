"""`Source`: whatever gives rows. A pool, shards, a model, a schedule of samples, or a stack.

Request rule: a request says all that it wants, in its `Terms`. No source has a mode.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Final, NamedTuple, Protocol, TypeAlias

from gymnasium.vector import AutoresetMode

from shmvec._base.arguments import Options, Seed, seeds_for
from shmvec._base.rows import Rows
from shmvec._base.stage import Stage
from shmvec._base.trees import Array

IdList: TypeAlias = "Array | Sequence[int]"
Keywords: TypeAlias = Mapping[str, object]


class Terms(NamedTuple):
    """What the sender of a step or a reset leaves to the source."""

    autoreset: bool = True  # if not, an episode's last row and the next one's first are two
    restart: bool = True  # if not, `take` raises each fault alone, and does so in restart mode too


USUAL: Final = Terms()
NO_AUTORESET: Final = Terms(autoreset=False)


class Resets(NamedTuple):
    """What some envs are reset with."""

    seed: Seed = None
    options: Options = None
    mask: Array | None = None  # in a lock-step; the other envs repeat their observations
    each: Sequence[Keywords] | None = None  # each env's own arguments, in place of the first two
    in_part: Sequence[int] = ()  # envs that keep some of their state, as a shard can

    def for_envs(self, env_ids: Sequence[int]) -> list[Keywords | None]:
        """Return the arguments of each env's `reset`, or None where the mask leaves it out."""
        each = self.each
        if each is None:
            each = [{"seed": x, "options": self.options} for x in seeds_for(self.seed, env_ids)]
        if self.mask is None:
            return list(each)
        return [own if chosen else None for own, chosen in zip(each, self.mask, strict=True)]


class Steps(NamedTuple):
    """A lock-step that is begun now and finished later."""

    actions: object
    terms: Terms = USUAL


class Spec(NamedTuple):
    """What a source is like. An obstacle is the name of the layer that is in the way."""

    autoreset: AutoresetMode
    stages: tuple[Stage, ...] = ()  # innermost first
    resets_itself: bool = False  # whatever the terms say, as shards and games do
    gives_fewer: bool = False  # than `take` asks for, once fewer envs have work
    first_k_obstacle: str | None = None
    reset_obstacle: str | None = None  # to `send_reset` between lock-steps
    worker_obstacle: str | None = None  # to running its stages in the workers
    reward_obstacle: str | None = None  # to knowing what the envs paid
    agents: int = 0  # if a row is a whole game: how many it has; see agents.py
    takes_turns: bool = False  # whether they move one at a time


class Source(Protocol):
    """An env's fault is raised in the place of its row, and names it in `env_ids`."""

    spec: Spec

    @property
    def row_counts(self) -> Array:
        """For each env, its rows so far, seen or not. A stage finds a gap by them."""

    def step(self, actions: object, terms: Terms = USUAL, /) -> Rows:
        """Step every env, and return their rows in order."""

    def reset(self, resets: Resets, /) -> Rows:
        """Discard what is in flight, and reset in lock-step."""

    def send(self, actions: object, env_ids: IdList, terms: Terms = USUAL, /) -> None: ...

    def send_reset(self, resets: Resets, env_ids: IdList | None, terms: Terms = USUAL, /) -> None:
        """No ids means all, and a new beginning."""

    def take(self, count: int | None, timeout: float | None, /) -> Rows:
        """Return the oldest rows, by default all in flight, or fewer at the timeout."""

    def in_flight(self) -> Array: ...

    def is_ready(self, count: int, /) -> bool:
        """Return at once whether `take` has its rows, or a fault to raise."""

    async def changed(self) -> None:
        """Return once there may be more rows, or another task has used the source."""


class Relay:
    """A source that passes everything on to another. Subclasses replace what they must."""

    def __init__(self, beneath: Source) -> None:
        self.beneath, self.spec = beneath, beneath.spec

    @property
    def row_counts(self) -> Array:
        return self.beneath.row_counts

    def step(self, actions: object, terms: Terms = USUAL) -> Rows:
        return self.beneath.step(actions, terms)

    def reset(self, resets: Resets) -> Rows:
        return self.beneath.reset(resets)

    def send(self, actions: object, env_ids: IdList, terms: Terms = USUAL) -> None:
        self.beneath.send(actions, env_ids, terms)

    def send_reset(self, resets: Resets, env_ids: IdList | None, terms: Terms = USUAL) -> None:
        self.beneath.send_reset(resets, env_ids, terms)

    def take(self, count: int | None, timeout: float | None) -> Rows:
        return self.beneath.take(count, timeout)

    def in_flight(self) -> Array:
        return self.beneath.in_flight()

    def is_ready(self, count: int) -> bool:
        return self.beneath.is_ready(count)

    async def changed(self) -> None:
        await self.beneath.changed()
