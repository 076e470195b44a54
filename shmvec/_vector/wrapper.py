"""The bases of shmvec's vector wrappers. They define no private name, so subclasses may."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, cast

from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from shmvec._base.arguments import EnvIds, Options, as_env_ids
from shmvec._base.batch import Batch
from shmvec._base.errors import still_in_flight
from shmvec._base.rows import ResetResult
from shmvec._base.source import Source
from shmvec._base.stage import Stage
from shmvec._base.trees import Array, Tree
from shmvec._engine import Stats
from shmvec._snapshot.names import is_ours
from shmvec._snapshot.stored import Snapshot
from shmvec._vector import stack
from shmvec._vector.bridge import kept_source, mode_of
from shmvec._vector.face import HOOKS, Envs, Face, Inside, inside_of, is_replaced, layers, owner_of
from shmvec._vector.finals import FinalsWatch
from shmvec._vector.hooks import Hooks, rows_of
from shmvec._vector.staged import Staged

_Base: Any = VectorWrapper  # its type parameters differ between Gymnasium's versions


class Wrapper(Face, _Base):  # type: ignore[misc]
    """Passes first-k stepping, calls and attributes on to the env beneath."""

    def __init__(self, envs: Envs) -> None:
        if not isinstance(envs, VectorEnv):
            raise TypeError(f"{type(self).__name__} wraps a Gymnasium vector env, not {envs!r}")
        super().__init__(envs)
        self.__shmvec__ = Inside(kept_source(envs))

    def __setattr__(self, name: str, value: object) -> None:
        """A user's subclass may have its own use for the name of a setting beneath."""
        if "env" in vars(self) and is_ours(type(self)):
            for depth, layer in enumerate(layers(self.env), 1):
                if (inside := inside_of(layer)) is not None and name in inside.settings:
                    raise TypeError(
                        f"`{name}` belongs to the {type(layer).__name__} beneath this "
                        f"{type(self).__name__}: assign to `envs{'.env' * depth}.{name}`"
                    )
        super().__setattr__(name, value)

    @property
    def autoreset_mode(self) -> AutoresetMode:
        """As on Gymnasium's vector envs, where TorchRL looks for it."""
        return AutoresetMode(vars(self).get("autoreset_mode") or mode_of(self.metadata))

    @autoreset_mode.setter
    def autoreset_mode(self, mode: AutoresetMode | str) -> None:
        self.__dict__["autoreset_mode"] = mode

    def call(self, name: str, /, *args: object, **kwargs: object) -> tuple[Any, ...]:
        """See `AsyncVectorEnv.call`."""
        return tuple(self.unwrapped.call(name, *args, **kwargs))

    def call_on(
        self, env_ids: EnvIds, name: str, /, *args: object, **kwargs: object
    ) -> tuple[Any, ...]:
        """See `AsyncVectorEnv.call_on`."""
        return tuple(self.unwrapped.call_on(env_ids, name, *args, **kwargs))

    def get_attr(self, name: str, env_ids: EnvIds = None) -> tuple[Any, ...]:
        """See `AsyncVectorEnv.get_attr`."""
        return tuple(self.unwrapped.get_attr(name, *(() if env_ids is None else (env_ids,))))

    def set_attr(self, name: str, values: object, env_ids: EnvIds = None) -> None:
        """See `AsyncVectorEnv.set_attr`."""
        self.unwrapped.set_attr(name, values, *(() if env_ids is None else (env_ids,)))

    def snapshot(self, env_ids: EnvIds = None, check: bool = True) -> bytes:
        """See `AsyncVectorEnv.snapshot`. It holds the whole pool and its wrappers."""
        return stack.take(self, env_ids, check).to_bytes()

    def restore(self, state: bytes, env_ids: EnvIds = None, seed: int | None = None) -> ResetResult:
        """See `AsyncVectorEnv.restore`. The rows are as this wrapper gave them."""
        rows = stack.restore(self, Snapshot.from_bytes(state), env_ids, seed)
        return rows.obs, rows.public_infos()

    def set_reset_options(
        self, options: Options | Sequence[Options], env_ids: EnvIds = None
    ) -> None:
        """See `AsyncVectorEnv.set_reset_options`."""
        self.unwrapped.set_reset_options(options, env_ids)

    def rebuild(
        self, env_ids: EnvIds = None, env_fns: Iterable[Callable[[], object]] | None = None
    ) -> None:
        """See `AsyncVectorEnv.rebuild`."""
        if not hasattr(core := self.unwrapped, "rebuild"):
            raise TypeError(
                f"only shmvec's pools can rebuild envs, and not a {type(core).__name__}"
            )
        ids, source = as_env_ids(env_ids, core.num_envs), self.__shmvec__.source
        if not source.spec.first_k_obstacle and (busy := {*source.in_flight().tolist()} & {*ids}):
            raise still_in_flight(busy)  # a wrapper may hold a row that the pool has given
        core.rebuild(ids, env_fns)

    def stats(self, reset: bool = False) -> Stats:
        """See `AsyncVectorEnv.stats`."""
        return cast(Stats, self.unwrapped.stats(reset))

    def __copy__(self) -> NoReturn:
        raise TypeError(
            f"a shallow copy of a {type(self).__name__} would go on using the original's "
            "attributes. Wrap the envs again instead."
        )

    def __del__(self) -> None:
        """Before Gymnasium 1.3, dropping a wrapper would close envs that others still use."""


class BatchWrapper(Wrapper):
    """A vector wrapper that is written once, for lock-step, first-k and `evaluate` alike.

    Override `process_batch`, `process_actions` or both. If they change a space, set it in
    `__init__`, as in any Gymnasium wrapper. A snapshot holds its attributes, or if it has the
    methods `save_state()` and `load_state(state)`, that state.
    """

    def __init__(self, envs: Envs) -> None:
        super().__init__(envs)
        _stage_on(self, self.__shmvec__.own, Stage())

    def process_batch(self, batch: Batch) -> Batch:
        """Return what the caller should get for these rows, from a reset, a step or a `recv`.

        To refuse only some rows in first-k, raise an error whose `env_ids` names them, before
        changing any state. The other rows then come again with the next `recv`.
        """
        stage = cast(Staged, self.__shmvec__.own).stage
        if type(stage.inner) is Stage:
            return batch
        return (
            stage.pass_on(batch)
            if isinstance(stage, Hooks)
            else stage.on_rows(rows_of(batch)).as_batch()
        )

    def process_actions(self, actions: Any, env_ids: Array) -> object:  # noqa: ANN401 - a subclass says
        """Return what the envs beneath should get for these actions."""
        return actions


def use_stage(wrapper: BatchWrapper, stage: Stage) -> None:
    """For the constructor of one of our own wrappers."""
    bases = type(wrapper).__mro__
    owner = owner_of(wrapper, "process_batch")
    ours = next(filter(is_ours, bases))
    if not is_ours(owner) and bases.index(owner) > bases.index(ours):
        raise TypeError(
            f"{type(wrapper).__name__} can have only one process_batch. Name {owner.__name__} as "
            f"a base before {ours.__name__} and let it call super(), or wrap one in the other."
        )
    _stage_on(wrapper, cast(Staged, wrapper.__shmvec__.own).beneath, stage)


def stage_of(wrapper: BatchWrapper) -> Stage:
    return cast(Staged, wrapper.__shmvec__.own).stage.inner


def _stage_on(wrapper: BatchWrapper, beneath: Source, stage: Stage) -> None:
    name, tree = type(wrapper).__name__, Tree(wrapper.env.single_observation_space)
    if any(is_replaced(wrapper, hook) for hook in HOOKS):
        has_finals = beneath.spec.autoreset is AutoresetMode.SAME_STEP
        stage = Hooks(wrapper, stage, FinalsWatch(name, tree) if has_finals else None)
    wrapper.__shmvec__ = Inside(Staged(beneath, stage, tree, name))


def require_single_rows(envs: Envs, name: str) -> None:
    if (inside := inside_of(envs.unwrapped)) is not None and inside.own.spec.resets_itself:
        raise TypeError(
            f"{name} must reset single envs, but a {type(envs.unwrapped).__name__} resets and "
            "steps several rows together. Use shmvec.AsyncVectorEnv."
        )
