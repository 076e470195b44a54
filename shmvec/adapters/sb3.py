"""Stable-Baselines3: `from shmvec.adapters.sb3 import SubprocVecEnv`."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from shmvec._base.arguments import ActionSplitter, EnvIds, Options, as_env_ids, known_ids
from shmvec._base.envs import accessors
from shmvec._base.errors import BusyError, needing_extra, still_in_flight
from shmvec._base.rows import Rows
from shmvec._base.source import Resets, Steps
from shmvec._engine import (
    Description,
    Form,
    Method,
    Pool,
    PoolOptions,
    RayBackend,
    Stats,
    Threaded,
    closed_on_error,
)
from shmvec._snapshot.pools import require_wrappers
from shmvec._snapshot.stored import Snapshot, State
from shmvec._vector.members import Members
from shmvec.adapters import _in_worker

with needing_extra("sb3", "stable_baselines3"):
    from shmvec.adapters._as_vec_env import as_vec_env
    from shmvec.adapters._vec_env import SourceVecEnv, StepResult

__all__ = ["SubprocVecEnv", "as_vec_env"]


class SubprocVecEnv(SourceVecEnv):
    """SB3's class of this name. The keyword arguments are those of `shmvec.AsyncVectorEnv`."""

    def __init__(
        self,
        env_fns: Sequence[Callable[[], Any]],
        start_method: str | None = None,
        *,
        num_workers: int | None = None,
        backend: str | RayBackend = "shm",
        on_error: str = "raise",
        step_timeout: float | None = None,
        threaded: Threaded = False,
        self_contained: bool | None = None,
        rebuild_every: int | None = None,
    ) -> None:
        self.waiting = False
        self.closed = False
        self._early: Rows | Exception | None = None  # of a step that a call had to wait for
        options = PoolOptions(
            num_workers,
            backend,
            on_error,
            step_timeout,
            start_method,
            None,
            threaded,
            self_contained,
            rebuild_every,
        )
        factories = list(map(_converted, env_fns))
        self._source = self._pool = Pool(factories, options, _form)
        self._members, first = Members(self._pool), self._pool.descriptions[0]
        with closed_on_error(self._pool):
            super().__init__(len(factories), first.observation_space, first.action_space)
        if "render_fps" in (first.metadata or {}):  # VecVideoRecorder looks for it here
            self.metadata["render_fps"] = first.metadata["render_fps"]

    def step(self, actions: object) -> StepResult:
        """Step every env with its action."""
        # One call of the pool is quicker than two. A half that a user has replaced still runs.
        first = getattr(self.step_async, "__func__", None)
        if self.waiting or (first, getattr(self.step_wait, "__func__", None)) != _OWN_HALVES:
            self.step_async(actions)
            return self.step_wait()
        return self._as_step(self._pool.step(actions))

    def step_async(self, actions: object) -> None:
        """Begin a `step`."""
        if self.waiting:
            raise BusyError("cannot begin a step while another awaits its `step_wait`", "step")
        self._pool.begin(Steps(actions))
        self.waiting = True

    def close(self, timeout: float | None = None) -> None:
        """See `shmvec.AsyncVectorEnv.close`."""
        self._pool.close(timeout)
        self.closed = True

    def stats(self, reset: bool = False) -> Stats:
        """See `shmvec.AsyncVectorEnv.stats`."""
        return self._pool.stats(reset)

    def snapshot(self, env_ids: EnvIds = None, check: bool = True) -> bytes:
        """See `shmvec.AsyncVectorEnv.snapshot`."""
        return self._idle().snapshot(env_ids, check).to_bytes()

    def restore(self, state: State, env_ids: EnvIds = None, seed: int | None = None) -> object:
        """See `shmvec.AsyncVectorEnv.restore`. It returns the observations alone."""
        require_wrappers(snapshot := Snapshot.from_bytes(state), [])
        return self._idle().restore(snapshot, env_ids, seed).obs

    def set_reset_options(
        self, options: Options | Sequence[Options], env_ids: EnvIds = None
    ) -> None:
        """See `shmvec.AsyncVectorEnv.set_reset_options`."""
        self._idle().set_reset_options(options, env_ids)

    def rebuild(
        self, env_ids: EnvIds = None, env_fns: Sequence[Callable[[], Any]] | None = None
    ) -> None:
        """See `shmvec.AsyncVectorEnv.rebuild`. SB3 can only reset all envs, so do that next."""
        self._idle().rebuild(env_ids, env_fns, _converted)

    def get_images(self) -> Sequence[Any]:
        """Return each env's frame, or a None for each unless `render_mode` is "rgb_array"."""
        if self.render_mode != "rgb_array":
            message = f"images need render_mode='rgb_array', not {self.render_mode!r}"
            warnings.warn(message, stacklevel=2)
            return [None] * self.num_envs
        return self.env_method("render")

    def has_attr(self, attr_name: str) -> bool:
        """Whether every env, or one of its wrappers, has this attribute."""
        return all(self._call(accessors.has_attribute, None, "has_attr", attr_name))

    def get_attr(self, attr_name: str, indices: EnvIds = None) -> list[Any]:
        """Read an attribute of some envs, by default all, found through their wrappers."""
        return self._call(accessors.get_through_wrappers, indices, "get_attr", attr_name)

    def set_attr(self, attr_name: str, value: object, indices: EnvIds = None) -> None:
        """Set one value on the outermost wrapper of some envs, by default all, as SB3 does."""
        self._call(setattr, indices, "set_attr", attr_name, value, setting=attr_name)

    def env_method(
        self,
        method_name: str,
        *method_args: object,
        indices: EnvIds = None,
        **method_kwargs: object,
    ) -> list[Any]:
        """Call a method of some envs, by default all, and return their results."""
        arguments = (method_name, method_args, method_kwargs)
        called = Method(method_name, bool(method_args or method_kwargs))
        return self._call(_in_worker.call_method, indices, "env_method", *arguments, called=called)

    def env_is_wrapped(self, wrapper_class: type, indices: EnvIds = None) -> list[bool]:
        """For some envs, by default all, whether a wrapper of this class is around each."""
        names = (wrapper_class.__module__, wrapper_class.__name__)
        return self._call(_in_worker.is_wrapped, indices, "env_is_wrapped", *names)

    def _idle(self) -> Members:
        if self.waiting:
            raise still_in_flight(range(self.num_envs))
        return self._members

    def _resets(self) -> Resets:
        if self.waiting:
            self.waiting, self._early = False, None
            self._pool.discard()
        pairs = zip(self._seeds, self._options, strict=True)
        return Resets(each=[{"seed": x, "options": y} if y else {"seed": x} for x, y in pairs])

    def _finish_step(self) -> Rows:
        early, self.waiting, self._early = self._early, False, None
        if isinstance(early, Exception):
            raise early
        return early or cast(Rows, self._pool.finish("step", None))

    def _call(
        self,
        function: Callable[..., object],
        indices: EnvIds,
        method: str,
        *args: object,
        setting: str | None = None,
        called: Method | None = None,
    ) -> list[Any]:
        if self.waiting and self._early is None:
            try:
                self._early = cast(Rows, self._pool.finish("step", None))
            except Exception as error:
                self._early = error
        size = self.num_envs
        ids = [each + size if -size <= each < 0 else each for each in as_env_ids(indices, size)]
        ids, label = known_ids(ids, size, may_repeat=True), f"{method}({args[0]!r})"
        return self._members.each(function, ids, label, *args, setting=setting, method=called)


_OWN_HALVES = SubprocVecEnv.step_async, SubprocVecEnv.step_wait


def _converted(factory: Callable[[], object]) -> Callable[[], object]:
    return functools.partial(_in_worker.as_gymnasium, factory)


def _form(envs: list[Description]) -> Form:
    nested, listed = ActionSplitter(envs[0].action_space), ActionSplitter(spaces.Discrete(1))

    def one_for_each(actions: object, count: int) -> object:
        """SB3 gives one action for each env, whatever the space. A dict of batches works too."""
        return (nested if isinstance(actions, Mapping) else listed)(actions, count)

    pair = envs[0].observation_space, envs[0].action_space
    return Form(*pair, AutoresetMode.SAME_STEP, one_for_each, batched=False)
