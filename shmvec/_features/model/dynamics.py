"""One batched step of a learned model, with its output checked."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np
from gymnasium import spaces

from shmvec._base import leaves as batch_rows
from shmvec._base.errors import BadValueError
from shmvec._base.trees import FIXED_SPACES, Array, Tree, checked, name_path, walk

Model: TypeAlias = Callable[[Any, Any], object]
Clip: TypeAlias = bool | float | tuple[Any, Any] | None


class Prediction(NamedTuple):
    leaves: list[Array]  # of the next observations; a broken row keeps its last values
    rewards: Array | None
    terminated: Array | None
    broken: Array | None  # rows with a value that is not finite
    members: Array | None


class Dynamics:
    def __init__(
        self, observation_space: object, action_space: object, one_hot: bool, clip: Clip
    ) -> None:
        for what, space in (("observation", observation_space), ("action", action_space)):
            if not all(isinstance(leaf, FIXED_SPACES) for _, leaf in walk(space)):
                raise ValueError(f"a model needs an {what} space of fixed shape, not {space}")
        if one_hot and not isinstance(action_space, spaces.Discrete):
            raise ValueError(f"one_hot needs a Discrete action space, not {action_space}")
        self.arguments = {"one_hot": bool(one_hot), "clip": clip}
        self.tree = Tree(observation_space)
        self.action_tree = Tree(action_space)
        self._one_hot = cast(spaces.Discrete, action_space) if one_hot else None
        self._bounds = [_bounds(leaf, clip) for _, leaf in walk(observation_space)]
        self._tuple_depth = _tuple_depth(self.tree.unflatten([None] * len(self.tree.leaves)))

    def predict(
        self,
        model: Model | Sequence[Model],
        draw: Callable[[int], Array],
        leaves: list[Array],
        actions: object,
    ) -> Prediction:
        inputs = actions if self._one_hot is None else self._encode(cast(Array, actions))
        members = None
        if isinstance(model, list):
            members = draw(len(model))
            outputs = self._ask_ensemble(model, members, leaves, inputs)
        else:
            # Copies, as a model may well add its prediction to its input in place.
            own = [leaf.copy() for leaf in self.action_tree.flatten(inputs, "actions")]
            outputs = self._ask(
                cast(Model, model),
                [each.copy() for each in leaves],
                self.action_tree.unflatten(own),
            )
        predicted, extras = outputs[: len(leaves)], [*outputs[len(leaves) :], None, None]
        broken = None
        with np.errstate(over="ignore"):
            for index, leaf in enumerate(self.tree.leaves):
                if leaf.dtype is not None and leaf.dtype.kind == "f":
                    predicted[index] = predicted[index].astype(leaf.dtype)
                broken = add_non_finite(broken, predicted[index])
        for index, (leaf, bounds) in enumerate(zip(self.tree.leaves, self._bounds, strict=True)):
            values = predicted[index] if bounds is None else np.clip(predicted[index], *bounds)
            if broken is not None:
                values = np.where(broken.reshape(-1, *[1] * len(leaf.shape)), leaves[index], values)
            if values.dtype != leaf.dtype or leaf.dtype.kind != "f":
                values = checked(
                    values, leaf._replace(shape=values.shape), "the model's prediction"
                ).copy()
            predicted[index] = values
        return Prediction(predicted, extras[0], extras[1], broken, members)

    def _ask(self, model: Model, leaves: list[Array], actions: object) -> list[Array]:
        """Return the predicted leaves, then the rewards and terminations if the model gave them."""
        size, output = len(leaves[0]), model(self.tree.unflatten(leaves), actions)
        obs, *extras = (
            cast(tuple[object, ...], output)
            if _tuple_depth(output) > self._tuple_depth
            else (output,)
        )
        if len(extras) > 2:
            raise BadValueError(
                "the model must return next_obs, then at most rewards and terminated"
            )
        arrays = [np.asarray(each) for each in self.tree.flatten(obs, "the model's prediction")]
        for leaf, array in zip(self.tree.leaves, arrays, strict=True):
            if array.shape != (size, *leaf.shape) or array.dtype.kind not in "biuf":
                name = name_path("the model's prediction", leaf.path)
                raise BadValueError(
                    f"{name} has shape {array.shape} and dtype {array.dtype}; "
                    f"expected numbers of shape {(size, *leaf.shape)}"
                )
        names = ("the model's rewards", "the model's terminations")
        return arrays + [
            column(each, size, name) for each, name in zip(extras, names, strict=False)
        ]

    def _ask_ensemble(
        self, models: Sequence[Model], members: Array, leaves: list[Array], actions: object
    ) -> list[Array]:
        places = [np.flatnonzero(members == member) for member in range(len(models))]
        answers = [
            [
                np.array(each)  # the next member may reuse this one's buffer
                for each in self._ask(
                    model,
                    [leaf[rows] for leaf in leaves],
                    batch_rows.take_obs(self.action_tree, actions, rows),
                )
            ]
            for model, rows in zip(models, places, strict=True)
            if len(rows)
        ]
        if len({len(answer) for answer in answers}) > 1:
            raise BadValueError("some members of the ensemble predict rewards, and others do not")
        order = np.argsort(np.concatenate(places))
        return [np.concatenate(parts)[order] for parts in zip(*answers, strict=True)]

    def _encode(self, actions: Array) -> Array:
        assert self._one_hot is not None
        values = np.arange(self._one_hot.n) + self._one_hot.start
        encoded: Array = actions.reshape(len(actions), -1) == values
        if actions.size != len(actions) or encoded.sum() != len(actions):
            raise BadValueError(f"every action must lie in {self._one_hot}, for one_hot: {actions}")
        return encoded.astype(np.float32)


def column(values: object, size: int, what: str) -> Array:
    """Return one float64 for each row."""
    array = np.asarray(values)
    if array.shape not in ((size,), (size, 1)) or array.dtype.kind not in "biuf":
        raise BadValueError(f"{what}: found shape {array.shape}; expected {size} numbers")
    return array.reshape(size).astype(np.float64)


def add_non_finite(broken: Array | None, values: Array) -> Array | None:
    finite = np.isfinite(values)
    if finite.all():
        return broken
    rows = np.asarray(~finite.reshape(len(values), -1).all(1))
    return rows if broken is None else broken | rows


def _bounds(space: object, clip: Clip) -> tuple[Any, Any] | None:
    if clip is None or clip is False or not isinstance(space, spaces.Box):
        return None
    if clip is True:
        return space.low, space.high
    if isinstance(clip, numbers.Real) and float(clip) > 0:
        return -float(clip), float(clip)
    if isinstance(clip, tuple) and len(clip) == 2 and np.all(np.less_equal(*clip)):
        return clip
    raise ValueError(f"clip must be True, a positive number or (low, high), not {clip!r}")


def _tuple_depth(value: object) -> int:
    """Tell `(next_obs, rewards)` from an observation that is itself a tuple."""
    return 1 + _tuple_depth(value[0]) if isinstance(value, tuple) and value else 0
