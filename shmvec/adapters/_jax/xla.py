"""EnvPool's `xla()`: `handle, recv, send, step`, for use inside `jax.jit` and `scan`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import numpy as np
from gymnasium.vector.utils import batch_space

from shmvec._base.errors import needing_extra
from shmvec._base.rows import StepResult
from shmvec._base.trees import Array, Path, Tree, in_dicts, name_path
from shmvec._engine import uncounted
from shmvec._features.check.doubts import doubts_about
from shmvec._vector.members import Members

with needing_extra("jax", "jax"):
    import jax

    from shmvec.adapters._jax.host import Column, Host, columns_of, fixed_tree
    from shmvec.adapters._jax.primitive import as_actions, as_argument, call

if TYPE_CHECKING:
    from shmvec.adapters.envpool import _EnvPool

# For each array of the infos, its shape in one row, and its dtype.
_Forms: TypeAlias = dict[Path, tuple[tuple[int, ...], np.dtype[Any]]]
_OWN_FORMS: _Forms = dict.fromkeys(
    [("env_id",), ("players", "env_id"), ("elapsed_step",)], ((), np.dtype(np.int32))
)


def interface(pool: _EnvPool) -> tuple[Any, ...]:
    """The handle is only passed along: the calls keep their order without it."""
    functions = _Functions(pool)
    return np.zeros(8, np.uint8), functions.recv, functions.send, functions.step


class _Functions:
    def __init__(self, envs: _EnvPool) -> None:
        self._envs, self._pool = envs, envs._pool  # noqa: SLF001
        self._observations = fixed_tree(envs.observation_space, "observation")
        self._actions = fixed_tree(envs.action_space, "action")
        self._forms = _forms_in_a_trial(envs) | _OWN_FORMS
        # From now on `reset` has these keys too, as the carry of a scan may need.
        self._seen = envs._info_forms  # noqa: SLF001
        for (key, *inner), form in self._forms.items():
            if not inner:
                self._seen.setdefault(key, form)

    def recv(self, handle: object) -> tuple[object, StepResult]:
        return handle, self._receive(_recv, [], self._envs.config["batch_size"])

    def send(self, handle: object, action: object, env_id: object = None) -> object:
        self._call(functools.partial(_send, self._actions), [], self._arguments(action, env_id))
        return handle

    def step(
        self, handle: object, action: object, env_id: object = None
    ) -> tuple[object, StepResult]:
        arguments, envs = self._arguments(action, env_id), self._envs
        rows = envs.config["batch_size"] if envs.is_async else len(arguments[0])
        return handle, self._receive(functools.partial(_step, self._actions), arguments, rows)

    def _arguments(self, action: object, env_id: object) -> list[jax.Array]:
        """Return the ids, and then the actions' leaves."""
        if isinstance(action, Mapping) and (self._actions.is_leaf or "env_id" in action):
            action, env_id = action["action"], action.get("env_id", env_id)
        ids = as_argument(self._envs.all_env_ids if env_id is None else env_id, "env_id").ravel()
        if self._actions.is_leaf and not self._actions.leaves[0].shape:
            column = as_argument(action, "actions")
            action = column[:, 0] if column.shape[1:] == (1,) else column
        return [ids, *as_actions(self._actions, action, len(ids))]

    def _receive(
        self,
        function: Callable[[_EnvPool, list[Array]], StepResult],
        arguments: list[jax.Array],
        rows: int,
    ) -> StepResult:
        seen: _Forms = {(x,): form for x, form in self._seen.items() if form[1].kind in "biuf"}
        forms = _joined(seen, self._forms) | _OWN_FORMS
        columns = [
            Column.of("rewards", (rows,), np.float32),
            *(Column.of(name, (rows,), np.bool_) for name in ("terminated", "truncated")),
            *(Column.of(name_path("info", x), (rows, *y), z) for x, (y, z) in forms.items()),
            *columns_of(self._observations, "observation", rows),
        ]
        flat = functools.partial(_flat, function, self._observations, forms)
        rewards, terminated, truncated, *rest = self._call(flat, columns, arguments)
        info = cast(dict[str, Any], in_dicts(zip(forms, rest, strict=False)))
        obs = self._observations.unflatten(rest[len(forms) :])
        return obs, rewards, terminated, truncated, info

    def _call(
        self,
        function: Callable[..., list[object]],
        columns: list[Column],
        arguments: list[jax.Array],
    ) -> list[jax.Array]:
        host = Host(self._envs, self._pool, function, columns, self._pool.num_workers > 0)
        return call(host, arguments)


def _send(actions: Tree, envs: _EnvPool, arrays: list[Array]) -> list[object]:
    envs.send(actions.unflatten(arrays[1:]), arrays[0])
    return []


def _step(actions: Tree, envs: _EnvPool, arrays: list[Array]) -> StepResult:
    return envs.step(actions.unflatten(arrays[1:]), arrays[0])


def _recv(envs: _EnvPool, _arrays: list[Array]) -> StepResult:
    return envs.recv()


def _flat(
    function: Callable[[_EnvPool, list[Array]], StepResult],
    observations: Tree,
    forms: _Forms,
    envs: _EnvPool,
    arrays: list[Array],
) -> list[object]:
    obs, rewards, terminated, truncated, info = function(envs, arrays)
    given = dict(_leaves(info))
    infos = [
        given[path] if path in given else np.zeros((len(rewards), *shape), dtype)
        for path, (shape, dtype) in forms.items()
    ]
    return [rewards, terminated, truncated, *infos, *observations.flatten(obs, "observation")]


def _leaves(info: Mapping[str, Any], path: Path = ()) -> Iterator[tuple[Path, Array]]:
    for key, column in info.items():
        if isinstance(column, dict):
            yield from _leaves(column, (*path, key))
        else:
            yield (*path, key), column


def _joined(old: _Forms, new: _Forms) -> _Forms:
    """A key may be an integer at a reset, and a float after a step."""
    return old | {
        path: (shape, np.result_type(dtype, old[path][1]) if path in old else dtype)
        for path, (shape, dtype) in new.items()
    }


def _forms_in_a_trial(envs: _EnvPool) -> _Forms:
    """JAX needs the infos' keys before any step. A spare env tells, where that is harmless."""
    from shmvec.adapters.envpool import make_gymnasium

    pool, forms = envs._pool, _Forms()  # noqa: SLF001
    options = pool.options
    if (is_harmless := options.self_contained) is None:
        is_harmless = not Members(pool).each(doubts_about, [0], "a look at its layers")[0]
    if not is_harmless:
        return forms
    with (
        uncounted(),
        contextlib.suppress(Exception),  # the real envs will raise it, if it is theirs too
        contextlib.closing(
            make_gymnasium(
                envs._task.factory,  # noqa: SLF001
                backend=options.backend,
                step_timeout=options.step_timeout,
            )
        ) as spare,
    ):
        actions = batch_space(spare.action_space, 1)
        actions.seed(0)
        for result in (spare.reset, lambda: spare.step(actions.sample())):
            numbers = [(x, y) for x, y in _leaves(result()[-1]) if y.dtype.kind in "biuf"]
            forms = _joined(forms, {x: (y.shape[1:], y.dtype) for x, y in numbers})
    return forms
