"""The spaces of a vector env, from those of its envs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

from gymnasium.spaces import Space
from gymnasium.spaces.utils import is_space_dtype_shape_equiv
from gymnasium.vector.utils import batch_differing_spaces, batch_space

from shmvec._engine import Description


def check_observation_mode(mode: object) -> None:
    if isinstance(mode, tuple) and len(mode) == 2:
        if not all(isinstance(space, Space) for space in mode):
            raise TypeError(f"observation_mode must be a pair of spaces, (batched, single): {mode}")
    elif not isinstance(mode, str) or mode not in ("same", "different"):
        raise ValueError(
            f"observation_mode must be 'same', 'different' or (batched, single), not {mode!r}"
        )


def require_single_envs(envs: Sequence[Description]) -> None:
    for env_id, env in enumerate(envs):
        if env.kind != "single":
            what, cure = {
                "vector": ("a vector env", "shmvec.ShardedVectorEnv"),
                "game": (
                    "a PettingZoo game",
                    "shmvec.adapters.pettingzoo.ParallelVectorEnv, JointVectorEnv or TurnVectorEnv",
                ),
            }[env.kind]
            raise TypeError(f"env_fns[{env_id}] returned {what}. For those, use {cure}.")


def action_space_of(envs: Sequence[Description]) -> Space[Any]:
    """Return the action space that all the envs must share."""
    spaces = _spaces(envs, "action_space")
    for env_id, space in enumerate(spaces):
        if space is not spaces[0] and space != spaces[0]:
            raise RuntimeError(
                f"every env must have the same action space, but env 0 has {spaces[0]} "
                f"and env {env_id} has {space}"
            )
    return spaces[0]


def observation_space_of(envs: Sequence[Description], mode: object) -> Space[Any]:
    """Return the single observation space, which every env's must fit."""
    spaces = _spaces(envs, "observation_space")
    single: Space[Any] = mode[1] if isinstance(mode, tuple) else spaces[0]
    for env_id, space in enumerate(spaces):
        if space is single:
            continue
        if mode == "same" and space != single:
            raise RuntimeError(
                f"env 0 has the observation space {single}, but env {env_id} has {space}. "
                "If only their bounds differ, pass observation_mode='different'."
            )
        if mode != "same" and not is_space_dtype_shape_equiv(space, single):
            raise RuntimeError(
                f"observation spaces must agree in shape and dtype, but env {env_id} has {space} "
                f"where {single} is expected"
            )
    return single


def batched_observation_space(envs: Sequence[Description], mode: object) -> Space[Any]:
    if isinstance(mode, tuple):
        return cast(Space[Any], mode[0])
    if mode == "same":
        return batch_space(envs[0].observation_space, len(envs))
    return batch_differing_spaces([env.observation_space for env in envs])


def _spaces(envs: Sequence[Description], name: str) -> list[Space[Any]]:
    spaces = [getattr(env, name) for env in envs]
    for env_id, space in enumerate(spaces):
        if not isinstance(space, Space):
            raise TypeError(f"the {name} of env {env_id} is not a Gymnasium space: {space!r}")
    return spaces
