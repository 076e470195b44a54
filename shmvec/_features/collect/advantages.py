"""Generalised advantage estimation, for single envs and for the agents of games."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from shmvec._base.errors import BadValueError, is_number
from shmvec._base.leaves import as_plain
from shmvec._base.trees import Array, is_tensor

if TYPE_CHECKING:
    from shmvec._features.collect.rollout import Rollout


class _Agents(NamedTuple):
    active: Array
    terminated: Array
    truncated: Array


def estimate(
    rollout: Rollout, values: object, final_values: object, gamma: float, lam: float
) -> tuple[object, object]:
    """Sums are made in float64. A value that is not needed is never touched, so it may be NaN."""
    for name, number in ("gamma", gamma), ("lam", lam):
        if not (is_number(number) and 0 <= number <= 1):
            raise BadValueError(f"{name} must be a number from 0 to 1, not {number!r}")
    rewards, game = as_plain(rollout.rewards).astype(np.float64, copy=False), None
    of_agents: Any = rollout.active, rollout.agent_terminated, rollout.agent_truncated
    if rollout.active is not None and rewards.shape == of_agents[1].shape:
        game = _Agents(*of_agents)
    elif rollout.takes_turns:  # in a joint game, the user may have made the agents one team
        raise BadValueError(f"rewards must have the shape {of_agents[1].shape}, by agent")
    ended, (steps, size) = rollout.terminated | rollout.truncated, rollout.valid.shape
    each = () if rollout.takes_turns else rewards.shape[2:]
    own = _numbers("values", values, (steps + 1, size, *each), "obs")
    last = _numbers("final_values", final_values, (int(ended.sum()), *each), "final_obs")
    if game and rollout.takes_turns:
        found = _by_turns(rollout, game, rewards, own, gamma, lam)
    else:
        after = own[1:].copy()
        after[ended] = last
        flags = _flags_of_agents(rollout, game) if game else _flags(rollout, len(each))
        found = _by_steps(rewards, own[:-1], after, *flags, gamma, lam)
    return _like(values, found), _like(values, found + own[:-1])


def _flags(rollout: Rollout, more_axes: int) -> tuple[Array, Array, Array]:
    """Return where a step counts, where it terminated, and where it was truncated."""
    index = (..., *[None] * more_axes)
    return rollout.valid[index], rollout.terminated[index], rollout.truncated[index]


def _flags_of_agents(rollout: Rollout, game: _Agents) -> tuple[Array, Array, Array]:
    """An agent's own end speaks before its game's."""
    valid, terminated, truncated = _flags(rollout, 1)
    terminated = game.terminated | (terminated & ~game.truncated)
    return valid & game.active[:-1], terminated, game.truncated | truncated


def _by_steps(
    rewards: Array,
    values: Array,
    after: Array,
    valid: Array,
    terminated: Array,
    truncated: Array,
    gamma: float,
    lam: float,
) -> Array:
    found = np.where(valid, rewards + gamma * np.where(terminated, 0, after) - values, 0)
    goes_on = valid & ~(terminated | truncated)
    for t in reversed(range(len(found) - 1)):
        found[t] += np.where(goes_on[t], gamma * lam * found[t + 1], 0)
    return found


def _by_turns(
    rollout: Rollout, game: _Agents, rewards: Array, values: Array, gamma: float, lam: float
) -> Array:
    """Go back in time, and keep for each agent what its latest move will have led to."""
    moved, terminated, truncated = _flags_of_agents(rollout, game)
    found, is_known = np.zeros(rollout.valid.shape), game.active[-1].copy()
    ahead = np.where(is_known, gamma * values[-1, :, None], 0)  # the lambda-return, so far
    for t in reversed(range(len(found))):
        has_ended = terminated[t] | truncated[t]
        is_known = np.where(has_ended, terminated[t], is_known)
        ahead = np.where(has_ended, 0, ahead) + rewards[t]
        value, movers = values[t, :, None], game.active[t]
        gain = np.where(moved[t] & is_known, ahead - value, 0)
        found[t] = gain.sum(1)
        ahead = np.where(movers, gamma * (value + lam * gain), ahead)
        is_known |= movers
    return found


def _numbers(name: str, given: object, shape: tuple[int, ...], of: str) -> Array:
    array = as_plain(given)
    if array.shape != shape and (array.size or 0 not in shape):
        found = "is None" if given is None else f"has the shape {array.shape}"
        raise BadValueError(
            f"{name} {found}, but {shape} is expected: a value for each row of rollout.{of}"
        )
    if array.dtype.kind not in "iuf":
        raise BadValueError(f"{name} must hold real numbers, not {array.dtype}")
    return array.astype(np.float64, copy=False).reshape(shape)


def _like(values: object, result: Array) -> object:
    """It has single precision at least, as returns are large beside their differences."""
    given: Any = values
    is_double = str(getattr(given, "dtype", "float64")).endswith("float64")
    result = result if is_double else result.astype(np.float32)
    if is_tensor(given):
        return sys.modules["torch"].from_numpy(result).to(given.device)
    if (jax := sys.modules.get("jax")) and isinstance(given, jax.Array):
        is_on_one = len(given.devices()) == 1 and given.committed
        return jax.device_put(result, given.sharding if is_on_one else None)
    return result
