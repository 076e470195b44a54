"""Read the attributes of any vector env's envs. Unlike `get_attr`, this calls none of them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from shmvec._base.envs.accessors import get_through_wrappers, has_attribute


def peek(envs: Any, name: str, rows: Iterable[int]) -> list[Any]:
    core = envs.unwrapped
    if hasattr(core, "_peek"):
        return core._peek(name, list(rows))  # type: ignore[no-any-return]
    if isinstance(core, SyncVectorEnv):
        return [get_through_wrappers(core.envs[row], name) for row in rows]
    if isinstance(core, AsyncVectorEnv):
        if not has_everywhere(core, name):  # an error in its workers would end them
            raise AttributeError(f"the envs have no attribute {name!r}")
        values = core.call("get_wrapper_attr", name)
        return [values[row] for row in rows]
    return [getattr(envs if hasattr(envs, name) else core, name) for _ in rows]


def has_everywhere(envs: Any, name: str) -> bool:
    core = envs.unwrapped
    if hasattr(core, "_has"):
        return core._has(name)  # type: ignore[no-any-return]
    if isinstance(core, SyncVectorEnv):
        return all(has_attribute(env, name) for env in core.envs)
    if isinstance(core, AsyncVectorEnv):
        return all(core.call("has_wrapper_attr", name))
    return hasattr(envs, name) or hasattr(core, name)
