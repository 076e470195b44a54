"""Shuffle a rollout's rows, or its sequences. Only one minibatch is copied at a time."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from shmvec._base.checks import check_count
from shmvec._base.containers import map_leaves
from shmvec._base.errors import BadValueError
from shmvec._base.trees import Array, Path, name_path

if TYPE_CHECKING:
    from shmvec._features.collect.rollout import Rollout, Seed


def shuffled(
    rollout: Rollout, size: int, seed: Seed, length: int | None, more: Mapping[str, object]
) -> Iterator[dict[str, Any]]:
    """It is no generator itself, so that bad input is refused at once."""
    check_count("size", "None" if size is None else size, minimum=1)
    check_count("length", length, minimum=1)
    if not (seed is None or isinstance(seed, numbers.Integral | np.random.Generator)):
        raise TypeError(f"seed must be an integer, a numpy Generator or None, not {seed!r}")
    valid, span = rollout.valid, int(length or 1)
    if len(valid) % span:
        raise BadValueError(f"length must divide the rollout's {len(valid)} steps, not be {length}")
    fields: dict[str, object] = {"obs": rollout.obs, "actions": rollout.actions}
    at_start: dict[str, object] = {}
    if length is not None:
        if rollout.first is None:
            raise BadValueError("this rollout was stored by shmvec 0.3.0, and so has no `first`")
        fields |= {"first": rollout.first, "valid": valid}
        at_start = {} if rollout.memory is None else {"memory": rollout.memory}
    for others in rollout.extras, more:
        if taken := others.keys() & (fields | at_start):
            raise BadValueError(f"a minibatch would have {sorted(taken)} twice: use another name")
        fields |= others.items()
    for name, value in more.items():
        _check(name, value, valid.shape)
    blocks, envs = np.nonzero(valid.reshape(-1, span, valid.shape[1]).any(1))
    order = np.random.default_rng(seed).permutation(len(envs))

    def batch(chosen: Array) -> dict[str, Any]:
        starts, ids = blocks[chosen] * span, envs[chosen]
        steps = starts if length is None else starts + np.arange(span)[:, None]
        return _rows(fields, steps, ids) | _rows(at_start, starts, ids)

    return (batch(order[at : at + size]) for at in range(0, len(order), size))


def _rows(fields: dict[str, object], steps: Array, ids: Array) -> dict[str, Any]:
    return {x: map_leaves(lambda leaf, _: leaf[steps, ids], each) for x, each in fields.items()}


def _check(name: str, value: object, shape: tuple[int, ...]) -> None:
    def check(leaf: object, path: Path) -> None:
        found = tuple(getattr(leaf, "shape", ()))
        if found[:2] not in (shape, (shape[0] + 1, shape[1])):
            what = f"has the shape {found}" if hasattr(leaf, "shape") else "is no array"
            raise BadValueError(
                f"{name_path(name, path)} {what}, but its shape must begin with the rollout's "
                f"steps and envs, {shape}"
            )

    map_leaves(check, value)
