"""`Scaler`: running moments for the leaves of a value, and the scaling by them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from shmvec._base.errors import BadValueError, is_number
from shmvec._base.trees import Array, Path, name_path
from shmvec._features.normalize.moments import Moments, require_finite

_ROUNDING = 4 * float(np.finfo(np.float32).eps)


class Scaler:
    """`kind` is "observation" or "reward"."""

    def __init__(
        self, kind: str, shapes: Mapping[Path, tuple[int, ...]], clip: float | None, epsilon: float
    ) -> None:
        if clip is not None and not (is_number(clip) and clip > 0):
            raise ValueError(f"clip must be a positive number or None, not {clip!r}")
        if not (is_number(epsilon) and 0 < epsilon < math.inf):
            raise ValueError(f"epsilon must be a positive number, not {epsilon!r}")
        self.kind, self.epsilon = kind, float(epsilon)
        self.clip = math.inf if clip is None else float(clip)
        self.moments = {path: Moments(shape) for path, shape in shapes.items()}
        # It has seen no observation but a reset's, whose spread says little of an episode's.
        self.only_starts = kind == "observation"
        # numpy takes arrays faster than Python's floats.
        self._constants = [np.array(each) for each in (-self.clip, self.clip, self.epsilon)]

    def normalize(self, value: object) -> object:
        for path, moments in self.moments.items():
            array, shape = self.leaf(value, path), moments.mean.shape
            if array.shape[array.ndim - len(shape) :] != shape:
                name = name_path(self.kind, path)
                raise BadValueError(
                    f"{name} has shape {array.shape}; expected it to end in {shape}"
                )
            centred = np.array(array - (0 if self.kind == "reward" else moments.mean), np.float64)
            value = replaced(value, path, self._normalized(centred, moments))
        return value

    def observe(
        self, obs: object, env_ids: Array, counted: Array | bool, blank: Mapping[Path, Array]
    ) -> object:
        """Check a batch, take in its `counted` rows but for `blank` leaves, and normalise it."""
        if counted is True and type(obs) is np.ndarray:
            quick = self.moments[()].standardize(obs, *self._constants)
            if quick is not None:
                return quick
        leaves = []
        for path, moments in self.moments.items():
            rows = self.leaf(obs, path).astype(np.float64)
            require_finite(rows, env_ids, "observation", path)
            leaves.append((path, moments, rows))
        for path, moments, rows in leaves:
            if counted is False:
                rows -= moments.mean
                scaled = self._normalized(rows, moments)
            else:  # it has then seen whatever variation these rows show
                own = counted & ~blank[path] if path in blank else counted
                moments.update(rows if own is True else rows[own])
                rows -= moments.mean
                scaled = self._scaled(rows, moments.var + self.epsilon)
            obs = replaced(obs, path, scaled)
        return obs

    def scale_rewards(self, rewards: Array, returns: Array | None) -> Array:
        """Take in discounted returns, if any, and scale the rewards."""
        moments = self.moments_of((), rewards.shape[1:])
        if moments.mean.shape != rewards.shape[1:]:
            if rewards.ndim > 1 or rewards.any():
                shapes = (
                    f"the shape {rewards.shape[1:]}, but the statistics have {moments.mean.shape}"
                )
                raise BadValueError(f"a reward has {shapes}")
            return rewards  # of rows that took no step
        if returns is not None:
            moments.update(returns)
        return self._normalized(rewards.astype(np.float64), moments)

    def moments_of(self, path: Path, shape: tuple[int, ...]) -> Moments:
        """Those of rewards take the shape of the first that they are shown."""
        moments = self.moments[path]
        if moments.mean.shape != shape and self.kind == "reward" and not moments.count:
            moments = self.moments[path] = Moments(shape)
        return moments

    def leaf(self, value: object, path: Path) -> Array:
        found: Any = value
        try:
            for key in path:
                found = found[key]
        except (LookupError, TypeError):
            raise BadValueError(f"{name_path(self.kind, path)} is missing") from None
        return np.asarray(found)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name_path(self.kind, path): each.mean.shape for path, each in self.moments.items()}

    def require_alike(self, other: Scaler, source: str) -> None:
        if other.shapes() != self.shapes():
            raise BadValueError(
                f"{source}: found shapes {other.shapes()}, expected {self.shapes()}"
            )

    def _normalized(self, centred: Array, moments: Moments) -> Array:
        """`_scaled`, but a component that has shown no variation is never magnified or clipped."""
        var = moments.var + self.epsilon
        is_blank = self.only_starts or not moments.count
        unknown = np.True_ if is_blank else var < 2 * self.epsilon
        if not (np.count_nonzero(unknown) if unknown.ndim else unknown):  # the quickest way
            return self._scaled(centred, var)
        if not is_blank:  # a value's own rounding is no variation
            unknown &= var <= self.epsilon + (_ROUNDING * moments.mean) ** 2
        if not (moved := unknown & (centred != 0)).any():
            return self._scaled(centred, var)
        plain = centred[moved]
        if self.kind == "observation":  # these must stay within their space
            spread = np.broadcast_to(np.sqrt(np.maximum(var, 1)), centred.shape)
            plain = _squeezed(plain / spread[moved], self.clip)
        scaled = self._scaled(centred, var)
        scaled[moved] = plain
        return scaled

    def _scaled(self, centred: Array, var: Array) -> Array:
        """Divide and clip an array of float64, in place. `var` includes epsilon."""
        low, high, _ = self._constants
        centred /= np.sqrt(var)
        np.minimum(np.maximum(centred, low, out=centred), high, out=centred)
        return centred if self.kind == "reward" else centred.astype(np.float32)


def _squeezed(values: Array, clip: float) -> Array:
    """Leave values up to half the clip alone, and fit all others below it, in their order."""
    half = clip / 2
    beyond = np.log1p(np.maximum(abs(values) - half, 0))
    squeezed: Array = values.clip(-half, half) + np.copysign(beyond / (1 + beyond / half), values)
    return squeezed


def replaced(value: object, path: Path, leaf: object) -> object:
    """Return `value` with one leaf replaced. Containers on the way are copied, not changed."""
    if not path:
        return leaf
    items: Any = value
    changed = replaced(items[path[0]], path[1:], leaf)
    if isinstance(value, Mapping):
        return {**value, path[0]: changed}
    return (*items[: path[0]], changed, *items[path[0] + 1 :])
