"""What a collector can work with: which stacks of envs, and how long a rollout."""

from __future__ import annotations

import math

from shmvec._base.errors import ResourceError
from shmvec._base.machine import memory_ceiling
from shmvec._base.source import Source, Spec
from shmvec._base.trees import Tree
from shmvec._features.collect import shared_block
from shmvec._features.collect.recorder import Form
from shmvec._vector.face import Envs, is_replaced, layers
from shmvec._vector.members import members_of
from shmvec._vector.wrapper import BatchWrapper, Wrapper

_SURELY_FITS_BYTES = 1 << 26


def gives_obs_away(envs: Envs, spec: Spec) -> bool:
    """A user's code may keep the arrays that it gives, and a pool with `copy=False` does."""
    is_ours = not (spec.worker_obstacle or any(stage.runs_users_code for stage in spec.stages))
    is_copied = bool(getattr(envs.unwrapped, "copy", False))
    return is_ours and is_copied and Tree(envs.single_observation_space).is_fixed


def passed_by(envs: Envs, used: str, *others: str) -> str | None:
    """Return a wrapper's own method that a call of `used` would pass by."""
    wrappers = [x for x in layers(envs) if isinstance(x, Wrapper) and not is_replaced(x, used)]
    found = (f"{type(x).__name__}.{y}" for x in wrappers for y in others if is_replaced(x, y))
    return next(found, None)


def require_fit(envs: Envs, source: Source, by_first_k: bool, in_workers: bool) -> None:
    spec, members = source.spec, members_of(envs)
    if obstacle := spec.first_k_obstacle if by_first_k or in_workers else spec.reset_obstacle:
        raise TypeError(
            f"a Collector cannot pass through {obstacle}: it needs a shmvec vector env with only "
            "shmvec wrappers on top, or in lock-step Gymnasium's wrappers of actions and rewards"
        )
    for layer in layers(envs):
        if isinstance(layer, Wrapper) and not isinstance(layer, BatchWrapper):
            name = type(layer).__name__
            raise TypeError(
                f"a Collector starts episodes and steps itself, so {name} cannot be beneath it"
            )
    if not (by_first_k or in_workers) and (method := passed_by(envs, "step", "send", "recv")):
        raise TypeError(
            f"a Collector in lock-step would bypass {method}. Pass batch_size, or give that "
            "wrapper a `step` that does the same."
        )
    if in_workers and members is not None and (spec.resets_itself or members.pool.options.threaded):
        what = type(envs.unwrapped).__name__ if spec.resets_itself else "threaded envs"
        raise TypeError(
            f"in_workers needs single envs that take turns, not {what}. Pass batch_size."
        )
    if in_workers and spec.worker_obstacle:
        raise TypeError(
            f"{spec.worker_obstacle} cannot run in the workers, as it keeps one record for all "
            "envs, or has its own step, reset, send, send_reset or recv. Wrap each env instead, "
            "or leave in_workers off."
        )


def require_room(form: Form, steps: int, num_envs: int) -> None:
    shape = steps + 1, num_envs
    row_bytes = 20 + sum(each.nbytes for each in form.fresh)
    blocks = [
        shared_block.block_bytes(tree, shape) for tree in (form.observations, form.split.tree)
    ]
    size = sum(map(sum, blocks)) + math.prod(shape) * row_bytes
    if size > _SURELY_FITS_BYTES and size > (room := memory_ceiling()):
        raise ResourceError(
            f"a rollout of {steps:,} steps of {shape[1]:,} envs takes {size / 1e9:,.1f} GB "
            f"({size} bytes), but only {room / 1e9:,.1f} GB can be had. Collect fewer steps."
        )
