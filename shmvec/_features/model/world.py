"""`World`: one imagined step, with its rewards and its terminations."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from shmvec._base.checks import check_count
from shmvec._base.trees import Array
from shmvec._features.model.dynamics import Dynamics, Model, Prediction, add_non_finite, column
from shmvec._features.model.real_envs import RealEnvs

RewardFn: TypeAlias = Callable[[Any, Any, Any], object]
TerminationFn: TypeAlias = Callable[[Any], object]


class World:
    def __init__(
        self,
        model: Model | Sequence[Model],
        dynamics: Dynamics,
        real: RealEnvs,
        is_normalized: bool,
    ) -> None:
        self.set_model(model)
        self.dynamics, self.real, self.rng = dynamics, real, np.random.default_rng()
        self.own_rngs: dict[int, np.random.Generator] = {}  # by row
        self.reward_fn: RewardFn | None = None
        self.termination_fn: TerminationFn | None = None
        self.horizon: int | None = None
        self._is_normalized = is_normalized  # its observations, unlike the real envs'

    def change(self, name: str, value: object) -> None:
        """Set the horizon or one of the functions. None leaves it to the real envs."""
        if name == "horizon":
            check_count(name, value, minimum=1)
        elif value is not None and not callable(value):
            raise TypeError(f"{name} must be a function, not {value!r}")
        if value is None and name == "horizon":
            self.real.time_limits()  # now, as they may be busy at a step
        elif value is None:
            self._asks_envs("reward" if name == "reward_fn" else "done")
        setattr(self, name, value)

    def limits(self, rows: Array) -> Array | int:
        """Return the steps after which these rows are truncated."""
        return self.horizon or self.real.time_limits()[rows % self.real.count]

    def set_model(self, model: Model | Sequence[Model]) -> None:
        members = model if isinstance(model, list | tuple) and model else [model]
        if not all(map(callable, members)):
            raise TypeError(f"model must be a function, or a list of at least one: {model!r}")
        self.model = list(model) if isinstance(model, tuple) else model

    def seed(self, seed: object) -> None:
        entropy = [int(each) for each in np.array(seed, object).ravel() if each is not None]
        if entropy:
            self.rng = _stream(*entropy)

    def seed_episode(self, row: int, seed: object) -> None:
        """With a seed, a sample's draws depend on no other row."""
        if isinstance(seed, int | np.integer):
            self.own_rngs[row] = _stream(int(seed))
        else:
            self.own_rngs.pop(row, None)

    def _asks_envs(self, method: str) -> bool:
        if (is_offered := self.real.offer(method)) and self._is_normalized:
            raise ValueError(
                "the env's own reward() or done() would be given normalised observations. Put "
                "NormalizeObservation on top, or pass reward_fn and termination_fn."
            )
        return is_offered

    def _members(self, rows: Array, count: int) -> Array:
        members = self.rng.integers(count, size=len(rows))
        for at, row in enumerate(rows.tolist()) if self.own_rngs else ():
            if row in self.own_rngs:
                members[at] = self.own_rngs[row].integers(count)
        return members

    def step(self, rows: Array, before: list[Array], actions: object) -> Prediction:
        """It has rewards and terminations for all. A broken row keeps its last observation."""
        size, nest = len(rows), self.dynamics.tree.unflatten
        after, rewards, ends, broken, members = self.dynamics.predict(
            self.model, functools.partial(self._members, rows), before, actions
        )

        def own(leaves: list[Array]) -> object:
            return nest([leaf.copy() for leaf in leaves])

        if self.reward_fn is not None:
            given = self.reward_fn(own(before), copy.copy(actions), own(after))
            rewards = column(given, size, "the result of reward_fn")
        elif rewards is None and self._asks_envs("reward"):
            rewards = self.real.apply("reward", rows, nest(before), actions, nest(after))
        elif rewards is None:
            raise ValueError(
                "ModelRollout has no source of reward. Pass reward_fn, have the model return "
                "(next_obs, rewards), or give the env a method reward(obs, action, next_obs)."
            )
        if self.termination_fn is not None:
            ends = column(self.termination_fn(own(after)), size, "the result of termination_fn")
        elif ends is None and self._asks_envs("done"):
            ends = self.real.apply("done", rows, nest(after))
        terminated = np.zeros(size, np.bool_) if ends is None else ends > 0.5
        broken = add_non_finite(broken if ends is None else add_non_finite(broken, ends), rewards)
        if broken is not None:
            rewards[broken], terminated[broken] = 0.0, False
            for old, new in zip(before, after, strict=True):
                new[broken] = old[broken]
        return Prediction(after, rewards, terminated, broken, members)


def _stream(*entropy: int) -> np.random.Generator:
    """The extra word keeps it apart from the stream of the env with the same seed."""
    return np.random.default_rng([*entropy, 1])
