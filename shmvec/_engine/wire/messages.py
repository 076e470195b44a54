"""The messages between a pool and its groups.

Every request has an id, and every reply names the request that it answers. The usual step and its
reply are no messages, but words: see _core/words.py.

User values inside the other messages are bytes already, so a message itself always pickles.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from typing import Any, Final, NamedTuple, TypeAlias, get_args

from shmvec._base.envs.generators import Entropy
from shmvec._base.envs.self_contained import Doubt
from shmvec._base.trees import Array
from shmvec._engine.wire.failures import Failure
from shmvec._engine.wire.info_schema import InfoSchema
from shmvec._engine.wire.ring import Layout

# A row's extras are what the ring cannot hold, by these keys.
INFO: Final = "info"  # pickled
OBS: Final = "observation"  # pickled leaves of no fixed shape, or a whole unchecked observation
FINAL: Final = "final observation or info"  # observation, whether that is raw, and info or None
REWARD: Final = "reward"  # pickled, if it is no plain number
FLAGS: Final = "done flags"  # pickled, if an unchecked env has them for each agent
Ending: TypeAlias = tuple[bytes, bool, bytes | None]
Extras: TypeAlias = "dict[str, bytes | Ending]"

RESTORED: Final = b""

# A factory as it travels: pickled, or as it is, or None for the one that the worker has already.
Maker: TypeAlias = bytes | Callable[[], object] | None


class Restarted(dict[object, object]):
    """The info of a row that ends a lost episode. No env's own can be mistaken for it."""


class Step(NamedTuple):
    """Step some envs, each of which is answered alone, or with no ids the whole group at once."""

    command: int
    env_ids: Sequence[int] | None
    actions: bytes | list[object] | None = None  # pickled, unless they are in the ring


class Reset(NamedTuple):
    """The same for resets. An env whose arguments are None only repeats its observation.

    One with `RESTORED` shows the row that a restore has just given it.
    """

    command: int
    env_ids: Sequence[int] | None
    arguments: list[bytes | None]
    announces_anew: bool  # its infos' schemas, as an interrupted caller may have dropped a reply


class Run(NamedTuple):
    """A job: `function(seats, arguments, shared)`, which returns a result for each of those envs.

    One that `runs_envs` has the whole group, and other arguments; see worker/crew.py.
    """

    id: int
    env_ids: list[int]
    function: Callable[..., object]  # one of ours
    arguments: Sequence[object]  # one for each env
    shared: object
    runs_envs: bool = False
    attempt: int = 0  # how many of this worker's predecessors were lost at it


class Build(NamedTuple):
    id: int
    factories: Sequence[Maker]
    entropy: Entropy | None  # for the global generators, unless they are the caller's
    judges: bool = False  # whether to stop at an env that is not known to be self-contained


class Report(NamedTuple):
    """Of a job that runs envs. With no `value`, it has paused until its `crashes` are rebuilt."""

    value: bytes | None
    crashes: list[Failure]
    made_progress: list[int]
    latest: list[bytes]  # each env's observation, at the end and in restart mode
    meters: Array | None  # if the caller cannot see them
    bequest: bytes | None  # if its env is spent: what the job goes on from in the next process


Result: TypeAlias = bytes | Failure | Doubt | Report  # of one env; bytes are a pickle


class Regroup(NamedTuple):
    """The worker that has built the first env becomes the first of so many. It gets no reply."""

    num_workers: int


class Attach(NamedTuple):
    id: int
    layout: Layout


class Revive(NamedTuple):
    """Rebuild some envs."""

    id: int
    revivals: list[Revival]
    entropy: Entropy | None


class Revival(NamedTuple):
    env_id: int
    factory: Maker
    settings: list[tuple[bytes, bytes]]  # the calls that set attributes, to make again
    reset_options: bytes | None
    seed: int | None  # for its next reset that brings none
    last_obs: bytes | None  # the last observation that reached the pool
    last_info: bytes | None  # that came with it
    last_step: bytes | None  # from an `Ended` whose row never came
    episode_over: bool
    rebuilds: int


class Abandon(NamedTuple):
    """Give up these envs' hung threads. Each then fails, and waits for a `Revive`."""

    id: int
    env_ids: list[int]
    step_timeout: float


class Done(NamedTuple):
    """Rows that need more than a ticket. No ids means the whole group."""

    command: int
    env_ids: Sequence[int] | None
    extras: dict[int, Extras]
    failures: list[Failure]  # these rows are void
    schemas: list[InfoSchema]  # those that the group has not announced yet
    copies: list[tuple[list[int], list[bytes]]]  # ids and their rows, if the ring is not shared


class Ended(NamedTuple):
    """An episode's last step, sent ahead of a same-step reset that the env may not survive."""

    command: int
    env_id: int
    step: bytes


class Answer(NamedTuple):
    """The reply to any request that writes no rows."""

    request: int
    results: list[Result]
    pid: int
    effects: Sequence[tuple[int, str]] = ()  # the envs that it may have changed, and its label


class Waiting(NamedTuple):
    """Sent once, by a group whose envs spend this share of their time waiting."""

    share: float


class Exited(NamedTuple):
    """The transport's last word on a worker."""

    cause: str  # such as "was killed by SIGKILL"
    hopeless: bool = False  # whether a replacement would fare no better


NOT_FORKED: Final = "was not forked, as importing its envs' modules started threads"  # a cause


PATIENCE_SECONDS: Final = 60.0


class Grace(NamedTuple):
    """Seconds that a close allows."""

    stuck: float  # until whatever a worker is doing is interrupted
    closing: float  # without progress, for an env that is inside its own `close`

    @classmethod
    def of(cls, timeout: float | None) -> Grace:
        return cls(2.5, PATIENCE_SECONDS) if timeout is None else cls(timeout, 0.0)


Query: TypeAlias = Run | Build | Attach | Revive  # what gets an `Answer`
Request: TypeAlias = Step | Reset | Query | Abandon
Message: TypeAlias = Done | Ended | Answer | Waiting | Exited
Reply: TypeAlias = int | Message

_KINDS = get_args(Request | Regroup | Message)


def runs_envs(request: Request) -> bool:
    return isinstance(request, Step | Reset) or (type(request) is Run and request.runs_envs)


def dumps(message: Request | Regroup | Message) -> bytes:
    """Pickle a message with a number for its class, whose name would cost more than the rest."""
    return pickle.dumps((_KINDS.index(type(message)), *message), pickle.HIGHEST_PROTOCOL)


def loads(data: memoryview) -> Any:  # noqa: ANN401 - each end knows which kinds it can get
    kind, *fields = pickle.loads(data)
    return _KINDS[kind]._make(fields)
