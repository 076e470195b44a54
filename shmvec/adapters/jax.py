"""JAX: `from shmvec.adapters.jax import step_function`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from shmvec._base.errors import needing_extra
from shmvec._base.trees import Array, Tree
from shmvec._vector.bridge import source_of
from shmvec._vector.face import Envs, inside_of

with needing_extra("jax", "jax"):
    import jax

    from shmvec.adapters._jax.host import Column, Host, columns_of, fixed_tree
    from shmvec.adapters._jax.primitive import as_actions, call

__all__ = ["step_function"]


def step_function(envs: Envs) -> Callable[[object], tuple[Any, jax.Array, jax.Array, jax.Array]]:
    """Return `envs.step` as a function that also works inside `jax.jit` and `jax.lax.scan`.

    It takes the actions, and returns `obs, rewards, terminated, truncated`. A jitted call returns
    once its steps are done, and raises an env's error as `envs.step` does.

    Args:
        envs: A vector env, with any wrappers, whose spaces have fixed shapes. Reset it as usual.
    """
    if not isinstance(envs, VectorEnv):
        raise TypeError(f"step_function needs a Gymnasium vector env, not {type(envs).__name__}")
    observations = fixed_tree(envs.single_observation_space, "observation")
    actions = fixed_tree(envs.single_action_space, "action")
    function = functools.partial(_step, observations, actions)
    spec, inside = source_of(envs).spec, inside_of(envs.unwrapped)
    pool = inside.members.pool if inside and inside.members else None
    # Code that we do not know may be tied to a thread, as an OpenGL context or a database is.
    is_ours = not (spec.worker_obstacle or any(stage.runs_users_code for stage in spec.stages))
    is_free_of_threads = bool(is_ours and pool and pool.num_workers)

    def step(chosen: object) -> tuple[Any, jax.Array, jax.Array, jax.Array]:
        rows = envs.num_envs
        columns = [  # anew each time, as x64 can be switched
            *columns_of(observations, "observation", rows),
            Column.of("rewards", (rows, spec.agents) if spec.agents else (rows,), np.float64),
            *(Column.of(name, (rows,), np.bool_) for name in ("terminated", "truncated")),
        ]
        host = Host(envs, pool, function, columns, is_free_of_threads)
        *obs, rewards, terminated, truncated = call(host, as_actions(actions, chosen, rows))
        return observations.unflatten(obs), rewards, terminated, truncated

    return step


def _step(observations: Tree, actions: Tree, envs: Envs, arrays: list[Array]) -> list[object]:
    obs, rewards, terminated, truncated, _ = envs.step(actions.unflatten(arrays))
    return [*observations.flatten(obs, "observation"), rewards, terminated, truncated]
