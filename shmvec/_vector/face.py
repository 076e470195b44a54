"""`Face`: Gymnasium's API and first-k stepping, on any source."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, TypeAlias, TypeVar, cast

from gymnasium.vector import VectorEnv, VectorWrapper

from shmvec._base.arguments import EnvIds, Options, Seed, as_env_ids, is_id_array, split_reset_mask
from shmvec._base.batch import Batch
from shmvec._base.checks import check_count, check_timeout
from shmvec._base.errors import NotInFlightError, ReentryError
from shmvec._base.rows import ResetResult, StepResult
from shmvec._base.source import Resets, Source
from shmvec._base.stage import Plain
from shmvec._base.trees import Array
from shmvec._vector.senders import Shortage

if TYPE_CHECKING:
    from shmvec._vector.members import Members

Envs: TypeAlias = VectorEnv[Any, Any, Any]
_Self = TypeVar("_Self")
METHODS = ("reset", "step", "send_reset", "send", "recv", "in_flight")
HOOKS = ("process_batch", "process_actions")
_HALVES = {f"{x}_{y}": x for x in ("reset", "step", "call") for y in ("async", "wait")}


class _Saved(Protocol):
    def save_state(self) -> Plain: ...

    def load_state(self, state: Plain) -> None: ...


class Inside:
    """All that is ours in a vector env or a wrapper. It is one attribute, `__shmvec__`.

    So a user's subclass has every other name to itself. Its methods use `source`, which is `own`
    except during a detour; see bridge.py.
    """

    def __init__(self, own: Source, members: Members | None = None) -> None:
        self.source = self.own = own
        self.members = members  # only of a pool
        self.halves: set[str] = set()  # methods whose `*_async` or `*_wait` a subclass replaces
        self.is_wrapped = False
        self.settings: tuple[str, ...] = ()  # attributes that a user may take for the whole stack's

    @property
    def state(self) -> Plain:
        """What a snapshot keeps of a wrapper, beside its attributes."""
        return cast(_Saved, self.own).save_state()

    @state.setter
    def state(self, state: Plain) -> None:
        cast(_Saved, self.own).load_state(state)


def inside_of(envs: object) -> Inside | None:
    return envs.__shmvec__ if isinstance(envs, Face) else None


def owner_of(envs: object, name: str) -> type:
    """Return the class that defines a method."""
    return next((cls for cls in type(envs).__mro__ if name in vars(cls)), Face)


def is_replaced(envs: object, name: str) -> bool:
    """Return whether one of our methods has a user's in its place."""
    return name in vars(envs) or owner_of(envs, name).__module__.partition(".")[0] != "shmvec"


def replaced_halves(envs: object) -> set[str]:
    return {whole for half, whole in _HALVES.items() if is_replaced(envs, half)}


def layers(envs: Envs) -> Iterator[Envs]:
    """Yield a vector env and everything that it wraps, outermost first."""
    yield envs
    if isinstance(envs, VectorWrapper):
        yield from layers(envs.env)


class Face:
    __shmvec__: Inside
    num_envs: int

    def __setattr__(self, name: str, value: object) -> None:
        """Stack rule: a wrapper or a collector chooses its way through the layers once, when it is
        made. A later change that it would pass by is refused.
        """
        if isinstance(inside := vars(self).get("__shmvec__"), Inside):
            is_fixed = name in HOOKS or (inside.is_wrapped and (name in METHODS or name in _HALVES))
            is_moved = name == "env" and value is not vars(self).get(name, value)
            if is_moved or (is_fixed and not is_replaced(self, name)):
                raise TypeError(
                    f"cannot replace `{name}` of a {type(self).__name__} once its stack is made. "
                    "Do it in a subclass, or wrap the envs anew."
                )
            if name in _HALVES:
                inside.halves.add(_HALVES[name])
        super().__setattr__(name, value)

    @property
    def in_flight(self) -> Array:
        """The ids that were sent and not yet received, in order."""
        return _for_first_k(self.__shmvec__.source).in_flight()

    def reset(self, *, seed: Seed = None, options: Options = None) -> ResetResult:
        """Reset every env, or those in `options["reset_mask"]`. Work in flight is discarded."""
        rows = self.__shmvec__.source.reset(resets_of(self, seed, options))
        return rows.obs, rows.public_infos()

    def step(self, actions: object) -> StepResult:
        """Step every env with its action."""
        return self.__shmvec__.source.step(actions).as_step()

    def send_reset(
        self, env_ids: EnvIds = None, seed: Seed = None, options: Options = None
    ) -> None:
        """Start resetting some idle envs, by default all. Their rows arrive through `recv`.

        An integer `seed` gives env i the seed `seed + i`; a list holds one seed for each id.
        """
        source = _for_first_k(self.__shmvec__.source)
        if isinstance(options, Mapping) and "reset_mask" in options:
            raise ValueError("send_reset chooses its envs by env_ids, not by a reset_mask")
        ids = None if env_ids is None else as_env_ids(env_ids, self.num_envs)
        source.send_reset(Resets(seed, options), ids)

    def send(self, actions: object, env_ids: EnvIds = None) -> None:
        """Start a step in some idle envs, by default all, with one action for each id."""
        source = self.__shmvec__.source
        if source.spec.first_k_obstacle:
            _refuse_first_k(source)
        source.send(
            actions, env_ids if is_id_array(env_ids) else as_env_ids(env_ids, self.num_envs)
        )

    def recv(self, k: int | None = None, timeout: float | None = None) -> Batch:
        """Return the first `k` envs to be ready, by default all that are in flight.

        With a `timeout`, return those that are ready by then, which may be none.
        """
        source = self.__shmvec__.source
        if source.spec.first_k_obstacle:
            _refuse_first_k(source)
        if type(k) is not int or k < 0:
            check_count("k", k, minimum=0)
        if timeout is not None:
            check_timeout(timeout)
        return source.take(k, timeout).as_batch()

    async def ready(self, k: int | None = 1) -> None:
        """Wait, without blocking the event loop, until `recv(k)` would not wait.

        Other tasks and callbacks may `send` meanwhile. Cancelling it loses nothing.
        """
        check_count("k", k, minimum=0)
        await until_ready(_for_first_k(self.__shmvec__.own), k)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        cast(Envs, self).close()


def resets_of(envs: Face, seed: Seed, options: Options) -> Resets:
    mask, options = split_reset_mask(options, envs.num_envs)
    return Resets(seed, options, mask)


async def until_ready(source: Source, k: int | None) -> None:
    import asyncio

    if k is not None and k > (size := len(source.row_counts)):
        raise NotInFlightError(f"cannot wait for {k} rows: there are only {size} envs")
    await asyncio.sleep(0)  # or a loop over `ready` and `recv` could starve the other tasks
    shortage = Shortage(source, k) if k else None
    while True:
        try:
            if source.is_ready(len(source.in_flight()) if k is None else k):
                return
            if shortage:
                shortage.check()
            await source.changed()
        except ReentryError as error:
            if "another thread" not in str(error):
                raise
            await asyncio.sleep(0.001)  # until its `send` is over


def _for_first_k(source: Source) -> Source:
    return _refuse_first_k(source) if source.spec.first_k_obstacle else source


def _refuse_first_k(source: Source) -> NoReturn:
    raise TypeError(
        f"first-k stepping cannot pass through {source.spec.first_k_obstacle}: it needs a "
        "shmvec.AsyncVectorEnv with only shmvec wrappers on top"
    )
