"""Normalisation statistics on their own: apply, merge, save and load them."""

from __future__ import annotations

import contextlib
import json
import math
import os
import secrets
from collections.abc import Mapping
from typing import Any, Final

import numpy as np

from shmvec._base.errors import BadValueError, is_number
from shmvec._base.trees import Array, Path, name_path
from shmvec._features.normalize.moments import Moments, require_finite

FORMAT_VERSION: Final = 1
_FORMAT_NAME = "shmvec statistics"
_ROUNDING = 4 * float(np.finfo(np.float32).eps)

FilePath = str | os.PathLike[str]


class Statistics:
    """The running statistics of a `NormalizeObservation` or a `NormalizeReward`.

    Get them from a wrapper's `statistics`, or with `Statistics.load`, which needs no env. They do
    not scale a component in which they have seen no variation.
    """

    # They have seen no observation but a reset's, whose spread says little of an episode's.
    _only_starts = False

    def __init__(
        self, kind: str, shapes: Mapping[Path, tuple[int, ...]], clip: float | None, epsilon: float
    ) -> None:
        if clip is not None and not (is_number(clip) and clip > 0):
            raise ValueError(f"clip must be a positive number or None, not {clip!r}")
        if not (is_number(epsilon) and 0 < epsilon < math.inf):
            raise ValueError(f"epsilon must be a positive number, not {epsilon!r}")
        self._kind = kind  # "observation" or "reward"
        self._only_starts = kind == "observation"
        self._moments = {path: Moments(shape) for path, shape in shapes.items()}
        self._clip = math.inf if clip is None else float(clip)
        self._epsilon = float(epsilon)
        # numpy takes arrays faster than Python's floats.
        self._constants = [np.array(each) for each in (-self._clip, self._clip, self._epsilon)]

    @property
    def count(self) -> int:
        """The number of rows taken in."""
        return next(iter(self._moments.values())).count

    @property
    def mean(self) -> Any:
        """An array, or for a Dict or Tuple space nested dicts of them."""
        return self._nested({path: np.array(each.mean) for path, each in self._moments.items()})

    @property
    def var(self) -> Any:
        """The population variance, laid out like `mean`."""
        return self._nested({path: np.array(each.var) for path, each in self._moments.items()})

    @property
    def _plain(self) -> dict[str, Any]:
        """All of it, as a snapshot stores it."""
        moments = {path: (x.count, x.mean, x.squares) for path, x in self._moments.items()}
        settings = {"kind": self._kind, "clip": self._clip, "epsilon": self._epsilon}
        return settings | {"moments": moments, "only starts": self._only_starts}

    @_plain.setter
    def _plain(self, plain: dict[str, Any]) -> None:
        shapes = dict.fromkeys(plain["moments"], ())
        Statistics.__init__(self, plain["kind"], shapes, plain["clip"], plain["epsilon"])
        self._only_starts = plain["only starts"]
        for path, moments in self._moments.items():
            moments.count, moments.mean, moments.squares = plain["moments"][path]

    def normalize(self, value: Any) -> Any:
        """Normalise one observation or reward, or a batch, without taking it in."""
        for path, moments in self._moments.items():
            array, shape = self._leaf(value, path), moments.mean.shape
            if array.shape[array.ndim - len(shape) :] != shape:
                name = name_path(self._kind, path)
                raise BadValueError(
                    f"{name} has shape {array.shape}; expected it to end in {shape}"
                )
            centred = np.array(array - (0 if self._kind == "reward" else moments.mean), np.float64)
            value = replaced(value, path, self._normalized(centred, moments))
        return value

    def merge(self, *others: Statistics) -> None:
        """Add what other learners have seen. Rows that both have seen count twice."""
        for other in others:
            self._require_alike(other, "the statistics to merge")
        for other in others:
            self._only_starts &= other._only_starts or not other.count
            for path, moments in self._moments.items():
                moments.merge(other._moments[path])

    def save(self, path: FilePath) -> None:
        """Write an `.npz` file at exactly `path`. A crash leaves the old file or the new one."""
        header = {
            "format": _FORMAT_NAME,
            "version": FORMAT_VERSION,
            "kind": self._kind,
            "clip": None if self._clip == math.inf else self._clip,
            "epsilon": self._epsilon,
            "count": self.count,
            "paths": list(self._moments),
        }
        if self._only_starts:
            header["only_starts"] = True
        arrays: dict[str, Any] = {"header": np.array(json.dumps(header))}
        for index, moments in enumerate(self._moments.values()):
            arrays |= {f"mean_{index}": moments.mean, f"squares_{index}": moments.squares}
        draft = f"{os.fspath(path)}.{secrets.token_hex(4)}.tmp"
        try:
            with open(draft, "wb") as file:
                np.savez(file, **arrays)
                file.flush()
                os.fsync(file.fileno())
            os.replace(draft, path)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft)

    @classmethod
    def load(cls, path: FilePath) -> Statistics:
        """Read a file that `save` wrote."""
        with open(path, "rb") as file:
            try:
                with np.load(file, allow_pickle=False) as arrays:
                    if arrays.zip.testzip():  # numpy may stop reading short of the checksum
                        raise ValueError("a checksum is wrong")
                    return cls._from_arrays(arrays)
            except BadValueError as error:
                raise BadValueError(f"{os.fspath(path)}: {error}") from None
            except Exception as error:
                message = f"{os.fspath(path)} is damaged, or is not a file of shmvec's statistics"
                raise BadValueError(message) from error

    @classmethod
    def _from_arrays(cls, arrays: Any) -> Statistics:
        header = json.loads(arrays["header"].item())
        if header["format"] != _FORMAT_NAME:
            raise ValueError(header["format"])
        if header["version"] != FORMAT_VERSION:
            raise BadValueError(f"its format version {header['version']} needs a newer shmvec")
        loaded = cls(header["kind"], {}, header["clip"], header["epsilon"])
        loaded._only_starts = bool(header.get("only_starts"))
        for index, keys in enumerate(header["paths"]):
            mean, squares = arrays[f"mean_{index}"], arrays[f"squares_{index}"]
            if (
                mean.shape != squares.shape
                or not np.isfinite([mean, squares]).all()
                or (squares < 0).any()
            ):
                raise ValueError("the arrays are not statistics")
            moments = loaded._moments[tuple(keys)] = Moments(mean.shape)
            moments.count, moments.mean, moments.squares = int(header["count"]), mean, squares
        if loaded.count < 0:
            raise ValueError("the count is negative")
        return loaded

    def _normalized(self, centred: Array, moments: Moments) -> Array:
        """`_scaled`, but a component that has shown no variation is never magnified or clipped."""
        var = moments.var + self._epsilon
        is_blank = self._only_starts or not moments.count
        unknown = np.True_ if is_blank else var < 2 * self._epsilon
        if not (np.count_nonzero(unknown) if unknown.ndim else unknown):  # the quickest way
            return self._scaled(centred, var)
        if not is_blank:  # a value's own rounding is no variation
            unknown &= var <= self._epsilon + (_ROUNDING * moments.mean) ** 2
        if not (moved := unknown & (centred != 0)).any():
            return self._scaled(centred, var)
        plain = centred[moved]
        if self._kind == "observation":  # these must stay within their space
            spread = np.broadcast_to(np.sqrt(np.maximum(var, 1)), centred.shape)
            plain = _squeezed(plain / spread[moved], self._clip)
        scaled = self._scaled(centred, var)
        scaled[moved] = plain
        return scaled

    def _scaled(self, centred: Array, var: Array) -> Array:
        """Divide and clip an array of float64, in place. `var` includes epsilon."""
        low, high, _ = self._constants
        centred /= np.sqrt(var)
        np.minimum(np.maximum(centred, low, out=centred), high, out=centred)
        return centred if self._kind == "reward" else centred.astype(np.float32)

    def _leaf(self, value: Any, path: Path) -> Array:
        try:
            for key in path:
                value = value[key]
        except (LookupError, TypeError):
            raise BadValueError(f"{name_path(self._kind, path)} is missing") from None
        return np.asarray(value)

    def _require_alike(self, other: Statistics, source: str) -> None:
        if not isinstance(other, Statistics):
            raise TypeError(f"{source} must be Statistics, not {type(other).__name__}")
        if other._shapes() != self._shapes():
            raise BadValueError(
                f"{source}: found shapes {other._shapes()}, expected {self._shapes()}"
            )

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return {
            name_path(self._kind, path): each.mean.shape for path, each in self._moments.items()
        }

    @staticmethod
    def _nested(by_path: dict[Path, Array]) -> Any:
        root: dict[Any, Any] = {}
        for path, array in by_path.items():
            if not path:
                return array
            branch = root
            for key in path[:-1]:
                branch = branch.setdefault(key, {})
            branch[path[-1]] = array
        return root


def _squeezed(values: Array, clip: float) -> Array:
    """Leave values up to half the clip alone, and fit all others below it, in their order."""
    half = clip / 2
    beyond = np.log1p(np.maximum(abs(values) - half, 0))
    squeezed: Array = values.clip(-half, half) + np.copysign(beyond / (1 + beyond / half), values)
    return squeezed


# What the wrappers do with their statistics. These are functions, so as not to be public methods.


def adopt(statistics: Statistics, other: Statistics, source: str) -> None:
    if statistics._kind == other._kind == "reward":  # it may not have seen its objectives yet
        moments_of(statistics, (), other._moments[()].mean.shape)
    statistics._require_alike(other, source)
    statistics._moments = {path: other._moments[path] for path in statistics._moments}
    statistics._only_starts = other._only_starts


def moments_of(statistics: Statistics, path: Path, shape: tuple[int, ...]) -> Moments:
    """Those of rewards take the shape of the first that they are shown."""
    moments = statistics._moments[path]
    if moments.mean.shape != shape and statistics._kind == "reward" and not moments.count:
        moments = statistics._moments[path] = Moments(shape)
    return moments


def chosen_leaves(statistics: Statistics, obs: Any, rows: Array) -> dict[Path, Array]:
    return {path: statistics._leaf(obs, path)[rows] for path in statistics._moments}


def check_final(statistics: Statistics, obs: Any, env_id: int) -> None:
    for path in statistics._moments:
        require_finite(statistics._leaf(obs, path)[None], [env_id], "final observation", path)


def observe(statistics: Statistics, obs: Any, env_ids: Array, counted: Array | bool) -> Any:
    """Check a batch of observations, take in its `counted` rows, and normalise it."""
    if counted is True and type(obs) is np.ndarray:
        quick = statistics._moments[()].standardize(obs, *statistics._constants)
        if quick is not None:
            return quick
    leaves = []
    for path, moments in statistics._moments.items():
        rows = statistics._leaf(obs, path).astype(np.float64)
        require_finite(rows, env_ids, "observation", path)
        leaves.append((path, moments, rows))
    for path, moments, rows in leaves:
        if counted is False:
            rows -= moments.mean
            scaled = statistics._normalized(rows, moments)
        else:  # the statistics have then seen whatever variation these rows show
            moments.update(rows if counted is True else rows[counted])
            rows -= moments.mean
            scaled = statistics._scaled(rows, moments.var + statistics._epsilon)
        obs = replaced(obs, path, scaled)
    return obs


def scale_rewards(statistics: Statistics, rewards: Array, returns: Array | None) -> Any:
    """Take in discounted returns, if any, and scale the rewards."""
    moments = moments_of(statistics, (), rewards.shape[1:])
    if moments.mean.shape != rewards.shape[1:]:
        if rewards.ndim > 1 or rewards.any():
            shapes = f"the shape {rewards.shape[1:]}, but the statistics have {moments.mean.shape}"
            raise BadValueError(f"a reward has {shapes}")
        return rewards  # of rows that took no step
    if returns is not None:
        moments.update(returns)
    return statistics._normalized(rewards.astype(np.float64), moments)


def replaced(value: Any, path: Path, leaf: Any) -> Any:
    """Return `value` with one leaf replaced. Containers on the way are copied, not changed."""
    if not path:
        return leaf
    changed = replaced(value[path[0]], path[1:], leaf)
    if isinstance(value, Mapping):
        return {**value, path[0]: changed}
    return (*value[: path[0]], changed, *value[path[0] + 1 :])
