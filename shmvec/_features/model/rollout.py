"""`ModelRollout`: step a learned model in place of the real envs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from shmvec._features.model.dynamics import Clip, Dynamics, Model
from shmvec._features.model.imagined import Imagined
from shmvec._features.model.real_envs import RealEnvs
from shmvec._features.model.world import RewardFn, TerminationFn, World
from shmvec._vector.face import Envs, Inside, layers
from shmvec._vector.wrapper import BatchWrapper, Wrapper, require_single_rows

_CHANGEABLE = ("horizon", "reward_fn", "termination_fn")
_FIXED = ("one_hot", "clip", "once")
_NEED_REAL_STEPS = (
    "FiniteEpisodes",
    "ModelRollout",
    "NormalizeReward",
    "RecordEpisodeStatistics",
    "RecordTransitions",
)


class ModelRollout(Wrapper):
    """Takes start states from the real envs, and every step from one batched model call.

    `reset(options={"start_obs": batch})` starts from given states, with a row for each. Such a row
    goes back to its own start state when its episode ends, unless `once` is set.

    Between steps you may assign to `model`, `horizon`, `reward_fn` and `termination_fn`.

    Args:
        envs: Any Gymnasium vector env. It is reset, but never stepped. Its autoreset mode holds.
        model: `model(obs, actions)` returns `next_obs`, `(next_obs, rewards)` or
            `(next_obs, rewards, terminated)`. In a list of models, each row draws one at each step.
        reward_fn: `reward_fn(obs, actions, next_obs)`, on batches. By default the model's rewards,
            or else each env's own `reward(obs, action, next_obs)`.
        termination_fn: `termination_fn(next_obs)`, on batches. By default the model's, or else each
            env's own `done(next_obs)`, or else none.
        horizon: Steps until truncation. By default the envs' time limit.
        one_hot: Give the model Discrete actions as one-hot float32 rows.
        clip: Limit predictions to the observation space (True), to a size, or to (low, high).
        once: A row that has ended stays ended until you reset it. In lock-step it is padding, with
            `infos["active"]` false. In first-k its actions are ignored, and `recv` gives fewer.
    """

    def __init__(
        self,
        envs: Envs,
        model: Model | Sequence[Model],
        *,
        reward_fn: RewardFn | None = None,
        termination_fn: TerminationFn | None = None,
        horizon: int | None = None,
        one_hot: bool = False,
        clip: Clip = None,
        once: bool = False,
    ) -> None:
        super().__init__(envs)
        source, beneath = self.__shmvec__.own, [type(layer).__name__ for layer in layers(envs)]
        require_single_rows(envs, "ModelRollout")
        if source.spec.agents:
            raise TypeError("ModelRollout needs single envs: a model cannot tell who is in play")
        for layer, name in zip(layers(envs), beneath, strict=True):
            is_users = type(layer).__module__.partition(".")[0] != "shmvec"
            if name in _NEED_REAL_STEPS or (is_users and isinstance(layer, BatchWrapper)):
                raise ValueError(
                    f"{name} would never see a step under a ModelRollout: put it on top"
                )
        dynamics = Dynamics(envs.single_observation_space, envs.single_action_space, one_hot, clip)
        world = World(model, dynamics, RealEnvs(envs), "NormalizeObservation" in beneath)
        self.one_hot, self.clip, self.once = one_hot, clip, once
        self.__shmvec__ = Inside(Imagined(source, world, bool(once), self))
        self.__shmvec__.settings = ("model", *_CHANGEABLE)
        self.horizon, self.reward_fn, self.termination_fn = horizon, reward_fn, termination_fn

    def __setattr__(self, name: str, value: object) -> None:
        if isinstance(own := getattr(vars(self).get("__shmvec__"), "own", None), Imagined):
            if name in _CHANGEABLE:
                own.world.change(name, value)
            elif name in _FIXED and value is not vars(self).get(name, value):
                raise TypeError(f"`{name}` cannot be changed: wrap the envs in a new ModelRollout")
        super().__setattr__(name, value)

    @property
    def _saved_kwargs(self) -> dict[str, object]:
        """For an evaluation's log, under the name that Gymnasium's wrappers have for it."""
        world = cast(Imagined, self.__shmvec__.own).world
        return {"horizon": world.horizon and int(world.horizon), **world.dynamics.arguments}

    @property
    def exhausted(self) -> bool:
        """With `once`, whether every row that was started has ended, and none is in flight."""
        return cast(Imagined, self.__shmvec__.own).is_exhausted

    @property
    def model(self) -> Model | Sequence[Model]:
        """The model or ensemble. It can be replaced between steps."""
        return cast(Imagined, self.__shmvec__.own).world.model

    @model.setter
    def model(self, model: Model | Sequence[Model]) -> None:
        cast(Imagined, self.__shmvec__.own).world.set_model(model)

    @property
    def num_envs(self) -> int:  # type: ignore[override]
        """The number of rows, which `start_obs` may change."""
        return len(self.__shmvec__.own.row_counts)
